"""The whole table of forms, and the attributes of arrays."""

from __future__ import annotations

import numpy as np

from fuseline.loops.forms import arrays, creation
from fuseline.loops.forms.builtins import class_of, length, operate
from fuseline.loops.forms.rearranging import transpose
from fuseline.loops.forms.table import (
    ARRAY_METHODS,
    FUNCTIONS,
    refuse,
)
from fuseline.loops.forms.ufuncs import part_of, ufunc_method, writes_its_output
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import LONGEST
from fuseline.loops.model.values import (
    Group,
    Selected,
    Static,
    Value,
    integer,
)

__all__ = [
    "ARRAY_METHODS",
    "FUNCTIONS",
    "attribute",
    "class_of",
    "creation",
    "operate",
    "ufunc_method",
    "writes_its_output",
]


def attribute(code: Code, value: Value, name: str) -> Value:
    """Of an array or a number."""
    if name in ("real", "imag"):
        return part_of(name == "imag", code, value)
    if name == "T":
        return transpose(code, value)
    if name == "size" and isinstance(value, Selected):
        return length(code, value)
    array = arrays.elements(code, value)
    found: dict[str, Value] = {
        "shape": Group(tuple, tuple(map(integer, array.shape))),
        "size": integer(array.size.within(0, LONGEST)),
        "ndim": integer(array.ndim),
        "dtype": Static(np.dtype(array.dtype.type)),
    }
    return found.get(name) or refuse()


FUNCTIONS |= {
    getattr(np, name): lambda code, value, /, name=name: attribute(code, value, name)
    for name in ("shape", "size", "ndim")
}
