"""LSTM and GRU layers and their cells, with PyTorch's weights and order of gates."""

from typing import Any, ClassVar

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.nn._arrays import array_of, counts, uniform
from fuseline.nn._dropout import Dropout
from fuseline.nn._layers import affine
from fuseline.nn._module import Module
from fuseline.nn._routines.recurrence import GRU_GATES, LSTM_GATES, Arrays, Gates, recur
from fuseline.nn._shards import by_rows
from fuseline.optim._rules import require_range

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Recurrent(Module):
    _gates: ClassVar[Gates]

    def __init__(self, input_size: int, hidden_size: int, proj_size: int) -> None:
        counts(name := type(self).__name__, input_size=input_size, hidden_size=hidden_size)
        counts(name, 0, proj_size=proj_size)
        if proj_size >= hidden_size:
            raise ArgumentError(f"{name}'s proj_size {proj_size} must be under its hidden_size {hidden_size}")
        self.input_size, self.hidden_size, self._width = input_size, hidden_size, proj_size or hidden_size

    def _create(self, suffix: str, inputs: int, bias: bool, dtype: Any) -> None:
        hidden, rows = self.hidden_size, self._gates.gates * self.hidden_size
        shapes = (rows, inputs), (rows, self._width), (rows,), (rows,), (self._width, hidden)
        for name, shape, has in zip(_WEIGHTS, shapes, (True, True, bias, bias, self._width < hidden), strict=True):
            if has:
                setattr(self, name + suffix, uniform(shape, hidden, dtype))

    def _input(self, x: Any, axes: tuple[str, ...]) -> Any:
        x = array_of(x, "f", f"the input of {type(self).__name__}")
        if x.ndim - len(axes) not in (0, 1) or x.shape[-1] != self.input_size:
            raise ArgumentError(
                f"{type(self).__name__} takes ({', '.join(axes)}, {self.input_size}), with or without the batch, "
                f"and not {x.shape}"
            )
        return x

    def _first_state(self, given: Any, leading: tuple[int, ...], x: Lazy) -> Arrays:
        name, count = type(self).__name__, self._gates.states
        shapes = [(*leading, width) for width in (self._width, self.hidden_size)[:count]]
        if given is None:
            return [xp.zeros_like(x, shape=shape, order="C") for shape in shapes]
        if count > 1 and (not isinstance(given, tuple | list) or len(given) != count):
            raise ArgumentTypeError(f"the state of {name} must be a pair (h, c), and not a {type(given).__name__}")
        state = [array_of(each, "f", f"the state of {name}") for each in (given if count > 1 else [given])]
        if (found := [each.shape for each in state]) != shapes:
            wanted, got = (" and ".join(map(str, each)) for each in (shapes, found))
            raise ArgumentError(f"the state of {name} must have shape {wanted} for this input, and not {got}")
        return state

    def _run(self, suffix: str, x: Any, state: Arrays, reverse: bool = False) -> Arrays:
        """One layer in one direction, on (steps, batch, features)."""
        of_input, of_hidden, input_bias, *rest = (vars(self).get(name + suffix) for name in _WEIGHTS)
        inputs = affine(self, x.reshape(len(x) * x.shape[1], x.shape[2]), of_input, input_bias)
        weight, bias, projection, *state = self._for_product(of_hidden, *rest, *state)
        inputs = inputs.reshape(*x.shape[:2], len(weight))
        return recur(self._gates, inputs, weight, bias, projection, state, reverse)


def _as_given(state: Arrays) -> Any:
    return tuple(state) if len(state) > 1 else state[0]


class _Cell(_Recurrent):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = np.float32) -> None:
        super().__init__(input_size, hidden_size, 0)
        self._create("", input_size, bias, dtype)

    def forward(self, x: Any, hx: Any = None) -> Any:
        """The state after one step from the state `hx`, or from zeros."""
        x = self._input(x, ("batch",))
        state = self._first_state(hx, x.shape[:-1], x)
        if x.ndim == 2:
            return _as_given(self._run("", x[None], state)[1:])
        return _as_given([each[0] for each in self._run("", x[None, None], [each[None] for each in state])[1:]])


class LSTMCell(_Cell):
    _gates = LSTM_GATES


class GRUCell(_Cell):
    _gates = GRU_GATES


class _Layers(_Recurrent):
    def _stack(self, layers: int, bias: bool, batch_first: bool, dropout: float, both: bool, dtype: Any) -> None:
        counts(name := type(self).__name__, num_layers=layers)
        require_range(f"{name}'s dropout", dropout)
        self.num_layers, self.batch_first, self.bidirectional = layers, bool(batch_first), bool(both)
        for layer in range(layers):
            for suffix in self._suffixes(layer):
                self._create(suffix, self._width * (1 + self.bidirectional) if layer else self.input_size, bias, dtype)
        self.dropout = Dropout(dropout) if dropout else None

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _of_batch(self, x: Any, first: Arrays) -> tuple[Any, Arrays]:
        last = list[Arrays]()
        for layer in range(self.num_layers):
            if layer and self.dropout is not None:
                x = by_rows(self.dropout, x)
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                output, *state = self._run(suffix, x, [each[len(last)] for each in first], bool(reverse))
                outputs.append(output)
                last.append(state)
            x = xp.concatenate(outputs, 2) if self.bidirectional else outputs[0]
        return x, [xp.stack(each) for each in zip(*last, strict=True)]

    def forward(self, x: Any, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's outputs, and each layer's last state. `hx` is the first state, and is zeros by default.

        A state has the shape (layers x directions, batch, features), also with `batch_first`.
        """
        x = self._input(x, ("batch", "steps") if self.batch_first else ("steps", "batch"))
        turned = self.batch_first and x.ndim == 3
        if not len(x := x.swapaxes(0, 1) if turned else x):
            raise ArgumentError(f"{type(self).__name__} needs a sequence of at least one step")
        first = self._first_state(hx, (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1]), x)
        if x.ndim == 2:
            outputs, last = self._of_batch(x[:, None], [each[:, None] for each in first])
            return outputs[:, 0], _as_given([each[:, 0] for each in last])
        outputs, last = self._of_batch(x, first)
        return outputs.swapaxes(0, 1) if turned else outputs, _as_given(last)


class LSTM(_Layers):
    """Its state is a pair (h, c)."""

    _gates = LSTM_GATES

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(input_size, hidden_size, proj_size)
        self._stack(num_layers, bias, batch_first, dropout, bidirectional, dtype)


class GRU(_Layers):
    _gates = GRU_GATES

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(input_size, hidden_size, 0)
        self._stack(num_layers, bias, batch_first, dropout, bidirectional, dtype)
