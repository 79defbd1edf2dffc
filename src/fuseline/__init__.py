"""Run NumPy code as fused kernels, on a GPU or on none.

Importing this package touches no device, starts no thread and compiles nothing.
"""

from fuseline.backends.platforms import devices
from fuseline.backends.protocol import DeviceInfo
from fuseline.config import Config, configure, get_config, settings
from fuseline.errors import (
    CompileError,
    ConfigError,
    DeviceError,
    FuselineError,
    HostFallbackError,
    HostFallbackWarning,
    OutOfMemoryError,
)
from fuseline.numpy._control import evaluate, explain
from fuseline.runtime.recorder import synchronize
from fuseline.runtime.reports import stats

__version__ = "0.1.0.dev0"

__all__ = [
    "CompileError",
    "Config",
    "ConfigError",
    "DeviceError",
    "DeviceInfo",
    "FuselineError",
    "HostFallbackError",
    "HostFallbackWarning",
    "OutOfMemoryError",
    "configure",
    "devices",
    "evaluate",
    "explain",
    "get_config",
    "settings",
    "stats",
    "synchronize",
]
