"""Counters that are always on. The runtime adds to them while it holds its lock."""

from dataclasses import dataclass


@dataclass
class Stats:
    """Counts since the process began."""

    launches: int = 0  # generated kernels and library calls
    compiles: int = 0
    disk_cache_hits: int = 0
    plans: int = 0  # logs that were not in the plan cache
    resized_plans: int = 0  # those of them that got an earlier plan with new sizes, and did not run the planner
    graph_replays: int = 0  # runs of a plan after its first
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    bytes_to_peers: int = 0  # straight from one device to another
    bytes_spilled: int = 0  # that the budget sent to the host's memory
    host_fallbacks: int = 0
    compiled_loops: int = 0  # variants of loops and callbacks that became native code
    loop_entries: int = 0
    loop_exits: int = 0  # times that native code left the rest of an iteration to Python
    allocations: int = 0  # blocks that came from the driver and not from the pool
    device_bytes: int = 0  # in use: arrays, graph arenas and workspace
    pooled_bytes: int = 0  # idle, kept for reuse
    peak_device_bytes: int = 0  # of those two together
    timed_commands: int = 0  # kernels and copies that a device timed, under `profiling`
    timed_seconds: float = 0.0  # their sum


counters = Stats()
