"""Do something after a call with no Python frame around it, so a library that looks at its caller finds the script."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from operator import call, not_
from typing import Any


def then(calls: Iterable[Any], finish: Callable[[list[Any]], Any]) -> Any:
    """A function that makes the one call, and gives `finish` a list whose only item is the result."""
    box: list[Any] = []
    return partial(next, map(finish, compress((box,), map(not_, map(box.append, map(call, calls))))))
