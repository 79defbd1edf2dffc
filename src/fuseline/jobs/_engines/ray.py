"""The engine for a cluster gives each slot one Ray actor. Ray places it, and restarts it when it dies or is killed.

A call to Ray may block, so a link makes its calls from two threads of its own: one sends and one listens.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.config import Config
from fuseline.errors import ArgumentError, DeviceError, LostValueError, OutOfMemoryError
from fuseline.jobs._engines.engine import Choice, Listener, WorkerSlot
from fuseline.jobs._engines.ray_actor import Notices, actor_class, stored
from fuseline.jobs._engines.ray_connection import connected, identity, ray
from fuseline.jobs._errors import ServiceClosedError
from fuseline.jobs._messages import Hello, Message, WorkerReply

_PLACED_IN = 20.0  # seconds, for a worker that claims a GPU; the others claim no core, so any node can take them
_GONE_IN = 10.0  # seconds; Ray kills an actor that is out of reach when it can
_LOOKS_EVERY = 0.1  # seconds, at whether a link that waits has been killed


class _Lost(Exception):
    """With the cause, as a listener is told it."""


def _usual_devices(config: Config, nodes: int, gpus: int) -> list[str]:
    platform = "cpu" if config.usage_level == "always_cpu" else config.device.partition(":")[0]
    if config.usage_level == "always_gpu" and (platform == "cpu" or not gpus):
        raise DeviceError(f"usage_level is 'always_gpu', but device {config.device!r} gives no GPU of the Ray cluster")
    if platform not in ("auto", "cpu") and not gpus:
        raise DeviceError(f"device is {config.device!r}, but the Ray cluster has no GPU")
    count = 0 if platform == "cpu" else gpus if platform == config.device else 1
    return [config.device] * count + ["cpu"] * nodes


def _slots(names: Sequence[str]) -> list[WorkerSlot]:
    slots, counts = list[WorkerSlot](), Counter[str]()
    for name in names:
        platform, _, index = name.partition(":")
        if int(index or 0):
            raise ArgumentError(f"Ray chooses each worker's device, so give {platform!r} and not {name!r}")
        device = platform if platform == "auto" else f"{platform}:0"
        counts[device] += 1
        twin = f"/{counts[device]}" * (counts[device] > 1)
        slots.append(WorkerSlot(f"{'gpu' if platform == 'auto' else device}{twin}", device, platform != "cpu"))
    return slots


def _writable(reply: WorkerReply) -> WorkerReply:
    """Ray gives read-only views, which would also keep the whole reply in its store."""
    return reply._replace(parts=[part._replace(arrays=[x.copy() for x in part.arrays]) for part in reply.parts])


class _Link:
    def __init__(self, engine: RayEngine, slot: WorkerSlot, listener: Listener) -> None:
        self._engine, self._slot, self._listener, self._killed = engine, slot, listener, False
        self._unsent, self._awaited = SimpleQueue[Message | None](), SimpleQueue[Any]()
        self.thread = threading.Thread(target=self._run, name=f"fuseline-worker-{slot.name}", daemon=True)
        self.thread.start()

    def _require_alive(self) -> None:
        if self._killed:
            raise _Lost("it was killed")
        if not self._engine.is_connected():
            raise _Lost("Ray has been shut down")

    def _result(self, answer: Any, until: float = math.inf, notices: Notices | None = None) -> Any:
        while True:
            self._require_alive()
            if isinstance(answer, BaseException):
                raise answer
            try:
                return ray.get(answer, timeout=_LOOKS_EVERY)
            except ray.exceptions.GetTimeoutError:
                if monotonic() > until:
                    raise
            if notices is not None:
                with contextlib.suppress(ray.exceptions.RayError):  # A worker is not lost for want of a notice.
                    self._listener.compiling(notices.latest())

    def _greet(self) -> tuple[Any, str]:
        self._require_alive()
        actor, until = self._engine.actor(self._slot), monotonic() + (_PLACED_IN if self._slot.gpu else math.inf)
        try:
            life, problem = self._result(actor.greet.options(max_task_retries=-1).remote(), until)
        except ray.exceptions.GetTimeoutError:  # The claim stands, for an autoscaler or a GPU that comes free.
            total, free = ray.cluster_resources().get("GPU", 0), ray.available_resources().get("GPU", 0)
            need = f"It needs a GPU, and the cluster has {total:g}, with {free:g} free"
            raise _Lost(f"Ray did not start it in {_PLACED_IN:g} s. {need}") from None
        except ray.exceptions.RayError:  # Ray has given it up, so the next link needs another.
            ray.kill(self._engine.actors.pop(self._slot))
            raise
        if problem:
            ray.kill(self._engine.actors.pop(self._slot))  # The next may find the node mended.
            raise _Lost(problem)
        return actor, life

    def _forward(self, actor: Any, life: str) -> None:
        try:
            while (message := self._unsent.get()) is not None:
                self._require_alive()
                if isinstance(message, Hello) and self._slot.device == "auto":
                    message = message._replace(config=message.config.replace(device_filter=self._engine.device_filter))
                self._awaited.put(actor.answer.remote(life, message))
                del message
        except BaseException as error:
            self._awaited.put(error)

    def _serve(self) -> None:
        actor, life = self._greet()
        sender = threading.Thread(target=self._forward, args=(actor, life), name=f"{self.thread.name}-out", daemon=True)
        sender.start()
        gone, notices = False, Notices(life)
        try:
            while (reply := self._result(self._awaited.get(), notices=notices)) is not None:
                self._listener.reply(_writable(reply))
                del reply
            gone = True
        except ray.exceptions.RayActorError:
            gone = True
            raise
        finally:
            self.kill()
            sender.join()
            if not gone and not self._engine.closing and self._engine.is_connected():
                ray.kill(actor, no_restart=False)
            if self._engine.is_connected():
                with contextlib.suppress(ray.exceptions.RayError):
                    notices.remove()

    def _run(self) -> None:
        try:
            self._serve()
            cause = "its process ended, and Ray started another"
        except _Lost as error:
            cause = str(error)
        except ray.exceptions.RayError as error:
            cause = f"Ray reports {type(error).__name__}: {' '.join(str(error).split())}"
        except BaseException as error:
            cause = f"the service failed to serve it: {error!r}"
        self.kill()
        self._listener.lost(cause)

    def send(self, message: Message) -> None:
        self._unsent.put(message)

    def kill(self) -> None:
        self._killed = True
        self._unsent.put(None)
        self._awaited.put(None)


class RayEngine:
    loses_replies = True  # An actor sends a reply while it runs the next call.

    def __init__(self, address: str | None, devices: Sequence[str] | Choice, config: Config) -> None:
        version = sys.modules["fuseline"].__version__
        self.slots = [] if callable(devices) else _slots(devices)  # A bad name starts no Ray.
        with contextlib.ExitStack() as scope:
            scope.enter_context(connected(address))
            self._identity, home = identity(), ray.get_runtime_context().get_node_id()
            alive = [node for node in ray.nodes() if node["Alive"]]
            nodes = [node["NodeID"] for node in alive if node["Resources"].get("CPU")] or [home]
            gpus = sum(int(node["Resources"].get("GPU", 0)) for node in alive)
            if callable(devices):
                self.slots = _slots(devices(_usual_devices(config, len(nodes), gpus)))
            rotation = itertools.cycle(sorted(nodes, key=lambda node: node != home))
            self._nodes = {slot: next(rotation) for slot in self.slots if not slot.gpu}
            self._class, self._arguments = actor_class(), (version, home, list(map(str, sys.path)))
            self._connection = scope.pop_all()
        self.device_filter, self.closing = config.device_filter, False
        self.actors, self._links = dict[WorkerSlot, Any](), dict[WorkerSlot, _Link]()

    def is_connected(self) -> bool:
        return identity() == self._identity

    def actor(self, slot: WorkerSlot) -> Any:
        if slot not in self.actors:
            options: dict[str, Any] = {"num_gpus": 1}
            if not slot.gpu:
                near = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self._nodes[slot], soft=True)
                options = {"scheduling_strategy": near, "memory": 1 << 20}  # Ray puts one with no claim anywhere.
            self.actors[slot] = self._class.options(**options).remote(*self._arguments)
        return self.actors[slot]

    def sharers(self, slot: WorkerSlot) -> int:
        return 1 if slot.gpu else list(self._nodes.values()).count(self._nodes[slot])

    def start(self, slot: WorkerSlot, listener: Listener) -> _Link:
        link = self._links[slot] = _Link(self, slot, listener)
        return link

    def keep(self, values: NDArray[Any]) -> Any:
        if not self.is_connected():
            raise ServiceClosedError("the service's Ray has been shut down")
        try:
            return ray.put(values)
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
            raise OutOfMemoryError(f"Ray's object store has no room for {values.nbytes:,} bytes") from error

    def fetch(self, kept: Any) -> NDArray[Any]:
        if not self.is_connected():
            raise LostValueError("a resident array was lost when Ray was shut down")
        if isinstance(values := stored(kept), Exception):
            raise values
        return np.array(values)

    def close(self) -> None:
        self.closing = True
        with self._connection:
            for link in self._links.values():
                if link.thread is not threading.current_thread():
                    link.thread.join()
            actors, self.actors = list(self.actors.values()) if self.is_connected() else [], {}
            for actor in actors:
                ray.kill(actor)
            until = monotonic() + _GONE_IN
            for actor in actors:
                _wait_for_death(actor, until)


def _wait_for_death(actor: Any, until: float) -> None:
    while (left := until - monotonic()) > 0:
        try:
            ray.get(actor.answer.remote("", None), timeout=left)
        except ray.exceptions.ActorDiedError:
            return
        except ray.exceptions.RayError:
            pass
        sleep(0.01)
