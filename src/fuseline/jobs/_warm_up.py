"""Run a job's example calls on every worker, for each bucket and batch size, and again on a worker that is replaced.

A step is one shape. A worker takes one whenever it has nothing else to do, and when busy it gives them half its time.
Nothing is sent behind a step, so a job is never blamed for one. Everything here runs under the pool's lock.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from fuseline.jobs._batching import Item, filled
from fuseline.jobs._errors import ServiceClosedError, WorkerLostError
from fuseline.jobs._messages import Batch, Definition, Part
from fuseline.jobs._packing import error_from
from fuseline.jobs._placement import READY, Member, Sent
from fuseline.jobs._residents import Version

if TYPE_CHECKING:
    from fuseline.jobs._pool import WorkerPool

_STEP_TIMEOUT = 300.0  # seconds
_LOOKS_EVERY = 0.25  # seconds, at whether the service has been closed or a worker is no longer worth waiting for


@dataclass(eq=False)
class WarmUp:
    job: Definition
    held: Version  # Workers keep the job while this is held.
    items: Sequence[Item]
    retries: int  # of a step whose worker is lost
    losses: Counter[tuple[int, int]] = field(default_factory=Counter)  # of workers in a row, for each step
    error: Exception | None = None
    is_awaited: bool = True

    def steps(self, gpu: bool) -> list[Step]:
        sizes = self.job.batching.usual_sizes(gpu) if self.job.batching else (1,)
        return [Step(self, place, size) for size in sizes for place in range(len(self.items))]

    def is_left_for(self, member: Member) -> bool:
        return any(step.warm_up is self for step in member.steps)


class Step(NamedTuple):
    warm_up: WarmUp
    place: int  # of its item
    size: int

    @property
    def item(self) -> Item:
        return self.warm_up.items[self.place]

    def batch(self) -> Batch:
        job, item, size = self.warm_up.job, self.item, self.size
        arrays = [filled(array, size) for array in item.arrays] if job.batching else item.arrays
        return Batch(job.key, item.form, arrays, size, [math.inf] * size, False, True, None, item.bucket, True)


class WarmUps:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._all = pool, list[WarmUp]()

    def run(self, warm_up: WarmUp) -> None:
        """Wait for the workers that can take jobs, or raise what went wrong."""
        try:
            self._all.append(warm_up)
            for member in self._pool.members:
                member.steps.extend(warm_up.steps(member.slot.gpu))
            self._pool.wake_by(0.0)
            while not warm_up.error and any(map(warm_up.is_left_for, self._worth_waiting_for())):
                if self._pool.scheduler.closed:
                    raise ServiceClosedError(f"the service was closed before {warm_up.job.name!r} was warmed up")
                self._pool.changed.wait(_LOOKS_EVERY)
            if warm_up.error:
                raise warm_up.error
            warm_up.is_awaited = False
        except BaseException:
            self.drop(warm_up.job)
            raise

    def _worth_waiting_for(self) -> list[Member]:
        now = perf_counter()
        return [m for m in self._pool.members if m.is_sound(now) or (not m.slot.gpu and now >= m.rests_until)]

    def drop(self, job: Definition) -> None:
        self._all = [warm_up for warm_up in self._all if warm_up.job is not job]
        for member in self._pool.members:
            member.steps = deque(step for step in member.steps if step.warm_up.job is not job)

    def serve(self, now: float) -> None:
        for member in self._pool.members:
            is_free = member.steps and member.state == READY and not member.sent
            if is_free and (not member.slot.gpu or member.is_sound(now)):
                step = member.steps[0]
                sent = Sent((), now + _STEP_TIMEOUT, now, step=step)
                self._pool.send(member, sent, step.batch, step.warm_up.job, step.item.residents)

    def replied(self, member: Member, step: Step, parts: Sequence[Part], began: float) -> None:
        warm_up, member.step_due = step.warm_up, 2 * member.heard - began
        if member.steps and member.steps[0] is step:  # Otherwise it has been dropped.
            member.steps.popleft()
            if parts and (error := parts[0].error):
                member.steps = deque(other for other in member.steps if other.warm_up is not warm_up)
                self._fail(warm_up, member, error_from(error))
            warm_up.losses.pop(step[1:], None)
            self._pool.changed.notify_all()

    def lost(self, member: Member, step: Step | None, cause: str) -> None:
        """Its replacement begins every warm-up again, apart from one that keeps taking workers down."""
        if step is not None:
            step.warm_up.losses[step[1:]] += 1
            if member.hung or step.warm_up.losses[step[1:]] > step.warm_up.retries:
                self.drop(job := step.warm_up.job)
                told = f"the warm-up of {job.name!r} lost its worker on {member.device}: {cause}"
                self._fail(step.warm_up, member, WorkerLostError(told))
        member.steps = deque(each for warm_up in self._all for each in warm_up.steps(member.slot.gpu))

    @staticmethod
    def _fail(warm_up: WarmUp, member: Member, error: Exception) -> None:
        if warm_up.is_awaited:
            warm_up.error = warm_up.error or error
        else:
            told = "the worker %s gave up the warm-up of %r: %r"
            logging.getLogger("fuseline").warning(told, member.slot.name, warm_up.job.name, error)
