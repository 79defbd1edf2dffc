"""What the NumPy layer calls: put an operation in the log, bring data in, and start or await the work."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any
from weakref import ref

from numpy.typing import NDArray

from fuseline.config import Config, get_config, scope
from fuseline.config.scope import scoped_config
from fuseline.errors import ConfigError, DeviceLostError
from fuseline.graph.ir.entries import Entry, cut_point
from fuseline.graph.ir.signature import Arg, Signature, elementwise
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops.table import COPY
from fuseline.runtime.device import Device, device_for, host, opened
from fuseline.runtime.launch.cpu_fallback import is_much_float64
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.facts import forget, readers, resolve_readers
from fuseline.runtime.log.flush import flush, flush_all
from fuseline.runtime.log.handlers import has_handler
from fuseline.runtime.log.records import Check, SourceLine, caller, lock, log, nobody, reentered
from fuseline.runtime.memory.placement import common_device, device_of
from fuseline.runtime.memory.storage import Data, Lent, Storage

_HELD_BYTES = 256 << 20  # of host data that only the log keeps alive
_LONGEST_TRACE = 1 << 16
SURELY_FITS = 1 << 28
_getframe, _new, _data, _first = sys._getframe, object.__new__, attrgetter("data"), itemgetter(0)
_adopted_bytes = 0


@lru_cache(maxsize=8)
def _cut_point(signatures: tuple[Signature, ...]) -> int:
    return cut_point([(signature,) for signature in signatures])


def make_room(config: Config, placed: Device | None) -> None:
    if log.busy:
        raise reentered()
    if config is not log.config or (placed or log.default) is not log.device:
        # If a device is missing or refuses the settings, say so now, before the log depends on it.
        default, device = device_for(config), device_of(placed, config)
        if config != log.config or device is not log.device:
            with device.backend.active():
                device.residency.configure(config)
            if device is not log.device:
                with contextlib.suppress(DeviceLostError):  # Its arrays say so when they are read.
                    flush_all()
            elif config != log.config:
                flush()
        log.default, log.device, log.uncommitted_device = (
            default,
            device,
            None if default.backend.host_memory else default,
        )
    if chosen_stream_set.get() is not log.stream_set:  # Entering one makes a new Config, which leads here.
        flush()
        log.stream_set = chosen_stream_set.get()
    if log.tracer is not None and config is not log.tracer.config:
        log.tracer.flushed()
    log.config, log.eager = (
        config,
        config.execution_mode != "deferred" and (config.debug or config.execution_mode != "auto"),
    )
    if log.tracer is not None and not (log.tracer.refusal or log.tracer.disturbed):
        log.limit, log.limit_is_final = _LONGEST_TRACE, True
    if len(log.records) >= log.limit and not log.limit_is_final:
        own = tuple(map(_first, map(_first, log.records[log.carried :])))  # A loop's period omits carried records.
        log.limit, log.limit_is_final = log.carried + _cut_point(own), True
    if len(log.records) >= log.limit:
        flush()


def room_for(operands: Sequence[Storage]) -> Device | None:
    """Make the log ready for an operation on these, and return their device. The caller holds the lock."""
    config, placed = get_config(), common_device(operands)
    if (
        config is not log.config
        or (placed or log.default) is not log.device
        or len(log.records) >= log.limit
        or log.busy
    ):
        make_room(config, placed)
    return placed


def record(
    signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...] = (), written: Sequence[int] = ()
) -> Storage:
    """Add an operation, and return the storage that it makes, or else the first that it writes to.

    `written` has the places of the operands that it writes to.
    """
    site = log.site_from(_getframe(1))
    with lock:
        targets = [operands[place] for place in written] if written else ()
        for target in targets:
            if target.facts is not None:
                forget(target)
        placed, committed = room_for(operands), False
        try:
            log.busy = True
            for target in targets:
                data = target.data
                if data and data.error is not None and _replaces(signature, data) and target not in operands[1:]:
                    target.data, target.slot = Data(data.whole, None), -1  # Nothing reads what was lost.
                if target.slot < 0:
                    log.enter(target)
            entry: Entry = (signature,)
            for operand in operands:
                entry += (operand.slot if operand.slot >= 0 else log.enter(operand, True),)
                committed = committed or operand.committed
            if not targets:
                made = _new(Storage)
                made.data = made.facts = None
                made.device, made.committed, made.slot = placed or log.uncommitted_device, committed, len(log.records)
            log.extend([(entry, nobody if targets else ref(made), scalars, site)], targets)
        finally:
            log.busy = False
        results = targets or [made]
        for tape in () if log.unobserved else log.observers:
            for result in results:
                tape.note(signature, operands, scalars, result)
        if log.eager:
            evaluate(results)
    return results[0]


def record_usual(
    signature: Signature, first: Storage, second: Storage | None, scalars: tuple[Any, ...], writes: bool = False
) -> Storage:
    """`record` for one or two operands, of which it may write to the first. It leaves all but the usual case to that.

    Nearly every operation of a program passes through here, so it is written out flat. A program that is bound by its
    Python took a tenth longer without it.
    """
    frame, placed = _getframe(2), first.device
    if second is not None and second.device is not placed and second.device is not None:
        placed = second.device if placed is None else common_device((first, second))
    site = (code, frame.f_lasti) if (code := frame.f_code) is log.program else log.site_from(frame)
    with lock:
        if (
            (scoped_config() or scope.process) is log.config
            and (placed or log.default) is log.device
            and len(records := log.records) < log.limit
            and not (log.busy or log.observers)
            and (not writes or (first.data is None and first.facts is None))
        ):
            try:
                log.busy, committed = True, first.committed
                slot = first.slot if first.slot >= 0 else log.enter(first, True)
                if second is None:
                    entry: Entry = signature, slot
                else:
                    entry = signature, slot, second.slot if second.slot >= 0 else log.enter(second, True)
                    committed = committed or second.committed
                if writes:
                    records.append((entry, nobody, scalars, site))
                else:
                    first = _new(Storage)
                    first.data = first.facts = None
                    first.device, first.committed, first.slot = (
                        placed or log.uncommitted_device,
                        committed,
                        len(records),
                    )
                    records.append((entry, ref(first), scalars, site))
            finally:
                log.busy = False
            if log.eager:
                evaluate([first])
            return first
    return record(signature, (first,) if second is None else (first, second), scalars, (0,) * writes)


def record_write(signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...] = ()) -> None:
    """Add a write to the first operand."""
    record(signature, operands, scalars, (0,))


def record_call(signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...] = ()) -> None:
    """Add a launch of a user's kernel or a library's routine."""
    assert signature.call is not None
    record(signature, operands, scalars, signature.call.written)


def _replaces(write: Signature, data: Data) -> bool:
    whole = len(write.args) == 1 and write.out.contiguous and write.out.nbytes == data.whole.nbytes
    return whole and write.call is None and type(data) is not Lent


def may_wait_on(device: Device) -> bool:
    """Whether an error that this device finds may wait for the next read, so that the host need not wait for it now.

    On the CPU a check is cheap. On a GPU the error may wait only if no handler is there to catch it at the call.
    Inside `jit` and `deferred`, the program has asked for its work to run as a whole.
    """
    if (tracer := log.tracer) is not None and tracer.is_mine() and has_handler(tracer.frame):
        tracer.refuse("it could catch an error that depends on an array's values")
        return False
    if (config := get_config()).execution_mode != "auto":
        return config.execution_mode == "deferred"
    return not (config.debug or device.backend.host_memory or has_handler())


def may_raise_later(operands: Iterable[Storage]) -> bool:
    """The same, of the device that would run an operation on these."""
    with lock:
        return may_wait_on(device_of(common_device(operands), get_config()))


def watch(
    error_flag: Storage, handler: Callable[[Any, SourceLine], Exception | None], poisoned: Storage | None
) -> None:
    """Test a one-element storage, now or once it is computed. If that fails, `poisoned` has no right value."""
    line = SourceLine.at(caller())
    with lock:
        log.unrepeatable += 1
        slot = None if poisoned is None else log.last_write(poisoned) if poisoned.slot >= 0 else log.enter(poisoned)
        if error_flag.slot < 0:
            log.enter(error_flag)
        log.checks.append(Check(error_flag, lambda value: handler(value, line), slot, threading.current_thread()))
        if log.eager or not may_raise_later((error_flag,)):
            raise_deferred_errors()


def bound_held_inputs(nbytes: int) -> None:
    """Call it when new data comes in. The log must not keep without limit what the program has dropped."""
    global _adopted_bytes
    _adopted_bytes += nbytes
    if _adopted_bytes > _HELD_BYTES // 4 and log.tracer is None:
        with lock:
            _adopted_bytes, reachable = 0, log.reachable()
            if sum(data.whole.nbytes for slot, data in log.inputs.items() if slot not in reachable) > _HELD_BYTES:
                flush()


def adopt(host: NDArray[Any], whole: View) -> Storage:
    """A storage that owns this contiguous array. Nothing else may write to it."""
    bound_held_inputs(host.nbytes)
    storage = Storage(Data(whole, host))
    if log.tracer is None or not log.tracer.is_mine() or not whole.size:
        return storage
    log.tracer.constants.append(storage)  # The function gets a copy, so that each replay finds it unchanged.
    return record(elementwise(COPY, [Arg.array(whole)], [whole.dtype], whole.shape, whole.dtype), (storage,))


def evaluate(storages: Iterable[Storage]) -> None:
    wanted = list(storages)
    with lock:
        if not all(map(_data, wanted)):
            flush(wanted)
            if pending.errors and any(isinstance(error, MemoryError) for error in pending.errors.values()):
                pending.raise_known()
        for storage in wanted:
            if storage.data is not None and storage.data.error is not None:
                storage.data.check()


def synchronize() -> None:
    """Run what has been recorded and wait for it. Errors that a device found are raised here."""
    with lock:
        if readers:
            resolve_readers()
        flush()
        for device in opened.values():
            order = device.residency.order
            try:
                with device.backend.active():
                    try:  # noqa: SIM105
                        order.clock.configure(get_config())  # and the back end, for its timeouts
                    except ConfigError:  # An operation that uses this device raises it.
                        pass
                    if order.latest:
                        order.catch_up()
                    device.residency.pool.trim()
                    if order.clock.has_unread:
                        order.clock.read()
            except DeviceLostError:
                if device is device_for(get_config()):  # A program that has moved on to another is not held up.
                    raise
        pending.raise_first()


def release_memory() -> None:
    """Give the drivers back all memory that no array needs: idle blocks, and those that graphs keep."""
    with lock:
        for device in opened.values():
            with contextlib.suppress(DeviceLostError), device.backend.active():
                device.residency.release()


def raise_deferred_errors() -> None:
    """Like `synchronize`, but it runs nothing unless some test is still to be made."""
    with lock:
        if log.checks:
            flush()
        pending.raise_first()


def target(operands: Iterable[Storage], in_float64: bool = False) -> Target:
    """Of the device that would run an operation on these. A GPU with no float64 leaves work in that to the CPU."""
    with lock:
        device = device_of(common_device(operands), config := get_config())
        return (host(config) if in_float64 and not device.backend.info.computes("float64") else device).backend.target


def awaits_the_cpu(storage: Storage) -> bool:
    """Whether it is still to be computed, in a GPU's log that the CPU would take over as it stands."""
    with lock:
        if storage.data is not None or log.device is None or log.device.backend.info.computes("float64"):
            return False
        log.unrepeatable += 1  # The answer is not in a cached trace's key.
        return get_config().host_fallback != "raise" and is_much_float64([record[0][0] for record in log.records])


def has_ample_room(storage: Storage) -> bool:
    """Whether the storage, whole, takes a small part of its device's budget."""
    with lock:
        budget = device_of(storage.device, get_config()).residency.pool.budget
        return log.whole(storage).nbytes <= budget // 8


def require_room(what: str, nbytes: int) -> None:
    """Refuse at once an array that neither the device nor the host could ever hold."""
    if nbytes > SURELY_FITS:
        with lock:
            residency = device_for(get_config()).residency
            if nbytes > max(residency.pool.budget, residency.host_capacity):
                raise residency.out_of_memory(f"{what} at {SourceLine.at(caller())}", nbytes)
