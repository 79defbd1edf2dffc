"""Take arguments and results apart into a hashable form and their arrays, so that items can be grouped and stacked."""

import importlib
import io
import marshal
import pickle
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from fuseline.arrays.array import Lazy, as_array, ndarray, to_numpy
from fuseline.frontend.source import note_rewriting, rewritings
from fuseline.jobs._errors import JobError
from fuseline.jobs._residents import Resident, Version
from fuseline.kernels.kernel import Kernel
from fuseline.kernels.vectorize import Vectorized

ARRAY, LISTED = "array", "listed"  # The second is a list, as an array of its pickled entries.
NO_OPTIONS = "dict", (), ()
ONE_ARRAY = ("tuple", (ARRAY,)), NO_OPTIONS  # the form of the commonest call
_NONE = "value", cloudpickle.dumps(None)
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def _code(marshalled: bytes, texts: list[Any]) -> Any:
    """Under `fuseline run`, a kernel's code cannot be read without knowing how its text was rewritten."""
    code = marshal.loads(marshalled)
    for text, rewrite in texts:
        note_rewriting(code.co_filename, text, rewrite)
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is ndarray:  # A job's weights must not become real arrays, which would not stay on a device.
            return as_array, (to_numpy(value),)
        if isinstance(value, Kernel | Vectorized) and value.__module__ == "__main__":  # No worker has that name.
            return type(value), (value._function,)
        if type(value) is CodeType:  # cloudpickle may drop its file's name, which errors and kernels need.
            return _code, (marshal.dumps(value), rewritings(value.co_filename))
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def pickled_job(function: Any) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(function)
    return file.getvalue()


def loaded_job(pickled: bytes, what: str) -> Any:
    try:
        return pickle.loads(pickled)
    except MemoryError:
        raise
    except Exception as error:
        raise JobError(
            f"the worker could not load {what}: {error!r}. A function from a module goes by its "
            "name, so the worker must be able to import that module"
        ) from error


def listed(entries: Sequence[Any], arrays: list[Any]) -> Hashable:
    arrays.append(np.array([cloudpickle.dumps(entry) for entry in entries], object))
    return LISTED


def _with_real_arrays(value: Any) -> Any:
    return put_together(taken_apart(value, arrays := list[Any](), [], False), iter(arrays))


def taken_apart(
    value: Any,
    arrays: list[Any],
    residents: list[Version],
    stacked: bool,
    is_listed: Callable[[list[Any], bool], bool] | None = None,
) -> Hashable:
    """The arrays are copies. In what is `stacked`, numbers and lists of them are arrays too.

    `is_listed` says whether a list has an entry for each row. It is also told whether the list holds only numbers.
    """

    def each(items: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple([taken_apart(item, arrays, residents, stacked, is_listed) for item in items])

    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        arrays.append(value.copy())
    elif isinstance(value, Lazy) and (stacked or kind is ndarray):
        arrays.append(to_numpy(value))
    elif kind is Resident:
        residents.append(version := value._current())
        return "resident", version.key
    elif kind is list and is_listed and is_listed(value, _holds_numbers(value)):
        return listed([_with_real_arrays(entry) for entry in value], arrays)
    elif stacked and (isinstance(value, _NUMBERS) or (kind is list and _holds_numbers(value))):
        arrays.append(np.array(value))
        if arrays[-1].dtype.hasobject:
            raise OverflowError(f"{value!r} does not fit an array")
    elif kind in (tuple, list):
        return kind.__name__, each(value)
    elif kind is dict and all(type(name) is str for name in value):
        return "dict", each(value.values()), tuple(value)
    elif kind in (dict, OrderedDict):
        return "mapping", each(value.values()), cloudpickle.dumps((kind, list(value)))
    elif isinstance(value, tuple) and hasattr(kind, "_make"):
        return "namedtuple", each(value), cloudpickle.dumps(kind)
    else:
        return "value", cloudpickle.dumps(value)
    return ARRAY


def _holds_numbers(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(x, _NUMBERS) or (type(x) is list and _holds_numbers(x)) for x in items)


def without_rows(form: Any) -> str | None:
    """The type of what a batch's result holds that cannot be dealt out to its items."""
    if form in (ARRAY, LISTED, _NONE):
        return None
    if form[0] == "value":
        return type(pickle.loads(form[1])).__name__
    return next(filter(None, map(without_rows, form[1])), None)


def owners(form: Any) -> list[Hashable]:
    """For each array of a result, the position or key under which it lies. An array that is alone has position 0."""
    if form in (ARRAY, LISTED):
        return [0]
    if form[0] == "value":
        return []
    keys = form[2] if form[0] == "dict" else pickle.loads(form[2])[1] if form[0] == "mapping" else range(len(form[1]))
    return [key for key, item in zip(keys, form[1], strict=True) for _ in owners(item)]


def put_together(form: Any, arrays: Iterator[Any], resident: Callable[[int], Any] | None = None) -> Any:
    if form == ARRAY:
        return next(arrays)
    if form == LISTED:  # One item's share of it is one entry.
        return pickle.loads(found) if type(found := next(arrays)) is bytes else list(map(pickle.loads, found))
    if form[0] == "value":
        return pickle.loads(form[1])
    if form[0] == "resident":
        assert resident is not None
        return resident(form[1])
    items = [put_together(item, arrays, resident) for item in form[1]]
    if form[0] == "namedtuple":
        return pickle.loads(form[2])._make(items)
    if form[0] == "mapping":
        kind, keys = pickle.loads(form[2])
        return kind(zip(keys, items, strict=True))
    return (
        dict(zip(form[2], items, strict=True)) if form[0] == "dict" else tuple(items) if form[0] == "tuple" else items
    )


def arguments_from(form: Any, arrays: list[Any], resident: Callable[[int], Any]) -> tuple[Any, dict[str, Any]]:
    """A call's positional arguments and its keywords."""
    if form == ONE_ARRAY:
        return arrays, {}
    left = iter(arrays)
    return put_together(form[0], left, resident), put_together(form[1], left, resident)


def pickled_error(error: BaseException, where: str) -> bytes:
    """With its traceback as a note. One that is no Exception, or that cannot cross, becomes a JobError."""
    told = "".join(traceback.format_exception(error)).rstrip()
    try:
        twin = pickle.loads(cloudpickle.dumps(error))
        # An asyncio future refuses StopIteration, and would never end.
        if not isinstance(twin, Exception) or type(twin) is not type(error) or isinstance(twin, StopIteration):
            raise TypeError
    except Exception:
        twin = JobError(f"the job raised {traceback.format_exception_only(error)[0].strip()}")
    twin.__dict__["__notes__"] = [*getattr(twin, "__notes__", ()), f"In {where}:\n{told}"]
    return bytes(cloudpickle.dumps((twin, told)))


def error_from(pickled: bytes) -> Exception:
    try:
        error, told = pickle.loads(pickled)
    except Exception as cause:
        return JobError(f"the job raised an exception that cannot be loaded here: {cause!r}")
    if not any(told in note for note in getattr(error, "__notes__", ())):  # Some classes pickle only their arguments.
        error.add_note(told)
    return error if isinstance(error, Exception) else JobError(told)
