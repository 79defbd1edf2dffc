"""The service sends requests to a worker, which sends one reply to each, in the order in which they were sent."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fuseline.config import Config
from fuseline.jobs._batching import Batching


class Definition(NamedTuple):
    key: int  # Registering a name again gives another.
    name: str
    pickled: bytes
    batching: Batching | None


class Hello(NamedTuple):
    """A worker's first request."""

    config: Config  # with the worker's device

    @staticmethod
    def to(device: str, config: Config) -> "Hello":
        """The program's settings have chosen the device, so the worker's must not choose again."""
        placed = config.replace(device=device, device_filter=None, usage_level="default")
        return Hello(placed.replace(min_gpu_elements=config.min_gpu_elements))


class Batch(NamedTuple):
    job: int
    form: Hashable
    arrays: Sequence[Any]  # for a batched job, with the items' rows joined
    most: int  # rows that a launch may have, padding included
    time_left: Sequence[float]  # for each item
    high_priority: bool
    persistent: bool
    rows: Sequence[int] | None  # of each item, if one may have several
    bucket: int  # the length to which they have been padded, or 0
    warms_up: bool = False


class WorkerRequest(NamedTuple):
    """A message to a worker that has started. With no batch, it only asks for the worker's condition."""

    batch: Batch | None = None
    jobs: Sequence[Definition] = ()  # that this worker has not had yet
    residents: Mapping[int, Any] = {}  # the same, by key, as the engine keeps them
    dropped: Sequence[int] = ()  # keys of jobs and residents
    behind: bool = False  # It was sent as the last request began, and has waited since.


class Call(NamedTuple):
    """A request to call one of our own functions. If that raises, the worker is of no more use."""

    function: Callable[[Any], Any]
    argument: Any


Message: TypeAlias = Hello | WorkerRequest | Call


class Part(NamedTuple):
    """What became of some of a batch's items."""

    items: Sequence[int]
    seconds: float
    form: Hashable = None
    arrays: Sequence[Any] = ()  # for a batched job, with those items' rows
    cuts: Sequence[Sequence[int]] = ()  # the axes of each array that are cut back to an item's length
    error: bytes | None = None
    retry: bool = False  # for lack of memory
    expired: bool = False  # and so not run


class Compiling(NamedTuple):
    """A worker's notice that it has been compiling. It is no reply, and may come at any time."""

    seconds: float  # in all, since it started


class Condition(NamedTuple):
    device: str
    status: str
    score: float
    free_bytes: int  # of its budget
    pid: int


class WorkerReply(NamedTuple):
    parts: Sequence[Part] = ()
    condition: Condition | None = None  # at most once a second, unless it was asked for
    fault: str | None = None  # The worker is of no more use, and the batch has no other result.
    result: Any = None  # of a `Call`
