"""uvicorn's HTTP connection, with limits on what it buffers before the application sees a request."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LONGEST_HEAD = 64 << 10  # bytes
_MOST_PIPELINED = 64


class Connection(HttpToolsProtocol):
    """httptools keeps a header of any length, and uvicorn any number of requests that were sent ahead."""

    _outside_body = 0  # bytes in a row, of a request's line, headers or trailers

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
