"""The functions, structures and numbers of HIP that we use. They are the same in ROCm 5 and 6, except where said.

A bound function returns its status and then its outputs, as those of cuda-bindings do.
"""

from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any, NamedTuple

from fuseline.backends.cuda_family.driver import NO_DEVICE, Call

ATTRIBUTES = {"Integrated": 16, "MaxThreadsPerMultiProcessor": 57, "MultiprocessorCount": 63, "WarpSize": 87}
ATTRIBUTES |= {"EccEnabled": 0, "ConcurrentKernels": 8, "ConcurrentManagedAccess": 9, "L2CacheSize": 19}
ATTRIBUTES |= {"ManagedMemory": 24, "MaxThreadsPerBlock": 56, "MaxSharedMemoryPerBlock": 74}
PERMANENT = {"NoDevice": NO_DEVICE, "ECCNotCorrectable": 214, "IllegalAddress": 700, "LaunchTimeOut": 702}
PERMANENT |= {"ContextIsDestroyed": 709, "Assert": 710, "LaunchFailure": 719}

# ROCm 6 laid hipDeviceProp_t out anew, under a new function. For each, newest first: the offset of gcnArchName.
ARCHITECTURE_AT = {"hipGetDevicePropertiesR0600": 1160, "hipGetDeviceProperties": 396}
PROPERTIES_BYTES = 4096  # more than either takes


class KernelNode(Structure):
    _fields_ = (
        ("blockDim", c_uint * 3),
        ("extra", c_void_p),
        ("func", c_void_p),
        ("gridDim", c_uint * 3),
        ("kernelParams", c_void_p),
        ("sharedMemBytes", c_uint),
    )


class Out(NamedTuple):
    """A parameter through which the function returns a value of this type."""

    type: Any


_INT, _SIZE, _HANDLE = Out(c_int), Out(c_size_t), Out(c_void_p)

RUNTIME: dict[str, tuple[Any, ...]] = {
    "hipRuntimeGetVersion": (_INT,),
    "hipGetDeviceCount": (_INT,),
    "hipDeviceGet": (_INT, c_int),
    "hipDeviceGetName": (c_void_p, c_int, c_int),
    "hipDeviceGetPCIBusId": (c_void_p, c_int, c_int),
    "hipDeviceGetAttribute": (_INT, c_int, c_int),
    "hipDeviceTotalMem": (_SIZE, c_int),
    **dict.fromkeys(ARCHITECTURE_AT, (c_void_p, c_int)),
    "hipGetDevice": (_INT,),
    "hipSetDevice": (c_int,),
    "hipDeviceSynchronize": (),
    "hipMalloc": (_HANDLE, c_size_t),
    "hipHostMalloc": (_HANDLE, c_size_t, c_uint),
    "hipMallocManaged": (_HANDLE, c_size_t, c_uint),
    "hipHostGetDevicePointer": (_HANDLE, c_void_p, c_uint),
    "hipMemGetInfo": (_SIZE, _SIZE),
    "hipFree": (c_void_p,),
    "hipHostFree": (c_void_p,),
    "hipMemcpyHtoDAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "hipMemcpyDtoHAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "hipDeviceCanAccessPeer": (_INT, c_int, c_int),
    "hipDeviceEnablePeerAccess": (c_int, c_uint),
    "hipMemcpyPeerAsync": (c_void_p, c_int, c_void_p, c_int, c_size_t, c_void_p),
    "hipModuleLoadData": (_HANDLE, c_void_p),
    "hipModuleUnload": (c_void_p,),
    "hipModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "hipFuncGetAttribute": (_INT, c_int, c_void_p),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipStreamCreateWithFlags": (_HANDLE, c_uint),
    "hipStreamCreateWithPriority": (_HANDLE, c_uint, c_int),
    "hipStreamDestroy": (c_void_p,),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipEventCreateWithFlags": (_HANDLE, c_uint),
    "hipEventDestroy": (c_void_p,),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventQuery": (c_void_p,),
    "hipEventSynchronize": (c_void_p,),
    "hipEventElapsedTime": (Out(c_float), c_void_p, c_void_p),
    "hipGraphCreate": (_HANDLE, c_uint),
    "hipGraphAddKernelNode": (_HANDLE, c_void_p, POINTER(c_void_p), c_size_t, POINTER(KernelNode)),
    "hipGraphInstantiateWithFlags": (_HANDLE, c_void_p, c_ulonglong),
    "hipGraphExecKernelNodeSetParams": (c_void_p, c_void_p, POINTER(KernelNode)),
    "hipGraphLaunch": (c_void_p, c_void_p),
    "hipGraphExecDestroy": (c_void_p,),
    "hipGraphDestroy": (c_void_p,),
}
COMPILER: dict[str, tuple[Any, ...]] = {
    "hiprtcCreateProgram": (_HANDLE, c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "hiprtcCompileProgram": (c_void_p, c_int, POINTER(c_char_p)),
    "hiprtcGetProgramLogSize": (c_void_p, _SIZE),
    "hiprtcGetProgramLog": (c_void_p, c_void_p),
    "hiprtcGetCodeSize": (c_void_p, _SIZE),
    "hiprtcGetCode": (c_void_p, c_void_p),
    "hiprtcDestroyProgram": (POINTER(c_void_p),),
}


def argument_types(name: str) -> list[Any]:
    return [POINTER(p.type) if isinstance(p, Out) else p for p in (RUNTIME | COMPILER)[name]]


class Library:
    """Its attributes are the bound functions. One that this version does not have is an AttributeError."""

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded

    def __getattr__(self, name: str) -> Call:
        function = getattr(self._loaded, name)
        function.argtypes, function.restype = argument_types(name), c_int
        outputs = [(place, p.type) for place, p in enumerate((RUNTIME | COMPILER)[name]) if isinstance(p, Out)]

        def with_outputs(*args: Any) -> tuple[Any, ...]:
            made, place = [type() for _, type in outputs], outputs[0][0]  # They stand together.
            return function(*args[:place], *made, *args[place:]), *(output.value for output in made)

        bound: Call = with_outputs if outputs else lambda *args: (function(*args),)
        setattr(self, name, bound)
        return bound

    def describe(self, describer: str, status: int) -> str:
        function = getattr(self._loaded, describer)
        function.argtypes, function.restype = [c_int], c_char_p
        return str(function(status).decode())
