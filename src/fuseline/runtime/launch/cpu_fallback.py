"""Work of a GPU's that the CPU runs, because the GPU lacks a dtype or cannot take the arrays.

As a rule the CPU runs single steps of the GPU's plan. A job with much float64 in it goes to the CPU whole, and is
planned and replayed there just as under `device="cpu"`. Its results stay in host memory until the GPU needs them.
"""

import warnings
from collections.abc import Sequence
from functools import lru_cache

from fuseline.config import Config
from fuseline.errors import HostFallbackError, HostFallbackWarning
from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.signature import Signature
from fuseline.graph.ops import dtypes
from fuseline.profiling.counters import counters
from fuseline.profiling.fallbacks import tally
from fuseline.runtime.device import Device, host
from fuseline.runtime.log.records import Site, SourceLine
from fuseline.runtime.stepping import work_of

_WHOLE_FROM = 1 / 4  # of a job's work in float64. It is an estimate of where copies cost more than the GPU saves.
_warned: set[tuple[str, str]] = set()


def _message(device: str, lack: str, sites: Sequence[Site | None]) -> str:
    where = next((f" at {SourceLine.at(site)}" for site in sites[::-1] if site), "")
    return f"{device} lacks {lack}, so the CPU runs the work{where}"


def report(device: str, lack: str, sites: Sequence[Site | None], config: Config) -> Exception | None:
    """Warn once for each lack, or return the error that the settings ask for."""
    if config.host_fallback == "raise":
        return HostFallbackError(f"{_message(device, lack, sites)}, but host_fallback is 'raise'")
    line = next((SourceLine.at(site) for site in sites[::-1] if site), SourceLine(__file__, 1))
    if config.host_fallback == "warn" and tally.on:
        tally.add(f"{device} lacks {lack}", *line)
    elif config.host_fallback == "warn" and (device, lack) not in _warned:
        _warned.add((device, lack))
        try:
            warnings.warn_explicit(_message(device, lack, sites), HostFallbackWarning, *line)
        except HostFallbackWarning as error:  # The program has made warnings errors.
            return error
    return None


@lru_cache(maxsize=4096)
def _float64_work(signature: Signature) -> int:
    used = signature.out.dtype, *signature.loop, *(arg.view.dtype for arg in signature.args)
    is_for_cpu = signature.call is not None and signature.call.for_cpu
    return work_of(signature) * (is_for_cpu or dtypes.FLOAT64 in map(dtypes.component, used))


def is_much_float64(signatures: Sequence[Signature]) -> bool:
    return sum(map(_float64_work, signatures)) > _WHOLE_FROM * sum(map(work_of, signatures))


def device_to_run(entries: Sequence[Entry], sites: Sequence[Site | None], device: Device, config: Config) -> Device:
    """The device that these were recorded for, or the CPU if it is to take all of them over."""
    if device.backend.info.computes("float64") or device.residency.mapped_blocks:
        return device
    signatures = [entry[0] for entry in entries]
    if not is_much_float64(signatures) or not all(each.call.portable for each in signatures if each.call):
        return device
    wide = [site for site, signature in zip(sites, signatures, strict=True) if _float64_work(signature)]
    if report(str(device), "float64", wide, config):
        return device  # Step by step, only the arrays that need float64 get the error.
    counters.host_fallbacks += 1
    return host(config)
