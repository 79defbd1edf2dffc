"""While `fit` shares a batch between workers, layers that look across rows see the whole batch through this module."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from fuseline import numpy as xp
from fuseline.distributed._averaging import averaged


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
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Shard | None] = ContextVar("fuseline.shard", default=None)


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
