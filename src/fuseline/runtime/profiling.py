"""`fl.profile`, and a device's latest records as a profile or as numbers for a dashboard."""

import contextlib
from collections.abc import Iterator
from time import perf_counter

from fuseline.config.scope import catching_nothing
from fuseline.errors import DeviceError
from fuseline.profiling import figures, history
from fuseline.profiling.lines import running_site
from fuseline.profiling.profile import Profile
from fuseline.runtime.device import Device, opened
from fuseline.runtime.log.flush import flush
from fuseline.runtime.log.records import lock, log

_WINDOW = 2048  # commands
_NAMES = {figures.PEER_COPY: "peer_copies"}  # the plurals that are not regular


def _finish_recorded_work() -> None:
    with lock:
        if log.tracer is not None and log.tracer.is_mine():
            log.tracer.refuse("it takes a profile", running_site())
        try:
            flush()
        finally:
            for device in opened.values():
                order = device.residency.order
                try:
                    with device.backend.active():
                        order.drain()
                        order.clock.read_all()
                except DeviceError:  # Its arrays say so when they are read.
                    order.clock.forget_timing_events()


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time what every thread has its devices do during the block, and attribute it to the program's lines.

    Work that was recorded before it is finished first, and the block's own work is finished when it ends.
    """
    _finish_recorded_work()
    found = Profile(perf_counter())
    history.listeners.append(listener := found._add)
    try:
        with catching_nothing():
            yield found
    finally:
        try:
            _finish_recorded_work()
        finally:
            history.unsubscribe(listener)
            found._close(perf_counter(), [device.backend.info for device in list(opened.values())])


def snapshot(device: Device) -> Profile:
    """It does not wait, so work that is being timed is missing until it is done."""
    clock = device.residency.order.clock
    with contextlib.suppress(DeviceError), device.backend.active():
        clock.read_if_free()
    records, room = list(clock.history.window), _WINDOW
    for first in range(len(records) - 1, 0, -1):
        if (room := room - records[first].work.size) <= 0:
            del records[:first]
            break
    now = perf_counter()
    found = Profile(min([record.start for record in records], default=now))
    found._close(now, [device.backend.info], records)
    return found


def metrics(device: Device, latest: Profile) -> dict[str, float]:
    """A name that ends in `_total` counts from the opening of the device, and any other is of the present."""
    pool, found = device.residency.pool, dict[str, float]()
    totals = {
        (kind, unit): 0.0 for kind in (figures.UPLOAD, figures.DOWNLOAD, figures.SPILL) for unit in ("count", "bytes")
    }
    totals |= {(figures.COMPILE, "count"): 0, (figures.FALLBACK, "count"): 0}
    for (kind, unit), value in (totals | device.residency.order.clock.history.totals()).items():
        name = _NAMES.get(kind, f"{kind}s") if unit == "count" else f"{kind.replace(' ', '_')}_{unit}"
        found[f"{name}_total"] = value
    found |= {"used_bytes": pool.used, "pooled_bytes": pool.idle, "budget_bytes": pool.budget}
    measured = {"utilization": latest.utilization}
    for kind, stats in latest.transfers.items():
        measured[f"{kind.replace(' ', '_')}_bytes_per_second"] = stats.bandwidth
    return found | {name: value for name, value in measured.items() if value is not None}
