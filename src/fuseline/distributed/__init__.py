"""Data-parallel training: one function runs in a worker for each device, and the workers average their gradients."""

from fuseline.distributed._averaging import mean
from fuseline.distributed._errors import WorkerMismatchError
from fuseline.distributed._group import rank, size
from fuseline.distributed._supervisor import run

__all__ = ["WorkerMismatchError", "mean", "rank", "run", "size"]
