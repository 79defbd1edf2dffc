"""Read a device's sensors. Doing so opens no device, creates no context and takes none of the runtime's locks."""

from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.sensors import amdgpu, processor
from fuseline.backends.sensors.readings import Sensors


def read(info: DeviceInfo, patient: bool = False) -> Sensors:
    """A `patient` read waits for the slow sensors. Any other takes what they last said."""
    if info.kind in ("cpu", "software"):
        return processor.read(patient)
    if info.vendor == "NVIDIA":
        try:
            from fuseline.backends.sensors import nvml
        except (ImportError, AttributeError):  # Bindings that are too old lack some names.
            return Sensors(notes=("no sensors: NVML needs its bindings; run `pip install --upgrade nvidia-ml-py`",))
        return nvml.read(info, patient)
    if info.vendor == "AMD":
        return amdgpu.read(info)
    return Sensors(notes=(f"no sensors: fuseline reads none on a GPU from {info.vendor}",))
