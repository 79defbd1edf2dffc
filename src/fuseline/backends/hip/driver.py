"""Bind HIP's calls to the names that the CUDA back end also uses, and list the devices that HIP reports."""

import ctypes
import threading
from functools import cache, partial
from typing import Any

from fuseline.backends.cuda_family.driver import NO_DEVICE, Driver
from fuseline.backends.descriptions import dtype_names, switch
from fuseline.backends.forks import ForkGuard
from fuseline.backends.hip.api import ARCHITECTURE_AT, ATTRIBUTES, PERMANENT, PROPERTIES_BYTES, Library
from fuseline.backends.protocol import DeviceInfo

forks = ForkGuard("HIP")


class _Selection(threading.local):
    """HIP has a current device for each thread, where CUDA has a stack of contexts."""

    def __init__(self, hip: Library) -> None:
        self._hip, self._earlier = hip, list[int]()

    def push(self, device: int) -> tuple[Any, ...]:
        earlier, returned = self._hip.hipGetDevice()[1], self._hip.hipSetDevice(device)
        self._earlier += [] if returned[0] else [earlier]
        return returned

    def pop(self) -> tuple[Any, ...]:
        return self._hip.hipSetDevice(self._earlier.pop())


@cache
def driver_of(hip: Library) -> Driver:
    selection = _Selection(hip)
    return Driver(
        name="HIP",
        forks=forks,
        error_name=partial(hip.describe, "hipGetErrorName"),
        permanent=frozenset(PERMANENT.values()),
        device=hip.hipDeviceGet,
        retain_context=hip.hipDeviceGet,  # A device's number serves as its context.
        push_context=selection.push,
        pop_context=selection.pop,
        synchronize=hip.hipDeviceSynchronize,
        allocate=hip.hipMalloc,
        allocate_pinned=hip.hipHostMalloc,
        allocate_managed=hip.hipMallocManaged,
        mapped_address=hip.hipHostGetDevicePointer,
        memory_info=hip.hipMemGetInfo,
        free=hip.hipFree,
        free_pinned=hip.hipHostFree,
        upload=hip.hipMemcpyHtoDAsync,
        download=hip.hipMemcpyDtoHAsync,
        can_access_peer=hip.hipDeviceCanAccessPeer,
        enable_peer=hip.hipDeviceEnablePeerAccess,
        copy_from_peer=hip.hipMemcpyPeerAsync,
        load_module=hip.hipModuleLoadData,
        unload_module=hip.hipModuleUnload,
        find_function=hip.hipModuleGetFunction,
        launch=hip.hipModuleLaunchKernel,
        create_stream=hip.hipStreamCreateWithFlags,
        create_stream_with_priority=hip.hipStreamCreateWithPriority,
        destroy_stream=hip.hipStreamDestroy,
        create_event=hip.hipEventCreateWithFlags,
        destroy_event=hip.hipEventDestroy,
        record=hip.hipEventRecord,
        wait=hip.hipStreamWaitEvent,
        query=hip.hipEventQuery,
        finish=hip.hipEventSynchronize,
        elapsed=hip.hipEventElapsedTime,
    )


def attribute(hip: Library, index: int, name: str) -> int:
    return int(driver_of(hip).check(hip.hipDeviceGetAttribute(ATTRIBUTES[name], index), f"read {name}"))


def architecture(hip: Library, index: int) -> str:
    """With its features, as in gfx90a:sramecc+:xnack-."""
    function = next(name for name in ARCHITECTURE_AT if hasattr(hip, name))
    properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
    driver_of(hip).check(getattr(hip, function)(properties, index), "read a device's architecture")
    return properties.raw[ARCHITECTURE_AT[function] :].partition(b"\0")[0].decode()


def _describe(hip: Library, index: int) -> DeviceInfo:
    def told(name: str) -> int | None:
        status, value = hip.hipDeviceGetAttribute(ATTRIBUTES[name], index)
        return None if status else int(value)

    check, name, place = driver_of(hip).check, ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    check(hip.hipDeviceGetName(name, len(name), index), "name a device")
    check(hip.hipDeviceGetPCIBusId(place, len(place), index), "find a device on the bus")
    multiprocessors, lanes = (attribute(hip, index, name) for name in ("MultiprocessorCount", "WarpSize"))
    return DeviceInfo(
        platform="hip",
        index=index,
        name=name.value.decode(errors="replace") or architecture(hip, index),
        vendor="AMD",
        kind="integrated" if attribute(hip, index, "Integrated") else "discrete",
        total_memory=check(hip.hipDeviceTotalMem(index), "read a device's memory size"),
        multiprocessors=multiprocessors,
        bus_id=place.value.decode().lower(),
        architecture=architecture(hip, index).partition(":")[0],
        # A compute unit has 64 cores. Where wavefronts are of 32, HIP counts pairs of units.
        estimated_cores=multiprocessors * (128 if lanes == 32 else 64),
        l2_size=told("L2CacheSize") or None,
        threads_per_block=told("MaxThreadsPerBlock"),
        shared_memory_per_block=told("MaxSharedMemoryPerBlock"),
        warp_size=lanes,
        unified_memory=bool(told("ManagedMemory") and told("ConcurrentManagedAccess")),
        concurrent_kernels=switch(told("ConcurrentKernels")),
        ecc=switch(told("EccEnabled")),
        dtypes=dtype_names(),
    )


def list_devices(hip: Library) -> list[DeviceInfo]:
    forks.check()
    counted = hip.hipGetDeviceCount()
    if counted[0] == NO_DEVICE:
        return []
    forks.started()
    return [_describe(hip, index) for index in range(driver_of(hip).check(counted, "start"))]
