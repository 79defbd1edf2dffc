"""Hold jobs, give them to workers in batches, and see that each ends exactly once.

A request is in one place: waiting, backing off, or sent. One lock guards all three, and whoever changes them also
dispatches, so that an idle worker costs a job no hand-over between threads. Futures are ended outside the lock, since
their callbacks may submit, and never by a thread that submits, which Ctrl-C may stop anywhere.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from fuseline.jobs._errors import JobError, JobTimeoutError, QueueFullError, ServiceClosedError, WorkerLostError
from fuseline.jobs._futures import JobMetrics, Request
from fuseline.jobs._messages import Batch, Part
from fuseline.jobs._packing import ARRAY, error_from, put_together
from fuseline.jobs._placement import READY, Member, candidates
from fuseline.jobs._pool import Crew
from fuseline.jobs._stats import Tally
from fuseline.jobs._waiting import Waiting

_QUICK = 0.005  # seconds; only behind a batch this short may another be sent ahead of time
_URGENT_IN_A_ROW = 4  # batches, after which ordinary work has a turn
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.05, 2.0
_SWEEP_EVERY = 0.005  # seconds at least, since it looks at every job
_SWEEP_SPACING = 10  # times what the last one took, at least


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
        self._open: dict[Request, None] = {}  # all that have not ended, in order of arrival
        self._suspects: set[Request] = set()  # those that may have taken a worker down, and have not ended
        self._first_deadline = self._batch_due = math.inf
        self.closed, self._withdrawal = False, self._withdraw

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
            try:
                self.tally.counts["submitted"] += 1
                request.future._withdraw, request.future._request = self._withdrawal, request
                self._open[request] = None
                alike = waiting.add(request)
                if request.deadline < self._first_deadline:
                    self._first_deadline = request.deadline
                    self.crew.wake_by(request.deadline)
                if alike == 1 or not alike % request.group[0]:  # Else no worker could take the first of its group.
                    self._dispatch()
            except BaseException:
                request.future.cancel()
                self._mend()
                raise

    def _mend(self) -> None:
        """Make the queues anew, after Ctrl-C has stopped a change to them."""
        placed = {*self._backing_off, *self.crew.requests()}
        for waiting in self._waiting:
            waiting.clear()
        for request in [request for request in self._open if request not in placed]:
            if request.future.cancelled():
                self._end(request, None, None)
            else:
                self._waiting[request.hints.high_priority].add(request)
        self._first_deadline = 0.0
        self._room.notify_all()
        self.crew.wake_by(0.0)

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
        with self.lock:
            try:
                self._remove(request)
                self._end(request, None, None)
                self._room.notify_all()
            except BaseException:
                self._mend()
                raise

    def _end(self, request: Request, value: Any, error: Exception | None) -> None:
        """It is counted now, so that whoever sees its future end finds it in the figures."""
        if request not in self._open:
            return
        outcome = "cancelled"
        if request.future._claim():
            outcome = "succeeded" if error is None else "timed_out" if type(error) is JobTimeoutError else "failed"
            self._ended.append((request, value, error))
        del self._open[request]
        self._suspects.discard(request)
        request.arrays, request.future._request = (), None
        self.tally.counts[outcome] += 1
        if self.closed and not self._open:
            self._quiet.notify_all()

    def _deliver(self) -> None:
        while self._ended:
            try:
                request, value, error = self._ended.popleft()
            except IndexError:  # Another thread took the last.
                break
            try:
                if error is None:
                    request.future.set_result(value)
                else:
                    request.future.set_exception(error)
            except BaseException:  # A future lets a callback's SystemExit through, which would end this thread.
                if not self.crew.is_own_thread():
                    raise
                logging.getLogger("fuseline").exception("a callback of the job %r raised", request.job.name)

    def _dispatch(self) -> None:
        ordinary, urgent = self._waiting
        now, self._batch_due = monotonic(), math.inf
        while (
            urgent.count and (self._serve(ordinary, now, _URGENT_IN_A_ROW) or self._serve(urgent, now))
        ) or self._serve(ordinary, now):
            self._room.notify_all()

    def _has_room(self, member: Member, now: float) -> bool:
        """A second batch hides the first's way back, but can no longer be cancelled, overtaken or given elsewhere.

        The answer is the same for every job, or a stream of those that may follow would shut out the rest. While
        there are suspects no worker gets one, so that the next loss shows which is at fault.
        """
        if member.state != READY or len(member.sent) != 1 or self._suspects:
            return member.state == READY and not member.sent
        first = member.sent[0]
        takes = self._takes.get(first.requests[0].job.key, math.inf) if first.requests else 0
        return max(takes, now - first.began) < _QUICK

    def _serve(self, waiting: Waiting, now: float, overtaken: int = 0) -> bool:
        """Send one batch, to a worker on which ordinary work has been overtaken at least that often."""
        if not waiting.count:
            return False
        ready = [
            member for member in self.crew.members if member.overtaken >= overtaken and self._has_room(member, now)
        ]
        if not ready:
            return False
        for route, groups in waiting.routes.items():
            key, group = next(iter(groups.items()))
            first = next(iter(group))
            free = [m for m in candidates(route, self.crew.members, now) if m in ready]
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
        if not request.future._claim():  # Its `cancel` is waiting for the lock.
            self._end(request, None, None)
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

        member.overtaken = member.overtaken + 1 if first.hints.high_priority and self._waiting[0].count else 0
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
                if request not in self._open:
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
        in_doubt = behind and self.crew.engine.loses_reports
        if len(running) == 1 and not member.hung and not in_doubt:
            (request,), running = running, ()
            if request in self._open and not self._retry(request, monotonic()):
                tries = f"{request.attempts} attempt{'s' * (request.attempts > 1)}"
                told = f"the job {request.job.name!r} lost its worker on {member.device}, after {tries}: {cause}"
                self._end(request, None, WorkerLostError(told))
        for request in running:
            request.alone()
        self._suspects.update(request for request in running if request in self._open)
        for request in reversed([*running, *behind]):
            if request in self._open:
                self._waiting[request.hints.high_priority].add(request, first=True)

    def tick(self, now: float) -> float:
        """Do what is due. Returns when it is next needed."""
        for request in [request for request, due in self._backing_off.items() if due <= now]:
            del self._backing_off[request]
            self._waiting[request.hints.high_priority].add(request, first=True)
        if now >= self._first_deadline:
            first = self._sweep(now)
            self._first_deadline = max(first, now + max(_SWEEP_EVERY, _SWEEP_SPACING * (monotonic() - now)))
        self._dispatch()
        return min(self._first_deadline, self._batch_due, *self._backing_off.values())

    def forget(self, job: int) -> None:
        self._takes.pop(job, None)

    def _remove(self, request: Request) -> None:
        self._waiting[request.hints.high_priority].discard(request)
        self._backing_off.pop(request, None)

    def _sweep(self, now: float) -> float:
        """End the jobs whose time is up. Returns the next deadline."""
        sent = set(self.crew.requests())
        for request in [request for request in self._open if request.deadline <= now]:
            self._remove(request)
            self._expire(request, "it ran" if request in sent else "it waited for a worker")
        self._room.notify_all()
        return min([request.deadline for request in self._open], default=math.inf)

    def close(self, cancel: bool) -> None:
        """Take no more. Then wait for every job to end, or end them now."""
        with self.lock:
            self.closed = True
            self._room.notify_all()
            while not cancel and self._open:
                self._quiet.wait()
            for request in (left := list(self._open)):  # None may start while the callbacks of others run.
                self._remove(request)
        for request in left:
            request.future.cancel()
        with self.lock:
            for request in list(self._open):
                self._remove(request)
                self._end(
                    request, None, ServiceClosedError(f"the service was closed before {request.job.name!r} ended")
                )
        self._deliver()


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
