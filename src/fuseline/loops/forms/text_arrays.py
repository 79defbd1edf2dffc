"""Single elements of arrays of strings. Native code has no form of such an array, so it asks NumPy for each."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuseline.codegen.printers import llvm_objects as fields
from fuseline.graph.ops.scalar import I32, I64, Expr, constant
from fuseline.loops.forms import objects, scalars
from fuseline.loops.model.code import Code
from fuseline.loops.model.values import MISSING, Group, Number, Object, Unsupported, Value, integer
from fuseline.loops.model.variables import choices_of

_TEXT = np.str_("a")


def stand_in(value: Any) -> Any:
    """An example with the rank of an array of strings, or MISSING for anything else."""
    return np.empty((0,) * value.ndim, str) if _is_text_array(value) else MISSING


def _is_text_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "U" and value.ndim > 0


def _is_whole(value: Value) -> bool:
    return all(isinstance(choice, Number) and choice.dtype.kind in "iu" for choice in choices_of(value))


def _items(key: Value) -> tuple[Value, ...]:
    return key.items if isinstance(key, Group) and key.cls is tuple else (key,)


def is_element(code: Code, holder: Value, key: Value) -> bool:
    """In a region for a GPU, NumPy may look at no array, since it could share its memory with one that is there."""
    if code.offload or not isinstance(holder, Object) or not _is_text_array(holder.example):
        return False
    return len(_items(key)) == holder.example.ndim and all(map(_is_whole, _items(key)))


def _boxed_int(code: Code, value: Value) -> Expr:
    address = objects.boxed(code, integer(scalars.index(code, value)))
    assert address is not None
    return address


def _operands(code: Code, holder: Value, key: Value) -> tuple[Expr, Expr]:
    """The addresses of the array, which is checked, and of the subscript."""
    assert isinstance(holder, Object)
    array, items = holder.address.expr, _items(key)
    code.check(objects.type_of(code, array).eq(code.object(np.ndarray)))
    is_text = objects.type_of(code, code.load(array, I64, fields.DTYPE)).eq(code.object(np.dtypes.StrDType))
    code.check(is_text & code.load(array, I32, fields.RANK).eq(len(items)))
    subscript = objects.owned(code, code.call("PyTuple_New", I64, constant(len(items), I64))).expr
    for number, item in enumerate(items):
        code.do("Py_IncRef", place := _boxed_int(code, item))
        code.call("PyTuple_SetItem", I32, subscript, constant(number, I64), place)
    code.charge(100, 100)
    return array, subscript


def read(code: Code, holder: Value, key: Value) -> Object:
    return Object(
        objects.owned(code, code.call("PyObject_GetItem", I64, *_operands(code, holder, key))), np.str_, _TEXT
    )


def write(code: Code, holder: Value, key: Value, value: Value) -> None:
    """An integer has the same digits whatever its type."""
    if text := objects.as_text(code, value):
        address = text.address.expr
    elif _is_whole(value):
        address = _boxed_int(code, value)
    else:
        raise Unsupported("a store of this value among strings")
    objects.succeeded(code, code.call("PyObject_SetItem", I32, *_operands(code, holder, key), address).eq(0))
