"""NVML's library with cards that tests set up. The real bindings call it, so their conversions are tested too."""

import ctypes
import dataclasses
import threading
import uuid

import pynvml as nvml
import pytest

import fuseline as fl
from fuseline.backends.sensors import nvml as ours

GIB = 1 << 30
IDLE = {
    "temperature": 31,
    "power": 71_500,
    "limit": 700_000,
    "gpu": 0,
    "memory": 0,
    "throttles": 1,
    ("clock", nvml.NVML_CLOCK_SM): 345,
    ("clock", nvml.NVML_CLOCK_MEM): 2619,
    "used": 0,
    "total": 80 * GIB,
    ("pcie", nvml.NVML_PCIE_UTIL_TX_BYTES): 500,
    ("pcie", nvml.NVML_PCIE_UTIL_RX_BYTES): 700,
    ("threshold", nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX): 87,
    ("threshold", nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN): 92,
    ("threshold", nvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX): 95,
    "MEMORY_TEMP": 40,
    "ECC_SBE_VOL_TOTAL": 0,
    "ECC_DBE_VOL_TOTAL": 0,
    "GET_GPU_RECOVERY_ACTION": 0,
    "REMAPPED_PENDING": 0,
    "REMAPPED_FAILURE": 0,
}
FIELDS = [*(name for name in IDLE if isinstance(name, str) and name.isupper()), "RETIRED_PENDING"]
FIELDS = {getattr(nvml, f"NVML_FI_DEV_{name}"): name for name in FIELDS}
# Functions with one answer. A selector among their arguments is part of the key.
PLAIN = {
    "Temperature": "temperature",
    "PowerUsage": "power",
    "EnforcedPowerLimit": "limit",
    "FanSpeed": "fan",
    "CurrentClocksEventReasons": "throttles",
    "CurrentClocksThrottleReasons": "throttles",
    "ClockInfo": "clock",
    "TemperatureThreshold": "threshold",
    "PcieThroughput": "pcie",
}


class Card(dict):
    """An idle H100. A key that it lacks is unsupported, and a value that is an NVMLError is raised."""

    def __init__(self, number, parent=None):
        super().__init__({"used": 0, "total": 10 * GIB} if parent else IDLE)
        self.parent, self.error, self.reads_left = parent, None, None
        bus_id = parent.info.bus_id if parent else f"0000:{0x3B + number:02x}:00.0"
        facts = {"name": "H100", "vendor": "NVIDIA", "kind": "discrete", "total_memory": 80 * GIB, "bus_id": bus_id}
        self.info = fl.DeviceInfo(platform="cuda", index=number, multiprocessors=132, uuid=str(uuid.uuid4()), **facts)

    def seen_as(self, **changes):
        return dataclasses.replace(self.info, **changes)

    def check(self):
        if self.reads_left is not None:
            self.reads_left -= 1
            self.error = nvml.NVML_ERROR_GPU_IS_LOST if self.reads_left < 0 else None
        if self.error:
            raise nvml.NVMLError(self.error)

    def read(self, key):
        self.check()
        value = self.get(key, nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED))
        if isinstance(value, nvml.NVMLError):
            raise value
        return value


class Library:
    def __init__(self):
        self.cards, self.calls, self.missing, self.start_error = [Card(0), Card(1)], [], set(), 0
        self.pcie_may_answer = threading.Event()
        self.pcie_may_answer.set()

    def __getattr__(self, name):
        if name in self.missing:
            raise AttributeError(name)
        if name == "nvmlErrorString":
            return lambda code: b"some error"

        def function(*arguments):
            self.calls.append((name, threading.current_thread()))
            try:
                return self.start_error if name == "nvmlInitWithFlags" else self._call(name, *arguments) or 0
            except nvml.NVMLError as error:
                return error.value

        return function

    def _give(self, cards, out):
        if not cards:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)
        cards[0].check()
        ctypes.cast(out, ctypes.POINTER(ctypes.c_void_p))[0] = 1 + list(map(id, self.cards)).index(id(cards[0]))

    def _call(self, name, *arguments):
        assert name.startswith("nvmlDeviceGet"), "only reading is allowed"
        what, first, out = name.removeprefix("nvmlDeviceGet").removesuffix("_v2"), arguments[0], arguments[-1]
        whole = [card for card in self.cards if not card.parent]
        if what == "Count":
            out._obj.value = len(whole)
        elif what == "HandleByIndex":
            self._give(whole[first.value :], out)
        elif what == "HandleByPciBusId":
            self._give([card for card in whole if card.info.bus_id == first.value.decode()], out)
        elif what == "HandleByUUID":
            for card in self.cards:  # As the header says, any card that is lost fails the search.
                card.check()
            named = {f"{'MIG' if card.parent else 'GPU'}-{card.info.uuid}".encode(): [card] for card in self.cards}
            self._give(named.get(first.value), out)
        else:
            self._ask(self.cards[ctypes.cast(first, ctypes.c_void_p).value - 1], what, arguments[1:-1], out)

    def _ask(self, card, what, selectors, out):
        answer = out._obj
        if what == "DeviceHandleFromMigDeviceHandle":
            self._give([card.parent], out)
        elif what == "TemperatureV":
            answer.temperature = card.read("temperature")
        elif what == "UtilizationRates":
            answer.gpu, answer.memory = card.read("gpu"), card.read("memory")
        elif what == "MemoryInfo":
            answer.used, answer.total = card.read("used"), card.read("total")
        elif what == "FieldValues":
            for field in answer:
                try:
                    field.value.ullVal = 0xDEAD << 32 | card.read(FIELDS[field.fieldId])
                    field.valueType = nvml.NVML_VALUE_TYPE_UNSIGNED_INT
                except nvml.NVMLError as error:
                    field.nvmlReturn = error.value
        else:
            assert what != "PcieThroughput" or self.pcie_may_answer.wait(30)
            key = PLAIN[what]
            answer.value = card.read((key, selectors[0].value) if selectors and key != "temperature" else key)


def settle():
    """Wait for the slow sensors."""
    for thread in threading.enumerate():
        if thread.name == "fuseline-sensors":
            thread.join()


@pytest.fixture
def library(monkeypatch):
    settle()
    monkeypatch.setattr(nvml, "nvmlLib", simulated := Library())
    monkeypatch.setattr(nvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(ours, "_cards", {})
    yield simulated
    simulated.pcie_may_answer.set()
    settle()
