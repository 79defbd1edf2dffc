"""Read an entry's parameters from PTX.

PTX does not say which parameters are pointers or which are only read, so every array is assumed to be written.
"""

import math
import re

import numpy as np

from fuseline.backends.raw import Parameter
from fuseline.errors import CompileError
from fuseline.kernels.raw import limits
from fuseline.kernels.raw.c_kernels import missing_kernel
from fuseline.kernels.raw.layouts import Declared
from fuseline.kernels.raw.limits import Meter

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
# Neither pattern tries again after a long search, so the time is linear.
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\)?)?((?:[^{;.]+|\.pragma[^{;]*;|\.){0,999})(\{)?")
_PARAMETER = re.compile(
    r"\s*\.param\b(?>.*?\.([subf])(8|16|32|64)\b).*?(?<![\w$%])([\w$%]+)\s*(?:\[\s*(\d+)\s*\]\s*)?", re.DOTALL
)


def _number(digits: str) -> int:
    limits.NUMBER.check(len(digits))
    return int(digits)


def _parameter(text: str, nbytes: Meter) -> Parameter:
    if not (found := _PARAMETER.fullmatch(text)) or found[1] + found[2] == "f8":
        raise CompileError(f"the parameter {text.strip()!r} cannot be passed")
    letter, size, count = found[1], int(found[2]) // 8, _number(found[4] or "1")
    nbytes.add(size * max(count, 1))
    dtype = np.dtype(f"{ {'s': 'i', 'b': 'u'}.get(letter, letter) }{size}")
    fields = tuple((size * place, dtype) for place in range(count))
    return Parameter(
        found[3], "value", nbytes=size * count, fields=fields, untyped=letter * (letter in "ub" and not found[4])
    )


def _extents(directive: str, text: str) -> tuple[int, ...] | None:
    found = re.search(rf"\.{directive}\s+(\d+(?:\s*,\s*\d+)*)", text)
    return (*map(_number, found[1].split(",")), 1, 1)[:3] if found else None


def read_ptx(source: str, name: str) -> Declared:
    entries = {found[1]: found for found in _ENTRY.finditer(_COMMENT.sub(" ", source)) if found[4]}
    if name not in entries:
        raise missing_kernel(name, list(entries))
    listed, directives = entries[name][2] or "", entries[name][3]
    most, nbytes = _extents("maxntid", directives), Meter(limits.PARAMETER_BYTES)
    parameters = [_parameter(text, nbytes) for text in listed.split(",") if text.strip()]
    return Declared(parameters, _extents("reqntid", directives), math.prod(most) if most else None)
