"""Bind a launch's arguments to a built kernel, refuse what does not fit, and record it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fuseline.arrays.array import Lazy, ndarray, supported
from fuseline.arrays.writing import assign
from fuseline.backends.raw import LOCAL_ALIGNMENT, Parameter, Request
from fuseline.config import Config
from fuseline.errors import ArgumentError, ArgumentTypeError, DeviceError
from fuseline.graph.ir import signature
from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.signature import Signature
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import Shape, View
from fuseline.kernels.arguments import with_real_arrays
from fuseline.kernels.raw import staging, values
from fuseline.kernels.raw.building import Built
from fuseline.kernels.raw.geometry import arrange
from fuseline.runtime.device import Device
from fuseline.runtime.launch.executable import Prepared
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.log.recorder import record_call
from fuseline.runtime.log.records import lock
from fuseline.runtime.memory.pool import size_class
from fuseline.runtime.memory.storage import Storage

MOST_LAYOUTS = 1024
_Found = TypeVar("_Found")


def remember(table: dict[Any, _Found], most: int, key: object, found: _Found) -> _Found:
    """A full table starts again."""
    if len(table) >= most:
        table.clear()
    table[key] = found
    return found


class Extent(NamedTuple):
    shape: Shape
    group: Shape | None
    shared_bytes: int


class Shortcut(NamedTuple):
    """All that a later launch needs whose arguments have the same views and types."""

    signature: Signature
    converters: Sequence[values.Converter]
    bindable: Callable[[Sequence[Storage]], bool] | None  # where the platform does not take all storages


@dataclass(frozen=True)
class _Code:
    built: Built
    request: Request
    device: Device

    def prepare(self, sizes: tuple[int, ...], kernels: KernelCache, config: Config) -> Prepared:
        if kernels.backend is not self.device.backend:
            raise DeviceError(f"a raw kernel for {self.device} cannot run on {kernels.backend.info}")
        return Prepared(self.built.function.prepare(self.request), (), 1)

    def source(self, kernels: KernelCache, config: Config) -> str:
        return self.built.source


def _takes_array(parameter: Parameter) -> bool:
    return parameter.kind in ("array", "image")


@dataclass(frozen=True)
class Binder:
    name: str
    built: Built
    device: Device
    config: Config
    _signatures: dict[object, Signature] = field(default_factory=dict)

    def _what(self, parameter: Parameter) -> str:
        return f"the parameter {parameter.name!r} of {self.name!r}"

    def _paired(self, args: Sequence[Any]) -> list[tuple[Parameter, Any]]:
        """Each parameter with its argument. A local one has none."""
        declared, given = self.built.declared.parameters, iter(args)
        if len(args) != len(names := [parameter.name for parameter in declared if parameter.kind != "local"]):
            wanted = f"{len(names)} argument{'s' * (len(names) != 1)} ({', '.join(names)})"
            raise ArgumentTypeError(f"the kernel {self.name!r} takes {wanted}, but was given {len(args)}")
        pairs = [(parameter, None if parameter.kind == "local" else next(given)) for parameter in declared]
        return [(values.typed(parameter, arg), arg) for parameter, arg in pairs]

    def _check(self, parameter: Parameter, array: Any) -> None:
        what, validation, largest = (
            self._what(parameter),
            self.config.validation,
            self.device.backend.target.largest_block,
        )
        if not isinstance(array, Lazy):
            given = f"an array of {array.dtype}" if type(array) is np.ndarray else type(array).__name__
            raise ArgumentTypeError(f"{what} takes an array of numbers, but was given {given}")
        view = array._view
        if parameter.written and not array._writeable:
            raise ArgumentError(f"{what} is not const, but its array is read-only")
        if parameter.written and not (view.contiguous or view.injective()):
            raise ArgumentError(f"{what} is not const, but several of its array's indices share one element")
        if validation and parameter.dtypes and view.dtype not in parameter.dtypes:
            wanted = " or ".join(map(str, parameter.dtypes))
            raise ArgumentTypeError(f"{what} takes an array of {wanted}, but was given one of {view.dtype}")
        if validation and view.nbytes % parameter.nbytes:
            raise ArgumentError(f"{what} has elements of {parameter.nbytes} bytes, but was given {view.nbytes} in all")
        if (view.nbytes or staging.EMPTY_BYTES * (parameter.kind == "array")) < max(parameter.least, 1):
            raise ArgumentError(f"{what} needs {max(parameter.least, 1)} bytes or more, but was given {view.nbytes}")
        if size_class(view.nbytes) > largest:
            raise ArgumentError(f"{what} was given {view.nbytes} bytes, but {self.device} binds {largest} at most")

    def _request(self, parameters: Sequence[Parameter], views: Sequence[View], extent: Extent) -> Request:
        limits, declared, target = self.built.function.limits, self.built.declared, self.device.backend.target
        where, count = f"{self.name!r} on {self.device}", sum(parameter.kind == "local" for parameter in parameters)
        most = limits.shared_bytes // count // LOCAL_ALIGNMENT * LOCAL_ALIGNMENT if count else limits.shared_bytes
        least = int(count > 0 or (declared.extern_shared and self.config.validation))
        if not least <= extent.shared_bytes <= most:
            raise ArgumentError(f"shared_bytes is {extent.shared_bytes}, but {where} takes {least} to {most}")
        if not target.takes([size_class(view.nbytes) for view in views]):
            raise ArgumentError(f"{where} was given more arrays, or larger ones, than can be bound at once")
        limits = limits._replace(threads=min(limits.threads, declared.threads or limits.threads))
        grid, group = arrange(extent.shape, extent.group, declared.group, limits, target, where)
        return Request(parameters, views, grid, group, extent.shared_bytes)

    def _signature(self, parameters: Sequence[Parameter], views: Sequence[View], extent: Extent) -> Signature:
        key = (
            extent,
            *views,
            *[parameter.fields for parameter in parameters if parameter.untyped or _takes_array(parameter)],
        )
        if known := self._signatures.get(key):
            return known
        written = tuple(place for place, parameter in enumerate(filter(_takes_array, parameters)) if parameter.written)
        if not written:
            raise ArgumentError(
                f"the kernel {self.name!r} takes no array that it can write, so it would have no effect"
            )
        code = _Code(self.built, self._request(parameters, views, extent), self.device)
        with lock, self.device.backend.active():
            self.device.residency.configure(self.config)
            code.prepare((), self.device.kernels, self.config)
        scalars = [dtype for parameter in parameters for _, dtype in parameter.fields]
        call = Call(self.name, written, (), code, portable=False)
        return remember(self._signatures, MOST_LAYOUTS, key, signature.launch(call, views, scalars))

    def _scalars(self, pairs: Sequence[tuple[Parameter, Any]]) -> tuple[list[values.Converter], tuple[Any, ...]]:
        converters, scalars = [], []
        for parameter, arg in pairs:
            if parameter.kind == "value":
                numbers = values.flattened(parameter, arg, what := self._what(parameter))
                for number, (_, dtype) in zip(numbers, parameter.fields, strict=True):
                    converters.append(values.converter(type(number), dtype, bool(parameter.untyped), what))
                    scalars.append(converters[-1](number))
        return converters, tuple(scalars)

    def launch(self, extent: Extent, args: Sequence[Any], placed: Device | None) -> Shortcut | None:
        pairs, target, aliases = self._paired(args), self.device.backend.target, self.built.aliases
        parameters, (converters, scalars) = [parameter for parameter, _ in pairs], self._scalars(pairs)
        takers, given = list(filter(_takes_array, parameters)), [arg for p, arg in pairs if _takes_array(p)]
        unstaged: list[Signature] = []

        def record(arrays: Sequence[Any]) -> Collection[Storage]:
            for parameter, array in zip(takers, arrays, strict=True):
                self._check(parameter, array)
            taken, back = staging.staged(arrays, takers, aliases, target)
            found = self._signature(parameters, [array._view for array in taken], extent)
            if 0 in extent.shape:
                return ()
            record_call(found, [array._storage for array in taken], scalars)
            for array, copy in back:
                assign(array, copy)
            if all(type(x) is ndarray and x._storage is y._storage for x, y in zip(given, taken, strict=True)):
                unstaged.append(found)
            return [array._storage for parameter, array in zip(takers, arrays, strict=True) if parameter.written]

        if any(map(supported, given)):
            with_real_arrays(given, record)
        else:
            record(given)
        plain = all(values.is_number(arg) for parameter, arg in pairs if parameter.kind == "value")
        if not (unstaged and plain) or any(parameter.kind == "image" for parameter in takers):
            return None
        unlimited = aliases and target.largest_block == Target.largest_block
        return Shortcut(unstaged[0], converters, None if unlimited else partial(staging.bindable, aliases, target))
