"""The table of the functions and methods that native code has forms of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fuseline.graph.ops.dtypes import FLOAT64, DType
from fuseline.graph.ops.table import OPS
from fuseline.loops.forms import views
from fuseline.loops.model.values import (
    DTYPES,
    Static,
    Unsupported,
    Value,
    integer,
)

Form = Callable[..., Value]
FUNCTIONS: dict[Any, Form] = {}
ARRAY_METHODS: dict[str, Form] = {}
FIRST, SECOND, LAST = map(integer, (0, 1, -1))  # for the defaults of forms
OP_OF_UFUNC = {op.reference: op for op in OPS.values() if op.reference is not None}


def form_of(*functions: Any, method: str = "") -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        FUNCTIONS.update(dict.fromkeys(functions, form))
        ARRAY_METHODS.update({method: form} if method else {})
        return form

    return register


def dtype_of(value: Value | None, default: DType | None = FLOAT64) -> Any:
    if value is None or views.is_none(value):
        return default
    if not isinstance(value, Static) or not isinstance(value.value, str | type | np.dtype):
        raise Unsupported("a dtype that is not a constant")
    try:
        dtype = np.dtype(value.value)
    except TypeError:
        raise Unsupported("an unknown dtype") from None
    if dtype not in DTYPES or dtype.metadata:
        raise Unsupported(f"the dtype {dtype}")
    return dtype


def refuse() -> NoReturn:
    raise Unsupported("this call")
