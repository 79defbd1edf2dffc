"""This process's place among the workers. A worker runs one function in its life, so its place never changes."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from fuseline.distributed._messages import Checkpoint, Fault, Meeting, Purpose, Raised, Returned
from fuseline.errors import ArgumentError
from fuseline.profiling.lines import running_site
from fuseline.runtime.log.records import SourceLine

_LOOKS_EVERY = 0.5  # seconds, at whether a transfer is overdue


class Group:
    """The function has a thread of its own, so that the engine's thread can reply while the function waits."""

    def __init__(self) -> None:
        self.rank, self.size, self.timeout = 0, 1, math.inf
        self.thread: threading.Thread | None = None  # None outside a worker
        self.posted, self.answers = SimpleQueue[Meeting | Checkpoint | Returned | Raised | Fault](), SimpleQueue[Any]()
        self._overdue = math.inf, ""

    def ask(self, message: Meeting | Checkpoint | Fault) -> Any:
        """If the run cannot go on, no answer comes, and the process is killed."""
        self.posted.put(message)
        return self.answers.get()

    def meet(self, purpose: Purpose, value: Any = None, combine: Callable[[Sequence[Any]], Any] = list) -> Any:
        """Wait for all the workers, and give each the same combination of their values."""
        if threading.current_thread() is not self.thread:
            raise ArgumentError(
                f"{purpose.name} must be called in the thread that runs the worker's function, "
                "since calls from several threads would come in another order on each worker"
            )
        site = running_site()
        return self.ask(Meeting(purpose, f" at {SourceLine.at(site)}" if site else "", value, combine))

    @contextlib.contextmanager
    def watched(self, what: str) -> Iterator[None]:
        """Around a library's wait for the other workers. If that fails or does not end, this worker is lost."""
        self._overdue = monotonic() + self.timeout, f"{what} did not end in {self.timeout:g} s"
        try:
            yield
        except Exception as error:
            self.ask(Fault(f"{what} raised {error!r}"))
        self._overdue = math.inf, ""

    def next_message(self) -> Meeting | Checkpoint | Returned | Raised | Fault:
        """For the engine's thread."""
        while True:
            with contextlib.suppress(Empty):
                return self.posted.get(timeout=_LOOKS_EVERY)
            due, cause = self._overdue
            if monotonic() > due:
                return Fault(cause)


group = Group()


def rank() -> int:
    """This worker's number, from 0. It is 0 outside a worker."""
    return group.rank


def size() -> int:
    """The number of workers. It is 1 outside a worker."""
    return group.size
