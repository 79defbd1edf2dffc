"""Call a job in a worker, whether it is a function, a model or a kernel."""

from collections.abc import Callable, Hashable
from typing import Any

from fuseline.arrays.array import ndarray
from fuseline.jobs._messages import Definition
from fuseline.jobs._packing import loaded_job
from fuseline.transforms.jit import Quiet

_LAYOUTS = 64


def is_kernel(job: Any) -> bool:
    return type(job).__module__.startswith("fuseline.kernels") and hasattr(job, "launch")


def _launcher(kernel: Any, batched: bool) -> Callable[..., Any]:
    def launch(*args: Any, **options: Any) -> Any:
        shape, *rest = (args[0].shape, *args) if batched else args
        kernel.launch(shape, *rest, **options)
        return tuple([arg for arg in rest if type(arg) is ndarray and arg.flags.writeable])

    return launch


class _Loaded:
    def __init__(self, job: Definition) -> None:
        found = loaded_job(job.pickled, f"the job {job.name!r}")
        self.plain: Callable[..., Any] = _launcher(found, job.batching is not None) if is_kernel(found) else found
        self.jitted, self.seen = Quiet(self.plain), dict[int, None]()
        self.shapes, self.expected = set[Hashable](), set[int]()


class Callables(dict[int, _Loaded]):
    """By the jobs' keys."""

    def chosen(self, job: Definition, layout: Hashable, shape: Hashable, warms_up: bool) -> Callable[..., Any]:
        """Arguments go through `jit` if their layout has come before, or is expected to come again.

        Those are the layouts of a warm-up, and the first of each `shape`, which is one that the job has declared.
        """
        loaded = self.get(job.key) or self.setdefault(job.key, _Loaded(job))
        if layout is None:
            return loaded.plain
        if (mark := hash(layout)) in loaded.expected:  # The layout itself may hold a large argument.
            return loaded.jitted
        if warms_up or (shape is not None and shape not in loaded.shapes):
            loaded.shapes.add(shape)
            loaded.expected.add(mark)
            loaded.jitted._expect_recording()
        elif mark not in loaded.seen:
            loaded.seen = dict.fromkeys([*loaded.seen, mark][-_LAYOUTS:])
            return loaded.plain
        return loaded.jitted
