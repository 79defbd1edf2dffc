"""Hints let a caller say how one job should be placed, batched, timed out and retried."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar

from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.jobs._arguments import device_name, seconds, whole

_BATCH, _TIMEOUT = 1024, 30.0


def _preferred_device(name: str, value: Any) -> str | int:
    """An index stays one, since only the service knows its GPUs' platform."""
    return whole(name, value, 0) if isinstance(value, numbers.Integral) else device_name(name, value)


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Frozen and comparable. `to_dict` and `from_dict` serialise them."""

    preferred_device: str | int | None = None
    high_priority: bool = False
    max_micro_batch: int | None = None
    persistent: bool = True
    prefer_gpu: bool = True
    timeout: float | timedelta | None = None  # It is kept as seconds.
    max_retries: int | None = None

    DEFAULT: ClassVar[Hints]
    CPU_ONLY: ClassVar[Hints]
    HIGH_PRIORITY_GPU: ClassVar[Hints]

    def __post_init__(self) -> None:
        for name in ("high_priority", "persistent", "prefer_gpu"):
            if type(getattr(self, name)) is not bool:
                raise ArgumentTypeError(f"{name} is {getattr(self, name)!r}, but must be True or False")
        rules: dict[str, Any] = {"preferred_device": (_preferred_device,), "timeout": (seconds,)}
        for name, (rule, *bounds) in (rules | {"max_micro_batch": (whole, 1), "max_retries": (whole, 0)}).items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, rule(name, value, *bounds))

    @property
    def preferred_batch_size(self) -> int:
        return self.max_micro_batch or _BATCH

    @property
    def timeout_ms(self) -> int:
        """The whole timeout, rounded up."""
        return math.ceil(round(self._seconds * 1000, 6))

    @cached_property
    def _seconds(self) -> float:
        return self.timeout if isinstance(self.timeout, float) else _TIMEOUT

    def replace(self, **changes: Any) -> Hints:
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """Of values that JSON has."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Hints:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in values if name not in known]:
            raise ArgumentError(f"there is no hint {unknown[0]!r}; the hints are {', '.join(known)}")
        return cls(**values)


Hints.DEFAULT = Hints()
Hints.CPU_ONLY = Hints(prefer_gpu=False, persistent=False)
Hints.HIGH_PRIORITY_GPU = Hints(high_priority=True)
