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

from fuseline.config import Config, get_config
from fuseline.errors import ConfigError, DeviceLostError
from fuseline.graph.ir.entries import Entry, cut_point
from fuseline.graph.ir.signature import Arg, Signature, elementwise
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops.table import COPY
from fuseline.runtime.device import Device, device_for, opened
from fuseline.runtime.launch.streams import chosen_lane
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.facts import forget, resolve_readers
from fuseline.runtime.log.flush import flush, flush_all
from fuseline.runtime.log.records import Check, SourceLine, caller, lock, log, nobody, reentered
from fuseline.runtime.memory.placement import device_of, home_of
from fuseline.runtime.memory.storage import Data, Lent, Storage, epochs

_HELD_BYTES = 256 << 20  # of host data that only the log keeps alive
_LONGEST_TRACE = 1 << 16
SURELY_FITS = 1 << 28
_getframe, _new, _data, _first = sys._getframe, object.__new__, attrgetter("data"), itemgetter(0)
_adopted_bytes = 0


@lru_cache(maxsize=8)
def _cut_point(signatures: tuple[Signature, ...]) -> int:
    return cut_point([(signature,) for signature in signatures])


def make_room(config: Config, home: Device | None) -> None:
    if log.busy:
        raise reentered()
    if config is not log.config or (home or log.default) is not log.device:
        # If a device is missing or refuses the settings, say so now, before the log depends on it.
        default, device = device_for(config), device_of(home, config)
        if config != log.config or device is not log.device:
            with device.backend.active():
                device.residency.configure(config)
            if device is not log.device:
                with contextlib.suppress(DeviceLostError):  # Its arrays say so when they are read.
                    flush_all()
            elif config != log.config:
                flush()
        log.default, log.device, log.loose_home = default, device, None if default.backend.host_memory else default
    if chosen_lane.get() is not log.lane:  # Entering a lane makes a new Config, which is what leads here.
        flush()
        log.lane = chosen_lane.get()
    if log.tracer is not None and config is not log.tracer.config:
        log.tracer.flushed()
    log.config, log.eager = (
        config,
        config.execution_mode != "deferred" and (config.debug or config.execution_mode != "auto"),
    )
    if log.tracer is not None and not (log.tracer.refusal or log.tracer.disturbed):
        log.limit, log.limit_is_final = _LONGEST_TRACE, True
    if len(log.records) >= log.limit and not log.limit_is_final:
        own = tuple(map(_first, map(_first, log.records[log.carried :])))  # Recipes are no part of a loop's period.
        log.limit, log.limit_is_final = log.carried + _cut_point(own), True
    if len(log.records) >= log.limit:
        flush()


def record(signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...] = ()) -> Storage:
    """Add an operation that makes a new storage. `home_of` is inlined, for speed."""
    site = log.site_from(_getframe(2))
    config, home, firm = get_config(), None, False
    for operand in operands:
        if operand.home is not None:
            home, firm = (
                operand.home if home is None or home is operand.home else home_of(operands),
                firm or operand.firm,
            )
    with lock:
        if (
            config is not log.config
            or (home or log.default) is not log.device
            or len(log.records) >= log.limit
            or log.busy
        ):
            make_room(config, home)
        try:
            log.busy = True
            entry: tuple[Any, ...] = (signature,)
            for operand in operands:
                entry += (operand.slot if operand.slot >= 0 else log.enter(operand),)
            storage = _new(Storage)
            storage.data, storage.slot, storage.facts = None, len(log.records), None
            storage.home, storage.firm = home or log.loose_home, firm
            log.records.append((entry, ref(storage), scalars, site))
        finally:
            log.busy = False
        for tape in log.tapes:
            tape.note(signature, operands, scalars, storage)
        if log.eager:
            evaluate([storage])
    return storage


def record_short(signature: Signature, first: Storage, second: Storage | None, scalars: tuple[Any, ...]) -> Storage:
    """`record` for one or two operands. This is the hot path, and it leaves all but the usual case to that."""
    frame, home = _getframe(2), first.home
    if second is not None and second.home is not home and second.home is not None:
        home = home_of((first, second))
    site = (code, frame.f_lasti) if (code := frame.f_code) is log.program else log.site_from(frame)
    with lock:
        if (
            get_config() is log.config
            and (home or log.default) is log.device
            and len(log.records) < log.limit
            and not (log.busy or log.tapes)
        ):
            try:
                log.busy, storage = True, _new(Storage)
                slot = first.slot if first.slot >= 0 else log.enter(first)
                if second is None:
                    entry: Entry = (signature, slot)
                    storage.firm = first.firm
                else:
                    entry = (signature, slot, second.slot if second.slot >= 0 else log.enter(second))
                    storage.firm = first.firm or second.firm
                storage.data = storage.facts = None
                storage.home, storage.slot = home or log.loose_home, len(log.records)
                log.records.append((entry, ref(storage), scalars, site))
            finally:
                log.busy = False
            if log.eager:
                evaluate([storage])
            return storage
    return record(signature, (first,) if second is None else (first, second), scalars)


def _record_in_place(
    signature: Signature,
    operands: Sequence[Storage],
    written: Sequence[int],
    scalars: tuple[Any, ...],
    home: Device | None,
) -> None:
    site, config = log.site_from(_getframe(2)), get_config()
    with lock:
        for place in written:
            if operands[place].facts is not None:
                forget(operands[place])
        if (
            config is not log.config
            or (home or log.default) is not log.device
            or len(log.records) >= log.limit
            or log.busy
        ):
            make_room(config, home)
        entry: tuple[Any, ...] = (signature,)
        epochs.current.open = False
        before: list[tuple[Storage, Data | None]] = []
        for place in written:
            before.append((target := operands[place], data := target.data))
            if data and data.error is not None and _replaces(signature, data) and target not in operands[1:]:
                target.data, target.slot = Data(data.whole, None), -1  # Nothing reads what was lost.
        try:
            log.busy = True
            for operand in operands:
                entry += (operand.slot if operand.slot >= 0 else log.enter(operand),)
            for target, _ in before:
                target.data = None
            log.records.append((entry, nobody, scalars, site))
        except BaseException:  # Ctrl-C may come on either side of the append.
            if not log.records or log.records[-1][0] is not entry:
                for target, data in before:
                    target.data = data
            raise
        finally:
            log.busy = False
        for tape in log.tapes:
            for target, _ in before:
                tape.note(signature, operands, scalars, target)
        if log.eager:
            evaluate([target for target, _ in before])


def record_write(signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...] = ()) -> None:
    """Add a write to the first operand. A target that is still to be computed has no data to part from."""
    target, source = operands[0], operands[-1]
    if type(target) is Storage and len(operands) < 3 and (home := target.home) is source.home:
        site = log.site_from(_getframe(2))
        with lock:
            if (
                get_config() is log.config
                and (home or log.default) is log.device
                and len(log.records) < log.limit
                and not (log.busy or log.tapes or log.eager)
                and (target.data is None and target.facts is None)
                and target.slot >= 0 <= source.slot
            ):
                try:
                    log.busy = True
                    entry = (signature, target.slot, source.slot) if len(operands) == 2 else (signature, target.slot)
                    log.records.append((entry, nobody, scalars, site))
                finally:
                    log.busy = False
                return
    _record_in_place(signature, operands, (0,), scalars, home_of(operands))


def record_call(
    signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...], home: Device | None
) -> None:
    """Add a launch of a user's kernel. `home` is that of the operands."""
    assert signature.call is not None
    _record_in_place(signature, operands, signature.call.written, scalars, home)


def _replaces(write: Signature, data: Data) -> bool:
    whole = len(write.args) == 1 and write.out.contiguous and write.out.nbytes == data.whole.nbytes
    return whole and write.call is None and type(data) is not Lent


def watch(evidence: Storage, judge: Callable[[Any, SourceLine], Exception | None], suspect: Storage | None) -> None:
    """Test a one-element storage once it is computed. If that fails, `suspect` has no right value."""
    line = SourceLine.at(caller())
    with lock:
        log.unrepeatable += 1
        slot = None if suspect is None else suspect.slot if suspect.slot >= 0 else log.enter(suspect)
        if evidence.slot < 0:
            log.enter(evidence)
        log.checks.append(Check(evidence, lambda value: judge(value, line), slot, threading.current_thread()))
        if log.eager:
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
            if storage.data is not None:
                storage.data.check()


def synchronize() -> None:
    """Run what has been recorded and wait for it. Errors that a device found are raised here."""
    with lock:
        resolve_readers()
        flush()
        for device in opened.values():
            try:
                with device.backend.active():
                    with contextlib.suppress(ConfigError):  # An operation that uses this device raises it.
                        device.residency.order.clock.configure(get_config())  # and the back end, for its timeouts
                    device.residency.order.drain()
                    device.residency.pool.trim()
                    device.residency.order.clock.read()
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


def target(operands: Iterable[Storage]) -> Target:
    """Of the device that would run an operation on these."""
    with lock:
        return device_of(home_of(operands), get_config()).backend.target


def has_ample_room(storage: Storage) -> bool:
    """Whether the storage, whole, takes a small part of its device's budget."""
    with lock:
        budget = device_of(storage.home, get_config()).residency.pool.budget
        return log.whole(storage).nbytes <= budget // 8


def require_room(what: str, nbytes: int) -> None:
    """Refuse at once an array that neither the device nor the host could ever hold."""
    if nbytes > SURELY_FITS:
        with lock:
            residency = device_for(get_config()).residency
            if nbytes > max(residency.pool.budget, residency.host_capacity):
                raise residency.out_of_memory(f"{what} at {SourceLine.at(caller())}", nbytes)
