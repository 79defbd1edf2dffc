"""What a client is told when its request fails. It never holds a traceback or one of the server's paths."""

import logging
import re
import reprlib
import traceback

from fuseline.errors import FuselineError
from fuseline.jobs import JobTimeoutError, QueueFullError, ServiceClosedError, WorkerLostError

logger = logging.getLogger("fuseline")

_LONGEST_CAUSE = 400  # characters
_PATH = re.compile(r"""(['"])[^'"]*[/\\][^'"]*\1|\S*[/\\]\S*[^\s/\\]\S*|\S+\.py\b(:\d+)?""")
_OUTCOMES: dict[type[Exception], tuple[int, str]] = {
    QueueFullError: (429, "too many requests are waiting; try again later"),
    JobTimeoutError: (504, "the request passed its timeout"),
    WorkerLostError: (503, "the request lost its worker at each attempt"),
    ServiceClosedError: (503, "the server is stopping"),
    MemoryError: (503, "there is not enough memory for the request"),
}
_short = reprlib.Repr()
_short.maxstring, _short.maxlist, _short.maxlevel = 80, 8, 2
shown = _short.repr  # A client's value, quoted and cut short.


class RequestError(FuselineError):
    """The request gets this status and message."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def _log(error: Exception) -> None:
    """A message may quote a client, so each line is indented, and what a terminal would obey is escaped."""
    lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
    text = "\n".join(f"  {line if line.isprintable() else ascii(line)}" for line in lines)
    logger.error("a request failed:\n%s", text)


def from_fault(error: Exception) -> RequestError:
    """For a failure that is the server's or the model's, and whose details go only to the log."""
    _log(error)
    return RequestError(f"the request failed with {type(error).__name__}; the server's log has the cause", 500)


def from_job(error: Exception) -> RequestError:
    """A model refuses its input by raising a ValueError or an IndexError."""
    for kind, (status, message) in _OUTCOMES.items():
        if isinstance(error, kind):
            return RequestError(message, status)
    if not isinstance(error, ValueError | IndexError):
        return from_fault(error)
    cause = _PATH.sub("...", str(error)[:_LONGEST_CAUSE].partition("\n")[0])
    return RequestError(f"the model refused the input: {cause.encode(errors='backslashreplace').decode()}")
