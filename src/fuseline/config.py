"""Settings: what they are, how text becomes a value, and which ones are in force.

A Config is checked when it is built, so code that reads one never checks it again. Code wins over
FUSELINE_* variables, which win over the TOML file named by FUSELINE_CONFIG, which wins over defaults.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from fuseline.errors import ConfigError

PLATFORMS = ("cpu", "cuda", "opencl", "hip", "vulkan", "metal", "d3d12")
_THRESHOLDS = {"conservative": 65_536, "default": 4_096, "aggressive": 1_024, "always_gpu": 0, "always_cpu": 4_096}
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power, _prefix: 1024**_power}


@dataclass(frozen=True)
class _Rule:
    """How a setting is read. `parse` raises ValueError, KeyError or TypeError for what is not `expected`."""

    expected: str
    parse: Callable[[Any], object]

    def or_none(self) -> _Rule:
        def parse(value: Any) -> object:
            return None if value is None or _word(value) in ("", "none") else self.parse(value)

        return _Rule(f"{self.expected}, or none", parse)


def _word(value: object) -> str:
    return str(value).strip().lower()


def _whole(least: int, most: int | None = None) -> _Rule:
    def parse(value: Any) -> int:
        if isinstance(value, str):
            text = value.strip()
            value = int(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or operator.index(value) < least or (most is not None and value > most):
            raise ValueError
        return operator.index(value)

    return _Rule(f"a whole number, {least} {'or more' if most is None else f'to {most}'}", parse)


def _choice(*names: str) -> _Rule:
    return _Rule("one of " + ", ".join(names), lambda value: names[names.index(re.sub(r"[ -]", "_", _word(value)))])


def _parse_bytes(value: Any) -> Any:
    match = re.fullmatch(r"(\d[\d_]*\.?\d*)\s*([a-z]+)", _word(value)) if isinstance(value, str) else None
    return int(Fraction(match[1].replace("_", "")) * _UNITS[match[2]]) if match else _whole(0).parse(value)


def _parse_limit(value: Any) -> object:
    return _whole(1 << 20).parse(_parse_bytes(value))


def _parse_alignment(value: Any) -> object:
    if (nbytes := _parse_bytes(value)) & (nbytes - 1):
        raise ValueError
    return _whole(1, 2 << 20).parse(nbytes)


def _parse_fraction(value: Any) -> float:
    text = _word(value)
    share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 < share <= 1:
        raise ValueError
    return share


def _parse_device(value: Any) -> str:
    text = re.sub(r"\s", "", _word(value))
    if not re.fullmatch(rf"auto|({'|'.join(PLATFORMS)})(:\d+)?", text):
        raise ValueError
    return text


def _parse_folder(value: Any) -> Path:
    # Absolute, so that the folder stays the same when the program changes its directory.
    return Path(os.path.abspath(os.path.expanduser(value.strip() if isinstance(value, str) else value)))


_SWITCH = _Rule("on or off (also 1/0, true/false, yes/no)", lambda value: _TRUTH[_word(value)])
_BYTES = _Rule("a size such as 1048576, 512MiB or 2 GB", _parse_bytes)
_DEVICE = _Rule(f"auto, or one of {', '.join(PLATFORMS)} with an optional :index", _parse_device)
_FOLDER = _Rule("a folder's path", _parse_folder)


def _setting(default: Any, rule: _Rule) -> Any:
    return field(default=default, metadata={"rule": rule})


@dataclass(frozen=True, init=False, repr=False)
class CudaConfig:
    """The settings under `Config.cuda`: the `[cuda]` table of the file, and the FUSELINE_CUDA_* variables."""

    graphs: bool = _setting(True, _SWITCH)

    def __init__(self, **settings: Any) -> None:
        self.__dict__.update({"graphs": True} | _checked(settings, known=CudaConfig.__dataclass_fields__))

    def __repr__(self) -> str:
        return f"CudaConfig(graphs={self.graphs})"


def _parse_cuda(value: Any) -> CudaConfig:
    return value if isinstance(value, CudaConfig) else CudaConfig(**{_word(k): v for k, v in dict(value).items()})


@dataclass(frozen=True, init=False, repr=False)
class Config:
    """An immutable set of settings. What is not passed comes from the environment, then from the defaults."""

    device: str = _setting("auto", _DEVICE)
    usage_level: str = _setting("default", _choice(*_THRESHOLDS))
    min_gpu_elements: int = _setting(None, _whole(0).or_none())
    host_fallback: str = _setting("warn", _choice("allow", "warn", "raise"))
    execution_mode: str = _setting("auto", _choice("auto", "eager", "deferred", "scoped"))
    graph_compilation: bool = _setting(True, _SWITCH)
    fusion: bool = _setting(True, _SWITCH)
    cache_graphs: bool = _setting(True, _SWITCH)
    compute_streams: int = _setting(3, _whole(1, 32))
    transfer_streams: int = _setting(2, _whole(1, 32))
    overlap_transfers: bool = _setting(True, _SWITCH)
    prefetch: bool = _setting(True, _SWITCH)
    memory_fraction: float = _setting(0.8, _Rule("above 0 and at most 1, such as 0.5 or 50%", _parse_fraction))
    memory_limit: int | None = _setting(None, _Rule("a size of 1 MiB or more", _parse_limit).or_none())
    memory_pool: bool = _setting(True, _SWITCH)
    initial_pool_size: int = _setting(0, _BYTES)
    max_pool_size: int | None = _setting(None, _BYTES.or_none())
    alignment: int = _setting(256, _Rule("a power of two, up to 2 MiB", _parse_alignment))
    pinned_memory: bool = _setting(True, _SWITCH)
    kernel_cache: bool = _setting(True, _SWITCH)
    kernel_cache_size: int = _setting(256, _whole(1))
    disk_cache: bool = _setting(True, _SWITCH)
    cache_dir: Path = _setting(None, _FOLDER.or_none())
    disk_cache_limit: int = _setting(1 << 30, _BYTES)
    max_concurrent_compilations: int = _setting(None, _whole(1).or_none())
    cuda: CudaConfig = _setting(None, _Rule("a CudaConfig", _parse_cuda))

    def __init__(self, **settings: Any) -> None:
        self._fill(_from_environment(os.environ) | _checked(settings))

    def replace(self, **settings: Any) -> Config:
        """A copy with these settings changed."""
        copy = object.__new__(Config)
        copy._fill(self.__dict__["_given"] | _checked(settings))
        return copy

    def _fill(self, given: dict[str, Any]) -> None:
        values = {name: setting.default for name, setting in _SETTINGS.items()} | given
        for name, derive in _DERIVED.items():
            if values[name] is None:
                values[name] = derive(values)
        self.__dict__.update(values, _given=given, _hash=hash(tuple(values.values())))

    def __hash__(self) -> int:
        return int(self.__dict__["_hash"])

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in _SETTINGS} | {"cache_dir": str(self.cache_dir)}
        return "Config(\n" + "".join(f"    {name}={value!r},\n" for name, value in values.items()) + ")"


def _user_cache_dir(values: Mapping[str, Any]) -> Path:
    import platformdirs

    return platformdirs.user_cache_path("fuseline", appauthor=False)


_SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config)}
_DERIVED: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "min_gpu_elements": lambda values: _THRESHOLDS[values["usage_level"]],
    "cache_dir": _user_cache_dir,
    "cuda": lambda values: CudaConfig(),
    "max_concurrent_compilations": lambda values: os.cpu_count() or 1,
}


def _checked(settings: Mapping[str, Any], origin: str = "", known: Mapping[str, Any] = _SETTINGS) -> dict[str, Any]:
    checked = {}
    for name, value in settings.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ConfigError(f"unknown setting {name!r}{origin}; did you mean {nearest!r}?")
        rule = known[name].metadata["rule"]
        try:
            checked[name] = rule.parse(value)
        except ConfigError as error:
            raise ConfigError(f"in {name}{origin}: {error}") from None
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{name} is {value!r}{origin}, but must be {rule.expected}") from None
    return checked


def _from_file(path: str) -> dict[str, Any]:
    import tomllib

    try:
        table = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"FUSELINE_CONFIG names {path}, which cannot be read as UTF-8 TOML: {error}") from None
    settings = {re.sub(r"[ -]", "_", _word(name)): value for name, value in table.items()}
    if len(settings) < len(table):
        raise ConfigError(f"{path} gives one setting twice, in two spellings")
    return _checked(settings, f" in {path}")


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    variables = {key.upper(): text for key, text in environment.items() if text.strip()}
    path = variables.pop("FUSELINE_CONFIG", None)
    settings = _from_file(path.strip()) if path else {}
    for key, text in variables.items():
        if key.startswith("FUSELINE_CUDA_"):
            table = vars(settings.get("cuda", CudaConfig())) | {key.removeprefix("FUSELINE_CUDA_").lower(): text}
            settings |= _checked({"cuda": table}, f" (from {key})")
        elif key.startswith("FUSELINE_"):
            settings |= _checked({key.removeprefix("FUSELINE_").lower(): text}, f" (from {key})")
    return settings


_process: Config | None = None
_scoped: ContextVar[Config | None] = ContextVar("fuseline.config", default=None)


def _process_config() -> Config:
    global _process
    if _process is None:
        _process = Config()
    return _process


def get_config() -> Config:
    """The Config in force for this thread or task."""
    return _scoped.get() or _process or _process_config()


def _combined(config: Config | None, base: Callable[[], Config], changes: Mapping[str, Any]) -> Config:
    if config is not None and not isinstance(config, Config):
        raise ConfigError(f"config is {config!r}, but must be a fuseline.Config; pass settings by name")
    chosen = config or base()
    return chosen.replace(**changes) if changes else chosen


def configure(config: Config | None = None, **settings: Any) -> None:
    """Change settings for the whole process."""
    global _process
    _process = _combined(config, _process_config, settings)


@contextlib.contextmanager
def settings(config: Config | None = None, **settings: Any) -> Iterator[Config]:
    """Change settings for this thread or task, until the block ends."""
    chosen = _combined(config, get_config, settings)
    token = _scoped.set(chosen)
    try:
        yield chosen
    finally:
        _scoped.reset(token)
