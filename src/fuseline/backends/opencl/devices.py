"""The devices of every installed driver, and what each can do. One broken driver does not hide the others."""

import ctypes
import re
import shutil
import struct
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from fuseline.backends.descriptions import dtype_names, nvidia_generation, switch, uuid_text
from fuseline.backends.installation import vendor_name
from fuseline.backends.opencl.driver import cl, forks
from fuseline.backends.platforms import problems
from fuseline.backends.protocol import DeviceInfo
from fuseline.codegen.printers.opencl import Features
from fuseline.errors import DeviceError

_PCI_BUS_INFO = 0x410F  # of cl_khr_pci_bus_info
_UUID = 0x106A  # of cl_khr_device_uuid
_FINE_GRAIN_BUFFER = 2  # shared virtual memory that the host may use without mapping it


@dataclass(frozen=True, kw_only=True)
class Device:
    handle: Any
    info: DeviceInfo
    features: Features
    identity: str  # all that decides whether a binary is for it
    largest_group: int
    largest_block: int
    warp: int | None  # where the driver tells
    takes_ptx: bool  # the driver is NVIDIA's own
    shares_memory: bool
    out_of_order: bool
    priorities: bool


def _optional(handle: Any, name: str) -> Any:
    """A property that belongs to an extension, or that later versions have dropped."""
    try:
        return getattr(handle, name)
    except (cl.Error, AttributeError):
        return None


def _words(handle: Any, property: int, count: int) -> list[int] | None:
    """A property that pyopencl does not know, from the loader to which it is linked."""
    words, size = (ctypes.c_uint32 * count)(), ctypes.c_size_t(4 * count)
    try:
        query = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__).clGetDeviceInfo
    except (OSError, AttributeError):
        return None
    return None if query(ctypes.c_void_p(handle.int_ptr), property, size, words, None) else list(words)


def _bus_id(handle: Any, extensions: set[str]) -> str | None:
    place = _words(handle, _PCI_BUS_INFO, 4) if "cl_khr_pci_bus_info" in extensions else None
    if not place and "cl_nv_device_attribute_query" in extensions:
        domain, bus, slot = (_optional(handle, f"pci_{part}_id_nv") for part in ("domain", "bus", "slot"))
        place = None if bus is None or slot is None else [domain or 0, bus, slot >> 3, slot & 7]
    if not place and "cl_amd_device_attribute_query" in extensions and (at := _optional(handle, "topology_amd")):
        place = [0, at.bus & 0xFF, at.device & 0xFF, at.function & 0xFF]
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*place) if place else None


def _uuid(handle: Any, extensions: set[str]) -> str | None:
    words = _words(handle, _UUID, 4) if "cl_khr_device_uuid" in extensions else None
    return uuid_text(struct.pack("=4I", *words)) if words else None


def _version(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def _check_usable(handle: Any) -> None:
    if not (handle.available and handle.compiler_available):
        raise DeviceError("its driver reports it as unavailable, or has no compiler")
    if _version(handle.opencl_c_version) < (1, 2):
        raise DeviceError(f"it has {handle.opencl_c_version.strip()}, and 1.2 is needed")
    links = handle.platform.name == "Portable Computing Language" and handle.type & cl.device_type.CPU
    if links and sys.platform != "win32" and not shutil.which("ld"):  # PoCL would abort the process.
        raise DeviceError("PoCL needs the system's linker, and there is no `ld` on PATH; install binutils")


def _describe(handle: Any, index: int) -> Device:
    _check_usable(handle)
    platform, extensions = handle.platform, set(handle.extensions.split())
    nvidia, amd = (f"cl_{vendor}_device_attribute_query" in extensions for vendor in ("nv", "amd"))
    shares_memory = bool(_optional(handle, "host_unified_memory"))
    gpu = handle.type & (cl.device_type.GPU | cl.device_type.CPU) == cl.device_type.GPU
    parts = [_optional(handle, f"compute_capability_{part}_nv") for part in ("major", "minor") if nvidia]
    capability = (parts[0], parts[1]) if parts and None not in parts else None
    warp = _optional(handle, "warp_size_nv" if nvidia else "wavefront_width_amd") if nvidia or amd else None
    float64, int64 = "cl_khr_fp64" in extensions, handle.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions
    sharing = min(_version(platform.version), _version(handle.version)) >= (2, 0) and _optional(
        handle, "svm_capabilities"
    )
    info = DeviceInfo(
        platform="opencl",
        index=index,
        name=((amd and _optional(handle, "board_name_amd")) or handle.name).strip(),
        vendor=vendor_name(handle.vendor_id, handle.vendor.strip()),
        kind="software" if not gpu else "integrated" if shares_memory else "discrete",
        total_memory=handle.global_mem_size,
        multiprocessors=handle.max_compute_units,
        compute_capability=capability,
        bus_id=_bus_id(handle, extensions),
        uuid=_uuid(handle, extensions),
        **nvidia_generation(capability, handle.max_compute_units),
        threads_per_block=handle.max_work_group_size,
        shared_memory_per_block=handle.local_mem_size,
        warp_size=warp,
        unified_memory=bool(sharing and sharing & _FINE_GRAIN_BUFFER),
        ecc=switch(_optional(handle, "error_correction_support")),
        dtypes=dtype_names(int64, float64),
    )
    features = Features(
        float64=float64,
        int64=int64,
        atomics64="cl_khr_int64_extended_atomics" in extensions,
        exact_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        shared_bytes=handle.local_mem_size,
        parameter_bytes=handle.max_parameter_size,
    )
    return Device(
        handle=handle,
        info=info,
        features=features,
        identity=repr((platform.name, platform.version, handle.name, handle.version, handle.driver_version)),
        largest_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        largest_block=handle.max_mem_alloc_size,
        warp=warp,
        takes_ptx=nvidia and "NVIDIA" in platform.name,
        shares_memory=shares_memory,
        out_of_order=bool(handle.queue_properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE),
        priorities="cl_khr_priority_hints" in extensions and _version(platform.version) >= (2, 0),
    )


@cache
def find_devices() -> list[Device]:
    forks.check()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        if error.code == cl.status_code.PLATFORM_NOT_FOUND_KHR:
            return []
        raise DeviceError(f"OpenCL could not list its drivers: {error}") from None
    forks.started()
    found: list[Device] = []
    unusable: dict[str, str] = {}
    for number, platform in enumerate(platforms):
        try:
            handles = platform.get_devices()
        except cl.Error as error:
            handles = []
            if error.code != cl.status_code.DEVICE_NOT_FOUND:
                unusable[f"the OpenCL driver {_optional(platform, 'name') or number}"] = str(error)
        for handle in handles:
            try:
                found.append(_describe(handle, len(found)))
            except (cl.Error, DeviceError) as error:
                unusable[f"the OpenCL device {_optional(handle, 'name') or number}"] = str(error)
    if unusable and not found:
        raise DeviceError("; ".join(f"{what}: {why}" for what, why in unusable.items()))
    problems.update(unusable)
    return found
