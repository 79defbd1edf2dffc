"""Deferred checks on values that a device computes, such as whether every index was in range.

The device writes an error flag, and a handler on the host turns it into an exception. So that the device is not left
idle, the host reads the flags when the program next waits for the device, before the next flush, or once the next
replay of a trace has been launched. A failure is raised at the next read. Every array that depends on the faulty
operation is poisoned, and raises the error whenever it is used.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fuseline.config import Config, get_config
from fuseline.errors import DeviceLostError
from fuseline.graph.ir.entries import Entry, tainted
from fuseline.profiling.clock import Clock
from fuseline.runtime.log.records import Check
from fuseline.runtime.memory.residency import fetch_small, to_host
from fuseline.runtime.memory.storage import Data, error_of

if TYPE_CHECKING:
    from fuseline.profiling.attribution import PlanWork


@dataclass(slots=True)
class Batch:
    """The tests of one job."""

    checks: Sequence[Check]
    entries: Sequence[Entry]
    results: Mapping[int, Callable[[], Data | None]]  # by slot, held weakly
    work: PlanWork
    clock: Clock
    behind: tuple[Batch, Mapping[int, Data]] | None = None  # an earlier one that is still to be made, and the inputs

    def count_failure(self, check: Check) -> None:
        made = (slot for slot, result in self.results.items() if result() is check.error_flag.data)
        entry = next(made, None) if check.poisoned is None else check.poisoned
        self.clock.failed(self.work, self.work.command_of(entry))

    def poison(self, sources: Iterable[int], error: Exception) -> None:
        """Fail what depends on these. Shared error flags stay, for the checks that the fault does not reach."""
        wrong, shared = tainted(self.entries, sources), {c.error_flag.data for c in self.checks if c.place is not None}
        for slot, result in self.results.items():
            if slot in wrong and (data := result()) is not None and data.error is None and data not in shared:
                data.fail(error)


def _verdict(check: Check, config: Config) -> Exception | None:
    data = check.error_flag.data
    assert data is not None
    if data.error is not None:  # A check's own flag is lost with its result, but a shared one may hide a fault.
        return None if check.place is None else data.error
    return verdict_on(to_host(data, config), check.handler, check.place)


def verdict_on(flags: Any, handler: Callable[[Any], Exception | None], place: int | None) -> Exception | None:
    return handler(flags.item(place or 0) if place is not None or flags.size == 1 else flags.tolist())


class Pending:
    def __init__(self) -> None:
        self.batch: Batch | None = None
        self.errors: dict[threading.Thread, Exception] = {}  # the first of each thread

    def keep(self, batch: Batch, inputs: Mapping[int, Data]) -> None:
        """The tests of a job that has just been launched on these inputs."""
        batch.behind, self.batch = None if self.batch is None else (self.batch, inputs), batch

    def catch_up(self, config: Config) -> None:
        """Make the tests of the job before the one that was kept last."""
        if (batch := self.batch) is not None:
            self._catch_up(batch, config)
            if not batch.checks:
                self.batch = None

    def _catch_up(self, batch: Batch, config: Config) -> None:
        if batch.behind is not None:
            earlier, inputs = batch.behind
            self._test(earlier, config)
            for slot, data in inputs.items() if any(map(error_of, inputs.values())) else ():
                if data.error is not None:
                    batch.poison([slot], data.error)
            batch.behind = None

    def _test(self, batch: Batch, config: Config) -> None:
        self._catch_up(batch, config)
        try:
            self._run_handlers(batch, config)
        except DeviceLostError as loss:  # No test can be made now, and other devices must not wait for one.
            batch.poison([check.poisoned for check in batch.checks if check.poisoned is not None], loss)

    def _run_handlers(self, batch: Batch, config: Config) -> None:
        if len(batch.checks) > 1:
            fetch_small({check.error_flag.data for check in batch.checks if check.error_flag.data}, config)
        counted = set()
        for check in batch.checks:
            if (error := _verdict(check, config)) is not None:
                if (check.error_flag, check.place) not in counted:
                    counted.add((check.error_flag, check.place))
                    batch.count_failure(check)
                self.errors.setdefault(check.thread, error)
                batch.poison([] if check.poisoned is None else [check.poisoned], error)

    def settle(self, config: Config) -> None:
        if self.batch is not None:
            self._test(self.batch, config)
            self.batch = None

    def raise_first(self) -> None:
        if self.batch is not None or self.errors:
            self.settle(get_config())
            self.raise_known()

    def raise_known(self) -> None:
        for thread in self.errors:
            if thread is threading.current_thread() or not thread.is_alive():
                error = self.errors.pop(thread)
                raise type(error)(*error.args)


pending = Pending()
