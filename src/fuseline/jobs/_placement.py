"""Record the state of each worker, and choose the workers that may run a job."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fuseline.jobs._engines.engine import Link, WorkerSlot
from fuseline.jobs._futures import Route, Submission
from fuseline.jobs._messages import Condition

if TYPE_CHECKING:
    from fuseline.jobs._warm_up import Step

STARTING, READY, DYING, DOWN = "starting", "ready", "dying", "down"
_WORTH_WAITING = 10.0  # seconds for a worker that is being replaced, before its jobs go elsewhere
_FAULTS = 3  # of different jobs, with no success between
_FIRST_REST, _LONGEST_REST = 5.0, 300.0


@dataclass(slots=True)
class Sent:
    """A request that has had no reply yet."""

    submissions: Sequence[Submission]
    deadline: float  # the first of theirs
    began: float  # when the worker came to it
    excused: float = 0.0  # seconds for which the worker has compiled since it was due
    step: Step | None = None  # of a warm-up

    @property
    def due(self) -> float:
        return max(self.deadline, self.began)


@dataclass(eq=False)
class Member:
    slot: WorkerSlot
    link: Link | None = None
    state: str = DOWN
    since: float = 0.0  # it was last ready, or the service began
    condition: Condition | None = None
    heard: float = 0.0
    compiled: float = 0.0  # seconds, by its last notice
    sent: deque[Sent] = field(default_factory=deque)
    has: set[int] = field(default_factory=set)  # keys of jobs and residents
    dropped: list[int] = field(default_factory=list)  # those that it is still to be told of
    cause: str | None = None  # why it is being ended, or was last lost
    hung: bool = False
    overtaken: int = 0  # its batches of high priority in a row, while ordinary work waited
    faults: set[object] = field(default_factory=set)
    rests: int = 0  # in a row
    rests_until: float = 0.0
    restarts: int = 0
    steps: deque[Step] = field(default_factory=deque)  # of warm-ups, that it has not finished
    step_due: float = 0.0  # From then on, the next of them goes before any job.

    @property
    def device(self) -> str:
        return self.slot.device if self.condition is None else self.condition.device

    def answers_to(self, name: str | int | None) -> bool:
        platform, _, index = self.device.partition(":")
        return self.slot.gpu and index == str(name) if isinstance(name, int) else name in (self.device, platform)

    def is_sound(self, now: float) -> bool:
        """It can take work now, or soon will."""
        if now < self.rests_until or (self.state != READY and now - self.since > _WORTH_WAITING):
            return False
        return self.condition is None or self.condition.status in ("healthy", "warning")

    def blame(self, suspect: object, now: float) -> None:
        """One job that fails again and again says nothing of the device."""
        self.faults.add(suspect)
        if len(self.faults) >= _FAULTS:
            self.rests_until = now + min(_FIRST_REST * 2**self.rests, _LONGEST_REST)
            self.faults, self.rests = set(), min(self.rests + 1, 10)

    def rank(self) -> tuple[float, ...]:
        """The least is the best."""
        score, free = (self.condition.score, self.condition.free_bytes) if self.condition else (0, 0)
        return len(self.sent), -score, -free


def candidates(route: Route, members: Sequence[Member], now: float) -> list[Member]:
    """Those whose time a job waits for. With none that is sound, a CPU's worker does what it can."""
    sound, name = [member for member in members if member.is_sound(now)], route.preferred_device
    found = [] if name is None else [member for member in sound if member.answers_to(name)]
    found = found or [member for member in sound if member.slot.gpu == route.prefer_gpu]
    found = found or [member for member in sound if not member.slot.gpu]
    found = found or [member for member in members if not member.slot.gpu]
    if route.residents:
        held = [sum(version.key in member.has for version in route.residents) for member in found]
        found = [member for member, count in zip(found, held, strict=True) if count == max(held)]
    return found
