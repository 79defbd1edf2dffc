"""The Config. It is checked when it is built, so code that reads one never checks it again.

Code wins over FUSELINE_* variables, which win over the TOML file named by FUSELINE_CONFIG, which wins over defaults.
"""

from __future__ import annotations

import dataclasses
import difflib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuseline.config import rules, toml
from fuseline.config.container import allowed_cores
from fuseline.config.rules import BYTES, DEVICE, SWITCH, checked, choice, power_of_two, setting, spelled, whole
from fuseline.config.tables import CudaConfig, OpenCLConfig, table_rule
from fuseline.errors import ConfigError

TINY = 4_096  # the default `min_gpu_elements`, for paths that have no time to ask for it
_THRESHOLDS = {"conservative": 65_536, "default": TINY, "aggressive": 1_024, "always_gpu": 0, "always_cpu": TINY}
_TABLES = {"cuda": CudaConfig, "opencl": OpenCLConfig}
_ALIKE = 0.7  # as difflib measures it: DEVCIE, CACHE and PROFILE are like a setting, and HOME, PATH and VERSION are not


@dataclass(frozen=True, init=False, repr=False)
class Config:
    """An immutable set of settings. What is not passed comes from the environment, then from the defaults."""

    device: str = setting("auto", DEVICE)
    preferred_platforms: tuple[str, ...] = setting(
        ("cuda", "opencl", "hip", "d3d12", "metal", "vulkan"), rules.PLATFORM_LIST
    )
    device_filter: Callable[[Any], object] | None = setting(None, rules.FUNCTION.or_none())
    usage_level: str = setting("default", choice(*_THRESHOLDS))
    min_gpu_elements: int = setting(None, whole(0).or_none())
    host_fallback: str = setting("warn", choice("allow", "warn", "raise"))
    random_stream: str = setting("numpy", choice("numpy", "fuseline"))
    execution_mode: str = setting("auto", choice("auto", "eager", "deferred", "scoped"))
    graph_compilation: bool = setting(True, SWITCH)
    fusion: bool = setting(True, SWITCH)
    compile_loops: bool = setting(True, SWITCH)
    cache_graphs: bool = setting(True, SWITCH)
    cpu_threads: int = setting(None, whole(1, 1024).or_none())
    compute_streams: int = setting(3, whole(1, 32))
    transfer_streams: int = setting(2, whole(1, 32))
    overlap_transfers: bool = setting(True, SWITCH)
    prefetch: bool = setting(True, SWITCH)
    memory_fraction: float = setting(0.8, rules.FRACTION)
    memory_limit: int | None = setting(None, rules.LIMIT.or_none())
    memory_pool: bool = setting(True, SWITCH)
    initial_pool_size: int = setting(0, BYTES)
    max_pool_size: int | None = setting(None, BYTES.or_none())
    alignment: int = setting(256, power_of_two(1, 2 << 20))
    pinned_memory: bool = setting(True, SWITCH)
    peer_access: bool = setting(True, SWITCH)
    persistent_weights: bool = setting(True, SWITCH)
    gpu_for_inference: bool = setting(True, SWITCH)
    kernel_cache: bool = setting(True, SWITCH)
    kernel_cache_size: int = setting(256, whole(1))
    disk_cache: bool = setting(True, SWITCH)
    cache_dir: Path = setting(None, rules.CACHE_FOLDER.or_none())
    disk_cache_limit: int = setting(1 << 30, BYTES)
    max_concurrent_compilations: int = setting(None, whole(1).or_none())
    optimize: bool = setting(True, SWITCH)
    optimization_level: int = setting(2, whole(0, 3))
    fast_math: bool = setting(False, SWITCH)
    debug: bool = setting(False, SWITCH)
    defines: Mapping[str, str] = setting(rules.FrozenDict(), rules.DEFINES)
    include_dirs: tuple[Path, ...] = setting((), rules.FOLDERS)
    preferred_languages: tuple[str, ...] = setting((), rules.LANGUAGE_LIST)
    translate_languages: bool = setting(True, SWITCH)
    validation: bool = setting(True, SWITCH)
    profiling: bool = setting(False, SWITCH)
    verbose: bool = setting(False, SWITCH)
    cuda: CudaConfig = setting(CudaConfig(), table_rule(CudaConfig))
    opencl: OpenCLConfig = setting(OpenCLConfig(), table_rule(OpenCLConfig))

    def __init__(self, **settings: Any) -> None:
        self._fill(_from_environment(os.environ), checked(settings, _SETTINGS))

    @classmethod
    def development(cls, **settings: Any) -> Config:
        """Errors show where they arise, and kernels compile quickly and are not kept."""
        preset = {"debug": True, "optimization_level": 0, "disk_cache": False, "profiling": True}
        return cls(**preset | {"opencl": OpenCLConfig.development()} | settings)

    @classmethod
    def high_performance(cls, **settings: Any) -> Config:
        """The same answers as the default, with fewer checks and larger pools."""
        preset = {
            "optimization_level": 3,
            "validation": False,
            "initial_pool_size": 256 << 20,
            "kernel_cache_size": 1024,
        }
        return cls(**preset | {"opencl": OpenCLConfig.high_performance()} | settings)

    def replace(self, **settings: Any) -> Config:
        """A copy with these settings changed."""
        copy = object.__new__(Config)
        copy._fill(self.__dict__["_outer"], self.__dict__["_given"] | checked(settings, _SETTINGS))
        return copy

    def _fill(self, outer: dict[str, Any], given: dict[str, Any]) -> None:
        """`outer` is from the variables and the file. A table in code overrides it field by field."""
        values = {name: field.default for name, field in _SETTINGS.items()} | outer | given
        for table in outer.keys() & given.keys() & set(_TABLES):
            values[table] = outer[table].replace(**vars(given[table])["_given"])
        for name, derive in _DERIVED.items():
            if values[name] is None:
                values[name] = derive(values)
        self.__dict__.update(values, _outer=outer, _given=given, _hash=hash(tuple(values.values())))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fill(state["_outer"], state["_given"])  # Hashes differ between processes.

    def __hash__(self) -> int:
        return int(self.__dict__["_hash"])

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in _SETTINGS} | {"cache_dir": str(self.cache_dir)}
        return "Config(\n" + "".join(f"    {name}={value!r},\n" for name, value in values.items()) + ")"


def _user_cache_dir(values: Mapping[str, Any]) -> Path:
    import platformdirs

    return platformdirs.user_cache_path("fuseline", appauthor=False)


_SETTINGS = {field.name: field for field in dataclasses.fields(Config)}
_VARIABLES = {"config", *_SETTINGS}
_VARIABLES |= {f"{table}_{field.name}" for table, kind in _TABLES.items() for field in dataclasses.fields(kind)}
_DERIVED: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "min_gpu_elements": lambda values: _THRESHOLDS[values["usage_level"]],
    "cache_dir": _user_cache_dir,
    "max_concurrent_compilations": lambda values: allowed_cores(),
    "cpu_threads": lambda values: allowed_cores(),
}


def _from_file(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            table = toml.parse_toml(file.read(toml.LONGEST + 1))
    except (OSError, ValueError) as error:
        raise ConfigError(f"FUSELINE_CONFIG names {path}, which cannot be read as UTF-8 TOML: {error}") from None
    try:
        table = spelled(table)
    except ConfigError:
        raise ConfigError(f"{path} gives one setting twice, in two spellings") from None
    settings: dict[str, Any] = {}
    for name, value in table.items():
        try:
            settings |= checked({name: value}, _SETTINGS, f" in {path}")
        except rules.UnusableFolder as error:  # One file serves many machines.
            warnings.warn(f"{error}; the setting is ignored", stacklevel=1)
    return settings


def _setting_names(keys: Iterable[str]) -> dict[str, str]:
    """By variable. Other programs set variables with our prefix too, so only a likely slip is worth a warning."""
    names = {key: key.removeprefix("FUSELINE_").lower() for key in keys if key.startswith("FUSELINE_")}
    for key, name in names.items():
        if name not in _VARIABLES and (near := difflib.get_close_matches(name, _VARIABLES, n=1, cutoff=_ALIKE)):
            warnings.warn(
                f"{key} is no setting, and is ignored; did you mean FUSELINE_{near[0].upper()}?", stacklevel=1
            )
    return {key: name for key, name in names.items() if name in _VARIABLES}


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    variables = {key.upper(): text for key, text in environment.items() if text.strip()}
    path = variables.pop("FUSELINE_CONFIG", "").strip()
    settings, names = _from_file(path) if path else {}, _setting_names(variables)
    owners = {key: table for key, name in names.items() for table in _TABLES if name.startswith(f"{table}_")}
    for key in sorted(names.keys() - owners.keys()):
        settings |= checked({names[key]: variables[key]}, _SETTINGS, f" (from {key})")
    for table in dict.fromkeys(owners.values()):  # together, since a table's fields are checked against each other
        keys = [key for key in owners if owners[key] == table]
        fields = dict(vars(settings[table])["_given"]) if table in settings else {}
        fields |= {names[key].removeprefix(f"{table}_"): variables[key] for key in keys}
        settings |= checked({table: fields}, _SETTINGS, f" (from {', '.join(keys)})")
    return settings
