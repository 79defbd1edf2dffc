"""While `fit` shares a batch between workers, layers that look across rows see the whole batch through this module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from fuseline import numpy as xp
from fuseline.distributed._averaging import averaged
from fuseline.transforms.vmap import is_mapping


class Shard(NamedTuple):
    """One worker's run of a batch's rows. A worker that is due none takes one with no weight, to keep in step."""

    total: int  # rows of the batch
    rank: int
    size: int

    def _start_of(self, rank: int) -> int:
        return self.total * rank // self.size

    @property
    def rows(self) -> range:
        start = self._start_of(self.rank)
        return range(start, max(self._start_of(self.rank + 1), start + 1))

    @property
    def weights(self) -> list[float]:
        """Each worker's part of the batch."""
        return [(self._start_of(rank + 1) - self._start_of(rank)) / self.total for rank in range(self.size)]

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with _holding(_current, self):
            yield


_current: ContextVar[Shard | None] = ContextVar("fuseline.shard", default=None)
_uncounted: ContextVar[list[Any] | None] = ContextVar("fuseline.uncounted", default=None)


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def assuming_all_count(function: Callable[..., Any], *args: Any) -> tuple[Any, list[Any]]:
    """Call it with no exchange in `divisor`. It also gives how many terms each mean left out, which must be none."""
    with _holding(_uncounted, found := list[Any]()):
        return function(*args), found


def divisor(count: Any, terms: int) -> Any:
    """For a mean over `count` of this worker's terms: what makes the workers' weighted means add up to the batch's."""
    if (shard := _current.get()) is None or is_mapping():
        return count
    if (uncounted := _uncounted.get()) is not None:
        uncounted.append(terms - count)
        return count
    weight = shard.weights[shard.rank]
    return averaged(count * bool(weight), "cross_entropy") * (shard.size * (weight or 1))


def by_rows(dropout: Callable[[Any], Any], x: Any) -> Any:
    """Dropout of an array whose second axis is the batch. With that first, workers that share it draw one mask."""
    return dropout(x.swapaxes(0, 1)).swapaxes(0, 1)


def elements_before(count: int) -> int:
    """For an array of so many elements whose first axis is the batch, how many the workers before this one have."""
    return 0 if (shard := _current.get()) is None else count * shard.rows.start // len(shard.rows)


def elements_in_all(count: int) -> int:
    """The same, for all the workers."""
    return count if (shard := _current.get()) is None else count * shard.total // len(shard.rows)


def pooled(mean: Any, variance: Any) -> tuple[Any, Any]:
    """From the statistics of this worker's rows to those of the batch, with one exchange in each direction."""
    if (shard := _current.get()) is None:
        return mean, variance
    table = xp.zeros((2, shard.size, *mean.shape), mean.dtype, device=mean.device)
    table[0, shard.rank], table[1, shard.rank] = mean, variance
    means, variances = averaged(table, "BatchNorm") * shard.size
    weights = xp.asarray(shard.weights, mean.dtype)[:, None]
    mean = (weights * means).sum(0)
    return mean, (weights * (variances + xp.square(means - mean))).sum(0)
