"""`grad`: reverse-mode differentiation of a function of arrays.

An operation that cannot be differentiated raises an error that names its line, and never gives a wrong gradient.
"""

import contextlib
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
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import COPY
from fuseline.runtime.log.records import SourceLine, caller, lock, log
from fuseline.runtime.memory.storage import Storage, Tracked
from fuseline.runtime.stepping import steps
from fuseline.transforms.backward import run_backward
from fuseline.transforms.containers import HasParameters, leaves, map_leaves, of_models
from fuseline.transforms.looping.hooks import capturing_loops
from fuseline.transforms.sums import Sums, through
from fuseline.transforms.tape import Node, Tape

_TRIES, _PAUSE = 1000, 0.001  # at following a parameter that is on loan, and the seconds between them


def _floats(value: Any, what: str) -> Lazy:
    if type(value) is TracedFloat:
        value = record_map(COPY, [value.placeholder()], (dtypes.FLOAT64,), (), dtypes.FLOAT64)[()]
    with contextlib.suppress(NeedsHost, ValueError):
        if dtypes.kind((array := as_array(value)).dtype) == "f":
            found: Lazy = wrap(array._storage, array._view, type(value) in SCALARS or np.isscalar(value))
            return found
    kind = f"{value.dtype} array" if hasattr(value, "dtype") else type(value).__name__
    raise ArgumentTypeError(f"grad needs real floating-point values, but {what} is of type {kind}")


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


def _differentiated(
    function: Callable[..., Any], places: Sequence[int], has_aux: bool, args: list[Any], options: dict[str, Any]
) -> tuple[Any, list[Any]]:
    tape, originals = Tape(), [args[place] for place in places]

    def enter(argument: int, path: str, leaf: Any) -> Any:
        if isinstance(leaf, HasParameters):
            return _Model(tape, leaf)
        # A copy is told apart from the same array in another argument or in a closure.
        return _Input(tape, alias(_floats(leaf, f"argument {argument}" + (f" at {path!r}" if path else ""))))

    with steps.held(), contextlib.ExitStack() as ending:
        with lock:
            log.observers = [*log.observers, tape]
        ending.callback(_end, tape)
        inputs = [map_leaves(functools.partial(enter, place), args[place]) for place in places]
        for place, tree in zip(places, inputs, strict=True):
            args[place] = map_leaves(lambda _, leaf: leaf.given, tree)
        with capturing_loops(tape, [function, *args, *options.values()]):
            result = function(*args, **options)
        loss = _loss(result, has_aux)
        with lock:
            node = tape.node_of(loss._storage)
            tape.stop()
        if node is None and tape.read_elsewhere:
            raise GradientError(
                "the result depends on no argument, but another thread read numbers that come from the model's "
                "parameters, and those have no gradient. Compute them in the thread that takes the gradient"
            )
        with np.errstate(all="ignore"):  # NumPy may be given the slopes of small constants.
            sums = Sums() if node is None else run_backward(tape, loss, node)
        for place, original, tree in zip(places, originals, inputs, strict=True):
            _require_use(place, original, tree, sums)
        return result, [map_leaves(lambda _, leaf: leaf.gradient(sums), tree) for tree in inputs]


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

    def __init__(self, tape: Tape, model: HasParameters) -> None:
        self.given, self._inputs = model, dict[str, _Input]()
        for name, array in model.parameters().items():
            self._inputs[name] = _parameter(tape, name, array)

    def gradient(self, sums: Sums) -> dict[str, Any]:
        return {name: entered.gradient(sums) for name, entered in self._inputs.items()}


def _end(tape: Tape) -> None:
    with lock:
        tape.stop()
        log.observers = [other for other in log.observers if other is not tape]


def _loss(result: Any, has_aux: bool) -> Lazy:
    if has_aux and (type(result) not in (tuple, list) or len(result) != 2):
        raise ArgumentTypeError("with has_aux, the function must give a pair: the loss, and anything else")
    if not has_aux and type(result) in (tuple, list):
        raise ArgumentTypeError("the function must give one number; to give more with it, pass has_aux=True")
    loss = _floats(result[0] if has_aux else result, "the function's result")
    if loss.shape:
        raise ArgumentError(f"the function must give one number, and not an array of shape {loss.shape}; sum it")
    return loss


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives this one's result, and the gradient of that number in the arguments `argnums`.

    An argument may be an array or a float, nested tuples, lists and dicts of those, or a model. Its gradient has the
    same structure, with a dict by name for a model. With `has_aux` the result is a pair, whose first is the number.
    """
    several = isinstance(argnums, Sequence)
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not numbers or not all(type(number) is int for number in numbers):
        raise ArgumentTypeError(f"argnums is {argnums!r}, but must be an int or a sequence of them")

    @functools.wraps(function, updated=())
    def with_gradients(*args: Any, **options: Any) -> tuple[Any, Any]:
        places = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(places)) != len(numbers):
            raise ArgumentError(f"argnums is {argnums}, which must name different ones of {len(args)} arguments")
        result, gradients = _differentiated(function, places, has_aux, list(args), options)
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
    """Copies that are constants of any gradient that is being taken. Tuples, lists and dicts are searched."""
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
