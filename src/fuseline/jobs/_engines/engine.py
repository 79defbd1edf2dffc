"""An engine starts workers and carries their messages. These protocols are all that the scheduler knows of it.

A worker is a `_worker.Worker` in a process of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from fuseline.jobs._messages import Compiling, Message, WorkerReply

Choice: TypeAlias = Callable[[Sequence[str]], Sequence[str]]  # from the devices on offer to one for each worker


class WorkerSlot(NamedTuple):
    """A place in the pool for one worker. When that worker is lost, a new one takes the slot."""

    name: str  # unique
    device: str  # as the worker's own `device` setting
    gpu: bool


class Listener(Protocol):
    """It is called from one thread of the engine's for each link, and never from inside a call to the engine."""

    def reply(self, reply: WorkerReply) -> None: ...

    def compiling(self, notice: Compiling) -> None:
        """An engine may repeat a notice, or skip one for a later."""

    def lost(self, cause: str) -> None:
        """Once, after the last reply, whatever ended the worker."""


class Link(Protocol):
    """To one life of a worker. Neither method raises or waits for the worker."""

    def send(self, message: Message) -> None: ...
    def kill(self) -> None: ...


class Engine(Protocol):
    loses_replies: bool  # A worker that dies during one request may lose its reply to the one before.

    @property
    def slots(self) -> Sequence[WorkerSlot]: ...

    def sharers(self, slot: WorkerSlot) -> int:
        """How many slots have its device, itself included."""

    def start(self, slot: WorkerSlot, listener: Listener) -> Link:
        """A worker with no state. The slot's earlier link, if any, has been lost."""

    def keep(self, values: NDArray[Any]) -> Any:
        """What stands for a resident's values in a request. The worker gets the array itself."""

    def fetch(self, kept: Any) -> NDArray[Any]: ...

    def close(self) -> None:
        """Every link has been killed. Wait until nothing of them is left."""
