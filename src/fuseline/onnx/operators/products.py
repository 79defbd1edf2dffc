"""Products of matrices and tensors, and determinants."""

from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._arrays import wide
from fuseline.numpy.core.products import product
from fuseline.onnx.operators.operands import check, check_broadcasts, like
from fuseline.onnx.operators.table import operator


@operator("MatMul")
def matmul(a: Any, b: Any) -> Any:
    return product(as_array(a), as_array(b))


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else wide(x) * factor


@operator("Gemm")
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    broadcast: int = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    check(a.ndim and b.ndim == 2, f"shapes {a.shape} and {b.shape} are not those of matrices")
    result = times(matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    check_broadcasts("C", c, result.shape)
    return like(result if c is None or not beta else result + times(c, beta), a)


@operator("Einsum")
def einsum(*operands: Any, equation: str) -> Any:
    return like(xp.einsum(equation.replace(" ", ""), *(wide(as_array(x)) for x in operands)), operands[0])


@operator("Det")
def det(x: Any) -> Any:
    return like(xp.linalg.det(wide(as_array(x))), x)  # type: ignore[attr-defined]
