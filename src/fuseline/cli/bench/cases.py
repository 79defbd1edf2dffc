"""A program with its inputs, which are the same numbers on every run and for any number of cores."""

import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SCALES = ("tiny", "cpu", "gpu")
_CHUNK = 1 << 21  # elements that one thread draws at a time


class Input(NamedTuple):
    """Uniform between `low` and `high`, times `gain`."""

    shape: tuple[int, ...]
    low: float = -1.0
    high: float = 1.0
    gain: float = 1.0

    def _fill(self, part: NDArray[Any], generator: np.random.Generator) -> None:
        generator.random(dtype=part.dtype, out=part)
        part *= self.high - self.low
        part += self.low
        if self.gain != 1:
            part *= self.gain

    def draw(self, generator: np.random.Generator, dtype: str, offset: int) -> NDArray[Any]:
        flat = np.zeros(offset + math.prod(self.shape), dtype)[offset:]
        if flat.size <= _CHUNK:
            self._fill(flat, generator)
        else:
            parts = np.split(flat, range(_CHUNK, flat.size, _CHUNK))
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(self._fill, parts, generator.spawn(len(parts))))
        return flat.reshape(self.shape)


def odd_prime_from(least: int) -> int:
    odd = itertools.count(max(least, 3) | 1, 2)
    return next(n for n in odd if all(n % factor for factor in range(3, math.isqrt(n) + 1, 2)))


def scaled_size(size: int, power: int, work: float) -> int:
    """A scaled size keeps five bits, so that it is as round as the usual ones."""
    if work == 1:
        return size
    scaled = max(3, round(size * math.pow(work, 1 / power)))
    step = 1 << max(0, scaled.bit_length() - 5)
    return round(scaled / step) * step


@dataclass(frozen=True)
class Case:
    run: Callable[..., Any]
    make: Callable[[int], list[Input]]
    sizes: tuple[int, int, int]  # what `make` gets at each of SCALES
    power: int = 1  # the work grows as this power of the size
    passes: int = 0  # if memory bounds it: how many arrays like its first input it must read and write

    def _size(self, scale: str, work: float) -> int:
        return scaled_size(self.sizes[SCALES.index(scale)], self.power, work)

    def inputs(
        self, scale: str, seed: int = 0, *, work: float = 1, awkward: bool = False, dtype: str = "float32"
    ) -> list[NDArray[Any]]:
        """With `awkward`, each extent is raised to a prime, and each input starts one element into its `base`."""
        generator, wanted = np.random.default_rng(seed), self.make(self._size(scale, work))
        if awkward:
            wanted = [each._replace(shape=tuple(map(odd_prime_from, each.shape))) for each in wanted]
        return [each.draw(generator, dtype, int(awkward)) for each in wanted]
