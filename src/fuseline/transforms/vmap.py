"""`vmap`: the results of a function for each example of a batch, stacked.

The function runs on the first example. If the others would take the same steps, those are recorded once more for the
whole batch. Otherwise the function runs on the others too, one by one, and the result means the same.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, wrap
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.writing import copied, warn, zeros
from fuseline.errors import ArgumentError, ArgumentTypeError, VmapWarning
from fuseline.numpy.core.composing import require
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Storage
from fuseline.runtime.stepping import steps
from fuseline.transforms.batching import Batch, example_of
from fuseline.transforms.containers import array_at, each_leaf, map_leaves, map_outline, place_of
from fuseline.transforms.example import Example
from fuseline.transforms.transcript import Constant, needed
from fuseline.transforms.wrappers import Wrapper

_RESULT = "vmap's result"
_mapping = ContextVar("fuseline.mapping", default=False)


def is_mapping() -> bool:
    """Whether this is inside the function of a `vmap`, so that arrays are those of one example."""
    return _mapping.get()


class _Mapped:
    """An array among the arguments, with the examples along its first axis."""

    def __init__(self, where: str, leaf: Any, axis: Any) -> None:
        array = array_at(leaf, f"{where}, which vmap maps over,")
        if not -array.ndim <= axis < array.ndim:
            raise ArgumentError(f"vmap maps over axis {axis} of {where}, but that has shape {array.shape}")
        self.batch, self.description = xp.moveaxis(array, axis, 0), f"axis {axis} of {where}, of shape {array.shape}"

    def example(self, number: int, recorded: bool) -> Any:
        """An empty batch has one of zeros, which shows the shapes of the results."""
        batch = self.batch
        return example_of(batch, number, recorded) if len(batch) else zeros(batch.shape[1:], batch.dtype)


class _Arguments:
    def __init__(self, in_axes: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.mapped: list[_Mapped] = []
        axes = in_axes if type(in_axes) in (tuple, list) else [in_axes] * len(args)
        if len(axes) != len(args):
            raise ArgumentError(f"vmap's in_axes has {len(axes)} items, but the call has {len(args)} arguments")
        given = [*zip(range(len(args)), axes, args, strict=True), *((name, 0, x) for name, x in options.items())]
        self._trees = [(axis, self._entered(f"argument {name}", axis, x)) for name, axis, x in given]
        self._names = tuple(options)
        if not self.mapped:
            raise ArgumentError("vmap has no array to map over; at least one of in_axes must not be None")
        if len(sizes := {len(x.batch): x for x in reversed(self.mapped)}) > 1:
            listed = "; ".join(f"{len(x.batch)} along {x.description}" for x in self.mapped if x in sizes.values())
            raise ArgumentError(f"vmap's arguments differ in their numbers of examples: {listed}")
        (self.count,) = sizes

    def _entered(self, name: str, axes: Any, tree: Any) -> Any:
        def enter(path: str, axis: Any, part: Any) -> Any:
            return part if axis is None else map_leaves(lambda inner, leaf: note(inner, axis, leaf), part, path)

        def note(path: str, axis: Any, leaf: Any) -> _Mapped:
            self.mapped.append(_Mapped(place_of(name, path), leaf, axis))
            return self.mapped[-1]

        return map_outline(enter, axes, tree, "vmap's in_axes", name)

    def with_arrays(self, arrays: Mapping[_Mapped, Any]) -> tuple[list[Any], dict[str, Any]]:
        def fill(path: str, axis: Any, part: Any) -> Any:
            return part if axis is None else map_leaves(lambda _, leaf: arrays[leaf], part)

        values = [map_outline(fill, axes, tree, "vmap's in_axes", "an argument") for axes, tree in self._trees]
        count = len(values) - len(self._names)
        return values[:count], dict(zip(self._names, values[count:], strict=True))


def _as_arrays(result: Any) -> tuple[Any, dict[Any, Lazy]]:
    """The containers with a key for each leaf, which is its number and path, and the arrays by key."""
    arrays: dict[Any, Lazy] = {}

    def take(path: str, leaf: Any) -> Any:
        array = array_at(leaf, place_of(_RESULT, path))
        # A selection by a mask is put off until its view is asked for, and then reads its count.
        arrays[key := f"{len(arrays)} {path}"] = wrap(array._storage, array._view, type(array) in SCALARS)
        return key

    return map_leaves(take, result), arrays


def _axes_by_key(out_axes: Any, outline: Any) -> dict[str, int | None]:
    axes = {}

    def note(path: str, axis: Any, part: Any) -> None:
        axes.update({key: axis for _, key in each_leaf(part)})

    map_outline(note, out_axes, outline, "vmap's out_axes", "the result")
    return axes


def _where(key: str) -> str:
    return place_of(_RESULT, key.partition(" ")[2])


def _at_once(example: Example, batch: Batch, results: Mapping[str, Lazy], shared: set[str]) -> dict[str, Any]:
    with lock:
        seen = {key: example.seen(array) for key, array in results.items()}
        example.discard()
    if varying := [key for key in results if key in shared and not isinstance(seen[key].operand, Constant)]:
        raise ArgumentError(f"out_axes is None for {_where(varying[0])}, but that differs between examples")
    with steps.held():
        batch.run(needed(example.steps, [x.operand for x in seen.values()]))
    found, given_out = {key: results[key] for key in shared}, set[Storage]()
    for key in [key for key in results if key not in shared]:
        array = batch.seen(seen[key].operand, seen[key].view)
        is_all = array._view.injective() and array.nbytes == log.whole(array._storage).nbytes
        is_own = is_all and not isinstance(seen[key].operand, Constant) and array._storage not in given_out
        found[key] = array if is_own else copied(array, order=tuple(range(array.ndim)), recorded=True)
        given_out.add(array._storage)
    return found


def _stacked(parts: Sequence[Any], key: str, is_shared: bool) -> Any:
    if (other := next((n for n, part in enumerate(parts) if part.shape != parts[0].shape), None)) is not None:
        shapes = f"{parts[0].shape} for example 0 and {parts[other].shape} for example {other}"
        raise ArgumentError(f"{_where(key)} has shape {shapes}, so they cannot be stacked")
    whole = xp.stack(parts)
    if is_shared:
        same = (whole == parts[0]) | ((whole != whole) & (parts[0] != parts[0]))
        require(same, ArgumentError, f"out_axes is None for {_where(key)}, but that differs between examples", parts[0])
    return parts[0] if is_shared else whole


def _in_turn(
    function: Callable[..., Any], arguments: _Arguments, outline: Any, first: Mapping[str, Lazy], shared: set[str]
) -> dict[str, Any]:
    """Each result is copied, since a later example may write to it."""
    parts = {key: [copied(array)] for key, array in first.items()}
    for number in range(1, arguments.count):
        args, options = arguments.with_arrays({x: x.example(number, recorded=False) for x in arguments.mapped})
        own, arrays = _as_arrays(function(*args, **options))
        if arrays.keys() != first.keys() or type(own) is not type(outline):
            raise ArgumentError(f"{_RESULT} has other containers for example {number} than for example 0")
        for key, array in arrays.items():
            parts[key].append(copied(array))
    found = {key: _stacked(own, key, key in shared) for key, own in parts.items()}
    return {key: x if key in shared or arguments.count else x[:0] for key, x in found.items()}


def _placed(batch: Any, axis: int | None, key: str) -> Any:
    if axis is not None and not -batch.ndim <= axis < batch.ndim:
        raise ArgumentError(
            f"out_axes is {axis} for {_where(key)}, but that has shape {batch.shape[1:]} in each example"
        )
    return xp.moveaxis(batch, 0, axis) if axis else batch


class Mapped(Wrapper):
    def __call__(self, *args: Any, **options: Any) -> Any:
        token = _mapping.set(True)
        try:
            return self._stacked_results(args, options)
        finally:
            _mapping.reset(token)

    def _stacked_results(self, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        function, (in_axes, out_axes) = self.__wrapped__, self._options
        with steps.held(is_quiet=False), contextlib.ExitStack() as ending:
            arguments, example = _Arguments(in_axes, args, options), ending.enter_context(Example().observing())
            firsts = {x: x.example(0, recorded=True) for x in arguments.mapped}
            with lock:
                inputs = {example.follow(first._storage): x.batch for x, first in firsts.items() if first.size}
            outline, results = _as_arrays(example.call(function, *arguments.with_arrays(firsts)))
            axes = _axes_by_key(out_axes, outline)
            shared = {key for key, axis in axes.items() if axis is None}
            if arguments.count > 1 and not example.obstacle:
                found = _at_once(example, Batch(arguments.count, inputs, vmap), results, shared)
            else:
                ending.close()
                if arguments.count > 1:
                    warn(f"vmap runs the examples one by one, because {example.obstacle}", VmapWarning)
                found = _in_turn(function, arguments, outline, results, shared)
        return map_leaves(lambda _, key: _placed(found[key], axes[key], key), outline)


def _check_axes(name: str, axes: Any) -> None:
    for _, axis in each_leaf(axes):
        if type(axis) is not int:
            raise ArgumentTypeError(f"vmap's {name} must hold ints and None, and not {axis!r}")


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies this one to each example along an axis of its arguments, and stacks the results.

    `in_axes` has an axis for each positional argument, or one for all. None means that the examples share the argument.
    Keyword arguments are mapped along axis 0. `out_axes` says where the examples' axis goes in the result. Either may
    have the containers that the values have, down to any depth.
    """
    _check_axes("in_axes", in_axes)
    _check_axes("out_axes", out_axes)
    if type(in_axes) not in (int, tuple, list, type(None)):
        raise ArgumentTypeError("vmap's in_axes must be an int, or a tuple with an item for each argument")
    return Mapped(function, in_axes, out_axes)
