"""Assess a device's health. Load is not a fault: an idle card and a busy one at its power cap are both healthy.

Every limit comes from the device itself. `assess` is pure, and `examine` reads sensors but never opens the device.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from fuseline.backends import sensors as sensing
from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.sensors.readings import NEEDS_RESET, REPAIR_FAILED, REPAIR_PENDING, Reading, Sensors, rows

HEALTHY, WARNING, CRITICAL, UNAVAILABLE = STATUSES = ("healthy", "warning", "critical", "unavailable")
_FACTORS = {HEALTHY: 1.0, WARNING: 0.6, CRITICAL: 0.2, UNAVAILABLE: 0.0}  # what a finding leaves of the score
_MARGIN = 5  # degrees under the critical temperature, for a device that states no lower limit


class Finding(NamedTuple):
    status: str
    reason: str


_FAULTS = {
    REPAIR_PENDING: Finding(WARNING, "faulty memory will be set aside when the card is next reset"),
    REPAIR_FAILED: Finding(CRITICAL, "faulty memory could not be set aside; the card needs service"),
    NEEDS_RESET: Finding(CRITICAL, "the driver asks for the card to be reset or the machine restarted"),
}
# An idle card may report these while it changes its clocks.
_SLOWDOWNS = {
    "thermal": Finding(WARNING, "the driver has lowered the clocks because of heat"),
    "hardware_slowdown": Finding(WARNING, "the hardware has cut the clocks"),
}
_EMERGENCIES = {
    "hardware_thermal": Finding(CRITICAL, "the hardware has cut the clocks because of heat; check the cooling"),
    "power_brake": Finding(CRITICAL, "the power supply has cut the clocks"),
}


@dataclass(frozen=True, kw_only=True)
class Health:
    device: str  # such as cuda:0
    name: str
    status: str  # healthy, warning, critical or unavailable
    score: float  # from 0 to 1
    reasons: tuple[str, ...]  # the worst first
    sensors: Sensors

    @property
    def readings(self) -> Mapping[str, Reading]:
        return self.sensors.readings

    def __str__(self) -> str:
        heading = f"{self.device}{f' ({self.name})' if self.name else ''}: {self.status}, score {self.score:.2f}"
        return "\n    ".join([heading, *(f"- {reason}" for reason in self.reasons), *rows(self.sensors)])

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def _heat(values: Mapping[str, float]) -> Iterator[Finding]:
    now, critical = values.get("temperature", -math.inf), values.get("temperature_critical", math.inf)
    if now >= critical:
        yield Finding(CRITICAL, f"it is at {now:g} C, and protects itself from {critical:g} C")
    elif now >= (limit := values.get("temperature_limit", critical - _MARGIN)):
        yield Finding(WARNING, f"it is at {now:g} C, and should stay under {limit:g} C")
    now, limit = values.get("memory_temperature", -math.inf), values.get("memory_temperature_limit", math.inf)
    if now >= limit:
        yield Finding(WARNING, f"its memory is at {now:g} C, and should stay under {limit:g} C")


def _findings(sensors: Sensors) -> Iterator[Finding]:
    if sensors.lost:
        yield Finding(UNAVAILABLE, sensors.lost)
    values = {name: reading.value for name, reading in sensors.readings.items()}
    yield from _heat(values)
    throttles = sensors.throttle_reasons or ()
    harmful = _EMERGENCIES if "idle" in throttles else _EMERGENCIES | _SLOWDOWNS
    yield from (harmful[reason] for reason in throttles if reason in harmful)
    if count := values.get("ecc_uncorrected"):
        yield Finding(CRITICAL, f"memory errors that ECC could not correct: {count:.0f}; results may be wrong")
    if count := values.get("ecc_corrected"):
        yield Finding(HEALTHY, f"memory errors that ECC corrected: {count:.0f}")
    yield from (_FAULTS[fault] for fault in sensors.faults)
    yield from (Finding(HEALTHY, note) for note in sensors.notes)


def assess(device: str, name: str, sensors: Sensors, known: Sequence[Finding] = ()) -> Health:
    """`known` is what the caller has found in other ways."""
    findings = sorted([*known, *_findings(sensors)], key=lambda finding: -STATUSES.index(finding.status))
    return Health(
        device=device,
        name=name,
        status=findings[0].status if findings else HEALTHY,
        score=round(math.prod((_FACTORS[finding.status] for finding in findings), start=1.0), 4),
        reasons=tuple(dict.fromkeys(finding.reason for finding in findings)),
        sensors=sensors,
    )


def examine(info: DeviceInfo, *, patient: bool = False) -> Health:
    """For any thread or process, such as one that watches others work. If `patient`, it waits for slow sensors."""
    return assess(str(info), info.name, sensing.read(info, patient))
