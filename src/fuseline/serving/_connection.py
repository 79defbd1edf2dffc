"""uvicorn's HTTP connection, with limits on its size and its time before the application sees a request."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LONGEST_HEAD = 64 << 10  # bytes
_MOST_PIPELINED = 64


class Connection(HttpToolsProtocol):
    """httptools keeps a header of any length, and uvicorn any number of requests that were sent ahead.

    uvicorn's keep-alive timer begins only after a reply, and any byte stops it. Ours runs until a request's headers are
    complete, and does not wait for a client to read what is left of a reply.
    """

    _outside_body = 0  # bytes in a row, of a request's line, headers or trailers
    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        if not self._timer.cancelled():
            self._timer.cancel()
            self._start_timer()
        super().on_response_complete()

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete or self.transport.is_closing():
            self.transport.abort()
        else:  # The application limits the time of a request.
            self._start_timer()

    def data_received(self, data: bytes) -> None:
        self._outside_body += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if len(self.pipeline) > _MOST_PIPELINED:
            self.transport.abort()
        elif self._outside_body > _LONGEST_HEAD:
            self.send_400_response(f"The headers are longer than {_LONGEST_HEAD:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        super().on_message_complete()
