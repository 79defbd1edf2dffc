import json
import pickle
import sys
import threading
from types import SimpleNamespace

import psutil
import pynvml as nvml
import pytest

import fuseline as fl
from fuseline.backends import platforms, sensors
from fuseline.backends.sensors import amdgpu, slow
from fuseline.profiling.health import examine

from support import mock_nvml
from support.mock_nvml import GIB, Card, settle

library = mock_nvml.library


@pytest.fixture
def card(library):
    return library.cards[0]


def values(health):
    return {name: (reading.value, reading.unit) for name, reading in health.readings.items()}


def test_an_idle_card_is_healthy_and_its_readings_have_units(card):
    health = examine(card.info, patient=True)
    assert (health.status, health.score, health.reasons) == ("healthy", 1, ())
    assert health.sensors.throttle_reasons == ("idle",)
    assert values(health) == {
        "temperature": (31, "C"),
        "temperature_limit": (87, "C"),
        "temperature_critical": (92, "C"),
        "memory_temperature": (40, "C"),
        "memory_temperature_limit": (95, "C"),
        "power": (71.5, "W"),
        "power_limit": (700, "W"),
        "utilization": (0, "%"),
        "memory_utilization": (0, "%"),
        "clock": (345, "MHz"),
        "memory_clock": (2619, "MHz"),
        "memory_used": (0, "B"),
        "memory_total": (80 * GIB, "B"),
        "pcie_sent": (500 * 1024, "B/s"),
        "pcie_received": (700 * 1024, "B/s"),
        "ecc_corrected": (0, "errors"),
        "ecc_uncorrected": (0, "errors"),
    }


BUSY = {"temperature": 84, "power": 712_000, "gpu": 100, "memory": 100, "used": 80 * GIB}
BUSY["throttles"] = nvml.nvmlClocksEventReasonSwPowerCap


def test_a_full_card_at_its_power_cap_is_healthy(card):
    card.update(BUSY)
    health = examine(card.info)
    assert (health.status, health.score, health.sensors.throttle_reasons) == ("healthy", 1, ("power_cap",))


@pytest.mark.parametrize(
    ("state", "status", "reason"),
    [
        ({"temperature": 87}, "warning", "87 C, and should stay under 87 C"),
        ({"temperature": 93}, "critical", "93 C, and protects itself from 92 C"),
        ({("threshold", nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX): 80}, "warning", "under 80 C"),
        ({("threshold", nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX): 0, "temperature": 88}, "warning", "under 87 C"),
        ({"MEMORY_TEMP": 96}, "warning", "memory is at 96 C"),
        ({"throttles": nvml.nvmlClocksEventReasonSwThermalSlowdown}, "warning", "because of heat"),
        ({"throttles": nvml.nvmlClocksEventReasonHwSlowdown}, "warning", "cut the clocks"),
        ({"throttles": nvml.nvmlClocksEventReasonHwThermalSlowdown | 8}, "critical", "cooling"),
        ({"throttles": nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown | 1}, "critical", "power supply"),
        ({"ECC_DBE_VOL_TOTAL": 2, "ECC_SBE_VOL_TOTAL": 9}, "critical", "could not correct: 2"),
        ({"ECC_SBE_VOL_TOTAL": 9}, "healthy", "corrected: 9"),
        ({"REMAPPED_PENDING": 1}, "warning", "next reset"),
        ({"RETIRED_PENDING": 1}, "warning", "next reset"),
        ({"REMAPPED_FAILURE": 1}, "critical", "needs service"),
        ({"GET_GPU_RECOVERY_ACTION": 1}, "critical", "to be reset"),
        ({"power": nvml.NVMLError(nvml.NVML_ERROR_UNKNOWN)}, "healthy", "could not read the power"),
    ],
)
def test_a_first_snapshot_names_each_fault(card, state, status, reason):
    card.update(BUSY | state)
    health = examine(card.info)
    assert health.status == status and reason in health.reasons[0]
    low, high = {"healthy": (0.99, 1), "warning": (0.2, 0.6), "critical": (0, 0.2)}[status]
    assert low < health.score <= high


def test_an_idle_card_that_changes_its_clocks_is_healthy(card):
    card["throttles"] = nvml.nvmlClocksEventReasonGpuIdle | nvml.nvmlClocksEventReasonHwSlowdown
    assert examine(card.info).status == "healthy"


@pytest.mark.parametrize("error", [nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_UNKNOWN])
@pytest.mark.parametrize("seen_before", [False, True])
def test_a_lost_card_is_unavailable_and_its_neighbour_is_not(library, card, error, seen_before):
    if seen_before:
        examine(card.info)
    card.error = error
    health = examine(card.info)
    assert (health.status, health.score, health.readings) == ("unavailable", 0, {})
    assert str(nvml.NVMLError(error)) in health.reasons[0]
    assert values(examine(library.cards[1].info))["temperature"] == (31, "C")


def test_a_lost_card_keeps_its_first_cause_until_it_answers_again(card):
    examine(card.info)
    card.error = nvml.NVML_ERROR_GPU_IS_LOST
    first = examine(card.info)
    card.error = nvml.NVML_ERROR_INVALID_ARGUMENT
    assert examine(card.info) == first
    card.error = None
    assert examine(card.info).status == "healthy"


@pytest.mark.parametrize("reads", range(12))
def test_a_card_may_vanish_between_any_two_reads(card, reads):
    examine(card.info, patient=True)
    card.reads_left = reads
    health = examine(card.info)
    assert (health.status, health.readings) == ("unavailable", {})


def test_a_sensor_that_the_card_lacks_is_absent_and_is_asked_for_once(library, card):
    for key in ("power", "throttles", "ECC_SBE_VOL_TOTAL", "ECC_DBE_VOL_TOTAL"):
        del card[key]
    card["MEMORY_TEMP"] = 0
    for _ in range(2):
        health = examine(card.info)
        assert (health.status, health.reasons, health.sensors.throttle_reasons) == ("healthy", (), None)
        assert not {"fan", "power", "ecc_corrected", "ecc_uncorrected", "memory_temperature"} & set(health.readings)
    names = [name for name, _ in library.calls]
    assert (names.count("nvmlDeviceGetFanSpeed"), names.count("nvmlDeviceGetTemperatureThreshold")) == (1, 3)


def test_a_card_with_no_sensors_says_so(card):
    card.clear()
    health = examine(card.info)
    assert (health.status, health.readings) == ("healthy", {}) and "no sensors" in health.reasons[0]


def test_an_old_driver_has_older_functions(library, card):
    library.missing = {"nvmlDeviceGetTemperatureV", "nvmlDeviceGetCurrentClocksEventReasons"}
    card["fan"] = 30
    health = examine(card.info)
    assert (values(health)["temperature"], values(health)["fan"]) == ((31, "C"), (30, "%"))
    assert health.sensors.throttle_reasons == ("idle",)


@pytest.mark.parametrize("error", [nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH])
def test_with_no_nvml_the_snapshot_says_so(library, card, error):
    library.start_error = error
    health = examine(card.info)
    assert (health.status, health.readings) == ("healthy", {})
    assert health.reasons == (f"no sensors: NVML did not start: {nvml.NVMLError(error)}",)


def test_with_no_bindings_the_snapshot_says_what_to_install(card, monkeypatch):
    monkeypatch.delattr(sensors, "nvml")
    monkeypatch.delitem(sys.modules, "fuseline.backends.sensors.nvml")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "nvidia-ml-py" in examine(card.info).reasons[0]


@pytest.mark.parametrize("changes", [{}, {"bus_id": None}, {"platform": "vulkan", "uuid": None}])
def test_a_card_is_not_found_by_its_index(library, changes):
    library.cards[1]["temperature"] = 55
    for index, card in enumerate(reversed(library.cards)):
        assert examine(card.seen_as(index=index, **changes)).readings["temperature"].value == card["temperature"]


def test_a_card_that_cannot_be_told_from_others_gets_nobody_s_readings(library, card):
    for info in (card.seen_as(uuid=None, bus_id=None), Card(7).info):
        health = examine(info)
        assert health.readings == {} and "no sensors" in health.reasons[0]
    del library.cards[1]
    assert "temperature" in examine(card.seen_as(uuid=None, bus_id=None)).readings


def test_a_mig_part_has_its_own_memory_and_the_card_s_other_sensors(library, card):
    library.cards += [Card(2, card), Card(3, card)]
    library.cards[3]["used"], card["temperature"] = GIB, 60
    card["gpu"] = nvml.NVMLError(nvml.NVML_ERROR_INVALID_ARGUMENT)
    for part in library.cards[2:]:
        health = examine(part.info)
        found = [health.readings[name].value for name in ("memory_used", "memory_total", "temperature")]
        assert found == [part["used"], 10 * GIB, 60] and health.reasons == () and "utilization" not in health.readings


def test_slow_sensors_come_with_a_later_snapshot_and_tell_their_age(library, card, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(slow, "time", SimpleNamespace(monotonic=lambda: now[0]))
    library.pcie_may_answer.clear()
    for _ in range(3):
        assert "pcie_sent" not in examine(card.info).readings
        now[0] += 2
    library.pcie_may_answer.set()
    settle()
    threads = [thread for name, thread in library.calls if "Pcie" in name]
    assert len(threads) == 2 and threading.current_thread() not in threads
    now[0] += 15
    assert str(examine(card.info).readings["pcie_sent"]).endswith("MiB/s (15 s ago)")
    settle()
    now[0], card["REMAPPED_FAILURE"] = now[0] + 3600, 1
    health = examine(card.info)
    assert "pcie_sent" not in health.readings and health.status == "critical"


def test_a_snapshot_prints_and_travels(card):
    card["temperature"] = 93
    health = examine(card.seen_as(name='<b>"H100"\n'), patient=True)
    assert isinstance(health, fl.Health) and isinstance(health.sensors, fl.Sensors)
    assert "critical, score 0.20" in str(health) and "71.5 W" in str(health) and "81,920 MiB" in str(health.sensors)
    told = json.loads(health.to_json())
    assert told["name"] == health.name and told["sensors"] == json.loads(health.sensors.to_json())
    assert fl.Reading(**told["sensors"]["readings"]["power"]) == health.readings["power"]
    assert pickle.loads(pickle.dumps(health)) == health


def test_the_cpu_gives_what_it_has(monkeypatch):
    def sensor(degrees):
        return SimpleNamespace(current=degrees, critical=100.0)

    settle()
    chips = {"nvme": [sensor(120.0)], "coretemp": [sensor(60.0), sensor(97.0)]}
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: chips, raising=False)
    health = examine(platforms.host(), patient=True)
    assert (health.status, values(health)["temperature"]) == ("warning", (97, "C"))
    chips.clear()
    health = examine(platforms.host(), patient=True)
    assert health.status == "healthy" and "temperature" not in health.readings
    assert health.readings["memory_total"].value == platforms.host().total_memory
    assert 0 <= health.readings["utilization"].value <= 100


def test_an_amd_card_is_read_from_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(amdgpu, "_BUS", tmp_path)
    info = Card(0).seen_as(platform="hip", vendor="AMD")
    assert "no sensors" in examine(info).reasons[0]
    hwmon = {"temp2_input": 61500, "temp2_crit": 100000, "power1_input": 95 * 10**6, "power1_cap": 0, "pwm1": "x"}
    files = {f"hwmon/hwmon4/{name}": value for name, value in (hwmon | {"freq1_input": 17 * 10**8}).items()}
    for name, value in (files | {"gpu_busy_percent": 0, "ras/umc_err_count": "ue: 1\nce: 4"}).items():
        (path := tmp_path / info.bus_id / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    health = examine(info)
    assert health.status == "critical"
    assert {name: value for name, (value, _) in values(health).items()} == {
        "temperature": 61.5,
        "temperature_critical": 100,
        "power": 95,
        "utilization": 0,
        "clock": 1700,
        "ecc_corrected": 4,
        "ecc_uncorrected": 1,
    }
    (tmp_path / info.bus_id).rename(tmp_path / "gone")
    assert examine(info).status == "unavailable"


def test_another_vendor_s_gpu_says_that_it_has_no_sensors():
    health = examine(Card(0).seen_as(vendor="Intel"))
    assert (health.status, health.readings) == ("healthy", {}) and "Intel" in health.reasons[0]
