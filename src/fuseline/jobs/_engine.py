"""What the scheduler needs of whatever runs its workers. A worker is a `_worker.Worker` in a process of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fuseline.jobs._messages import Hello, Order, Report


class Post(NamedTuple):
    """A place for one worker, which another takes when it is lost."""

    name: str  # unique
    device: str  # as the worker's own `device` setting
    gpu: bool


class Listener(Protocol):
    """It is called from one thread of the engine's for each link, and never from inside a call to the engine."""

    def report(self, report: Report) -> None: ...

    def lost(self, cause: str) -> None:
        """Once, after the last report, whatever ended the worker."""


class Link(Protocol):
    """To one life of a worker. Neither method raises or waits for the worker."""

    def send(self, message: Hello | Order) -> None: ...
    def kill(self) -> None: ...


class Engine(Protocol):
    loses_reports: bool  # A worker that dies in one order may take its report of the last with it.

    @property
    def posts(self) -> Sequence[Post]: ...

    def start(self, post: Post, listener: Listener) -> Link:
        """A worker with no state. The post's earlier link, if any, has been lost."""

    def keep(self, values: NDArray[Any]) -> Any:
        """What stands for a resident's values in an order. The worker gets the array itself."""

    def fetch(self, kept: Any) -> NDArray[Any]: ...

    def close(self) -> None:
        """Every link has been killed. Wait until nothing of them is left."""
