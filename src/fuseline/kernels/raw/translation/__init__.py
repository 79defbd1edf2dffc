"""Translate CUDA C to OpenCL C, and OpenCL C to CUDA C. A kernel either keeps its meaning or is rejected.

The translator knows each expression's type, and accepts only what it knows to mean the same in both languages. Every
name gets a suffix, so that none can collide with a keyword or a built-in of the other language.
"""

import re
from collections.abc import Mapping, Sequence

from fuseline.errors import CompileError
from fuseline.kernels.raw.layouts import Declared
from fuseline.kernels.raw.tokens import Token, Unreadable
from fuseline.kernels.raw.translation.constants import COMMON
from fuseline.kernels.raw.translation.program import Program
from fuseline.kernels.raw.translation.unsupported import HARDWARE, unsupported

_TITLES = {"cuda": "CUDA C", "opencl": "OpenCL C"}
_MACROS = {
    # The first architecture with all of the atomics that are translated.
    "cuda": {
        "__CUDACC__": "1",
        "__CUDACC_RTC__": "1",
        "__NVCC__": "1",
        "__CUDACC_VER_MAJOR__": "12",
        "__CUDACC_VER_MINOR__": "0",
        "__CUDA_ARCH__": "600",
        "__cplusplus": "201703L",
        "nullptr": "0",
    },
    "opencl": {"CL_VERSION_1_0": "100", "CL_VERSION_1_1": "110"}
    | dict.fromkeys(("__OPENCL_VERSION__", "__OPENCL_C_VERSION__", "CL_VERSION_1_2"), "120")
    | {"CLK_LOCAL_MEM_FENCE": "1", "CLK_GLOBAL_MEM_FENCE": "2", "cl_khr_fp64": "1", "__ENDIAN_LITTLE__": "1"},
}


def macros(language: str) -> dict[str, str]:
    """Those that a source may take for granted."""
    return (COMMON if language == "opencl" else {}) | _MACROS[language]


def translate(
    tokens: Sequence[Token], name: str, language: str, features: Mapping[str, str]
) -> tuple[str, str, Declared]:
    """The text, the kernel's name in it, and what it declares. `features` are the other compiler's macros."""
    try:
        return Program(tokens, language, features).translated(name)
    except Unreadable as error:
        other = next(title for own, title in _TITLES.items() if own != language)
        raise CompileError(
            f"the kernel {name!r} cannot be translated from {_TITLES[language]} to {other}:\n{error}"
        ) from None


def refuse_hardware(tokens: Sequence[Token], name: str) -> None:
    """For a compiler that takes CUDA C as it is, but makes code for other hardware."""
    if found := next((token for token in tokens if re.fullmatch("|".join(HARDWARE), token.text)), None):
        raise CompileError(f"the kernel {name!r} cannot be translated from CUDA C:\n{unsupported(found)}")
