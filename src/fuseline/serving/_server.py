"""Run the server from its start to its end.

uvicorn has a thread of its own. So the server is live while the main thread starts the workers and warms them up, and a
signal reaches the main thread wherever that is.
"""

import contextlib
import logging
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator

import uvicorn

from fuseline.errors import ArgumentError, FuselineError
from fuseline.jobs import Service
from fuseline.serving._access import TOKEN_VARIABLE, Access, is_loopback
from fuseline.serving._app import Application, Limits
from fuseline.serving._connection import Connection
from fuseline.serving._model import Model

_MOST_CONNECTIONS = 4096
_KEEP_ALIVE = 75  # seconds; a load balancer usually closes an idle connection after 60
_LAST_BYTES = 5  # seconds for clients to read the last of their replies
_POLL = 0.05  # seconds; on Windows, Ctrl-C does not interrupt a wait for a lock


def _listen(address: str, port: int, anywhere: bool) -> socket.socket:
    if not address.strip():  # A socket may take it for every address.
        raise ArgumentError("--address is empty; give one such as 127.0.0.1")
    try:
        family, *_, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        if anywhere or is_loopback(str(where[0])):
            return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on port {port} of {address!r}: {error}") from None
    raise ArgumentError(
        f"other machines may reach {address}, and there is no token. Set {TOKEN_VARIABLE}, give --token-file, "
        "or give --no-token to let anyone use the model"
    )


@contextlib.contextmanager
def _serving(application: Application, listener: socket.socket) -> Iterator[threading.Thread]:
    config = uvicorn.Config(
        application,
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=_MOST_CONNECTIONS,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=_LAST_BYTES,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="fuseline-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


def _allow_open_files() -> None:
    """Connections would use up the usual limit of 1,024, and a large batch needs a file to reach its worker."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 2 * _MOST_CONNECTIONS):  # Linux gives no limit as -1.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _say(text: str) -> None:
    print(f"fuseline: {text}", file=sys.stderr, flush=True)


def serve(
    name: str,
    open_service: Callable[[], Service],
    prepare: Callable[[Service], Model],
    limits: Limits,
    *,
    address: str,
    port: int,
    token: bytes | None,
    anyone: bool,
) -> None:
    """The first SIGTERM or Ctrl-C lets accepted requests finish, and the second does not."""
    if not re.fullmatch(r"[^/]+", name) or not name.isprintable():
        raise ArgumentError(f"the model's name is {name!r}, which cannot be part of a path; give another with --name")
    if anyone and token:
        raise ArgumentError(f"--no-token was given, and so was a token, in --token-file or {TOKEN_VARIABLE}")
    logging.basicConfig(format="fuseline: %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    application = Application(name, Access(token, address, anyone), limits)
    with contextlib.suppress(KeyboardInterrupt), _listen(address, port, anyone or bool(token)) as listener:
        _allow_open_files()
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        with _serving(application, listener) as thread:
            _say(f"listening on {url}, and loading {name}")
            with open_service() as service:
                model = prepare(service)
                try:
                    application.model = model
                    _say(f"{name} is ready at {url}/v2/models/{name}")
                    while thread.is_alive():
                        time.sleep(_POLL)
                    raise FuselineError("the HTTP server has stopped")
                except KeyboardInterrupt:
                    application.draining = True
                _say("stopping once the accepted requests have their replies")
                while application.accepted:
                    time.sleep(_POLL)
                service.close(cancel=True)  # No client waits for what still runs.
