"""What planning and code generation need to know of a device: figures, never a name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    simt: bool  # many threads in groups; otherwise a few threads with vector registers
    lanes: int  # threads in a warp, or float32 values in a vector register
    threads: int  # how many threads the device holds at once
    long_row: int  # a longer reduction is split up, unless there are `many_rows` of them
    many_rows: int
    epilogues: bool = False  # its BLAS can add a bias and apply a ReLU
    max_buffers: int = 48  # arrays that one kernel may name

    @property
    def ordered_stores(self) -> bool:
        """Whether a kernel can write in index order, so that the last of several writes to one place wins."""
        return not self.simt
