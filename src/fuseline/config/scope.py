"""Track the Config in force, which is the process's unless the current thread or task has entered another."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import CodeType
from typing import Any

from fuseline.config.root import Config
from fuseline.errors import ConfigError

process: Config | None = None
provisional: Config | None = None
_replaced: Config | None = None  # by `provisional`
_scoped: ContextVar[Config | None] = ContextVar("fuseline.config", default=None)
scoped_config = _scoped.get  # With `process`, it is `get_config` for a caller that has no time for the call.
# Open `with` blocks that catch nothing, by the ids of the frame and its code, and the offset that entered the block.
transparent_blocks: dict[tuple[int, int, int], CodeType] = {}


def _process_config() -> Config:
    global process
    if process is None:
        process = Config()
    return process


def get_config() -> Config:
    """The Config in force for this thread or task."""
    return _scoped.get() or process or _process_config()


def _combined(config: Config | None, base: Callable[[], Config], changes: Mapping[str, Any]) -> Config:
    if config is not None and not isinstance(config, Config):
        raise ConfigError(f"config is {config!r}, but must be a fuseline.Config; pass settings by name")
    end_provisional()
    chosen = (_replaced if config is provisional and config is not None else config) or base()
    return chosen.replace(**changes) if changes else chosen


def begin_provisional(**settings: Any) -> None:
    """Change the process's settings, until `end_provisional` or any other change of settings."""
    global process, provisional, _replaced
    _replaced = _process_config()
    process = provisional = _replaced.replace(**settings)


def end_provisional() -> bool:
    """Whether they were in force."""
    global process
    if found := provisional is not None and process is provisional:
        process = _replaced
    return found


def configure(config: Config | None = None, **settings: Any) -> None:
    """Change settings for the whole process."""
    global process
    process = _combined(config, _process_config, settings)


@contextlib.contextmanager
def catching_nothing() -> Iterator[None]:
    """For the generator of a context manager that lets every error pass, so that no check waits for its sake."""
    frame = sys._getframe(4)  # This generator and that one each have an `__enter__` above them.
    transparent_blocks[key := (id(frame), id(frame.f_code), frame.f_lasti)] = frame.f_code
    del frame
    try:
        yield
    finally:
        transparent_blocks.pop(key, None)


@contextlib.contextmanager
def settings(config: Config | None = None, **settings: Any) -> Iterator[Config]:
    """Change settings for this thread or task, until the block ends."""
    chosen = _combined(config, get_config, settings)
    token = _scoped.set(chosen)
    try:
        with catching_nothing():
            yield chosen
    finally:
        _scoped.reset(token)
