"""The program and its workers take turns: each worker runs up to its next meeting, and then waits to be answered."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple


class Start(NamedTuple):
    pickled: bytes  # the function
    rank: int
    size: int
    sharers: int  # workers on this one's device, itself included
    seed: int
    timeout: float


class Purpose(NamedTuple):
    """What all the workers at a meeting must agree on."""

    name: str  # of the function that the program called
    facts: tuple[str, ...]  # each completes the sentence "worker 0 has ..."


class Meeting(NamedTuple):
    purpose: Purpose
    line: str  # of the program
    value: Any
    combine: Callable[[Sequence[Any]], Any]  # from the workers' values, in rank order, to the answer


class Checkpoint(NamedTuple):
    """Progress that the program keeps, so that it need not be made again after a restart."""

    value: Any


class Returned(NamedTuple):
    form: Hashable
    arrays: Sequence[Any]


class Raised(NamedTuple):
    pickled: bytes


class Fault(NamedTuple):
    """The worker's device or its link to the others has failed, which a restart may mend."""

    cause: str
