"""Count the time that this process spends planning and compiling, so that a job service can tell it from a hang."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

# The seconds that have ended, and when the outermost block began. It is one value, since any thread may read it.
_state: tuple[float, float | None] = (0.0, None)


@contextmanager
def counted() -> Iterator[None]:
    """Blocks may nest. The caller holds the runtime's lock."""
    global _state
    before, since = _state
    if since is not None:
        yield
        return
    began = monotonic()
    try:
        _state = before, began
        yield
    finally:
        _state = before + monotonic() - began, None


def seconds() -> float:
    """So far, with a block that is still running."""
    before, since = _state
    return before if since is None else before + monotonic() - since
