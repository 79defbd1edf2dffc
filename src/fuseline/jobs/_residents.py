"""Arrays that stay on workers' devices.

Jobs only read them, and the service keeps their values too. So a job can run again after any failure, and on any
worker. A write makes a new version, and jobs that were submitted earlier keep the old one.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fuseline.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from fuseline.jobs._hints import Hints
    from fuseline.jobs._service import Service


class Version:
    """Of a resident array or of a job. Workers drop it some time after the last reference goes."""

    def __init__(self, key: int, kept: Any, dropped: deque[int]) -> None:
        self.key, self.kept, self.dropped = key, kept, dropped

    def __del__(self) -> None:
        self.dropped.append(self.key)


class Resident:
    """What `Service.put` gives. Pass it to `submit` in place of the array."""

    def __init__(self, service: Service, values: NDArray[Any], hints: Hints) -> None:
        self._service, self._hints, self.shape, self.dtype = service, hints, values.shape, values.dtype
        self._version: Version | None = service._place(values, hints)

    def __repr__(self) -> str:
        return f"<Resident {self.dtype}{list(self.shape)}{', released' * (self._version is None)}>"

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("a resident array must be an argument of the job, or in a tuple, list or dict that is")

    def _current(self) -> Version:
        if (version := self._version) is None:
            raise ArgumentError(f"this resident array, {self.dtype}{list(self.shape)}, has been released")
        return version

    def read(self) -> NDArray[Any]:
        """A copy of its values."""
        return self._service._fetch(self._current())

    def write(self, values: ArrayLike, index: Any = ...) -> None:
        """As `array[index] = values`, for the jobs that are submitted from now on. It waits for a worker to take it."""
        with self._service._writing:
            self._current()
            new = np.empty(self.shape, self.dtype) if index is ... else self.read()
            new[index] = values
            self._version = self._service._place(new, self._hints)

    def release(self) -> None:
        """Free its memory once the jobs that take it have ended. Dropping the last reference does the same."""
        self._version = None
