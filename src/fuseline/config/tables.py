"""The settings of one platform: a table of the file, and the FUSELINE_<PLATFORM>_* variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fuseline.config.rules import (
    SECONDS,
    SWITCH,
    FrozenDict,
    Rule,
    checked,
    choice,
    power_of_two,
    setting,
    spelled,
    split_words,
    whole,
)
from fuseline.config.toml import parse_toml
from fuseline.errors import ConfigError

VENDORS = ("nvidia", "amd", "intel", "apple")


@dataclass(frozen=True, init=False, repr=False)
class _Table:
    def __init__(self, **settings: Any) -> None:
        fields = {field.name: field for field in dataclasses.fields(self)}
        given = checked(settings, fields)
        self.__dict__.update({name: field.default for name, field in fields.items()} | given, _given=given)

    def replace(self, **settings: Any) -> Self:
        """A copy with these settings changed."""
        return type(self)(**self.__dict__["_given"] | settings)

    def __repr__(self) -> str:
        shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(shown)})"


def table_rule(kind: type[_Table]) -> Rule:
    return Rule(f"a {kind.__name__}", lambda value: value if isinstance(value, kind) else kind(**spelled(value)))


@dataclass(frozen=True, init=False, repr=False)
class CudaConfig(_Table):
    """The settings under `Config.cuda`. HIP follows them too."""

    graphs: bool = setting(True, SWITCH)
    stream_priority: str = setting("normal", choice("normal", "high"))


def _parse_options(value: Any) -> tuple[str, ...]:
    options = tuple(split_words(value) if isinstance(value, str) else value or ())
    if not all(isinstance(option, str) and "\0" not in option for option in options):
        raise ValueError
    return options


def _parse_overrides(value: Any) -> FrozenDict:
    if isinstance(value, str):  # as an inline table of TOML, from a variable
        value = parse_toml(f"table = {value}")["table"]
    fields = {field.name: field for field in dataclasses.fields(OpenCLConfig) if field.name != "vendor_overrides"}
    tables = {VENDORS[VENDORS.index(vendor)]: spelled(table) for vendor, table in spelled(value).items()}
    return FrozenDict({vendor: FrozenDict(checked(table, fields)) for vendor, table in tables.items()})


@dataclass(frozen=True, init=False, repr=False, eq=False)
class OpenCLConfig(_Table):
    """The settings under `Config.opencl`. `profiling` and `validation` follow the root's unless they are given."""

    min_queues: int = setting(2, whole(1, 256))
    max_queues: int = setting(16, whole(1, 256))
    queue_timeout: float = setting(30.0, SECONDS)
    operation_timeout: float = setting(60.0, SECONDS)
    out_of_order: bool = setting(True, SWITCH)
    queue_priority: str = setting("normal", choice("normal", "high"))
    max_pending_events: int = setting(128, whole(1))
    profiling: bool | None = setting(None, SWITCH.or_none())
    validation: bool | None = setting(None, SWITCH.or_none())
    zero_copy: bool = setting(True, SWITCH)
    build_options: tuple[str, ...] = setting((), Rule("compiler options, as text or a list", _parse_options))
    work_group_size: int | None = setting(None, power_of_two(16, 1024).or_none())
    images: bool = setting(False, SWITCH)
    vendor_overrides: Mapping[str, Mapping[str, Any]] = setting(
        FrozenDict(), Rule(f"a table of these settings for each of some of {', '.join(VENDORS)}", _parse_overrides)
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        given = self.__dict__["_given"]
        if self.min_queues > self.max_queues:
            if given.keys() >= {"min_queues", "max_queues"}:
                raise ConfigError(f"min_queues is {self.min_queues}, but must be at most max_queues, {self.max_queues}")
            bound = given.get("min_queues", self.max_queues)  # The default gives way to the one that was asked for.
            self.__dict__.update(min_queues=bound, max_queues=bound)
        for vendor in self.vendor_overrides:
            self._for_vendor(vendor)

    def _key(self) -> tuple[object, ...]:
        """`out_of_order` has a default for each vendor, so to give it is not the same as to leave it."""
        return "out_of_order" in self.__dict__["_given"], *(getattr(self, f.name) for f in dataclasses.fields(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenCLConfig) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _for_vendor(self, vendor: str) -> OpenCLConfig:
        """With that vendor's overrides applied."""
        return self.replace(**self.vendor_overrides.get(vendor, {}), vendor_overrides={})

    @classmethod
    def development(cls) -> OpenCLConfig:
        queues = {"min_queues": 1, "max_queues": 4, "out_of_order": False, "max_pending_events": 32}
        return cls(**queues, profiling=True, validation=True, zero_copy=False)

    @classmethod
    def high_performance(cls) -> OpenCLConfig:
        queues = {"min_queues": 4, "max_queues": 32, "queue_priority": "high", "max_pending_events": 256}
        return cls(**queues, out_of_order=True, profiling=False, validation=False)
