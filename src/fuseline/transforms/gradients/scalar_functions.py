"""The gradient of a function under `vectorize`.

Its slope in one argument is another such function, which carries a tangent beside each number through the same branches
and loops. So it saves nothing, whatever the count of iterations, and it has slopes of its own. Each operation's tangent
comes from its rule in `derivatives`, compiled as a kernel's helper is.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from types import FunctionType
from typing import Any, cast

import numpy as np

from fuseline.arrays.tracking import chained
from fuseline.arrays.writing import record_map
from fuseline.codegen import ir
from fuseline.frontend.arithmetic import ufunc
from fuseline.frontend.context import Context
from fuseline.frontend.statements import Lowering
from fuseline.frontend.values import Num, converted
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.scalar import BOOL, INDEX32, Complex, Expr, Number, Origin, from_parts, parts, select
from fuseline.kernels.elements import Definition, FunctionOp, as_op
from fuseline.transforms.gradients.derivatives import Rule, either_chained, rules_named
from fuseline.transforms.gradients.sums import real_part

# The rules for the primitives that a function's lowering makes with no row of the op table.
_PRIMITIVES = {"add": "add", "sub": "subtract", "mul": "multiply", "neg": "negative"}
_PRIMITIVES |= {"erf": "erf", "erfc": "erfc", "lgamma": "gammaln", "tgamma": "gamma"}


class NoSlope(Exception):
    """Why an elementwise operation has no gradient."""


def _varying(definition: Definition, parameter: Expr) -> set[object]:
    """The expressions, variables and local arrays whose values may follow the parameter's, other than in steps."""
    flows = defaultdict[object, list[object]](list)
    for expr in ir.expressions_in(definition.body, *parts(definition.result)):
        if expr.type != BOOL and not (expr.op == "convert" and expr.args[0].type.kind == "f" != expr.type.kind):
            for arg in expr.args:
                flows[arg].append(expr)
    for step in ir.statements_in(definition.body):
        if isinstance(step, ir.Assign | ir.Store):
            flows[step.value].append(step.variable if isinstance(step, ir.Assign) else step.memory)
        elif isinstance(step, ir.Read | ir.Load):
            flows[step.variable if isinstance(step, ir.Read) else step.memory].append(step.result)
    found, waiting = set[object](), list[object]([parameter])
    while waiting:
        found.add(holder := waiting.pop())
        waiting += flows.pop(holder, ())
    return found


def _number(value: Number) -> Num:
    dtype = parts(value)[0].type.dtype
    return Num(value, np.result_type(dtype, 1j) if isinstance(value, Complex) else dtype)


def _lowered(function: Rule, *args: Number) -> Any:
    """Of a function with no branch or loop, so that its result needs no statements."""
    return Lowering(Context(INDEX32, False)).run(cast(FunctionType, function), list(map(_number, args)), lambda x: x)


def _origin(expr: Expr) -> Origin | None:
    name = _PRIMITIVES.get(expr.detail if expr.op == "call" else expr.op)
    return getattr(expr, "origin", None) or (Origin(name, expr.args, expr) if name else None)


def _sources(expr: Expr) -> Sequence[Expr]:
    if origin := _origin(expr):
        return [part for operand in origin.operands for part in parts(operand)]
    return expr.args[0].args if expr.op == "from_half" and expr.args[0].op == "to_half" else expr.args


class _Tangents:
    """Of a function's floats, in the direction of one parameter."""

    def __init__(self, definition: Definition, parameter: Expr) -> None:
        self._varying, self._known = _varying(definition, parameter), {parameter: parameter.like(1)}
        self._variables = dict[ir.Variable, ir.Variable]()
        followed = [array for array in definition.arrays if self._follows(array)]
        self.arrays = {x: replace(x, number=len(definition.arrays) + place) for place, x in enumerate(followed)}
        for step in ir.statements_in(definition.body):
            if isinstance(step, ir.Read | ir.Load) and self._follows(step.result):
                self._known[step.result] = Expr("variable", step.result.type, depth=step.result.depth)

    def _follows(self, holder: Expr | ir.Variable | ir.Memory) -> bool:
        return holder.type.kind == "f" and holder in self._varying

    def of(self, wanted: Expr) -> Expr:
        missing, waiting = set[Expr](), [wanted]
        while waiting:
            if self._follows(expr := waiting.pop()) and expr not in self._known and expr not in missing:
                missing.add(expr)
                waiting += _sources(expr)
        for expr in sorted(missing, key=lambda expr: expr.serial):
            self._known[expr] = self._derived(expr)
        return self._known[wanted] if self._follows(wanted) else wanted.like(0)

    def _derived(self, expr: Expr) -> Expr:
        if origin := _origin(expr):
            terms = list(self._terms(expr, origin))
            return reduce(partial(ufunc, "add"), terms).expr if terms else expr.like(0)
        if expr.op == "select":
            return select(expr.args[0], *map(self.of, expr.args[1:]))
        source = _sources(expr)[0]
        if expr.op in ("convert", "from_half") and source.type.kind == "f":
            return self.of(source).to(expr.type)
        if expr.op == "convert":
            return expr.like(0)
        raise NoSlope("converts or stores a 16-bit float by its bits, which have no gradient")

    def _terms(self, expr: Expr, origin: Origin) -> Iterator[Num]:
        """A rule that is given 1 for this part of the result gives its slope in each part of an operand."""
        name, operands, result = origin
        if (rules := rules_named(name, isinstance(operands[-1], Complex))) is None:
            raise NoSlope(f"calls {name}, which has no gradient")
        unit = from_parts(tuple(expr.like(part is expr) for part in parts(result)))
        for operand, rule in zip(operands, rules, strict=True):
            if rule and any(map(self._follows, parts(operand))):
                slopes = converted(_lowered(rule, unit, result, *operands), _number(operand).dtype)
                for part, slope in zip(parts(operand), parts(slopes), strict=True):
                    if self._follows(part):
                        yield _lowered(either_chained, self.of(part), slope)

    def _variable(self, variable: ir.Variable) -> ir.Variable:
        return self._variables.setdefault(variable, ir.Variable(variable.type))

    def beside(self, body: Sequence[ir.Statement]) -> list[ir.Statement]:
        """The statements, with their tangents' own after them."""
        found: list[ir.Statement] = []
        for step in body:
            if isinstance(step, ir.If):
                step = ir.If(step.condition, self.beside(step.then), self.beside(step.otherwise))
            elif isinstance(step, ir.Repeat):
                step = ir.Repeat(self.beside(step.body), step.once)
            found.append(step)
            if isinstance(step, ir.Read) and self._follows(step.result):
                found.append(ir.Read(self._known[step.result], self._variable(step.variable)))
            elif isinstance(step, ir.Assign) and self._follows(step.variable):
                found.append(ir.Assign(self._variable(step.variable), self.of(step.value)))
            elif isinstance(step, ir.Load) and step.memory in self.arrays:
                found.append(replace(step, result=self._known[step.result], memory=self.arrays[step.memory]))
            elif isinstance(step, ir.Store) and step.memory in self.arrays:
                found.append(replace(step, memory=self.arrays[step.memory], value=self.of(step.value)))
        return found


def _slope(op: FunctionOp, parameter: Expr) -> FunctionOp:
    if parameter not in op.slopes:
        own, tangents = op.definition, _Tangents(op.definition, parameter)
        body, result = tangents.beside(own.body), from_parts(tuple(map(tangents.of, parts(own.result))))
        arrays = [*own.arrays, *tangents.arrays.values()]
        op.slopes[parameter] = as_op(own._replace(arrays=arrays, body=body, result=result))
    return op.slopes[parameter]


def _gradient(slopes: Sequence[FunctionOp], g: Any, y: Any, *values: Any) -> Any:
    """`slopes` has one for each part of the operand."""
    g, loop = g.astype(dtypes.widened(g.dtype), copy=False), tuple(x.dtype for x in values)
    real, *imaginary = (real_part(chained(g, record_map(op, values, loop, g.shape, g.dtype).conj())) for op in slopes)
    return real + 1j * imaginary[0] if imaginary else real


def function_rules(op: FunctionOp, wanted: Sequence[bool]) -> tuple[Rule | None, ...]:
    """For each operand that is wanted. Raises NoSlope."""
    pairs = zip(op.definition.parameters, wanted, strict=True)
    return tuple(partial(_gradient, [_slope(op, x) for x in parts(number)]) if own else None for number, own in pairs)
