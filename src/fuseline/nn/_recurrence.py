"""Step the gates of an LSTM or a GRU through time, and back again for the gradient.

A step is one matrix product and one kernel, in either direction. The inputs' share of the gates comes in for all steps
at once, and the gradient of the weight is one product over all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fuseline import numpy as xp
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import blank
from fuseline.graph.ops import dtypes
from fuseline.nn._activations import sigmoid
from fuseline.numpy.core.creation import positions
from fuseline.numpy.core.products import product

Arrays: TypeAlias = Sequence[Any]
_SLOTS = 4  # gradients that a step gives for each feature


class Gates(NamedTuple):
    """The arithmetic of a cell.

    `forward(inputs, hidden, state)` gives the new state, and what `backward` needs. Its first two arguments are each
    gate's share from the input and from the hidden state.

    `backward(dh, carried, *saved)` takes the output's gradient, and the part of the state's that passes no product. It
    gives a gradient for each slot, and that part for the step before. The first slots are those of `hidden`.
    """

    gates: int
    states: int
    forward: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
    backward: Callable[..., tuple[Arrays, Any]]
    of_inputs: tuple[slice, ...]  # the slots that are the gradient of `inputs`


def _lstm(inputs: Arrays, hidden: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
    sums = [x + h for x, h in zip(inputs, hidden, strict=True)]
    admit, keep, new, show = sigmoid(sums[0]), sigmoid(sums[1]), xp.tanh(sums[2]), sigmoid(sums[3])
    squashed = xp.tanh(memory := keep * state[1] + admit * new)
    return (show * squashed, memory), (admit, keep, new, show, state[1], squashed)


def _lstm_backward(dh: Any, carried: Any, *saved: Any) -> tuple[Arrays, Any]:
    admit, keep, new, show, before, squashed = saved
    shown = dh * show
    memory = carried + shown * (1 - squashed * squashed)
    admitted, kept = memory * admit, memory * keep
    slots = admitted * new * (1 - admit), kept * before * (1 - keep), admitted * (1 - new * new)
    return (*slots, shown * squashed * (1 - show)), kept


def _gru(inputs: Arrays, hidden: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
    reset, keep = sigmoid(inputs[0] + hidden[0]), sigmoid(inputs[1] + hidden[1])
    new = xp.tanh(inputs[2] + (recalled := reset * hidden[2]))
    kept = keep * (state[0] - new)
    return (new + kept,), (reset, keep, new, recalled, kept)


def _gru_backward(dh: Any, carried: Any, *saved: Any) -> tuple[Arrays, Any]:
    reset, keep, new, recalled, kept = saved
    replaced = (dh := dh + carried) * (1 - keep)
    candidate = replaced * (1 - new * new)
    return (candidate * recalled * (1 - reset), replaced * kept, candidate * reset, candidate), dh * keep


LSTM_GATES = Gates(4, 2, _lstm, _lstm_backward, (slice(4),))
GRU_GATES = Gates(3, 1, _gru, _gru_backward, (slice(2), slice(3, 4)))


def _wide(x: Any) -> Any:
    return x.astype(dtypes.widened(x.dtype), copy=False)


def _each_gate(cell: Gates, x: Any) -> Arrays:
    x = _wide(x).reshape(len(x), cell.gates, x.shape[1] // cell.gates)
    return [x[:, gate] for gate in range(cell.gates)]


def _forward(
    cell: Gates, times: range, saved: list[Arrays] | None, inputs: Any, weight: Any, bias: Any, *rest: Any
) -> tuple[Any, ...]:
    """The state is kept in float32 or wider, and rounded for the products."""
    projection, *given = rest
    state, dtype = [_wide(x) for x in given], inputs.dtype
    output, outputs = given[0], blank([inputs], (len(times), *given[0].shape), dtype)
    for time in times:
        hidden = product(output, weight.T)
        hidden = hidden if bias is None else hidden + bias
        (*state,), needed = cell.forward(_each_gate(cell, inputs[time]), _each_gate(cell, hidden), state)
        output = state[0].astype(dtype, copy=False)
        outputs[time] = output = output if projection is None else product(output, projection.T)
        if saved is not None:
            saved.append(needed)
    return outputs, output, *(x.astype(dtype, copy=False) for x in state[1:])


def _backward(
    cell: Gates, times: range, saved: Sequence[Arrays], gradients: Arrays, outputs: Any, weight: Any, first: Any
) -> tuple[Any, ...]:
    """The gradients of the inputs, the weight, the bias and the first state."""
    (of_outputs, through, *of_memory), (steps, batch, width) = gradients, outputs.shape
    shape, columns = (batch, _SLOTS, width), cell.gates * width

    def spread(x: Any) -> Any:
        """With all of a step's work in one shape, it is one kernel, which picks each slot's gradient."""
        return _wide(xp.broadcast_to(x[:, None], shape))

    slot = positions((_SLOTS, 1), (1, 0), dtypes.INT32)
    chosen = [slot == number for number in range(_SLOTS - 1)]
    found, carried = blank([outputs], (steps, *shape), outputs.dtype), spread(*of_memory) if of_memory else 0
    of_hidden = found.reshape(steps, batch, _SLOTS * width)[..., :columns]
    for time, needed in zip(reversed(times), reversed(saved), strict=True):
        (*slots, picked), carried = cell.backward(
            spread(of_outputs[time]) + spread(through), carried, *map(spread, needed)
        )
        for mask, value in zip(chosen, slots, strict=True):
            picked = xp.where(mask, value, picked)
        found[time] = picked
        through = product(of_hidden[time], weight)
    earlier = xp.concatenate([first[None], outputs[:-1]] if times.step > 0 else [outputs[1:], first[None]])
    rows, parts = of_hidden.reshape(steps * batch, columns), [found[:, :, slots] for slots in cell.of_inputs]
    return (
        (xp.concatenate(parts, 2) if parts[1:] else parts[0]).reshape(steps, batch, columns),
        product(rows.T, earlier.reshape(steps * batch, width)),
        _wide(rows).sum(0),
        *((through, carried[:, 0]) if of_memory else (through + carried[:, 0],)),
    )


def recur(
    cell: Gates, inputs: Any, weight: Any, bias: Any, state: Arrays, projection: Any = None, reverse: bool = False
) -> tuple[Any, ...]:
    """The outputs of all steps, and then the last state. `inputs` is (steps, batch, gates x features)."""
    times, args = range(len(inputs))[:: -1 if reverse else 1], (inputs, weight, bias, projection, *state)
    if projection is not None or len(times) == 1 or not is_tracked(*args):
        return _forward(cell, times, None, *args)
    saved = list[Arrays]()

    def backward(gradients: Arrays, results: Arrays, *given: Any) -> tuple[Any, ...]:
        needed = saved
        if is_tracked(*given):  # To a second derivative, the saved values would be constants.
            results = _forward(cell, times, needed := [], *given)
        of_inputs, of_weight, of_bias, *of_state = _backward(
            cell, times, needed, gradients, results[0], given[1], given[4]
        )
        return of_inputs, of_weight, of_bias, None, *of_state

    result: tuple[Any, ...] = with_gradient(
        "recurrence", lambda *given: _forward(cell, times, saved, *given), backward, args
    )
    return result
