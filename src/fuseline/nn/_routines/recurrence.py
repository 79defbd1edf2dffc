"""Step the gates of an LSTM or a GRU through time, and back again for the gradient.

A step is one matrix product and one kernel, in either direction. All else is done for all steps at once: the inputs'
share of the gates, the gates' slopes, and the product that gives the weight's gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from fuseline import numpy as xp
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import blank
from fuseline.graph.ops import dtypes
from fuseline.nn._arrays import wide
from fuseline.numpy.core.creation import positions
from fuseline.numpy.core.products import product

Arrays: TypeAlias = Sequence[Any]
_SLOTS = 4  # gradients that a step gives for each feature


class Slopes(NamedTuple):
    """A cell's memory is what it keeps from step to step with no product: c for an LSTM, and h for a GRU."""

    slots: Arrays  # of the memory in each gate's sum, or for an LSTM's last gate of the output
    memory: Any  # in the memory of the step before
    output: Any = None  # in the memory, if the two differ


class Gates(NamedTuple):
    """The arithmetic of a cell.

    `step(inputs, hidden, state)` gives the new state, and the values from which `slopes` works. Its first two arguments
    are the gates' shares from the input and from the hidden state. The first slots are the gradients of `hidden`.
    """

    gates: int
    states: int
    step: Callable[[Any, Any, Arrays], tuple[Arrays, Arrays]]
    slopes: Callable[..., Slopes]
    of_inputs: tuple[slice, ...]  # the slots that are the gradients of `inputs`


def _gate(x: Any) -> Any:
    """The logistic function in few operations, since every step records them. An overflow gives the right 0."""
    with xp.errstate(over="ignore"):
        return 1 / (1 + xp.exp(-x))


def _split(x: Any, gates: int) -> Arrays:
    x = x.reshape(len(x), gates, x.shape[1] // gates)
    return [x[:, gate] for gate in range(gates)]


def _lstm(inputs: Any, hidden: Any, state: Arrays) -> tuple[Arrays, Arrays]:
    sums = _split(inputs + hidden, 4)
    admit, keep, new, show = _gate(sums[0]), _gate(sums[1]), xp.tanh(sums[2]), _gate(sums[3])
    squashed = xp.tanh(memory := (kept := keep * state[1]) + admit * new)
    return (show * squashed, memory), (admit, keep, new, show, kept, squashed)


def _lstm_slopes(admit: Any, keep: Any, new: Any, show: Any, kept: Any, squashed: Any) -> Slopes:
    slots = new * admit * (1 - admit), kept * (1 - keep), admit * (1 - new * new), squashed * show * (1 - show)
    return Slopes(slots, keep, show * (1 - squashed * squashed))


def _gru(inputs: Any, hidden: Any, state: Arrays) -> tuple[Arrays, Arrays]:
    inputs, hidden = _split(inputs, 3), _split(hidden, 3)
    reset, keep = _gate(inputs[0] + hidden[0]), _gate(inputs[1] + hidden[1])
    new = xp.tanh(inputs[2] + (recalled := reset * hidden[2]))
    kept = keep * (state[0] - new)
    return (new + kept,), (reset, keep, new, recalled, kept)


def _gru_slopes(reset: Any, keep: Any, new: Any, recalled: Any, kept: Any) -> Slopes:
    of_new = (1 - keep) * (1 - new * new)
    return Slopes((of_new * recalled * (1 - reset), kept * (1 - keep), of_new * reset, of_new), keep)


LSTM_GATES = Gates(4, 2, _lstm, _lstm_slopes, (slice(4),))
GRU_GATES = Gates(3, 1, _gru, _gru_slopes, (slice(2), slice(3, 4)))


def _forward(cell: Gates, times: range, saving: bool, inputs: Any, weight: Any, bias: Any, *rest: Any) -> Arrays:
    """All outputs, the last state, and with `saving` what `slopes` takes. The state is rounded only for products."""
    projection, *given = rest
    output, state, dtype = given[0], [wide(x) for x in given], inputs.dtype
    histories: Arrays = ()
    for time in times:
        hidden = product(output, weight.T)
        hidden = hidden if bias is None else hidden + bias
        (*state,), needed = cell.step(wide(inputs[time]), wide(hidden), state)
        output = state[0].astype(dtype, copy=False)
        output = output if projection is None else product(output, projection.T)
        values = (output, *needed) if saving else (output,)
        histories = histories or [blank([x], (len(times), *x.shape), x.dtype) for x in values]
        for history, value in zip(histories, values, strict=True):
            history[time] = value
    return histories[0], output, *(x.astype(dtype, copy=False) for x in state[1:]), *histories[1:]


def _backward(cell: Gates, times: range, gradients: Arrays, results: Arrays, *given: Any) -> tuple[Any, ...]:
    if is_tracked(*given):  # A second derivative must pass through the saved values too.
        results = _forward(cell, times, True, *given)
    (_, weight, _, _, first, *_), outputs = given, results[0]
    (of_outputs, through, *of_memory), (steps, batch, width) = gradients[: 1 + cell.states], outputs.shape
    slopes, columns = cell.slopes(*results[1 + cell.states :]), cell.gates * width

    def spread(x: Any) -> Any:
        """Over the slots. With all of a step's work in one shape, it is one kernel."""
        return wide(xp.broadcast_to(x[:, None], (batch, _SLOTS, width)))

    slots, is_last = xp.stack(slopes.slots, 2), positions((_SLOTS, 1), (1, 0), dtypes.INT32) == _SLOTS - 1
    found = blank([outputs], slots.shape, outputs.dtype)
    carried: Any = spread(*of_memory) if of_memory else 0
    of_hidden = found.reshape(steps, batch, _SLOTS * width)[..., :columns]
    for time in reversed(times):
        output = spread(of_outputs[time]) + spread(through)
        memory = carried + (output if slopes.output is None else output * spread(slopes.output[time]))
        found[time] = slots[time] * (memory if slopes.output is None else xp.where(is_last, output, memory))
        through, carried = product(of_hidden[time], weight), memory * spread(slopes.memory[time])
    earlier = xp.concatenate([first[None], outputs[:-1]] if times.step > 0 else [outputs[1:], first[None]])
    rows, parts = of_hidden.reshape(steps * batch, columns), [found[:, :, each] for each in cell.of_inputs]
    return (
        (xp.concatenate(parts, 2) if parts[1:] else parts[0]).reshape(steps, batch, columns),
        product(rows.T, earlier.reshape(steps * batch, width)),
        wide(rows).sum(0),
        None,
        *((through, carried[:, 0]) if of_memory else (through + carried[:, 0],)),
    )


def recur(cell: Gates, inputs: Any, weight: Any, bias: Any, projection: Any, state: Arrays, reverse: bool) -> Arrays:
    """The outputs of all steps, and then the last state. `inputs` is (steps, batch, gates x features)."""
    times, args = range(len(inputs))[:: -1 if reverse else 1], (inputs, weight, bias, projection, *state)
    if projection is not None or len(times) == 1 or not is_tracked(*args):
        return _forward(cell, times, False, *args)
    forward, backward = partial(_forward, cell, times, True), partial(_backward, cell, times)
    results: Arrays = with_gradient("recurrence", forward, backward, args)
    return results[: 1 + cell.states]
