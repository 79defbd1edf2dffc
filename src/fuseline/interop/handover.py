"""Lend a script's arrays to a library for one call, and adopt what the library gives back."""

import copy
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import GeneratorType
from typing import Any

from fuseline.arrays.array import ndarray
from fuseline.arrays.containers import items_of, mapped, refilled
from fuseline.arrays.host import Lender, real_scalar, received, traced_back
from fuseline.arrays.kinds import INERT
from fuseline.arrays.tracking import is_tracked
from fuseline.interop.frameless import then
from fuseline.interop.tiers import tier
from fuseline.interop.twins import for_compilers, give_twins
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.placement import settle

_ITERATORS = frozenset((GeneratorType, zip, map, filter, enumerate))


def with_real_scalars(value: Any) -> Any:
    return mapped(value, real_scalar)


def lent(value: Any) -> Any:
    return mapped(value, Lender())


def stored(scalar: Any) -> Any:
    return scalar if log.tracer is not None or log.tapes or is_tracked(scalar) else real_scalar(scalar)


def is_lent_as(ours: Any, real: Any) -> bool:
    return traced_back(real) is ours


def let_json_take_scalars() -> None:
    """A lazy scalar may come from a `default=` function, after the call's arguments were converted."""
    encode = json.JSONEncoder.iterencode

    def iterencode(self: json.JSONEncoder, o: Any, _one_shot: bool = False) -> Any:
        encoder = copy.copy(self)
        encoder.default = lambda o: with_real_scalars(self.default(o))  # type: ignore[method-assign]
        return encode(encoder, with_real_scalars(o), _one_shot)

    json.JSONEncoder.iterencode = iterencode  # type: ignore[method-assign]


def _drawn_from(value: Any) -> Any:
    """A generator function's object may be sent values, so it stays itself, and `boundary` serves it."""
    if type(value) not in _ITERATORS or getattr(value, "__name__", "<genexpr>") != "<genexpr>":
        return value
    return (item if type(item) in INERT else with_real_scalars(item) for item in value)


class _Handover:
    """One call of a library. The script's lists and dicts stay themselves, and hold real arrays meanwhile."""

    def __init__(self, compiles: bool, ending: Callable[[list[Any]], Any]) -> None:
        self._real, self._ending = for_compilers if compiles else Lender(), ending
        self._changed: list[Any] = []
        self._before: dict[
            int, tuple[Any, Any]
        ] = {}  # by the id of what is in one of those: that, and what it replaced
        self._holders: list[int] = []  # of each changed container, before the call

    def _refill(self, container: Any, items: list[Any]) -> Any:
        old = list(items_of(container))
        if (filled := refilled(container, items)) is container:
            self._changed.append(container)
            self._before |= {id(new): (new, was) for new, was in zip(items, old, strict=True) if new is not was}
        return filled

    def given(self, value: Any) -> Any:
        return value if type(value) in INERT else mapped(_drawn_from(value), self._real, self._refill)

    def _count_holders(self) -> list[int]:
        return [sys.getrefcount(container) for container in self._changed]

    def _start(self, bound: Any) -> Any:
        self._holders = self._count_holders()
        return bound

    def _restore(self, containers: list[Any]) -> None:
        for container in containers:
            if items := items_of(container):
                refilled(container, [self._before.get(id(item), (item, item))[1] for item in items])
        self._changed, self._before = [], {}

    def __del__(self) -> None:
        """The call has raised, if anything is left."""
        self._restore(self._changed)

    def _finish(self, box: list[Any]) -> Any:
        if self._changed:  # A container that the library has kept goes on holding real arrays.
            counts = zip(self._holders, self._count_holders(), self._changed, strict=True)
            self._restore([container for before, after, container in counts if after <= before])
        return self._ending(box)

    def around(self, bound: Any) -> Any:
        return then(map(self._start, (bound,)) if self._changed else (bound,), self._finish)


def adopted(box: list[Any]) -> Any:
    """The result of a call, which is the one item of the list."""
    result = received(box, tier.least)
    if type(result) is ndarray and result._access is None and result._base is None and result is not box[0]:
        settle(result._storage, result.size)
    return result


def prepared(
    function: Any, args: Sequence[Any], options: Mapping[str, Any], compiles: bool, ending: Callable[[list[Any]], Any]
) -> Any:
    """The call, still to be made. `ending` takes its result, as the one item of a list."""
    if compiles and args and isinstance(args[0], type):
        give_twins(args[0])
    given = (handover := _Handover(compiles, ending)).given
    return handover.around(partial(function, *map(given, args), **{name: given(x) for name, x in options.items()}))


class Subscripted:
    """A library's object."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getitem__(self, key: Any) -> Any:
        return prepared(self._target.__getitem__, (key,), {}, False, adopted)()

    def __setitem__(self, key: Any, value: Any) -> None:
        prepared(self._target.__setitem__, (key, value), {}, False, adopted)()

    def __contains__(self, key: Any) -> bool:
        return with_real_scalars(key) in self._target
