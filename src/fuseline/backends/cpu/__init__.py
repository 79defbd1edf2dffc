"""The CPU as a device: LLVM through llvmlite, a few threads, and NumPy's BLAS."""

import contextlib
import platform
from functools import cache
from pathlib import Path

from fuseline.backends.cpu.system import fields_of, memory
from fuseline.backends.descriptions import dtype_names
from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.config import Config
from fuseline.config.container import allowed_cores


def _l2_size() -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().removesuffix("K\n")) << 10
    return None


@cache
def discover() -> list[DeviceInfo]:
    processor = fields_of("/proc/cpuinfo")
    cores = allowed_cores()
    info = DeviceInfo(
        platform="cpu",
        index=0,
        name=processor.get("model name") or platform.processor() or platform.machine(),
        vendor=processor.get("vendor_id", "unknown"),
        kind="cpu",
        total_memory=memory().total,
        multiprocessors=cores,
        architecture=platform.machine() or None,
        estimated_cores=cores,
        l2_size=_l2_size(),
        unified_memory=True,
        concurrent_kernels=False,
        dtypes=dtype_names(),
    )
    return [info]


def open_device(info: DeviceInfo, config: Config) -> Backend:
    from fuseline.backends.cpu.backend import CpuBackend
    from fuseline.backends.cpu.compiler import LlvmCompiler

    return CpuBackend(info, LlvmCompiler())


def advice() -> str:
    return "It needs nothing."
