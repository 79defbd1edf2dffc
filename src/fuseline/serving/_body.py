"""Read a request's body within the server's limits.

Each limit is checked as the bytes arrive, and after they have been decompressed, so a body that passes one is refused
at that point. Whatever a request holds is counted in one `Memory` until its reply has been sent.
"""

import array
import asyncio
import itertools
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuseline.serving._errors import RequestError, shown

Message: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Headers: TypeAlias = Mapping[bytes, bytes]

CLIENT_LEFT = 499  # nginx's status, which only the metrics see
_DEEPEST = 64
_MOST_CONTAINERS = 1 << 20  # Parsed, an empty list takes thirty times its text.
_MOST_VALUES = 1 << 22  # The parser holds the interpreter, so no other thread answers while it runs.
_WINDOWS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_INFLATED_AT_ONCE = 1 << 20  # bytes
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}",'))


@dataclass
class Memory:
    """The bytes that one request may have, that all may have together, and that they have now."""

    each: int
    total: int
    used: int = 0


class Nesting:
    """Follows the brackets and commas of JSON that arrives in pieces, and skips those in strings."""

    def __init__(self) -> None:
        self._depth, self._containers, self._commas, self._in_string, self._backslash = 0, 0, 0, False, b""

    def feed(self, piece: bytes) -> None:
        if self._backslash or b"\\" in piece:
            piece = _ESCAPE.sub(b"", self._backslash + piece)
            self._backslash = b"\\" * piece.endswith(b"\\")
        parts = piece.translate(_STEPS, _NOT_STRUCTURE).split(b'"')
        marks = b"".join(parts[self._in_string :: 2])
        steps = marks.translate(None, b",")
        self._commas += len(marks) - len(steps)
        self._in_string ^= len(parts) % 2 == 0
        opened = steps.count(1)
        if (
            self._depth + opened > _DEEPEST
            and self._depth + max(itertools.accumulate(array.array("b", steps))) > _DEEPEST
        ):
            raise RequestError(f"the JSON is nested more than {_DEEPEST} deep")
        self._depth, self._containers = self._depth + 2 * opened - len(steps), self._containers + opened
        if self._depth < 0:
            raise RequestError("the body is not valid JSON: it closes more brackets than it opens")
        if self._containers > _MOST_CONTAINERS:
            raise RequestError(f"the JSON has more than {_MOST_CONTAINERS:,} arrays and objects; send the data flat")
        if self._commas >= _MOST_VALUES:
            raise RequestError(f"the JSON has more than {_MOST_VALUES:,} values; send the tensors as binary data", 413)


def _length(headers: Headers, name: bytes) -> int | None:
    if (value := headers.get(name)) is None:
        return None
    if not value.isdigit() or len(value) > 20:
        raise RequestError(
            f"the header {name.decode().title()} is {shown(value.decode('latin-1'))}, which is no length"
        )
    return int(value)


class Body:
    """First `json`, and then `rest`. `release` must follow."""

    def __init__(self, receive: Receive, headers: Headers, memory: Memory, timeout: float) -> None:
        self._receive, self._memory = receive, memory
        self._deadline = asyncio.get_running_loop().time() + timeout
        self._held, self._size, self._more, self._unread = 0, 0, True, b""
        self._json_size = _length(headers, b"inference-header-content-length")
        self._check_size(max(_length(headers, b"content-length") or 0, self._json_size or 0))
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and encoding not in _WINDOWS:
            raise RequestError(f"the Content-Encoding is {shown(encoding.decode('latin-1'))}, not gzip or deflate", 415)
        self._inflater = zlib.decompressobj(_WINDOWS[encoding]) if encoding in _WINDOWS else None

    def _check_size(self, size: int) -> None:
        if size > self._memory.each:
            raise RequestError(f"the body is larger than the limit of {self._memory.each:,} bytes", 413)

    def hold(self, size: int) -> None:
        """Count bytes that are in memory already."""
        self._held += size
        self._memory.used += size

    def reserve(self, size: int) -> None:
        if self._memory.used + size > self._memory.total:
            raise RequestError("the server holds as many bytes of requests as it may; try again later", 429)
        self.hold(size)

    def release(self) -> None:
        self.hold(-self._held)

    async def _received(self) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise RequestError("the body did not arrive within the server's timeout", 408) from None
        if message["type"] == "http.disconnect":
            raise RequestError("the client has gone", CLIENT_LEFT)
        self._more = message.get("more_body", False)
        piece: bytes = message.get("body", b"")
        return piece

    async def _inflated(self, inflater: Any) -> bytes:
        while True:
            if inflater.unconsumed_tail:  # A few bytes may inflate to the whole limit, with no wait for the client.
                await asyncio.sleep(0)
            try:
                piece: bytes = inflater.decompress(inflater.unconsumed_tail, _INFLATED_AT_ONCE)
                if not piece and self._more:
                    piece = inflater.decompress(await self._received(), _INFLATED_AT_ONCE)
            except zlib.error as error:
                raise RequestError(f"the body cannot be decompressed: {error}") from None
            if inflater.unused_data:
                raise RequestError("the body goes on after the end of its compressed data")
            if not (piece or self._more or inflater.eof):
                raise RequestError("the body ends before its compressed data does")
            if piece or not self._more:
                return piece

    async def _piece(self) -> bytes:
        """It is empty at the body's end."""
        piece = b"" if self._inflater is None else await self._inflated(self._inflater)
        while not piece and self._more:
            piece = await self._received()
        self._size += len(piece)
        self._check_size(self._size)
        self.reserve(len(piece))
        return piece

    async def json(self) -> bytes:
        pieces, nesting, left = [], Nesting(), self._json_size
        while left != 0 and (piece := await self._piece()):
            if left is not None:
                piece, self._unread, left = piece[:left], piece[left:], max(left - len(piece), 0)
            nesting.feed(piece)
            pieces.append(piece)
        if left:
            raise RequestError(
                f"Inference-Header-Content-Length is {self._json_size}, but the body has {self._size} bytes"
            )
        return b"".join(pieces)

    async def rest(self, size: int) -> memoryview:
        """The binary tensors, which must be all that is left."""
        if size and self._json_size is None:
            raise RequestError("an input has binary_data_size, so the header Inference-Header-Content-Length is needed")
        pieces, found = [self._unread], len(self._unread)
        while found <= size and (piece := await self._piece()):
            pieces.append(piece)
            found += len(piece)
        if found != size:
            told = "more" if found > size else f"only {found:,}"
            raise RequestError(f"the inputs' binary_data_size add up to {size:,} bytes, but {told} follow the JSON")
        self._unread = b""
        return memoryview(b"".join(pieces))
