"""This code runs in a Ray actor. The actor is restarted for each link, so no link sees an earlier link's state."""

from __future__ import annotations

import importlib
import os
import sys
import uuid
from typing import Any

from fuseline.backends import platforms
from fuseline.errors import DeviceError, LostValueError
from fuseline.jobs._engines.ray_connection import ray
from fuseline.jobs._messages import Call, Compiling, Message, WorkerReply, WorkerRequest
from fuseline.jobs._worker import Desk


def stored(kept: Any) -> Any:
    """A resident's values, read-only, or the error that says why there are none."""
    try:
        return ray.get(kept)
    except ray.exceptions.RayError as cause:
        return LostValueError(f"Ray's object store has lost a resident array ({type(cause).__name__}); put it again")


class Notices:
    """An actor that is in a call cannot be asked anything, so its latest notice is kept in Ray's table of keys."""

    def __init__(self, life: str) -> None:
        self._table, self._key = importlib.import_module("ray.experimental.internal_kv"), f"fuseline-compiling-{life}"

    def put(self, notice: Compiling) -> None:
        self._table._internal_kv_put(self._key, repr(notice.seconds))

    def latest(self) -> Compiling:
        return Compiling(float(self._table._internal_kv_get(self._key) or 0))

    def remove(self) -> None:
        self._table._internal_kv_del(self._key)


class RayDesk(Desk):
    def __init__(self, at_home: bool, life: str) -> None:
        super().__init__(Notices(life).put)
        self._at_home = at_home  # on the program's own node
        if (given := os.environ.get("HIP_VISIBLE_DEVICES")) is not None:  # This is how Ray gives an AMD card.
            os.environ["GPU_DEVICE_ORDINAL"] = given  # ROCm's OpenCL reads this one instead.

    def answer(self, message: Message) -> WorkerReply:
        if isinstance(message, Call):
            return super().answer(message)
        if isinstance(message, WorkerRequest):
            residents = {key: stored(kept) for key, kept in message.residents.items()}
            return super().answer(message._replace(residents=residents))
        config = message.config
        if not self._at_home and not os.path.isdir(config.cache_dir):
            config = config.replace(cache_dir=None)
        if config.device == "auto":  # Ray has given it a GPU, so the CPU will not do.
            try:
                config = config.replace(device=platforms.choose(config.replace(usage_level="always_gpu"), str))
            except DeviceError as error:
                return WorkerReply(fault=f"Ray gave it a GPU that it cannot use: {error}")
        return super().answer(message._replace(config=config))


def actor_class() -> Any:
    """It is sent by value and names nothing of ours, so that it can speak for a node that lacks this package."""

    class FuselineWorker:
        def __init__(self, version: str, home: str, path: list[str]) -> None:
            self._version, self._life, self._desk = version, uuid.uuid4().hex, None
            self._at_home = ray.get_runtime_context().get_node_id() == home
            sys.path += [entry for entry in path if self._at_home and entry not in sys.path]

        def greet(self) -> tuple[str, str | None]:
            """Which life this is, and why it cannot serve. One that has served ends, and Ray asks the next."""
            if self._desk is not None:
                os._exit(1)
            try:
                version = importlib.import_module("fuseline").__version__
                if version == self._version:
                    return self._life, None
                problem = f"has fuseline {version}"
            except Exception as error:
                problem = f"cannot import fuseline ({error!r})"
            node = ray.util.get_node_ip_address()
            return self._life, f"the node {node} {problem}; install fuseline {self._version} on every node"

        def answer(self, life: str, message: object) -> object:
            if life != self._life:
                return None
            desk = self._desk or importlib.import_module("fuseline.jobs._engines.ray_actor").RayDesk(
                self._at_home, life
            )
            self._desk = desk
            return desk.answer(message)

    return ray.remote(num_cpus=0, max_restarts=-1, enable_task_events=False)(FuselineWorker)
