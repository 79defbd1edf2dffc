"""A cached trace is a stretch of the log that can be appended again for other operands. Callers hold the lock."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import ref

from fuseline.graph.ir.entries import slots_of
from fuseline.graph.ir.signature import Kind
from fuseline.runtime.log.facts import forget
from fuseline.runtime.log.recorder import evaluate, record_usual, room_for
from fuseline.runtime.log.records import Record, caller, log, nobody
from fuseline.runtime.memory.storage import Storage, epochs

_FEW = 5


class Start(NamedTuple):
    records: list[Record]  # the log's own list, which a flush replaces
    place: int
    unrepeatable: int
    slots: list[int]  # of the operands


def _entered(operands: Sequence[Storage]) -> list[int]:
    room_for(operands)
    return [operand.slot if operand.slot >= 0 else log.enter(operand) for operand in operands]


def _picker(places: Sequence[int]) -> Callable[[Any], Any]:
    return itemgetter(*places) if places[1:] else itemgetter(slice(places[0], places[0] + 1))


class CachedTrace:
    def __init__(self, start: Start, results: Sequence[Storage]) -> None:
        records, first = start.records[start.place :], start.place
        self._signatures = tuple(each[0][0] for each in records)
        # An entry is picked from a table of the signatures, the operands' slots and the new slots.
        places = {slot: len(records) + n for n, slot in enumerate([*start.slots, *range(first, first + len(records))])}
        pickers = [_picker([n, *[places[slot] for slot in entry[1:]]]) for n, (entry, *_) in enumerate(records)]
        self._steps = [(pick, each[2]) for pick, each in zip(pickers, records, strict=True)]
        entries = [each[0] for each in records]
        in_place = (n for n, entry in enumerate(entries) if entry[0].kind in (Kind.WRITE, Kind.CALL))
        written = {slot for n in in_place for slot in slots_of(entries, n)}
        self._written = [n for n, slot in enumerate(start.slots) if slot in written]
        # A few steps that each make a storage are quicker to record one by one.
        self.few = None  # each one's signature, the places of its one or two operands, and its scalars
        if len(records) <= _FEW and not written and all(1 < len(entry) < 4 for entry in entries):
            taken = [[places[slot] - len(records) for slot in entry[1:]] for entry in entries]
            pairs = zip(records, taken, strict=True)
            self.few = [(each[0][0], own[0], own[1] if own[1:] else None, each[2]) for each, own in pairs]
        self._pick_results = _picker([places[result.slot] - len(records) for result in results] or [0])
        self.ends_in_result = [result.slot for result in results] == [first + len(records) - 1]
        self._results = [(result.slot - first, result.device, result.committed) for result in results]

    def repeat(self, operands: list[Storage]) -> Sequence[Storage]:
        """Gives the results' storages. It may add to the list."""
        if self.few is not None:
            for signature, first, second, scalars in self.few:
                other = None if second is None else operands[second]
                operands.append(record_usual(signature, operands[first], other, scalars))
            return self._pick_results(operands)  # type: ignore[no-any-return]
        written = [operands[place] for place in self._written] if self._written else ()
        for target in written:
            if target.facts is not None:
                forget(target)
        slots, count = _entered(operands), len(self._signatures)
        first, site = len(log.records), caller()
        table = (*self._signatures, *slots, *range(first, first + count))
        records: list[Record] = [(pick(table), nobody, scalars, site) for pick, scalars in self._steps]
        made = []
        for place, placed, committed in self._results:
            made.append(storage := Storage(None, first + place, placed))
            entry, _, scalars, _ = records[place]
            storage.committed, records[place] = committed, (entry, ref(storage), scalars, site)
        try:
            log.busy = True
            log.extend(records, written)
        finally:
            log.busy = False
        if log.eager:
            evaluate([*written, *made])
        return made


def begin(operands: Sequence[Storage]) -> Start:
    slots = _entered(operands)
    epochs.end()  # A direct read would go unseen.
    return Start(log.records, len(log.records), log.unrepeatable, slots)


def since(start: Start, results: Sequence[Storage]) -> CachedTrace | None:
    """None unless all that was done is in the log, reads only the operands, and made the results."""
    entries = [each[0] for each in start.records[start.place :]]
    if start.records is not log.records or start.unrepeatable != log.unrepeatable or not entries:
        return None
    if any(entry[0].kind is Kind.INPUT for entry in entries) or any(result.slot < start.place for result in results):
        return None
    if any(slot < start.place and slot not in start.slots for entry in entries for slot in entry[1:]):
        return None
    return CachedTrace(start, results)
