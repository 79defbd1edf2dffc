"""Split data into batches, and run a training loop over them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, to_numpy
from fuseline.backends.protocol import DeviceInfo
from fuseline.distributed._averaging import averaged, described
from fuseline.distributed._group import group
from fuseline.distributed._messages import Checkpoint, Purpose
from fuseline.distributed._supervisor import supervised
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.nn._arrays import array_of, counts
from fuseline.nn._files import _tensors
from fuseline.nn._module import Module
from fuseline.nn._norms import BatchNorm
from fuseline.nn._row_means import require_row_mean
from fuseline.nn._shards import Shard, assuming_all_count
from fuseline.nn._state import restore
from fuseline.numpy._prefetch import prefetch
from fuseline.optim import Optimizer
from fuseline.transforms.containers import model_in
from fuseline.transforms.grad import value_and_grad
from fuseline.transforms.jit import jit


def _columns(arrays: Sequence[Any]) -> list[Any]:
    columns = [x if isinstance(x, Lazy) else np.asarray(x) for x in arrays]
    if len({x.shape[:1] for x in columns}) != 1 or not columns[0].ndim:
        raise ArgumentError(f"batches need arrays of one length, but the shapes are {[x.shape for x in columns]}")
    return columns


def _batch_rows(length: int, batch_size: int, shuffle: bool, seed: Any, drop_last: bool) -> Iterator[Any]:
    permutation = np.random.permutation if seed is None else np.random.default_rng(seed).permutation
    order = permutation(length) if shuffle else np.arange(length)
    starts = range(0, length - (length % batch_size if drop_last else 0), batch_size)
    return (order[start : start + batch_size] for start in starts)


def batches(
    *arrays: Any, batch_size: int, shuffle: bool = True, seed: Any = None, drop_last: bool = False
) -> Iterator[tuple[Any, ...]]:
    """One pass over the arrays' rows. Each batch is a tuple, and is put on the device while the last one is in use."""
    counts("a batch", batch_size=batch_size)
    columns = _columns(arrays)
    taken = _batch_rows(len(columns[0]), batch_size, shuffle, seed, drop_last)
    return prefetch(tuple(x[rows] for x in columns) for rows in taken)


def _scaled(loss: Any, factor: float) -> Any:
    loss = array_of(loss, "f", "the result of fit's loss")
    return loss.astype(np.promote_types(loss.dtype, np.float32)) * factor


@dataclass
class _Training:
    """A call of `fit`, as far as it has come. Workers get a copy of it."""

    model: Module
    loss: Callable[..., Any]
    optimizer: Optimizer
    columns: list[Any]
    batch_size: int
    seed: int
    epochs: range  # that are left
    ignores: bool = False  # whether a loss has left out some targets in this epoch

    def state(self) -> dict[str, Any]:
        return {name: x for name, x in _tensors(self.model, self.optimizer).items() if x.flags.writeable}

    def saved(self) -> dict[str, Any]:
        return {name: to_numpy(array) for name, array in self.state().items()}

    def load(self, saved: dict[str, Any]) -> None:
        restore(self.state(), saved, (), (), True, "the first worker's state")

    def _start_alike(self) -> None:
        """Every worker takes the state of the first."""
        options = f"{len(self.columns[0])} rows", f"batch_size={self.batch_size}", f"seed={self.seed}"
        arrays = [described(name, x.dtype, x.shape) for name, x in self.state().items()]
        facts = *options, f"epochs {self.epochs.start} to {self.epochs.stop}", *sorted(arrays)
        self.load(group.meet(Purpose("fit", facts), None if group.rank else self.saved(), itemgetter(0)))

    def _whole_step(self) -> Any:
        """A function of a batch that gives the sum of its rows' losses."""
        # `jit` follows what our own code closes over, and does not read that code.
        model, loss, optimizer_step = self.model, self.loss, self.optimizer.step

        @jit
        def step(*batch: Any) -> Any:
            value, gradients = value_and_grad(loss)(model, *batch)
            optimizer_step(gradients)
            return _scaled(value, len(batch[0]))

        return step

    def _shared_step(self, shard: Shard) -> Any:
        """The same, of this worker's rows. Each shard has recordings of its own, since `jit` does not see it.

        `jit` cannot record a wait for the other workers, which `BatchNorm` needs, and so does a loss that ignores some
        targets. Only a step's values show the second, so the step that shows it is undone and taken again.
        """
        model, loss, weight = self.model, self.loss, shard.weights[shard.rank] * shard.size
        differentiate = value_and_grad(lambda model, *rows: _scaled(loss(model, *rows), weight))
        update, module = jit(self.optimizer.step), model_in(model)
        has_norms = any(isinstance(each, BatchNorm) for each in module.modules())
        buffers = module._writable_buffers()

        @jit
        def alone(*rows: Any) -> Any:
            before = [x.copy() for x in buffers]
            found, uncounted = assuming_all_count(differentiate, model, *rows)
            return found, sum(uncounted, xp.zeros_like(found[0])), before

        def over_all(*rows: Any) -> Any:
            if not (has_norms or self.ignores):
                *own, before = alone(*rows)
                found, uncounted = averaged(own, "fit")
                if not uncounted:
                    return found
                self.ignores = True
                for buffer, earlier in zip(buffers, before, strict=True):
                    buffer[...] = earlier
            return averaged(differentiate(model, *rows), "fit")

        def step(*rows: Any) -> Any:
            with shard.in_force():
                value, gradients = over_all(*rows)
            update(gradients)
            return value * shard.total

        return step

    def _own_batches(self, epoch: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Each batch's length, and this worker's rows of it."""
        for rows in _batch_rows(len(self.columns[0]), self.batch_size, True, (self.seed, epoch), False):
            own = Shard(len(rows), group.rank, group.size).rows
            yield len(rows), tuple(x[rows[own.start : own.stop]] for x in self.columns)

    def means(self, advance: Callable[[int], None]) -> Iterator[float]:
        """Train, and yield each epoch's mean loss. `advance` gets the length of each batch."""
        shared, whole = functools.cache(self._shared_step), self._whole_step()
        if group.size > 1:
            self._start_alike()
            require_row_mean(
                model_in(self.model), functools.partial(self.loss, self.model), self.columns, self.batch_size
            )
        for epoch in self.epochs:
            total, self.ignores = 0, False  # An epoch takes the same steps after a restart.
            for length, rows in prefetch(self._own_batches(epoch)):
                step = shared(Shard(length, group.rank, group.size)) if group.size > 1 else whole
                total = total + step(*rows)
                advance(length)
            yield float(total) / len(self.columns[0])

    def in_a_worker(self) -> None:
        """The loss's own draws depend on the worker and the epoch, and so not on restarts."""
        means = self.means(lambda rows: None)
        for epoch in self.epochs:
            np.random.seed(np.random.SeedSequence((self.seed, epoch, group.rank)).generate_state(4))
            mean = next(means)
            if not group.rank:
                group.ask(Checkpoint((mean, self.saved())))


def fit(
    model: Module,
    loss: Callable[..., Any],
    optimizer: Optimizer,
    data: Sequence[Any],
    *,
    epochs: int = 1,
    batch_size: int = 64,
    seed: int = 0,
    first_epoch: int = 0,
    progress: bool = True,
    workers: int | Sequence[str | DeviceInfo] | None = None,
    engine: str = "local",
    address: str | None = None,
) -> list[float]:
    """Minimise `loss(model, *batch)` over shuffled batches of a tuple of arrays. Returns each epoch's mean loss.

    The order of an epoch depends only on `seed` and its number, so a run can go on from `first_epoch`. The model is in
    training mode meanwhile. The last three arguments start workers as `distributed.run` does, which share each batch.
    """
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    if not (isinstance(module := model_in(model), Module) and callable(loss) and hasattr(optimizer, "step")):
        given = ", ".join(type(each).__name__ for each in (model, loss, optimizer))
        raise ArgumentTypeError(f"fit takes a module, a loss function and an optimiser, in that order, and not {given}")
    if type(data) not in (tuple, list):
        raise ArgumentTypeError(f"fit's data is a {type(data).__name__}, but must be a tuple of arrays, such as (x, y)")
    counts("fit", batch_size=batch_size)
    counts("fit", 0, epochs=epochs, first_epoch=first_epoch, seed=seed)
    if not (length := len((columns := _columns(data))[0])):
        raise ArgumentError("fit's data has no rows")
    own = module.parameters()
    if any(own.get(name) is not array for name, array in optimizer._parameters.items()):
        raise ArgumentError("fit's optimiser must be made from its model, and after any of that is frozen or replaced")

    training = _Training(model, loss, optimizer, columns, batch_size, seed, range(first_epoch, epochs))
    means = list[float]()
    columns_shown = *Progress.get_default_columns(), TextColumn("{task.fields[loss]}")
    bar = Progress(*columns_shown, console=Console(stderr=True), disable=not progress or group.rank > 0)
    task = bar.add_task(f"epoch {first_epoch + 1} of {epochs}", total=len(training.epochs) * length, loss="")

    def finished(mean: float) -> None:
        means.append(mean)
        title = f"epoch {min(first_epoch + len(means) + 1, epochs)} of {epochs}"
        bar.update(task, description=title, completed=len(means) * length, loss=f"loss {mean:.4g}")

    def keep(checkpoint: tuple[float, dict[str, Any]]) -> None:
        training.load(checkpoint[1])
        training.epochs = training.epochs[1:]
        finished(checkpoint[0])

    with module._in_mode(training=True), bar:
        if (workers, engine, address) == (None, "local", None):
            for mean in training.means(functools.partial(bar.advance, task)):
                finished(mean)
        else:
            supervised(training.in_a_worker, workers, engine, address, keep=keep)
    return means
