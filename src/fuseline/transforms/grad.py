"""`grad`: reverse-mode differentiation of a function of arrays.

An operation that cannot be differentiated raises an error that names its line, and never gives a wrong gradient.
"""

import contextlib
import copy
import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray, wrap
from fuseline.arrays.host import is_shared
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.symbolic import TracedFloat
from fuseline.arrays.tracking import alias, differentiators, is_tracked, untracked, with_gradient
from fuseline.arrays.writing import copied, record_map, zeros
from fuseline.errors import ArgumentError, ArgumentTypeError, GradientError
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import COPY
from fuseline.runtime.log.records import SourceLine, caller, lock, log
from fuseline.runtime.memory.storage import Storage, Tracked
from fuseline.runtime.stepping import steps
from fuseline.transforms.containers import HasParameters, array_at, leaves, map_leaves, model_in, of_models, place_of
from fuseline.transforms.gradients.backward import run_backward
from fuseline.transforms.gradients.sums import Sums, through
from fuseline.transforms.gradients.tape import Node, Tape
from fuseline.transforms.looping.hooks import capturing_loops

_TRIES, _PAUSE = 1000, 0.001  # at following a parameter that is on loan, and the seconds between them


def _floats(value: Any, what: str, kinds: str = "fc") -> Lazy:
    if type(value) is TracedFloat:
        value = array_at(value, what)
    with contextlib.suppress(NeedsHost, ValueError):
        if dtypes.kind((array := as_array(value)).dtype) in kinds:
            found: Lazy = wrap(array._storage, array._view, type(value) in SCALARS or np.isscalar(value))
            return found
    kind = f"{value.dtype} array" if hasattr(value, "dtype") else type(value).__name__
    real = "" if "c" in kinds else "real "
    raise ArgumentTypeError(f"grad needs {real}floating-point values, but {what} is of type {kind}")


class _Input:
    def __init__(self, tape: Tape, array: Lazy) -> None:
        self.given, self.view, self.scalar = array, array._view, type(array) in SCALARS
        with lock:
            self.node: Node | None = (
                (tape.node_of(array._storage) or tape.track(array._storage)) if array.size else None
            )

    def gradient(self, sums: Sums) -> Any:
        """An array of its own, laid out as the argument is."""
        total, view = sums.get(self.node), self.view
        total = zeros(view.shape, view.dtype) if total is None else through(total, view)
        if total._storage in sums.given_out or log.whole(total._storage).size != view.size:
            total = copied(total, recorded=True)
        sums.given_out.add(total._storage)
        return wrap(total._storage, total._view, self.scalar)


class Inputs:
    """The arguments of a call, of which a tape follows those in some places. The function is to get `args`."""

    def __init__(self, tape: Tape, args: Sequence[Any], places: Sequence[int]) -> None:
        self._tape, self._originals, self.args = tape, {place: args[place] for place in places}, list(args)
        self._trees = {place: map_leaves(functools.partial(self._enter, place), args[place]) for place in places}
        for place, tree in self._trees.items():
            self.args[place] = map_leaves(lambda _, leaf: leaf.given, tree)

    def _enter(self, argument: int, path: str, leaf: Any) -> Any:
        if isinstance(model_in(leaf), HasParameters):
            return _Model(self._tape, leaf)
        # A copy is told apart from the same array in another argument or in a closure.
        return _Input(self._tape, alias(_floats(leaf, place_of(f"argument {argument}", path))))

    def end(self, results: Sequence[Node | None]) -> None:
        with lock:
            self._tape.stop()
        if not any(results) and self._tape.read_elsewhere:
            raise GradientError(
                "the result depends on no argument, but another thread read numbers that come from the model's "
                "parameters, and those have no gradient. Compute them in the thread that takes the gradient"
            )

    def gradients(self, seeds: Sequence[tuple[Node, View, Any]], again: bool = False) -> list[Any]:
        """One for each place. With `again` the tape is left as it is, for another backward pass."""
        tape = copy.copy(self._tape)
        tape.steps = tape.steps.copy() if again else tape.steps
        with np.errstate(all="ignore"):  # NumPy may be given the slopes of small constants.
            sums = run_backward(tape, seeds)
        for place, tree in self._trees.items():
            _require_use(place, self._originals[place], tree, sums)
        return [map_leaves(lambda _, leaf: leaf.gradient(sums), tree) for tree in self._trees.values()]


def _differentiated(
    function: Callable[..., Any], places: Sequence[int], has_aux: bool, args: Sequence[Any], options: dict[str, Any]
) -> tuple[Any, list[Any]]:
    with steps.held(), Tape().observing() as tape:
        inputs = Inputs(tape, args, places)
        with capturing_loops(tape, [function, *inputs.args, *options.values()]):
            result = function(*inputs.args, **options)
        loss = _loss(result, has_aux)
        inputs.end([node := tape.node_of(loss._storage)])
        one = record_map(COPY, [1], (loss.dtype,), (), loss.dtype)
        return result, inputs.gradients([] if node is None else [(node, loss._view, one)])


def _require_use(place: int, original: Any, inputs: Any, sums: Sums) -> None:
    """A model that the function reaches by itself does not compute with the copies of its parameters."""
    arrays = original.values() if type(original) is dict else ()
    held = arrays and all(type(x) is ndarray and x._storage in of_models for x in arrays)
    if held and all(sums.get(entered.node) is None for entered in inputs.values()):
        raise GradientError(
            f"argument {place} has a model's parameters, and the result depends on none of their copies; pass the model"
        )


def _parameter(tape: Tape, name: str, array: Lazy) -> _Input:
    """Another thread may have it on loan for a moment, as when it saves the weights, so that is waited for."""
    for tries_left in reversed(range(_TRIES if threading.active_count() > 1 else 1)):
        with lock:
            if not is_shared(array):
                if type(array._storage) not in (Storage, Tracked) or log.whole(array._storage).dtype != array.dtype:
                    break
                known, entered = tape.node_of(array._storage), _Input(tape, array)
                if known is None and entered.node is not None:
                    entered.node.public = True
                return entered
        if tries_left:
            time.sleep(_PAUSE)
    raise GradientError(
        f"the parameter {name} shares its memory with another library or dtype; copy it. A real array "
        "that went into asarray, or came out of it, shares it for as long as it lives"
    )


class _Model:
    """Its own arrays are followed, so it does not matter how the function reaches them."""

    def __init__(self, tape: Tape, model: Any) -> None:
        self.given, self._inputs = model, dict[str, _Input]()
        for name, array in model_in(model).parameters().items():
            self._inputs[name] = _parameter(tape, name, array)

    def gradient(self, sums: Sums) -> dict[str, Any]:
        return {name: entered.gradient(sums) for name, entered in self._inputs.items()}


def _loss(result: Any, has_aux: bool) -> Lazy:
    if has_aux and (type(result) not in (tuple, list) or len(result) != 2):
        raise ArgumentTypeError("with has_aux, the function must give a pair: the loss, and anything else")
    if not has_aux and type(result) in (tuple, list):
        raise ArgumentTypeError("the function must give one number; to give more with it, pass has_aux=True")
    loss = _floats(result[0] if has_aux else result, "the function's result", "f")
    if loss.shape:
        raise ArgumentError(f"the function must give one number, and not an array of shape {loss.shape}; sum it")
    return loss


def places_in(argnums: int | Sequence[int]) -> Callable[[Sequence[Any]], list[int]]:
    """A function from the arguments of a call to the places that these numbers name."""
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not numbers or not all(type(number) is int for number in numbers):
        raise ArgumentTypeError(f"argnums is {argnums!r}, but must be an int or a sequence of them")

    def find_places(args: Sequence[Any]) -> list[int]:
        places = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(places)) != len(numbers):
            raise ArgumentError(f"argnums is {argnums}, which must name different ones of {len(args)} arguments")
        return places

    return find_places


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives this one's result, and the gradient of that number in the arguments `argnums`.

    An argument may be an array or a float, containers of those, or a model. Its gradient has the same
    structure, with a dict by name for a model. With `has_aux` the result is a pair, whose first is the number.
    """
    several, find_places = isinstance(argnums, Sequence), places_in(argnums)

    @functools.wraps(function, updated=())
    def with_gradients(*args: Any, **options: Any) -> tuple[Any, Any]:
        result, gradients = _differentiated(function, find_places(args), has_aux, args, options)
        return result, tuple(gradients) if several else gradients[0]

    return with_gradients


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, but it gives only the gradient, or with `has_aux` that and the rest of the result."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **options: Any) -> Any:
        result, gradients = both(*args, **options)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def _constant(_: str, leaf: Any) -> Any:
    if is_tracked(leaf):
        return untracked(leaf)
    if not isinstance(leaf, Lazy | np.ndarray | np.generic | int | float | complex | str):
        raise ArgumentTypeError(
            f"stop_gradient cannot look inside a {type(leaf).__name__}; give it the arrays, or what is made from them"
        )
    return leaf.copy("K") if type(leaf) is ndarray else leaf


def stop_gradient(value: Any) -> Any:
    """Copies that are constants of any gradient that is being taken. Containers are searched."""
    return map_leaves(_constant, value)


def _with_rule(name: str, function: Callable[..., Any], rule: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The rule says nothing of what the function writes to its arguments, so no gradient may pass that."""
    given, where = [as_array(x) if type(x) is np.ndarray else x for x in args], f"{name} at {SourceLine.at(caller())}"
    tapes, written = [tape for tape in differentiators(*given) if type(tape) is Tape], list[Storage]()

    def forward(*seen: Any) -> Any:
        with lock:
            watches = {
                place: tapes[0].watch(x._storage) for place, x in enumerate(seen) if tapes and type(x) is ndarray
            }
        result = function(*seen)
        for place in [place for place, changed in watches.items() if changed()]:
            if seen[place] is not args[place]:
                raise GradientError(f"{where} writes to argument {place}, which it must copy first to have a gradient")
            if dtypes.kind(seen[place].dtype) in "fc":
                written.append(seen[place]._storage)
        return result

    result = with_gradient(name, forward, rule, given)
    with lock:
        for tape, storage in itertools.product(tapes, written):
            tape.track(storage, f"what {where} writes to an argument has no gradient").advice = "Use its result"
    return result


def custom_gradient(backward: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that gives a function the gradient `backward(gradient, result, *args)`.

    That gives an array or None for each positional argument. If the function gives a tuple of arrays, `gradient` and
    `result` are tuples. Keyword arguments go to both functions, and get no gradient.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = getattr(function, "__name__", "a function")

        @functools.wraps(function, updated=())
        def with_its_gradient(*args: Any, **options: Any) -> Any:
            if not log.observers or not differentiators(*leaves((args, options)).values()):
                return function(*args, **options)
            inside = leaves([options, *(value for value in args if not isinstance(value, Lazy))]).values()
            if differentiators(*inside) or any(isinstance(value, Lazy | np.ndarray) for value in options.values()):
                raise ArgumentTypeError(
                    f"{name} has a gradient of its own, so its arrays must be passed by position, one by one"
                )
            forward, rule = (functools.partial(each, **options) for each in (function, backward))
            return _with_rule(name, forward, rule, args)

        return with_its_gradient

    return decorate
