"""One run of a region whose arrays are on a GPU: what its native code asks for, and the arrays that Python gets."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fuseline.arrays.access import address_of
from fuseline.arrays.array import viewed
from fuseline.config import get_config
from fuseline.graph.ir.view import LoopVariant, View
from fuseline.loops.kernels import Kernels
from fuseline.loops.model.code import REFUSED
from fuseline.loops.model.offload import WORKSPACE, Word
from fuseline.loops.residents import Residents
from fuseline.loops.running_ahead import Launched, Read, Requests
from fuseline.loops.session import Layout, Session
from fuseline.profiling.counters import counters
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.facts import resolve_readers
from fuseline.runtime.log.flush import flush
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.stepping import steps

_TURN_SECONDS = 1e-4  # for a waiting thread to wake and take the lock, which is not handed over in turn


def _table(kernels: Kernels) -> Any:
    backend, table = kernels.backend, (ctypes.c_uint64 * (Word.FUNCTIONS + len(kernels.loaded)))()
    if (driver := backend.native_calls()) is not None:
        table[: Word.STREAM] = list(driver)
        table[Word.FUNCTIONS :] = [backend.native_handle(each.program) for each in kernels.loaded]
    return table


class DeviceSession(Session):
    """It has the runtime's lock whenever native code runs, so that nothing moves an array meanwhile."""

    _residents: Residents
    _requests: Requests

    def __init__(self, kernels: Kernels, layout: Layout, region: int, release: int) -> None:
        super().__init__(layout, region, release)
        self._kernels, self._backend, self._request = kernels, kernels.backend, layout.slots["request"]
        self._table = _table(kernels)
        self._native, self.run = self.run, partial(DeviceSession._run, self)
        self.table = ctypes.addressof(self._table)
        self._makers: dict[Sequence[int], Callable[..., Any]] = {}
        self._views: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._is_held = self._is_begun = False
        self._interruption: BaseException | None = None
        self._workspace: Any = None
        self._behind: Any = None  # the fence from the last time that other code ran

    def _hold(self) -> bool:
        """Take the lock, and run what the log has. False if Python is to go on."""
        lock.acquire()
        self._is_held = True
        if log.busy or log.tracer is not None or log.observers or not self._kernels.is_in_use(config := get_config()):
            return False
        resolve_readers()
        flush()
        pending.settle(config)
        with self._backend.active():
            self._kernels.device.residency.configure(config)
        return not pending.errors

    def _let_go(self) -> None:
        if self._is_held:
            try:
                if self._is_begun:
                    counters.launches, self._table[Word.LAUNCHES] = counters.launches + self._table[Word.LAUNCHES], 0
                    with self._backend.active():
                        self._requests.settle()
                        self._residents.give_back()
            finally:
                self._is_held = False
                lock.release()

    def _run(self) -> None:
        self.ints[0] = REFUSED
        if not self._hold():
            return
        self._residents = Residents(self._kernels.device, get_config())
        self._requests, self._is_begun = Requests(self._kernels, self._residents), True
        with self._backend.active():
            try:
                self._workspace = self._residents.new_block(WORKSPACE)
            except MemoryError:
                return
        self._table[Word.WORKSPACE] = self._workspace.start
        if self._table[Word.LAUNCH]:
            self._table[Word.STREAM] = self._backend.native_handle(self._residents.stream)
        self._native()
        if self.ints[0] != REFUSED:
            steps.note_large_work()
        if self._interruption is not None:
            raise self._interruption

    def end(self) -> None:
        try:
            self._let_go()
        finally:
            super().end()
            vars(self).pop("_residents", None)
            vars(self).pop("_requests", None)
            self._is_begun, self._workspace, self._behind, self._interruption = False, None, None, None
            self._makers.clear()
            self._views.clear()

    def before(self) -> None:
        with self._backend.active():
            self._requests.forget()
        self._pause()

    def _pause(self) -> None:
        """The device may be one spell behind, so that it has work meanwhile, and Ctrl-C need not wait long."""
        super().before()
        with self._backend.active():
            if self._behind is not None:
                self._backend.finish(self._behind.event)
            self._behind = self._residents.fence()
        self._let_go()

    def poll(self) -> None:
        self._pause()
        try:
            if threading.active_count() > 1:
                time.sleep(_TURN_SECONDS)
        finally:
            self.after()

    def after(self) -> None:
        self.ints[stale := self.layout.slots["stale"]], was_stale = 1, self.ints[self.layout.slots["stale"]]
        if self._hold():
            with self._backend.active():
                self.ints[stale] = was_stale or not self._residents.take_again()
        super().after()

    def _quietly(self, method: Callable[..., Any], *args: Any) -> Any:
        """Native code drops the error, and leaves the statement to Python. But Ctrl-C would not come again."""
        try:
            with self._backend.active():
                self._requests.forget()
                return method(*args)
        except BaseException as error:
            self._interruption = None if isinstance(error, MemoryError) else error
            raise

    # What native code asks for

    def maker(self, order: Sequence[int]) -> Callable[..., Any]:
        return self._makers.setdefault(order, lambda *args: self._quietly(self._residents.make, order, *args))

    def take(self) -> Any:
        return self._quietly(self._residents.take, self.objects[self._request], bool(self.ints[self._request + 1]))

    def note_failed_round(self) -> None:
        self._kernels.has_failed_a_round = True

    def launch(self) -> None:
        number, groups, first = self.ints[self._request : self._request + 3]
        words = bytes(self._bytes[8 * first : 8 * first + self._kernels.loaded[number].words.size])
        with self._backend.active():
            self._requests.launch(Launched(number, groups, words))

    def download(self) -> None:
        address, nbytes, first = self.ints[self._request : self._request + 3]
        with self._backend.active():
            self._requests.read(Read(address, nbytes), np.frombuffer(self._bytes, np.uint8, nbytes, 8 * first))
            if self._table[Word.LAUNCH]:  # Native code has made launches that they know nothing of.
                self._requests.forget()

    def array(self, owner: Any, layout: tuple[Any, ...] | None, finish: Callable[[Any], Any] | None = None) -> Any:
        holder, given = owner.base, self._residents.shown(owner)
        if not layout:
            return given if holder.real is None else (finish or self.as_given)(given)
        address, shape, strides, dtype = layout
        offset = address - holder.block.start if 0 not in shape else 0
        if holder.real is not None:
            return super().array(
                holder.real, (address_of(holder.block.host) + offset, *layout[1:]), finish or self.as_given
            )
        if (
            found := self._views.get(key := (id(given._storage), given._writeable, *layout))
        ) is None or found.shape != shape:
            view = View.of(offset // dtype.itemsize, shape, strides, dtype)
            found = self._views[key] = viewed(given, view.as_loop_variant(LoopVariant.MOVING) if view.offset else view)
        return found
