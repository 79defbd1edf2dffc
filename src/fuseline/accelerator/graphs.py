"""A named graph is a function under `jit` together with its arguments, so it can never replay stale work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuseline.accelerator.dot import to_dot
from fuseline.accelerator.lease import Lease
from fuseline.arrays.array import Lazy
from fuseline.config import get_config, settings
from fuseline.errors import ArgumentError, ArgumentTypeError, MixedDevicesError
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.placement import on_device
from fuseline.transforms.jit import Jitted
from fuseline.transforms.reach.escaped import Reach
from fuseline.transforms.tracing.trace import Refusal, Trace


class _Strict(Jitted):
    """Where `jit` would warn and run the plain Python, this raises."""

    def _refuse(self, reason: str) -> None:
        raise ArgumentError(f"the function cannot be a graph, because {reason}")

    def _refuse_recording(self, refusal: Refusal) -> None:
        self._refuse(refusal.reason)

    def _may_record(self, change: str) -> bool:
        return True

    def latest(self) -> Trace:
        if self._latest is None:
            raise ArgumentError("the function cannot be a graph, because real NumPy arrays among its arguments overlap")
        return self._latest


@dataclass(frozen=True)
class _Graph:
    function: _Strict
    args: Sequence[Any]
    options: Mapping[str, Any]


def _arrays(graph: _Graph) -> dict[int | str, list[Any]]:
    """Of each argument, those that the function may use."""
    values = [*graph.args, *graph.options.values()]
    reach = Reach.of(graph.function._function, values, tuple(graph.options))
    if reach.opaque:
        raise ArgumentError(f"the function cannot be a graph, because it uses {reach.opaque}")
    arrays = [place for place in reach.reads.places if isinstance(place.value, Lazy | np.ndarray)]
    names: list[int | str] = [*range(len(graph.args)), *graph.options]
    return {name: [place.value for place in arrays if place.root == root] for root, name in enumerate(names, 1)}


def _layouts(graph: _Graph) -> dict[int | str, str]:
    return {
        name: ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays) or "no array"
        for name, arrays in _arrays(graph).items()
    }


class Graphs:
    """An accelerator's graphs. Iterating gives their names."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._graphs = lease, dict[str, _Graph]()

    def __iter__(self) -> Iterator[str]:
        with lock:
            self._lease.device()
            return iter(list(self._graphs))

    def _find(self, name: str) -> _Graph:
        self._lease.device()
        if name not in self._graphs:
            known = ", ".join(map(repr, self._graphs)) or "none"
            raise ArgumentError(f"there is no graph {name!r} on {self._lease.name}; it has {known}")
        return self._graphs[name]

    def _require_local(self, graph: _Graph) -> None:
        device = self._lease.device()
        for arrays in _arrays(graph).values():
            for placed in (
                array._storage.device for array in arrays if isinstance(array, Lazy) and array._storage.committed
            ):
                if placed is not None and placed is not device:
                    raise MixedDevicesError(
                        f'a graph on {device} was given an array on {placed}; move it with .to_device("{device}")'
                    )

    def _run(self, graph: _Graph) -> Any:
        """The caller holds the lock, so that no other thread's work comes into a recording."""
        config = on_device(self._lease.device(), get_config())
        if config is get_config():
            return graph.function(*graph.args, **graph.options)
        with settings(config):
            return graph.function(*graph.args, **graph.options)

    def capture(self, name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Call the function once, keep its operations and launches under the name, and return its result."""
        if not isinstance(name, str) or not callable(function):
            raise ArgumentTypeError("capture takes a name, a function, and then the function's arguments")
        graph = _Graph(_Strict(function), args, options)
        with lock:
            self._require_local(graph)
            if name in self._graphs:
                raise ArgumentError(f"there is a graph {name!r} already; update or remove it")
            if log.tracer is not None:
                raise ArgumentError("a graph cannot be captured while another function is being recorded")
            result = self._run(graph)
            graph.function.latest()
            self._graphs[name] = graph
        return result

    def replay(self, name: str) -> Any:
        """Run it on the values that its arrays have now, and return new results. It does not wait."""
        with lock:
            return self._run(self._find(name))

    def update(self, name: str, /, *args: Any, **options: Any) -> None:
        """Give the replays to come other arguments. Arrays must keep their shapes and dtypes."""
        with lock:
            old = self._find(name)
            self._require_local(new := _Graph(old.function, args, options))
            was, now = _layouts(old), _layouts(new)
            for key in was | now:
                if was.get(key) != now.get(key):
                    raise ArgumentError(
                        f"argument {key!r} of the graph {name!r} has {was.get(key, 'no value')}, "
                        f"and cannot be given {now.get(key, 'no value')}; capture another graph"
                    )
            self._graphs[name] = new

    def to_dot(self, name: str) -> str:
        """The launches of its last capture or replay, and the values between them, in Graphviz's language."""
        with lock:
            return to_dot(name, *self._find(name).function.latest().work.plan(get_config()))

    def remove(self, name: str) -> None:
        with lock:
            self._find(name)
            del self._graphs[name]
