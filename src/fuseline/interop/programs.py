"""What `python` takes on its command line as the program to run: a script, a folder or zip file, `-m` or `-c`."""

import builtins
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple
from zipimport import ZipImportError, zipimporter

from fuseline.errors import ArgumentError


def _is_a_zip_file(path: str) -> bool:
    """Whatever its name, as Python decides it."""
    try:
        zipimporter(path)
    except ZipImportError:
        return False
    return True


class Program(NamedTuple):
    kind: str  # script, folder, -m or -c
    target: str  # a path, a module's name, or code
    arguments: Sequence[str]

    @staticmethod
    def named_by(argv: Sequence[str]) -> "Program":
        first, *rest = argv
        if first[:2] in ("-m", "-c"):
            first, rest = first[:2], [first[2:], *rest] if first[2:] else rest
            if not rest:
                raise ArgumentError(
                    f"{first} needs {'the name of a module' if first == '-m' else 'some code'} after it"
                )
            return Program(first, rest[0], rest[1:])
        if not os.path.exists(first):
            raise ArgumentError(f"there is no option {first}" if first[:1] == "-" else f"{first!r} does not exist")
        if not os.access(first, os.R_OK):
            raise ArgumentError(f"{first!r} is not readable")
        if first.endswith(".pyc"):
            raise ArgumentError(f"{first!r} is compiled, and fuseline needs a program's source")
        return Program("folder" if os.path.isdir(first) or _is_a_zip_file(first) else "script", first, rest)

    @property
    def script(self) -> str | None:
        return os.path.abspath(self.target) if self.kind == "script" else None

    @property
    def first_on_the_path(self) -> str:
        if self.script:
            return os.path.dirname(os.path.realpath(self.script))
        return os.path.abspath(self.target) if self.kind == "folder" else os.getcwd() * (self.kind == "-m")

    @property
    def is_on_the_path(self) -> bool:
        return self.kind == "folder" or not sys.flags.safe_path

    def put_on_the_path(self) -> None:
        """In place of the folder that Python has put there for us."""
        if self.is_on_the_path:
            sys.path[: not sys.flags.safe_path] = [self.first_on_the_path]

    def text(self) -> bytes:
        """It is empty if a module has it."""
        if self.script:
            with open(self.script, "rb") as file:
                return file.read()
        return os.fsencode(self.target) * (self.kind == "-c")

    def run(self, text: bytes, compiled: Callable[[bytes, str], types.CodeType]) -> None:
        """As `__main__`."""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update({"__file__": self.script, "__cached__": None} if self.script else {}, __builtins__=builtins)
        sys.argv = [self.kind if self.kind[0] == "-" else self.target, *self.arguments]
        if self.kind in ("script", "-c"):
            return exec(compiled(text, self.script or "<command>"), vars(main))
        import runpy

        # Python itself calls this. The public function would put the old `__main__` back while threads still run.
        runpy._run_module_as_main(*((self.target,) if self.kind == "-m" else ("__main__", False)))  # type: ignore[attr-defined]
