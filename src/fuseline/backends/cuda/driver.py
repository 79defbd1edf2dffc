"""The CUDA driver's calls, and the devices that it reports."""

from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cuda

from fuseline.backends.cuda_family.driver import NO_DEVICE, Driver
from fuseline.backends.descriptions import dtype_names, nvidia_generation, switch, uuid_text
from fuseline.backends.forks import ForkGuard
from fuseline.backends.protocol import DeviceInfo
from fuseline.errors import DeviceError

MAJOR: int = cuda.CUDA_VERSION // 1000  # of the bindings

_PERMANENT = {
    *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION", "INVALID_PC", "ASSERT"),
    *("HARDWARE_STACK_ERROR", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "TENSOR_MEMORY_LEAK", "CONTAINED", "EXTERNAL_DEVICE"),
    *("ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE", "MPS_CLIENT_TERMINATED", "CONTEXT_IS_DESTROYED", "NO_DEVICE"),
    "UNKNOWN",  # what a card that has left the bus gives
}

CUDA = Driver(
    name="CUDA",
    forks=ForkGuard("CUDA"),
    error_name=lambda status: str(status.name),
    permanent=frozenset(int(getattr(cuda.CUresult, f"CUDA_ERROR_{name}")) for name in _PERMANENT),
    device=cuda.cuDeviceGet,
    retain_context=cuda.cuDevicePrimaryCtxRetain,
    push_context=cuda.cuCtxPushCurrent,
    pop_context=cuda.cuCtxPopCurrent,
    synchronize=cuda.cuCtxSynchronize,
    allocate=cuda.cuMemAlloc,
    allocate_pinned=cuda.cuMemHostAlloc,
    allocate_managed=cuda.cuMemAllocManaged,
    mapped_address=cuda.cuMemHostGetDevicePointer,
    memory_info=cuda.cuMemGetInfo,
    free=cuda.cuMemFree,
    free_pinned=cuda.cuMemFreeHost,
    upload=cuda.cuMemcpyHtoDAsync,
    download=cuda.cuMemcpyDtoHAsync,
    can_access_peer=cuda.cuDeviceCanAccessPeer,
    enable_peer=cuda.cuCtxEnablePeerAccess,
    copy_from_peer=cuda.cuMemcpyPeerAsync,
    load_module=cuda.cuModuleLoadData,
    unload_module=cuda.cuModuleUnload,
    find_function=cuda.cuModuleGetFunction,
    launch=cuda.cuLaunchKernel,
    create_stream=cuda.cuStreamCreate,
    create_stream_with_priority=cuda.cuStreamCreateWithPriority,
    destroy_stream=cuda.cuStreamDestroy,
    create_event=cuda.cuEventCreate,
    destroy_event=cuda.cuEventDestroy,
    record=cuda.cuEventRecord,
    wait=cuda.cuStreamWaitEvent,
    query=cuda.cuEventQuery,
    finish=cuda.cuEventSynchronize,
    elapsed=cuda.cuEventElapsedTime,
)


@cache
def native_functions() -> tuple[int, ...] | None:
    """Their addresses, in the order that `Backend.native_calls` has."""
    names = "CtxPushCurrent CtxPopCurrent LaunchKernel LaunchCooperativeKernel MemcpyHtoDAsync MemcpyDtoHAsync"
    found = [cuda.cuGetProcAddress(f"cu{name}".encode(), 12000, 0) for name in f"{names} StreamSynchronize".split()]
    return None if any(status or not address for status, address, _ in found) else tuple(int(each[1]) for each in found)


def _handle(index: int) -> Any:
    return CUDA.check(cuda.cuDeviceGet(index), f"find device {index}")


def driver_version() -> int:
    return int(CUDA.check(cuda.cuDriverGetVersion(), "tell its version"))


def attribute(index: int, name: str) -> int:
    which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(CUDA.check(cuda.cuDeviceGetAttribute(which, _handle(index)), f"read {name}"))


def _told(index: int, name: str) -> int | None:
    """An attribute that nothing depends on, so a driver's refusal is no error."""
    try:
        return attribute(index, name)
    except DeviceError:
        return None


def _uuid(index: int) -> str | None:
    # In CUDA 12 only the second version tells the parts of a card apart under MIG.
    status, found = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)(_handle(index))
    return None if status else uuid_text(found.bytes)


def _describe(index: int) -> DeviceInfo:
    told = partial(_told, index)
    name = CUDA.check(cuda.cuDeviceGetName(256, _handle(index)), "name a device")
    domain, bus, slot = (attribute(index, f"PCI_{part}_ID") for part in ("DOMAIN", "BUS", "DEVICE"))
    capability = attribute(index, "COMPUTE_CAPABILITY_MAJOR"), attribute(index, "COMPUTE_CAPABILITY_MINOR")
    multiprocessors = attribute(index, "MULTIPROCESSOR_COUNT")
    kilohertz, bits = told("MEMORY_CLOCK_RATE"), told("GLOBAL_MEMORY_BUS_WIDTH")
    return DeviceInfo(
        platform="cuda",
        index=index,
        name=name.partition(b"\0")[0].decode(),
        vendor="NVIDIA",
        kind="integrated" if attribute(index, "INTEGRATED") else "discrete",
        total_memory=CUDA.check(cuda.cuDeviceTotalMem(_handle(index)), "read a device's memory size"),
        multiprocessors=multiprocessors,
        compute_capability=capability,
        bus_id=f"{domain:04x}:{bus:02x}:{slot:02x}.0",
        uuid=_uuid(index),
        **nvidia_generation(capability, multiprocessors),
        bandwidth=2 * kilohertz * 1000 * bits // 8 if kilohertz and bits else None,  # two transfers a cycle
        l2_size=told("L2_CACHE_SIZE") or None,
        threads_per_block=told("MAX_THREADS_PER_BLOCK"),
        shared_memory_per_block=told("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") or told("MAX_SHARED_MEMORY_PER_BLOCK"),
        warp_size=told("WARP_SIZE"),
        # Without concurrent access, a touch from the host while any kernel runs ends the process.
        unified_memory=bool(told("MANAGED_MEMORY") and told("CONCURRENT_MANAGED_ACCESS")),
        concurrent_kernels=switch(told("CONCURRENT_KERNELS")),
        ecc=switch(told("ECC_ENABLED")),
        dtypes=dtype_names(),
    )


def list_devices() -> list[DeviceInfo]:
    try:
        started = cuda.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"NVIDIA's driver did not load: {error}") from None
    if started[0] == NO_DEVICE:
        return []
    CUDA.check(started, "start")
    CUDA.forks.started()
    return [_describe(index) for index in range(CUDA.check(cuda.cuDeviceGetCount(), "count devices"))]
