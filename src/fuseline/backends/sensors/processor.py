"""Read the sensors of the host's processor and memory. They also describe devices whose driver runs in software."""

import contextlib

from fuseline.backends.cpu.system import memory
from fuseline.backends.sensors.readings import Sensors, with_units
from fuseline.backends.sensors.slow import SlowSensors

_CHIPS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")  # Linux's drivers for a processor's own sensors
_UNREADABLE = (AttributeError, OSError, RuntimeError, ValueError)  # psutil has no such function on some systems


def _temperature_and_clock() -> dict[str, float]:
    """psutil reads a file for each core, and wakes every chip that has a sensor."""
    import psutil

    values: dict[str, float] = {}
    with contextlib.suppress(*_UNREADABLE):
        found = psutil.sensors_temperatures()
        hottest = max((sensor for chip in _CHIPS for sensor in found.get(chip, ())), key=lambda one: one.current)
        values |= {"temperature": hottest.current, "temperature_critical": hottest.critical}
    with contextlib.suppress(*_UNREADABLE):
        values["clock"] = psutil.cpu_freq().current
    return {name: value for name, value in values.items() if value}


def _utilization() -> dict[str, float]:
    import psutil

    with contextlib.suppress(*_UNREADABLE):
        return {"utilization": psutil.cpu_percent(interval=0.1)}
    return {}


_slow = SlowSensors(_temperature_and_clock, _utilization)


def read(patient: bool) -> Sensors:
    total, available = memory()
    fresh = {"memory_used": total - available, "memory_total": total}
    return Sensors(readings=with_units(fresh, *_slow.latest(patient)))
