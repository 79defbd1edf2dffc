"""Steps of a GPU's plan that the CPU runs, because the GPU lacks a dtype or cannot take the arrays."""

import warnings
from collections.abc import Sequence

from fuseline.config import Config
from fuseline.errors import HostFallbackError, HostFallbackWarning
from fuseline.profiling.fallbacks import tally
from fuseline.runtime.log.records import Site, SourceLine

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
