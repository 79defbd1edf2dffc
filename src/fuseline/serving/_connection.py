"""uvicorn's HTTP connection, with limits on its size and its time before the application sees a request."""

import asyncio
import sys
from typing import cast

import httptools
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
    _unparsed = b""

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
        self._unparsed = data
        while (data := self._unparsed) and not self.transport.is_closing():
            super().data_received(data)
            if self._unparsed is data:  # Otherwise an upgrade was declined.
                self._unparsed = b""
            if len(self.pipeline) > _MOST_PIPELINED:
                self.transport.abort()
        if self._outside_body > _LONGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The headers are longer than {_LONGEST_HEAD:,} bytes.")

    def _should_upgrade(self) -> bool:
        return self.parser.get_method() != b"CONNECT"

    def handle_websocket_upgrade(self) -> None:
        """Decline any upgrade, by parsing the request again without that header.

        Java's client and `curl --http2` offer HTTP/2, and httptools takes what follows their headers to be no body.
        """
        rest = self._unparsed[cast(httptools.HttpParserUpgrade, sys.exception()).args[0] :]
        line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self._unparsed = b"\r\n".join([line, *headers, b"", rest])
        self.parser = httptools.HttpRequestParser(self)

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        super().on_message_complete()
