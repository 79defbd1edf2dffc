"""PyTorch's update rules. Each holds the options of one group of parameters, and checks them."""

import math
from typing import Any, Protocol

import numpy as np

from fuseline import numpy as xp
from fuseline.errors import ArgumentError


def require_range(name: str, value: Any, low: float = 0, below: float = math.inf) -> None:
    if not isinstance(value, int | float | np.integer | np.floating) or not low <= value < below:
        bounds = f"at least {low}" + (f" and under {below}" if below < math.inf else "")
        raise ArgumentError(f"{name} is {value!r}, but must be a number that is {bounds}")


def _number(name: str, value: Any, below: float = math.inf) -> float:
    require_range(name, value, 0, below)
    return float(value)


class Rule(Protocol):
    moments: tuple[str, ...]  # the names of the arrays that it keeps for each parameter

    def factors(self, lr: Any, count: Any) -> tuple[Any, ...]:
        """What is the same for all parameters. `count` includes this step."""

    def updated(self, parameter: Any, gradient: Any, *moments_and_factors: Any) -> tuple[Any, ...]:
        """The new parameter and moments."""


class SGDRule:
    def __init__(self, momentum: float, weight_decay: float, nesterov: bool) -> None:
        self._momentum, self._decay = _number("momentum", momentum), _number("weight_decay", weight_decay)
        if nesterov and not momentum:
            raise ArgumentError("nesterov needs a momentum")
        self._nesterov, self.moments = nesterov, ("velocity",) * bool(momentum)

    def factors(self, lr: Any, count: Any) -> tuple[Any, ...]:
        return (lr,)

    def updated(self, parameter: Any, gradient: Any, *rest: Any) -> tuple[Any, ...]:
        gradient = gradient + self._decay * parameter if self._decay else gradient
        if not self._momentum:
            return (parameter - rest[0] * gradient,)
        velocity = self._momentum * rest[0] + gradient
        return parameter - rest[1] * (gradient + self._momentum * velocity if self._nesterov else velocity), velocity


class AdamRule:
    moments: tuple[str, ...] = ("mean", "mean_square")

    def __init__(self, betas: tuple[float, float], eps: float, weight_decay: float, decoupled: bool) -> None:
        if np.shape(betas) != (2,):
            raise ArgumentError(f"betas is {betas!r}, but must be a pair of numbers")
        self._betas = _number("the first of betas", betas[0], 1), _number("the second of betas", betas[1], 1)
        self._eps, self._decay, self._decoupled = _number("eps", eps), _number("weight_decay", weight_decay), decoupled

    def factors(self, lr: Any, count: Any) -> tuple[Any, ...]:
        first, second = (-xp.expm1(count * (math.log(beta) if beta else -math.inf)) for beta in self._betas)
        return lr / first, 1 / xp.sqrt(second), 1 - lr * self._decay

    def updated(self, parameter: Any, gradient: Any, *rest: Any) -> tuple[Any, ...]:
        (mean, square, rate, correction, kept), (first, second) = rest, self._betas
        if self._decay and self._decoupled:
            parameter = parameter * kept
        elif self._decay:
            gradient = gradient + self._decay * parameter
        mean, square = mean + (1 - first) * (gradient - mean), second * square + (1 - second) * (gradient * gradient)
        return parameter - rate * (mean / (xp.sqrt(square) * correction + self._eps)), mean, square
