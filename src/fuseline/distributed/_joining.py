"""Join many arrays into one vector, and cut it up again. Both replay, since a model may have hundreds of arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

from fuseline import numpy as xp
from fuseline.graph.ops import dtypes
from fuseline.transforms.jit import Quiet


class _Replayed(Quiet):
    def _compiled(self, args: Sequence[Any], options: dict[str, Any]) -> None:
        """These loops are over whole arrays, so native code would gain nothing."""


@_Replayed
def joined(arrays: list[Any]) -> Any:
    """In the dtype that they are all added in."""
    return xp.concatenate([array.ravel() for array in arrays], dtype=dtypes.widened(arrays[0].dtype))


@_Replayed
def cut(flat: Any, like: list[Any]) -> list[Any]:
    """Each part is a copy, since a loss that is kept must not keep all the gradients."""
    parts = xp.split(flat, list(itertools.accumulate(array.size for array in like[:-1])))
    return [part.reshape(array.shape).astype(array.dtype) for part, array in zip(parts, like, strict=True)]
