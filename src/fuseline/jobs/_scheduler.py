"""Hold jobs, give them to workers in batches, and see that each ends exactly once.

A submission is in one place: waiting, backing off, or sent. One lock guards all three, and whoever changes them also
dispatches, so that an idle worker costs a job no hand-over between threads. Futures are ended outside the lock, since
their callbacks may submit, and never by a thread that submits, which Ctrl-C may stop anywhere.
"""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from fuseline.jobs._batching import joined
from fuseline.jobs._errors import JobError, JobTimeoutError, QueueFullError, ServiceClosedError, WorkerLostError
from fuseline.jobs._futures import JobMetrics, Submission
from fuseline.jobs._messages import Batch, Part
from fuseline.jobs._packing import error_from, put_together
from fuseline.jobs._placement import READY, Member, Sent, candidates
from fuseline.jobs._pool import WorkerPool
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
    def __init__(self, pool: WorkerPool, limits: Limits) -> None:
        self.pool, self._limits, self.tally = pool, limits, Tally()
        self.lock = pool.lock
        self._room, self._quiet = threading.Condition(self.lock), threading.Condition(self.lock)
        self._waiting = Waiting(), Waiting()  # ordinary, and high priority
        self._backing_off: dict[Submission, float] = {}
        self._ended: deque[tuple[Submission, Any, Exception | None]] = deque()
        self._takes: dict[int, float] = {}  # by job: the seconds of its last batch
        self._open: dict[Submission, None] = {}  # all that have not ended, in order of arrival
        self._suspects: set[Submission] = set()  # those that may have taken a worker down, and have not ended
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

    def submit(self, submission: Submission, awaitable: bool = False) -> None:
        """It is `awaitable` if the program gets its future."""
        waiting = self._waiting[submission.hints.high_priority]
        with self.lock:
            extra = False
            if self.closed or self._is_full(waiting):
                extra = awaitable and self._takes_extra(waiting)
                if not extra:
                    self._wait_for_room(submission, waiting)
            try:
                self.tally.counts["submitted"] += 1
                submission.future._withdraw, submission.future._submission = self._withdrawal, submission
                self._open[submission] = None
                alike = waiting.add(submission)
                if extra:
                    waiting.count_as_extra(submission)
                if submission.deadline < self._first_deadline:
                    self._first_deadline = submission.deadline
                    self.pool.wake_by(submission.deadline)
                if alike == 1 or not alike % submission.group[0]:  # Else no worker could take the first of its group.
                    self._dispatch()
            except BaseException:
                submission.future.cancel()
                self._mend()
                raise

    def _mend(self) -> None:
        """Make the queues anew, after Ctrl-C has stopped a change to them."""
        placed = {*self._backing_off, *self.pool.submissions()}
        for waiting in self._waiting:
            waiting.clear()
        for submission in [submission for submission in self._open if submission not in placed]:
            if submission.future.cancelled():
                self._end(submission, None, None)
            else:
                self._waiting[submission.hints.high_priority].add(submission)
        self._first_deadline = 0.0
        self._room.notify_all()
        self.pool.wake_by(0.0)

    def _is_full(self, waiting: Waiting) -> bool:
        return waiting.places_taken >= self._limits.max_queued

    def _takes_extra(self, waiting: Waiting) -> bool:
        """An event loop must not wait for room. A coroutine that awaits its job is held back by that instead.

        Code that awaits nothing can run in an event loop too, as in a notebook, so only so many of its jobs are taken.
        """
        in_a_loop = (asyncio := sys.modules.get("asyncio")) is not None and asyncio._get_running_loop() is not None
        return in_a_loop and self._limits.block and not self.closed and len(waiting.unawaited) < self._limits.max_queued

    def _wait_for_room(self, submission: Submission, waiting: Waiting) -> None:
        """The service's own threads run callbacks, and would wait for themselves."""
        if self._limits.block and not self.pool.is_own_thread():
            self._room.wait_for(lambda: self.closed or not self._is_full(waiting), _wait_until(submission.deadline))
        if self.closed:
            raise ServiceClosedError("the service has been closed")
        if self._is_full(waiting):
            self.tally.counts["refused"] += 1
            raise QueueFullError(
                f"{waiting.places_taken:,} jobs are waiting, which is max_queued; submit fewer at once, or raise it"
            )

    def _withdraw(self, submission: Submission) -> None:
        if self.lock._is_owned():  # type: ignore[attr-defined]  # A finaliser called. It goes when its turn comes.
            return
        with self.lock:
            try:
                self._remove(submission)
                self._end(submission, None, None)
                self._room.notify_all()
            except BaseException:
                self._mend()
                raise

    def _end(self, submission: Submission, value: Any, error: Exception | None) -> None:
        """It is counted now, so that whoever sees its future end finds it in the figures."""
        if submission not in self._open:
            return
        outcome = "cancelled"
        if submission.future._claim():
            outcome = "succeeded" if error is None else "timed_out" if type(error) is JobTimeoutError else "failed"
            self._ended.append((submission, value, error))
        del self._open[submission]
        self._suspects.discard(submission)
        submission.release()
        self.tally.counts[outcome] += 1
        if self.closed and not self._open:
            self._quiet.notify_all()

    def _deliver(self) -> None:
        while self._ended:
            try:
                submission, value, error = self._ended.popleft()
            except IndexError:  # Another thread took the last.
                break
            try:
                if error is None:
                    submission.future.set_result(value)
                else:
                    submission.future.set_exception(error)
            except BaseException:  # A future lets a callback's SystemExit through, which would end this thread.
                if not self.pool.is_own_thread():
                    raise
                logging.getLogger("fuseline").exception("a callback of the job %r raised", submission.job.name)

    def _dispatch(self) -> None:
        ordinary, urgent = self._waiting
        now, self._batch_due = perf_counter(), math.inf
        while (
            urgent.count and (self._serve(ordinary, now, _URGENT_IN_A_ROW) or self._serve(urgent, now))
        ) or self._serve(ordinary, now):
            self._room.notify_all()
        self.pool.warm_ups.serve(now)

    def _has_room(self, member: Member, now: float) -> bool:
        """A second batch hides the first's way back, but can no longer be cancelled, overtaken or given elsewhere.

        The answer is the same for every job, or a stream of those that may follow would shut out the rest. While
        there are suspects no worker gets one, so that the next loss shows which is at fault.
        """
        if member.steps and now >= member.step_due and member.is_sound(now):
            return False
        if member.state != READY or len(member.sent) != 1 or self._suspects:
            return member.state == READY and not member.sent
        first = member.sent[0]
        takes = self._takes.get(first.submissions[0].job.key, math.inf) if first.submissions else 0
        return first.step is None and max(takes, now - first.began) < _QUICK

    def _serve(self, waiting: Waiting, now: float, overtaken: int = 0) -> bool:
        """Send one batch, to a worker on which ordinary work has been overtaken at least that often."""
        if not waiting.count:
            return False
        ready = [
            member for member in self.pool.members if member.overtaken >= overtaken and self._has_room(member, now)
        ]
        if not ready:
            return False
        for route in waiting.routes:
            key, group = waiting.next_group(route)
            first = next(iter(group))
            free = [m for m in candidates(route, self.pool.members, now) if m in ready]
            if not free:
                continue
            member, due = min(free, key=Member.rank), first.submitted + self._limits.batch_wait
            if member.sent and len(group) < first.group[0] and now < due and not first.hints.high_priority:
                self._batch_due = min(self._batch_due, due)
                self.pool.wake_by(due)
                continue
            if submissions := [each for each in waiting.take(route, key, first.group[0]) if self._starts(each, now)]:
                self._send(member, submissions, now)
            return True
        return False

    def _starts(self, submission: Submission, now: float) -> bool:
        if submission.deadline <= now:
            self._expire(submission, "it waited for a worker")
            return False
        if not submission.future._claim():  # Its `cancel` is waiting for the lock.
            self._end(submission, None, None)
            return False
        submission.sent, submission.attempts = now, submission.attempts + 1
        return True

    def _send(self, member: Member, submissions: Sequence[Submission], now: float) -> None:
        first = submissions[0]
        job, item, hints = first.job, first.item, first.hints

        def batch() -> Batch:
            arrays = joined([each.item.arrays for each in submissions])
            left = [submission.deadline - now for submission in submissions]
            rows = [each.item.rows for each in submissions] if job.batching and job.batching.rows else None
            most = job.batching.most_rows(hints.preferred_batch_size) if job.batching else 1
            return Batch(
                job.key, item.form, arrays, most, left, hints.high_priority, hints.persistent, rows, item.bucket
            )

        member.overtaken = member.overtaken + 1 if first.hints.high_priority and self._waiting[0].count else 0
        sent = Sent(submissions, min([submission.deadline for submission in submissions]), now)
        self.pool.send(member, sent, batch, job, first.route.residents)
        self.tally.counts["batches"] += 1

    def _expire(self, submission: Submission, doing: str) -> None:
        limit = f"{submission.hints._seconds:g} s{' (the default)' * (submission.hints.timeout is None)}"
        self._end(
            submission,
            None,
            JobTimeoutError(f"the job {submission.job.name!r} passed its timeout of {limit} as {doing}"),
        )

    def replied(self, member: Member, submissions: Sequence[Submission], parts: Sequence[Part]) -> None:
        now, latest = perf_counter(), self.tally.latest
        self._takes[submissions[0].job.key] = sum(part.seconds for part in parts)
        for part in parts:
            own = [submissions[item] for item in part.items]
            if part.expired:
                for submission in own:
                    self._expire(submission, "it waited for its worker")
                continue
            facts, on_cpu = (member.device, member.slot.name, len(own)), not member.slot.gpu
            row = 0
            for submission in own:
                first, row = row, row + submission.item.rows
                if submission not in self._open:
                    continue
                waited = submission.sent - submission.submitted
                instead = (
                    on_cpu and submission.route.prefer_gpu and not member.answers_to(submission.route.preferred_device)
                )
                submission.future.metrics = JobMetrics(*facts, waited, part.seconds, submission.attempts, instead)
                if part.error is None:
                    self._end(submission, *_result(part, submission, first))
                elif not (part.retry and self._retry(submission, now)):
                    self._end(submission, None, error_from(part.error))
            latest["batch_size"].append(len(own))
            latest["queue_time"].extend([submission.sent - submission.submitted for submission in own])
            latest["latency"].extend([now - submission.submitted for submission in own])

    def _retry(self, submission: Submission, now: float) -> bool:
        allowed = self._limits.max_retries if submission.hints.max_retries is None else submission.hints.max_retries
        if submission.retries >= allowed:
            return False
        due = self._backing_off[submission] = now + min(
            _FIRST_BACK_OFF * 2 ** min(submission.retries, 16), _LONGEST_BACK_OFF
        )
        submission.retries, submission.future.metrics = submission.retries + 1, None
        self.tally.counts["retries"] += 1
        self.pool.wake_by(due)
        return True

    def lost(self, member: Member, running: Sequence[Submission], behind: Sequence[Submission], cause: str) -> None:
        """Only a job that ran alone can be at fault, so only that one uses up a retry."""
        for submission in behind:
            submission.attempts -= 1
        in_doubt = behind and self.pool.engine.loses_replies
        if len(running) == 1 and not member.hung and not in_doubt:
            (submission,), running = running, ()
            if submission in self._open and not self._retry(submission, perf_counter()):
                tries = f"{submission.attempts} attempt{'s' * (submission.attempts > 1)}"
                told = f"the job {submission.job.name!r} lost its worker on {member.device}, after {tries}: {cause}"
                self._end(submission, None, WorkerLostError(told))
        for submission in running:
            submission.alone()
        self._suspects.update(submission for submission in running if submission in self._open)
        for submission in reversed([*running, *behind]):
            if submission in self._open:
                self._waiting[submission.hints.high_priority].add(submission, first=True)

    def tick(self, now: float) -> float:
        """Do what is due. Returns when it is next needed."""
        for submission in [submission for submission, due in self._backing_off.items() if due <= now]:
            del self._backing_off[submission]
            self._waiting[submission.hints.high_priority].add(submission, first=True)
        if now >= self._first_deadline:
            first = self._sweep(now)
            self._first_deadline = max(first, now + max(_SWEEP_EVERY, _SWEEP_SPACING * (perf_counter() - now)))
        self._dispatch()
        return min(self._first_deadline, self._batch_due, *self._backing_off.values())

    def forget(self, job: int) -> None:
        self._takes.pop(job, None)

    def _remove(self, submission: Submission) -> None:
        self._waiting[submission.hints.high_priority].discard(submission)
        self._backing_off.pop(submission, None)

    def _sweep(self, now: float) -> float:
        """End the jobs whose time is up. Returns the next deadline."""
        sent = set(self.pool.submissions())
        for submission in [submission for submission in self._open if submission.deadline <= now]:
            self._remove(submission)
            self._expire(submission, "it ran" if submission in sent else "it waited for a worker")
        self._room.notify_all()
        return min([submission.deadline for submission in self._open], default=math.inf)

    def close(self, cancel: bool) -> None:
        """Take no more. Then wait for every job to end, or end them now."""
        with self.lock:
            self.closed = True
            self._room.notify_all()
            while not cancel and self._open:
                self._quiet.wait()
            for submission in (left := list(self._open)):  # None may start while the callbacks of others run.
                self._remove(submission)
        for submission in left:
            submission.future.cancel()
        with self.lock:
            for submission in list(self._open):
                self._remove(submission)
                self._end(
                    submission, None, ServiceClosedError(f"the service was closed before {submission.job.name!r} ended")
                )
        self._deliver()


def _wait_until(deadline: float) -> float:
    return min(max(deadline - perf_counter(), 0), threading.TIMEOUT_MAX)


def _result(part: Part, submission: Submission, row: int) -> tuple[Any, Exception | None]:
    try:
        if batching := submission.job.batching:
            return batching.share(part.form, part.arrays, part.cuts, row, submission.item), None
        return put_together(part.form, iter(part.arrays)), None
    except Exception as cause:
        return None, JobError(f"the job's result cannot be loaded here: {cause!r}")
