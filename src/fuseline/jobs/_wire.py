"""Messages between two processes of one machine, over a socket pair.

A large one goes in shared memory, as an unnamed file whose descriptor crosses the socket. So a send never waits for the
reader, and nothing is left behind whichever process is killed.
"""

import os
import pickle
import socket
import struct
import tempfile
from typing import Any

import numpy as np

_INLINE = 32 << 10  # bytes
_HEADER = struct.Struct("=q")  # the bytes that follow, or minus the number of buffers in the file


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, option, 8 * _INLINE)
    return ends


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fuseline")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def send(channel: socket.socket, message: Any) -> None:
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


def receive(channel: socket.socket) -> Any:
    """Raises EOFError when the other end has gone."""
    header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, 1)
    if not header:
        raise EOFError
    if not descriptors:
        (size,) = _HEADER.unpack(_exactly(channel, _HEADER.size, header))
        if size < 0:
            raise OSError("a message's shared memory did not arrive; the process may have too many open files")
        return pickle.loads(_exactly(channel, size))
    with open(descriptors[0], "rb") as file:
        count = -_HEADER.unpack(_exactly(channel, _HEADER.size, header))[0]
        file.seek(0)
        # Copied out, since a mapping would hold a descriptor for as long as any of its arrays lived.
        pieces = [np.empty(size, np.uint8) for size in struct.unpack(f"={count}q", file.read(8 * count))]
        for piece in pieces:
            file.readinto(piece.data)
    return pickle.loads(pieces[0].data, buffers=pieces[1:])
