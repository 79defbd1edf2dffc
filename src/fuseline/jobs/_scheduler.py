"""Hold jobs, give them to workers in batches, and see that each ends exactly once.

A request is in one place: waiting, backing off, or sent. One lock guards all three, and whoever changes them also
dispatches, so that an idle worker costs a job no hand-over between threads. Futures are ended outside the lock, since
their callbacks may submit.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from fuseline.jobs._crew import Crew
from fuseline.jobs._errors import JobError, JobTimeoutError, QueueFullError, ServiceClosedError, WorkerLostError
from fuseline.jobs._futures import JobMetrics, Request
from fuseline.jobs._messages import Batch, Part
from fuseline.jobs._packing import ARRAY, error_from, put_together
from fuseline.jobs._placement import READY, Member, candidates
from fuseline.jobs._stats import Tally
from fuseline.jobs._waiting import Waiting

_QUICK = 0.005  # seconds; only behind a batch this short may another be sent ahead of time
_URGENT_IN_A_ROW = 4  # batches, after which ordinary work has a turn
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.05, 2.0
_SWEEP_EVERY = 0.005  # seconds at least, since it looks at every job


class Limits(NamedTuple):
    max_queued: int
    block: bool
    max_retries: int
    batch_wait: float


class Scheduler:
    def __init__(self, crew: Crew, limits: Limits) -> None:
        self.crew, self._limits, self.tally = crew, limits, Tally()
        self.lock = crew.lock
        self._room, self._quiet = threading.Condition(self.lock), threading.Condition(self.lock)
        self._waiting = Waiting(), Waiting()  # ordinary, and high priority
        self._backing_off: dict[Request, float] = {}
        self._ended: deque[tuple[Request, Any, Exception | None]] = deque()
        self._takes: dict[int, float] = {}  # by job: the seconds of its last batch
        self._open = self._urgent_streak = 0  # the first counts futures that have not ended
        self._first_deadline = self._batch_due = math.inf
        self.closed = False

    @property
    def queued(self) -> int:
        return sum(waiting.count for waiting in self._waiting) + len(self._backing_off)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock, and afterwards dispatch and end the futures that are due."""
        try:
            with self.lock:
                yield
                self._dispatch()
        finally:
            self._deliver()

    def submit(self, request: Request) -> None:
        waiting = self._waiting[request.hints.high_priority]
        with self.lock:
            if self.closed or waiting.count >= self._limits.max_queued:
                self._wait_for_room(request, waiting)
            request.future._withdraw = partial(self._withdraw, request)
            alike, self._open = waiting.add(request), self._open + 1
            self.tally.counts["submitted"] += 1
            if request.deadline < self._first_deadline:
                self._first_deadline = request.deadline
                self.crew.wake_by(request.deadline)
            if alike > 1 and alike % request.group[0]:  # No worker could take the first of its group.
                return
            self._dispatch()
        self._deliver()

    def _wait_for_room(self, request: Request, waiting: Waiting) -> None:
        """The service's own threads run callbacks, and would wait for themselves."""
        if self._limits.block and not self.crew.is_own_thread():
            room = self._limits.max_queued
            self._room.wait_for(lambda: self.closed or waiting.count < room, _wait_until(request.deadline))
        if self.closed:
            raise ServiceClosedError("the service has been closed")
        if waiting.count >= self._limits.max_queued:
            self.tally.counts["refused"] += 1
            raise QueueFullError(
                f"{waiting.count:,} jobs are waiting, which is max_queued; submit fewer at once, or raise it"
            )

    def _withdraw(self, request: Request) -> None:
        if self.lock._is_owned():  # type: ignore[attr-defined]  # A finaliser called. It goes when its turn comes.
            return
        with self.changing():
            if not request.started:
                self._waiting[request.hints.high_priority].discard(request)
                self._end(request, None, None)
                self._room.notify_all()

    def _end(self, request: Request, value: Any, error: Exception | None) -> None:
        if not request.ended:
            request.ended, request.arrays, request.future._withdraw = True, (), None
            self._ended.append((request, value, error))

    def _deliver(self) -> None:
        outcomes: list[str] = []
        try:
            while self._ended:
                try:
                    request, value, error = self._ended.popleft()
                except IndexError:  # Another thread took the last.
                    break
                if not (request.started or request.future.set_running_or_notify_cancel()):
                    outcomes.append("cancelled")
                elif error is None:
                    outcomes.append("succeeded")
                    request.future.set_result(value)
                else:
                    outcomes.append("timed_out" if type(error) is JobTimeoutError else "failed")
                    request.future.set_exception(error)
        finally:
            if outcomes:
                with self.lock:
                    self.tally.counts.update(outcomes)
                    self._open -= len(outcomes)
                    if self.closed:
                        self._quiet.notify_all()

    def _dispatch(self) -> None:
        ordinary, urgent = self._waiting
        now, self._batch_due = monotonic(), math.inf
        while ordinary.count or urgent.count:
            order = (ordinary, urgent) if self._urgent_streak >= _URGENT_IN_A_ROW else (urgent, ordinary)
            served = next((waiting for waiting in order if waiting.count and self._serve(waiting, now)), None)
            if served is None:
                break
            self._urgent_streak = (self._urgent_streak + 1) * (served is urgent)
            self._room.notify_all()

    def _has_room(self, member: Member, job: int, now: float) -> bool:
        """A second batch hides the first's way back, but can no longer be cancelled, overtaken or given elsewhere."""
        if member.state != READY or len(member.sent) != 1:
            return member.state == READY and not member.sent
        first = member.sent[0]
        takes = self._takes.get(first.requests[0].job.key, math.inf) if first.requests else 0
        return max(takes, self._takes.get(job, math.inf), now - first.began) < _QUICK

    def _serve(self, waiting: Waiting, now: float) -> bool:
        for route, groups in waiting.routes.items():
            key, group = next(iter(groups.items()))
            first = next(iter(group))
            free = [m for m in candidates(route, self.crew.members, now) if self._has_room(m, first.job.key, now)]
            if not free:
                continue
            member, due = min(free, key=Member.rank), first.submitted + self._limits.batch_wait
            if member.sent and len(group) < first.group[0] and now < due and not first.hints.high_priority:
                self._batch_due = min(self._batch_due, due)
                self.crew.wake_by(due)
                continue
            if requests := [each for each in waiting.take(route, key, first.group[0]) if self._starts(each, now)]:
                self._send(member, requests, now)
            return True
        return False

    def _starts(self, request: Request, now: float) -> bool:
        if request.deadline <= now:
            self._expire(request, "it waited for a worker")
            return False
        if not request.started:
            request.started = True
            if not request.future.set_running_or_notify_cancel():  # Its `cancel` is waiting for the lock.
                request.ended, request.future._withdraw, self._open = True, None, self._open - 1
                self.tally.counts["cancelled"] += 1
                self._quiet.notify_all()
                return False
        request.sent, request.attempts = now, request.attempts + 1
        return True

    def _send(self, member: Member, requests: Sequence[Request], now: float) -> None:
        first = requests[0]

        def batch() -> Batch:
            arrays = first.arrays
            if first.job.batched:
                arrays = [
                    np.array(column, column[0].dtype) for column in zip(*[r.arrays for r in requests], strict=True)
                ]
            left, hints = [request.deadline - now for request in requests], first.hints
            most = first.group[0]
            return Batch(first.job.key, first.form, arrays, most, left, hints.high_priority, hints.persistent)

        self.crew.send(member, requests, batch, now)
        self.tally.counts["batches"] += 1

    def _expire(self, request: Request, doing: str) -> None:
        limit = f"{request.hints._seconds:g} s{' (the default)' * (request.hints.timeout is None)}"
        self._end(
            request, None, JobTimeoutError(f"the job {request.job.name!r} passed its timeout of {limit} as {doing}")
        )

    def reported(self, member: Member, requests: Sequence[Request], parts: Sequence[Part]) -> None:
        now, latest = monotonic(), self.tally.latest
        self._takes[requests[0].job.key] = sum(part.seconds for part in parts)
        for part in parts:
            own = [requests[item] for item in part.items]
            if part.expired:
                for request in own:
                    self._expire(request, "it waited for its worker")
                continue
            facts, on_cpu = (member.device, member.post.name, len(own)), not member.post.gpu
            for row, request in enumerate(own):
                if request.ended:
                    continue
                waited = request.sent - request.submitted
                instead = on_cpu and request.route.prefer_gpu and not member.answers_to(request.route.preferred_device)
                request.future.metrics = JobMetrics(*facts, waited, part.seconds, request.attempts, instead)
                if part.error is None:
                    self._end(request, *_result(part, row if request.job.batched else None))
                elif not (part.retry and self._retry(request, now)):
                    self._end(request, None, error_from(part.error))
            latest["batch_size"].append(len(own))
            latest["queue_time"].extend([request.sent - request.submitted for request in own])
            latest["latency"].extend([now - request.submitted for request in own])

    def _retry(self, request: Request, now: float) -> bool:
        allowed = self._limits.max_retries if request.hints.max_retries is None else request.hints.max_retries
        if request.retries >= allowed:
            return False
        due = self._backing_off[request] = now + min(_FIRST_BACK_OFF * 2 ** min(request.retries, 16), _LONGEST_BACK_OFF)
        request.retries, request.future.metrics = request.retries + 1, None
        self.tally.counts["retries"] += 1
        self.crew.wake_by(due)
        return True

    def lost(self, member: Member, running: Sequence[Request], behind: Sequence[Request], cause: str) -> None:
        """Only a job that ran alone can be at fault, so only that one uses up a retry."""
        for request in behind:
            request.attempts -= 1
        if len(running) == 1 and not member.hung:
            (request,), running = running, ()
            if not (request.ended or self._retry(request, monotonic())):
                tries = f"{request.attempts} attempt{'s' * (request.attempts > 1)}"
                told = f"the job {request.job.name!r} lost its worker on {member.device}, after {tries}: {cause}"
                self._end(request, None, WorkerLostError(told))
        for request in running:
            request.alone()
        for request in reversed([*running, *behind]):
            if not request.ended:
                self._waiting[request.hints.high_priority].add(request, first=True)

    def tick(self, now: float) -> float:
        """Do what is due. Returns when it is next needed."""
        for request in [request for request, due in self._backing_off.items() if due <= now]:
            del self._backing_off[request]
            self._waiting[request.hints.high_priority].add(request, first=True)
        if now >= self._first_deadline:
            self._first_deadline = max(self._sweep(now), now + _SWEEP_EVERY)
        self._dispatch()
        return min(self._first_deadline, self._batch_due, *self._backing_off.values())

    def forget(self, job: int) -> None:
        self._takes.pop(job, None)

    def _unsent(self) -> list[Request]:
        return [*self._waiting[0], *self._waiting[1], *self._backing_off]

    def _remove(self, request: Request) -> None:
        self._waiting[request.hints.high_priority].discard(request)
        self._backing_off.pop(request, None)

    def _sweep(self, now: float) -> float:
        """End the jobs whose time is up. Returns the next deadline."""
        unsent, sent = self._unsent(), list(self.crew.requests())
        for request in [request for request in unsent if request.deadline <= now]:
            self._remove(request)
            self._expire(request, "it waited for a worker")
            self._room.notify_all()
        for request in [request for request in sent if request.deadline <= now]:
            self._expire(request, "it ran")
        return min([request.deadline for request in (*unsent, *sent) if not request.ended], default=math.inf)

    def close(self, cancel: bool) -> None:
        """Take no more. Then wait for every job to end, or end them now."""
        with self.lock:
            self.closed = True
            self._room.notify_all()
            futures = [request.future for request in self._unsent()] if cancel else []
            while not cancel and self._open:
                self._quiet.wait()
        for future in futures:
            future.cancel()
        with self.changing():
            for request in (*self._unsent(), *self.crew.requests()):
                self._remove(request)
                self._end(
                    request, None, ServiceClosedError(f"the service was closed before {request.job.name!r} ended")
                )


def _wait_until(deadline: float) -> float:
    return min(max(deadline - monotonic(), 0), threading.TIMEOUT_MAX)


def _result(part: Part, row: int | None) -> tuple[Any, Exception | None]:
    """A row is copied, so that one which is kept does not hold its whole batch."""
    if part.form == ARRAY and row is not None:
        return part.arrays[0][row].copy(), None
    try:
        return put_together(part.form, (array if row is None else array[row].copy() for array in part.arrays)), None
    except Exception as cause:
        return None, JobError(f"the job's result cannot be loaded here: {cause!r}")
