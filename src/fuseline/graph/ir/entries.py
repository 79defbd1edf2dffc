"""Define log entries, and the analyses that need only the order of the entries.

An entry is `(signature, *slots)`. A slot is the number of the entry that brought a storage into the log, so two runs of
one program give equal entries. A WRITE names its target first, and a CALL says which slots it writes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from fuseline.graph.ir.signature import Kind

Entry: TypeAlias = tuple[Any, ...]

LOG_BOUND = 2048
_PROBE = 8  # entries that must match before a period is tried in full


def cut_point(entries: Sequence[Entry]) -> int:
    """The length at which to flush a log that has reached its bound.

    If the log ends in a loop, that is a whole number of periods, so the next log starts at the same
    place in the loop and has the same plan. It is less than twice the present length.
    """
    steps = [entry[0] for entry in entries if entry[0].kind is not Kind.INPUT]
    half = len(steps) // 2
    for period in range(1, half + 1):
        earlier = steps[-_PROBE - period : -period]
        if earlier == steps[-_PROBE:] and steps[-half - period : -period] == steps[-half:]:
            return len(entries) + len(_last_steps(entries, period, -len(steps) % period))
    return len(entries)


def _last_steps(entries: Sequence[Entry], period: int, count: int) -> Sequence[Entry]:
    """The entries, inputs included, of the first `count` steps of the last period."""
    ends = [place + 1 for place, entry in enumerate(entries) if entry[0].kind is not Kind.INPUT]
    return entries[ends[-period - 1] : ends[count - period - 1]]


def inputs_first(entries: Sequence[Entry]) -> list[int]:
    """The entries' places, with the inputs moved to the front in the order of their first use."""
    steps = [place for place, entry in enumerate(entries) if entry[0].kind is not Kind.INPUT]
    inputs = dict.fromkeys([*(slot for entry in entries for slot in entry[1:]), *range(len(entries))])
    for place in steps:
        del inputs[place]
    return [*inputs, *steps]


def slots_of(entries: Sequence[Entry], place: int) -> tuple[int, ...]:
    """The storages to which an entry gives a value."""
    signature, *operands = entries[place]
    if signature.kind is Kind.CALL:
        return tuple(operands[written] for written in signature.call.written)
    return (operands[0] if signature.kind is Kind.WRITE else place,)


def tainted(entries: Sequence[Entry], sources: Iterable[int]) -> set[int]:
    """The slots whose last value depends on what any of these entries made."""
    origins, slots = set(sources), set[int]()
    for place, (_, *operands) in enumerate(entries):
        if place in origins or any(slot in slots for slot in operands):
            slots.update(slots_of(entries, place))
    return slots


def without(entries: Sequence[Entry], failed: int) -> tuple[tuple[Entry, ...], set[int], bool]:
    """As if that entry had raised: the entries, the slots that get no value, and whether a write was left out.

    A write of something that has no value does not happen, so its target keeps what it had.
    """
    kept, lost, skipped = list(entries), set(), False
    for place, (signature, *operands) in enumerate(entries):
        if place == failed or any(slot in lost for slot in operands):
            if signature.kind in (Kind.WRITE, Kind.CALL):  # What stands in for it must still take up its scalars.
                sources = operands[1:] if signature.kind is Kind.WRITE else operands
                kept[place], skipped = (replace(signature, kind=Kind.BLANK), *sources), True
            lost.add(place)
    return tuple(kept), lost, skipped
