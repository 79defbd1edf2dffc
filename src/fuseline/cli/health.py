"""`fuseline health`. It opens a device only for the probe, so it takes no memory from the programs that it watches."""

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from fuseline.accelerator import checkup
from fuseline.backends import platforms
from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.sensors.readings import Sensors
from fuseline.config import get_config
from fuseline.errors import ArgumentError, DeviceError, FuselineError
from fuseline.profiling.health import STATUSES, UNAVAILABLE, Health, assess, examine
from fuseline.runtime.device import device_named
from fuseline.runtime.log.records import lock

_NO_VERDICT = STATUSES.index(UNAVAILABLE)  # the exit status; 1 would read as a mere warning


def _missing(device: str, name: str, cause: object) -> Health:
    return assess(device, name, Sensors(lost=str(cause)))


def _named(device: str) -> DeviceInfo:
    """Unlike the `device` setting, it takes no other device for an index that is missing."""
    config = get_config().replace(device=device)
    platform, _, index = config.device.partition(":")
    if not index:
        return platforms.choose(config, lambda info: info) if platform == "auto" else platforms.named(platform)
    found = platforms.platform(platform).discover()
    for info in found:
        if info.index == int(index):
            return info
    others = f"This platform has {', '.join(map(str, found))}" if found else platforms.platform(platform).advice()
    raise DeviceError(f"there is no device {config.device}. {others}")


def _subjects(device: str | None) -> list[DeviceInfo | Health]:
    """What is not there to examine has its verdict already."""
    if device is not None:
        try:
            return [_named(device)]
        except DeviceError as error:
            return [_missing(device, "", error)]
    found = [info for info in platforms.devices() if info.kind != "software"]
    # A card that has left the bus may stop its whole driver, and is then in no list.
    broken = [name for name in get_config().preferred_platforms if name in platforms.problems]
    return [*(_missing(name, "", platforms.problems[name]) for name in broken), *found]


def _health(subject: DeviceInfo | Health, probe: bool) -> Health:
    if isinstance(subject, Health):
        return subject
    if not probe:
        return examine(subject, patient=True)
    try:
        with lock:
            device = device_named(str(subject), get_config())
    except DeviceError as error:
        return _missing(str(subject), subject.name, error)
    return checkup.health(device, probe=True, patient=True)


def _rounds(subjects: Sequence[DeviceInfo | Health], probe: bool, interval: float | None) -> Iterator[list[Health]]:
    while True:
        start = time.monotonic()
        yield [_health(subject, probe) for subject in subjects]
        if interval is None:
            return
        time.sleep(max(0.0, start + interval - time.monotonic()))


def _show(rounds: Iterator[list[Health]], as_json: bool, watch: bool) -> int:
    status, console = _NO_VERDICT, Console()
    live = Live(console=console, auto_refresh=False) if watch and console.is_terminal and not as_json else None
    with contextlib.suppress(KeyboardInterrupt), live or contextlib.nullcontext():
        for found in rounds:
            status = max(STATUSES.index(health.status) for health in found)
            text = "\n".join([time.strftime("%Y-%m-%d %H:%M:%S")] * watch + list(map(str, found)))
            if as_json:
                text = json.dumps(list(map(dataclasses.asdict, found)), indent=None if watch else 2)
            if live:
                live.update(Text(text), refresh=True)
            else:
                print(text, flush=True)
    return status


def _serve(subjects: Sequence[DeviceInfo | Health], address: str, port: int) -> None:
    from fuseline.prometheus import serve

    for subject in subjects:
        if isinstance(subject, Health):  # Metrics that left it out would look as if all were well.
            raise DeviceError(f"cannot serve the health of {subject.device}: {subject.reasons[0]}")
    endpoint = serve(port, address, devices=[info for info in subjects if isinstance(info, DeviceInfo)])
    print(f"fuseline: serving {endpoint.url}", file=sys.stderr, flush=True)


def _until_interrupted(rounds: Iterator[list[Health]]) -> Iterator[list[Health]]:
    yield from rounds
    while True:
        time.sleep(3600)


def health(
    device: str | None, as_json: bool, probe: bool, watch: bool, interval: float, port: int | None, address: str
) -> int:
    """Print each device's health, and return the worst status of the last round as a number."""
    try:
        if not 0 < interval <= 86400:
            raise ArgumentError(f"--interval is {interval:g}, but must be more than 0 and at most 86400 seconds")
        subjects = _subjects(device)
        rounds = _rounds(subjects, probe, interval if watch else None)
        if port is not None:
            _serve(subjects, address, port)
            rounds = _until_interrupted(rounds)
        return _show(rounds, as_json, watch)
    except FuselineError as error:
        print(f"fuseline: {error}", file=sys.stderr)
        return _NO_VERDICT
