"""Read an NVIDIA card's sensors through NVML, whichever platform drives the card.

NVML numbers cards in its own way, so a card is never looked up by a platform's index. This module only reads, and never
changes a card's settings.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pynvml as nvml

from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.sensors.readings import NEEDS_RESET, REPAIR_FAILED, REPAIR_PENDING, Sensors, with_units
from fuseline.backends.sensors.slow import SlowSensors

_Read = Callable[[Any], Mapping[str, float]]

_UNSUPPORTED = {
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
}
# What an older driver says of a field that it does not know, and a partitioned card of the whole.
_REFUSED = {*_UNSUPPORTED, nvml.NVML_ERROR_INVALID_ARGUMENT, nvml.NVML_ERROR_NO_PERMISSION}
_GONE = {nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_GPU_NOT_FOUND, nvml.NVML_ERROR_RESET_REQUIRED}
_UNREACHABLE = {*_GONE, nvml.NVML_ERROR_INSUFFICIENT_POWER, nvml.NVML_ERROR_IRQ_ISSUE, nvml.NVML_ERROR_UNKNOWN}

# From the lowest bit of NVML's mask up.
_THROTTLES = (
    *("idle", "application_clocks", "power_cap", "hardware_slowdown", "sync_boost", "thermal", "hardware_thermal"),
    *("power_brake", "display_clocks", "board_limit", "reliability"),
)
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # of a field's value, by its type


def _newest(new: str, old: str, *arguments: Any) -> int:
    """Old drivers lack the first function, and NVIDIA means to remove the second."""
    try:
        return int(getattr(nvml, new)(*arguments))
    except nvml.NVMLError as error:
        if error.value not in _REFUSED or not hasattr(nvml, old):
            raise
    return int(getattr(nvml, old)(*arguments))


def _fields(wanted: Mapping[str, int], card: Any) -> dict[str, float]:
    """In one call, which answers for each field apart."""
    answers = dict(zip(wanted, nvml.nvmlDeviceGetFieldValues(card, list(wanted.values())), strict=True))
    for answer in answers.values():
        if answer.nvmlReturn in _GONE:
            raise nvml.NVMLError(answer.nvmlReturn)
    return {name: getattr(one.value, _MEMBERS[one.valueType]) for name, one in answers.items() if not one.nvmlReturn}


def _memory_state(card: Any) -> dict[str, float]:
    wanted = {
        "ecc_corrected": nvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
        "ecc_uncorrected": nvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
        "memory_temperature": nvml.NVML_FI_DEV_MEMORY_TEMP,  # Some cards with no such sensor say 0.
    }
    return {name: value for name, value in _fields(wanted, card).items() if value or name != "memory_temperature"}


def _faults(card: Any) -> dict[str, float]:
    wanted = {
        "rows": nvml.NVML_FI_DEV_REMAPPED_PENDING,
        "pages": nvml.NVML_FI_DEV_RETIRED_PENDING,  # before Ampere
        REPAIR_FAILED: nvml.NVML_FI_DEV_REMAPPED_FAILURE,
        NEEDS_RESET: nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    }
    found = _fields(wanted, card)
    return found | {REPAIR_PENDING: found.get("rows", 0) + found.get("pages", 0)}


def _temperature(card: Any) -> dict[str, float]:
    names = "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"
    return {"temperature": _newest(*names, card, nvml.NVML_TEMPERATURE_GPU)}


def _threshold(name: str, which: int, card: Any) -> dict[str, float]:
    """From Ada on a card may state a limit as a small distance from another, which is no temperature."""
    degrees = nvml.nvmlDeviceGetTemperatureThreshold(card, which)
    return {name: degrees} if 50 <= degrees <= 150 else {}


def _throttles(card: Any) -> dict[str, float]:
    names = "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
    return {"throttles": _newest(*names, card)}


def _utilization(card: Any) -> dict[str, float]:
    rates = nvml.nvmlDeviceGetUtilizationRates(card)
    return {"utilization": rates.gpu, "memory_utilization": rates.memory}


def _memory(part: Any) -> dict[str, float]:
    memory = nvml.nvmlDeviceGetMemoryInfo(part, nvml.nvmlMemory_v2)  # The first version counts the driver's as used.
    return {"memory_used": memory.used, "memory_total": memory.total}


def _pcie(name: str, counter: int, card: Any) -> dict[str, float]:
    return {name: nvml.nvmlDeviceGetPcieThroughput(card, counter) * 1024}


_FIXED: dict[str, _Read] = {
    name: partial(_threshold, name, which)
    for name, which in (
        ("temperature_limit", nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX),
        ("temperature_critical", nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
        ("memory_temperature_limit", nvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX),
    )
}
_QUICK: dict[str, _Read] = {
    "temperature": _temperature,
    "power": lambda card: {"power": nvml.nvmlDeviceGetPowerUsage(card) / 1000},
    "fan": lambda card: {"fan": nvml.nvmlDeviceGetFanSpeed(card)},
    "utilization": _utilization,
    "clock": lambda card: {"clock": nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM)},
    "memory clock": lambda card: {"memory_clock": nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_MEM)},
    "memory": _memory,
    "throttle reasons": _throttles,
    "ECC errors": _memory_state,
}
# These seldom change, and the error that leads to a repair shows at once in the ECC counts.
_COSTLY: dict[str, _Read] = {
    "power limit": lambda card: {"power_limit": nvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000},
    "faults": _faults,
}
_TIMED: dict[str, _Read] = {  # Each blocks for 20 ms.
    "PCIe bytes sent": partial(_pcie, "pcie_sent", nvml.NVML_PCIE_UTIL_TX_BYTES),
    "PCIe bytes received": partial(_pcie, "pcie_received", nvml.NVML_PCIE_UTIL_RX_BYTES),
}


class _Card:
    def __init__(self, whole: Any, part: Any) -> None:
        """Under MIG the part has memory of its own, and every other sensor is the whole card's."""
        self._whole, self._part = whole, part
        self._unsupported: set[str] = set()
        self._fixed: dict[str, float] = {}
        self._unread = dict(_FIXED)
        self._lost: str | None = None
        self._slow = SlowSensors(lambda: self._ask(_COSTLY)[0], lambda: self._ask(_TIMED)[0])

    def _ask(self, reads: Mapping[str, _Read]) -> tuple[dict[str, float], dict[str, Any]]:
        """The values, and the error of each sensor that the card has and that failed."""
        values: dict[str, float] = {}
        errors = {}
        for what, read in reads.items():
            if what not in self._unsupported:
                try:
                    values.update(read(self._part if read is _memory else self._whole))
                except nvml.NVMLError as error:
                    if error.value in _UNSUPPORTED:
                        self._unsupported.add(what)
                    elif error.value not in _REFUSED:
                        errors[what] = error
        return values, errors

    def read(self, patient: bool) -> Sensors:
        values, errors = self._ask(_QUICK)
        fatal = [error for error in errors.values() if error.value in (_GONE if values else _UNREACHABLE)]
        if fatal or (self._lost and not values):
            self._lost = self._lost or f"NVML cannot reach the card: {fatal[0]}"
            return Sensors(lost=self._lost)
        self._lost = None
        fixed, failed = self._ask(self._unread)
        self._fixed, self._unread = self._fixed | fixed, {what: _FIXED[what] for what in failed}
        older, age = self._slow.latest(patient)
        mask = values.get("throttles")
        reasons = tuple(name for bit, name in enumerate(_THROTTLES) if int(mask or 0) >> bit & 1)
        notes = tuple(f"NVML could not read the {what}: {error}" for what, error in errors.items())
        return Sensors(
            readings=with_units(self._fixed | values, older, age),
            throttle_reasons=None if mask is None else reasons,
            faults=tuple(fault for fault in (REPAIR_PENDING, REPAIR_FAILED, NEEDS_RESET) if older.get(fault)),
            notes=notes if notes or values else ("no sensors: NVML has none for this card",),
        )


_cards: dict[tuple[str | None, str | None], _Card] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cards.clear)


def _find(info: DeviceInfo) -> _Card | None:
    if info.uuid:
        # These also fail when some other card is lost, so only the bus id can say that this one is.
        with contextlib.suppress(nvml.NVMLError):
            return _Card(card := nvml.nvmlDeviceGetHandleByUUID(f"GPU-{info.uuid}"), card)
        with contextlib.suppress(nvml.NVMLError):
            part = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{info.uuid}")
            return _Card(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part), part)
    if info.bus_id:
        return _Card(card := nvml.nvmlDeviceGetHandleByPciBusId(info.bus_id), card)
    if not info.uuid and nvml.nvmlDeviceGetCount() == 1:
        return _Card(card := nvml.nvmlDeviceGetHandleByIndex(0), card)
    return None


def read(info: DeviceInfo, patient: bool) -> Sensors:
    key = info.uuid, info.bus_id
    if (card := _cards.get(key)) is None:
        try:
            nvml.nvmlInit()  # It counts its users, so another library's shutdown does not end it.
        except nvml.NVMLError as error:
            return Sensors(notes=(f"no sensors: NVML did not start: {error}",))
        try:
            card = _find(info)
        except nvml.NVMLError as error:
            if error.value in _UNREACHABLE:
                return Sensors(lost=f"NVML cannot reach the card: {error}")
            return Sensors(notes=(f"no sensors: NVML did not find the card: {error}",))
        if card is None:
            return Sensors(notes=(f"no sensors: {info.platform} does not tell which of NVML's cards this is",))
        card = _cards.setdefault(key, card)
    return card.read(patient)
