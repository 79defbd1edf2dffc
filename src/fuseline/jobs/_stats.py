"""A service's figures, for the program and for Prometheus."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_LATEST = 2048  # jobs, or batches
_QUANTILES = (0.5, 0.95, 0.99)


@dataclass(frozen=True)
class WorkerStats:
    name: str
    device: str
    state: str  # starting, idle, busy or resting
    health: str | None  # its device's status, as it last told
    free_bytes: int | None  # of its memory budget
    running: int  # jobs that have gone to it
    restarts: int
    pid: int | None  # on its own machine


@dataclass(frozen=True)
class ServiceStats:
    """Counts are from the service's start. The mappings go from a quantile to a value, over the latest 2,048."""

    name: str
    queued: int
    running: int
    submitted: int
    succeeded: int
    failed: int
    timed_out: int
    cancelled: int
    refused: int  # by a full queue
    retries: int
    batches: int
    batch_size: Mapping[float, float]
    queue_time: Mapping[float, float]  # seconds
    latency: Mapping[float, float]  # seconds from a job's submission to its result
    workers: Sequence[WorkerStats]


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.latest = {name: deque[float](maxlen=_LATEST) for name in ("batch_size", "queue_time", "latency")}

    def stats(self, name: str, queued: int, workers: Sequence[WorkerStats]) -> ServiceStats:
        names = "submitted", "succeeded", "failed", "timed_out", "cancelled", "refused", "retries", "batches"
        batch_size, queue_time, latency = (
            dict(zip(_QUANTILES, np.quantile(own, _QUANTILES, method="inverted_cdf").tolist(), strict=True))
            if own
            else {}
            for own in self.latest.values()
        )
        return ServiceStats(
            name,
            queued,
            sum(worker.running for worker in workers),
            **{name: self.counts[name] for name in names},
            batch_size=batch_size,
            queue_time=queue_time,
            latency=latency,
            workers=workers,
        )
