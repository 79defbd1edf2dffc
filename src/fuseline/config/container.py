"""Read the limits that Linux's control groups, of version 1 or 2, put on this process.

A group is bound by each group above it, so the least limit on the way to the root counts. A container sees its own
group as the root. A file that is missing, as they all are on other systems, sets no limit.

psutil does not read these. loky reads only the CPU quota of the root, and is slow to import.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

ROOT = Path("/")
# By version: the limit, the use, and the row of memory.stat for the file cache that Linux frees before it refuses.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def _groups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's group, and of each group above it."""
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            version, mount = (1, controller) if controllers else (2, "")
            own = PurePosixPath(path.lstrip("/"))
            yield from ((version, ROOT / "sys/fs/cgroup" / mount / group) for group in (own, *own.parents))


@cache
def allowed_cores() -> int:
    """As many as the affinity mask and the CPU quota allow. A part of a CPU counts as a whole one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for version, folder in _groups("cpu"):
        with contextlib.suppress(ValueError):  # Version 2 writes "max" for no quota, and version 1 writes -1.
            quota, period = (int(word) for name in _QUOTA_FILES[version] for word in _text(folder / name).split())
            if quota > 0 and period > 0:
                cores = min(cores, -(-quota // period))
    return cores


def limited_memory(total: int, available: int) -> tuple[int, int]:
    """How much of the machine's total and available bytes this process may have."""
    for version, folder in _groups("memory"):
        limit_file, use_file, cache_row = _MEMORY_FILES[version]
        with contextlib.suppress(ValueError):  # Version 2 writes "max" for no limit, and version 1 a huge number.
            limit = int(_text(folder / limit_file))
            total = min(total, limit)
            rows = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
            used = int(_text(folder / use_file)) - int(rows.get(cache_row, 0))
            available = min(available, max(limit - used, 0))
    return total, min(available, total)
