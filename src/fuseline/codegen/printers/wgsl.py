"""Print the loop IR as WGSL."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.codegen import ir
from fuseline.codegen.ir import Atomic, Exchange, Function, Kernel, Load, Loop, Routine, Store
from fuseline.codegen.printers.base import BracedPrinter, UnsupportedByDevice
from fuseline.codegen.printers.wgsl_expressions import Abilities, Expressions, Library
from fuseline.codegen.printers.wgsl_memory import Binding, Bindings, Shared, register
from fuseline.errors import CompileError
from fuseline.graph.ops.scalar import F64, Expr

# A loop of two iterations shows whether the driver has stopped running loops. The binding comes after all others.
WITNESS_BINDING = 999
WITNESS = f"@group(0) @binding({WITNESS_BINDING}) var<storage, read_write> cut_short: u32;"
_TEST_LOOP = "var turns = 0u; while (turns < args.zero + 2u) { turns += 1u; } if (turns < 2u) { cut_short = 1u; }"


class _Module(Library):
    def __init__(self, abilities: Abilities) -> None:
        super().__init__(abilities)
        self._routines: dict[Routine, str] = {}

    def routine(self, routine: Routine, exact: bool) -> str:
        if routine not in self._routines:
            name = self._routines[routine] = f"routine{len(self._routines)}"
            printer = _FunctionPrinter(self, Function(name, 1, routine.arrays, routine.body, exact, True), None)
            printer.names.update({parameter: f"a{number}" for number, parameter in enumerate(routine.parameters)})
            printer.statements(routine.body)
            printer.blocks[0].append(f"return {printer.name(routine.result)};")
            parameters = [f"a{number}: {register(x.type)}" for number, x in enumerate(routine.parameters)]
            result = register(routine.result.type)
            head = f"fn {name}({', '.join(['wanted: bool', *parameters])}) -> {result} {{"
            lines = [head, f"if (!wanted) {{ return {result}(); }}", *printer.lines()]
            self.functions[name] = "\n    ".join(lines) + "\n}"
        return self._routines[routine]


class _FunctionPrinter(Expressions, BracedPrinter):
    def __init__(self, module: _Module, function: Function, bindings: Bindings | None) -> None:
        super().__init__(module, function.exact)
        self.bindings, self.shared, self.hoists = bindings, Shared(function), not function.branches

    def lines(self) -> list[str]:
        variables = [f"var {name}: {register(variable.type)};" for variable, name in self.variables.items()]
        return [*self.shared.declarations(private=True), *variables, *self.blocks[0]]

    def _memory(self, access: Load | Store | Atomic) -> Bindings | Shared:
        return self.shared if access.memory.shared_length or self.bindings is None else self.bindings

    def declare(self, expr: Expr, text: str, lines: list[str]) -> str:
        self.names[expr] = name = self.fresh()
        lines.append(f"let {name} = {text};")
        return name

    def has_atomic(self, atomic: Atomic) -> bool:
        """Atomic memory holds unsigned words."""
        kind = atomic.value.type.kind
        return kind == "u" or (kind == "i" and atomic.op not in ("min", "max"))

    def atomic(self, atomic: Atomic) -> None:
        index, name, memory = self.name(atomic.index), self.fresh(), self._memory(atomic)
        value, type = self.name(atomic.value), atomic.value.type
        if type.bits == 64:  # In two halves, which is right once all are done.
            if atomic.op != "add" or atomic.result is not None or isinstance(memory, Shared):
                raise UnsupportedByDevice("64-bit atomics")
            low, high = (f"u32(bitcast<u64>({value}) >> {shift}u)" for shift in (0, 32))
            forms = [
                f"{name} = {high} + u32(atomicAdd(&@, {low}) > ~{low});",
                f"if ({name} != 0u) {{ atomicAdd(&@, {name}); }}",
            ]
        elif atomic.expected is not None:  # WGSL's may fail for no reason.
            expected = self.name(atomic.expected)
            done = f"if (r.exchanged || r.old_value != {expected}) {{ {name} = r.old_value; break; }}"
            forms = [f"loop {{ let r = atomicCompareExchangeWeak(&@, {expected}, {value}); {done} }}"]
        else:
            forms = [f"{name} = atomic{atomic.op.title()}(&@, bitcast<u32>({value}));"]
        self.blocks[-1] += [f"var {name} = 0u;", *(memory.act(atomic, index, *step) for step in enumerate(forms))]
        if atomic.result is not None:
            self.declare(atomic.result, f"bitcast<{register(type)}>({name})", self.blocks[-1])

    def load(self, load: Load) -> None:
        index, mask, name = self.name(load.index), load.mask is not None and self.name(load.mask), self.fresh()
        declarations, fetch, values = self._memory(load).load(load, index, name)
        self.blocks[-1] += [declarations, f"if ({mask}) {{ {fetch} }}" if mask else fetch]
        self.lanes[load.result] = [self.once(value, self.blocks[-1]) for value in values]
        self.names[load.result] = self.lanes[load.result][0]

    def store(self, store: Store) -> None:
        index, value = self.name(store.index), self.name(store.value)
        action = self._memory(store).store(store, index, self.lanes[store.value] if store.value.lanes > 1 else [value])
        self.blocks[-1].append(f"{'' if store.mask is None else f'if ({self.name(store.mask)}) '}{{ {action} }}")

    def loop(self, loop: Loop) -> None:
        start, stop, lines = self.name(loop.start), self.name(loop.stop), self.blocks[-1]
        state, counter = [self.fresh() for _ in loop.results], self.fresh()
        lines += [f"var {name} = {self.name(value)};" for name, value in zip(state, loop.initial, strict=True)]
        self.names[loop.counter] = counter
        self.blocks.append([])
        for carried, name in zip(loop.carried, state, strict=True):
            self.names[carried] = self.fresh()
            self.blocks[-1].append(f"let {self.names[carried]} = {name};")
        self.statements(loop.body)
        self.name_all(loop.following)
        following = [self.name(value) for value in loop.following]
        body = self.blocks.pop() + [f"{name} = {value};" for name, value in zip(state, following, strict=True)]
        head = f"for (var {counter} = {start}; {counter} < {stop}; {counter} += {loop.step}) {{"
        lines += [head, *(f"    {line}" for line in body), "}"]
        self.names.update(zip(loop.results, state, strict=True))

    def cooperate(self, exchange: Exchange | None) -> None:
        if exchange is not None:
            raise CompileError("WGSL has no warps")
        rereads = self.bindings is not None and self.bindings.updates_in_place
        self.blocks[-1].append("workgroupBarrier();" + " storageBarrier();" * rereads)


def _entry_point(module: _Module, function: Function, number: int, bindings: Bindings) -> str:
    printer = _FunctionPrinter(module, function, bindings)
    if printer.shared.nbytes > module.abilities.shared_bytes:
        raise UnsupportedByDevice("shared memory for a kernel this large")
    printer.statements(function.body)
    head = [
        f"@compute @workgroup_size({function.threads}) fn run_{function.name}(@builtin(local_invocation_index) thread:"
        " u32, @builtin(workgroup_id) place: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {",
        "let group = place.y * grid.x + place.x;",
        f"if (group >= args.groups{number}) {{ return; }}",
    ]
    return "\n".join([*printer.shared.declarations(private=False), "\n    ".join(head + printer.lines()), "}"])


def print_wgsl(kernel: Kernel, abilities: Abilities, layout: Sequence[Binding] | None = None, piece: int = 0) -> str:
    """The arguments are the kernel's sizes, a zero, each function's count of groups, and the scalars.

    `layout` says how each buffer is bound, and `piece` how many bytes a piece has. By default each is one binding.
    """
    types = ir.types_in(kernel)
    if F64 in types and not abilities.float64:
        raise UnsupportedByDevice("float64")
    if any(type.bits == 64 for type in types) and not abilities.int64:
        raise UnsupportedByDevice("int64")
    module = _Module(abilities)
    bindings = Bindings(kernel, layout or [Binding(buffer.number, 1) for buffer in kernel.buffers], piece)
    fields = [f"size{number}: {register(kernel.index)}" for number in range(kernel.sizes)]
    fields += ["zero: u32", *(f"groups{number}: u32" for number in range(len(kernel.functions)))]
    fields += [f"scalar{n}: {'u32' if type.kind == 'b' else register(type)}" for n, type in enumerate(kernel.scalars)]
    arguments = "struct Arguments {\n" + "".join(f"    @size(8) {field},\n" for field in fields) + "}"
    entry_points = [_entry_point(module, function, n, bindings) for n, function in enumerate(kernel.functions)]
    declarations = ["@group(0) @binding(0) var<uniform> args: Arguments;", *bindings.declarations()]
    if abilities.tires and any("while" in text for text in (*module.functions.values(), *entry_points)):
        declarations.append(WITNESS)
        entry_points = [f"{text.removesuffix('}')}    {_TEST_LOOP}\n}}" for text in entry_points]
    return "\n".join([arguments, *declarations, *module.functions.values(), *entry_points]) + "\n"
