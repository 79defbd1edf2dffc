from collections.abc import Callable
from typing import Any, TypeVar

from fuseline.numpy.dispatch import sizing

F = TypeVar("F", bound=Callable[..., Any])


def at_hand(reference: Any, count: int = 1, work: Any = None) -> Callable[[F], F]:
    return sizing.library_call(reference, work)


def attempt(reference: Any, args: Any, options: Any, places: Any, work: Any) -> Any:
    return sizing.attempt(reference, args, options, sizing.library_sizing(work))


def is_short(arrays: Any, size: int) -> bool:
    return sizing.numpy_is_quicker(arrays, size, sizing.library_sizing())
