"""Load CUDA C that the user wrote, which hiprtc compiles almost unchanged."""

import re

from fuseline.backends.cuda_family.raw import MOST_THREADS, STATIC_SHARED_BYTES, Function, symbol_of
from fuseline.backends.hip.backend import HipBackend
from fuseline.backends.raw import Compiled, Dialect, Limits
from fuseline.codegen.printers.hip import ROUNDED_ROOT
from fuseline.config import Config

_KERNELS = re.compile(rb"\0(\w+)\.kd(?=\0)")  # their descriptors, in the table of symbols
_SHARED_BYTES = 64 << 10  # the least that any card of AMD's has
_MOST_THREADS = 1024
_EXACT = f"""\
#pragma clang fp contract(off)
namespace fuseline_exact {{
template <typename To, typename From> __device__ To bitcast(From x) {{ return __builtin_bit_cast(To, x); }}
{ROUNDED_ROOT}}}
#define sqrtf(x) fuseline_exact::rounded_root(x)
"""


def dialect(backend: HipBackend, config: Config) -> Dialect:
    macros = dict.fromkeys(("__HIP__", "__HIPCC__", "__HIPCC_RTC__", "__HIP_DEVICE_COMPILE__", "__clang__"), "1")
    return Dialect((), "cuda", macros | {"__cplusplus": "201703L"}, "" if config.fast_math else _EXACT)


def load_raw(backend: HipBackend, compiled: Compiled, config: Config) -> Function:
    backend.destroy_unused()
    context, binary = backend.active(), compiled.binary
    symbol = symbol_of(compiled.name, _KERNELS.findall(binary))
    function = Function(backend, context.check(context.driver.load_module(binary), "load a kernel"), binary, symbol)
    threads, static = (
        context.check(backend._rocm.runtime.hipFuncGetAttribute(which, function.handle), "ask a kernel")
        for which in (MOST_THREADS, STATIC_SHARED_BYTES)
    )
    grid = ((1 << 32) - 1) // _MOST_THREADS  # It counts an axis's threads in 32 bits.
    function.limits = Limits(threads, (_MOST_THREADS,) * 3, (grid, 65535, 65535), _SHARED_BYTES - static)
    return function
