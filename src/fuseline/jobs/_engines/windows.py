"""A local worker's process and its channel on Windows, with the functions of `posix`.

Messages cross a pipe, since a socket pair would open a port there. Job objects end a worker with its parent, and a
job's children with their worker, however either goes.
"""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"  # so that mypy reads the rest only for that platform

import _winapi
import contextlib
import ctypes
import os
import pickle
import queue
import subprocess
import threading
import weakref
from ctypes import wintypes
from multiprocessing.connection import Pipe, PipeConnection
from typing import Any, NoReturn

_PIECE = 1 << 20  # bytes; the system holds each write in memory that it cannot page
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on a 64-bit system."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("others", ctypes.c_int64 * 15))


def _job_for(process: int) -> int:
    """The process, and those that it starts from now on, end when this handle is closed."""
    job, limits = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None)), _Limits(flags=_KILL_ON_CLOSE)
    if not (
        job.value
        and _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        and _kernel.AssignProcessToJobObject(job, wintypes.HANDLE(process))
    ):
        raise ctypes.WinError(ctypes.get_last_error())
    return job.value


class Channel:
    """A worker's end. A reply has left the process when `send` returns, so a later crash cannot lose it."""

    def __init__(self, pipe: "PipeConnection[Any, Any]") -> None:
        self._pipe = pipe

    def _write(self, body: bytes) -> None:
        self._pipe.send(len(body))
        for start in range(0, len(body), _PIECE):
            self._pipe.send_bytes(body, start, min(_PIECE, len(body) - start))

    def send(self, message: Any) -> None:
        self._write(pickle.dumps(message, 5))

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError when the other end has gone."""
        body = bytearray(self._pipe.recv())
        for start in range(0, len(body), _PIECE):
            self._pipe.recv_bytes_into(body, start)
        return pickle.loads(body)

    def close(self) -> None:
        self._pipe.close()


class _QueuedChannel(Channel):
    """The service's end. A thread does the writing, so that `send` never waits for a busy worker."""

    def __init__(self, pipe: "PipeConnection[Any, Any]") -> None:
        super().__init__(pipe)
        self._bodies = queue.SimpleQueue[bytes]()
        self._writer = threading.Thread(target=self._write_all, name="fuseline-requests", daemon=True)
        self._writer.start()

    def _write_all(self) -> None:
        with contextlib.suppress(ConnectionError):  # The reader finds that the worker has gone.
            while body := self._bodies.get():
                self._write(body)

    def send(self, message: Any) -> None:
        self._bodies.put(pickle.dumps(message, 5))

    def close(self) -> None:
        self._bodies.put(b"")
        self._writer.join()
        super().close()


def pair() -> tuple[Channel, "PipeConnection[Any, Any]"]:
    ours, theirs = Pipe()
    return _QueuedChannel(ours), theirs


def spawn(command: list[str], theirs: "PipeConnection[Any, Any]") -> subprocess.Popen[bytes]:
    """A group of its own keeps Ctrl-C from it."""
    os.set_handle_inheritable(handle := theirs.fileno(), True)
    process = subprocess.Popen(
        [*command, str(handle)],
        stdin=subprocess.DEVNULL,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
    )
    try:
        weakref.finalize(process, _winapi.CloseHandle, _job_for(process._handle)).atexit = False  # type: ignore[attr-defined]
    except OSError:
        if process.poll() is None:  # Otherwise its exit code says more.
            process.kill()
            raise
    return process


def kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()


def attach(handle: str) -> Channel:
    """In a virtual environment the parent's job object may hold only a launcher, so the worker makes its own too."""
    _job_for(_winapi.GetCurrentProcess())
    os.set_handle_inheritable(int(handle), False)  # A job's child would hide this process's death.
    return Channel(PipeConnection(int(handle)))


def leave() -> NoReturn:
    os._exit(1)
