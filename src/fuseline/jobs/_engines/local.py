"""The engine for one machine: each worker is a new Python process, which never imports the program's `__main__`."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from fuseline.jobs._engines.engine import Listener, WorkerSlot
from fuseline.jobs._engines.wire import flattened, restored
from fuseline.jobs._messages import Compiling, Message, WorkerReply

if sys.platform == "win32":
    from fuseline.jobs._engines import windows as system
else:
    from fuseline.jobs._engines import posix as system

__all__ = ["LocalEngine", "system"]

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from fuseline.jobs._engines.process import main; main()"
)
_GONE = contextlib.suppress(ConnectionError)  # The loss of the worker is about to be told.


def _ending(code: int) -> str:
    if code >= 1 << 31:  # Windows documents a crash's status in hexadecimal.
        return f"its process exited with 0x{code:X}"
    if code >= 0:
        return f"its process exited with {code}"
    return f"its process got the signal {next((each.name for each in signal.Signals if each == -code), -code)}"


class _Link:
    def __init__(self, slot: WorkerSlot, listener: Listener) -> None:
        self._listener, self._lock, self._killed = listener, threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None
        self._channel, self._theirs = system.pair()
        # Linux ends a worker with the thread that started it, so that thread lives as long as the worker should.
        self.thread = threading.Thread(target=self._run, name=f"fuseline-worker-{slot.name}", daemon=True)
        self.thread.start()

    def _spawn(self) -> None:
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        with self._lock, self._theirs:
            if not self._killed:
                self._process = system.spawn([sys.executable, "-P", "-c", _START, path], self._theirs)

    def _pass_on(self, message: Compiling | WorkerReply) -> None:
        if isinstance(message, Compiling):
            self._listener.compiling(message)
        else:
            self._listener.reply(message)

    def _run(self) -> None:
        cause = None
        try:
            self._spawn()
            while True:
                self._pass_on(restored(self._channel.receive()))
        except (EOFError, ConnectionError):
            pass
        except BaseException as error:
            cause = f"the service failed to serve it: {error!r}"
        self.kill()
        with self._lock:
            process, self._process = self._process, None
        code = process.wait() if process else 0
        self._listener.lost(cause or _ending(code))
        self._channel.close()

    def send(self, message: Message) -> None:
        with _GONE:
            self._channel.send(flattened(message))

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            if self._process is not None:
                system.kill(self._process)


class LocalEngine:
    loses_replies = False

    def __init__(self, slots: Sequence[WorkerSlot]) -> None:
        self.slots, self._links = slots, dict[WorkerSlot, _Link]()

    def sharers(self, slot: WorkerSlot) -> int:
        return sum(other.device == slot.device for other in self.slots)

    def start(self, slot: WorkerSlot, listener: Listener) -> _Link:
        link = self._links[slot] = _Link(slot, listener)
        return link

    def keep(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def fetch(self, kept: NDArray[Any]) -> NDArray[Any]:
        return kept.copy()

    def close(self) -> None:
        for link in self._links.values():
            link.thread.join()
