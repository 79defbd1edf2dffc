"""Support `with` blocks on objects that several threads and tasks may have entered at the same time."""

from contextlib import ExitStack
from contextvars import ContextVar

from fuseline.config import get_config, settings
from fuseline.runtime.device import Device
from fuseline.runtime.launch.streams import StreamSet, chosen_stream_set
from fuseline.runtime.memory.placement import on_device

_entered: ContextVar[tuple[ExitStack, ...]] = ContextVar("fuseline.entered", default=())


def enter(device: Device, stream_set: StreamSet | None = None) -> None:
    """New arrays are made on the device until `leave`, and work runs in the stream set if there is one."""
    scope, config = ExitStack(), on_device(device, get_config())
    if stream_set is not None:
        config = config.replace()  # The recorder looks at the stream set only when it meets another Config.
        scope.callback(chosen_stream_set.reset, chosen_stream_set.set(stream_set))
    scope.enter_context(settings(config))
    _entered.set((*_entered.get(), scope))


def leave() -> None:
    *outer, scope = _entered.get()
    _entered.set(tuple(outer))
    scope.close()
