"""The arrays that a region has on a GPU while it runs, and the phantoms by which native code knows them.

The region *takes* an array, and *gives back* all of them before any other code runs. One of our arrays is worked on in
its own block of the device's memory. Memory on the host, which others may hold, gets a *mirror* there, and only the
elements that have changed are written back, since another thread may be writing to the rest.
"""

from __future__ import annotations

import math
from bisect import bisect_right, insort
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary, ref

import numpy as np

from fuseline.arrays.access import address_of, owner_of
from fuseline.arrays.array import ndarray, wrap
from fuseline.arrays.host import is_shared, lend
from fuseline.backends.protocol import Memory
from fuseline.config import Config
from fuseline.graph.ir.orders import inverse
from fuseline.graph.ir.view import View
from fuseline.loops.forms.objects import is_native_array
from fuseline.loops.model.offload import phantom
from fuseline.profiling.counters import counters
from fuseline.runtime.device import Device
from fuseline.runtime.log import recorder
from fuseline.runtime.log.flush import flush_all
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.pool import Buffer, size_class
from fuseline.runtime.memory.storage import Data, Storage, Zeros, epochs

_LARGEST = 1 << 31  # bytes of a block, so that indices take 32 bits
_SMALL_OWNER = 1 << 20  # bytes; a view of such an array has all of it mirrored, so that other views can share that


class Block:
    """Memory on the device. It is an array's own, a mirror, or with neither the region's alone."""

    def __init__(self, buffer: Buffer, storage: Storage | None = None, host: Any = None) -> None:
        self.buffer, self.storage, self.host = buffer, storage, host
        self.start, self.nbytes = buffer.memory.handle, buffer.memory.nbytes
        self.known: Any = None  # what the host's words were when the device last had the same
        self.is_written = False


class Holder:
    """A phantom's base. `given` is what the program knows it as. If it is mirrored, `real` is that as a real array."""

    def __init__(self, block: Block, given: Any = None, real: Any = None, order: Sequence[int] = ()) -> None:
        self.block, self.given, self.real = block, given, real
        self.order = order  # of the axes of an array that the region made, from slowest to fastest
        self.mark: Any = None


class _Span:
    def __init__(self, real: Any, low: int, high: int, width: int) -> None:
        self.real = real
        self.__array_interface__ = {
            "data": (low, False),
            "shape": ((high - low) // width,),
            "typestr": f"u{width}",
            "version": 3,
        }


class Residents:
    """Its user holds the runtime's lock, and has the back end active."""

    def __init__(self, device: Device, config: Config) -> None:
        self._device, self._config, self._residency, self._order = (
            device,
            config,
            device.residency,
            device.residency.order,
        )
        self.stream = self._order.of_stream_set(None)
        self._alive: WeakValueDictionary[int, Block] = WeakValueDictionary()
        self._taken: dict[object, Block] = {}  # by the storage, or by the host's address
        self._used: list[Memory] = []  # since the last fence
        self._starts: list[int] = []
        self._memories: dict[int, Memory] = {}

    def locate(self, address: int) -> tuple[Memory, int]:
        """Its block, and the byte there. An array with no elements may have any address."""
        start = self._starts[max(bisect_right(self._starts, address) - 1, 0)]
        return (memory := self._memories[start]), address - start if 0 <= address - start < memory.nbytes else 0

    def block_at(self, address: int) -> Block | None:
        return next((x for x in self._alive.values() if x.start <= address < x.start + x.nbytes), None)

    def fence(self) -> Any:
        """Let the runtime know of the kernels so far."""
        fence = self._order.after(self.stream, self._used)
        self._used = [block.buffer.memory for block in self._alive.values()]
        return fence

    def _keep(self, block: Block) -> Block:
        memory = block.buffer.memory
        self._order.before(self.stream, (memory,))
        if block.start not in self._memories:
            insort(self._starts, block.start)
        self._alive[id(block)], self._memories[block.start] = block, memory
        self._used.append(memory)
        return block

    def _fits(self, nbytes: int) -> bool:
        return size_class(nbytes) < min(_LARGEST, self._device.backend.target.largest_block)

    def new_block(self, nbytes: int, host: Any = None) -> Block:
        self.fence()
        self._residency.pool.collect()
        if not self._fits(nbytes) or (buffer := self._residency.obtain(size_class(nbytes), ())) is None:
            raise MemoryError
        return self._keep(Block(buffer, None, host))

    def make(self, order: Sequence[int], shape: Sequence[int], dtype: Any) -> Any:
        """The shape's first extent is the room that is wanted. Native code puts the array's own in the strides."""
        view = View.dense(shape, dtype)
        return phantom(Holder(block := self.new_block(view.nbytes), order=order), block.start, view)

    def take(self, array: Any, is_written: bool) -> Any:
        """Its phantom, or None if native code cannot have it."""
        if not is_native_array(array):
            return None
        if type(array) is not ndarray or is_shared(array) or not array.size:
            return self._mirrored(array, lend(array) if type(array) is ndarray else array, is_written)
        storage, view = array._storage, array._view
        if (block := self._taken.get(storage)) is None:
            self.fence()
            if (buffer := self._own_buffer(storage)) is None:
                return None
            block = self._claim(self._keep(Block(buffer, storage)))
        return phantom(Holder(block, array), block.start, view, array._writeable)

    def _own_buffer(self, storage: Storage) -> Buffer | None:
        if type(storage) is not Storage or (storage.committed and storage.device is not self._device):
            return None
        if type(storage.data) is Zeros:  # The log takes a fill in their place.
            recorder.room_for([storage])
            log.enter(storage)
        if storage.slot >= 0:
            flush_all()
        if (data := storage.data) is None or data.error is not None or not self._fits(data.whole.nbytes):
            return None
        buffer = self._residency.bring(data, ())
        return buffer if type(buffer) is Buffer and buffer.memory.host is None else None

    def _claim(self, block: Block) -> Block:
        """The block has the storage's only values, and nothing may spill it."""
        storage = block.storage
        assert storage is not None and storage.data is not None
        storage.data.host = storage.data.spilled = storage.facts = None
        storage.device = storage.device if storage.committed else self._device
        epochs.end()
        self._residency.pool.holders.pop(block.buffer.memory, None)
        self._taken[storage] = block
        return block

    def _mirrors_over(self, low: int, high: int) -> list[tuple[int, Block]]:
        """Those that have any of the host's bytes between these addresses, each with its own address."""
        mirrors = [(start, x) for start, x in self._taken.items() if isinstance(start, int)]
        return [(start, x) for start, x in mirrors if start < high and low < start + x.host.nbytes]

    def _mirrored(self, given: Any, real: Any, is_written: bool) -> Any:
        low, high = np.lib.array_utils.byte_bounds(real) if real.size else (0, 0)
        met = self._mirrors_over(low, high)
        start, block = met[0] if met else self._new_mirror(real, low, high)
        offset = address_of(real) - start if real.size else 0
        if len(met) > 1 or low < start or high > start + block.host.nbytes or offset % real.itemsize:
            return None
        block.is_written |= is_written and bool(real.size)
        view = View.of(
            offset // real.itemsize, real.shape, [step // real.itemsize for step in real.strides], real.dtype
        )
        return phantom(Holder(block, given, real), block.start, view, real.flags.writeable)

    def _new_mirror(self, real: Any, low: int, high: int) -> tuple[int, Block]:
        if not real.size:
            return 0, self.new_block(0, np.empty(0, np.uint8))
        first, last = np.lib.array_utils.byte_bounds(owner_of(real))
        is_free = not self._mirrors_over(first, last)
        if is_free and first <= low and high <= last and last - first <= max(4 * (high - low), _SMALL_OWNER):
            low, high = first, last
        host = np.asarray(_Span(real, low, high, math.gcd(real.itemsize, 8, low, high)))
        self._taken[low] = block = self.new_block(host.nbytes, host)
        self._upload(block)
        return low, block

    def _upload(self, block: Block) -> None:
        block.known, memory = block.host.copy(), block.buffer.memory
        self._residency.transfers.upload(block.known, memory, self._config)
        self._order.before(self.stream, (memory,))
        counters.bytes_to_device += block.known.nbytes

    def shown(self, owner: Any) -> Any:
        """The array that the program knows a phantom as. One that the region made becomes ours."""
        holder = owner.base
        if holder.given is None:
            block, whole = holder.block, View.dense([owner.strides[axis] for axis in holder.order], owner.dtype)
            view = whole.transposed(inverse(holder.order))
            block.storage = Storage(Data.computed(whole, block.buffer))
            holder.given, holder.mark = wrap(block.storage, view), ref(owner)  # Native code reuses none with a mark.
            self._claim(block)
        return holder.given

    def give_back(self) -> None:
        self.fence()
        taken, self._taken = self._taken, {}
        for block in taken.values():
            if block.storage is not None and (data := block.storage.data) is not None:
                data.hold(block.buffer)
            elif block.is_written:
                self._residency.transfers.download(
                    block.buffer.memory, 0, now := np.empty_like(block.known), self._config
                )
                if (changed := now != block.known).any():  # If none has, the memory may be read-only.
                    np.copyto(block.host, now, where=changed)
                block.known = now
                counters.bytes_to_host += now.nbytes

    def take_again(self) -> bool:
        """After other code has run, and the log has been flushed. False if an array is no longer where it was."""
        blocks = list(self._alive.values())
        if self._order.of_stream_set(None) is not self.stream:
            self._used, self._alive, self.stream = [], WeakValueDictionary(), self._order.of_stream_set(None)
            return False
        if any(block.storage is not None and block.storage.slot >= 0 for block in blocks):
            flush_all()
        self._order.before(self.stream, self._used)
        for block in blocks:
            if (storage := block.storage) is not None:
                if type(storage) is not Storage or storage.data is None or storage.data.buffer is not block.buffer:
                    return False
                self._claim(block)
            elif block.known is not None:
                self._taken[address_of(block.host)] = block
                if not np.array_equal(block.host, block.known):
                    self._upload(block)
        return True
