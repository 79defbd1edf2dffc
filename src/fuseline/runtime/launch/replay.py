"""A plan that may run again: as a list of launches at first, and then as a device's graph."""

from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from fuseline.backends.protocol import Backend, Memory
from fuseline.config import Config
from fuseline.errors import DeviceError
from fuseline.profiling.attribution import PlanWork
from fuseline.profiling.clock import Reading, TimingEvents
from fuseline.profiling.history import Record
from fuseline.profiling.lines import Site
from fuseline.runtime.launch.executable import Executable
from fuseline.runtime.launch.graphs import Graphs
from fuseline.runtime.launch.steady import Steady, steady_run
from fuseline.runtime.launch.stopwatch import with_timing_events
from fuseline.runtime.launch.streams import StreamOrder
from fuseline.runtime.memory.residency import Residency

_CAPTURE_FROM = 2  # runs before the first capture, which costs several of them
_BLOCKS_A_RUN = 4  # A plan runs once for so many of its blocks before its steady function is worth compiling.
_PLACES = 8  # in the program from which one plan is recorded


class Replay:
    def __init__(self, executable: Executable, work: PlanWork) -> None:
        """Unless it is timed, each run counts for the lines of `work`, which first recorded it."""
        self.executable, self.work, self.runs = executable, work, 0
        self.capturable = executable.capturable and not executable.is_short
        self.recent = deque[dict[int, Memory]](maxlen=2)  # the last runs' blocks from the pool
        self.steady: Steady | None = None
        self._graphs = Graphs(executable)
        # A launch sets a graph's timing events anew, so two graphs alternate, and the host need not wait for the last.
        self._timed = deque[tuple[Graphs, Reading | None]]()
        self._works = deque[tuple[object, PlanWork]](maxlen=_PLACES)

    @property
    def graphs(self) -> int:
        return len(self._graphs) + sum(len(graphs) for graphs, _ in self._timed)

    def make_steady(self, residency: Residency) -> Steady | None:
        """None if it is too early for that, or the plan is not plain. A graph first needs its recent blocks."""
        executable = self.executable
        if self.runs < max(_CAPTURE_FROM + 2 * self.capturable, executable.blocks // _BLOCKS_A_RUN):
            return None
        if executable.launches and not (executable.lacks or executable.plan.remat_inputs):
            self.steady = steady_run(self, residency)
        return self.steady

    def is_due(self, backend: Backend, config: Config) -> bool:
        """Whether its next run is to be a graph."""
        return self.capturable and self.runs >= _CAPTURE_FROM and config.cuda.graphs and not backend.host_memory

    def _spreads(self, config: Config) -> bool:
        """Events cost more than they gain in a plan that runs once, or that is about to become a graph."""
        return self.runs > 0 and not (self.capturable and config.cuda.graphs)

    def work_at(self, sites: Sequence[Site | None], order: StreamOrder, spread: bool = False) -> PlanWork:
        for where, work in self._works:
            if where == (spread, order.main) and (work.sites is sites or work.sites == sites):
                return work
        names = [order.clock.track_of(order.compute(n)) for n in range(self.executable.streams if spread else 1)]
        tracks = {step: names[placed.stream * spread] for step, placed in enumerate(self.executable.placements)}
        self._works.append(((spread, order.main), work := self.work.like(sites, tracks)))
        return work

    def launch(
        self, blocks: Sequence[Memory], scalars: Sequence[Any], sites: Sequence[Site | None], on: Residency
    ) -> None:
        order = on.order
        order.before(order.main, blocks)
        try:
            if order.clock.on and self.work.size:
                try:
                    self._launch_timed(blocks, scalars, sites, on)
                except DeviceError:
                    self._count_failure(order)
                    raise
            else:
                self.issue(blocks, scalars, order, on.config)
        finally:
            order.after(order.main, blocks)

    def issue(self, blocks: Sequence[Memory], scalars: Sequence[Any], order: StreamOrder, config: Config) -> None:
        """Untimed. The caller orders it after the last work on the blocks."""
        try:
            if self.executable.is_short:
                self.executable.issue(blocks, scalars, order, False)
            elif not (self.is_due(order.backend, config) and self._graphs.launch(blocks, scalars, order)):
                self.capturable &= not self._graphs.failed
                self.executable.issue(blocks, scalars, order, self._spreads(config))
        except DeviceError:
            self._count_failure(order)
            raise
        if self.work.size:
            order.clock.history.add(Record(self.work, perf_counter()))

    def _count_failure(self, order: StreamOrder) -> None:
        order.clock.failed(self.work, self.executable.refused)
        self.executable.refused = -1

    def _launch_timed(
        self, blocks: Sequence[Memory], scalars: Sequence[Any], sites: Sequence[Site | None], on: Residency
    ) -> None:
        order, backend, clock = on.order, on.backend, on.order.clock

        def expect(work: PlanWork, timing: TimingEvents) -> Reading:
            record = Record(work, perf_counter(), memory=(on.pool.used, on.pool.idle))
            return clock.expect(record, timing, backend.record(order.main))

        if self.is_due(backend, on.config) and backend.timing_in_graphs:
            graphs, unread = self._timed.popleft() if len(self._timed) == 2 else (Graphs(self.executable), None)
            clock.read(through=unread)
            with backend.labelled((work := self.work_at(sites, order, spread=True)).label):
                timing = graphs.launch(blocks, scalars, order, work)
            self._timed.append((graphs, expect(work, timing) if timing else None))
            self.capturable &= not graphs.failed
            if timing:
                return
        work = self.work_at(sites, order, spread := self._spreads(on.config))
        calls, timing = with_timing_events(self.executable, work, backend, in_graph=False)
        with backend.labelled(work.label):
            self.executable.issue(blocks, scalars, order, spread, calls)
        expect(work, timing)
