"""How memory crosses between our arrays and real ones. It is shared, never copied, so there is only one of it.

Going out, an array is lent: the real array views the storage's own host memory, and holds a lease on it. Coming in, a
real array is adopted if nothing else can reach its memory, and shared if something can. `runtime/memory/sharing` keeps
work on shared memory in program order, and makes it lazy again once the others have let go.
"""

import gc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from sys import _getframe, getrefcount
from typing import Any
from weakref import getweakrefcount, ref

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.access import SOLE, HostAccess, address_of, on_foreign_memory, owner_of, view_in
from fuseline.arrays.array import (
    Lazy,
    adopt,
    from_own_class,
    known_storage,
    ndarray,
    on_host,
    storage_of,
    supported,
    to_numpy,
    view_of,
    viewed,
    wrap,
)
from fuseline.arrays.containers import mapped, rebuilt
from fuseline.arrays.direct import from_one, own
from fuseline.arrays.escapes import stays_in_arithmetic
from fuseline.arrays.kinds import INERT, SCALARS, namesakes
from fuseline.config import get_config
from fuseline.graph.ir.view import View
from fuseline.packages import OUR_PACKAGES
from fuseline.runtime.log import reading
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.device_sharing import device_pin
from fuseline.runtime.memory.sharing import Foreign, Lease, host_pin
from fuseline.runtime.memory.storage import epochs
from fuseline.runtime.stepping import steps

# The modules, by the start of their names, that only pass a call on.
_PASSING_ON = "_ dispatch core.ufuncs core.elementwise indexing.subscripts indexing.flat"
_DISPATCHERS = (__name__, "fuseline.arrays.trace_cache", *(f"fuseline.numpy.{name}" for name in _PASSING_ON.split()))
_LONGEST_NESTED = 16  # items of a result, among which tuples are looked into
_ONE_HOLDER = 2  # what `getrefcount` says of an item or an attribute that nothing else refers to


class Loan:
    """NumPy keeps this in the base of a lent array, and so of every view of that."""

    __slots__ = ("__array_struct__", "array", "held")

    def __init__(self, array: Lazy, host: NDArray[Any], held: object) -> None:
        self.__array_struct__, self.array, self.held = host.__array_struct__, array, held


def _lease_of(holder: Any) -> Lease:
    if (lease := holder.lease()) is None:
        holder.lease = ref(lease := Lease())
    return lease  # type: ignore[no-any-return]


def _on_loan(array: Lazy, host: NDArray[Any], held: object) -> NDArray[Any]:
    real = np.asarray(Loan(array, host, held))
    if real.dtype.type is not host.dtype.type:
        real = real.view(host.dtype)  # The protocol has no name for bfloat16, and one for long and long long.
    if not array._writeable:
        real.flags.writeable = False
    return real


def lend(array: Lazy, for_good: bool = False) -> NDArray[Any]:
    """A real array on this one's memory. `for_good` is for a bare address, whose last use nothing can see.

    Memory that cannot be lent gives a read-only copy.
    """
    access = array._access
    if access is not None and access.storage is None and access.epoch.open and not for_good:
        if access is SOLE:
            access = array._access = HostAccess(epochs.private, array._host, None)
        lease = _lease_of(access)
        if access.storage is None:  # Else another thread has made one meanwhile, and may not have seen the lease.
            return _on_loan(array, array._host, lease)
    storage, view = array._storage, array._view
    if not view.size:
        return _on_loan(array, np.empty(view.shape, view.dtype), None)
    with lock:
        if cannot_be_lent(array):
            (copy := to_numpy(array)).flags.writeable = False
            return copy
        pin = reading.pinned_on_host(storage)
        lease = _lease_of(pin)
        if for_good:
            pin.kept = lease
    return _on_loan(array, view.on(pin.host), (lease, pin))


def is_held_on_a_gpu(array: Lazy) -> bool:
    if array._its_storage is None or (pin := device_pin(array._its_storage)) is None:
        return False
    with lock, pin.device.backend.active():
        pin.device.residency.end_exports()
    return device_pin(array._its_storage) is not None


def cannot_be_lent(array: Lazy) -> bool:
    """Another library holds its memory on a GPU, or a gradient is being taken through it."""
    if log.observers and (storage := known_storage(array)) and any(x.needs_in_log(storage) for x in log.observers):
        return True
    return is_held_on_a_gpu(array)


def is_shared(array: Lazy) -> bool:
    """Whether others hold its memory on the host."""
    if (storage := known_storage(array)) is None:
        return (access := array._access) is not None and access.is_shared()
    return host_pin(storage) is not None


def real_scalar(value: Any) -> Any:
    return to_numpy(value)[()] if type(value) in SCALARS else value


@cache
def _passes_on(module: str) -> bool:
    return module.startswith(_DISPATCHERS)


def _may_be_looked_at(scalar: Lazy) -> bool:
    """Not if a function of ours that is composed of others made this call, or the program only computes with it."""
    frame = _getframe(2)
    while _passes_on((names := frame.f_globals).get("__name__", "")) and frame.f_back:
        frame = frame.f_back
    if stays_in_arithmetic(frame) and view_of(scalar).dtype.kind in "fc":
        return False
    return not OUR_PACKAGES[names.get("__package__")]


def real_on_the_cpu(result: Any) -> Any:
    """A result with NumPy's own scalars, unless lazy ones save a wait for a GPU or keep a graph whole."""
    if type(result) in SCALARS:
        placed = (storage := storage_of(result)).device
        if placed is not None and not placed.backend.host_memory:
            return result
        if steps.is_held and (steps.is_held_here() or log.followers(storage)):  # Each gradient holds the steps.
            return result
        return (
            real_scalar(result) if _may_be_looked_at(result) and get_config().execution_mode != "deferred" else result
        )
    if isinstance(result, tuple) and not SCALARS.isdisjoint(map(type, result)):
        return rebuilt(result, list(map(real_on_the_cpu, result)))
    return result


class Lender:
    """Turns our arrays, scalars and functions into NumPy's own, for one call. One array gives one real array."""

    def __init__(self) -> None:
        self.loans: dict[int, NDArray[Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) is not ndarray:
            return real_scalar(namesakes.get(id(value), value))
        if (real := self.loans.get(id(value))) is None:
            real = self.loans[id(value)] = lend(value)
        return real

    def for_numpy(self, value: Any) -> Any:
        """An argument of one of NumPy's functions."""
        if (kind := type(value)) in INERT:
            return value
        if kind is ndarray:
            return self(value)
        return mapped(value if (own := from_own_class(value)) is None else own, self)


def _fits_a_view(real: NDArray[Any], start: int = 0) -> bool:
    """Several indices of a view that can be written to must not share an element, since threads run in no order."""
    width = real.itemsize
    if not supported(real) or not real.flags.aligned or any(step % width for step in (start, *real.strides)):
        return False
    return real.flags.forc or not real.flags.writeable or view_in(real, real).injective()


def _view_of(array: Lazy, memory: NDArray[Any], real: NDArray[Any]) -> Any:
    """Our view of the array, whose storage has this memory, that lies where the real array does. Else the real one."""
    if not _fits_a_view(real, address_of(real) - address_of(memory)):
        return real
    low, high = (view := view_in(memory, real)).span()
    inside = not real.size or (low >= 0 and high * real.itemsize <= memory.nbytes)
    return viewed(array, view, real.flags.writeable) if inside else real


def _lender(real: NDArray[Any]) -> tuple[Any, bool]:
    """Our array that the real one views, if any, and whether the real one is what that array was lent as."""
    lent: Any = real
    while type(base := lent.base) is np.ndarray:
        lent = base
    if type(base) is tuple and base and type(base[0]) is Loan:
        return base[0].array, lent is real or lent.dtype.type is not real.dtype.type
    # NumPy keeps what it took `__array_struct__` from, and Python wraps the owner of a buffer.
    parts = gc.get_referents(base.obj) if type(base) is memoryview else base if type(base) is tuple else ()
    return next((part for part in parts if type(part) is ndarray), None), lent is real


def is_same_view(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """The stride of an axis of extent 1 means nothing."""
    if (first.shape, first.dtype) != (second.shape, second.dtype) or address_of(first) != address_of(second):
        return False
    return all(a == b or extent == 1 for a, b, extent in zip(first.strides, second.strides, first.shape, strict=True))


def traced_back(real: NDArray[Any]) -> Any:
    """The array that was lent as this one, or our view of it if this is a view. None if this was not lent."""
    array, as_lent = _lender(real)
    if array is None or (array.size and not is_shared(array)):
        return None
    host = on_host(array) if as_lent else None
    if host is not None and (is_same_view(real, host) if real.size else real.shape == host.shape):
        return array
    pin = host_pin(array._storage)
    return None if pin is None or (found := _view_of(array, pin.host, real)) is real else found


def shared(real: NDArray[Any]) -> Any:
    """Our array on a real array's memory, or the real array itself if ours cannot have its dtype or strides."""
    if real.base is not None and (ours := traced_back(real)) is not None:
        return ours
    if not real.size or not _fits_a_view(real):
        return adopt(real.copy()) if supported(real) and not real.size else real
    owner, flags = owner_of(real), real.flags
    if real.size < get_config().min_gpu_elements and real.dtype.kind != "V" and flags.forc and flags.writeable:
        array = own(host := np.asarray(foreign := Foreign(owner, real.__array_interface__)))
        array._access = HostAccess(epochs.private, host, None, foreign)
        return array if real.base is None else from_one(array, host.view())
    array = wrap(
        *on_foreign_memory(address_of(real), view_in(real, real), owner, flags.writeable or owner.flags.owndata)
    )
    array._writeable = flags.writeable
    return array if real.base is None else viewed(array, array._view)


def _adopted(real: NDArray[Any]) -> Any:
    small = real.size < get_config().min_gpu_elements and real.flags.forc and real.dtype.kind != "V"
    return own(real) if small and log.tracer is None else adopt(real)


def _may_be_adopted(real: Any, least: int) -> bool:
    if not (supported(real) and real.size >= least and real.flags.owndata and real.flags.writeable):
        return False
    return not getweakrefcount(real) and (real.flags.forc or _is_dense(view_in(real, real)))


def _is_dense(view: View) -> bool:
    return view.transposed(view.memory_order()).contiguous


def _is_alone(items: list[Any], place: int, least: int) -> bool:
    """The usual case: nothing else holds the item, and it owns its memory or is the only view of all of its owner's."""
    if getrefcount(items[place]) != _ONE_HOLDER:
        return False
    if (real := items[place]).base is None:
        return _may_be_adopted(real, least)
    whole = type(real.base) is np.ndarray and real.nbytes == real.base.nbytes and real.flags.forc
    sole = whole and getrefcount(real.base) == _ONE_HOLDER and not getweakrefcount(real)
    return sole and real.flags.writeable and supported(real) and _may_be_adopted(real.base, least)


def _owners_to_adopt(items: list[Any], least: int) -> set[int]:
    """The ids of the arrays whose memory only these items can reach. No name may hold an item meanwhile."""
    places = [place for place in range(len(items)) if type(items[place]) is np.ndarray]
    owners = [place for place in places if items[place].base is None]
    views = [place for place in places if type(items[place].base) is np.ndarray]
    claims = Counter(id(items[place]) for place in owners)
    claims.update(id(items[place].base) for place in views if getrefcount(items[place]) == _ONE_HOLDER)
    holders = {id(items[place]): getrefcount(items[place]) - 1 for place in owners}
    holders |= {id(items[place].base): getrefcount(items[place].base) - 1 for place in views}
    found = {id(x): x for x in (*[items[place] for place in owners], *[items[place].base for place in views])}
    return {key for key, count in holders.items() if count == claims[key] and _may_be_adopted(found[key], least)}


def receive_all(items: list[Any], least: int) -> None:
    """`received` for each item, in place. Several may view one array."""
    adoptable, wholes = _owners_to_adopt(items, least), dict[int, Any]()
    for place in range(len(items)):
        if type(items[place]) is np.ndarray:
            owner = items[place] if items[place].base is None else items[place].base
            if id(owner) in adoptable and (owner is items[place] or _fits_a_view(items[place])):
                if id(owner) not in wholes:
                    wholes[id(owner)] = _adopted(owner)
                whole = wholes[id(owner)]
                items[place] = whole if owner is items[place] else _view_of(whole, owner, items[place])
            elif (ours := traced_back(items[place])) is not None:
                items[place] = ours
        elif type(items[place]) not in INERT:
            box, items[place] = [items[place]], None
            items[place] = received(box, least)


def _is_sequence(kind: type) -> bool:
    return kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _has_arrays(items: Sequence[Any]) -> bool:
    is_short = len(items) <= _LONGEST_NESTED
    return np.ndarray in map(type, items) or (is_short and any(_has_arrays(x) for x in items if type(x) is tuple))


def received(box: list[Any], least: int = 0) -> Any:
    """What a call gave, with our arrays in place of real ones that were lent or that nothing else can reach.

    The result comes as the one item of a list, so that its references can be counted. A fresh array of fewer than
    `least` elements stays real.
    """
    kind = type(box[0])
    if kind is np.ndarray:
        if _is_alone(box, 0, least):
            return _adopted(box[0])
        if box[0].base is not None:
            receive_all(box, least)
    elif _is_sequence(kind) and getrefcount(box[0]) == _ONE_HOLDER and _has_arrays(box[0]):
        items, box[0] = list(box[0]), rebuilt(box[0], [])
        for place in range(len(items)):
            if type(items[place]) is np.ndarray and _is_alone(items, place, least):
                items[place] = _adopted(items[place])
        if _has_arrays(items):
            receive_all(items, least)
        return rebuilt(box[0], items)
    return box[0]


def call(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call one of NumPy's own functions on our arrays' memory, and give our arrays back."""
    if args and type(args[0]) in SCALARS and getattr(function, "__objclass__", None) is np.ndarray:
        function = getattr(args[0].dtype.type, function.__name__, function)
    lent = Lender().for_numpy
    return received([function(*map(lent, args), **{name: lent(value) for name, value in options.items()})])
