"""`fuseline doctor`. Each platform is tried in a process of its own, since a broken driver may crash or hang."""

import json
import subprocess
import sys
from typing import Any

import numpy as np

import fuseline as fl
import fuseline.numpy as xp
from fuseline.backends import platforms
from fuseline.backends.protocol import DeviceInfo
from fuseline.config import PLATFORMS
from fuseline.profiling.units import readable_size

_PATIENCE = 120  # seconds for one platform
_MARK = "fuseline-doctor "  # A driver may print too.


def _lacks(dtype: str) -> bool:
    """Runs a kernel, and raises if its answer is wrong."""
    host, before = (np.arange(6000).reshape(3, -1) % 7).astype(dtype), fl.stats().host_fallbacks
    if not np.array_equal((xp.asarray(host) * 2 + 1).sum(1, dtype), (host * 2 + 1).sum(1, dtype)):
        raise fl.DeviceError(f"a {dtype} kernel gave a wrong answer. Update the driver")
    return fl.stats().host_fallbacks > before


def _verdict(info: DeviceInfo) -> tuple[bool, str]:
    settings: dict[str, Any] = {"usage_level": "default", "min_gpu_elements": 0, "host_fallback": "allow"}
    try:
        with fl.settings(device=info, disk_cache=False, **settings):
            lacking = [dtype for dtype in ("float32", "int64", "float64") if _lacks(dtype)]
    except fl.FuselineError as error:
        return False, f"FAILED: {error}"
    notes = [f"the CPU takes over {' and '.join(lacking)}"] * bool(lacking)
    notes += ["a software driver, which `auto` never takes"] * (info.kind == "software")
    return True, "; ".join(["ran a kernel", *notes])


def _examine(name: str) -> None:
    def say(well: bool, text: str) -> None:
        print(_MARK + json.dumps([well, text]), flush=True)

    platform = platforms.platform(name)
    try:
        found = platform.discover()
    except fl.DeviceError as error:
        return say(False, f"BROKEN: {error}")
    if not found:
        say(True, f"no device. {platform.advice()}")
    for info in found:
        say(True, f"{info}: {info.name}, {readable_size(info.total_memory)}")
        well, text = _verdict(info)
        say(well, f"    {text}")


def _findings(name: str) -> list[tuple[bool, str]]:
    command = [sys.executable, "-P", "-m", __name__, name]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE, check=False)
        last_words = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        output, trouble = done.stdout, f"ended its process with status {done.returncode}" * bool(done.returncode)
    except subprocess.TimeoutExpired as expired:
        output, trouble, last_words = expired.stdout or b"", f"did not answer in {_PATIENCE} s", ""
    lines = output.decode(errors="replace").splitlines()
    findings = [tuple(json.loads(line.partition(_MARK)[2])) for line in lines if _MARK in line]
    remedy = "Reinstall it, or leave the platform out of FUSELINE_PREFERRED_PLATFORMS."
    return findings + [(False, f"BROKEN: the driver {trouble}. {remedy} {last_words}".strip())] * bool(trouble)


def doctor() -> bool:
    """Print what each platform has, and return whether all that is there works."""
    healthy = True
    for name in dict.fromkeys([*fl.get_config().preferred_platforms, *PLATFORMS]):
        print(name, flush=True)
        for well, text in _findings(name):
            healthy &= well
            print(f"    {text}", flush=True)
    return healthy


if __name__ == "__main__":
    _examine(sys.argv[1])
