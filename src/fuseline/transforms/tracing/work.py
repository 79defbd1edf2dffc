"""The operations of a recorded call, ready to run again on other arrays and numbers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from fuseline.config import Config
from fuseline.graph.ir.entries import Entry, slots_of
from fuseline.graph.plan import Plan, make_plan
from fuseline.runtime.device import Device
from fuseline.runtime.generated import generated
from fuseline.runtime.launch.cpu_fallback import device_to_run
from fuseline.runtime.launch.executable import picker
from fuseline.runtime.launch.job import Job, run
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.records import Check, Site, log, reentered
from fuseline.runtime.memory.storage import Data, Storage


class Cell(NamedTuple):
    """Stands for a scalar that the tape works out."""

    number: int


class Operation(NamedTuple):
    entry: Entry
    scalars: tuple[Any, ...]
    site: Site | None


class Test(NamedTuple):
    """A `Check` with slots for storages."""

    error_flag: int
    handler: Callable[[Any], Exception | None]
    poisoned: int | None
    place: int | None


@dataclass(eq=False)
class Work:
    """All the keys are slots."""

    device: Device | None
    operations: Sequence[Operation]
    given: Mapping[int, int]  # the number of each of the snapshot's storages
    constants: Mapping[int, Data | None]  # host data that the function brought in
    drawn: Mapping[int, int]  # for a constant that is a random draw: its cell
    made: Mapping[
        int, tuple[Device | None, bool]
    ]  # what outlives the call, with its device and whether it is committed
    tests: Sequence[Test]
    stopped: Mapping[int, None]  # the operations that no gradient passes
    marks: Mapping[int, Any] = field(default_factory=dict)  # see `looping/rules`

    def __post_init__(self) -> None:
        self._entries = entries = tuple(operation.entry for operation in self.operations)
        self._sites = tuple(operation.site for operation in self.operations)
        existing = self.given.keys() | self.constants.keys()
        self.written = existing & {s for n, entry in enumerate(entries) if len(entry) > 1 for s in slots_of(entries, n)}
        self._reachable = sorted(existing | self.made.keys())
        self._wanted, self._pick_written = frozenset(self.written.union(self.made)), picker(list(self.written))

    def renumbered(self, operations: Sequence[Operation], slots: Sequence[int]) -> Work:
        """With other operations, among which each of the present ones has this slot."""
        tables = {name: getattr(self, name) for name in ("given", "constants", "drawn", "made", "stopped", "marks")}
        moved: Any = {name: {slots[slot]: value for slot, value in table.items()} for name, table in tables.items()}
        tests = [
            test._replace(error_flag=slots[test.error_flag], poisoned=test.poisoned and slots[test.poisoned])
            for test in self.tests
        ]
        return replace(self, operations=operations, tests=tests, **moved)

    def plan(self, config: Config) -> tuple[Plan, Sequence[Site | None]]:
        """What a replay runs, and where in the program each entry was recorded."""
        assert self.device is not None
        target, options = self.device.backend.target, self.device.builder.options(config)
        return make_plan(self._entries, self._reachable, self._wanted, target, options), self._sites

    def run(self, given: Sequence[Storage], cells: Sequence[Any], config: Config) -> list[Storage]:
        """Gives what it made. The caller holds the lock, and none of the given storages is in the log."""
        job, made = self._job(given, cells)
        if self._entries:
            self._launch(job, config)
        return made

    @cached_property
    def _job(self) -> Callable[[Sequence[Storage], Sequence[Any]], tuple[Job, list[Storage]]]:
        """From the given storages and the cells, to a job and the storages that it will make."""
        scalars = list(chain.from_iterable(operation.scalars for operation in self.operations))
        names: dict[str, Any] = {
            "entries": self._entries,
            "sites": self._sites,
            "wanted": self._wanted,
            "fixed": scalars,
        }
        names |= {f"constant{slot}": data for slot, data in self.constants.items()}
        names |= {f"place{slot}": placement for slot, placement in self.made.items()}
        names |= {f"handler{number}": test.handler for number, test in enumerate(self.tests)}
        names |= {each.__name__: each for each in (Job, Check, Data, Storage, threading.current_thread)}
        return generated("job", "given, cells", self._lines(scalars), names)

    def _lines(self, scalars: Sequence[Any]) -> Iterator[str]:
        cells = [f"scalars[{place}] = cells[{x.number}]" for place, x in enumerate(scalars) if type(x) is Cell]
        yield from ["scalars = fixed.copy()", *cells] if cells else ["scalars = fixed"]
        yield from (f"s{slot} = given[{number}]" for slot, number in self.given.items())
        for slot, data in self.constants.items():
            drawn = data is not None and slot in self.drawn
            value = f"Data(constant{slot}.whole, cells[{self.drawn[slot]}])" if drawn else f"constant{slot}"
            yield f"s{slot} = Storage({value})"
        yield f"inputs = {{{', '.join(f'{slot}: s{slot}.data' for slot in (*self.given, *self.constants))}}}"
        yield from (f"s{n} = Storage(None); s{n}.device, s{n}.committed = place{n}" for n in self.made)
        yield f"storages = {{{', '.join(f'{slot}: s{slot}' for slot in self._reachable)}}}"
        yield "thread = current_thread()" * bool(self.tests)
        checks = (
            f"Check(s{slot}, handler{number}, {poisoned}, thread, {place}), "
            for number, (slot, _, poisoned, place) in enumerate(self.tests)
        )
        made = ", ".join(f"s{slot}" for slot in self.made)
        yield f"return Job(entries, sites, scalars, inputs, storages, wanted, ({''.join(checks)})), [{made}]"

    def new_storages(self) -> dict[int, Storage]:
        """For what a call makes. They have no data yet."""
        made = {}
        for slot, placement in self.made.items():
            made[slot] = storage = Storage(None)
            storage.device, storage.committed = placement
        return made

    def _launch(self, job: Job, config: Config) -> None:
        def commit() -> None:
            for storage in self._pick_written(job.storages):
                storage.data = storage.facts = None

        if log.busy:
            raise reentered()
        device, job.stream_set, job.logged = self.device, chosen_stream_set.get(), False
        assert device is not None
        device = device_to_run(job.entries, job.sites, device, config)
        job.replay = known = device.replays.get(self)
        try:
            log.busy = True
            run(job, device, config, commit)
            if job.checks and device.backend.host_memory:
                pending.settle(config)
        finally:
            log.busy = False
        if job.replay is None or not config.cache_graphs:
            device.replays.pop(self, None)
        elif job.replay is not known:
            device.replays[self] = job.replay
