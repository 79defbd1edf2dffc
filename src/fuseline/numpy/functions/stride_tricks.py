"""`as_strided`, as a view that cannot leave its storage."""

import operator
from typing import Any

import numpy as np

from fuseline.arrays.array import NeedsHost, ndarray, viewed
from fuseline.errors import ArgumentError
from fuseline.graph.ir.view import View
from fuseline.numpy.dispatch.fallback import device

SUBMODULE = "lib.stride_tricks"


@device(np.lib.stride_tricks.as_strided, computes=False)
def as_strided(x: Any, shape: Any = None, strides: Any = None, subok: Any = False, writeable: Any = True) -> Any:
    if type(x) is not ndarray:
        raise NeedsHost
    shape = np.empty(x.shape if shape is None else tuple(shape), "V0").shape
    if strides is None and x.flags.c_contiguous:
        steps = View.dense(shape, x.dtype).strides
    else:
        strides = tuple(map(operator.index, x.strides if strides is None else strides))
        if len(strides) != len(shape):
            raise ArgumentError("mismatch in length of strides and shape")
        if any(stride % x.itemsize for stride in strides):
            raise NeedsHost
        steps = tuple(stride // x.itemsize for stride in strides)
    view, owner = View.of(x._view.offset, shape, steps, x.dtype), x if x._base is None else x._base
    low, high = view.span()
    if view.size and (low < 0 or high * x.itemsize > owner._view.span()[1] * owner.itemsize):
        raise ArgumentError(f"as_strided with shape {shape} and strides {strides} reaches outside the array's memory")
    return viewed(x, view, bool(writeable) and view.injective())


__all__ = ["as_strided"]
