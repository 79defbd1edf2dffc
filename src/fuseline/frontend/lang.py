"""What a function under `fl.kernel` can call. Axes count as an array's do, and the last varies fastest."""

from typing import Any, NoReturn

from fuseline.errors import ArgumentTypeError

__all__ = [
    "atomic_add", "atomic_and", "atomic_compare_exchange", "atomic_exchange", "atomic_max", "atomic_min", "atomic_or",
    "atomic_xor", "barrier", "global_id", "global_size", "group_count", "group_id", "group_max", "group_min",
    "group_size", "group_sum", "local_array", "local_id", "shared_array",
]  # fmt: skip


def _outside() -> NoReturn:
    raise ArgumentTypeError("fl.lang's functions work only inside a kernel; start one with .launch(shape, ...)")


def global_id(axis: int = 0) -> int:
    """This thread's place in the launch shape."""
    _outside()


def global_size(axis: int = 0) -> int:
    """The launch shape."""
    _outside()


def local_id(axis: int = 0) -> int:
    """This thread's place in its group."""
    _outside()


def group_id(axis: int = 0) -> int:
    _outside()


def group_size(axis: int = 0) -> int:
    """A constant, so it can size a shared array."""
    _outside()


def group_count(axis: int = 0) -> int:
    _outside()


def barrier() -> None:
    """Wait for the group's threads, and see what they have written. All of them must reach it."""
    _outside()


def shared_array(shape: Any, dtype: Any) -> Any:
    """An array that the group shares. It holds anything until it is written."""
    _outside()


def local_array(shape: Any, dtype: Any) -> Any:
    """An array of zeros for this thread alone."""
    _outside()


def group_sum(value: Any) -> Any:
    """Over the group's threads, all of which must call it and get the result."""
    _outside()


def group_min(value: Any) -> Any:
    _outside()


def group_max(value: Any) -> Any:
    _outside()


def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Like the others below, it changes one element in one step, and returns what that held before."""
    _outside()


def atomic_min(array: Any, index: Any, value: Any) -> Any:
    _outside()


def atomic_max(array: Any, index: Any, value: Any) -> Any:
    _outside()


def atomic_and(array: Any, index: Any, value: Any) -> Any:
    _outside()


def atomic_or(array: Any, index: Any, value: Any) -> Any:
    _outside()


def atomic_xor(array: Any, index: Any, value: Any) -> Any:
    _outside()


def atomic_exchange(array: Any, index: Any, value: Any) -> Any:
    _outside()


def atomic_compare_exchange(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """It stores the value only if the element has the bits of `expected`."""
    _outside()
