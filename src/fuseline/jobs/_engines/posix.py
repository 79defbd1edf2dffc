"""A local worker's process and its channel on Linux and macOS, where messages cross a socket pair.

A large one goes in shared memory, as an unnamed file whose descriptor crosses the socket. So a send never waits for the
reader, and nothing is left behind whichever process is killed.
"""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import numpy as np

_INLINE = 32 << 10  # bytes
_HEADER = struct.Struct("=q")  # the bytes that follow, or minus the number of buffers in the file
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)  # bytes
_SET_PARENT_DEATH_SIGNAL = 1
_SPIN = 1e-3  # seconds; waking a process that sleeps costs about a small job


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fuseline")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _send(channel: socket.socket, message: Any) -> None:
    large: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes > _INLINE:
            large.append(view)
        return view.nbytes <= _INLINE

    body = pickle.dumps(message, 5, buffer_callback=in_band)
    if not large and len(body) <= _INLINE:
        return channel.sendall(_HEADER.pack(len(body)) + body)
    pieces = [memoryview(body), *large]
    with open(_unnamed_file(), "wb") as file:
        file.write(struct.pack(f"={len(pieces)}q", *(piece.nbytes for piece in pieces)))
        file.writelines(pieces)
        file.flush()
        socket.send_fds(channel, [_HEADER.pack(-len(pieces))], [file.fileno()])


def _exactly(channel: socket.socket, count: int, start: bytes = b"") -> bytes:
    while len(start) < count:
        if not (more := channel.recv(count - len(start))):
            raise EOFError
        start += more
    return start


def _receive(channel: socket.socket) -> Any:
    header, ancillary, _, _ = channel.recvmsg(_HEADER.size, _ONE_DESCRIPTOR)
    (size,) = _HEADER.unpack(_exactly(channel, _HEADER.size, header))
    if not ancillary or not ancillary[0][2]:
        if size < 0:
            raise OSError("a message's shared memory did not arrive; the process may have too many open files")
        return pickle.loads(_exactly(channel, size))
    with open(int.from_bytes(ancillary[0][2], sys.byteorder), "rb") as file:
        count = -size
        file.seek(0)
        # Copied out, since a mapping would hold a descriptor for as long as any of its arrays lived.
        pieces = [np.empty(size, np.uint8) for size in struct.unpack(f"={count}q", file.read(8 * count))]
        for piece in pieces:
            file.readinto(piece.data)
    return pickle.loads(pieces[0].data, buffers=pieces[1:])


class Channel:
    def __init__(self, end: socket.socket, spin: float = 0.0) -> None:
        """`receive` stays awake for `spin` seconds."""
        self._end, self._spin, self._waiting = end, spin, select.poll()
        self._waiting.register(end, select.POLLIN)

    def send(self, message: Any) -> None:
        _send(self._end, message)

    def receive(self) -> Any:
        """Raises EOFError or ConnectionError when the other end has gone."""
        awake_until = time.monotonic() + self._spin
        while time.monotonic() < awake_until and not self._waiting.poll(0):
            os.sched_yield()
        return _receive(self._end)

    def close(self) -> None:
        self._end.close()


def pair() -> tuple[Channel, socket.socket]:
    """The service's channel, and the end to give to `spawn` and then close."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, option, 8 * _INLINE)
    return Channel(ours), theirs


def spawn(command: list[str], theirs: socket.socket) -> subprocess.Popen[bytes]:
    """The arguments of `attach` are added. A session of its own keeps Ctrl-C from it, and holds its children."""
    command = [*command, str(end := theirs.fileno()), str(os.getpid())]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[end], start_new_session=True)


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a worker and its children."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _follow(parent: int) -> None:
    """End with the parent, however it goes. A job that holds the interpreter would keep a thread from doing that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        leave()

    threading.Thread(target=watch, name="fuseline-parent", daemon=True).start()


def attach(descriptor: str, parent: str) -> Channel:
    """In the worker: its channel. From now on it ends with its parent."""
    end = socket.socket(fileno=int(descriptor))
    end.set_inheritable(False)
    os.register_at_fork(after_in_child=end.close)  # A job's child would hide this process's death.
    _follow(int(parent))
    return Channel(end, _SPIN)


def leave() -> None:
    """In the worker: end it and its children at once."""
    os.killpg(0, signal.SIGKILL)
