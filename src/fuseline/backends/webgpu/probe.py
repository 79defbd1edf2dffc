"""Test what an adapter computes correctly.

An adapter that offers a type promises only that kernels using it compile.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuseline.codegen.ir import Builder, Kernel, Memory
from fuseline.codegen.printers.wgsl_expressions import Abilities
from fuseline.errors import CompileError
from fuseline.graph.ops.scalar import F32, F64, I64, INDEX32, Expr, Type, call, fabs, fma

COUNT, THREADS = 4096, 64
Run: TypeAlias = Callable[[Kernel, Abilities, NDArray[Any]], NDArray[Any]]  # on one buffer, in COUNT threads
_Form: TypeAlias = Callable[[Expr, Expr], Expr]


def _evaluate(run: Run, abilities: Abilities, type: Type, forms: Sequence[_Form], a: Any, b: Any) -> NDArray[Any]:
    builder, memory = Builder(), Memory(type, 0)
    place = Expr("group", INDEX32) * THREADS + Expr("thread", INDEX32)
    operands = builder.load(memory, place, None), builder.load(memory, place + COUNT, None)
    for row, form in enumerate(forms, start=2):
        builder.store(memory, place + row * COUNT, form(*operands), None)
    kernel = Kernel(INDEX32, 0, [memory], (), [builder.function("probe", THREADS)])
    return run(kernel, abilities, np.stack([a, b, *[np.zeros_like(a)] * len(forms)]))[2:]


def _scrambled(seed: int) -> NDArray[np.int64]:
    numbers = np.arange(1, COUNT + 1, dtype=np.int64) * (0x1E37_79B9_7F4A_7C15 + 2 * seed)
    return (numbers ^ numbers >> 29) * 0x3F58_476D_1CE4_E5B9


def _has_int64(run: Run, abilities: Abilities) -> bool:
    a, b = _scrambled(0), _scrambled(1) >> 20 & (1 << 40) - 1 | 1
    forms: list[_Form] = [lambda x, y: x * y + (x >> (y & 63)), lambda x, y: x % y, lambda x, y: (x < y).to(I64)]
    wanted = [a * b + (a >> (b & 63)), np.fmod(a, b), a < b]
    return np.array_equal(_evaluate(run, abilities, I64, forms, a, b), wanted)


def _exact_forms(run: Run, abilities: Abilities, type: Type) -> dict[str, bool]:
    a, b = (np.ldexp(_scrambled(seed) * 1.0, np.arange(COUNT) % 23 - 70).astype(type.dtype) for seed in (2, 3))
    forms: dict[str, tuple[_Form, Any]] = {
        "divide": (lambda x, y: x / y, a / b),
        "sqrt": (lambda x, y: call("sqrt", fabs(x)), np.sqrt(np.abs(a))),
        "rest": (lambda x, y: x * y + call("floor", x) - y.to(F32).to(type), a * b + np.floor(a) - b.astype("f4")),
    }
    *rows, lost = _evaluate(
        run, abilities, type, [*(f for f, _ in forms.values()), lambda x, y: fma(x, y, -(x * y))], a, b
    )
    exact = {name: np.array_equal(row, forms[name][1]) for name, row in zip(forms, rows, strict=True)}
    return exact | {"fused": bool(lost.any())}


def _refine(run: Run, abilities: Abilities, type: Type) -> tuple[Abilities, bool]:
    """With our own division and root where they are needed, and whether all is exact then."""
    exact = _exact_forms(run, abilities, type)
    abilities = abilities._replace(fused=exact["fused"] and (type == F32 or abilities.fused))
    rough = {(name, type) for name in ("divide", "sqrt") if not exact[name]}
    if rough and exact["fused"]:
        abilities = abilities._replace(refined=abilities.refined | rough)
        exact = _exact_forms(run, abilities, type) if type == F64 else exact
    return abilities, exact["divide"] and exact["sqrt"] and exact["rest"]


def probe(run: Run, offered: Abilities) -> Abilities:
    abilities, _ = _refine(run, offered, F32)
    try:
        if not (offered.int64 and _has_int64(run, offered)):
            return abilities._replace(int64=False, float64=False)  # float64's functions work on its bits
    except CompileError:
        return abilities._replace(int64=False, float64=False)
    try:
        abilities, exact = _refine(run, abilities, F64) if offered.float64 else (abilities, False)
    except CompileError:
        exact = False
    return abilities._replace(float64=exact)
