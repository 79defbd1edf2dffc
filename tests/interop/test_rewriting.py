"""Rewriting leaves plain Python alone, and misses no route by which an array reaches a library."""

import ast
import importlib
import os
import sys
import textwrap
from pathlib import Path

import pytest

import fuseline as fl
from fuseline.bytecode import inner_code
from fuseline.interop import code_cache, rewriting
from fuseline.interop.boundary import HELPERS
from fuseline.interop.loop_hooks import CELLS
from fuseline.interop.originals import as_written
from fuseline.interop.rewriting import compile_rewritten, rewrite_function

from support import run_python

LIBRARY = """
import sys, numpy
def real(x): return all(map(real, x)) if type(x) in (list, tuple) else type(x).__module__ != "fuseline.numpy"
def see(*args, **options): print(real([*args, *options.values()]), sys._getframe(1).f_globals["__name__"])
def fill(items): items.append(Table())
def equip(holder): holder.run = see
def call(function, *args): print(real(function(*args)))
def ask(holder): print(real(holder.get()))
class Table:
    run = append = staticmethod(see)
    def __getitem__(self, key): print(real(key))
    def __setitem__(self, key, value): print(real([key, value]))
    def __radd__(self, other): return self
"""
PREAMBLE = """
import numpy as np, probe
a, table = np.arange(2.0**20), probe.Table()
class Own:
    def run(self, x): return x
    def get(self): return a
def use(thing): thing.run(a)
"""
ROUTES = {
    "a site that sees both": "for x in (Own(), Own(), table, Own(), table): use(x)",
    "a hidden method": "o = Own(); use(o); use(o); o.run = probe.see; use(o)",
    "a replaced method": "use(Own()); Own.run = staticmethod(probe.see); use(Own())",
    "callable objects in turn": "class C:\n    def __call__(self, x): pass\no = Own(); probe.real(o)\n"
    "for o.run in C(), C(), probe.see, Own().run, Own().run, table.run, C(): use(o)",
    "slices that are returned": "def f(k): return slice(k)\nprobe.call(f, 1); probe.call(lambda: f(a.argmax()).stop)",
    "a function of dtypes": "for x in [np.float32(1)] * 99 + [a.sum()]: is_float = np.issubdtype(x, np.floating)\n"
    "print(is_float)",
    "a method that a library hides": "o = Own(); probe.equip(o); use(o)",
    "a rebound function": "def f(x): pass\nfor _ in 1, 2, 3: f(a); f = probe.see",
    "a shadowed built-in": "def f(len): len(a)\nf(abs); f(probe.see)",
    "a list that a library fills": "xs = [[]]; probe.fill(xs); xs[-1].append(a); xs[-1][0] = a",
    "aliases": "xs = [0]; ys = xs + [1]; zs = xs; zs += [table]; xs[1][a]; ys[0] = a; table[ys[0]]",
    "dicts": "d = {'k': {}}; d.setdefault('j', table)[a]\nfor k, v in d.items(): v[0] = a",
    "slices": "xs = [[]]; xs[:1] = [table]; xs[:][0].append(a); xs[slice(1)][0][a]",
    "unpacking": "n, *rest = 1, table; rest[0][a]\nfor i, (x, y) in enumerate(zip([a], rest)): y[x]",
    "parameters": "def f(x=table, *r, y=0, **k): x[y]; r and r[0][y]; k and k['z'][y]\nf(y=a); f({0: 0}, y=0)\n"
    "f(*[table, table], **{'y': a, 'z': table})",
    "globals": "k = 0\ndef f():\n    global k\n    k = a\ntable[k]; f(); table[k]",
    "globals by name": "k = 0; globals()['k'] = a; table[k]",
    "closures": "def f():\n    k = 0\n    def g():\n        nonlocal k\n        k = a\n    g(); table[k]\nf()",
    "comprehensions": "k = 0; [k := x for x in [a]]; table[k]; [table[k] for k in [k]]; [*(table[x] for x in [a])]",
    "generators": "def g(): yield a\nk = 0\nfor k in g(): table[k]",
    "inheritance": "class B:\n    def __init__(self, k): self.k = k\n    def go(self): table[self.k]\n"
    "class D(B):\n    def __init__(self, k): super().__init__(k)\nB(0).go(); D(a).go()",
    "a library's base": "class D(probe.Table):\n    def go(self): self[a]; self.append(a)\nD().go()",
    "properties": "class P:\n    def __init__(self): self.k = 0\n    @property\n    def v(self): return self.k\n"
    "    @v.setter\n    def v(self, k): self.k = k\np = P(); p.v = a; table[p.k]; table[p.v]",
    "operators": "class V:\n    k = 0\n    def __add__(self, o): o.k = a\n"
    "class W: k = 0\nw = W(); V() + w; table[w.k]\n"
    "(1 + table)[a]; sum([table])[a]; max([a])[0]; table[max([a])]; table[-a]; table[a > 1]",
    "callbacks": "def f(x): return x * a\nf(1); probe.call(f, 1); probe.call(lambda: [a]); probe.ask(Own())",
    "bound methods": "o = Own(); o.get(); probe.call(o.get); put = [].append; put(a)",
    "handlers": "k = 0\ntry: raise KeyError(a)\nexcept KeyError as e: k = e.args[0]\ntable[k]\n"
    "match [a]:\n    case [j]: table[j]",
    "pickles": "import pickle\nclass S:\n    def go(self, k): table[k]\n"
    "S().go(0); pickle.loads(b'c__main__\\nS\\n)R.').go(a)",
    "random numbers": "import random; table[random.uniform(a, a + 1)]",
    "nested calls": "o = [Own(), table][0]; probe.see(" + "o.run(" * 12 + "a" + ")" * 13,
    "temporaries": "import weakref\ndef f(x):\n    x.o = Own(); r = weakref.ref(x.o); x.o.run(a); del x.o; print(r())\n"
    "o = Own(); probe.real(o); f(o)\ndef g(x): x.run.__call__(a); return locals().keys()\nprint(g(table))",
    "order": "def n(x): print(x if x in (1, 2) else 0); return x\nprobe.real(n)\n"
    "n(table).run(n(1), k=n(2)); n(table)[n(1)] = n(2); n({1: 1})[n(1)] += n(2)",
    "the order of a key's parts": "def n(x): print(x); return x\nprobe.real(n)\n"
    "def f(o): o[0][n(1) : n(2), n(3)]; o[0][: n(0)]; o[0][n(0) :] = n(1); o[0][*[n(4)], a]; o[0][(), 0]\n"
    "f([table]); print([np.arange(9)][n(0)][n(0) : n(7) : n(2)])",
    "deep recursion": "import sys; sys.setrecursionlimit(10**6)\nclass R:\n"
    "    def down(self, n, x): return n and self.other.down(n - 1, x)\n"
    "r = R(); r.other = r; probe.real(r); print(r.down(200_000, a))",
    "pickled guards": "import cloudpickle, threading\nlock = threading.Lock()\ndef locked(x): return lock\n"
    "def f(g, x): g(x); x.acquire(a is None)\nprobe.real(f); f(locked, lock); cloudpickle.dumps(f); print(1)",
    "a site that has settled": "def f(x): probe.real(x) or print(0); np.dot(x, x); x.dot(x); table[x]\n"
    "for x in [np.ones(2)] * 99 + [a]: f(x)",
    # It comes last, since no method is trusted after it.
    "a method hidden by name": "o = Own(); use(o); setattr(o, 'run', probe.see); use(o)",
}
DRIVER = """
import sys, types
for name, text in {routes!r}.items():
    print("##", name)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update({{k: v for k, v in globals().items() if k.startswith("__fuseline")}}, __file__=__file__)
    if rewriting := sys.modules.get("fuseline.interop.rewriting"):
        text = rewriting.compile_rewritten(text.encode(), name, is_script={is_script})
    exec(text, vars(main))
"""


@pytest.mark.parametrize(
    ("is_script", "variables"), [(True, {}), (False, {}), (True, {"FUSELINE_MIN_GPU_ELEMENTS": 99})]
)
def test_no_route_gives_a_library_our_array(tmp_path, is_script, variables):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "probe.py").write_text(LIBRARY)
    routes = {name: PREAMBLE + text for name, text in ROUTES.items()}
    (script := tmp_path / "main.py").write_text(DRIVER.format(routes=routes, is_script=is_script))
    paths = os.pathsep.join([str(folder), *sys.path])
    launchers = (), ("-m", "fuseline", "run")
    theirs, ours = (run_python(*how, script, PYTHONPATH=paths, **variables).stdout for how in launchers)
    assert ours.split("##") == theirs.split("##")


def words_printed(tmp_path, text):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "probe.py").write_text(LIBRARY)
    (script := tmp_path / "main.py").write_text(textwrap.dedent(text))
    paths = os.pathsep.join([str(folder), *sys.path])
    return run_python("-m", "fuseline", "run", script, PYTHONPATH=paths).stdout.split()


def test_no_helper_is_called_before_the_first_array_of_ours(tmp_path):
    text = """
        import sys, cloudpickle, numpy as np, probe
        class Lazy:
            @property
            def table(self):
                self.key = np.arange(2.0**20)
                return probe.Table()
        def work(holder, table, key):
            holder.kept = table[key], holder.other[key]
            return holder
        holder, called = Lazy(), []
        holder.other = probe.Table()
        work = cloudpickle.loads(cloudpickle.dumps(work))
        sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_name))
        work(holder, holder.other, holder)
        sys.setprofile(None)
        print({"subscripted", "_stored", "_returned"}.isdisjoint(called))
        holder.table[holder.key]
        work(holder, holder.other, holder.key)
    """
    assert words_printed(tmp_path, text) == ["True"] * 6


@pytest.mark.parametrize("key", ["np.arange(2**20) % 3 == 0", "1:, Lazy().rows", "column + column.T"])
def test_a_key_that_makes_the_first_array_reaches_a_library_as_a_real_one(tmp_path, key):
    text = f"""
        import numpy as np, probe
        class Lazy:
            @property
            def rows(self): return np.arange(2**20)
        column = np.arange(1024)[:, None]
        probe.Table()[{key}]
    """
    assert words_printed(tmp_path, text) == ["True"]


def test_plain_python_keeps_its_bytecode_but_for_the_hooks_of_loops(monkeypatch):
    monkeypatch.setattr(rewriting, "hooks_for", lambda *args: {})
    text = """
        import math, numpy as np
        class Particle:
            def __init__(self): self.x, self.seen = 0.0, {}
            def move(self, dt, cell):
                self.x += math.sqrt(dt)
                self.seen[cell] = self.seen.get(cell, 0) + 1
                return self.x
        def run(particles, cells):
            for i, p in enumerate(particles):
                cells[i % len(cells)] = p.move(0.1, i)
            return cells[0]
        print(np.ones(3) * run([Particle()], [0.0] * 4))
    """
    pending = inner_code(compile_rewritten(textwrap.dedent(text).encode(), "plain.py", is_script=True))
    for code in pending:
        assert code.co_code == as_written(code).co_code
        pending += inner_code(code)


@pytest.mark.parametrize(
    ("test", "needs_help"),
    [("is Own", False), ("!= Own", False), ("is np.ndarray", True), ("is either", True), ("is Own or type(x)", True)],
)
def test_a_type_that_is_compared_with_the_scripts_own_class_needs_no_helper(test, needs_help):
    text = "import numpy as np\nclass Own: pass\nfor either in Own, np.ndarray:\n    x = np.empty(2, Own)\n"
    code = compile_rewritten(f"{text}    print(type(x) {test})".encode(), "classes.py", is_script=True)
    assert ("__fuseline_class__" in code.co_names) is needs_help


@pytest.mark.parametrize("name", ["argparse", "dataclasses", "asyncio.tasks", "statistics"])
def test_each_function_is_found_as_it_was_written(name):
    pending = [compile_rewritten(Path(importlib.import_module(name).__file__).read_bytes(), f"{name}.py")]
    for code in pending:
        assert (as_written(code).co_name, as_written(code).co_firstlineno) == (code.co_name, code.co_firstlineno)
        pending += [inner for inner in inner_code(code) if inner.co_varnames != (CELLS,)]


def test_a_generated_function_is_rewritten_for_the_globals_of_a_script():
    names = dict(HELPERS)
    exec(
        compile_rewritten(b"from numpy import asarray as len\nclass Own:\n def of(self, x): return x", "own.py"), names
    )
    (definition,) = ast.parse("def piece(x): return Own().of(len(x))").body
    before = ast.dump(definition)
    exec(compile(ast.Module([rewrite_function(definition, names)], []), "own.py", "exec"), names)
    assert names["piece"](array := fl.numpy.arange(5000.0)) is array and ast.dump(definition) == before


@pytest.fixture
def rewritings(tmp_path, monkeypatch):
    made, rewrite = [], rewriting._rewritten
    monkeypatch.setattr(rewriting, "_rewritten", lambda *args, **options: made.append(1) or rewrite(*args, **options))
    with fl.settings(cache_dir=tmp_path, disk_cache=True):
        yield made


def result_of(text, path="cached.py", is_script=False):
    exec(code := compile_rewritten(text, path, is_script), names := dict(HELPERS))
    return names["x"], code.co_filename


def test_a_module_is_rewritten_again_only_if_something_has_changed(rewritings, monkeypatch):
    assert result_of(b"x = 1") == result_of(b"x = 1") == (1, "cached.py") and len(rewritings) == 1
    assert result_of(b"x = 2") == (2, "cached.py") and result_of(b"x = 1", "moved.py") == (1, "moved.py")
    result_of(b"x = 1", is_script=True)
    monkeypatch.setattr(code_cache, "fingerprint_of", lambda _: "another version")
    result_of(b"x = 1")
    assert len(rewritings) == 5


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(rewritings, tmp_path, damage):
    result_of(b"x = 1")
    (entry,) = tmp_path.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert result_of(b"x = 1") == (1, "cached.py") and len(rewritings) == 2


def test_a_syntax_warning_is_given_once_on_each_run(rewritings):
    for _ in range(2):
        with pytest.warns(SyntaxWarning) as caught:
            result_of(b"def f(g, y): g(y is 1)\nx = 1")
        assert len(caught) == 1


def test_large_work_that_numpy_does_imports_no_planner_and_no_compiler(tmp_path):
    text = "import sys, numpy as np; (np.sqrt(np.ones(1 << 21)) * 2).sum(); print(*sys.modules)"
    (script := tmp_path / "main.py").write_text(text)
    loaded = run_python("-m", "fuseline", "run", script).stdout.split()
    assert "fuseline.numpy" in loaded
    assert {"llvmlite", "fuseline.graph.plan", "fuseline.codegen.ir", "fuseline.kernels"}.isdisjoint(loaded)


def test_a_plain_run_imports_no_parser_no_compiler_and_no_runtime(tmp_path):
    (script := tmp_path / "main.py").write_text("import sys, numpy as np; np.ones(3).sum(); print(*sys.modules)")
    loaded = run_python("-m", "fuseline", "run", script).stdout.split()
    assert {"typer", "rich", "llvmlite", "psutil", "fuseline.runtime"}.isdisjoint(loaded)
