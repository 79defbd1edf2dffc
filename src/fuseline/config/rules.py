"""Parse the text that people type into a setting's value."""

from __future__ import annotations

import difflib
import math
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from typing import Any

from fuseline.errors import ConfigError

PLATFORMS = ("cpu", "cuda", "opencl", "hip", "vulkan", "metal", "d3d12")
LANGUAGES = ("cuda", "ptx", "opencl", "wgsl")
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power, _prefix: 1024**_power}
_SECONDS = dict.fromkeys(("", "s", "sec", "second", "seconds"), 1.0) | {"us": 1e-6, "ms": 1e-3, "h": 3600.0}
_SECONDS |= dict.fromkeys(("m", "min", "minute", "minutes"), 60.0)
_DEFINE_PIECE = re.compile(r""""[^"]*"|'[^']*'|<[\w,:*]*>|(?P<separator>[,;](?=\s*(?:[A-Za-z_]|-D)))|\s+=\s*|\s+|.""")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([^${}]*)\}|(?<![^/\\])%(\w+)%(?![^/\\])")


@dataclass(frozen=True)
class Rule:
    """How a setting is read. `parse` raises ValueError, KeyError or TypeError for what is not `expected`."""

    expected: str
    parse: Callable[[Any], object]

    def or_none(self) -> Rule:
        def parse(value: Any) -> object:
            return None if value is None or word(value) in ("", "none") else self.parse(value)

        return Rule(f"{self.expected}, or none", parse)


class UnusableFolder(ConfigError):
    """A path is well formed, but names no folder on this machine."""


def word(value: object) -> str:
    return str(value).strip().lower()


def split_words(text: str) -> list[str]:
    """At spaces outside quotes. A backslash is itself, as in a path on Windows."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    return list(lexer)


def whole(least: int, most: int | None = None) -> Rule:
    def parse(value: Any) -> int:
        if isinstance(value, str):
            text = value.strip()
            value = int(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or operator.index(value) < least or (most is not None and value > most):
            raise ValueError
        return operator.index(value)

    return Rule(f"a whole number, {least} {'or more' if most is None else f'to {most}'}", parse)


def choice(*names: str) -> Rule:
    return Rule("one of " + ", ".join(names), lambda value: names[names.index(re.sub(r"[ -]", "_", word(value)))])


def _parse_bytes(value: Any) -> Any:
    match = re.fullmatch(r"(\d[\d_]*\.?\d*)\s*([a-z]+)", word(value)) if isinstance(value, str) else None
    return int(Fraction(match[1].replace("_", "")) * _UNITS[match[2]]) if match else whole(0).parse(value)


def _parse_limit(value: Any) -> object:
    return whole(1 << 20).parse(_parse_bytes(value))


def power_of_two(least: int, most: int) -> Rule:
    def parse(value: Any) -> object:
        if (number := _parse_bytes(value)) & (number - 1):
            raise ValueError
        return whole(least, most).parse(number)

    return Rule(f"a power of two, {least} to {most}", parse)


def _parse_fraction(value: Any) -> float:
    text = word(value)
    share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 < share <= 1:
        raise ValueError
    return share


def _parse_device(value: Any) -> str:
    text = re.sub(r"\s", "", word(value))
    if not re.fullmatch(rf"auto|({'|'.join(PLATFORMS)})(:\d+)?", text):
        raise ValueError
    return text


def _parse_platforms(value: Any) -> tuple[str, ...]:
    names = [word(name) for name in (re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value)]
    if not names or not set(names) <= set(PLATFORMS):
        raise ValueError
    return tuple(dict.fromkeys(names))


def _parse_languages(value: Any) -> tuple[str, ...]:
    names = [word(name) for name in (re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value)]
    if not set(names) <= {"native", *LANGUAGES}:
        raise ValueError
    return tuple(dict.fromkeys(name for name in names if name != "native"))


class FrozenDict(dict[str, Any]):
    """A dict that can be hashed, since nothing changes it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *args: Any, **options: Any) -> Any:
        raise TypeError("a config cannot be changed; use replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def _split_defines(text: str) -> Iterator[str]:
    """At spaces outside quotes, and at a comma or semicolon that is outside brackets too and comes before a name."""
    pieces, depth = [], 0
    for found in _DEFINE_PIECE.finditer(text):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        pieces.append(" " if found["separator"] and not depth else found[0].strip() or " ")
    return (item.rstrip(",") for item in split_words("".join(pieces)) if item != "-D")


def _define(item: Any) -> Any:
    """A name and its value, from a pair or from text such as N=4, -DN=4 or FAST."""
    if not isinstance(item, str):
        return item
    name, equals, text = item.strip().removeprefix("-D").partition("=")
    return name.strip(), text.strip() if equals else 1


def _macro_text(value: Any) -> str:
    if isinstance(value, bytes) or callable(value):
        raise TypeError
    text = "" if value is None else str(value)
    return text if isinstance(value, str) else {"True": "1", "False": "0"}.get(text, text)


def _parse_defines(value: Any) -> FrozenDict:
    if isinstance(value, str):
        value = [] if word(value) == "none" else list(_split_defines(value))
    elif not hasattr(value, "keys"):
        value = list(value)
        if any(isinstance(item, str) and re.search(r"=.*[,;\s][A-Za-z_]\w*=(?!=)", item) for item in value):
            raise ConfigError("an item of the list holds several defines; give each an item of its own")
    pairs = dict(map(_define, value) if isinstance(value, list) else value)
    texts = {name: _macro_text(x) for name, x in pairs.items()}
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name) and not re.search(r"[\r\n\0]", x) for name, x in texts.items()):
        raise ValueError
    return FrozenDict(texts)


def _parse_folders(value: Any) -> tuple[Path, ...]:
    given = value.split(os.pathsep) if isinstance(value, str) else [value] if isinstance(value, os.PathLike) else value
    return tuple(_absolute(_expanded(folder)[0]) for folder in given if str(folder).strip())


def _parse_seconds(value: Any) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    match = re.fullmatch(r"([\d.]+(?:e[+-]?\d+)?)\s*([a-z]*)", word(value))
    if not match or not 0 < (seconds := float(match[1]) * _SECONDS[match[2]]) < math.inf:
        raise ValueError
    return seconds


def _parse_function(value: Any) -> object:
    hash(value)
    if not callable(value):
        raise ValueError
    return value


def _expanded(value: Any) -> tuple[str, list[str]]:
    """A path with `~` and its variables put in, and those of them that have no value. An absolute `Path` is literal."""
    if isinstance(value, os.PathLike) and os.path.isabs(value):
        return os.fspath(value), []
    text = re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip() if isinstance(value, str) else os.fspath(value))
    unknown = []

    def variable(found: re.Match[str]) -> str:
        if not (known := os.environ.get(found[1] or found[2] or found[3] or "")):
            unknown.append(found[0])
        return known or found[0]

    text = os.path.expanduser(_VARIABLE.sub(variable, text))
    if text.startswith("~"):
        unknown.append(Path(text).parts[0])
    return text, unknown


def _absolute(path: str) -> Path:
    """So that a folder stays the same when the program changes its directory."""
    return Path(os.path.abspath(path))


def _parse_cache_folder(value: Any) -> Path:
    path, unknown = _expanded(value)
    if unknown:
        raise UnusableFolder(f"{os.fspath(value)!r} uses {unknown[0]}, which has no value here")
    if "\0" in path:
        raise UnusableFolder(f"{path!r} has a null character in it")
    if isinstance(value, str) and word(value) in _TRUTH:
        raise UnusableFolder(f"{value!r} is no folder; the switch is disk_cache, and a folder of that name is ./{path}")
    return _absolute(path)


SWITCH = Rule("on or off (also 1/0, true/false, yes/no)", lambda value: _TRUTH[word(value)])
BYTES = Rule("a size such as 1048576, 512MiB or 2 GB", _parse_bytes)
DEVICE = Rule(f"auto, or one of {', '.join(PLATFORMS)} with an optional :index", _parse_device)
PLATFORM_LIST = Rule(f"a list of some of {', '.join(PLATFORMS)}", _parse_platforms)
LANGUAGE_LIST = Rule(f"native, or a list of some of {', '.join(LANGUAGES)}", _parse_languages)
DEFINES = Rule(
    "a table of macros with one-line values, a list such as ['N=4', 'FAST'], or text such as N=4 FAST T='long int'",
    _parse_defines,
)
FOLDERS = Rule(f"a list of folders, or text with {os.pathsep!r} between them", _parse_folders)
SECONDS = Rule("a time above 0, such as 30, 30s, 500ms or 2 min", _parse_seconds)
FUNCTION = Rule("a function", _parse_function)
FRACTION = Rule("above 0 and at most 1, such as 0.5 or 50%", _parse_fraction)
LIMIT = Rule("a size of 1 MiB or more", _parse_limit)
CACHE_FOLDER = Rule("a folder's path", _parse_cache_folder)


def setting(default: Any, rule: Rule) -> Any:
    return field(default=default, metadata={"rule": rule})


def spelled(table: Any) -> dict[str, Any]:
    """A table with its names as the code spells them."""
    settings = {re.sub(r"[ -]", "_", word(name)): value for name, value in dict(table).items()}
    if len(settings) < len(table):
        raise ConfigError("one setting is given twice, in two spellings")
    return settings


def checked(settings: Mapping[str, Any], known: Mapping[str, Any], origin: str = "") -> dict[str, Any]:
    values = {}
    for name, value in settings.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ConfigError(f"unknown setting {name!r}{origin}; did you mean {nearest!r}?")
        rule = known[name].metadata["rule"]
        try:
            values[name] = rule.parse(value)
        except ConfigError as error:
            raise type(error)(f"in {name}{origin}: {error}") from None
        except (ValueError, KeyError, TypeError, OverflowError):
            raise ConfigError(f"{name} is {value!r:.200}{origin}, but must be {rule.expected}") from None
    return values
