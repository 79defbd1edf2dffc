"""Read an AMD card's sensors from the files that Linux's amdgpu driver keeps under the card's PCI address."""

import contextlib
from pathlib import Path

from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.sensors.readings import Sensors, with_units

_BUS = Path("/sys/bus/pci/devices")

# A reading, its file, and how many of the file's units make one of ours. The first file that answers counts.
_FILES = (
    ("memory_temperature", "{hwmon}/temp3_input", 1000),
    ("memory_temperature_limit", "{hwmon}/temp3_crit", 1000),
    ("temperature", "{hwmon}/{chip}_input", 1000),
    ("temperature_critical", "{hwmon}/{chip}_crit", 1000),
    ("power", "{hwmon}/power1_average", 10**6),
    ("power", "{hwmon}/power1_input", 10**6),
    ("power_limit", "{hwmon}/power1_cap", 10**6),
    ("fan", "{hwmon}/pwm1", 2.55),
    ("clock", "{hwmon}/freq1_input", 10**6),
    ("memory_clock", "{hwmon}/freq2_input", 10**6),
    ("utilization", "gpu_busy_percent", 1),
    ("memory_utilization", "mem_busy_percent", 1),
    ("memory_used", "mem_info_vram_used", 1),
    ("memory_total", "mem_info_vram_total", 1),
)

_seen: set[Path] = set()


def read(info: DeviceInfo) -> Sensors:
    folder = _BUS / (info.bus_id or "unknown")
    hwmon = next(folder.glob("hwmon/hwmon*"), None)
    if hwmon is None and folder in _seen:
        return Sensors(lost=f"the card at {info.bus_id} has left its driver")
    if hwmon is None:
        return Sensors(notes=("no sensors: an AMD card's need Linux's amdgpu driver, and the card's bus id",))
    _seen.add(folder)
    chip = "temp1" if (hwmon / "temp1_input").exists() else "temp2"  # the edge, or else the junction
    values: dict[str, float] = {}
    for name, file, scale in _FILES:
        if name not in values:
            with contextlib.suppress(OSError, ValueError):  # A card that is asleep refuses.
                value = int((folder / file.format(hwmon=f"hwmon/{hwmon.name}", chip=chip)).read_text())
                if value or not name.endswith(("_limit", "_critical")):
                    values[name] = value if scale == 1 else value / scale
    with contextlib.suppress(OSError, ValueError, KeyError):
        counts = dict(line.split(":") for line in (folder / "ras/umc_err_count").read_text().splitlines())
        values |= {"ecc_corrected": int(counts["ce"]), "ecc_uncorrected": int(counts["ue"])}
    return Sensors(readings=with_units(values, {}, 0.0))
