"""Call a job in a worker, whether it is a function, a model or a kernel."""

from collections.abc import Callable, Hashable, Sequence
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


class _Loaded:
    def __init__(self, job: Definition) -> None:
        found = loaded_job(job.pickled, f"the job {job.name!r}")
        self.plain = _launcher(found, job.batched) if is_kernel(found) else found
        self.jitted, self.seen = Quiet(self.plain), dict[int, None]()


class Callables(dict[int, _Loaded]):
    """By the jobs' keys."""

    def call(self, job: Definition, args: Sequence[Any], options: dict[str, Any], layout: Hashable) -> Any:
        """Arguments with a layout that has come before go through `jit`."""
        loaded = self.get(job.key) or self.setdefault(job.key, _Loaded(job))
        if layout is not None:
            if (mark := hash(layout)) in loaded.seen:  # The layout itself may hold a large argument.
                return loaded.jitted(*args, **options)
            loaded.seen = dict.fromkeys([*loaded.seen, mark][-_LAYOUTS:])
        return loaded.plain(*args, **options)
