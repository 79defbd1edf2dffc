"""Mark each call of a function with its own gradient in a recorded iteration, so that a tape can hear of it again.

The marks are on operations: on those that make the results, and on a copy of each argument, which follows the argument
if its view moves. Only fuseline's own rules are marked. A user's might read what has changed by the backward pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fuseline.arrays.array import Lazy, wrap
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.tracking import alias
from fuseline.graph.ir.view import View
from fuseline.packages import OUR_PACKAGES
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.storage import Storage


class Call(NamedTuple):
    name: str
    backward: Callable[..., Any]
    values: Sequence[Any]  # the arguments and then the results, with None for each array
    arrays: int  # how many of those there are
    results: int
    several: bool


class Mark(NamedTuple):
    call: Call
    place: int  # among its values
    view: View
    scalar: bool


def _is_ours(rule: Any) -> bool:
    while isinstance(rule, partial):
        rule = rule.func
    return bool(OUR_PACKAGES[getattr(rule, "__globals__", {}).get("__package__")])


class Marks(dict[int, Mark]):
    """By slot."""

    are_complete = True

    def add(self, name: str, backward: Any, args: Sequence[Any], results: Sequence[Lazy], several: bool) -> None:
        if not _is_ours(backward) or not all(x.size for x in (*args, *results) if isinstance(x, Lazy)):
            self.are_complete = False
            return
        values = [*(alias(x) if isinstance(x, Lazy) else x for x in args), *results]
        arrays = {place: x for place, x in enumerate(values) if isinstance(x, Lazy)}
        plain = [None if place in arrays else x for place, x in enumerate(values)]
        call = Call(name, backward, plain, len(arrays), len(results), several)
        self.update({x._storage.slot: Mark(call, place, x._view, type(x) in SCALARS) for place, x in arrays.items()})


class Calls:
    """Gathers the arrays of each call while an iteration is recorded again."""

    def __init__(self) -> None:
        self._found: dict[int, dict[int, Any]] = {}

    def add(self, mark: Mark, storage: Storage) -> None:
        call, found = mark.call, self._found.setdefault(id(mark.call), {})
        found[mark.place] = wrap(storage, mark.view, mark.scalar)
        if len(found) == call.arrays:
            values = [found.get(place, value) for place, value in enumerate(call.values)]
            args, results = values[: -call.results], values[-call.results :]
            for tape in log.observers:
                tape.note_custom(call.name, call.backward, args, results, call.several)
