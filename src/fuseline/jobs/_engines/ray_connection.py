"""A process has one connection to Ray. If a service opened it, it is closed with the last service that uses it."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from unittest import mock

from fuseline.backends.installation import extra
from fuseline.errors import ArgumentError, ArgumentTypeError, DeviceError

try:
    import ray as ray
except ImportError as error:
    raise DeviceError(f"engine='ray' cannot import Ray ({error}). It needs {extra('ray')}") from error

# Without the second, each of Ray's processes finds its address by a route to a public resolver, and listens widely.
_ALONE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Even with no dashboard and no statistics, Ray's API server asks cloud metadata addresses who hosts it.

    No option stops that, and the server has no other work then, so it is not started. A Ray that has moved these
    names fails here, before it has contacted anything.
    """
    before = {name: os.environ[name] for name in _ALONE if name in os.environ}
    os.environ.update(_ALONE)
    try:
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            yield
    finally:
        for name in _ALONE.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


class _Connection:
    """Linux ends Ray's processes with the thread that started them, so that thread lives as long as they should."""

    def __init__(self, address: str | None) -> None:
        self.address, self.users = address, 0
        self._job, self._over = Future[str](), threading.Event()
        self._thread = threading.Thread(target=self._hold, name="fuseline-ray", daemon=True)
        self._thread.start()
        try:
            self._job.result()
        except Exception as error:
            what = "start a local Ray" if address is None else f"connect to Ray at {address}"
            raise DeviceError(f"the service could not {what}: {error}") from error
        except BaseException:
            self._over.set()
            raise

    def _hold(self) -> None:
        try:
            if self.address is None:
                with _alone():
                    ray.init(
                        "local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.ERROR
                    )
            else:
                ray.init(self.address, logging_level=logging.ERROR)
            self._job.set_result(identity())
        except BaseException as error:
            return self._job.set_exception(error)
        self._over.wait()
        if self.is_current():
            ray.shutdown()

    def is_current(self) -> bool:
        return identity() == self._job.result()

    def end(self) -> None:
        self._over.set()
        self._thread.join()


_lock = threading.Lock()
_ours: list[_Connection] = []


def identity() -> str:
    """Of the connection in force, or empty. With none, a call to Ray would start one with Ray's own defaults."""
    return str(ray.get_runtime_context().get_worker_id()) if ray.is_initialized() else ""


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    if not isinstance(address, str | None):
        raise ArgumentTypeError(f"address is {address!r}, but must be a string such as 'host:6379' or 'auto'")
    if address is not None and (address in ("", "local") or "://" in address):
        raise ArgumentError(
            f"address is {address!r}, but must be 'host:port' or 'auto', or be left out for a local Ray"
        )
    with _lock:
        if not ray.is_initialized():
            _ours[:] = [_Connection(address)]
        held = [connection for connection in _ours if connection.is_current()]
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current, *[connection.address for connection in held]):
            raise ArgumentError(f"address is {address!r}, but this process is already connected to Ray at {current}")
        for connection in held:
            connection.users += 1
    try:
        yield
    finally:
        with _lock:
            for connection in held:
                connection.users -= 1
                if not connection.users:
                    connection.end()
