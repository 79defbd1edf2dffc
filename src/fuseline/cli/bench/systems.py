"""fuseline and its peers behind one interface. A peer is imported only when it is opened."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuseline as fl
import fuseline.numpy
from fuseline.arrays.array import to_numpy
from fuseline.backends.platforms import is_gpu
from fuseline.cli.bench import workloads
from fuseline.runtime.stepping import steps

Program = Callable[..., Any]

# Where peers and drivers keep compiled code. Each reads its variable when it is loaded.
_CACHE_VARIABLES = (
    "CUPY_CACHE_DIR",
    "MESA_SHADER_CACHE_DIR",
    "POCL_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


@dataclass(frozen=True)
class Setup:
    device: fl.DeviceInfo
    dtype: str = "float32"
    cold_folder: str | None = None  # for caches that start empty


@dataclass(frozen=True)
class System:
    about: str  # its version, and where it runs
    put: Callable[[NDArray[Any]], Any]
    get: Callable[[Any], NDArray[Any]]
    wrap: Callable[[Program, list[Any]], Program]  # from a workload and its arrays to the function that is timed
    wait: Callable[[Any], object]  # until its argument is computed
    compiles: bool = True  # whole programs, so that its first few calls are slow
    scope: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext  # around each program
    held: Callable[[], int | None] = lambda: None  # bytes of the device's memory


def empty_caches(folder: str) -> None:
    for name in _CACHE_VARIABLES:
        os.environ[name] = tempfile.mkdtemp(dir=folder)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC would find there what it compiled for an earlier system.


@contextlib.contextmanager
def _afterwards(release: Callable[[], object]) -> Iterator[None]:
    """The systems share one device, so each gives back its idle memory."""
    try:
        yield
    finally:
        release()


def _bound(xp: Any) -> Callable[[Program, list[Any]], Program]:
    return lambda run, arrays: functools.partial(run, xp)


def _numpy(setup: Setup) -> System:
    return System(f"NumPy {np.__version__} on the CPU", np.array, np.asarray, _bound(np), id, compiles=False)


def _cupy(setup: Setup) -> System:
    if not is_gpu(setup.device):
        raise RuntimeError("it runs only on a GPU")
    cupy = importlib.import_module("cupy")
    device = cupy.cuda.Device()
    name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    return System(
        f"CuPy {cupy.__version__} on {name}",
        cupy.array,
        cupy.asnumpy,
        _bound(cupy),
        lambda out: device.synchronize(),
        compiles=False,
        scope=lambda: _afterwards(cupy.get_default_memory_pool().free_all_blocks),
    )


def _torch(setup: Setup, mode: str | None = None) -> System:
    gpu = is_gpu(setup.device)
    if mode == "reduce-overhead" and not gpu:
        raise RuntimeError("graphs need a GPU")
    torch = importlib.import_module("torch")

    def wrap(run: Program, arrays: list[Any]) -> Any:
        if mode is None:
            return functools.partial(run, torch)
        torch.compiler.reset()
        if mode == "reduce-overhead":  # Else each call would copy its inputs.
            for array in arrays:
                torch._dynamo.mark_static_address(array)
        return torch.compile(lambda *arrays: run(torch, *arrays), mode=mode, dynamic=False)

    def release() -> None:
        if mode is not None:
            torch.compiler.reset()
        torch.cuda.empty_cache()

    return System(
        f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if gpu else 'the CPU'}",
        lambda host: torch.tensor(host, device="cuda" if gpu else "cpu"),
        lambda tensor: tensor.cpu().numpy(),
        wrap,
        (lambda out: torch.cuda.synchronize()) if gpu else id,
        compiles=mode is not None,
        scope=lambda: _afterwards(release),
    )


def _jax(setup: Setup) -> System:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # It would take most of the card.
    jax, jnp = importlib.import_module("jax"), importlib.import_module("jax.numpy")
    if not is_gpu(setup.device):
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_enable_x64", setup.dtype == "float64")
    device = jax.devices("gpu" if is_gpu(setup.device) else "cpu")[0]

    def wrap(run: Program, arrays: list[Any]) -> Any:
        return jax.jit(functools.partial(workloads.heat_without_assignment if run is workloads.heat else run, jnp))

    about = f"JAX {jax.__version__} on {device.device_kind if is_gpu(setup.device) else 'the CPU'}"
    return System(about, jnp.array, np.asarray, wrap, jax.block_until_ready)


def _fuseline(setup: Setup, jit: bool = False, fast_math: bool = False) -> System:
    def wrap(run: Program, arrays: list[Any]) -> Any:
        if jit:
            return fl.jit(functools.partial(run, fuseline.numpy))

        def call(*arrays: Any) -> Any:
            fl.evaluate(out := run(fuseline.numpy, *arrays))  # A result that is dropped unread is never computed.
            return out

        return call

    def wait(out: Any) -> None:
        fl.evaluate(out)
        fl.synchronize()

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        config = fl.get_config().replace(device=str(setup.device), fast_math=fast_math)
        if setup.cold_folder:
            config = config.replace(cache_dir=tempfile.mkdtemp(dir=setup.cold_folder))
            steps.reset()
            with fl.Accelerator(str(setup.device)) as accelerator:
                accelerator.reset("context")
        with fl.settings(config), _afterwards(fl.release_memory):
            yield

    def held() -> int:
        stats = fl.stats()
        return stats.device_bytes + stats.pooled_bytes

    about = f"fuseline {fl.__version__} on {setup.device}, {setup.device.name}"
    return System(about, fuseline.numpy.array, to_numpy, wrap, wait, scope=scope, held=held)


PEERS: dict[str, Callable[[Setup], System]] = {
    "numpy": _numpy,
    "cupy": _cupy,
    "torch": _torch,
    "torch-compile": functools.partial(_torch, mode="default"),
    "torch-graphs": functools.partial(_torch, mode="reduce-overhead"),
    "jax": _jax,
}
OURS: dict[str, Callable[[Setup], System]] = {
    "fuseline": _fuseline,
    "fuseline-jit": functools.partial(_fuseline, jit=True),
    "fuseline-fast-math": functools.partial(_fuseline, jit=True, fast_math=True),
}
SYSTEMS = PEERS | OURS
