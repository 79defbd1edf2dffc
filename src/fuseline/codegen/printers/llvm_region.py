"""Print a compiled loop as LLVM assembly: `void region(state)`, and a function for each part that threads share."""

from collections.abc import Callable, Sequence
from typing import Any

from fuseline.codegen import ir, regions
from fuseline.codegen.printers import llvm_objects
from fuseline.codegen.printers.llvm import FunctionPrinter, Module, function_text, type_name
from fuseline.codegen.printers.llvm_flow import FlowPrinter
from fuseline.codegen.printers.llvm_module import ATTRIBUTES, REGION_CODE
from fuseline.graph.ops.scalar import Expr, Type


class _Module(Module):
    def __init__(self) -> None:
        super().__init__(ir.Kernel(regions.STATE.type, 0, (), (), ()), False, dict.fromkeys(llvm_objects.DECLARATIONS))
        self.functions: list[str] = []

    def libm(self, name: str, type: Type, lanes: int, arity: int) -> str:
        """Nothing reads `errno`, so a call may be moved or shared."""
        function = super().libm(name, type, lanes, arity)
        plain = f"declare {super().libm(name, type, 1, arity)}({', '.join([type_name(type)] * arity)})"
        del self.declarations[plain]
        self.declarations[f"{plain} nounwind willreturn memory(none)"] = None
        return function


class _RegionPrinter(FlowPrinter):
    """A value that a statement made keeps its name. Any other is computed again outside the block that needed it."""

    module: _Module

    def __init__(self, module: _Module) -> None:
        super().__init__(module, [], exact=True)
        self.made: dict[Expr, str] = {}
        self.exits: dict[int, None] = {}
        self._cells_of: dict[Expr, ir.Variable] = {}  # of the values that are kept
        self.captured: list[Expr] = []  # from the function that starts this one
        self._labels: dict[ir.Block, str] = {}
        self._levels: dict[Expr, int] = {}  # the block that each value of a loop nest is made in
        self._floor = 0  # the block around the present nest, to which what does not change in it is hoisted
        self._printers: dict[type, Callable[[Any], None]] = {
            ir.Load: self.load,
            ir.Store: self.store,
            ir.Loop: self.loop,
            ir.Compute: lambda step: self.name_all(step.values),
            ir.Read: self.read,
            ir.Assign: self.assign,
            ir.If: self.branch,
            ir.Repeat: self.repeat,
            ir.Block: self._block,
            ir.Break: self._break,
            regions.Exit: self._exit,
            regions.Keep: self._keep_in_a_cell,
            regions.Call: self._call,
            regions.Compress: self._compress,
            regions.Parallel: self._parallel,
        }

    def statements(self, statements: Sequence[Any]) -> None:
        for statement in statements:
            self._printers[type(statement)](statement)

    def _level(self, expr: Expr) -> int:
        inside = max([self._levels.get(arg, 0) for arg in expr.args], default=0)
        return min(max(inside, self._floor), len(self.blocks) - 1)

    def name_in_order(self, exprs: Sequence[Expr]) -> None:
        for expr in exprs:
            if (other := self.substitute(expr)) is not None:
                self.names[expr], self._levels[expr] = self.name(other), self._levels.get(other, 0)
            elif expr in self._cells_of:
                text = f"load {type_name(expr.type)}, ptr {self._cell(self._cells_of[expr])}"
                self.names[expr], self._levels[expr] = self.emit(text, self.blocks[self._floor]), self._floor
            elif expr.op == "variable":
                self.names[expr] = self.define(expr, self.entry)
            else:
                level = self._levels[expr] = self._level(expr)
                self.names[expr] = self.define(expr, self.blocks[level])

    def _made_here(self, *variables: Expr, deeper: int = 0) -> None:
        self._levels.update(dict.fromkeys(variables, len(self.blocks) - 1 + deeper))

    def load(self, load: ir.Load) -> None:
        super().load(load)
        self._made_here(load.result)

    def read(self, read: ir.Read) -> None:
        super().read(read)
        self._made_here(read.result)

    def _keep_in_a_cell(self, keep: regions.Keep) -> None:
        self.assign(ir.Assign(keep.variable, keep.value))
        self._cells_of[keep.value] = keep.variable

    def _forget_since(self, count: int) -> None:
        while len(self.names) > count:
            expr, name = self.names.popitem()
            if expr.op == "variable":
                self.made[expr] = name

    def nested(self, statements: Sequence[Any]) -> list[str]:
        count, floor, self._floor = len(self.names), self._floor, len(self.blocks)
        self.blocks.append([])
        self.statements(statements)
        self._forget_since(count)
        self._floor = floor
        return self.blocks.pop()

    def loop(self, loop: ir.Loop) -> None:
        self.name_all([loop.start, loop.stop, *loop.initial])
        count = len(self.names)
        self._made_here(*loop.results)
        self._made_here(loop.counter, *loop.carried, deeper=1)
        super().loop(loop)
        self._forget_since(count)

    def branch(self, step: ir.If) -> None:
        condition, label = self.name(step.condition), self.fresh()
        self.blocks[-1].append(f"br i1 {condition}, label %{label}.then, label %{label}.else")
        for name, body in (("then", step.then), ("else", step.otherwise)):
            self.blocks[-1] += [f"{label}.{name}:", *self.nested(body), f"br label %{label}.end"]
        self.blocks[-1].append(f"{label}.end:")

    def repeat(self, step: ir.Repeat) -> None:
        again = f"br label %{(label := self.fresh())}"
        self.blocks[-1] += [again, f"{label}:", *self.nested(step.body), again, f"{label}.never:"]

    def substitute(self, expr: Expr) -> Expr | None:
        """One number goes to libm, as it does in Python."""
        return None if expr.lanes == 1 and expr.op == "call" else super().substitute(expr)

    def define(self, expr: Expr, lines: list[str]) -> str:
        if expr.op == "variable":
            if expr not in self.made:
                place = self.emit(f"getelementptr i64, ptr %arguments, i32 {len(self.captured)}", self.entry)
                self.made[expr] = self.emit(f"load {type_name(expr.type)}, ptr {place}", self.entry)
                self.captured.append(expr)
            return self.made[expr]
        if expr.op == "count":
            bits = f"i{expr.args[0].lanes}"
            word = self.emit(f"bitcast {self.typed(expr.args[0])} to {bits}", lines)
            count = self.emit(f"call {self.module.declare(bits, f'llvm.ctpop.{bits}', [bits])}({bits} {word})", lines)
            return count if bits == "i64" else self.emit(f"zext {bits} {count} to i64", lines)
        return FunctionPrinter.define(self, expr, lines)

    def base(self, memory: ir.Memory) -> str:
        assert isinstance(memory, ir.Pointer)
        if self.made.get(memory.address) == "%state":
            return "%words"
        return self.emit(f"inttoptr {self.typed(memory.address)} to ptr", self.blocks[-1])

    def pointer(self, access: ir.Load | ir.Store | ir.Atomic | ir.Prefetch) -> str:
        is_first = access.index.op == "constant" and not access.index.detail
        return f"ptr {self.base(access.memory)}" if is_first else super().pointer(access)

    def _block(self, block: ir.Block) -> None:
        label = self._labels[block] = self.fresh()
        self.blocks[-1] += [*self.nested(block.body), f"br label %{label}", f"{label}:"]

    def _break(self, jump: ir.Break) -> None:
        self.blocks[-1] += [f"br label %{self._labels[jump.block]}", f"{self.fresh()}.never:"]

    def _exit(self, exit: regions.Exit) -> None:
        self.exits[exit.number], label = None, self.fresh()
        test = "" if exit.unless is None else f"{self.typed(exit.unless)}, label %{label}, "
        self.blocks[-1] += [f"br {test}label %exit{exit.number}{', !prof !1' * bool(test)}", f"{label}:"]

    def _call(self, call: regions.Call) -> None:
        args, lines = ", ".join(map(self.typed, call.args)), self.blocks[-1]
        result = "void" if call.result is None else type_name(call.result.type)
        if isinstance(call.function, Expr):
            function = f"{result} {self.emit(f'inttoptr {self.typed(call.function)} to ptr', lines)}"
        elif call.function in llvm_objects.OWN_FUNCTIONS:
            function = f"{result} @{call.function}"
        else:
            function = self.module.declare(result, call.function, [type_name(arg.type) for arg in call.args])
        if call.result is None:
            lines.append(f"call {function}({args})")
        else:
            self.made[call.result] = self.emit(f"call {function}({args})", lines)
            self._made_here(call.result)

    def _compress(self, store: regions.Compress) -> None:
        lanes, kind = store.value.lanes, store.value.type
        suffix = f"v{lanes}{'f' if kind.kind == 'f' else 'i'}{kind.bits}"
        types = [type_name(kind, lanes), "ptr", f"<{lanes} x i1>"]
        function = self.module.declare("void", f"llvm.masked.compressstore.{suffix}", types)
        pointer = self.pointer(ir.Store(store.memory, store.index, store.value, None))
        self.blocks[-1].append(f"call {function}({self.typed(store.value)}, {pointer}, {self.typed(store.mask)})")

    def _parallel(self, step: regions.Parallel) -> None:
        inner, name, lines = _RegionPrinter(self.module), f"shared{len(self.module.functions)}", self.blocks[-1]
        inner.made[step.task] = "%task"
        inner.statements(step.body)
        take = ["br label %take", "take:", "%task = atomicrmw add ptr %counter, i64 1 monotonic"]
        take += ["%more = icmp slt i64 %task, %tasks", "br i1 %more, label %work, label %done", "work:"]
        body = ["entry:", *inner.entry, *take, *inner.blocks[0], "br label %take", "done:", "ret void"]
        head = f"define internal void @{name}(ptr noalias %arguments, ptr %counter, i64 %tasks) #0"
        self.module.functions.append(function_text(head, body))
        # The words of the pool's Step come first, and then the arguments.
        block = self.emit(f"alloca [{4 + len(inner.captured)} x i64]", self.entry)
        places = [self.emit(f"getelementptr i64, ptr {block}, i32 {n}", lines) for n in range(5 + len(inner.captured))]
        words = [f"ptr @{name}", f"ptr {places[4]}", *map(self.typed, (step.tasks, step.threads, *inner.captured))]
        lines += [f"store {word}, ptr {place}" for word, place in zip(words, places, strict=False)]
        run, slots = (self.emit(f"inttoptr {self.typed(address)} to ptr", lines) for address in step.pool)
        lines.append(f"call void {run}(ptr {slots}, ptr {block}, i64 1)")


def print_region(body: Sequence[Any]) -> str:
    """Every way through the body ends in an exit."""
    printer = _RegionPrinter(module := _Module())
    printer.made[regions.STATE] = "%state"
    printer.statements(body)
    lines = ["entry:", "%words = inttoptr i64 %state to ptr", *printer.entry, *printer.blocks[0], "unreachable"]
    for number in printer.exits:
        lines += [f"exit{number}:", f"store i64 {number}, ptr %words", "ret void"]
    region = function_text("define void @region(i64 %state) #0", lines)
    parts = [REGION_CODE, region, *module.functions, llvm_objects.OBJECT_FUNCTIONS, *module.declarations, ATTRIBUTES]
    return "\n\n".join([*parts, '!1 = !{!"branch_weights", i32 100000, i32 1}\n'])
