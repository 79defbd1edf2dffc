"""An entry in the table of public scripts: where a script is, what changes in it, and what is compared."""

import ast
from dataclasses import dataclass, field

SEABORN = ("import seaborn", "sns.")


@dataclass(frozen=True)
class Script:
    about: str  # the author, the field, and the libraries beyond NumPy and plain Matplotlib
    path: str  # inside the folder of checkouts
    saved: str  # the expressions to compare, which must not be of a chaotic state
    within: str = ""  # the function at whose end they are saved, if not at the end of the script
    cells: tuple[int, ...] = ()  # the code cells to run, of a notebook
    settings: dict[str, object] = field(default_factory=dict)  # each replaces the first constant given to that name
    replace: dict[str, str] = field(default_factory=dict)  # text, for settings and seeds that have no name
    skip: tuple[str, ...] = ()  # statements that contain one of these are left out
    frames: int = 0  # the length of its FuncAnimation, which is drawn and compared
    first: str = ""  # code that runs before the script
    then: str = ""  # code that runs after it, in place of a live animation or a command line
    arguments: tuple[str, ...] = ()  # its command line
    beside: tuple[str, ...] = ()  # modules and data from the same checkout, which are copied next to it
    tolerance: float | None = None  # for floats, in place of the one for their dtype

    @property
    def checkout(self):
        return self.path.partition("/")[0]

    @property
    def names(self):
        return [ast.unparse(expression) for expression in ast.parse(f"[{self.saved}]", mode="eval").body.elts]
