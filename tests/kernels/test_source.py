"""`definition_of` gives a tree that does what the function does, with or without source text."""

import ast
import collections
import doctest
import importlib.util
import linecache
import math
import random
import subprocess
import sys
import textwrap
import warnings

import pytest

from fuseline.errors import CompileError
from fuseline.frontend.source import definition_of


def body(function):
    return "\n".join(map(ast.unparse, definition_of(function).body))


def executed(text, path="<string>"):
    space = {}
    exec(compile(textwrap.dedent(text), path, "exec"), space)
    return space["f"]


def imported(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def python(*arguments, typed=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], input=typed, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


# An annotation of a local leaves no trace in bytecode, so a tree that has one came from text.
def test_a_nested_decorated_function_comes_from_its_text(offset=1):
    @(lambda function: function)
    def f(x, y):
        z: float = math.sin(x) + offset
        return z.real + f(y, x)

    assert body(f) == "z: float = math.sin(x) + offset\nreturn z.real + f(y, x)"
    assert [node.lineno - f.__code__.co_firstlineno for node in definition_of(f).body] == [2, 3]
    assert definition_of(f) is definition_of(f)


def test_methods_come_from_their_text_unless_it_hides_a_name():
    class Shape:
        def area(self):
            side: int = super().area()
            return side

        def hidden(self):
            return self.__side

    assert body(Shape.area).startswith("side: int")
    assert body(Shape.hidden) == "return self._Shape__side"


def test_lambdas_on_one_line_are_told_apart():
    functions = [lambda: [1], lambda: [1.0], lambda: [True], lambda: [0.0], lambda: [-0.0], (lambda: lambda: [2])()]
    assert list(map(body, functions)) == [f"return [{text}]" for text in ("1", "1.0", "True", "0.0", "-0.0", "2")]


def test_asserts_that_pytest_rewrote_come_back_as_written():
    def f(x):
        assert x > abs(x), "small"

    assert body(f) == "assert x > abs(x), 'small'"


def test_a_notebook_cell_comes_from_its_text(monkeypatch):
    cell = "import math\nawait ready()\ndef f(x):\n    y: float = math.sin(x)\n"
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>"))
    space = {}
    exec(compile(ast.Module(ast.parse(cell).body[2:], []), "<cell-1>", "exec"), space)
    assert body(space["f"]) == "y: float = math.sin(x)"


def test_a_doctest_comes_from_its_text():
    text = ">>> def f(x):\n...     y: int = x\n>>> body(f)\n'y: int = x'"
    example = doctest.DocTestParser().get_doctest(text, {"body": body}, "example", None, 0)
    assert doctest.DocTestRunner().run(example) == (0, 2)


@pytest.mark.parametrize("edit", ["x + (1.0, 0.0)", "x + (True, 0.0)", "x + (1, -0.0)", "x - (1, 0.0)", "y", "(", ""])
def test_an_edited_file_is_not_believed(tmp_path, edit):
    f = imported(tmp_path / "edited.py", "def f(x):\n    return x + (1, 0.0)\n").f
    (tmp_path / "edited.py").write_text(f"def f(x):\n    return {edit}\n")
    assert body(f) == "return x + (1, 0.0)"


def test_a_file_that_is_imported_again_is_read_again(tmp_path):
    for value in ("1", "200"):
        f = imported(tmp_path / "again.py", f"def f():\n    x: int = {value}\n").f
        assert body(f) == f"x: int = {value}"


def test_equal_code_from_two_files_keeps_its_own_text(tmp_path):
    for kind in ("int", "str"):
        f = imported(tmp_path / f"{kind}.py", f"def f():\n    x: {kind} = 1\n").f
        assert body(f) == f"x: {kind} = 1"


def test_an_edited_file_is_named_when_bytecode_is_not_enough(tmp_path):
    f = imported(tmp_path / "edited.py", "def f(x):\n    return [x]\n").f
    (tmp_path / "edited.py").write_text("def f(x):\n    return [x, x]\n")
    with pytest.raises(CompileError, match=r"edited.py:2 .* a list .* import or run it again"):
        definition_of(f)


SESSION = """\
import ast, math
from fuseline.frontend.source import definition_of
def f(out, i):
    if i < out.size:
        out[i] = math.sin(i)

g = lambda x: f(x, 0) or x[g]
print(*(ast.unparse(definition_of(each).body[0]) for each in (f, g)), sep="\\n")
"""
PRINTED = "if i < out.size:\n    out[i] = math.sin(i)\nreturn f(x, 0) or x[g]\n"


@pytest.mark.parametrize("arguments", [["-i"], ["-"], ["-c", SESSION]], ids=["prompt", "pipe", "command"])
def test_functions_typed_to_python(arguments):
    assert python(*arguments, typed=SESSION) == PRINTED


def test_fuseline_run_gives_the_text_as_written_even_after_an_edit(tmp_path):
    script = tmp_path / "script.py"
    check = "import sys\nassert 'fuseline.frontend.decompiler' not in sys.modules\n"
    script.write_text(f"open(__file__, 'w').close()\n{SESSION}{check}")
    assert python("-m", "fuseline", "run", script) == PRINTED


AS_WRITTEN = [
    "a, b = (b, a)\nc = d = a\n_, _, c = d\na[b, 0] += 1\na.x -= g(b, key=-c)",
    "if a < b <= c and (not d):\n    a = 1\nelif a is None or b in c:\n    a = 2\nelse:\n    a = 3\ng(a)",
    "while a < 9 and b:\n    a += 1\n    if c:\n        b = 0\n        break\nelse:\n    a = 0\nreturn a",
    "for i, j in a:\n    for k in b:\n        if k:\n            return i\n        g(j)\nreturn 0",
    "for i in a:\n    if i:\n        g(i)\n        break",
    "while True:\n    a += 1\n    if a > b:\n        break\n    g(a)\nreturn a",
    "return (a if b else c) + (a and b or c)",
]


@pytest.mark.parametrize("text", AS_WRITTEN)
def test_ordinary_code_is_rebuilt_as_written_with_its_lines(text):
    text = f"def f(a, b, c, d):\n{textwrap.indent(text, '    ')}"
    rebuilt, written = definition_of(executed(text)), ast.parse(text).body[0]
    assert ast.unparse(rebuilt) == ast.unparse(written)
    for ours, theirs in zip(ast.walk(rebuilt), ast.walk(written), strict=True):
        assert getattr(ours, "lineno", None) == getattr(theirs, "lineno", None), ast.dump(ours)


def test_rebuilt_parameters_keep_their_kinds():
    assert ast.unparse(definition_of(executed("def f(a, /, b, *c, d, **e): x = 1")).args) == "a, /, b, *c, d, **e"


def test_a_long_function_is_rebuilt():
    text = "\n".join(f"if x == {i}:\n    x = g{i}(x)" for i in range(300))
    assert body(executed(f"def f(x):\n while x:\n{textwrap.indent(text, '  ')}")).count("\n") == 600


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("x = [x]", "a list"),
        ("x = {x: 1}", "a dict"),
        ("x = x in {1, 2}", "a set"),
        ("x = x[1:]", "a slice"),
        ("x = f'{x}'", "a formatted string"),
        ("x = [i for i in x]", "comprehension"),
        ("x = lambda: 1", "a nested function"),
        ("g(*x)", "a starred argument"),
        ("assert x", "assert"),
        ("raise x", "raise"),
        ("del x", "del"),
        ("import math", "import"),
        ("with x: pass", "with"),
        ("try: g()\n    finally: g()", "try"),
        ("yield x", "yield"),
        ("global y; y = x", "a global or nonlocal name"),
        ("g((y := x), y)", "an assignment expression"),
        ("x, z = 1, (y := x)", "an assignment expression"),
        ("x = (y := g()) + 1", "an assignment expression"),
        ("x = g() if (y := x) else 1", "an assignment expression"),
        ("y: int; g(y)", "'y', which is never assigned"),
    ],
)
def test_other_bytecode_is_refused_by_name_and_line(statement, name):
    with pytest.raises(CompileError, match=rf"f at <string>:3 has no source text, and .*{name}.* in a file"):
        definition_of(executed(f"def f(x):\n    g(x)\n    {statement}"))


def test_an_async_function_is_refused():
    with pytest.raises(CompileError, match="<string>:1 is an async function"):
        definition_of(executed("async def f(): pass"))


class Programs:
    """Random functions of the subset. Every operation on their values is recorded by `Traced`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.constants = self.random.choice([0, 0.05, 0.3])
        self.breaks = self.random.choice([0, 0, 0.2])
        self.deepest = self.random.choice([0, 1, 4])

    def pick(self, *choices):
        return self.random.choice(choices)

    def name(self):
        return self.pick("a", "b", "c", "d")

    def expression(self, depth):
        depth = min(depth, self.deepest)

        def e():
            return self.expression(depth - self.pick(1, 1, 2))

        if depth <= 0:
            if self.random.random() < self.constants:
                return self.pick("0", "1", "2", "True", "False", "None", "(-1.5)")
            return self.pick(self.name(), self.name(), "G", "free", f"f({self.random.randrange(99)})")

        def comparison():
            return f" {self.pick('<', '<=', '==', '!=', '>', '>=', 'in', 'not in')} {e()}"

        text = self.pick(
            lambda: f"{e()} and {e()}",
            lambda: f"{e()} or {e()}",
            lambda: self.pick(" and ", " or ").join([e(), e(), e()]),
            lambda: f"{e()} if {e()} else {e()}",
            lambda: f"not {e()}",
            lambda: e() + "".join(comparison() for _ in range(self.pick(1, 1, 2, 3))),
            lambda: f"{e()} {self.pick('is', 'is not')} {self.pick('None', 'None', 'G')}",
            lambda: f"{self.name()} {self.pick('+', '-', '*', '/', '//', '%', '**', '@', '<<', '&', '|', '^')} {e()}",
            lambda: f"{e()} + {self.name()}",
            lambda: f"{self.pick('-', '+', '~')}{e()}",
            lambda: f"f({e()}, {e()})",
            lambda: f"G.method({e()}, key={e()})",
            lambda: self.pick(f"G[{e()}]", f"G[{e()}, 1]", f"f({e()}).field"),
            lambda: self.expression(0),
        )()
        return f"(\n{text})" if self.random.random() < self.breaks else f"({text})"

    def target(self, nested=True):
        kind = self.random.randrange(8)
        if kind == 0 and nested:
            return f"({self.target()}, {self.target(False)})"
        return self.name() if kind < 6 else self.pick(f"G[{self.expression(1)}]", "G.field")

    def unpacked(self, targets):
        return f"f({self.expression(2)})" if any(target.startswith("(") for target in targets) else self.expression(2)

    def simple(self):
        targets = [self.target() for _ in range(self.pick(2, 2, 3, 4))]
        return self.pick(
            lambda: f"{self.name()} = f({self.expression(3)})",
            lambda: f"{self.target(False)} = {self.expression(2)}",
            lambda: f"{self.name()}: int = {self.expression(1)}",
            lambda: f"{self.target(False)} {self.pick('+', '-', '//', '>>')}= {self.expression(2)}",
            lambda: f"{' = '.join(targets)} = {self.unpacked(targets)}",
            lambda: f"{', '.join(targets)} = {', '.join(self.unpacked([target]) for target in targets)}",
            lambda: self.expression(2),
            lambda: "pass",
        )()

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.pick(1, 1, 2, 3)):
            lines += self.statement(depth, in_loop)
        if self.random.random() < 0.3:
            jumps = ["break", "continue"] * 2 * in_loop
            lines.append(self.pick("return", f"return {self.expression(2)}", *jumps))
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        kind = self.pick("simple", "simple", "if", "if", "while", "for") if depth else "simple"
        if kind == "simple":
            return [self.simple()]
        if kind == "if":
            lines = []
            for word in ["if"] + ["elif"] * self.pick(0, 0, 0, 1, 2):
                lines += [f"{word} {self.expression(self.pick(0, 1, 2, 3))}:", *self.block(depth - 1, in_loop)]
        elif kind == "for":
            lines = [f"for {self.target()} in {self.pick('G', f'f({self.expression(1)})', '(G if a else free)')}:"]
            lines += self.block(depth - 1, True)
        else:
            lines = [f"while {self.pick('True', self.expression(1), self.expression(2))}:"]
            lines += self.block(depth - 1, True)
        return [*lines, "else:", *self.block(depth - 1, in_loop)] if self.random.random() < 0.3 else lines

    def text(self):
        if self.random.random() < 0.15:
            return f"def outer(free):\n return lambda a, b, c, d: {self.expression(4)}"
        body = "\n".join(self.block(self.pick(1, 2, 3) + (not self.deepest), False))
        return f"def outer(free):\n def inner(a, b, c, d):\n{body}\n return inner"


class Traced:
    """A value that records what is done with it. Its truth is fixed, since CPython may test it once or twice."""

    def __init__(self, log, chance):
        self.__dict__.update(log=log, chance=chance, number=len(log), truth=chance.random() < 0.5)

    def __repr__(self):
        return f"v{self.number}"

    def __bool__(self):
        return self.truth

    def __iter__(self):
        self.record("iter")
        for _ in range(2):
            yield self.record("next")

    def record(self, *event, **options):
        self.log.append(repr((self, event, options)))
        if len(self.log) > 200:
            raise TimeoutError
        return Traced(self.log, self.chance)

    def __getattr__(self, name):
        return self.record("getattr", name)


ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
OTHERS = "lt le eq ne gt ge contains neg pos invert call getitem setitem setattr"
for method in [side + name for name in ARITHMETIC.split() for side in ("", "r", "i")] + OTHERS.split():
    setattr(Traced, f"__{method}__", lambda self, *args, _name=method, **options: self.record(_name, *args, **options))


def behaviour(code, seed):
    """What the function does with one set of inputs, up to a bound on its running time."""
    log, chance, silent = [], random.Random(seed), collections.Counter()
    values = [Traced(log, chance).record("start") for _ in range(7)]
    space = {"f": values.pop(), "G": values.pop()}
    exec(code, space)
    function = space["outer"](values.pop())

    def watch(frame, event, _):
        if frame.f_code is not function.__code__:
            return None
        frame.f_trace_opcodes = True
        silent[len(log)] += 1
        if silent[len(log)] > 1000:
            raise TimeoutError
        return watch

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        return log, repr(function(*values))
    except (TimeoutError, TypeError, ValueError, ArithmeticError) as error:
        return log, type(error)
    finally:
        sys.settrace(before)


def size(module):
    inner = module
    for _ in range(2):
        inner = next(constant for constant in inner.co_consts if hasattr(constant, "co_code"))
    return len(inner.co_code)


def check_program(seed):
    """Returns the sizes of the rebuilt code and of the original."""
    text = Programs(seed).text()
    with warnings.catch_warnings(action="ignore"):
        original, space = compile(text, "<generated>", "exec"), {}
        exec(original, space)
        function = space["outer"](None)
        definition = definition_of(function)
        outer = ast.parse("def outer(free):\n def inner(a, b, c, d): pass\n return inner")
        outer.body[0].body[0].body = definition.body
        rebuilt = compile(outer, "<rebuilt>", "exec")
        for inputs in range(5):
            assert behaviour(rebuilt, inputs) == behaviour(original, inputs), f"{text}\n{ast.unparse(definition)}"
    if function.__name__ == "<lambda>":
        assert [type(statement) for statement in definition.body] == [ast.Return]
    return size(rebuilt), size(original)


@pytest.mark.parametrize("start", range(0, 200, 50))
def test_random_programs_are_rebuilt_to_act_alike_and_no_larger(start):
    rebuilt, original = zip(*map(check_program, range(start, start + 50)), strict=True)
    assert sum(rebuilt) < 1.05 * sum(original)
