"""Call a job in a worker, whether it is a function, a model or a kernel."""

from collections.abc import Callable, Hashable
from typing import Any

from fuseline.arrays.array import ndarray
from fuseline.jobs._messages import Definition
from fuseline.jobs._packing import loaded_job
from fuseline.transforms.jit import Jitted

_LAYOUTS = 64


class Quiet(Jitted):
    """The program did not ask for `jit`, so what it cannot capture is no surprise."""

    def _warn(self, message: str) -> None:
        pass


def is_kernel(job: Any) -> bool:
    return type(job).__module__.startswith("fuseline.kernels") and hasattr(job, "launch")


def _launcher(kernel: Any, batched: bool) -> Callable[..., Any]:
    def launch(*args: Any, **options: Any) -> Any:
        shape, *rest = (args[0].shape, *args) if batched else args
        kernel.launch(shape, *rest, **options)
        return tuple([arg for arg in rest if type(arg) is ndarray and arg.flags.writeable])

    return launch


class _Replays:
    def __init__(self, plain: Callable[..., Any]) -> None:
        self.jitted, self.seen = Quiet(plain), dict[int, None]()


class _Loaded:
    def __init__(self, job: Definition) -> None:
        found = loaded_job(job.pickled, f"the job {job.name!r}")
        self.plain: Callable[..., Any] = _launcher(found, job.batching is not None) if is_kernel(found) else found
        self.replays: dict[Hashable, _Replays] = {}


class Callables(dict[int, _Loaded]):
    """By the jobs' keys."""

    def chosen(self, job: Definition, layout: Hashable, shape: Hashable, is_expected: bool) -> Callable[..., Any]:
        """Arguments go through `jit` if their layout has come before, or is expected to come again.

        A `jit` keeps only a few traces, so each `shape` that a job has declared has its own, which no other shape
        can push out. The rest share that of None.
        """
        loaded = self.get(job.key) or self.setdefault(job.key, _Loaded(job))
        if layout is None:
            return loaded.plain
        if (replays := loaded.replays.get(shape)) is None:
            replays, is_expected = loaded.replays.setdefault(shape, _Replays(loaded.plain)), is_expected or bool(shape)
        if (mark := hash(layout)) in replays.seen:  # The layout itself may hold a large argument.
            return replays.jitted
        replays.seen = dict.fromkeys([*replays.seen, mark][-_LAYOUTS:])
        return replays.jitted if is_expected else loaded.plain
