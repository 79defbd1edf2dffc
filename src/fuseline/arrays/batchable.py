"""Let a function that launches kernels take a whole batch, where `vmap` would launch them for each example."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fuseline.arrays.array import Lazy, known_storage
from fuseline.runtime.log.records import log

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_batched(*values: Any) -> bool:
    """Whether one of these stands for a batch under `vmap`, so that reading it would make the examples take turns."""
    if not log.transcripts:
        return False
    storages = [storage for x in values if isinstance(x, Lazy) and (storage := known_storage(x))]
    return any(transcript.batches(storage) for transcript in log.transcripts for storage in storages)


def batchable(rule: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """For a function that writes to no argument. `rule(function, *args, **options)` does its work for a batch.

    There every array has one more axis in front, and so must every result. If the rule raises NeedsHost, the examples
    take turns.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def whole(*args: Any, **options: Any) -> Any:
            if not log.transcripts:
                return function(*args, **options)
            call: Callable[..., Any] = function
            for transcript in log.transcripts:
                call = functools.partial(transcript.as_one_step, call, whole, rule)
            return call(*args, **options)

        return cast(_Function, whole)

    return decorate


def along_axis(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The rule for a function that works on each line along its argument `axis`, which is not negative."""
    place = list(inspect.signature(function).parameters).index("axis")
    return function(*args[:place], args[place] + 1, *args[place + 1 :], **options)
