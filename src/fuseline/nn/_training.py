"""Split data into batches, and run a training loop over them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.nn._arrays import counts
from fuseline.nn._module import Module
from fuseline.numpy._prefetch import prefetch
from fuseline.optim import Optimizer
from fuseline.transforms.grad import value_and_grad
from fuseline.transforms.jit import jit


def _columns(arrays: Sequence[Any]) -> list[Any]:
    columns = [x if isinstance(x, Lazy) else np.asarray(x) for x in arrays]
    if len({x.shape[:1] for x in columns}) != 1 or not columns[0].ndim:
        raise ArgumentError(f"batches need arrays of one length, but the shapes are {[x.shape for x in columns]}")
    return columns


def batches(
    *arrays: Any, batch_size: int, shuffle: bool = True, seed: Any = None, drop_last: bool = False
) -> Iterator[tuple[Any, ...]]:
    """One pass over the arrays' rows. Each batch is a tuple, and is put on the device while the last one is in use."""
    counts("a batch", batch_size=batch_size)
    columns = _columns(arrays)
    length = len(columns[0])
    permutation = np.random.permutation if seed is None else np.random.default_rng(seed).permutation
    order = permutation(length) if shuffle else np.arange(length)
    starts = range(0, length - (length % batch_size if drop_last else 0), batch_size)
    return prefetch(tuple(x[order[start : start + batch_size]] for x in columns) for start in starts)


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
) -> list[float]:
    """Minimise `loss(model, *batch)` over shuffled batches of a tuple of arrays. Returns each epoch's mean loss.

    The order of an epoch depends only on `seed` and its number, so a run can go on from `first_epoch`. The model is in
    training mode meanwhile.
    """
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    if type(data) not in (tuple, list):
        raise ArgumentTypeError(f"fit's data is a {type(data).__name__}, but must be a tuple of arrays, such as (x, y)")
    counts("fit", batch_size=batch_size)
    counts("fit", 0, epochs=epochs, first_epoch=first_epoch, seed=seed)
    if not (length := len((columns := _columns(data))[0])):
        raise ArgumentError("fit's data has no rows")
    own = model.parameters()
    if any(own.get(name) is not array for name, array in optimizer._parameters.items()):
        raise ArgumentError("fit's optimiser must be made from its model, and after any of that is frozen or replaced")

    optimizer_step = optimizer.step  # `jit` follows what our own code closes over, and does not read that code.

    @jit
    def step(*batch: Any) -> Any:
        value, gradients = value_and_grad(loss)(model, *batch)
        optimizer_step(gradients)
        return value.astype(np.promote_types(value.dtype, np.float32)) * len(batch[0])

    modes, means = [(module, module.training) for module in model.modules()], list[float]()
    columns_shown = *Progress.get_default_columns(), TextColumn("{task.fields[loss]}")
    try:
        model.train()
        with Progress(*columns_shown, console=Console(stderr=True), disable=not progress) as bar:
            task = bar.add_task("", total=max(epochs - first_epoch, 0) * length, loss="")
            for epoch in range(first_epoch, epochs):
                bar.update(task, description=f"epoch {epoch + 1} of {epochs}")
                total = 0
                for batch in batches(*columns, batch_size=batch_size, seed=(seed, epoch)):
                    total = total + step(*batch)
                    bar.advance(task, len(batch[0]))
                means.append(float(total) / length)
                bar.update(task, loss=f"loss {means[-1]:.4g}")
    finally:
        for module, mode in modes:
            module.training = mode
    return means
