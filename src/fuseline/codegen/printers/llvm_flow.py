"""Print a user's kernel as LLVM assembly: the work of one thread, in scalars, with branches and loops.

The threads of a group run one after another on one core. At a barrier a thread saves its live values in its frame and
returns. When all threads have done so, each is called again and resumes after the barrier.
"""

from fuseline.codegen import ir
from fuseline.codegen.ir import Assign, Atomic, Exchange, Function, If, Jump, Line, Memory, Read, Repeat, Routine
from fuseline.codegen.printers.llvm import FunctionPrinter, Module, function_text, type_name
from fuseline.graph.ops.scalar import Expr

_ATOMICS = {"exchange": "xchg", "add": "add", "and": "and", "or": "or", "xor": "xor", "min": "min", "max": "max"}
_SHARES = 512  # a thread takes one such share of the groups at once, so that the counter is not fought over


def _padded(memory: Memory) -> int:
    return -(-memory.shared_length * memory.type.dtype.itemsize // 8) * 8


class FlowPrinter(FunctionPrinter):
    def __init__(self, module: Module, body: list[ir.Statement], exact: bool) -> None:
        super().__init__(module, exact)
        self.hoists, self.pauses = False, _has_barrier(body)
        self.cells: dict[object, tuple[str, str]] = {}  # of each variable, and of each value that outlives a barrier
        self.resumptions: list[str] = []
        self.frame_bytes, self.shared_bytes = 8, 0  # A frame starts with where its thread goes on.
        self._arrays: dict[Memory, str] = {}
        self._loops: list[str] = []
        self._kept: dict[Expr, str] = {}  # the line that would put a loaded value in a cell

    def _cell(self, owner: ir.Variable | Expr) -> str:
        if owner not in self.cells:
            type = type_name(owner.type)
            self.cells[owner] = self.emit(f"alloca {type}", self.entry), type
            self.entry.append(f"store {type} zeroinitializer, ptr {self.cells[owner][0]}")
        return self.cells[owner][0]

    def _keep(self, result: Expr) -> None:
        """Leave a mark where the value can be stored, should it be wanted after a barrier."""
        if self.pauses:
            self._kept[result] = f"store {type_name(result.type)} {self.names[result]}, ptr "
            self.blocks[-1].append(f";keep {self._kept[result]}")

    def lines(self) -> list[str]:
        stores = {f";keep {line}": line + self.cells[x][0] for x, line in self._kept.items() if x in self.cells}
        return [stores.get(line, line) for line in self.blocks[0] if line in stores or not line.startswith(";keep")]

    def define(self, expr: Expr, lines: list[str]) -> str:
        if expr.op == "variable":
            return self.emit(f"load {type_name(expr.type)}, ptr {self._cell(expr)}", lines)
        return "%thread" if expr.op == "thread" else super().define(expr, lines)

    def base(self, memory: Memory) -> str:
        if not memory.shared_length:
            return super().base(memory)
        if memory not in self._arrays:
            if not memory.private:
                text, self.shared_bytes = f"%shared, i32 {self.shared_bytes}", self.shared_bytes + _padded(memory)
            elif self.pauses:
                text, self.frame_bytes = f"%frame, i32 {self.frame_bytes}", self.frame_bytes + _padded(memory)
            else:
                text = self.emit(f"alloca [{memory.shared_length} x {type_name(memory.type)}]", self.entry) + ", i32 0"
            self._arrays[memory] = self.emit(f"getelementptr i8, ptr {text}", self.entry)
        return self._arrays[memory]

    def load(self, load: ir.Load) -> None:
        super().load(load)
        self._keep(load.result)

    def read(self, read: Read) -> None:
        text = f"load {type_name(read.result.type)}, ptr {self._cell(read.variable)}"
        self.names[read.result] = self.emit(text, self.blocks[-1])
        self._keep(read.result)

    def assign(self, assign: Assign) -> None:
        self.blocks[-1].append(f"store {self.typed(assign.value)}, ptr {self._cell(assign.variable)}")

    def branch(self, step: If) -> None:
        condition, label = self.name(step.condition), self.fresh()
        then, otherwise = self.nested(step.then), self.nested(step.otherwise)
        self.blocks[-1] += [f"br i1 {condition}, label %{label}.then, label %{label}.else"]
        for name, lines in (("then", then), ("else", otherwise)):
            self.blocks[-1] += [f"{label}.{name}:", *lines, f"br label %{label}.end"]
        self.blocks[-1].append(f"{label}.end:")
        if _has_barrier([step]):
            self.names.clear()

    def repeat(self, step: Repeat) -> None:
        if _has_barrier([step]):
            self.names.clear()
        self._loops.append(label := self.fresh())
        body, again = self.nested(step.body), f"br label %{label}.continue"
        self.blocks[-1] += [again, f"{label}.continue:", *body, again, f"{self._loops.pop()}.break:"]

    def jump(self, jump: Jump) -> None:
        self.blocks[-1] += [f"br label %{self._loops[-1]}.{jump.kind}", f"{self.fresh()}.never:"]

    def mark(self, line: Line) -> None:
        self.blocks[-1].append(f"; {line}")

    def has_atomic(self, atomic: Atomic) -> bool:
        return atomic.value.type.kind != "f" or atomic.op == "add"

    def atomic(self, atomic: Atomic) -> None:
        pointer, value, lines = self.pointer(atomic), self.typed(atomic.value), self.blocks[-1]
        if atomic.expected is not None:
            pair = self.emit(f"cmpxchg {pointer}, {self.typed(atomic.expected)}, {value} monotonic monotonic", lines)
            name = self.emit(f"extractvalue {{ {type_name(atomic.value.type)}, i1 }} {pair}, 0", lines)
        else:
            kind = atomic.value.type.kind
            prefix = "f" if kind == "f" else "u" if kind == "u" and atomic.op in ("min", "max") else ""
            name = self.emit(f"atomicrmw {prefix}{_ATOMICS[atomic.op]} {pointer}, {value} monotonic", lines)
        if atomic.result is not None:
            self.names[atomic.result] = name
            self._keep(atomic.result)

    def cooperate(self, exchange: Exchange | None) -> None:
        self.resumptions.append(label := self.fresh())
        self.blocks[-1] += [f"store i32 {len(self.resumptions)}, ptr %frame", "br label %pause", f"{label}:"]
        self.names.clear()


def _has_barrier(body: list[ir.Statement]) -> bool:
    return any(isinstance(step, ir.Barrier) for step in ir.statements_in(body))


def routine_text(routine: Routine, name: str, module: Module, exact: bool) -> str:
    printer = FlowPrinter(module, list(routine.body), exact)
    printer.names.update({parameter: f"%a{number}" for number, parameter in enumerate(routine.parameters)})
    printer.statements(routine.body)
    result, parameters = printer.typed(routine.result), ", ".join(map(printer.typed, routine.parameters))
    head = f"define internal {type_name(routine.result.type)} @{name}({parameters}) #0"
    return function_text(head, ["entry:", *printer.entry, *printer.lines(), f"ret {result}"])


def _item(function: Function, module: Module) -> tuple[str, FlowPrinter]:
    """One thread, from its start or from where it paused. It returns whether it has paused again."""
    printer, index = FlowPrinter(module, list(function.body), function.exact), type_name(module.kernel.index)
    printer.statements(function.body)
    lines, pause = printer.lines(), list[str]()
    if printer.pauses:
        restore = ["br i1 %fresh, label %start, label %restore", "restore:"]
        for cell, type in printer.cells.values():
            slot = printer.emit(f"getelementptr i8, ptr %frame, i32 {printer.frame_bytes}", printer.entry)
            restore.append(f"store {type} {printer.emit(f'load {type}, ptr {slot}', restore)}, ptr {cell}")
            pause.append(f"store {type} {printer.emit(f'load {type}, ptr {cell}', pause)}, ptr {slot}")
            printer.frame_bytes += 8
        cases = " ".join(f"i32 {number}, label %{label}" for number, label in enumerate(printer.resumptions, start=1))
        restore += ["%state = load i32, ptr %frame", f"switch i32 %state, label %over [{cases}]", "start:"]
        lines = [
            *restore,
            *lines,
            "store i32 0, ptr %frame",
            "br label %over",
            "pause:",
            *pause,
            "ret i1 true",
            "over:",
        ]
    parameters = f"ptr noalias %arguments, {index} %group, {index} %thread, ptr noalias %shared, ptr noalias %frame"
    head = f"define internal i1 @item({parameters}, i1 %fresh) alwaysinline #0"
    return function_text(head, ["entry:", *printer.entry, *lines, "ret i1 false"]), printer


def groups_text(function: Function, module: Module) -> str:
    (item, printer), index, threads = _item(function, module), type_name(module.kernel.index), function.threads
    frame = printer.frame_bytes * printer.pauses
    module.declare("ptr", "malloc", ["i64"])
    module.declare("void", "free", ["ptr"])
    lines = f"""\
entry:
%shared = call ptr @malloc(i64 {printer.shared_bytes + frame * threads + 8})
%frames = getelementptr i8, ptr %shared, i32 {printer.shared_bytes}
%share = udiv {index} %tasks, {_SHARES}
%each = add {index} %share, 1
br label %take
take:
%first = atomicrmw add ptr %counter, {index} %each monotonic
%last = add {index} %first, %each
br label %choose
choose:
%group = phi {index} [%first, %take], [%following, %finished]
%exists = icmp slt {index} %group, %tasks
br i1 %exists, label %round, label %done
round:
%fresh = phi i1 [true, %choose], [false, %turned]
br label %turn
turn:
%thread = phi {index} [0, %round], [%next, %turn]
%some = phi i1 [false, %round], [%any, %turn]
%frame = getelementptr [{frame} x i8], ptr %frames, {index} %thread
%paused = call i1 @item(ptr %arguments, {index} %group, {index} %thread, ptr %shared, ptr %frame, i1 %fresh)
%any = or i1 %some, %paused
%next = add nuw nsw {index} %thread, 1
%more = icmp ult {index} %next, {threads}
br i1 %more, label %turn, label %turned
turned:
br i1 %any, label %round, label %finished
finished:
%following = add {index} %group, 1
%mine = icmp slt {index} %following, %last
br i1 %mine, label %choose, label %take
done:
call void @free(ptr %shared)
ret void"""
    head = f"define void @{function.name}(ptr noalias %arguments, ptr %counter, {index} %tasks) #0"
    return f"{item}\n\n{function_text(head, lines.splitlines())}"
