"""The main function of a local worker."""

import contextlib
import sys
import threading

from fuseline.jobs._local import system
from fuseline.jobs._worker import Desk


def main() -> None:
    channel, sending = system.attach(*sys.argv[2:]), threading.Lock()

    def send(message: object) -> None:
        with sending:
            channel.send(message)

    desk = Desk(send)
    try:
        while True:
            reply = desk.answer(channel.receive())
            with contextlib.suppress(OSError, ValueError, AttributeError):  # The worker is killed, and never exits.
                sys.stdout.flush()
            send(reply)
    except (EOFError, ConnectionError):
        system.leave()
