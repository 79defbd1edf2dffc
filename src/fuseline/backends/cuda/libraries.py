"""Find NVIDIA's libraries where wheels of both major versions are installed, as they are beside PyTorch."""

import ctypes
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, lru_cache
from importlib import metadata

from fuseline.backends.cuda.driver import MAJOR
from fuseline.backends.installation import extra
from fuseline.codegen.printers.base import UnsupportedByDevice

_WHEELS_12 = {
    "nvrtc": ("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12", "nvrtc64_120_0.dll"),
    "cublasLt": ("nvidia-cublas-cu12", "libcublasLt.so.12", "cublasLt64_12.dll"),
    "cublas": ("nvidia-cublas-cu12", "libcublas.so.12", "cublas64_12.dll"),
    "cufft": ("nvidia-cufft-cu12", "libcufft.so.11", "cufft64_11.dll"),
    "cusolver": ("nvidia-cusolver-cu12", "libcusolver.so.11", "cusolver64_11.dll"),
    "cusparse": ("nvidia-cusparse-cu12", "libcusparse.so.12", "cusparse64_12.dll"),
    "nvJitLink": ("nvidia-nvjitlink-cu12", "libnvJitLink.so.12", "nvJitLink_120_0.dll"),
    "cudnn": ("nvidia-cudnn-cu12", "libcudnn.so.9", "cudnn64_9.dll"),
}
_LINKS_TO = {"cublas": ("cublasLt",), "cusolver": ("nvJitLink", "cusparse", "cublas"), "cudnn": ("cublasLt", "nvrtc")}


def _from_wheel(wheel: str, *names: str) -> ctypes.CDLL | None:
    files = (file for found in metadata.distributions(name=wheel) for file in found.files or ())
    return next((ctypes.CDLL(str(file.locate())) for file in files if file.name in names), None)


@cache
def match_bindings(library: str) -> None:
    """cuda-pathfinder takes the newest, which old cards and drivers cannot use, unless another is loaded already."""
    for other in _LINKS_TO.get(library, ()):
        match_bindings(other)
    if MAJOR == 12:
        _from_wheel(*_WHEELS_12[library])


@cache
def _loaded(library: str) -> ctypes.CDLL | None:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        match_bindings(library)
        return ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)
    except (RuntimeError, OSError):
        return None


@cache
def cudnn() -> ctypes.CDLL | None:
    """Version 9, built for the bindings' CUDA. One for another would look for a cuBLAS that may not be here."""
    found = _loaded("cudnn")
    with suppress(OSError):  # Up to 1.6 at least, cuda-pathfinder does not know it.
        found = found or _from_wheel(f"nvidia-cudnn-cu{MAJOR}", *_WHEELS_12["cudnn"][1:])
    if found is None or (found.cudnnGetVersion() // 10_000, found.cudnnGetCudartVersion() // 1000) != (9, MAJOR):
        return None
    return found


def optional(title: str) -> ctypes.CDLL:
    """A library, such as "cuFFT", whose work the CPU can do if it is missing."""
    if (found := _loaded(title.lower())) is None:
        raise UnsupportedByDevice(f"{title} (it comes with {extra('cuda12' if MAJOR == 12 else 'cuda')})")
    return found


@lru_cache(maxsize=4096)
def nvtx_range(name: str) -> AbstractContextManager[object]:
    """It can be entered again and again. Without the package it does nothing."""
    try:
        import nvtx
    except ImportError:
        return nullcontext()
    found: AbstractContextManager[object] = nvtx.annotate(name.encode(errors="replace").decode(), domain="fuseline")
    return found
