"""Check the counts, durations and device names that a caller gives to a service, a server or a group of workers."""

import math
import numbers
from datetime import timedelta
from typing import Any

from fuseline.config import Config
from fuseline.errors import ArgumentError, ArgumentTypeError, ConfigError


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} is {value!r}, but must be a whole number")
    if int(value) < least:
        raise ArgumentError(f"{name} is {value!r}, but must be at least {least}")
    return int(value)


def seconds(name: str, value: Any, zero: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise ArgumentTypeError(f"{name} is {value!r}, but must be seconds or a timedelta")
    if not (0 < float(number) < math.inf or (zero and number == 0)):
        raise ArgumentError(f"{name} is {value!r}, but must be finite and {'at least' if zero else 'over'} 0 seconds")
    return float(number)


def device_name(name: str, value: Any) -> str:
    try:
        found = Config(device=value).device
    except ConfigError:
        found = "auto"
    if found == "auto":
        raise ArgumentError(f"{name} is {value!r}, but must name a device, as 'cuda', 'cuda:1' or 'cpu' do")
    return found
