"""Check the loop IR before it is printed: C would convert a mistyped operand in silence."""

from collections.abc import Sequence

from fuseline.codegen import ir
from fuseline.codegen.ir import Compute, Exchange, Kernel, Load, Loop, Statement, Store
from fuseline.errors import CompileError
from fuseline.graph.ops.scalar import BOOL, F32, U16, Expr

# The kinds of type on which each operation works, where all its operands have one type.
_UNIFORM = dict.fromkeys(("add", "sub", "mul", "div"), "iuf") | dict.fromkeys(("rem", "shl", "shr"), "iu")
_UNIFORM |= dict.fromkeys(("and", "or", "xor"), "biu") | dict.fromkeys(("neg", "call"), "f")
_UNIFORM |= dict.fromkeys(("shuffle", "pack", "spread"), "biuf") | {"count_bits": "u"}
_LEAVES = ("constant", "size", "scalar", "thread", "group", "ramp")


def _malformed(what: str) -> CompileError:
    return CompileError(f"fuseline generated a malformed kernel: {what}")


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise _malformed(what)


def _well_typed(expr: Expr) -> bool:
    types = [arg.type for arg in expr.args]
    if expr.op in _UNIFORM:
        return expr.type.kind in _UNIFORM[expr.op] and set(types) == {expr.type}
    if expr.op in ("lt", "le", "eq", "ne"):
        return expr.type == BOOL and types[0] == types[1]
    if expr.op == "bitcast":
        return types[0].bits == expr.type.bits
    if expr.op == "invoke":
        return types == [BOOL, *(parameter.type for parameter in expr.detail.parameters)]
    if expr.op == "convert":
        return expr.type != BOOL
    expected = {"select": [BOOL, expr.type, expr.type], "from_half": [U16], "to_half": [F32], "nearest_bfloat": [F32]}
    expected["patch"] = [BOOL, *[expr.type] * (len(types) - 1)]
    return types == expected.get(expr.op) or expr.op in _LEAVES


class _Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self.index = kernel.index
        self.scopes: list[set[Expr]] = []

    def use(self, *exprs: Expr | None) -> None:
        waiting = [expr for expr in exprs if expr is not None]
        while waiting:
            expr = waiting.pop()
            _require(expr.depth < len(self.scopes), "a value is used outside its loop")
            if expr not in self.scopes[expr.depth]:
                _require(expr.op != "variable", "a variable is used where it is not defined")
                if not _well_typed(expr):  # Making the message would take longer than all the checks.
                    raise _malformed(f"{expr.op} gives {expr.type} from {[arg.type for arg in expr.args]}")
                if expr.op != "shuffle":
                    _require(all(arg.lanes in (1, expr.lanes) for arg in expr.args), f"{expr.op} mixes lane counts")
                self.scopes[expr.depth].add(expr)
                waiting += expr.args

    def access(self, access: Load | Store, value: Expr) -> None:
        self.use(access.index, access.mask, getattr(access.memory, "address", None))
        _require(value.type == access.memory.type, f"{value.type} does not match memory of {access.memory.type}")
        _require(access.index.type == self.index and access.index.lanes in (1, value.lanes), "bad index")
        _require(
            access.mask is None or (access.mask.type == BOOL and access.mask.lanes in (1, value.lanes)), "bad mask"
        )

    def flow(self, statement: Statement) -> None:
        if isinstance(statement, ir.Read):
            self.scopes[-1].add(statement.result)
        elif isinstance(statement, ir.Vote):
            self.use(statement.word)
            self.scopes[-1].add(statement.result)
        elif isinstance(statement, ir.Prefetch):
            self.use(statement.index)
        elif isinstance(statement, ir.Assign):
            self.use(statement.value)
            _require(statement.value.type == statement.variable.type, "a variable changes its type")
        elif isinstance(statement, ir.If):
            self.use(statement.condition)
            _require(statement.condition.type == BOOL, "bad condition")
            self.block(statement.then, (), ())
            self.block(statement.otherwise, (), ())
        elif isinstance(statement, ir.Repeat | ir.Block):
            self.block(statement.body, (), ())
        elif isinstance(statement, ir.Atomic):
            self.use(statement.index, statement.value, statement.expected)
            _require(statement.value.type.bits == statement.memory.type.bits, "an atomic has the wrong width")
            self.scopes[-1].update([] if statement.result is None else [statement.result])

    def block(self, statements: Sequence[Statement], defined: Sequence[Expr], yielded: Sequence[Expr]) -> None:
        self.scopes.append(set(defined))
        for statement in statements:
            if isinstance(statement, Load):
                self.access(statement, statement.result)
                self.scopes[-1].add(statement.result)
            elif isinstance(statement, Store):
                self.use(statement.value)
                self.access(statement, statement.value)
            elif isinstance(statement, Exchange):
                self.use(statement.value)
                self.scopes[-1].add(statement.result)
            elif isinstance(statement, Compute):
                self.use(*statement.values)
            elif isinstance(statement, Loop):
                self.use(statement.start, statement.stop, *statement.initial)
                for old, new in zip(statement.carried, statement.following, strict=True):
                    _require((old.type, old.lanes) == (new.type, new.lanes), "a loop changes its state's type")
                self.block(statement.body, (statement.counter, *statement.carried), statement.following)
                self.scopes[-1].update(statement.results)
            else:
                self.flow(statement)
        self.use(*yielded)
        self.scopes.pop()


def verify(kernel: Kernel) -> Kernel:
    for function in kernel.functions:
        _Verifier(kernel).block(function.body, (), ())
    return kernel
