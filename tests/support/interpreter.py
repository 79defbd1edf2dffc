"""Runs the loop IR in NumPy, all of a batch's threads in step. It refuses a stray or misaligned access."""

import copy
import importlib
import math
import operator
from functools import partial

import numpy as np
from ml_dtypes import bfloat16

from fuseline.codegen import ir
from fuseline.graph.ops.scalar import Expr, select


def power(a, b):
    """With one exponent for all, NumPy would take a square root for 0.5, which C's pow does not."""
    return np.power(*(np.repeat(x, 2, 1) for x in np.broadcast_arrays(a, b)))[:, ::2]


def fma(a, b, c):
    """The product's rounding error comes from halves of the factors, and the sum's from Knuth's two-sum."""
    dtype, (a, b, c) = a.dtype, (x.astype(np.float64) for x in (a, b, c))
    a_high, b_high = (x * 134217729 - (x * 134217729 - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    total = product + c
    lost = (product - (total - (total - product))) + (c - (total - product))
    lost += a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total).astype(dtype)


LIBM = {f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")}
LIBM |= {"pow": power, "fma": fma}
LIBM |= {name: np.vectorize(getattr(math, name), ["f8"]) for name in ("erf", "erfc")}
LIBM |= {"lgamma": lambda x: _special().gammaln(x), "tgamma": lambda x: _special().gamma(x)}
_special = partial(importlib.import_module, "scipy.special")
ATOMICS = {"add": np.add, "min": np.minimum, "max": np.maximum, "exchange": lambda old, value: value}
ATOMICS |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
# As WGSL may give them: an ULP out.
LIBM |= {"rough_divide": lambda a, b: np.nextafter(a / b, 0), "rough_inverse_root": lambda a: np.nextafter(a**-0.5, 0)}
OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod, "neg": np.negative}
OPERATORS |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": np.left_shift, "select": np.where}
OPERATORS |= {"shr": np.right_shift, "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}
OPERATORS |= {"div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b}
OPERATORS |= {"from_half": lambda a: a.view(np.float16).astype(np.float32)}
OPERATORS |= {"to_half": lambda a: a.astype(np.float16).view(np.uint16)}
OPERATORS |= {"nearest_bfloat": lambda a: a.astype(bfloat16).astype(np.float32)}
OPERATORS |= {"count_bits": lambda a: np.bitwise_count(a).astype(a.dtype)}
OPERATORS |= {"pack": lambda *parts: np.hstack(np.broadcast_arrays(*parts))}


class Races:
    """Threads that run in step never race, so this checks that barriers part their accesses to each address."""

    def __init__(self, group_of):
        self.group_of, self.meetings, self.accesses = group_of, np.zeros(len(group_of), np.int64), []

    def note(self, addresses, threads, writes):
        rows = np.stack([addresses, self.meetings[threads], threads, np.full_like(threads, writes)])
        self.accesses.append(rows if writes or np.ptp(addresses) else rows[:, [0, -1]])

    def meet(self, active):
        assert (np.ptp(active.reshape(self.group_of[-1] + 1, -1).view("i1"), axis=1) == 0).all(), "a group is divided"
        self.meetings += active

    def check(self):
        """At a barrier of all groups, or at the end."""
        (addresses, meetings, threads, writes), self.accesses = np.hstack([np.zeros((4, 0), int), *self.accesses]), []
        for keys, who in ((addresses, self.group_of[threads]), (addresses << 20 | meetings, threads)):
            order = np.argsort(keys, kind="stable")
            starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
            least, most, written = (
                f.reduceat(x[order], starts) for f, x in zip(_FOLDS, (who, who, writes), strict=True)
            )
            assert not ((least != most) & (written > 0)).any(), "a race"


_FOLDS = np.minimum, np.maximum, np.maximum


class Threads:
    """Every value has the shape (threads or 1, lanes)."""

    def __init__(self, function, groups, sizes, buffers, scalars, block_at=None):
        """`block_at` gives the start and the bytes of the memory around an address. A buffer may be an address too."""
        self.block_at, self.buffers, self.arguments = block_at, buffers, {"size": sizes, "scalar": scalars}
        self.numbers = {"group": np.repeat(groups, function.threads)}
        self.numbers["thread"] = np.tile(np.arange(function.threads), len(groups))
        self.count, self.group_of = len(groups) * function.threads, np.repeat(np.arange(len(groups)), function.threads)
        self.start(function.shared, np.ones(self.count, bool))
        self.races = Races(self.group_of) if function.name in ("persistent", "iterations") else None

    def start(self, arrays, active):
        owners = {m: self.count if m.private else self.group_of[-1] + 1 for m in arrays}
        self.shared = {m: np.full((owners[m], -(-m.shared_length // 16) * 16), 77, m.type.dtype) for m in arrays}
        self.scopes, self.variables, self.active, self.jumped, self.broken = [{}], {}, active, [], {}

    def invoke(self, routine, wanted, *args):
        inner = copy.copy(self)
        inner.start(routine.arrays, np.broadcast_to(wanted[:, 0], self.count))
        inner.scopes[0].update(zip(routine.parameters, args, strict=True))
        inner.run(routine.body)
        return inner.value(routine.result)

    def value(self, wanted):
        waiting, scopes = [wanted], self.scopes
        while waiting:
            expr = waiting.pop()
            if expr in scopes[expr.depth]:
                continue
            try:
                args = [scopes[arg.depth][arg] for arg in expr.args]
            except KeyError:
                waiting += (expr, *expr.args)
                continue
            scopes[expr.depth][expr] = result = self.compute(expr, args)
            assert result.dtype == expr.type.dtype
        return scopes[wanted.depth][wanted]

    def compute(self, expr, args):
        op, dtype = expr.op, expr.type.dtype
        if op == "constant" or op in self.arguments:
            return np.array([[expr.detail if op == "constant" else self.arguments[op][expr.detail]]], dtype)
        if op in self.numbers:
            return self.numbers[op].astype(dtype)[:, None]
        if op in ("convert", "bitcast"):
            return args[0].astype(dtype) if op == "convert" else np.ascontiguousarray(args[0]).view(dtype)
        if op == "shuffle":
            return args[0][:, list(expr.detail)]
        if op == "invoke":
            return self.invoke(expr.detail, *args)
        if op == "call":
            return (LIBM.get(expr.detail) or getattr(np, expr.detail))(*args)
        assert op not in ("div", "rem") or dtype.kind == "f" or (args[1].all(1) | ~self.active).all(), (
            "division by zero"
        )
        return OPERATORS[op](*args)

    def places(self, access, lanes):
        """The memory in rows of `lanes`, which threads take part, and the row of each."""
        on = self.active if getattr(access, "mask", None) is None else self.active & self.value(access.mask)[:, 0]
        on = slice(None) if on.all() else np.flatnonzero(on)
        first = self.of_each(access.index)[on, 0].astype(np.int64)
        length = access.memory.shared_length
        if length:
            memory = self.shared[access.memory]
        else:
            memory, first = self.located(access, on, first)
            memory = memory[: memory.size // 16 * 16].view(access.memory.type.dtype)
        assert not first.size or 0 <= first.min() <= first.max() <= (length or memory.size) - lanes, "out of bounds"
        rows = first if lanes == 1 else first // lanes
        assert lanes == 1 or np.array_equal(rows * lanes, first), "misaligned"
        if length:
            rows += (np.arange(self.count) if access.memory.private else self.group_of)[on] * (memory.shape[1] // lanes)
        return memory.reshape(-1)[: memory.size // lanes * lanes].reshape(-1, lanes), on, rows

    def located(self, access, on, indices):
        """The bytes of a buffer, and the indices there. What many threads reach through a pointer is in one block."""
        width, is_pointer = access.memory.type.dtype.itemsize, isinstance(access.memory, ir.Pointer)
        start = self.of_each(access.memory.address)[on, 0] if is_pointer else self.buffers[access.memory.number]
        if isinstance(start, np.ndarray) and not is_pointer:
            return start, indices
        if not (addresses := start + indices * width).size:
            return np.empty(0, np.uint8), indices
        if self.races and not isinstance(access, ir.Atomic):
            threads, writes = np.arange(self.count)[on], isinstance(access, ir.Store)
            if writes and np.ptp(self.of_each(access.value)[on]) == 0:
                _, first, place = np.unique(addresses, return_index=True, return_inverse=True)
                threads = threads[first][place]  # Those that store one value in one place count as one.
            self.races.note(addresses, threads, writes)
        first, memory = self.block_at(int(addresses[0]))
        assert not (addresses % width).any(), "misaligned"
        return memory, (addresses - first) // width

    def by_blocks(self, access):
        """Run an access through a pointer for one block of memory at a time, if the threads have several."""
        addresses, before = self.of_each(access.memory.address)[:, 0], self.active
        if not before.any() or np.ptp(addresses[before]) == 0:
            return [before]
        starts = np.zeros(self.count, np.int64)
        for address in np.unique(addresses[before]):
            starts[addresses == address] = self.block_at(int(address))[0]
        return [before & (starts == start) for start in np.unique(starts[before])]

    def of_each(self, expr):
        """The value, with a row for every thread."""
        value = self.value(expr)
        return value if len(value) == self.count else value.repeat(self.count, 0)

    def run(self, statements):
        for step in statements:
            if isinstance(getattr(step, "memory", None), ir.Pointer) and len(parts := self.by_blocks(step)) > 1:
                before, result = self.active, 0
                for self.active in parts:
                    self.run([step])
                    if isinstance(step, ir.Load):
                        result = self.scopes[-1][step.result] = np.where(
                            self.active[:, None], self.value(step.result), result
                        )
                self.active = before
            elif isinstance(step, ir.Load):
                memory, on, places = self.places(step, step.result.lanes)
                self.scopes[-1][step.result] = result = np.zeros((self.count, step.result.lanes), memory.dtype)
                result[on] = memory.take(places, 0)
            elif isinstance(step, ir.Store):
                memory, on, places = self.places(step, step.value.lanes)
                values = self.of_each(step.value)[on]
                if step.atomic_maximum:
                    np.maximum.at(memory, places, values)
                else:
                    memory[places[::-1].copy()] = values[::-1].copy()
            elif isinstance(step, ir.Exchange):
                values = self.of_each(step.value)
                self.scopes[-1][step.result] = values[np.arange(self.count) ^ step.distance]
            elif isinstance(step, ir.Loop):
                state = [self.value(value) for value in step.initial]
                before, stops = self.active, self.value(step.stop)
                last = stops.item() if stops.size == 1 else stops[before].max(initial=0)
                for iteration in range(self.value(step.start).item(), last, step.step):
                    self.active = before if stops.size == 1 else before & (iteration < stops[:, 0])
                    self.scopes.append(dict(zip(step.carried, state, strict=True)))
                    self.scopes[-1][step.counter] = np.array([[iteration]], step.counter.type.dtype)
                    self.run(step.body)
                    old, state = state, [self.value(value) for value in step.following]
                    if stops.size > 1:
                        state = [np.where(self.active[:, None], *pair) for pair in zip(state, old, strict=True)]
                    self.scopes.pop()
                self.active = before
                self.scopes[-1].update(zip(step.results, state, strict=True))
            elif self.active.any():
                self.flow(step)

    def nested(self, statements, active):
        """Returns the threads that reach the end."""
        self.scopes.append({})
        self.active = active
        for step in statements:
            if self.active.any():
                self.run([step])
        self.scopes.pop()
        return self.active

    def flow(self, step):
        if isinstance(step, ir.Read | ir.Assign):
            old = self.variables.get(step.variable, np.zeros((self.count, 1), step.variable.type.dtype))
            if isinstance(step, ir.Read):
                self.scopes[-1][step.result] = old
            else:
                self.variables[step.variable] = np.where(self.active[:, None], self.value(step.value), old)
        elif isinstance(step, ir.If):
            before, taken = self.active, self.value(step.condition)[:, 0]
            self.active = self.nested(step.then, before & taken) | self.nested(step.otherwise, before & ~taken)
        elif isinstance(step, ir.Repeat):
            self.jumped.append(jumped := {"break": np.zeros(self.count, bool)})
            while self.active.any():
                jumped["continue"] = np.zeros(self.count, bool)
                self.active = self.nested(step.body, self.active) | jumped["continue"]
            self.active = self.jumped.pop()["break"]
        elif isinstance(step, ir.Jump):
            self.jumped[-1][step.kind] |= self.active
            self.active = np.zeros(self.count, bool)
        elif isinstance(step, ir.Block):
            self.broken[step] = np.zeros(self.count, bool)
            self.active = self.nested(step.body, self.active) | self.broken.pop(step)
        elif isinstance(step, ir.Break):
            self.broken[step.block] |= self.active
            self.active = np.zeros(self.count, bool)
        elif isinstance(step, ir.GridBarrier):
            assert self.active.all(), "some threads would wait for ever"
            self.races.check()
        elif isinstance(step, ir.Barrier) and self.races:
            self.races.meet(self.active)
        elif isinstance(step, ir.Vote):
            assert self.active.all(), "a warp votes without some of its threads"
            mine = np.broadcast_to(self.value(step.word)[:, 0] >> step.bit & 1, self.count)
            votes = np.repeat(np.packbits(mine, bitorder="little").view(np.uint32), 32)
            self.scopes[-1][step.result] = np.where(mine, votes, ~votes)[:, None]
        elif isinstance(step, ir.Atomic):
            self.atomic(step)

    def atomic(self, step):
        memory, on, places = self.places(step, 1)
        memory, old = memory[:, 0].view(step.value.type.dtype), np.zeros((self.count, 1), step.value.type.dtype)
        operands = step.value, step.value if step.expected is None else step.expected
        values, expected = (np.broadcast_to(self.value(x), old.shape)[:, 0] for x in operands)
        for thread, place in zip(np.arange(self.count)[on][::-1], places[::-1], strict=True):
            old[thread] = found = memory[place]
            if step.expected is None or found == expected[thread]:
                memory[place] = ATOMICS.get(step.op, ATOMICS["exchange"])(found, values[thread])
        self.scopes[-1][step.result] = old


def evaluate(library, name, type, *hosts):
    """A function of the portable math library, on these arrays."""
    threads, args = Threads(ir.Function("", 1, (), ()), [0], (), (), ()), [Expr("variable", type) for _ in hosts]
    threads.scopes[0].update({arg: host[:, None] for arg, host in zip(args, hosts, strict=True)})
    rare, usual = library.FUNCTIONS[name](*args).args[:2]
    return threads.value(select(rare, library.RARE[name](*args), usual))[:, 0]
