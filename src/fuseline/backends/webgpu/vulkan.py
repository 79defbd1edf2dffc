"""Ask Vulkan's loader for the facts about a card that wgpu does not report: its memory size and its PCI address."""

import ctypes
import sys
from ctypes import Structure, byref, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

_APPLICATION, _INSTANCE, _PROPERTIES, _PCI_BUS = 0, 1, 1000059001, 1000212000  # VkStructureType
_VERSION_1_1, _DEVICE_LOCAL = 1 << 22 | 1 << 12, 1


class Card(NamedTuple):
    model: tuple[int, int]  # the PCI vendor and device
    memory: int
    bus_id: str | None


class _Application(Structure):
    _fields_ = (
        *(("type", c_int32), ("next", c_void_p), ("name", c_void_p), ("version", c_uint32)),
        *(("engine", c_void_p), ("engine_version", c_uint32), ("api", c_uint32)),
    )


class _Instance(Structure):
    _fields_ = (
        *(("type", c_int32), ("next", c_void_p), ("flags", c_uint32), ("application", c_void_p)),
        *(("layer_count", c_uint32), ("layers", c_void_p), ("extension_count", c_uint32), ("extensions", c_void_p)),
    )


class _Answer(Structure):
    """Any structure that a driver fills in, with room to spare."""

    _fields_ = (("type", c_int32), ("next", c_void_p), ("words", c_uint32 * 512))


class _Heap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _MemoryProperties(Structure):
    _fields_ = (("type_count", c_uint32), ("types", c_uint32 * 64), ("heap_count", c_uint32), ("heaps", _Heap * 16))


def _describe(loader: ctypes.CDLL, device: c_void_p) -> Card:
    bus, memory = _Answer(_PCI_BUS), _MemoryProperties()
    bus.words[1] = 256  # No bus has this number, and a driver that does not know the structure leaves it.
    properties = _Answer(_PROPERTIES, ctypes.addressof(bus))
    loader.vkGetPhysicalDeviceProperties2(device, byref(properties))
    loader.vkGetPhysicalDeviceMemoryProperties(device, byref(memory))
    local = max((heap.size for heap in memory.heaps[: memory.heap_count] if heap.flags & _DEVICE_LOCAL), default=0)
    bus_id = "{:04x}:{:02x}:{:02x}.{:x}".format(*bus.words[:4]) if bus.words[1] < 256 else None
    return Card((properties.words[2], properties.words[3]), local, bus_id)


@cache
def cards() -> list[Card]:
    try:
        loader = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        return []
    application, instance = _Application(_APPLICATION, api=_VERSION_1_1), c_void_p()
    request = _Instance(_INSTANCE, application=ctypes.addressof(application))
    if loader.vkCreateInstance(byref(request), None, byref(instance)):
        return []
    try:
        count, devices = c_uint32(64), (c_void_p * 64)()
        if loader.vkEnumeratePhysicalDevices(instance, byref(count), devices) < 0:
            return []
        return [_describe(loader, c_void_p(device)) for device in devices[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)
