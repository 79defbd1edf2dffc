"""A Target describes a device to the planner and the code generator by its figures, and never by its name."""

from collections.abc import Sequence
from dataclasses import dataclass

PACK = 4  # consecutive elements that one thread moves with one instruction
UNIT_THREADS = 2048  # that one multiprocessor holds


@dataclass(frozen=True)
class Target:
    simt: bool  # many threads in groups; otherwise a few threads with vector registers
    lanes: int  # threads in a warp, or float32 values in a vector register
    threads: int  # how many threads the device holds at once
    long_row: int  # a longer reduction is split up, unless there are `many_rows` of them
    many_rows: int
    max_buffers: int = 48  # arrays that one kernel may name
    registers: int = 16  # a CPU's vector registers
    blas: bool = True  # a library does matrix products; otherwise the template does them all
    shuffles: bool = True  # a warp's threads can exchange registers; otherwise they meet in shared memory
    group: int = 256  # threads in a group, as a rule; a power of two, and at least `lanes`
    largest_group: int = 512  # the same, where more threads should share a row
    group_limit: int = 1024  # the most that the device allows
    shared_bytes: int = 48 << 10  # that one group may use
    drivers_bytes: int = 0  # of those, what a driver may take for itself
    unrolls: bool = True  # a thread may take several elements at once, which takes longer to compile
    queues: bool = True  # streams can run side by side
    largest_block: int = 1 << 62  # bytes that a kernel can address in one piece
    pieces: int = 0  # if a larger block comes in pieces, how many pieces a kernel may take in all

    @property
    def ordered_stores(self) -> bool:
        """Whether a kernel can write in index order, so that the last of several writes to one place wins."""
        return not self.simt

    @property
    def units(self) -> int:
        """About how many multiprocessors a GPU has."""
        return max(self.threads // UNIT_THREADS, 1)

    @property
    def group_sizes(self) -> list[int]:
        """Those that are worth comparing. Where the usual one is the largest, the user may have asked for it."""
        others = {max(self.group // 2, self.lanes), self.largest_group} if self.largest_group > self.group else set()
        return sorted({self.group, *others})

    def takes(self, blocks: Sequence[int]) -> bool:
        """Whether one kernel can take blocks of these sizes."""
        if self.pieces:  # An array may lie in a block that is up to a fifth larger than it needs.
            return sum(-(-(nbytes * 6 // 5) // self.largest_block) for nbytes in blocks) <= self.pieces
        return max(blocks, default=0) <= self.largest_block
