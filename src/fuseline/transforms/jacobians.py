"""Products with a function's Jacobian, and the Jacobian itself. All come from the backward pass.

That pass is linear in the gradient that it starts from, so its own gradient is the product from the other side. A
Jacobian is a batch of backward passes, one for each element of the result.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, wrap
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.writing import copied
from fuseline.errors import ArgumentError, ArgumentTypeError, GradientError
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.runtime.log.records import lock
from fuseline.runtime.stepping import steps
from fuseline.transforms.containers import array_at, each_leaf, map_leaves, map_outline, place_of
from fuseline.transforms.grad import Inputs, places_in
from fuseline.transforms.gradients.tape import Custom, Node, Tape, is_bits, is_inexact
from fuseline.transforms.observer import whole_of
from fuseline.transforms.vmap import vmap


class _Output:
    """An array among a function's results."""

    def __init__(self, tape: Tape, path: str, leaf: Any) -> None:
        array = array_at(leaf, place_of("the function's result", path))
        self.path, self.view = path, array._view
        self.node: Node | None = tape.node_of(array._storage) if array.size and is_inexact(self.view) else None
        if self.node is not None and is_bits(self.view, self.node.whole):
            raise GradientError(f"{place_of('the result', path)} has reinterpreted bits, which have no gradient")


def _fitted(value: Any, like: View, where: str) -> Any:
    array = array_at(value, where)
    if array.shape != like.shape:
        raise ArgumentError(f"{where} has shape {array.shape}, but must have shape {like.shape}")
    if not np.can_cast(array.dtype, np.complex128 if like.dtype.kind == "c" else np.float64, "same_kind"):
        raise ArgumentTypeError(f"{where} has dtype {array.dtype}, but belongs to an array of {like.dtype}")
    return copied(array, like.dtype, recorded=True)


class _Backward:
    """One call, whose backward pass can run any number of times. `outputs` has the containers of its result."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], places: Sequence[int]) -> None:
        with steps.held(), Tape().observing() as tape:
            self._inputs = Inputs(tape, args, places)
            self.result = function(*self._inputs.args)
            self.outputs = map_leaves(functools.partial(_Output, tape), self.result)
            self._inputs.end([x.node for _, x in each_leaf(self.outputs)])
            with lock:  # Nothing watches for writes from now on.
                for saved in tape.saved():
                    tape.keep(saved.storage)
        self.reads = [whole_of(saved.storage) for saved in tape.saved()]
        self.rules = [step.backward for step in tape.steps if type(step) is Custom]

    def gradients(self, seeds: Iterable[tuple[_Output, Any]]) -> list[Any]:
        with steps.held():
            return self._inputs.gradients([(y.node, y.view, g) for y, g in seeds if y.node], again=True)

    def seeds(self, cotangents: Any, name: str, its_name: str) -> list[tuple[_Output, Any]]:
        found = []

        def take(path: str, output: _Output | None, given: Any) -> None:
            if output is not None and is_inexact(output.view):
                found.append((output, _fitted(given, output.view, place_of(name, path))))

        map_outline(take, self.outputs, cotangents, its_name, name)
        return found


def _pulled_back(backward: _Backward, used: object, cotangents: Any) -> tuple[Any, ...]:
    """`used` shows `jit` and `vmap` the arrays and functions of the backward pass."""
    return tuple(backward.gradients(backward.seeds(cotangents, "the cotangent", "the function's result")))


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`function(*primals)`, and a function from a cotangent of that result to a tuple with one for each primal."""
    backward = _Backward(function, primals, range(len(primals)))
    return backward.result, functools.partial(_pulled_back, backward, (backward.reads, backward.rules))


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`function(*primals)`, and its derivative along the tangents, which have the containers of gradients."""
    if type(primals) not in (tuple, list) or type(tangents) not in (tuple, list):
        raise ArgumentTypeError("jvp takes its primals and tangents in tuples, with an item for each argument")
    with Tape().observing():  # The call is differentiated twice, and layers choose their kernels by that.
        first = _Backward(function, primals, range(len(primals)))
    outputs = [y for _, y in each_leaf(first.outputs) if y.node]
    zeros = [xp.zeros(y.view.shape, y.view.dtype) for y in outputs]
    second = _Backward(lambda *seeds: first.gradients(zip(outputs, seeds, strict=True)), zeros, range(len(zeros)))
    found = dict(zip(outputs, second.gradients(second.seeds(tangents, "the tangent", "the primal")), strict=True))

    def tangent(path: str, y: _Output, result: Any) -> Any:
        if y is None:
            return None
        array = found[y] if y.node else xp.zeros(y.view.shape, y.view.dtype)
        return wrap(array._storage, array._view, type(result) in SCALARS or np.isscalar(result))

    return first.result, map_outline(tangent, first.outputs, first.result, "", "")


def _rows(backward: _Backward, y: _Output) -> list[Any]:
    if dtypes.kind(y.view.dtype) != "f":
        where = place_of("the function's result", y.path)
        raise ArgumentTypeError(f"a Jacobian needs real floating-point values, but {where} has dtype {y.view.dtype}")
    shape, size = y.view.shape, y.view.size
    basis = xp.eye(size, dtype=y.view.dtype).reshape(size, *shape)
    rows = vmap(functools.partial(_row, backward, (backward.reads, backward.rules), y))(basis)
    found: list[Any] = map_leaves(lambda _, x: x.reshape((*shape, *x.shape[1:])), rows)
    return found


def _row(backward: _Backward, used: object, y: _Output, seed: Lazy) -> list[Any]:
    return backward.gradients([(y, seed)])


def jacobian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives the derivative of each element of this one's result in each element of the arguments.

    It has the result's containers around those of a gradient, and each array has the result's axes first.
    """
    several, find_places = isinstance(argnums, Sequence), places_in(argnums)

    @functools.wraps(function, updated=())
    def derivatives(*args: Any, **options: Any) -> Any:
        backward = _Backward(functools.partial(function, **options), args, find_places(args))
        return map_leaves(
            lambda _, y: tuple(_rows(backward, y)) if several else _rows(backward, y)[0], backward.outputs
        )

    return derivatives


def hessian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The Jacobian of the Jacobian."""
    return jacobian(jacobian(function, argnums), argnums)
