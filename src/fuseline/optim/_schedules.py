"""A schedule gives the learning rate from the number of earlier steps. It takes an array, so it runs on the device."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from fuseline import numpy as xp
from fuseline.optim._rules import require_range

Schedule: TypeAlias = Callable[[Any], Any]


def _require_rates(**rates: Any) -> None:
    for name, rate in rates.items():
        require_range(name, rate)


def linear_schedule(start: float, end: float, steps: int) -> Schedule:
    """From `start` to `end` in so many steps, and then `end`."""
    _require_rates(start=start, end=end)
    require_range("steps", steps, 1)
    return lambda count: start + (end - start) * xp.minimum(count / steps, 1)


def cosine_decay(start: float, steps: int, end: float = 0.0) -> Schedule:
    """The same along half a cosine."""
    _require_rates(start=start, end=end)
    require_range("steps", steps, 1)
    return lambda count: end + (start - end) * 0.5 * (1 + xp.cos(math.pi * xp.minimum(count / steps, 1)))


def exponential_decay(start: float, factor: float) -> Schedule:
    """Times `factor` at each step."""
    return step_decay(start, factor, 1)


def step_decay(start: float, factor: float, every: int) -> Schedule:
    """Times `factor` once in so many steps."""
    _require_rates(start=start, factor=factor)
    require_range("every", every, 1)
    return lambda count: start * factor ** (count // every)


def with_warmup(schedule: Schedule | float, steps: int) -> Schedule:
    """A straight rise to the schedule's first rate in so many steps, and then the schedule from its start."""
    if not callable(schedule):
        _require_rates(schedule=schedule)
    require_range("steps", steps, 1)

    def rate(count: Any) -> Any:
        later = schedule(xp.maximum(count - steps, 0)) if callable(schedule) else schedule
        return later * xp.minimum((count + 1) / steps, 1)

    return rate
