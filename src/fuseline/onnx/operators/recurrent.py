"""RNN, GRU and LSTM. The forms that `nn` has run as its layers do, and the others step by step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._arrays import wide
from fuseline.nn._routines.recurrence import GRU_GATES, LSTM_GATES, Arrays, Gates, recur
from fuseline.numpy.core.products import product
from fuseline.onnx.operators import activations as named
from fuseline.onnx.operators.elementwise import clip as clipped
from fuseline.onnx.operators.indexing import check_lengths
from fuseline.onnx.operators.operands import check, check_choice, check_shape, like
from fuseline.onnx.operators.table import operator

# Each with how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, 2),
    "elu": (named.elu, 1),
    "hardsigmoid": (named.hard_sigmoid, 2),
    "leakyrelu": (named.leaky_relu, 1),
    "relu": (named.relu, 0),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x), 2),
    "sigmoid": (named.sigmoid, 0),
    "softplus": (named.softplus, 0),
    "softsign": (named.softsign, 0),
    "tanh": (np.tanh, 0),
    "thresholdedrelu": (named.thresholded_relu, 1),
}


class _Direction(NamedTuple):
    weight: Any  # of the hidden state, and likewise the bias
    bias: Any
    peepholes: Any
    activations: Sequence[Callable[[Any], Any]]
    clip: float | None

    def hidden(self, state: Any, rows: slice = slice(None)) -> Any:
        result = wide(product(like(state, self.weight), self.weight[rows].T))
        return result if self.bias is None else result + wide(self.bias[rows])

    def gate(self, number: int, x: Any) -> Any:
        return self.activations[number](x if self.clip is None else clipped(x, -self.clip, self.clip))


class _Cell(NamedTuple):
    step: Callable[[_Direction, Any, Arrays], Arrays]
    activations: list[str]  # the usual ones
    order: Sequence[int]  # ONNX's gates, in PyTorch's order
    of_nn: Gates | None


def _rnn_step(own: _Direction, inputs: Any, state: Arrays) -> Arrays:
    return [own.gate(0, inputs + own.hidden(state[0]))]


def _gru_step(linear_before_reset: int, own: _Direction, inputs: Any, state: Arrays) -> Arrays:
    (last,), width = state, state[0].shape[1]
    gates, rest = slice(2 * width), slice(2 * width, None)
    keep, reset = xp.split(own.gate(0, inputs[:, gates] + own.hidden(last, gates)), 2, 1)
    recalled = reset * own.hidden(last, rest) if linear_before_reset else own.hidden(reset * last, rest)
    return [(1 - keep) * own.gate(1, inputs[:, rest] + recalled) + keep * last]


def _lstm_step(input_forget: int, own: _Direction, inputs: Any, state: Arrays) -> Arrays:
    sums = xp.split(inputs + own.hidden(state[0]), 4, 1)

    def gate(number: int, memory: Any) -> Any:
        peeped = 0 if own.peepholes is None else wide(own.peepholes).reshape(3, -1)[number] * memory
        return own.gate(0, sums[number] + peeped)

    admit = gate(0, state[1])
    memory = (1 - admit if input_forget else gate(2, state[1])) * state[1] + admit * own.gate(1, sums[3])
    return [gate(1, memory) * own.activations[2](memory), memory]


def _stepped(cell: _Cell, own: _Direction, inputs: Any, state: Arrays, lengths: Any, reverse: bool) -> Arrays:
    """All outputs, and then the last state. Past a sequence's end its output is 0, as is an empty one's last state."""
    outputs, state, order = [], list(map(wide, state)), -1 if reverse else 1
    for time in range(len(inputs))[::order]:
        new = cell.step(own, wide(inputs[time]), state)
        outputs.append(new[0] if lengths is None else xp.where(time < lengths, new[0], 0))
        state = new if lengths is None else [xp.where(time < lengths, *pair) for pair in zip(new, state, strict=True)]
    state = state if lengths is None else [xp.where(lengths > 0, each, 0) for each in state]
    return [like(each, inputs) for each in (xp.stack(outputs[::order]), *state)]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Callable[[Any], Any]]:
    """Each takes the next alpha and beta if it has any."""
    found, left = list[Callable[[Any], Any]](), [("alpha", list(alphas)), ("beta", list(betas))]
    for name in names:
        check_choice("an activation", name, _ACTIVATIONS)
        function, count = _ACTIVATIONS[name]
        found.append(functools.partial(function, **{key: values.pop(0) for key, values in left[:count] if values}))
    return found


def _run(
    cell: _Cell,
    given: Arrays,
    first: Arrays,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 1,
) -> Any:
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    check_choice("layout", layout, (0, 1))
    x, w, r = map(as_array, given[:3])
    b, lengths, peepholes = (each if each is None else as_array(each) for each in given[3:])
    check(x.ndim == r.ndim == 3 and r.size, f"X and R must have three axes, but have shapes {x.shape} and {r.shape}")
    x, ways, width = x.swapaxes(0, 1) if layout else x, 1 + (direction == "bidirectional"), r.shape[2]
    check(hidden_size in (None, width), f"hidden_size is {hidden_size}, but R has shape {r.shape}")
    (steps, batch, features), rows, each_way = x.shape, len(cell.order) * width, len(cell.activations)
    check(steps, "a sequence must have at least one step")
    first = [xp.zeros((ways, batch, width), x.dtype) if s is None else s.swapaxes(0, 1) if layout else s for s in first]
    check_shape("W", w, ways, rows, features)
    check_shape("R", r, ways, rows, width)
    check_shape("B", b, ways, 2 * rows)
    check_shape("P", peepholes, ways, 3 * width)
    check_shape("sequence_lens", lengths, batch)
    for each in first:
        check_shape("an initial state", each, ways, batch, width)
    names = [name.lower() for name in activations] or cell.activations * ways
    check(len(names) >= each_way * ways, f"{names} are too few activations")
    functions, results = _activations(names, activation_alpha, activation_beta), []
    is_usual = names == cell.activations * ways and clip is None and lengths is None and peepholes is None
    gates = cell.of_nn if is_usual else None

    def ordered(values: Any) -> Any:
        return xp.concatenate([values[n * width : (n + 1) * width] for n in cell.order]) if gates else values

    for way in range(ways):
        inputs = product(x.reshape(steps * batch, features), ordered(w[way]).T)
        inputs = (inputs if b is None else inputs + ordered(b[way, :rows])).reshape(steps, batch, rows)
        weight, bias = ordered(r[way]), None if b is None else ordered(b[way, rows:])
        state, reverse = [as_array(each[way]) for each in first], bool(way) or direction == "reverse"
        if gates:
            results.append(recur(gates, inputs, weight, bias, None, state, reverse))
        else:
            own = _Direction(
                weight, bias, None if peepholes is None else peepholes[way], functions[way * each_way :], clip
            )
            results.append(_stepped(cell, own, inputs, state, None if lengths is None else lengths[:, None], reverse))
    outputs, *last = zip(*results, strict=True)
    found = xp.stack(outputs, 1), *(xp.stack(each, layout) for each in last)
    if lengths is not None:
        check_lengths(lengths, batch, steps, *found)
    return found[0].transpose(2, 0, 1, 3) if layout else found[0], *found[1:]


@operator("RNN")
def rnn(x: Any, w: Any, r: Any, b: Any = None, lengths: Any = None, h: Any = None, **options: Any) -> Any:
    return _run(_Cell(_rnn_step, ["tanh"], [0], None), [x, w, r, b, lengths, None], [h], **options)


@operator("GRU", since=3)
def gru(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    step, gates = functools.partial(_gru_step, linear_before_reset), GRU_GATES if linear_before_reset else None
    return _run(_Cell(step, ["sigmoid", "tanh"], [1, 0, 2], gates), [x, w, r, b, lengths, None], [h], **options)


@operator("LSTM")
def lstm(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Any:
    step, gates = functools.partial(_lstm_step, input_forget), None if input_forget else LSTM_GATES
    cell = _Cell(step, ["sigmoid", "tanh", "tanh"], [0, 2, 3, 1], gates)
    return _run(cell, [x, w, r, b, lengths, peepholes], [h, c], **options)
