"""Find out whether some of a group's threads may miss a barrier that others reach.

CUDA's hardware counts a thread that has ended as having arrived. OpenCL leaves the outcome undefined, and a CPU behaves
differently from CUDA.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fuseline.kernels.raw import limits
from fuseline.kernels.raw.tokens import Token, Unreadable

VARYING = "?"  # stands for whatever may differ between the threads of a group
RESULT = "="  # stands for what the function returns
INERT = "~"  # comes before a variable that was read, but has no bearing on the value

_Control = list[set[str]]  # for each enclosing branch or loop, the variables that decide it


class Divergence:
    """Of one function."""

    def __init__(self) -> None:
        self.uses: list[str] = []  # the variables that the present statement has read
        self.parameters: list[str] = []
        self._control: _Control = []
        self._open: list[tuple[str, int, int]] = []  # loops and switches: the place in _control, and barriers before
        self._flows: dict[str, _Control] = {}
        self._returns: list[tuple[Token, int, _Control]] = []
        self._guards: list[tuple[Unreadable, _Control]] = []  # each holds if its control varies
        self._barriers = 0

    def escapes(self, variable: str) -> None:
        self._flows.setdefault(variable, []).append({VARYING})

    def assigned(self, variable: str) -> None:
        self._flows.setdefault(variable, []).extend([set(self.uses), *self._control])

    @contextmanager
    def within(self, kind: str, uses: Iterable[str] = ()) -> Iterator[set[str]]:
        """A branch, a loop or a switch. Yields the variables that decide it, to which the caller may add."""
        place, depth = len(self._control), len(self._open)
        self._control += [deciding := set(uses), set()]  # The second decides whether the rest of its body runs.
        self._open += [(kind, place, self._barriers)] * (kind != "branch")
        yield deciding
        del self._control[place:], self._open[depth:]

    def jumps(self, keyword: str) -> None:
        for kind, place, _ in [x for x in self._open if keyword == "break" or x[0] == "loop"][-1:]:
            if (keyword, kind) == ("break", "loop"):
                self._control[place].update(*self._control)
            else:
                self._control[place + 1] = set[str]().union(*self._control)

    def returns(self, where: Token) -> None:
        self.assigned(RESULT)
        before = next((barriers for kind, _, barriers in self._open if kind == "loop"), self._barriers)
        self._returns.append((where, before, [*self._control]))

    def waits(self, where: Token, what: str) -> None:
        self._barriers += 1
        limits.BARRIERS.check(self._barriers, where)
        why = f"only some threads may reach {what}, which OpenCL forbids"
        self._guards.append((Unreadable(where, why), [*self._control]))

    def _sources(self, control: _Control) -> set[str]:
        found, more = set[str](), set[str]().union(*control)
        while more := more - found - {""}:
            found |= more
            more = {source for name in more for sources in self._flows.get(name, ()) for source in sources}
        return found

    def _hazards(self) -> list[tuple[Unreadable, set[str]]]:
        why = "some threads may return here while others reach a barrier, which OpenCL forbids"
        early = [(Unreadable(where, why), x) for where, barriers, x in self._returns if barriers < self._barriers]
        return [(error, self._sources(control)) for error, control in early + self._guards]

    def calls(self, name: Token, callee: "Divergence", args: Sequence[range]) -> None:
        """Each argument is given as its places in `uses`."""
        passed = list(zip(callee.parameters, args, strict=True))
        if callee._barriers:
            self.waits(name, f"the barrier in {name.text!r}")
        limits.BARRIERS.check(len(self._guards) + len(callee._guards), name)
        for error, sources in callee._hazards():
            self._guards.append((error, [{self.uses[n] for n in places} for own, places in passed if own in sources]))
        sources = callee._sources([{RESULT}])
        for n in (n for own, places in passed if own not in sources for n in places):
            self.uses[n] = INERT + self.uses[n]
        self.uses += sources & {VARYING}

    def check(self) -> None:
        for error, sources in self._hazards():
            if VARYING in sources:
                raise error
