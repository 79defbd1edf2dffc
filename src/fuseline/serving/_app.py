"""The ASGI application. Each request gets one reply, and an error's is the protocol's JSON object."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import TypeAlias, TypeVar

import prometheus_client

import fuseline
from fuseline.errors import ArgumentError
from fuseline.jobs import JobFuture, JobTimeoutError
from fuseline.jobs._arguments import seconds, whole
from fuseline.prometheus import Collector
from fuseline.serving import _protocol
from fuseline.serving._access import Access
from fuseline.serving._body import CLIENT_LEFT, Body, Headers, Memory, Message, Receive
from fuseline.serving._datatypes import array_bytes
from fuseline.serving._errors import RequestError, from_fault, from_job, shown
from fuseline.serving._model import Model
from fuseline.serving._protocol import VERSION, Reply, json_reply

T = TypeVar("T")
Send: TypeAlias = Callable[[Message], Awaitable[None]]

_SERVER_ROUTES = {"/v2": "metadata", "/v2/health/live": "live", "/v2/health/ready": "ready", "/metrics": "metrics"}
_MODEL_ROUTES = {None: "model_metadata", "ready": "model_ready", "infer": "infer"}
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(ready|infer))?")
_PROBES = ("live", "ready", "model_ready")  # They need no token.
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SENT_AT_ONCE = 256 << 10  # bytes; uvicorn takes no more until the client has read most of them
_SMALL = 256 << 10  # bytes, which the event loop converts itself
_ADVICE = {401: (b"www-authenticate", b"Bearer"), 429: (b"retry-after", b"1"), 503: (b"retry-after", b"1")}


@dataclass(frozen=True)
class Limits:
    max_body: int  # bytes
    max_buffered: int
    timeout: float  # seconds for each of reading a request, running it and sending its reply

    def __post_init__(self) -> None:
        seconds("--timeout", self.timeout)
        whole("--max-body", self.max_body, 1)
        if self.max_buffered < 2 * self.max_body:  # A request is counted as its body and as its arrays.
            raise ArgumentError("--max-buffered must be at least twice --max-body, or a large request would never fit")


def _route(path: str) -> tuple[str, str | None, str | None]:
    """Its label in the metrics, and the model and the version that it names."""
    if match := _MODEL_PATH.fullmatch(path := path.removesuffix("/")):
        return _MODEL_ROUTES[match[3]], match[1], match[2]
    return _SERVER_ROUTES.get(path, "unknown"), None, None


def _refusal(error: RequestError) -> Reply:
    reply = json_reply({"error": str(error)}, error.status)
    return reply._replace(headers=[*reply.headers, _ADVICE[error.status]]) if error.status in _ADVICE else reply


async def _ended(future: JobFuture, receive: Receive, timeout: float) -> None:
    """Wait for a job, and cancel it if its client leaves or its time is up.

    One that a worker has taken still runs to its end, so no client can have a worker replaced by being impatient.
    """
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    # After the body, the only message is that the client has gone or that the reply is complete.
    asyncio.ensure_future(receive()).add_done_callback(lambda _: future.cancel())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await ended.wait()
    if not future.done():
        future.cancel()
        raise from_job(JobTimeoutError())


class Application:
    """It is live from the start, and ready from when it is given a `model` until it is `draining`."""

    def __init__(self, name: str, access: Access, limits: Limits) -> None:
        self.model: Model | None = None
        self.draining, self.accepted = False, 0  # inference requests that have not had their whole reply
        self._name, self._access, self._limits = name, access, limits
        self._memory = Memory(limits.max_body, limits.max_buffered)
        self._converter = ThreadPoolExecutor(1, "fuseline-convert")  # Parsed JSON is large, so one at a time.
        self._registry = registry = prometheus_client.CollectorRegistry()
        registry.register(Collector())
        requests = prometheus_client.Counter(
            "fuseline_http_requests", "Replies", ["route", "status"], registry=registry
        )
        times = prometheus_client.Histogram(
            "fuseline_http_request_seconds", "From headers to reply", ["route"], registry=registry, buckets=_SECONDS
        )
        self._requests, self._seconds = functools.cache(requests.labels), functools.cache(times.labels)
        buffered = prometheus_client.Gauge("fuseline_http_buffered_bytes", "Of requests and replies", registry=registry)
        buffered.set_function(lambda: self._memory.used)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        began, headers, body = perf_counter(), dict(scope["headers"]), None
        route, name, version = _route(scope["path"])
        try:
            try:
                self._admit(scope["method"], headers, route, name, version)
                if route == "infer":
                    model = self._serving()
                    body = Body(receive, headers, self._memory, self._limits.timeout)
                    self.accepted += 1
                    reply = await self._infer(model, body, receive)
                    body.release()
                    body.hold(sum(map(len, reply.pieces)))
                else:
                    reply = await self._describe(route)
            except RequestError as error:
                reply = _refusal(error)
            except Exception as error:
                reply = _refusal(from_fault(error))
            self._requests(route, reply.status).inc()
            self._seconds(route).observe(perf_counter() - began)
            await self._send(reply, send)
        finally:
            if body is not None:
                body.release()
                self.accepted -= 1

    def _admit(self, method: str, headers: Headers, route: str, name: str | None, version: str | None) -> None:
        if route not in _PROBES:
            self._access.check(headers)
        if route == "unknown":
            raise RequestError("there is no such path", 404)
        if name not in (None, self._name):
            raise RequestError(
                f"there is no model {shown(name)}" + f"; this is {self._name!r}" * (route not in _PROBES), 404
            )
        if version not in (None, VERSION):
            raise RequestError(f"the model has no version {shown(version)}, but only {VERSION!r}", 404)
        if method not in (methods := ("POST",) if route == "infer" else ("GET", "HEAD")):
            raise RequestError(f"this path takes {methods[0]}, and not {method}", 405)

    def _serving(self) -> Model:
        if self.model is None or self.draining:
            raise RequestError(f"the server is {'stopping' if self.draining else 'starting'}", 503)
        return self.model

    async def _describe(self, route: str) -> Reply:
        if route == "metrics":
            text = await asyncio.to_thread(prometheus_client.generate_latest, self._registry)
            return Reply(200, [text], [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")])
        if route == "metadata":
            return json_reply({"name": "fuseline", "version": fuseline.__version__, "extensions": _protocol.EXTENSIONS})
        if route == "model_metadata":
            return json_reply(_protocol.metadata(self._name, self._serving().signature))
        if route == "live":
            return json_reply({"live": True})
        ready = self.model is not None and not self.draining and self.model.is_ready()
        return json_reply({"ready": ready} | ({} if route == "ready" else {"name": self._name}), 200 if ready else 503)

    async def _converted(self, size: int, convert: Callable[[], T]) -> T:
        """A large request or reply is converted on another thread, so that the event loop goes on answering."""
        if size <= _SMALL:
            return convert()
        return await asyncio.get_running_loop().run_in_executor(self._converter, convert)

    async def _submit(self, model: Model, body: Body) -> tuple[_protocol.Request, JobFuture]:
        """The service copies the arrays, so the body is not kept while the job waits."""
        text, limits = await body.json(), self._limits
        request = await self._converted(len(text), lambda: _protocol.parse(text, model.signature, limits.max_body))
        body.reserve(request.array_bytes)
        binary = await body.rest(request.binary_size)

        def submit() -> JobFuture:
            arrays = _protocol.take_arrays(request, model.signature, binary)
            try:
                # The job's own timeout replaces a worker that hangs. However long a request has waited, its worker has
                # the server's whole timeout to run it, so overload does not look like a hang.
                return model.submit(arrays, request.priority == 1, 2 * limits.timeout)
            except Exception as error:
                raise from_job(error) from None

        return request, await self._converted(request.array_bytes, submit)

    async def _infer(self, model: Model, body: Body, receive: Receive) -> Reply:
        request, future = await self._submit(model, body)
        await _ended(future, receive, min(request.timeout / 1e6 or self._limits.timeout, self._limits.timeout))
        if future.cancelled():
            raise RequestError("the server is stopping", 503) if self.draining else RequestError("", CLIENT_LEFT)
        if isinstance(error := future.exception(), Exception):
            raise from_job(error)
        results = model.results(future)
        size = sum(array_bytes(results[name]) for name in request.outputs)
        return await self._converted(size, lambda: _protocol.inference_reply(self._name, request, results))

    async def _send(self, reply: Reply, send: Send) -> None:
        """If a client stops reading, uvicorn closes its connection when this returns."""
        data = b"".join(reply.pieces)
        headers = [*reply.headers, (b"content-length", b"%d" % len(data))]
        try:
            async with asyncio.timeout(self._limits.timeout):
                await send({"type": "http.response.start", "status": reply.status, "headers": headers})
                for start in range(0, len(data), _SENT_AT_ONCE):
                    end = start + _SENT_AT_ONCE
                    await send({"type": "http.response.body", "body": data[start:end], "more_body": end < len(data)})
        except TimeoutError:
            return
