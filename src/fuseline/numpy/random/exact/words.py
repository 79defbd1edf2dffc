"""What the kernels need of a bit generator. A place in its stream counts words of 32 bits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from fuseline.graph.ir.target import Target


class Readers(NamedTuple):
    """In a kernel, each takes the array of words and a place. The last two use two places."""

    half: Callable[[Any, int], Any]  # a uint32
    whole: Callable[[Any, int], Any]  # a uint64
    double: Callable[[Any, int], Any]  # a float64 in [0, 1)


class Words(ABC):
    readers: ClassVar[Readers]

    def __init__(self, bit_generator: Any, target: Target, takes_halves: bool) -> None:
        """The caller holds the bit generator's lock. `takes_halves` says whether the draw uses 32 bits at a time."""
        self.bit_generator, self.state = bit_generator, bit_generator.state
        self.target, self.takes_halves = target, takes_halves

    @property
    @abstractmethod
    def start(self) -> int:
        """The place of the next word."""

    @abstractmethod
    def generate(self, stop: int) -> Any:
        """An array that has the words from the start up to this place, at least."""

    @abstractmethod
    def skip(self, words: Any, place: int) -> None:
        """Leave the bit generator with this place next."""
