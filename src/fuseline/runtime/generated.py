"""Make a Python function from lines of source, for a path that is too hot for loops and closures."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any


@lru_cache(maxsize=256)
def _compiled(source: str, name: str) -> CodeType:
    return compile(source, f"<fuseline {name}>", "exec")


def generated(name: str, parameters: str, lines: Iterable[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """`names` are its globals. It is not among them, so what they hold goes as soon as the function is dropped."""
    scope = {"__package__": __package__, **names}
    exec(_compiled("\n    ".join([f"def {name}({parameters}):", *lines]), name), scope)
    return scope.pop(name)  # type: ignore[no-any-return]
