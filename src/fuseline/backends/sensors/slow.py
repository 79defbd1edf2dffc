"""Read slow sensors in the background, so that they do not delay a snapshot.

A snapshot takes their last values, and starts a thread that reads them for the next snapshot. The thread reads once and
ends, so nothing polls a device that nobody asks about.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping

_FRESH, _STALE = 1.0, 120.0  # seconds; the second is twice Prometheus's usual interval


class SlowSensors:
    def __init__(self, costly: Callable[[], Mapping[str, float]], timed: Callable[[], Mapping[str, float]]) -> None:
        """A verdict needs what is `costly`, so a first snapshot does read that. What is `timed` watches an interval."""
        self._costly, self._timed = costly, timed
        self._last: tuple[Mapping[str, float], float] = ({}, -_STALE)
        self._started = -_STALE
        self._thread: threading.Thread | None = None

    def _refresh(self) -> None:
        self._last = {**self._timed(), **self._costly()}, time.monotonic()

    def latest(self, patient: bool) -> tuple[Mapping[str, float], float]:
        """The values and their age. Call it last, so that the thread does not compete for the driver."""
        if patient:
            self._refresh()
            return self._last[0], 0.0
        if time.monotonic() - self._last[1] >= _STALE:
            self._last = self._costly(), time.monotonic()
        (values, taken), now = self._last, time.monotonic()
        if now - self._started >= _FRESH and not (self._thread and self._thread.is_alive()):
            # It is no daemon: a process that ends while a thread is inside the driver may crash.
            self._started, self._thread = now, threading.Thread(target=self._refresh, name="fuseline-sensors")
            self._thread.daemon = False
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                self._thread.start()
        return values, round(now - taken, 3)
