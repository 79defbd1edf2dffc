"""The main function of a local worker."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import threading
import time

from fuseline.jobs import _wire
from fuseline.jobs._worker import Desk

_SET_PARENT_DEATH_SIGNAL = 1
_SPIN = 1e-3  # seconds; waking a process that sleeps costs about a small job


def _follow(parent: int) -> None:
    """End with the parent, however it goes. A job that holds the interpreter would keep a thread from doing that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="fuseline-parent", daemon=True).start()


def main() -> None:
    channel, sending = socket.socket(fileno=int(sys.argv[2])), threading.Lock()

    def send(message: object) -> None:
        with sending:
            _wire.send(channel, message)

    desk = Desk(send)
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)  # A job's child would hide this process's death.
    _follow(int(sys.argv[3]))
    (waiting := select.poll()).register(channel, select.POLLIN)
    try:
        while True:
            awake_until = time.monotonic() + _SPIN
            while not waiting.poll(0) and time.monotonic() < awake_until:
                os.sched_yield()
            reply = desk.answer(_wire.receive(channel))
            with contextlib.suppress(OSError, ValueError, AttributeError):  # The worker is ended by a signal.
                sys.stdout.flush()
            send(reply)
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)
