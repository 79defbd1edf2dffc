"""A C++ file that compiles only if our description of HIP agrees with its headers."""

import ctypes

from fuseline.backends.cuda_family import driver
from fuseline.backends.hip import api

DESCRIBERS = ("hipGetErrorName", "hiprtcGetErrorString")  # from a status to its text
_PRELUDE = """\
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <cstddef>
#include <type_traits>
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
using namespace std;

// Whether a value of our type can be passed as one of theirs. Our void* stands for any pointer.
template <class Ours, class Theirs> constexpr bool fits() {
    using T = remove_cv_t<Theirs>;
    if constexpr (is_same_v<Ours, void*>) return is_pointer_v<T>;
    else if constexpr (is_pointer_v<Ours> && is_pointer_v<T>)
        return fits<remove_pointer_t<Ours>, remove_pointer_t<T>>();
    else if constexpr (is_enum_v<T>) return is_same_v<Ours, int> && sizeof(T) == sizeof(int);
    else if constexpr (is_integral_v<Ours> && is_integral_v<T>)
        return sizeof(Ours) == sizeof(T) && is_signed_v<Ours> == is_signed_v<T>;
    else return is_same_v<Ours, T>;
}
template <class Result, class... Ours> struct Call {
    template <class R, class... Theirs> static constexpr bool is(R (*)(Theirs...)) {
        return fits<Result, R>() && (fits<Ours, Theirs>() && ...);
    }
};
"""
_TYPES = {ctypes.c_int: "int", ctypes.c_uint: "unsigned", ctypes.c_size_t: "size_t", ctypes.c_char_p: "char*"}
_TYPES |= {ctypes.c_float: "float", ctypes.c_void_p: "void*", api.KernelNode: "hipKernelNodeParams"}


def _type(type):
    return _TYPES.get(type) or f"{_type(type._type_)}*"


def source(major):
    """For the headers of this major version."""
    newer, older = api.ARCHITECTURE_AT
    used, unused = (newer, older) if major >= 6 else (older, newer)
    facts = [
        f"Call<{', '.join(['int', *map(_type, api.argument_types(name))])}>::is({name})"
        for name in api.RUNTIME | api.COMPILER
        if name != unused
    ]
    facts += [f"Call<char*, int>::is({name})" for name in DESCRIBERS]
    numbers = {f"hipDeviceAttribute{name}": number for name, number in api.ATTRIBUTES.items()}
    numbers |= {f"hipError{name}": number for name, number in api.PERMANENT.items()}
    numbers |= {"hipErrorOutOfMemory": driver.OUT_OF_MEMORY, "hipErrorNotReady": driver.NOT_READY}
    numbers |= {"hipErrorPeerAccessAlreadyEnabled": driver.PEER_ALREADY_ENABLED, "hipSuccess": 0, "HIPRTC_SUCCESS": 0}
    numbers |= {"hipStreamNonBlocking": driver.NON_BLOCKING, "hipEventDisableTiming": driver.NO_TIMING}
    numbers |= {"hipHostMallocMapped": driver.MAPPED, "hipMemAttachGlobal": driver.ATTACH_GLOBAL}
    numbers |= {"hipHostMallocDefault": 0, "HIP_VERSION / 10000000": major}
    numbers["offsetof(hipDeviceProp_t, gcnArchName)"] = api.ARCHITECTURE_AT[used]
    numbers["sizeof(hipKernelNodeParams)"] = ctypes.sizeof(api.KernelNode)
    for name, _ in api.KernelNode._fields_:
        numbers[f"offsetof(hipKernelNodeParams, {name})"] = getattr(api.KernelNode, name).offset
        numbers[f"sizeof(hipKernelNodeParams::{name})"] = getattr(api.KernelNode, name).size
    facts += [f"{name} == {number}" for name, number in numbers.items()]
    facts.append(f"sizeof(hipDeviceProp_t) <= {api.PROPERTIES_BYTES}")
    return _PRELUDE + "".join(f"static_assert({fact});\n" for fact in facts)
