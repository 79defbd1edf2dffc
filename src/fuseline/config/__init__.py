"""Define the settings, parse their values from text, and track which ones are in force."""

from fuseline.config.root import TINY, Config
from fuseline.config.rules import LANGUAGES, PLATFORMS
from fuseline.config.scope import configure, get_config, settings
from fuseline.config.tables import CudaConfig, OpenCLConfig

__all__ = [
    "LANGUAGES",
    "PLATFORMS",
    "TINY",
    "Config",
    "CudaConfig",
    "OpenCLConfig",
    "configure",
    "get_config",
    "settings",
]
