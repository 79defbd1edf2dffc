"""A service that batches, prioritises, times out and retries jobs, in worker processes of its own."""

from fuseline.jobs._errors import (
    JobError,
    JobTimeoutError,
    QueueFullError,
    ServiceClosedError,
    UnknownJobError,
    WorkerLostError,
)
from fuseline.jobs._futures import JobFuture, JobMetrics
from fuseline.jobs._hints import Hints
from fuseline.jobs._padding import Padding
from fuseline.jobs._residents import Resident
from fuseline.jobs._service import Service
from fuseline.jobs._stats import ServiceStats, WorkerStats

__all__ = [
    "Hints",
    "JobError",
    "JobFuture",
    "JobMetrics",
    "JobTimeoutError",
    "Padding",
    "QueueFullError",
    "Resident",
    "Service",
    "ServiceClosedError",
    "ServiceStats",
    "UnknownJobError",
    "WorkerLostError",
    "WorkerStats",
]
