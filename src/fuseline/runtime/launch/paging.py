"""Run a plan whose blocks cannot all be on the device together.

It goes step by step: tile by tile where a step is over the budget, and on the CPU where the device lacks something.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from fuseline.backends.protocol import Memory
from fuseline.graph.passes.spec import Spec
from fuseline.graph.passes.tiles import Tile, Tiling, cut_into_tiles, window_bytes
from fuseline.graph.plan import Step
from fuseline.profiling.attribution import PlanWork
from fuseline.profiling.clock import blamed, host_record
from fuseline.profiling.counters import counters
from fuseline.profiling.figures import FALLBACK, SPILL, UPLOAD
from fuseline.profiling.history import Record
from fuseline.profiling.lines import Site
from fuseline.runtime.launch.executable import Executable, Prepared, prepare_each
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.memory.pool import Buffer, size_class
from fuseline.runtime.memory.residency import Residency
from fuseline.runtime.memory.storage import Data
from fuseline.runtime.memory.transfers import view_of

_TILES_IN_FLIGHT = 3  # one coming, one computed and one going
_LARGEST_TILE = 192 << 20  # bytes; the first upload and the last download hide behind nothing


def footprint(step: Step, prepared: Prepared) -> int:
    wholes = {stored.block: stored.whole.nbytes for stored in (*step.reads, *step.writes)}
    return sum(map(size_class, (*wholes.values(), *prepared.scratch)))


class Paging:
    """Everything that can be refused is refused when this is built. `misfit` is then the step at fault."""

    _work: PlanWork  # the step that is running
    _site: Callable[[], Site | None]

    def __init__(self, executable: Executable, residency: Residency, kernels: KernelCache) -> None:
        self._executable, self._residency, self._steps = executable, residency, executable.plan.steps
        self._tiled: dict[int, tuple[Tiling, list[list[Prepared]]]] = {}
        self.misfit: int | None = None
        budget, config = residency.usable(residency.config), residency.config
        for number, (step, prepared) in enumerate(zip(self._steps, executable.prepared, strict=True)):
            if footprint(step, prepared) <= (residency.host_capacity if number in executable.lacks else budget):
                continue
            tiling = None
            storable = sum(write.whole.nbytes for write in step.writes) <= residency.host_capacity
            if isinstance(step.work, Spec) and storable and number not in executable.lacks:
                nbytes = {stored.block: stored.whole.nbytes for stored in (*step.reads, *step.writes)}
                lengths = tuple(nbytes[b] // d.itemsize for b, d in zip(step.blocks, step.work.buffers, strict=True))
                rooms = min(budget // (_TILES_IN_FLIGHT + 1), _LARGEST_TILE), budget * 3 // 4
                tiling = next(filter(None, (cut_into_tiles(step.work, step.sizes, lengths, r) for r in rooms)), None)
            if tiling is None:
                self.misfit = number
                return
            work = [[(spec, tile.sizes) for tile in tiles] for spec, tiles in tiling.phases]
            self._tiled[number] = tiling, [prepare_each(w, kernels, config) for w in work]

    def _need(self, buffer: Buffer | None, nbytes: int) -> Buffer:
        if buffer is None:
            raise self._residency.out_of_memory("a step, with other programs on the device,", nbytes)
        return buffer

    def run(self, pages: dict[int, Data], scalars: Sequence[Any], work: PlanWork) -> None:
        """`pages` has the inputs by block, and gets the results."""
        residency, lasting = self._residency, self._executable.plan.lasting
        uses: dict[int, deque[tuple[int, bool]]] = defaultdict(deque)  # each step, and whether it reads the block
        for number, step in enumerate(self._steps):
            reading = {read.block for read in step.reads}
            for block in reading | {write.block for write in step.writes}:
                uses[block].append((number, block in reading))

        def upcoming() -> Mapping[Data, int]:
            return {page: uses[block][0][0] for block, page in pages.items() if uses[block]}

        before, residency.upcoming = residency.upcoming, upcoming
        try:
            for number, step in enumerate(self._steps):
                self._work, self._site = work.part(number), partial(work.site_of, number)
                if residency.order.clock.on:
                    blamed.set(lambda _: self._site())
                for read in step.reads:  # Blank memory may have the block of an earlier, smaller value.
                    if read.block not in pages or pages[read.block].whole.nbytes != read.whole.nbytes:
                        pages[read.block] = Data(read.whole, None)
                if number in self._executable.lacks:
                    self._run_on_host(number, pages, scalars)
                else:
                    (self._run_tiles if number in self._tiled else self._run_whole)(number, pages, scalars)
                for block in {stored.block for stored in (*step.reads, *step.writes)}:
                    uses[block].popleft()
                    if not (uses[block][0][1] if uses[block] else block in lasting):
                        pages.pop(block).fail(None)
            for _, block, whole in self._executable.plan.outputs:
                if block not in pages or pages[block].whole != whole:  # It is blank, and nothing wrote to it.
                    pages[block] = Data(whole, None)
        finally:
            residency.upcoming = before

    def _run_whole(self, number: int, pages: dict[int, Data], scalars: Sequence[Any]) -> None:
        residency, step, prepared = self._residency, self._steps[number], self._executable.prepared[number]
        needed = {pages[read.block] for read in step.reads}
        buffers = {r.block: self._need(residency.bring(pages[r.block], needed), r.nbytes) for r in step.reads}
        for _, block, whole, _ in step.writes:
            if block not in buffers:
                buffers[block] = self._need(residency.obtain(size_class(whole.nbytes), needed), whole.nbytes)
        scratch = [self._need(residency.obtain(size_class(nbytes), needed), nbytes) for nbytes in prepared.scratch]
        elsewhere = number + 1 in self._tiled or number + 1 in self._executable.lacks
        if residency.config.prefetch and number + 1 < len(self._steps) and not elsewhere:
            # Asked for now, it takes the place of something older, and so need not wait for this step.
            coming = {pages[r.block] for r in self._steps[number + 1].reads if r.block in pages.keys() - buffers.keys()}
            if (
                footprint(step, prepared) + sum(size_class(page.whole.nbytes) for page in coming)
                <= residency.pool.budget
            ):
                for page in coming:
                    residency.bring(page, needed | coming)
        memories = [buffers[block].memory for block in step.blocks] + [buffer.memory for buffer in scratch]
        self._launch(prepared, memories, self._executable.calls[number][2](scalars))
        for _, block, whole, _ in step.writes:
            if block in pages:
                pages[block].fail(None)
            pages[block] = Data.computed(whole, buffers[block])

    def _launch(self, prepared: Prepared, memories: Sequence[Memory], scalars: Sequence[Any]) -> None:
        order = self._residency.order
        order.before(order.main, memories)
        timing = order.clock.begin(order.main)
        prepared.launch(memories, scalars, order.main)
        order.after(order.main, memories)
        pool = self._residency.pool
        order.clock.end(timing, Record(self._work, perf_counter(), memory=(pool.used, pool.idle)), order.main)
        counters.launches += prepared.launches

    def _spill_spaces(self, step: Step, pages: dict[int, Data], count_as_spill: bool) -> dict[int, Buffer]:
        """A place in the host's memory for each of a step's blocks. The pages that it writes will be only there."""
        residency, spaces = self._residency, dict[int, Buffer]()
        for read in step.reads:
            residency.copy_to_spill_space(page := pages[read.block], count_as_spill)
            assert page.spilled is not None
            spaces[read.block] = page.spilled
        for write in step.writes:
            if write.block in pages:
                pages[write.block].fail(None)
            space = spaces.get(write.block) or residency.spill_space(write.whole.nbytes, count_as_spill)
            spaces[write.block] = residency.private(space)
            pages[write.block] = Data(write.whole, None)
            pages[write.block].spilled = spaces[write.block]
        return spaces

    def _run_on_host(self, number: int, pages: dict[int, Data], scalars: Sequence[Any]) -> None:
        step, prepared = self._steps[number], self._executable.prepared[number]
        spaces = self._spill_spaces(step, pages, count_as_spill=False)
        for space in spaces.values():
            self._residency.order.finish(space.memory)
        hosts = [view_of(spaces[block].memory, 0, spaces[block].memory.nbytes) for block in step.blocks]
        hosts += [np.empty(nbytes, np.uint8) for nbytes in prepared.scratch]
        memories = [Memory(host.ctypes.data, host.nbytes, host) for host in hosts]
        start, name = perf_counter(), f"for lack of {self._executable.lacks[number]}"
        prepared.launch(memories, self._executable.calls[number][2](scalars), None)
        self._residency.order.clock.add(host_record(FALLBACK, name, self._site(), start, perf_counter()))
        counters.launches += prepared.launches
        counters.host_fallbacks += 1

    def _run_tiles(self, number: int, pages: dict[int, Data], scalars: Sequence[Any]) -> None:
        residency, step, (tiling, launches) = self._residency, self._steps[number], self._tiled[number]
        spaces = self._spill_spaces(step, pages, count_as_spill=True)
        partials = [
            residency.spill_space(dtype.itemsize * length, count_as_spill=False) for dtype, length in tiling.partials
        ]
        backing = [spaces[step.blocks[origin]].memory for origin in tiling.origins] + [
            space.memory for space in partials
        ]
        for (spec, tiles), prepared in zip(tiling.phases, launches, strict=True):
            self._run_phase(spec, tiles, prepared, backing, self._executable.calls[number][2](scalars))

    def _run_phase(
        self,
        spec: Spec,
        tiles: Sequence[Tile],
        launches: Sequence[Prepared],
        backing: Sequence[Memory],
        scalars: Sequence[Any],
    ) -> None:
        """Tiles write apart from each other and from what others read, so only the phase as a whole is ordered."""
        residency, order, backend = self._residency, self._residency.order, self._residency.backend
        up, down = order.for_upload(residency.config), order.for_download(residency.config)
        for block in backing:
            order.finish(block)
        sizes = [max(column) for column in zip(*(window_bytes(spec, tile) for tile in tiles), strict=True)]
        scratch = [max(prepared.scratch, default=0) for prepared in launches]
        count = max(len(prepared.scratch) for prepared in launches)
        spare = [self._need(residency.obtain(size_class(max(scratch)), ()), max(scratch)) for _ in range(count)]
        sets: deque[list[Buffer]] = deque()
        while len(sets) < min(len(tiles), _TILES_IN_FLIGHT if residency.config.prefetch else 1):
            found = [residency.obtain(size_class(nbytes), ()) for nbytes in sizes]
            if sets and None in found:
                break
            sets.append([self._need(buffer, sum(sizes)) for buffer in found])
        try:
            for tile, prepared in zip(tiles, launches, strict=True):
                sets.rotate(-1)
                placed = [
                    (w, b.memory, spec.buffers[w.buffer].itemsize) for w, b in zip(tile.windows, sets[0], strict=True)
                ]
                memories = [memory for _, memory, _ in placed]
                order.before(up, memories)
                for window, memory, width in placed:
                    if window.read:
                        host = view_of(
                            backing[window.buffer], window.start * width, (window.stop - window.start) * width
                        )
                        timing = order.clock.begin(up)
                        backend.upload(host, memory, up)
                        order.clock.after_copy(timing, UPLOAD, host.nbytes, up)
                        counters.bytes_to_device += host.nbytes
                order.after(up, memories)
                bound = {window.buffer: memory for window, memory, _ in placed}
                arguments = [bound.get(buffer, memories[0]) for buffer in range(len(spec.buffers))]
                self._launch(
                    prepared, arguments + [buffer.memory for buffer in spare[: len(prepared.scratch)]], scalars
                )
                order.before(down, memories)
                for window, memory, width in placed:
                    if window.written:
                        host = view_of(
                            backing[window.buffer], window.first * width, (window.stop - window.first) * width
                        )
                        part = backend.part(memory, (window.first - window.start) * width, host.nbytes)
                        timing = order.clock.begin(down)
                        backend.download(part, host, down)
                        order.clock.after_copy(timing, SPILL, host.nbytes, down)
                        counters.bytes_to_host += host.nbytes
                order.after(down, memories)
        finally:
            backend.wait(down, backend.record(up))
            order.after(down, backing)
