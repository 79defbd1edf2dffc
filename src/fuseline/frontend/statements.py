"""Lower statements. A helper function is inlined, and a loop is lowered repeatedly until its types stop changing."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

from fuseline.codegen.ir import Assign, If, Jump, Line, Repeat, Variable
from fuseline.errors import CompileError
from fuseline.frontend import arrays, internal
from fuseline.frontend.arithmetic import folded, operate
from fuseline.frontend.context import Context, Frame, Loop
from fuseline.frontend.expressions import Expressions, unsupported, usable
from fuseline.frontend.joins import Cell, Junction, Names, changing, form, widened
from fuseline.frontend.source import definition_of
from fuseline.frontend.values import WHOLE, Array, Num, UnsupportedPython, as_int, described, is_constant, lifted, truth
from fuseline.graph.ops.scalar import BOOL, constant, parts

_DEEPEST = 16  # calls


class Lowering:
    def __init__(self, context: Context) -> None:
        self.context, self.builder, self.expressions = context, context.builder, Expressions(context, self._inline)

    def run(self, function: FunctionType, args: Sequence[Any], finish: Callable[[Any], Any]) -> Any:
        """Lower a call. `finish` gets the result, and may refuse it."""
        try:
            return finish(self._inline(function, args, {}))
        except (UnsupportedPython, RecursionError) as cause:
            reason = cause if isinstance(cause, UnsupportedPython) else "it is nested too deeply"
            places = [(frame.function.__code__, frame.line) for frame in self.context.frames]
            lines = [
                f'  File "{code.co_filename}", line {line}, in {code.co_name}\n'
                f"    {linecache.getline(code.co_filename, line).strip()}".rstrip()
                for code, line in places or [(function.__code__, function.__code__.co_firstlineno)]
            ]
            raise CompileError("\n".join([f"{function.__name__} cannot be compiled: {reason}", *lines])) from None

    def _bound(self, function: FunctionType, args: Sequence[Any], options: dict[str, Any]) -> Names:
        signature = inspect.signature(function, follow_wrapped=False)
        given = dict(folded(signature.bind, *args, **options).arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                raise UnsupportedPython(f"**{name} cannot be used in a kernel")
            if name not in given and parameter.kind is parameter.VAR_POSITIONAL:
                given[name] = ()
            elif name not in given:
                self.context.outer((function, "defaults"), lambda: _defaults(function), name)
                given[name] = self.context.outer((function, name), lambda x=parameter.default: x, name)  # type: ignore[misc]
        return given

    def _inline(self, function: FunctionType, args: Sequence[Any], options: dict[str, Any]) -> Any:
        context, builder = self.context, self.builder
        if len(context.frames) >= _DEEPEST or any(frame.function is function for frame in context.frames):
            raise UnsupportedPython(f"{function.__name__} calls itself, or calls go too deep; a kernel has no stack")
        names, body = self._bound(function, args, options), definition_of(function).body
        context.outer((function, "code"), lambda: function.__code__, "")
        frame = Frame(
            function, names, Junction(builder, {}, in_step=False), Variable(BOOL), function.__code__.co_firstlineno
        )
        context.frames.append(frame)
        *rest, last = body if isinstance(body[-1], ast.Return) else [*body, ast.Return(None, lineno=body[-1].lineno)]
        assert isinstance(last, ast.Return)
        if not any(isinstance(node, ast.Return) for statement in rest for node in ast.walk(statement)):
            self.block(rest)
            frame.line = last.lineno
            result = self.expressions.value(last.value) if last.value and frame.names is not None else None
        else:
            builder.add(Assign(frame.returned, constant(False, BOOL)))
            with builder.block() as once:
                self.block([*rest, last])
                builder.add(Jump("break"))
            builder.add(Repeat(once, once=True))
            result = usable((frame.returns.close() or {}).get(""), f"what {function.__name__} returns")
        context.frames.pop()
        return result

    def block(self, statements: Sequence[ast.stmt]) -> None:
        frame = self.context.frame
        for node in statements:
            if frame.names is None:
                return
            frame.line = node.lineno
            if self.context.debug:
                self.builder.add(Line(frame.function.__code__.co_filename, node.lineno))
            lower = getattr(self, f"_{type(node).__name__}", None)
            if lower is None:
                raise unsupported(node)
            lower(node)

    @property
    def _names(self) -> Names:
        assert self.context.frame.names is not None
        return self.context.frame.names

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if isinstance(value, Num) and value.expr.args:
                self.builder.compute(parts(value.value)) if value.single is None else None
            self._names[target.id] = replace(value, name=target.id) if _nameless(value) else value
        elif isinstance(target, ast.Tuple | ast.List):
            if type(value) is not tuple or len(value) != len(target.elts):
                raise UnsupportedPython(f"{described(value)} cannot be unpacked into {len(target.elts)} names")
            for element, item in zip(target.elts, value, strict=True):
                self._assign(element, item)
        elif isinstance(target, ast.Subscript):
            arrays.set_item(self.context, self._array(target), self.expressions.value(target.slice), value)
        else:
            raise UnsupportedPython("a kernel can assign only to names and to an array's elements")

    def _array(self, target: ast.Subscript) -> Array:
        owner = self.expressions.value(target.value)
        if not isinstance(owner, Array):
            raise UnsupportedPython(f"only an array's elements can be assigned to, and this is {described(owner)}")
        return owner

    def _Assign(self, node: ast.Assign) -> None:
        value = self.expressions.value(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._assign(node.target, self.expressions.value(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        value, operator = self.expressions.value, self.expressions.operator
        if isinstance(node.target, ast.Subscript):
            array, key = self._array(node.target), value(node.target.slice)
            new = operator(node.op, arrays.item(self.context, array, key), value(node.value))
            arrays.set_item(self.context, array, key, new)
        else:
            self._assign(node.target, operator(node.op, value(node.target), value(node.value)))

    def _Expr(self, node: ast.Expr) -> None:
        self.expressions.value(node.value)

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _branch(self, condition: bool | Num, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if not isinstance(condition, Num):
            return then() if condition else otherwise()
        context, names, blocks = self.context, self._names, []
        junction = Junction(self.builder, names)
        for holds, lower in ((True, then), (False, otherwise)):
            context.frame.names = names
            with self.builder.block() as block, context.given(condition, holds):
                lower()
                if context.frame.names is not None:
                    junction.arrive(self._names, condition.uniform)
            blocks.append(block)
        self.builder.add(If(condition.expr, *blocks))
        context.frame.names = junction.close()

    def _If(self, node: ast.If) -> None:
        self._branch(
            self.expressions.condition(node.test), lambda: self.block(node.body), lambda: self.block(node.orelse)
        )

    def _leave(self, junction: Junction, names: Names, kind: str, loops: Sequence[Loop]) -> None:
        together = self.context.together
        for loop in loops:
            if kind == "continue":
                loop.skipping |= not together
            else:
                loop.scattered |= not together
        junction.arrive(names, together)
        self.builder.add(Jump(kind))
        self.context.frame.names = None

    def _Break(self, node: ast.Break) -> None:
        self._leave((loop := self.context.frame.loops[-1]).after, self._names, "break", [loop])

    def _Continue(self, node: ast.Continue) -> None:
        self._leave((loop := self.context.frame.loops[-1]).again, self._names, "continue", [loop])

    def _Return(self, node: ast.Return) -> None:
        frame, result = self.context.frame, node.value and self.expressions.value(node.value)
        frame.scattered |= not self.context.together
        for loop in frame.loops:
            loop.returns = True
        self.builder.add(Assign(frame.returned, constant(True, BOOL)))
        self._leave(frame.returns, {"": result}, "break", frame.loops)

    def _loop(
        self, node: ast.For | ast.While, test: Callable[[], Any], start: Callable[[], None], models: Names
    ) -> None:
        """`models` has the types that some names are known to need."""
        context, builder, frame, ended = self.context, self.builder, self.context.frame, f"<ended {id(node)}>"
        entry = self._names | ({ended: False} if node.orelse else {})
        stored = [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        models = {name: changing(entry[name]) for name in stored if name in entry} | models
        marks, scattered = (len(builder.shared), len(context.index_checks), len(frame.returns.arrivals)), False

        def iteration() -> None:
            start()
            self.block(node.body)
            if frame.names is not None:
                loop.again.arrive(self._names, context.together)
                builder.add(Jump("continue"))
                frame.names = None
            loop.skipping = False

        def leave() -> None:
            self._leave(loop.after, self._names | ({ended: True} if node.orelse else {}), "break", [loop])

        while True:
            del builder.shared[marks[0] :], context.index_checks[marks[1] :], frame.returns.arrivals[marks[2] :]
            cells = {name: Cell(model) for name, model in models.items()}
            frame.loops.append(loop := Loop(Junction(builder, {}), Junction(builder, entry, in_step=False), scattered))
            with builder.block() as body:
                frame.names, frame.line = (
                    entry | {name: cell.read(builder) for name, cell in cells.items()},
                    node.lineno,
                )
                self._branch(test(), iteration, leave)
            frame.loops.pop()
            changed = dict.fromkeys(
                [*models, *(n for arrival in loop.again.arrivals for n in arrival.names if n in stored)]
            )
            found = {name: _next_model(loop.again, name, models, name in entry) for name in changed}
            if scattered == loop.scattered and all(n in models and form(found[n]) == form(models[n]) for n in found):
                break
            models, scattered = found, loop.scattered
        loop.again.fill(cells)
        builder.add(*(step for name, cell in cells.items() if name in entry for step in cell.filled(entry[name])))
        builder.add(Repeat(body))
        if loop.returns:
            builder.add(If(builder.read(frame.returned), [Jump("break")]))
        frame.names = loop.after.close()
        if frame.names is None and loop.returns:
            builder.add(Jump("break"))
        elif frame.names is not None and node.orelse:
            self._branch(truth(frame.names.pop(ended)), lambda: self.block(node.orelse), lambda: None)

    def _While(self, node: ast.While) -> None:
        self._loop(node, lambda: self.expressions.condition(node.test), lambda: None, {})

    def _range(self, node: ast.expr) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        """Start, stop and step, and what the loop's target gets for each count."""
        value = self.expressions.value
        function = value(node.func) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None
        if isinstance(node, ast.Call) and function is range and 1 <= len(node.args) <= 3 and not node.keywords:
            bounds = [as_int(value(arg)) for arg in node.args]
            return (*([0] if len(bounds) == 1 else []), *bounds, 1)[:3], lambda count: count
        counted = isinstance(node, ast.Call) and function is enumerate and len(node.args) == 1 and not node.keywords
        items = value(node.args[0] if isinstance(node, ast.Call) and counted else node)
        if not ((isinstance(items, Array) and items.shape) or type(items) is tuple):
            raise UnsupportedPython(f"a kernel loops over a range, an array or a tuple, and this is {described(items)}")

        def item(count: Any) -> Any:
            found = usable(self.expressions.item(items, count), "the loop's item")
            return (count, found) if counted else found

        return (0, items.shape[0] if isinstance(items, Array) else len(items), 1), item

    def _For(self, node: ast.For) -> None:
        call, value = node.iter, self.expressions.value
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and value(call.func) is internal.unrolled:
            for count in range(*map(value, call.args)):
                self._assign(node.target, count)
                self.block(node.body)
            return None
        ((first, stop, step), item), counter = self._range(node.iter), f"<counter {id(node)}>"
        if type(step) is int and step == 0:
            raise UnsupportedPython("range() arg 3 must not be zero")
        if is_constant((first, stop, step)) and not range(first, stop, step):
            return self.block(node.orelse)
        (low, high), ends, (least, most) = (lifted(x).bounds for x in (first, stop, step))
        reach = max(min(low, ends[0] + least + 1), WHOLE[0]), min(max(high, ends[1] + most - 1), WHOLE[1])
        bounds = low if least > 0 else reach[0], high if most < 0 else reach[1]
        self._names[counter] = first

        def test() -> Any:
            rising, falling = (truth(operate(name, self._names[counter], stop)) for name in ("less", "greater"))
            if least > 0 or most < 0:
                return rising if least > 0 else falling
            up, down = (operate(name, step, 0) for name in ("greater", "less"))
            return operate("bitwise_or", operate("bitwise_and", up, rising), operate("bitwise_and", down, falling))

        def start() -> None:
            count = self._names[counter]
            self._names[counter] = replace(lifted(operate("add", count, step)), bounds=bounds)
            self._assign(node.target, item(count))

        self._loop(node, test, start, {counter: replace(changing(first), bounds=bounds)})
        (self.context.frame.names or {}).pop(counter, None)


def _next_model(again: Junction, name: str, models: Names, has_value: bool) -> Any:
    """A name with no value before the loop is zero in its first iteration."""
    model = changing(again.model(name, *([models[name]] if name in models else [])))
    if not has_value and isinstance(model, Num) and model.is_int:
        model = replace(model, bounds=(min(model.bounds[0], 0), max(model.bounds[1], 0)))
    return widened(models.get(name), model)


def _defaults(function: FunctionType) -> tuple[Any, ...]:
    return (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())


def _nameless(value: Any) -> bool:
    return isinstance(value, Array) and not value.name.isidentifier()
