"""Support `with` blocks on objects that several threads and tasks may have entered at the same time."""

from contextlib import ExitStack
from contextvars import ContextVar

from fuseline.config import get_config, settings
from fuseline.runtime.device import Device
from fuseline.runtime.launch.streams import Lane, chosen_lane
from fuseline.runtime.memory.placement import on_device

_entered: ContextVar[tuple[ExitStack, ...]] = ContextVar("fuseline.entered", default=())


def enter(device: Device, lane: Lane | None = None) -> None:
    """New arrays are made on the device until `leave`, and work runs in the lane if there is one."""
    scope, config = ExitStack(), on_device(device, get_config())
    if lane is not None:
        config = config.replace()  # The recorder looks at the lane only when it meets another Config object.
        scope.callback(chosen_lane.reset, chosen_lane.set(lane))
    scope.enter_context(settings(config))
    _entered.set((*_entered.get(), scope))


def leave() -> None:
    *outer, scope = _entered.get()
    _entered.set(tuple(outer))
    scope.close()
