"""What the array API standard asks of a namespace beyond its functions on arrays."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy
from fuseline.backends import platforms
from fuseline.backends.protocol import DeviceInfo
from fuseline.errors import ArgumentError
from fuseline.numpy import _clients, _devices

VERSION = "2024.12"
_VERSIONS = ("2021.12", "2022.12", "2023.12", VERSION)


def namespace(array: Lazy, /, *, api_version: str | None = None) -> ModuleType:
    if api_version is not None and api_version not in _VERSIONS:
        raise ArgumentError(f'Version "{api_version}" of the Array API Standard is not supported.')
    _clients.note_client(sys._getframe(1))
    return sys.modules["fuseline.numpy"]


class Info:
    """The devices, dtypes and capabilities of this namespace."""

    def capabilities(self) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().capabilities())

    def default_device(self) -> DeviceInfo:
        return _devices.opened(None).backend.info

    def devices(self) -> list[DeviceInfo]:
        found = platforms.devices()
        return found if self.default_device() in found else [self.default_device(), *found]

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        _devices.opened(device)
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        """Every device takes them all, since the CPU runs what one lacks."""
        _devices.opened(device)
        return dict(np.__array_namespace_info__().dtypes(kind=kind))


class _Limits(type):
    """For `finfo` and `iinfo`, which also take an array. What they give is NumPy's own."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        plain = [x.dtype if isinstance(x, Lazy | np.ndarray) else x for x in args]
        return cls.__base__(*plain, **options)  # type: ignore[misc]

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__bases__)


finfo, iinfo = (_Limits(real.__name__, (real,), {"__doc__": real.__doc__}) for real in (np.finfo, np.iinfo))
