"""Seeded random functions: the result is Python's own, or the function is refused."""

import math
import os
import random

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp

from support import backend, quiet

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "160")) // 4
SEED = random.randrange(1 << 30) if "RANDOM_PROGRAMS" in os.environ else 0
# By the first letter of a name: a Python int, a Python float, a float32, an int16 and a bool. Ints stay small.
FORMS = {
    "i": [
        *("({i} + {i})", "({i} - {i})", "({i} * {i} % 1000003)", "({i} // {i})", "({i} % {i})", "(-{i})", "abs({i})"),
        *("({i} & {i})", "({i} | {i})", "({i} ^ {i})", "(~{i})", "({i} >> 2)", "({i} % 64 << {i} % 33)", "int({h})"),
        *("min({i}, {i})", "max({i}, {i}, 3)", "({i} if {b} else {i})", "({i} and {i})", "({i} or {i})", "({b} + {b})"),
        *("int({f} % 99)", "round({f} % 9)", "math.floor({s} % 7)", "(4, {i}, -1)[{i} % 3]", "(({i} % 50) ** 3)"),
        *("helper({i}, {f})", "len((1, {i}))"),
    ],
    "f": [
        *("({f} + {f})", "({f} - {i})", "({f} * {f})", "({f} / {f})", "({i} / {i})", "({f} // 0.75)", "({f} % {f})"),
        *("float({s})", "math.sqrt(abs({f}))", "min({f}, {f})", "({f} if {b} else {f})", "(-{f})"),
    ],
    "s": ["({s} + {f})", "({s} * {s})", "({i} - {s})", "({s} / {s})", "np.float32({f})", "({s} * {h})", "np.sqrt({s})"],
    "h": ["({h} * {h})", "({h} + 9)", "({h} // {h})", "({h} % {h})", "({h} >> 1)", "(-{h})", "np.int16({i} % 99)"],
    "b": [
        *("({i} < {i})", "({i} >= {i})", "({i} == {i})", "({f} <= {f})", "({i} < {i} <= {i})", "bool({s} > {f})"),
        *("({b} and {b})", "({b} or {b})", "(not {i})", "bool({h} != {i})", "({i} in (0, 2, -3))", "({b} ^ {b})"),
    ],
}
LITERALS = {"i": ["0", "1", "2", "7", "-3", "100", "2147483647"], "f": ["0.5", "-1.25", "0.1"], "b": ["True"]}
PRELUDE = """\
def helper(n, x):
    for k in range(n % 5):
        if x > k * 2:
            return k - n
    return n
"""


class Writer:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []

    def value(self, kind, depth=2):
        if depth and self.random.random() < 0.75:
            first, *pieces = self.random.choice(FORMS[kind]).split("{")
            return first + "".join(self.value(piece[0], depth - 1) + piece[2:] for piece in pieces)
        literal = kind in LITERALS and self.random.random() < 0.3
        return (
            self.random.choice(LITERALS[kind]) if literal else f"{kind}{self.random.randrange(3 if kind == 'i' else 2)}"
        )

    def block(self, depth, in_loop):
        for _ in range(self.random.randint(1, 3) + 2 * (depth == 1)):
            self.statement(depth, in_loop)

    def statement(self, depth, in_loop):
        def line(text):
            self.lines.append("    " * depth + text)

        choice, value = self.random.choice, self.value
        kinds = ["assign"] * 4 + ["swap", "update"] + ["if", "if", "for", "while"] * (depth < 4)
        kind, letter = choice(kinds + ["return"] * (depth > 1) + ["jump"] * 2 * in_loop), choice("iiifshb")
        if kind == "assign":  # Rarely with the wrong type, which may be refused.
            line(f"{value(letter, 0) if letter in 'sh' else letter + choice('01')} = {value(letter)}")
            if self.random.random() < 0.02:
                line(f"s0 = {value('h')}")
        elif kind == "swap":
            line(f"i0, (i1, f0) = i1, (i0 + 1, {value('f', 1)})")
        elif kind == "update":
            line(f"i{choice('012')} {choice(['+=', '-=', '^='])} {value('i', 1)} % 1000")
        elif kind in ("return", "jump"):
            line(f"if {value('b')}:")
            line("    " + (choice(["break", "continue"]) if kind == "jump" else f"return {value('i')}, f1, s1, h1, b1"))
        else:
            steps = choice(["4", "i0 % 5", "-2, i1 % 4", "i1 % 9, -1, -2", "0, i0 % 7 - 3, i1 % 3 * 2 - 3"])
            if kind == "while":
                line(f"n{depth} = 0")
            heads = {"if": f"if {value(choice('bbi'))}:", "for": f"for i2 in range({steps}):"}
            line(heads.get(kind) or f"while n{depth} < 4 and {value('b', 1)}:")
            if kind == "while":
                line(f"    n{depth} += 1")
                line(f"    i2 = n{depth}")
            self.block(depth + 1, in_loop or kind != "if")
            if self.random.random() < (0.6 if kind == "if" else 0.2):
                line("else:")
                self.block(depth + 1, in_loop)

    def source(self):
        self.lines = ["def function(a, h0, s0):", "    i0, i1, i2, f0, f1 = int(a), int(h0), 3, float(s0), 0.25"]
        self.lines.append("    s1, h1, b0, b1 = s0 * s0, h0 - 1, i0 > 0, False")
        self.block(1, False)
        return PRELUDE + "\n".join([*self.lines, "    return i0 + i1 + i2, f0, s0, h0, b0\n"])


@fl.kernel
def apply(function, inputs, outputs):
    i = fl.lang.global_id()
    outputs[0][i], outputs[1][i], outputs[2][i], outputs[3][i], outputs[4][i] = function(
        inputs[0][i], inputs[1][i], inputs[2][i]
    )


@pytest.mark.every_platform
@pytest.mark.parametrize("under", ["kernel", "vectorize"])
def test_random_functions(device, under, tmp_path):
    draw, compared = np.random.default_rng(0), 0
    hosts = draw.integers(-9, 10, 64, "i4"), draw.integers(-300, 300, 64, "i2"), draw.normal(size=64).astype("f4") * 4
    count = COUNT if device == "cpu" or "RANDOM_PROGRAMS" in os.environ else COUNT // 4
    for seed in range(count if backend().info.kind != "software" or SEED else count // 2):
        (file := tmp_path / f"random{seed}.py").write_text(text := Writer(f"{under}{SEED + seed}").source())
        exec(compile(text, str(file), "exec"), names := {"np": np, "math": math})
        function, arrays = names["function"], tuple(map(xp.array, hosts))
        try:
            if under == "kernel":
                apply.launch(64, function, arrays, got := tuple(xp.zeros(64, d) for d in ("i8", "f8", "f4", "i2", "?")))
            else:
                got = fl.vectorize(function)(*arrays)
        except fl.CompileError as error:
            assert "cannot be compiled" in str(error) and f'File "{file}", line' in str(error), text
            continue
        for scalars, row in zip(zip(*hosts, strict=True), zip(*(x.tolist() for x in got), strict=True), strict=True):
            try:
                with quiet():
                    wanted = function(*scalars)
            except (ArithmeticError, ValueError):  # A kernel goes on, as NumPy would.
                continue
            np.testing.assert_equal([x + 0 for x in row], [x + 0 for x in wanted], f"{text}\non {scalars}")
            compared += 1
    assert compared > count * 8
