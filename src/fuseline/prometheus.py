"""fuseline's counters and its devices' health as Prometheus metrics.

A scrape opens no device and runs no kernel, and a long flush does not hold it up.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric

from fuseline.accelerator import checkup
from fuseline.backends.protocol import DeviceInfo
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.jobs._service import services
from fuseline.profiling.counters import counters
from fuseline.profiling.health import STATUSES, Health, examine
from fuseline.runtime import profiling
from fuseline.runtime.device import opened
from fuseline.runtime.log.records import lock
from fuseline.runtime.reports import stats

__all__ = ["Collector", "Endpoint", "serve"]

_PATIENCE = 0.05  # seconds for the runtime's lock
_KERNELS = 20  # the costliest; each is three series
# Prometheus wants base units: each of ours, its name there, and the factor.
_BASE_UNITS = {
    "C": ("celsius", 1),
    "W": ("watts", 1),
    "%": ("ratio", 0.01),
    "MHz": ("hertz", 1e6),
    "B": ("bytes", 1),
    "B/s": ("bytes_per_second", 1),
    "errors": ("", 1),
}


@dataclasses.dataclass(frozen=True)
class _Sample:
    name: str  # after `fuseline_`
    meaning: str
    value: float
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    grows: bool = False  # a counter, and not a gauge

    @property
    def type(self) -> str:
        """Prometheus keeps the label `quantile` for summaries."""
        return "counter" if self.grows else "summary" if "quantile" in self.labels else "gauge"


def _counters(_: Sequence[DeviceInfo]) -> Iterator[_Sample]:
    now = dataclasses.replace(counters)  # These may still count arrays that have been dropped.
    if lock.acquire(timeout=_PATIENCE):
        try:
            now = stats()
        finally:
            lock.release()
    for name, value in dataclasses.asdict(now).items():
        yield _Sample(name, f"fuseline.stats().{name}", value, grows=not name.endswith("_bytes"))


def _verdict(health: Health) -> Iterator[_Sample]:
    labels = {"device": health.device, "name": health.name}
    yield _Sample("health_score", "From 0 to 1", health.score, labels)
    for status in STATUSES:
        yield _Sample(
            "health_status", "1 for the device's status", status == health.status, labels | {"status": status}
        )
    for reason in health.sensors.throttle_reasons or ():
        yield _Sample("sensor_throttled", "1 for each reason for lower clocks", 1, labels | {"reason": reason})
    for name, reading in health.readings.items():
        unit, factor = _BASE_UNITS[reading.unit]
        metric = f"sensor_{name}_{unit}".rstrip("_")
        yield _Sample(metric, f"The reading {name}", reading.value * factor, labels, grows=reading.unit == "errors")


def _health(watched: Sequence[DeviceInfo]) -> Iterator[_Sample]:
    devices = opened.copy()
    for device in devices.values():
        yield from _verdict(checkup.health(device))
    for name, info in {str(info): info for info in watched}.items():
        if name not in devices:
            yield from _verdict(examine(info))


def _work(_: Sequence[DeviceInfo]) -> Iterator[_Sample]:
    for name, device in opened.copy().items():
        latest, labels = profiling.snapshot(device), {"device": name}
        for key, value in profiling.metrics(device, latest).items():
            metric = f"work_{key.removesuffix('_total')}"
            yield _Sample(metric, f"Accelerator.metrics()[{key!r}]", value, labels, grows=key.endswith("_total"))
        for kernel in latest.kernels[:_KERNELS]:
            for quantile, seconds in (("0.5", kernel.median), ("0.95", kernel.p95), ("0.99", kernel.p99)):
                if seconds is not None:
                    own = labels | {"kernel": kernel.name, "quantile": quantile}
                    yield _Sample("kernel_seconds", "The times of a kernel's latest launches", seconds, own)
        for kind in dict.fromkeys(each.name for each in latest.bottlenecks):  # No two series may have the same labels.
            yield _Sample("bottleneck", "1 for each in the latest work", 1, labels | {"kind": kind})


def _jobs(_: Sequence[DeviceInfo]) -> Iterator[_Sample]:
    seen = Counter[str]()  # No two series may have the same labels.
    for now in [service.stats() for service in list(services)]:
        seen[now.name] += 1
        labels = {"service": now.name if seen[now.name] == 1 else f"{now.name} #{seen[now.name]}"}
        for name in ("queued", "running"):
            yield _Sample(f"jobs_{name}", f"Service.stats().{name}", getattr(now, name), labels)
        for name in ("submitted", "retries", "batches"):
            yield _Sample(f"jobs_{name}", f"Service.stats().{name}", getattr(now, name), labels, grows=True)
        for name in ("succeeded", "failed", "timed_out", "cancelled", "refused"):
            yield _Sample("jobs_ended", "By how they ended", getattr(now, name), labels | {"outcome": name}, grows=True)
        for name, unit in (("batch_size", ""), ("queue_time", "_seconds"), ("latency", "_seconds")):
            for quantile, value in getattr(now, name).items():
                yield _Sample(f"jobs_{name}{unit}", "Of the latest", value, labels | {"quantile": str(quantile)})
        for worker in now.workers:
            own = labels | {"worker": worker.name}
            yield _Sample("jobs_worker_up", "1 if it takes jobs", worker.state in ("idle", "busy"), own)
            yield _Sample("jobs_worker_restarts", "How often it was replaced", worker.restarts, own, grows=True)


_SOURCES = (_counters, _health, _work, _jobs)  # Each takes the devices that are watched besides the open ones.


class Collector:
    """For a prometheus_client registry. It covers the devices that the program has opened, and those given."""

    def __init__(self, devices: Iterable[DeviceInfo] = ()) -> None:
        self._devices = tuple(devices) if isinstance(devices, Iterable) else (None,)
        if not all(isinstance(info, DeviceInfo) for info in self._devices):
            raise ArgumentTypeError(f"devices is {devices!r}, but must be a list such as fuseline.devices() gives")

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for sample in (sample for source in _SOURCES for sample in source(self._devices)):
            name = f"fuseline_{sample.name}"
            if name not in families:
                families[name] = Metric(name, sample.meaning, sample.type)
            # A file's name may hold what UTF-8 cannot, which would fail the whole scrape.
            labels = {key: text.encode(errors="backslashreplace").decode() for key, text in sample.labels.items()}
            families[name].add_sample(name + "_total" * sample.grows, labels, float(sample.value))
        return families.values()


class Endpoint:
    """What `serve` returns. It answers from a thread of its own until it is closed or the program ends."""

    def __init__(self, collector: Collector, address: str, port: int) -> None:
        registry = CollectorRegistry()
        registry.register(collector)
        try:
            self._server, self._thread = start_http_server(port, address, registry)
        except (OSError, UnicodeError) as error:
            raise ArgumentError(f"cannot serve metrics on port {port} of {address!r}: {error}") from None
        bound, self.port = str(self._server.server_address[0]), self._server.server_port
        self.url = f"http://{f'[{bound}]' if ':' in bound else bound}:{self.port}/metrics"

    def __repr__(self) -> str:
        return f"<Endpoint {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()


def serve(port: int, address: str = "127.0.0.1", *, devices: Iterable[DeviceInfo] = ()) -> Endpoint:
    """Serve a Collector over HTTP, by default to this machine alone. Port 0 takes any that is free."""
    if type(port) is not int or not 0 <= port < 1 << 16:
        raise ArgumentError(f"port is {port!r}, but must be a whole number from 0 to 65535")
    if not isinstance(address, str) or not address.strip():  # A socket may take these for every address.
        raise ArgumentError(f"address is {address!r}, but must be text such as '127.0.0.1'")
    return Endpoint(Collector(devices), address, port)
