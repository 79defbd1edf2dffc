"""Counters that are always on. The runtime adds to them while it holds its lock."""

from dataclasses import dataclass


@dataclass
class Stats:
    """Counts since the process began."""

    launches: int = 0  # generated kernels and library calls
    compiles: int = 0
    disk_cache_hits: int = 0
    plans: int = 0  # logs that were planned afresh
    plan_cache_hits: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    host_fallbacks: int = 0
    allocations: int = 0  # blocks that came from the driver and not from the pool
    device_bytes: int = 0  # held by arrays now
    peak_device_bytes: int = 0
    pooled_bytes: int = 0  # idle, kept for reuse


counters = Stats()
