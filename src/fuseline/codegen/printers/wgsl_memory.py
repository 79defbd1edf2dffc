"""How WGSL holds and reaches a kernel's memory.

A binding is an array of 32-bit words, so one serves every dtype that views its block; two bindings must never
overlap. A store of less than a word is atomic, since a neighbour may be writing the rest of it. A block larger
than a binding comes in pieces.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from fuseline.codegen.ir import Atomic, Function, Kernel, Load, Memory, Store, statements_in
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.graph.ops.scalar import Type

_MemoryOperation: TypeAlias = Load | Store | Atomic


class Binding(NamedTuple):
    first: int  # the first of the kernel's buffers that is this same block
    pieces: int


def register(type: Type) -> str:
    return "bool" if type.kind == "b" else f"{type.kind}{max(type.bits, 32)}"


def narrowed(text: str, type: Type) -> str:
    """Wrap a register's value to a small integer type."""
    if type.kind not in "iu" or type.bits >= 32:
        return text
    return f"({text} & {(1 << type.bits) - 1:#x}u)" if type.kind == "u" else f"extractBits({text}, 0u, {type.bits}u)"


def _lanes(access: _MemoryOperation) -> int:
    return (access.result if isinstance(access, Load) else access.value).lanes


def _nbytes(access: _MemoryOperation) -> int:
    return _lanes(access) * access.memory.type.bits // 8


def _accesses(*functions: Function) -> list[_MemoryOperation]:
    return [
        step for function in functions for step in statements_in(function.body) if isinstance(step, _MemoryOperation)
    ]


def _vector(type: str, lanes: int) -> str:
    return type if lanes == 1 else f"vec{lanes}<{type}>"


def _parts(name: str, lanes: int) -> list[str]:
    return [name] if lanes == 1 else [f"{name}.{letter}" for letter in "xyzw"[:lanes]]


class Shared:
    """A function's own arrays. The same number of lanes is moved in every access to one."""

    def __init__(self, function: Function) -> None:
        self._prefix, accesses = f"{function.name}_array", [a for a in _accesses(function) if a.memory.shared_length]
        self._lanes = {access.memory: _lanes(access) for access in accesses}
        self._atomic = {access.memory for access in accesses if isinstance(access, Atomic)}
        self.nbytes = sum(a.shared_length * max(a.type.bits // 8, 4) for a in self._lanes if not a.private)

    def _type(self, array: Memory) -> str:
        return _vector(register(array.type), self._lanes[array])

    def declarations(self, private: bool) -> list[str]:
        return [
            f"var{'' if private else '<workgroup>'} {self._prefix}{array.number}: "
            f"array<{'atomic<u32>' if array in self._atomic else self._type(array)}, {array.shared_length // lanes}>;"
            for array, lanes in self._lanes.items()
            if array.private == private
        ]

    def _element(self, access: _MemoryOperation, index: str) -> str:
        assert _lanes(access) == self._lanes[access.memory]
        return f"{self._prefix}{access.memory.number}[u32({index}) >> {_lanes(access).bit_length() - 1}u]"

    def act(self, access: _MemoryOperation, index: str, step: int, form: str) -> str:
        return form.replace("@", self._element(access, index))

    def load(self, load: Load, index: str, name: str) -> tuple[str, str, list[str]]:
        type, element = self._type(load.memory), self._element(load, index)
        value = f"bitcast<{type}>(atomicLoad(&{element}))" if load.memory in self._atomic else element
        return f"var {name} = {type}();", f"{name} = {value};", _parts(name, _lanes(load))

    def store(self, store: Store, index: str, values: Sequence[str]) -> str:
        element, value = self._element(store, index), f"{self._type(store.memory)}({', '.join(values)})"
        return (
            f"atomicStore(&{element}, bitcast<u32>({value}));"
            if store.memory in self._atomic
            else f"{element} = {value};"
        )


def _from_words(words: Sequence[str], type: Type, lane: int, shift: str) -> str:
    if type.bits == 64:
        return f"bitcast<{register(type)}>(u64({words[2 * lane]}) | (u64({words[2 * lane + 1]}) << 32u))"
    word, bit = divmod(lane * type.bits, 32)
    text = words[word] if type.bits == 32 else f"({words[word]} >> ({shift} + {bit}u))"
    return narrowed(f"bitcast<{register(type)}>({text})", type)


def _to_words(values: Sequence[str], type: Type) -> list[str]:
    if type.bits == 64:
        return [f"u32(bitcast<u64>({value}) >> {shift}u)" for value in values for shift in (0, 32)]
    each, bits = 32 // type.bits, [narrowed(f"bitcast<u32>({value})", Type("u", type.bits)) for value in values]
    runs = [bits[start : start + each] for start in range(0, len(bits), each)]
    return ["(" + " | ".join(f"({x} << {lane * type.bits}u)" for lane, x in enumerate(run)) + ")" for run in runs]


class Bindings:
    def __init__(self, kernel: Kernel, layout: Sequence[Binding], piece: int) -> None:
        self._layout, self._piece, self._unsigned = layout, piece, f"u{kernel.index.bits}"
        accesses = [access for access in _accesses(*kernel.functions) if not access.memory.shared_length]
        stores = [access for access in accesses if isinstance(access, Store)]
        if any(store.atomic_maximum and store.memory.type.bits > 32 for store in stores):
            raise UnsupportedByDevice("64-bit atomics")
        self._atomic = {self._owner(store) for store in stores if store.atomic_maximum or _nbytes(store) < 4}
        self._atomic |= {self._owner(access) for access in accesses if isinstance(access, Atomic)}
        self._words = {binding.first: 1 if binding.first in self._atomic else 4 for binding in layout}  # in an element
        for access in accesses:
            self._words[self._owner(access)] = min(self._words[self._owner(access)], max(_nbytes(access) // 4, 1))
        self.updates_in_place = any(
            {self._owner(a) for a in own if not isinstance(a, Store)}
            & {self._owner(a) for a in own if not isinstance(a, Load)}
            for own in ([a for a in _accesses(function) if not a.memory.shared_length] for function in kernel.functions)
        )

    def _owner(self, access: _MemoryOperation) -> int:
        return self._layout[access.memory.number].first

    def declarations(self) -> list[str]:
        """Binding 0 is for the arguments. Then come each block's pieces, in the order of the buffers."""
        pieces = [(owner, piece) for owner in self._words for piece in range(self._layout[owner].pieces)]
        return [
            f"@group(0) @binding({number}) var<storage, read_write> buffer{owner}_{piece}: "
            f"array<{'atomic<u32>' if owner in self._atomic else _vector('u32', self._words[owner])}>;"
            for number, (owner, piece) in enumerate(pieces, start=1)
        ]

    def _at(self, access: _MemoryOperation, index: str, step: int, statement: Callable[[str], str]) -> str:
        """A statement about the binding's element that lies `step` after the access's first."""
        owner, pieces = self._layout[access.memory.number]
        finer = (access.memory.type.bits // 8).bit_length() - (4 * self._words[owner]).bit_length()
        place = f"((bitcast<{self._unsigned}>({index}) {'<<' if finer > 0 else '>>'} {abs(finer)}u) + {step})"
        if pieces == 1:
            return statement(f"buffer{owner}_0[u32{place}]")
        each = self._piece // (4 * self._words[owner])
        cases = (statement(f"buffer{owner}_{piece}[u32({place} % {each})]") for piece in range(pieces))
        return " else ".join(f"if ({place} / {each} == {piece}) {{ {case} }}" for piece, case in enumerate(cases))

    def act(self, access: _MemoryOperation, index: str, step: int, form: str) -> str:
        """The same, from a text with @ for the element."""
        return self._at(access, index, step, lambda element: form.replace("@", element))

    def _shift(self, access: _MemoryOperation, index: str) -> str:
        """Where in its word an access starts, in bits."""
        bits = access.memory.type.bits
        return f"(u32({index} & {32 // bits - 1}) * {bits}u)" if _nbytes(access) < 4 else "0u"

    def load(self, load: Load, index: str, name: str) -> tuple[str, str, list[str]]:
        """The declarations, the statements that fill them, and each lane's value."""
        words, type = self._words[self._owner(load)], load.memory.type
        names = [f"{name}_{step}" for step in range(max(_nbytes(load) // (4 * words), 1))]
        read = " = atomicLoad(&{});" if self._owner(load) in self._atomic else " = {};"
        fetches = [self._at(load, index, step, (own + read).format) for step, own in enumerate(names)]
        parts, shift = [part for own in names for part in _parts(own, words)], self._shift(load, index)
        declarations = " ".join(f"var {own} = {_vector('u32', words)}();" for own in names)
        return declarations, " ".join(fetches), [_from_words(parts, type, lane, shift) for lane in range(_lanes(load))]

    def store(self, store: Store, index: str, values: Sequence[str]) -> str:
        words, count = _to_words(values, store.memory.type), self._words[self._owner(store)]
        if _nbytes(store) < 4:  # Threads that write the same value to one place may take these steps in any order.
            shift, mask = self._shift(store, index), (1 << 8 * _nbytes(store)) - 1
            both = (
                f"atomicAnd(&{{0}}, ~(({words[0]} ^ {mask:#x}u) << {shift})); atomicOr(&{{0}}, {words[0]} << {shift});"
            )
            return self._at(store, index, 0, both.format)
        form = "{{}} = {};" if self._owner(store) not in self._atomic else "atomicStore(&{{}}, {});"
        form = "atomicMax(&{{}}, {});" if store.atomic_maximum else form  # Claims are never negative.
        elements = [f"{_vector('u32', count)}({', '.join(words[n : n + count])})" for n in range(0, len(words), count)]
        return " ".join(self._at(store, index, step, form.format(x).format) for step, x in enumerate(elements))
