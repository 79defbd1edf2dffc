"""Run a function that calls NumPy on several threads. No helper is still inside it when `run` returns or raises."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any


class Helpers:
    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._jobs: SimpleQueue[tuple[Any, Callable[..., None], tuple[Any, ...]]] = SimpleQueue()
        self._started = 0

    def _serve(self) -> None:
        while True:
            ticket, function, args = self._jobs.get()
            if ticket.acquire(blocking=False):
                function(*args)
                ticket.release()

    def run(self, helpers: int, function: Callable[..., None], *args: Any) -> None:
        """The function shares its work out by itself, so a helper that wakes too late is not waited for."""
        while self._started < helpers:
            try:
                threading.Thread(target=self._serve, name="fuseline-cpu", daemon=True).start()
            except RuntimeError:  # no more threads, or the interpreter is shutting down
                helpers = self._started
            else:
                self._started += 1
        tickets = [threading.RLock() for _ in range(helpers)]
        try:
            for ticket in tickets:
                self._jobs.put((ticket, function, args))
            function(*args)
        finally:
            _collect(tickets)


def _collect(tickets: list[Any]) -> None:
    """Take every ticket, even through Ctrl-C: the caller is about to free what the helpers write to."""
    try:
        for ticket in tickets:
            ticket.acquire()
    except BaseException:
        _collect(tickets)
        raise
