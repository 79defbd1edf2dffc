"""Every error of ours is a FuselineError and, where one fits, the built-in that NumPy would raise."""


class FuselineError(Exception):
    """Base of all errors that fuseline raises."""


class ConfigError(FuselineError, ValueError):
    """A setting is unknown, or its value is out of range."""


class DeviceError(FuselineError, RuntimeError):
    """A device is missing, or its driver refused a call."""


class DeviceLostError(DeviceError):
    """A device has gone, or has failed for good. What only it held is lost."""


class DeviceTimeoutError(DeviceError, TimeoutError):
    """A wait for a device took longer than its limit. The work may still finish."""


class MixedDevicesError(FuselineError, ValueError):
    """One operation was given arrays that live on two GPUs."""


class CompileError(FuselineError, RuntimeError):
    """A kernel did not compile. The message holds the compiler's log."""


class OutOfMemoryError(FuselineError, MemoryError):
    """The device cannot hold an array."""


class HostFallbackError(FuselineError, RuntimeError):
    """A call needs NumPy on the host while ``host_fallback="raise"``."""


class HostFallbackWarning(UserWarning):
    """A call ran in NumPy on the host, not in a kernel."""


class JitWarning(UserWarning):
    """A function under ``jit`` runs as plain Python."""


class VmapWarning(UserWarning):
    """A function under ``vmap`` runs on its examples one by one."""


class GradientError(FuselineError, RuntimeError):
    """A gradient cannot be taken through an operation."""


class WeightsError(FuselineError, ValueError):
    """A file of weights is damaged, or its tensors do not fit the model."""


class LostValueError(FuselineError, RuntimeError):
    """An array has no value, because the work that was to compute it was cut short."""


class ReentryError(FuselineError, RuntimeError):
    """The runtime was called from inside itself."""


class ArgumentError(FuselineError, ValueError):
    """An argument has a wrong shape or value."""


class ArgumentTypeError(FuselineError, TypeError):
    """An argument has a wrong type or dtype."""


class OutputCastError(ArgumentTypeError):
    """A ufunc's result cannot be cast to its output's dtype."""


class BoundsError(FuselineError, IndexError):
    """An index is out of range, or index arrays do not fit together."""


class ExchangeError(FuselineError, BufferError):
    """An array cannot be shared with another library in the way that was asked for."""


class ScalarOverflowError(FuselineError, OverflowError):
    """A Python integer does not fit the dtype of the array beside it."""


class ZeroWeightError(FuselineError, ZeroDivisionError):
    """The weights of an average sum to zero."""
