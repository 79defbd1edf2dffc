"""The main function of a local worker."""

import contextlib
import sys
import threading

from fuseline.jobs._engines.local import system
from fuseline.jobs._engines.wire import flattened, restored
from fuseline.jobs._worker import Desk


def main() -> None:
    channel, sending = system.attach(*sys.argv[2:]), threading.Lock()

    def send(message: object) -> None:
        with sending:
            channel.send(flattened(message))

    desk, quietly = Desk(send), contextlib.suppress(OSError, ValueError, AttributeError)
    try:
        while True:
            reply = desk.answer(restored(channel.receive()))
            with quietly:  # The worker is killed, and never exits.
                sys.stdout.flush()
            send(reply)
    except (EOFError, ConnectionError):
        system.leave()
