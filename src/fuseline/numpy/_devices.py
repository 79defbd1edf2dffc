"""Where an array lives: `array.device`, `array.to_device` and the `device=` argument."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, ndarray, wrap
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.tracking import differentiators, made_outside_log, with_gradient
from fuseline.arrays.writing import copied
from fuseline.backends.protocol import DeviceInfo
from fuseline.config import get_config, settings
from fuseline.errors import ArgumentError
from fuseline.interop import imports
from fuseline.numpy.dispatch.shortcuts import shortcut_for
from fuseline.runtime.device import Device, device_for, device_named
from fuseline.runtime.device import opened as open_devices
from fuseline.runtime.log import reading, recorder
from fuseline.runtime.log.flush import flush_all
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory import placement
from fuseline.runtime.memory.sharing import host_pin
from fuseline.runtime.memory.storage import Storage, epochs

_NOT_FOREIGN = frozenset((ndarray, np.ndarray, list, tuple, float, int))


def opened(device: Any) -> Device:
    """From a name or a DeviceInfo; None means the one that the settings name."""
    config = get_config()
    with lock:
        if device is None:
            return device_for(config)
        if type(device) is DeviceInfo and str(device) in open_devices:
            return open_devices[str(device)]
        return device_named(config.replace(device=device).device, config)


def device_of(array: Lazy) -> DeviceInfo:
    """Where the array lives, and so where work on it runs."""
    with lock:
        return (array._storage.device or device_for(get_config())).backend.info


def _refuse_a_trace() -> None:
    if log.tracer is not None and log.tracer.is_mine():
        log.tracer.refuse("it moves an array to a device")


def to_device(array: Lazy, device: Any, /, *, stream: None = None) -> Any:
    """A copy on a device, given by name or as a DeviceInfo; or the array itself if it lives there."""
    if stream is not None:
        raise ArgumentError("to_device takes no stream; the copy is ordered with the work around it")
    target = opened(device)
    if array._storage.device is target or (
        array._storage.device is None and target is opened(None) and target.backend.host_memory
    ):
        array._storage.device, array._storage.committed = target, True
        return array
    if differentiators(array):
        return with_gradient("to_device", _moved, _moved_back, (array, target, opened(device_of(array))))
    return _moved(array, target)


def _moved_back(g: Lazy, result: Lazy, array: Lazy, target: Device, source: Device) -> tuple[Any, ...]:
    """It is committed only if the array was, since it must mix with whatever the array did."""
    moved = to_device(g, str(source))
    moved._storage.committed = array._storage.committed
    return moved, None, None


def _moved(array: Lazy, target: Device, *_: Any) -> Any:
    _refuse_a_trace()
    recorder.evaluate([array._storage])
    if not array._view.footprint == array.size == reading.storage_bytes(array._storage) // array.itemsize:
        array = copied(array) if type(array) is ndarray else array
    with lock:
        storage = placement.copied_to(reading.checked_data(array._storage), target, get_config())
    return made_outside_log(wrap(storage, array._view, type(array) in SCALARS), [array])


def is_movable(array: Lazy, target: Device) -> bool:
    """Not while a gradient follows it, or while another library or an accelerator holds its memory on a device."""
    storage = array._storage
    return host_pin(storage) is not None or type(storage) is Storage or storage.device is target


def move(arrays: Sequence[Lazy], target: Device, commit: bool = True) -> None:
    """Make these arrays, and all that view their memory, live on a device. They stay the same objects.

    Memory that a real array shares stays on the host, and only the work on it moves.
    """
    for storage in dict.fromkeys(array._storage for array in arrays):
        if (storage.device or opened(None)) is target and storage.committed == commit:
            continue
        _refuse_a_trace()
        with lock:
            flush_all()
            if storage.device is not target and host_pin(storage) is None and type(storage) is Storage:
                storage.data = placement.copied_to(reading.checked_data(storage), target, get_config()).data
            storage.device, storage.committed = target, commit
            epochs.end()


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    """An array on the memory of any object that has `__dlpack__`, unless `copy` or `device` asks for a copy."""
    target = None if device is None else opened(device)
    array = imports.from_dlpack(x, target, copy)
    if target is None or device_of(array) == target.backend.info:
        return copied(array) if copy else array
    if copy is False:
        raise ArgumentError(f"Unable to avoid copy while moving an array from {device_of(array)} to {target}.")
    return to_device(array, device)


def creating(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as programs call it: what it makes is placed on a device, and it takes `device=`.

    What is made from an array, or like one, lives where that does.
    """

    shortcut = shortcut_for(getattr(np, function.__name__))
    converts = function.__name__.endswith("array")

    @functools.wraps(function)
    def on_a_device(*args: Any, device: Any = None, **options: Any) -> Any:
        unplaced = device is None and args and not (type(args[0]) is ndarray and args[0]._its_storage)
        if unplaced and shortcut is not None and (made := shortcut(args, options)) is not None:
            return made
        if converts and args and type(args[0]) not in _NOT_FOREIGN and type(args[0]) not in SCALARS:
            args = (imports.from_cuda_interface(args[0]), *args[1:])
        if device is not None:
            return _made_on(opened(device), function, args, options)
        given = [x._its_storage for x in (*args, *options.values()) if type(x) is ndarray and x._its_storage]
        placed = placement.common_device(given) if given else None
        if placed is not None and (placed is not log.default or get_config() is not log.config):
            return _made_on(placed, function, args, options)
        made = function(*args, **options)
        for array in made if type(made) is tuple else (made,):
            if type(array) is ndarray and array._access is None and not array._storage.committed:
                placement.settle(array._storage, array._view.size)
        return made

    return on_a_device


def _made_on(target: Device, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    config = placement.on_device(target, get_config())
    usual = config is get_config()
    with settings(config):
        made = function(*args, **options)
    arrays = list(made) if type(made) is tuple else [made]
    given = [value._storage for value in (*args, *options.values()) if isinstance(value, Lazy)]
    for place, array in enumerate(arrays):
        if type(array) is ndarray and array._storage.device is None and (usual or array._storage not in given):
            array._storage.device, array._storage.committed = target, True
        elif type(array) is ndarray:
            if options.get("copy") is False and array._storage.device is not target:
                raise ArgumentError(f"Unable to avoid copy while creating an array on {target}, as requested.")
            arrays[place] = to_device(array, str(target))
    return tuple(arrays) if type(made) is tuple else arrays[0]
