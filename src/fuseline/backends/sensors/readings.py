"""Sensors have the same names and units on every device. A sensor that gave no value is absent, and never zero."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

UNITS = {
    "temperature": "C",
    "temperature_limit": "C",  # the most at which it is meant to run
    "temperature_critical": "C",  # where the hardware protects itself
    "memory_temperature": "C",
    "memory_temperature_limit": "C",
    "power": "W",
    "power_limit": "W",
    "fan": "%",
    "utilization": "%",
    "memory_utilization": "%",
    "clock": "MHz",
    "memory_clock": "MHz",
    "memory_used": "B",
    "memory_total": "B",
    "pcie_sent": "B/s",
    "pcie_received": "B/s",
    "ecc_corrected": "errors",
    "ecc_uncorrected": "errors",
}

# Faults that a card reports of itself.
REPAIR_PENDING, REPAIR_FAILED, NEEDS_RESET = "memory_repair_pending", "memory_repair_failed", "needs_reset"


@dataclass(frozen=True)
class Reading:
    value: float
    unit: str
    age: float = 0.0  # seconds since a slow sensor was read

    def __str__(self) -> str:
        if self.unit.startswith("B"):
            text = f"{self.value / 2**20:,.0f} Mi{self.unit}"
        else:
            text = f"{round(self.value, 1):,.12g} {self.unit}"
        return text + f" ({self.age:.0f} s ago)" * (self.age >= 2)


@dataclass(frozen=True, kw_only=True)
class Sensors:
    """One look at a device, with no verdict."""

    readings: Mapping[str, Reading] = field(default_factory=dict)
    throttle_reasons: tuple[str, ...] | None = None  # None where the device does not tell
    faults: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # why sensors that it may have could not be read
    lost: str | None = None  # the first cause, if the device has gone

    def __str__(self) -> str:
        return "\n".join([*([self.lost] if self.lost else []), *self.notes, *self.faults, *rows(self)])

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def rows(sensors: Sensors) -> list[str]:
    shown = {name: str(reading) for name, reading in sensors.readings.items()}
    if sensors.throttle_reasons is not None:
        shown["throttle_reasons"] = ", ".join(sensors.throttle_reasons) or "none"
    return [f"{name:26}{text}" for name, text in shown.items()]


def with_units(fresh: Mapping[str, float], older: Mapping[str, float], age: float) -> dict[str, Reading]:
    values = {**older, **fresh}
    return {
        name: Reading(values[name], unit, 0.0 if name in fresh else age)
        for name, unit in UNITS.items()
        if name in values
    }
