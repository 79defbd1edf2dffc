"""Run NumPy code as fused kernels, on a GPU or on none.

Importing this package touches no device, starts no thread and compiles nothing.
"""

import importlib as _importlib
import typing as _typing

from fuseline.config import Config, CudaConfig, OpenCLConfig, configure, get_config, settings
from fuseline.errors import (
    CompileError,
    ConfigError,
    DeviceError,
    DeviceLostError,
    DeviceTimeoutError,
    FuselineError,
    GradientError,
    HostFallbackError,
    HostFallbackWarning,
    JitWarning,
    LostValueError,
    MixedDevicesError,
    OutOfMemoryError,
    VmapWarning,
    WeightsError,
)

if _typing.TYPE_CHECKING:
    from fuseline import nn, optim
    from fuseline import onnx as onnx
    from fuseline.accelerator import Accelerator
    from fuseline.backends.platforms import devices
    from fuseline.backends.protocol import DeviceInfo
    from fuseline.backends.sensors.readings import Reading, Sensors
    from fuseline.frontend import lang
    from fuseline.kernels.kernel import kernel
    from fuseline.kernels.raw import RawKernel
    from fuseline.kernels.vectorize import vectorize
    from fuseline.numpy._control import deferred, evaluate, explain
    from fuseline.numpy._prefetch import prefetch
    from fuseline.profiling.health import Health
    from fuseline.profiling.profile import Profile
    from fuseline.runtime.log.recorder import release_memory, synchronize
    from fuseline.runtime.profiling import profile
    from fuseline.runtime.reports import stats
    from fuseline.runtime.reset import ResetResult
    from fuseline.transforms.checkpoint import checkpoint
    from fuseline.transforms.grad import custom_gradient, grad, stop_gradient, value_and_grad
    from fuseline.transforms.jacobians import hessian, jacobian, jvp, vjp
    from fuseline.transforms.jit import jit
    from fuseline.transforms.vmap import vmap

# Each comes in when it is first used, so that `fuseline run` starts at once.
_LATER = {"Accelerator": "accelerator", "RawKernel": "kernels.raw", "lang": "frontend.lang"}
_LATER |= {"kernel": "kernels.kernel", "vectorize": "kernels.vectorize", "nn": "nn", "optim": "optim"}
_LATER |= {"Profile": "profiling.profile", "profile": "runtime.profiling", "ResetResult": "runtime.reset"}
_LATER |= dict.fromkeys(("custom_gradient", "grad", "stop_gradient", "value_and_grad"), "transforms.grad")
_LATER |= dict.fromkeys(("hessian", "jacobian", "jvp", "vjp"), "transforms.jacobians")
_LATER |= {"checkpoint": "transforms.checkpoint", "vmap": "transforms.vmap"}
_LATER |= {"Health": "profiling.health", "Reading": "backends.sensors.readings", "Sensors": "backends.sensors.readings"}
_LATER |= {"jit": "transforms.jit", "stats": "runtime.reports", "prefetch": "numpy._prefetch", "numpy": "numpy"}
_LATER |= {"onnx": "onnx"}  # It needs its extra, so it is not in `__all__`.
_LATER |= {"devices": "backends.platforms", "DeviceInfo": "backends.protocol"}
_LATER |= dict.fromkeys(("deferred", "evaluate", "explain"), "numpy._control")
_LATER |= dict.fromkeys(("release_memory", "synchronize"), "runtime.log.recorder")

__version__ = "0.1.0"

__all__ = [
    "Accelerator",
    "CompileError",
    "Config",
    "ConfigError",
    "CudaConfig",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceTimeoutError",
    "FuselineError",
    "GradientError",
    "Health",
    "HostFallbackError",
    "HostFallbackWarning",
    "JitWarning",
    "LostValueError",
    "MixedDevicesError",
    "OpenCLConfig",
    "OutOfMemoryError",
    "Profile",
    "RawKernel",
    "Reading",
    "ResetResult",
    "Sensors",
    "VmapWarning",
    "WeightsError",
    "checkpoint",
    "configure",
    "custom_gradient",
    "deferred",
    "devices",
    "evaluate",
    "explain",
    "get_config",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "kernel",
    "lang",
    "nn",
    "optim",
    "prefetch",
    "profile",
    "release_memory",
    "settings",
    "stats",
    "stop_gradient",
    "synchronize",
    "value_and_grad",
    "vectorize",
    "vjp",
    "vmap",
]


def _later(name: str) -> object:
    if name in ("load_ipython_extension", "unload_ipython_extension"):
        return getattr(_importlib.import_module("fuseline.interop.notebooks"), name)
    if name not in _LATER:
        raise AttributeError(f"module 'fuseline' has no attribute {name!r}")
    _importlib.import_module("fuseline.numpy")  # It gives arrays their methods.
    module = _importlib.import_module(f"fuseline.{_LATER[name]}")
    is_module = name in ("lang", "nn", "numpy", "onnx", "optim")
    return globals().setdefault(name, module if is_module else getattr(module, name))


def _public() -> list[str]:
    imported = ("distributed", "jobs", "onnx", "prometheus")
    return [*__all__, "numpy", *(name for name in globals() if name[:2] == "__" or name in imported)]


globals().update(__getattr__=_later, __dir__=_public)  # unseen by type checkers
