"""Track a job from its submission to its end: the caller holds a `JobFuture`, and the scheduler a `Submission`."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple

from fuseline.jobs._hints import Hints
from fuseline.jobs._messages import Definition
from fuseline.jobs._residents import Version


class JobMetrics(NamedTuple):
    """Of a job's last attempt. Times are in seconds."""

    device: str  # where it ran, such as cuda:0
    worker: str
    batch_size: int  # jobs that ran together
    queue_time: float  # from its submission until it went to that worker
    run_time: float  # of its batch, in the worker
    attempts: int
    gpu_unavailable: bool  # it preferred a GPU, and ran on the CPU


class _Condition(_thread.RLock):  # type: ignore[misc]
    """`threading.Condition` is nine objects for the collector and enters in Python, a third of a small job's time."""

    __slots__ = ("_waiters",)
    wait, notify = threading.Condition.wait, threading.Condition.notify

    def __init__(self) -> None:
        self._waiters: list[Any] = []

    def notify_all(self) -> None:
        if self._waiters:
            self.notify(len(self._waiters))  # type: ignore[misc]


class JobFuture(Future[Any]):
    """It can be awaited too. `metrics` is set just before it ends, if a worker gave its result or its exception."""

    metrics: JobMetrics | None = None
    _submission: Submission | None = None  # until it ends
    _unawaited: set[Submission] | None = None  # of its queue, if that was full
    _withdraw: Callable[[Submission], None]

    def __init__(self) -> None:
        self._condition, self._state = _Condition(), "PENDING"  # type: ignore[assignment]
        self._result = self._exception = None
        self._waiters, self._done_callbacks = [], []  # type: ignore[var-annotated]

    def cancel(self) -> bool:
        """True if it had not gone to a worker. It then never runs."""
        if (cancelled := super().cancel()) and (submission := self._submission):
            self._withdraw(submission)
        return cancelled

    def _claim(self) -> bool:
        """Put it beyond `cancel`, unless that came first. It can be asked again, wherever Ctrl-C stopped it."""
        if self._state == "RUNNING":
            return True
        return self._state in ("PENDING", "CANCELLED") and self.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        if self._unawaited and (submission := self._submission):
            self._unawaited.discard(submission)
        return asyncio.wrap_future(self).__await__()


class Route(NamedTuple):
    """What decides which workers may take a job."""

    preferred_device: str | int | None
    prefer_gpu: bool
    residents: tuple[Version, ...]


@lru_cache(maxsize=256)
def plain_route(preferred_device: str | int | None, prefer_gpu: bool) -> Route:
    return Route(preferred_device, prefer_gpu, ())


class Submission:
    __slots__ = (
        *("arrays", "attempts", "deadline", "form", "future", "group", "held"),
        *("hints", "job", "retries", "route", "sent", "submitted"),
    )

    def __init__(
        self,
        job: Definition,
        held: Version,
        hints: Hints,
        form: Hashable,
        arrays: Sequence[Any],
        route: Route,
        now: float,
    ) -> None:
        self.job, self.hints, self.form, self.arrays, self.route = job, hints, form, arrays, route
        self.future, self.submitted, self.sent, self.deadline = JobFuture(), now, now, now + hints._seconds
        self.held, self.attempts, self.retries = held, 0, 0  # Workers keep the job while its version is held.
        # Submissions with equal groups can be one batch. It begins with the most that one may hold.
        self.group: tuple[Any, ...] = (1, job.key)
        if job.batched:
            self.group = (*hints._batching, job.key, form, *[(array.shape, array.dtype) for array in arrays])

    def alone(self) -> None:
        """It was in a batch that took a worker down."""
        self.group = (1, self.job.key)
