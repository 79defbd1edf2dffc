"""Keep one worker running in each slot of the pool, and replace a worker that dies, hangs or loses its device."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from fuseline.config import Config
from fuseline.jobs._engines.engine import Engine
from fuseline.jobs._futures import Submission
from fuseline.jobs._messages import Batch, Compiling, Definition, Hello, WorkerReply, WorkerRequest
from fuseline.jobs._placement import DOWN, DYING, READY, STARTING, Member, Sent
from fuseline.jobs._residents import Version
from fuseline.jobs._stats import WorkerStats
from fuseline.jobs._warm_up import WarmUps

if TYPE_CHECKING:
    from fuseline.jobs._scheduler import Scheduler

_GRACE = 1.0  # seconds past a job's timeout, since replacing a worker costs about as much
_MOST_EXCUSED = 120.0  # seconds of compiling that add to the grace; a compiler can hang too
_ASKED_EVERY = 2.0  # seconds, of an idle worker
STARTS_IN, _ANSWERS_IN = 120.0, 15.0  # seconds
_JOBS_FIRST = 1.0  # seconds for which a new worker puts the jobs that have waited for it before its warm-ups
_TICK = 0.25
_own = threading.local()


class _Listener:
    def __init__(self, pool: WorkerPool, member: Member) -> None:
        self._pool, self._member = pool, member

    def reply(self, reply: WorkerReply) -> None:
        _own.thread = True
        with self._pool.scheduler.changing():
            self._pool.heard(self._member, reply)

    def compiling(self, notice: Compiling) -> None:
        """A new worker would only have to compile the same again, so the job that is late gets that much longer."""
        with self._pool.lock:
            member = self._member
            if (more := notice.seconds - member.compiled) > 0:
                member.compiled = notice.seconds
                if member.sent and (late := perf_counter() - member.sent[0].due) > 0:
                    member.sent[0].excused += min(more, late)

    def lost(self, cause: str) -> None:
        _own.thread = True
        with self._pool.scheduler.changing():
            self._pool.bury(self._member, cause)


class WorkerPool:
    scheduler: Scheduler

    def __init__(self, engine: Engine, config: Config) -> None:
        self.engine, self._config, self.lock = engine, config, threading.RLock()
        self.members = [Member(slot, since=perf_counter()) for slot in engine.slots]
        self.dropped: deque[int] = deque()  # Finalisers add to it.
        self.changed, self._due, self._ending = threading.Condition(self.lock), 0.0, False
        self._alarm, self.warm_ups = threading.Condition(self.lock), WarmUps(self)
        self._thread = threading.Thread(target=self._watch, name="fuseline-service", daemon=True)

    @staticmethod
    def is_own_thread() -> bool:
        return hasattr(_own, "thread")

    def begin(self, scheduler: Scheduler) -> list[Member]:
        """Wait until each worker has started or failed to, and return the latter."""
        self.scheduler = scheduler
        self._thread.start()
        with self.lock:
            self.changed.wait_for(lambda: all(member.condition or member.cause for member in self.members))
            return [member for member in self.members if not member.condition]

    def submissions(self) -> Iterator[Submission]:
        return (submission for member in self.members for sent in member.sent for submission in sent.submissions)

    def wake_by(self, time: float) -> None:
        if time < self._due:
            self._due = time
            self._alarm.notify()

    def _watch(self) -> None:
        _own.thread = True
        while not self._ending:
            with self.scheduler.changing():
                now = perf_counter()
                self._look_after(now)
                self._due = min(self.scheduler.tick(now), now + _TICK)
            with self.lock:
                while not self._ending and (left := self._due - perf_counter()) > 0:
                    self._alarm.wait(left)

    def _look_after(self, now: float) -> None:
        while self.dropped:
            key = self.dropped.popleft()
            self.scheduler.forget(key)
            for member in [member for member in self.members if key in member.has]:
                member.has.remove(key)
                member.dropped.append(key)
        for member in self.members:
            if member.state == DOWN and now >= member.rests_until and not self._ending:
                self._start(member, now)
            elif member.state in (STARTING, READY) and member.sent:
                if now > (first := member.sent[0]).due + _GRACE + min(first.excused, _MOST_EXCUSED):
                    member.hung = True
                    self._kill(member, "it passed a job's timeout" if first.submissions else "it did not answer")
            elif member.state == READY and (member.dropped or now - member.heard > _ASKED_EVERY):
                self.send(member, Sent((), now + _ANSWERS_IN, now), lambda: None)

    def _start(self, member: Member, now: float) -> None:
        member.state, member.hung, member.restarts = STARTING, False, member.restarts + (member.link is not None)
        member.compiled = 0.0
        member.sent.append(Sent((), now + STARTS_IN, now))
        try:
            member.link = self.engine.start(member.slot, _Listener(self, member))
        except Exception as error:  # Such as too many open files.
            return self.bury(member, f"starting it raised {error!r}")
        member.link.send(Hello.to(member.slot.device, self._config))

    def _kill(self, member: Member, cause: str) -> None:
        if member.link is not None and member.state in (STARTING, READY):
            member.state, member.cause = DYING, cause
            member.link.kill()

    def send(
        self,
        member: Member,
        sent: Sent,
        batch: Callable[[], Batch | None],
        job: Definition | None = None,
        versions: Sequence[Version] = (),
    ) -> None:
        assert member.link is not None
        try:
            member.sent.append(sent)
            jobs = [job] if job is not None and job.key not in member.has else []
            residents = {version.key: version.kept for version in versions if version.key not in member.has}
            member.has.update([job.key for job in jobs], residents)
            dropped, member.dropped = member.dropped, []
            member.link.send(WorkerRequest(batch(), jobs, residents, dropped, len(member.sent) > 1))
        except BaseException as cause:  # Such as Ctrl-C: the worker may have half of it.
            self._kill(member, f"sending it a batch raised {cause!r}")
            if not isinstance(cause, Exception):
                raise

    def heard(self, member: Member, reply: WorkerReply) -> None:
        if reply.fault is not None:
            return self._kill(member, reply.fault)
        sent, member.heard = member.sent.popleft(), perf_counter()
        member.condition = reply.condition or member.condition
        if member.sent:
            member.sent[0].began = member.heard
        if member.state == STARTING:
            member.state, member.step_due = READY, member.heard + _JOBS_FIRST
            self.changed.notify_all()
        if sent.submissions:
            member.faults.clear()
            member.rests = 0
            self.scheduler.replied(member, sent.submissions, reply.parts)
        elif sent.step:
            self.warm_ups.replied(member, sent.step, reply.parts, sent.began)

    def bury(self, member: Member, cause: str) -> None:
        now, started = perf_counter(), member.heard > member.since
        cause = member.cause = (member.cause if member.state == DYING else None) or cause
        running, *behind = [sent.submissions for sent in member.sent] or [()]
        step = member.sent[0].step if member.sent else None
        member.state, member.since = DOWN, now if started else member.since
        for held in (member.sent, member.has, member.dropped):
            held.clear()
        self.changed.notify_all()
        if not self._ending:
            logging.getLogger("fuseline").warning("the worker %s was lost: %s", member.slot.name, cause)
            if not member.hung or not running:  # A job that is too slow is no fault of the device's.
                member.blame(running[0].future if running else step.warm_up.job.key if step else object(), now)
            self.warm_ups.lost(member, step, cause)
            self.scheduler.lost(
                member, running, [submission for submissions in behind for submission in submissions], cause
            )
            self.wake_by(now)

    def stats(self) -> list[WorkerStats]:
        found = []
        for member in self.members:
            running, told = sum(len(sent.submissions) for sent in member.sent), member.condition
            state = "resting" if perf_counter() < member.rests_until else "starting"
            state = ("busy" if running else "idle") if member.state == READY else state
            health, free = (told.status, told.free_bytes) if told else (None, None)
            pid = told.pid if told and member.state == READY else None
            found.append(
                WorkerStats(member.slot.name, member.device, state, health, free, running, member.restarts, pid)
            )
        return found

    def end(self) -> None:
        with self.lock:
            self._ending = True
            self._alarm.notify()
            for member in self.members:
                self._kill(member, "the service was closed")
        self.engine.close()
        if self._thread.is_alive():
            self._thread.join()
