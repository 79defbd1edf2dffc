"""The array, which is a view on a storage, and the scalar whose value is still to be computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.access import DEFERRED, SOLE, HostAccess, located
from fuseline.arrays.flags import Flags
from fuseline.arrays.kinds import OURS, SCALARS, declare_array, running
from fuseline.arrays.passing import seeming_class
from fuseline.errors import ArgumentTypeError
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.packages import is_installed
from fuseline.runtime.log import reading, recorder
from fuseline.runtime.log.facts import Reader
from fuseline.runtime.log.records import lock
from fuseline.runtime.memory import uploads
from fuseline.runtime.memory.storage import Storage

if TYPE_CHECKING:

    def _method(self: Any, /, *args: Any, **options: Any) -> Any: ...


class Lazy:
    """What arrays and lazy scalars share."""

    __slots__ = ("__weakref__", "_access", "_base", "_host", "_its_storage", "_its_view", "_writeable")
    _its_storage: Storage | None  # With an access, these two are None until `_storage` or `_view` is used.
    _its_view: View | None
    _base: Lazy | None
    _writeable: bool
    _access: HostAccess | None
    _host: NDArray[Any]  # only with an access

    __array_priority__: ClassVar[float] = 1.0

    def _locate(self) -> tuple[Storage, View]:
        with lock:
            if self._access is DEFERRED:
                cast(Reader, self._host).resolve()
            if self._its_storage is not None and self._its_view is not None:
                return self._its_storage, self._its_view
            if self._access is SOLE or self._access is None:
                self._access = HostAccess(SOLE.epoch, self._host, None)
            self._its_storage, self._its_view = found = located(self._access, self._host)
        return found

    @property
    def _storage(self) -> Storage:
        return self._its_storage or self._locate()[0]

    @_storage.setter
    def _storage(self, storage: Storage) -> None:
        self._its_view, self._its_storage, self._access = self._view, storage, None

    @property
    def _view(self) -> View:
        return self._its_view or self._locate()[1]

    @_view.setter
    def _view(self, view: View) -> None:
        self._its_storage, self._its_view, self._access = self._storage, view, None

    @property
    def shape(self) -> Shape:
        return (self._its_view or self._host).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = self._view.reshaped(resolve_shape(shape, self._view.size))
        if view is None:
            raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()` to make a copy.")
        self._view = view

    @property
    def dtype(self) -> DType:
        return (self._its_view or self._host).dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        if type(viewing := self.view(dtype)) is not ndarray:
            raise ArgumentTypeError(
                f"an array's dtype cannot be set to {viewing.dtype} in place; use a = a.view(dtype)"
            )
        self._view = viewing._view

    @property
    def ndim(self) -> int:
        return len(self._its_view.shape) if self._its_view else self._host.ndim

    @property
    def size(self) -> int:
        return (self._its_view or self._host).size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        view, strides = self._view, []
        step = int(view.size > 0)
        for extent, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
            strides.append((stride if extent != 1 else step) * view.dtype.itemsize)
            step = stride * extent if extent != 1 else step
        return tuple(strides[::-1])

    @property
    def base(self) -> Lazy | None:
        return self._base

    @property
    def flags(self) -> Flags:
        return Flags(self)

    if TYPE_CHECKING:  # `numpy/_methods.py` supplies these, since they stand on NumPy's functions.
        T: Any
        mT: Any
        real: Any
        imag: Any
        flat: Any
        device: Any
        all = any = argmax = argmin = argpartition = argsort = astype = choose = clip = compress = _method
        conj = conjugate = copy = cumprod = cumsum = diagonal = dot = fill = flatten = item = max = _method
        mean = min = nonzero = partition = prod = put = ravel = repeat = reshape = resize = round = _method
        searchsorted = setflags = sort = squeeze = std = sum = swapaxes = take = to_device = _method
        tobytes = tolist = trace = transpose = var = view = _method

        def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
        def __len__(self) -> int: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __index__(self) -> int: ...
        def __float__(self) -> float: ...
        def __complex__(self) -> complex: ...
        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def __neg__(self) -> Any: ...
        def __add__(self, other: Any) -> Any: ...

        __pos__ = __abs__ = __invert__ = __neg__
        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __add__


_OWN = ("__new__", "__init__", "__array_function__")  # The last must see who called NumPy.


@cache
def _for_either(name: str) -> Any:
    real = getattr(np.ndarray, name)

    @wraps(real)
    def method(self: Any, /, *args: Any, **options: Any) -> Any:
        return (getattr(self, name) if isinstance(self, Lazy) else real.__get__(self))(*args, **options)

    return method


class _ArrayType(type):
    """Real arrays, which other libraries hand to a script, count as arrays too. A script's own subclass is NumPy's."""

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        if bases == (Lazy,):
            return super().__new__(mcs, name, bases, namespace)
        return type(name, tuple(np.ndarray if base is ndarray else base for base in bases), namespace, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return type(instance) is cls or isinstance(instance, np.ndarray)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, np.ndarray)

    def __getattribute__(cls, name: str) -> Any:
        """`np.ndarray.method(x)` takes a real array too, as a subclass's methods often give it."""
        found = type.__getattribute__(cls, name)
        return (
            _for_either(name)
            if type(found) is FunctionType and name not in _OWN and name in vars(np.ndarray)
            else found
        )

    def __getattr__(cls, name: str) -> Any:
        if name not in ("__array_finalize__", "__setstate__"):  # which subclasses call, and only they need
            raise AttributeError(f"type object 'ndarray' has no attribute {name!r}")
        return getattr(np.ndarray, name)

    def __repr__(cls) -> str:
        return repr(np.ndarray) if running.script else type.__repr__(cls)

    def __getitem__(cls, parameters: Any) -> Any:
        return np.ndarray[parameters]


class ndarray(Lazy, metaclass=_ArrayType):
    """An array with NumPy's meaning, whose values are computed when they are read."""

    __slots__ = ()
    __module__ = "fuseline.numpy"
    __hash__: ClassVar[None] = None  # type: ignore[assignment]
    __class__ = property(seeming_class)  # type: ignore[assignment, unused-ignore]

    def __new__(cls, *args: Any, **options: Any) -> Any:
        args = tuple(np.asarray(arg) if type(arg) is ndarray and place == 2 else arg for place, arg in enumerate(args))
        if type(options.get("buffer")) is ndarray:
            options["buffer"] = np.asarray(options["buffer"])
        if cls is not ndarray:
            return np.ndarray.__new__(cls, *args, **options)  # type: ignore[type-var]
        made = np.ndarray(*args, **options)
        return adopt(made) if made.base is None and supported(made) else made

    def __len__(self) -> int:
        if not (shape := (self._its_view or self._host).shape):
            raise ArgumentTypeError("len() of unsized object")
        return shape[0]


class Scalar(Lazy):
    """Stands for the NumPy scalar that an operation will give. It owns its storage and never changes.

    Each of NumPy's scalar types has a subclass here, with that type's attributes and no others.
    """

    __slots__ = ()
    members: ClassVar[dict[str, Any]] = {}  # of which each subclass takes those that its NumPy type has

    def __new__(cls, *args: Any) -> Any:
        return cast(DType, cls.dtype).type(*args)

    @property  # type: ignore[misc, unused-ignore]
    def __class__(self) -> type:  # type: ignore[override, unused-ignore]
        return self.dtype.type

    if not TYPE_CHECKING:
        __iter__ = None  # Else Python would iterate through `__getitem__`.

        def __getattribute__(self, name: str) -> Any:
            """It hides `__iter__`, for which programs look to tell a sequence from a number."""
            if name == "__iter__":
                raise AttributeError(f"'numpy.{type(self).__name__}' object has no attribute '__iter__'")
            return _attribute(self, name)


class _ScalarTypes(dict[type, type[Scalar]]):
    def __missing__(self, real: type) -> type[Scalar]:
        members = {name: member for name, member in Scalar.members.items() if name in _PROTOCOLS or hasattr(real, name)}
        for name in set(dir(real)).difference(members, dir(Scalar)):
            if name[0] != "_":
                members[name] = property(lambda self, name=name: getattr(to_numpy(self)[()], name))  # type: ignore[misc]
        members |= {"__slots__": (), "__module__": "fuseline.numpy", "dtype": np.dtype(real)}
        made = self.setdefault(real, type(real.__name__, (Scalar,), members))
        SCALARS.add(made)
        OURS.add(made)
        return made


_PROTOCOLS = ("__array_ufunc__", "__complex__")  # which NumPy's own scalars do not all need
_attribute = object.__getattribute__
# A scalar's `__getattribute__` is Python, so the operators read its fields through these.
storage_of, view_of, access_of = (vars(Lazy)[name].__get__ for name in ("_its_storage", "_its_view", "_access"))
declare_array(ndarray)
scalar_types = _ScalarTypes()  # by NumPy's scalar type


class NeedsHost(Exception):
    """These arguments are for NumPy itself. Raised before anything is written, and caught by `_fallback.device`."""


_new: Callable[[type], Any] = object.__new__


def wrap(storage: Storage, view: View, scalar: bool = False) -> Any:
    array = _new(scalar_types[view.dtype.type] if scalar else ndarray)
    array._its_storage, array._its_view, array._base, array._writeable = storage, view, None, not scalar
    array._access = None
    return array


def as_result(array: Any) -> Any:
    """As a ufunc gives it: a scalar if it has no axes."""
    return array if array.shape else wrap(array._storage, array._view, scalar=True)


def viewed(array: Lazy, view: View, writeable: bool = True) -> Any:
    """Another view on an array's storage. A view of a scalar is read-only, as the scalar is."""
    other = _new(ndarray)
    other._its_storage, other._writeable = array._its_storage or array._storage, writeable and array._writeable
    other._base, other._access = array if array._base is None else array._base, None
    loop_variant = (array._its_view or array._view).loop_variant
    other._its_view = view.as_loop_variant(loop_variant) if loop_variant else view
    return other


def known_storage(array: Lazy) -> Storage | None:
    """Its storage, if one has been made. A view that was sliced directly has none of its own, but another view may."""
    return array._its_storage or (None if (access := array._access) is None else access.storage)


def to_numpy(array: Lazy) -> NDArray[Any]:
    """A copy of the values. It waits for them."""
    if (access := access_of(array)) is None:
        return reading.read(storage_of(array), view_of(array))
    if access.epoch.open and reading.nothing_to_raise():
        return array._host.copy("K")
    return reading.read(array._storage, array._view)


def on_host(array: Lazy) -> NDArray[Any] | None:
    """The values, to read and not to keep, if they are on the host already."""
    if array._access is not None and array._access.epoch.open:
        return array._host
    memory = reading.host_memory(array._storage)
    return None if memory is None else array._view.on(memory)


def supported(host: Any) -> bool:
    return type(host) is np.ndarray and dtypes.supported(host.dtype) and host.dtype.metadata is None


def adopt(host: NDArray[Any]) -> Any:
    """An array that takes over the memory of a NumPy array of a supported dtype, which nothing else may use."""
    if host.flags.c_contiguous:
        view = View.dense(host.shape, host.dtype)
        return wrap(recorder.adopt(host, view), view)
    order = sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis]))
    array = adopt(np.ascontiguousarray(host.transpose(order)))
    array._view = array._view.transposed(np.argsort(order).tolist())
    return array


# An object with one of these, such as a masked array or a data frame, has a say in what NumPy's functions give.
OWN_MEANINGS = ("__array_ufunc__", "__array_function__", "__array_wrap__", "__array_priority__")


@lru_cache(maxsize=256)
def _converts_itself(kind: Any) -> bool:
    code = getattr(getattr(kind, "__array__", None), "__code__", None)
    if code is None or is_installed(code.co_filename) or kind.__module__.startswith("fuseline."):
        return False
    rewritten = "__fuseline_return__" in code.co_names  # Under `fuseline run` it gives a real array by itself.
    return not rewritten and not any(hasattr(kind, name) for name in OWN_MEANINGS)


def from_own_class(value: Any) -> Any:
    """What the `__array__` of a program's own class gives, if that is our array, which NumPy would refuse."""
    kind: Any = type(value)
    return own if _converts_itself(kind) and type(own := value.__array__()) is ndarray else None


def _is_plain_data(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap, list, tuple, int, float, bool) or isinstance(value, np.generic)


def as_array(value: Any) -> Any:
    """One of our arrays or scalars as it is. Anything else is copied."""
    if isinstance(value, Lazy):
        return value
    if not _is_plain_data(value) and any(hasattr(value, name) for name in OWN_MEANINGS):
        raise NeedsHost
    try:
        host = np.asarray(value)
    except ValueError:
        if (own := from_own_class(value)) is None:
            raise
        return own
    dtype = dtypes.native(host.dtype)
    if dtype is None:
        raise NeedsHost
    return adopt(np.asarray(host, dtype)) if type(value) in (list, tuple) or dtype != host.dtype else copy_in(host)


def copy_in(host: NDArray[Any]) -> Any:
    """An array with the values that a NumPy array of a supported dtype has now."""
    if host.nbytes >= uploads.DIRECT_FROM and host.flags.forc:
        dense = host if host.flags.c_contiguous else host.T
        view = View.dense(dense.shape, dense.dtype)
        if storage := uploads.upload(dense, view):
            return wrap(storage, view if dense is host else view.transposed(range(host.ndim)[::-1]))
    return adopt(host.copy("K"))


def checked_dtype(dtype: Any) -> DType:
    found: DType = np.dtype(object if dtype is ndarray else dtype)
    if not dtypes.supported(found):
        raise NeedsHost
    return found


def resolve_shape(shape: Any, size: int) -> Shape:
    """A shape for this many elements, with any -1 filled in."""
    return tuple(np.empty(size, "V0").reshape(shape).shape)
