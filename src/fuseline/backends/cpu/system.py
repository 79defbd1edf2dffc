"""What the operating system says of this machine. Linux is asked directly, since psutil takes 15 ms to import."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from fuseline.config.container import limited_memory


class HostMemory(NamedTuple):
    total: int
    available: int


def fields_of(path: str) -> dict[str, str]:
    """The first block of one of Linux's tables, or nothing on another system."""
    with contextlib.suppress(OSError):
        lines = Path(path).read_text().partition("\n\n")[0].splitlines()
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {}


def memory() -> HostMemory:
    """Within the container's limit."""
    return HostMemory(*limited_memory(*_machine_memory()))


def _machine_memory() -> HostMemory:
    fields = fields_of("/proc/meminfo")
    with contextlib.suppress(KeyError, ValueError):
        total, available = (int(fields[name].removesuffix("kB")) << 10 for name in ("MemTotal", "MemAvailable"))
        if 0 < available <= total:
            return HostMemory(total, available)
    import psutil

    found = psutil.virtual_memory()
    return HostMemory(found.total, found.available)
