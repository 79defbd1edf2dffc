"""Track a job from its submission to its end: the caller holds a `JobFuture`, and the scheduler a `Submission`."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple

from fuseline.jobs._batching import Item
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
def _plain_route(preferred_device: str | int | None, prefer_gpu: bool) -> Route:
    return Route(preferred_device, prefer_gpu, ())


_NOTHING = Item(None, ())


class Submission:
    __slots__ = (
        *("attempts", "deadline", "future", "group", "held", "hints"),
        *("item", "job", "retries", "route", "sent", "submitted"),
    )

    def __init__(self, job: Definition, held: Version, hints: Hints, item: Item, now: float) -> None:
        self.job, self.hints, self.item = job, hints, item
        if item.residents:
            self.route = Route(hints.preferred_device, hints.prefer_gpu, tuple(item.residents))
        else:
            self.route = _plain_route(hints.preferred_device, hints.prefer_gpu)
        self.future, self.submitted, self.sent, self.deadline = JobFuture(), now, now, now + hints._seconds
        self.held, self.attempts, self.retries = held, 0, 0  # Workers keep the job while its version is held.
        # Submissions with equal groups can be one batch. It begins with the most rows that one may hold.
        self.group: tuple[Any, ...] = (1, job.key)
        if job.batching:
            self.group = (job.batching.most_rows(hints.preferred_batch_size), hints.persistent, job.key, item.form)
            for array in item.arrays:
                self.group += (array.shape[1:], array.dtype)

    def release(self) -> None:
        """It has ended. Its rows stay known, since a reply may still hold them before those of others."""
        self.item, self.future._submission = (
            _NOTHING if self.item.rows == 1 else Item(None, (), (), self.item.rows),
            None,
        )

    def alone(self) -> None:
        """It was in a batch that took a worker down."""
        self.group = (1, self.job.key)
