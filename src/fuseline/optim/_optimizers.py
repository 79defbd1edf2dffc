"""Optimisers with PyTorch's update rules. They write to the parameters in place."""

import itertools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray
from fuseline.arrays.symbolic import TracedFloat, pinned
from fuseline.arrays.tracking import alias
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.view import disjoint
from fuseline.graph.ops import dtypes
from fuseline.runtime.memory.weights import weights
from fuseline.runtime.stepping import steps
from fuseline.transforms.containers import leaves


def require_range(name: str, value: Any, low: float = 0, below: float = math.inf) -> None:
    if not isinstance(value, int | float | np.integer | np.floating) or not low <= value < below:
        bounds = f"at least {low}" + (f" and under {below}" if below < math.inf else "")
        raise ArgumentError(f"{name} is {value!r}, but must be a number that is {bounds}")


def _require_apart(parameters: dict[str, Any]) -> None:
    by_storage: dict[Any, list[str]] = {}
    for name, array in parameters.items():
        by_storage.setdefault(array._storage, []).extend([name] * bool(array.size))
    for names in by_storage.values():
        for first, second in itertools.combinations(names, 2):
            if not disjoint(parameters[first]._view, parameters[second]._view):
                raise ArgumentError(
                    f"{first!r} and {second!r} share elements, which would be updated twice; keep one array in one "
                    "model, and take any view of it in forward"
                )


def _rate(lr: Any) -> Any:
    if (isinstance(lr, Lazy | np.ndarray) and not lr.ndim) or type(lr) is TracedFloat:
        return lr
    require_range("lr", lr := pinned(lr))
    return lr


class Optimizer(ABC):
    """`parameters` is a model, or nested tuples, lists and dicts of arrays and models.

    `lr` is a number, or a schedule: a function from the count of earlier steps, as an array, to the rate.
    """

    def __init__(self, parameters: Any, lr: Any, moments: tuple[str, ...]) -> None:
        if not callable(lr):
            require_range("lr", lr)
        self.lr, self._given, self._parameters = lr, parameters, leaves(parameters)
        if not self._parameters:
            raise ArgumentError(f"{type(self).__name__} was given no parameters")
        for name, array in self._parameters.items():
            if type(array) is not ndarray or dtypes.kind(array.dtype) != "f" or not array.flags.writeable:
                what = f"the parameter {name!r}" if name else f"`parameters`, of type {type(array).__name__},"
                raise ArgumentTypeError(f"{what} must be a module, or a writeable fuseline array of floats")
        _require_apart(self._parameters)
        self._dtype = np.result_type(*{dtypes.widened(array.dtype) for array in self._parameters.values()})
        self._steps = xp.zeros((), np.int32)
        self._moments = {
            moment: {name: xp.zeros_like(x, dtypes.widened(x.dtype)) for name, x in self._parameters.items()}
            for moment in moments
        }
        weights.update(array._storage for array in (*self._parameters.values(), *self.state_dict().values()))

    def state_dict(self) -> dict[str, Any]:
        """Its own arrays by name: `steps`, and each moment of each parameter."""
        moments = {f"{moment}/{name}": x for moment, arrays in self._moments.items() for name, x in arrays.items()}
        return {"steps": self._steps} | moments

    def _require_the_same_arrays(self) -> None:
        """Gradients go by name, so they would fit arrays that the model no longer has."""
        if type(self._steps) is not ndarray:
            raise ArgumentError("a pickle parts an optimiser from its parameters; use nn.save and nn.load")
        if replaced := [name for name, x in leaves(self._given).items() if self._parameters.get(name, x) is not x]:
            raise ArgumentError(
                f"{', '.join(map(repr, replaced))} got another array after the optimiser was made, and would not be "
                "trained; make a new optimiser, or write the values with `array[...] = values`"
            )

    def _checked(self, gradients: Any) -> dict[str, Any]:
        try:
            found = {name: as_array(gradient) for name, gradient in leaves(gradients).items()}
        except NeedsHost:
            raise ArgumentTypeError("the gradients must be arrays of numbers") from None
        faults = [f"{name!r} has none" for name in self._parameters if name not in found]
        for name, gradient in found.items():
            if name not in self._parameters:
                faults.append(f"{name!r} is no parameter")
            elif gradient.shape != (shape := self._parameters[name].shape):
                faults.append(f"{name!r} has shape {shape}, and its gradient {gradient.shape}")
        if faults:
            raise ArgumentError(
                f"the gradients do not fit the parameters, and nothing was changed: {'; '.join(faults)}"
            )
        return found

    def step(self, gradients: Any, lr: Any = None) -> None:
        """Update the parameters by what `fl.grad` gave for them. `lr` is the rate for this step alone."""
        self._require_the_same_arrays()
        found, lr = self._checked(gradients), self.lr if lr is None else lr
        with steps.held():  # Through `alias`, small parameters are updated where the large ones are.
            count = alias(self._steps)
            earlier = count.astype(self._dtype)
            factors = self._factors(_rate(lr(earlier) if callable(lr) else lr), earlier + 1)
            self._steps[...] = count + 1
            for name, parameter in self._parameters.items():
                wide, moments = dtypes.widened(parameter.dtype), [each[name] for each in self._moments.values()]
                own = [x.astype(wide) if hasattr(x, "astype") else x for x in factors]
                arrays = [alias(x).astype(wide, copy=False) for x in (parameter, found[name], *moments)]
                for target, value in zip((parameter, *moments), self._updated(*arrays, *own), strict=True):
                    target[...] = value

    @abstractmethod
    def _factors(self, lr: Any, count: Any) -> tuple[Any, ...]:
        """What is the same for all parameters. `count` includes this step."""

    @abstractmethod
    def _updated(self, parameter: Any, gradient: Any, *moments_and_factors: Any) -> tuple[Any, ...]:
        """The new parameter and moments."""


class SGD(Optimizer):
    def __init__(
        self, parameters: Any, lr: Any, momentum: float = 0.0, *, weight_decay: float = 0.0, nesterov: bool = False
    ) -> None:
        require_range("momentum", momentum)
        require_range("weight_decay", weight_decay)
        if nesterov and not momentum:
            raise ArgumentError("nesterov needs a momentum")
        super().__init__(parameters, lr, ("velocity",) * bool(momentum))
        self._momentum, self._decay, self._nesterov = float(momentum), float(weight_decay), nesterov

    def _factors(self, lr: Any, count: Any) -> tuple[Any, ...]:
        return (lr,)

    def _updated(self, parameter: Any, gradient: Any, *rest: Any) -> tuple[Any, ...]:
        gradient = gradient + self._decay * parameter if self._decay else gradient
        if not self._momentum:
            return (parameter - rest[0] * gradient,)
        velocity = self._momentum * rest[0] + gradient
        return parameter - rest[1] * (gradient + self._momentum * velocity if self._nesterov else velocity), velocity


class Adam(Optimizer):
    _decoupled = False

    def __init__(
        self,
        parameters: Any,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        first, second = betas
        require_range("the first of betas", first, 0, 1)
        require_range("the second of betas", second, 0, 1)
        require_range("eps", eps)
        require_range("weight_decay", weight_decay)
        super().__init__(parameters, lr, ("mean", "mean_square"))
        self._betas, self._eps, self._decay = (float(first), float(second)), float(eps), float(weight_decay)

    def _factors(self, lr: Any, count: Any) -> tuple[Any, ...]:
        first, second = (-xp.expm1(count * (math.log(beta) if beta else -math.inf)) for beta in self._betas)
        return lr / first, 1 / xp.sqrt(second), 1 - lr * self._decay

    def _updated(self, parameter: Any, gradient: Any, *rest: Any) -> tuple[Any, ...]:
        (mean, square, rate, correction, kept), (first, second) = rest, self._betas
        if self._decay and self._decoupled:
            parameter = parameter * kept
        elif self._decay:
            gradient = gradient + self._decay * parameter
        mean, square = mean + (1 - first) * (gradient - mean), second * square + (1 - second) * (gradient * gradient)
        return parameter - rate * (mean / (xp.sqrt(square) * correction + self._eps)), mean, square


class AdamW(Adam):
    """Adam whose decay shrinks the parameters, and is no part of the gradient."""

    _decoupled = True

    def __init__(
        self,
        parameters: Any,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay)
