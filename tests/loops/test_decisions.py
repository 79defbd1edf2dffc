"""With default settings: what is compiled, when, and what the user is told."""

import gc
import linecache
import math
import signal
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
from scipy.integrate import odeint
from scipy.special import logsumexp

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.arrays.host import is_shared
from fuseline.backends.descriptions import dtype_names
from fuseline.interop.boundary import HELPERS
from fuseline.interop.rewriting import compile_rewritten
from fuseline.loops import places, region, variants
from fuseline.profiling.loops import reports

from support import backend, run_python

SMOOTHING = """
a = np.arange(64.0) % 9
for step in range({steps}):
    for i in range(1, 63):
        a[i] = (a[i - 1] + a[i + 1]) * 0.5 + step % 3
"""


@pytest.fixture(autouse=True)
def on_the_cpu():
    with fl.settings(device="cpu"):
        yield


def run(source, **names):
    """The variables of the script under fuseline, and then under NumPy."""
    source = textwrap.dedent(source)
    path = f"decided_{abs(hash(source))}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile_rewritten(source.encode(), path, is_script=True), ours := HELPERS | names | {"np": fnp})
    exec(source, theirs := names | {"np": np})
    return ours, theirs


def compiled():
    return [report for report in reports.values() if report.variants]


@pytest.mark.parametrize(("dtype", "factor"), [("f8", "0.5"), ("f4", "np.float64(0.5)")], ids=["arrays", "arithmetic"])
def test_float64_loops_are_the_cpus_on_a_gpu_that_lacks_it(device_name, monkeypatch, dtype, factor):
    source = f"""
        y = np.sqrt(np.arange(4e4)).astype("{dtype}")
        for t in range(8000):
            y[1:] = y[:-1] * {factor} + y[1:] * {factor}
            if y.max() > 1e9:
                break
    """
    monkeypatch.setattr(places, "on_the_cpu", lambda *_: math.inf)  # The GPU seems far quicker.
    with fl.settings(device=device_name("modest"), host_fallback="allow"):
        monkeypatch.setattr(backend(), "info", replace(backend().info, dtypes=dtype_names(True, False)))
        ours, theirs = run(source)
    assert [(report.device, report.entries) for report in compiled()] == [("", 1)]
    assert np.array_equal(ours["y"], theirs["y"])


OF_OBJECTS = {
    "strings and dicts": """
        def distance(a, b):
            differences = 0
            for x, y in zip(a, b):
                differences += x != y
            return differences / len(a) * abs(len(b)) / max(len(a), 1)
        counts, total = {"ACGT"[n % 4] * n + "A" * (40 - n): n for n in range(12)}, 0
        for step in range(300):
            for a in counts:
                for b, count in counts.items():
                    total += count * distance(a, b)
    """,
    "an array of objects, in a loop that cannot see it": """
        import fractions, numpy as np
        def count(cells):
            found = 0
            for step in range(5000):
                for i in range(len(cells)):
                    found += cells[i].denominator
            return found
        total = 0
        for run in range(3):
            total += count(np.full(100, fractions.Fraction(1, 2)))
    """,
    "an array of objects with empty places, beside a dict of results": """
        import fractions, numpy as np
        cells, found = np.empty(100, object), {"count": 0, "most": 0}
        cells[50:] = fractions.Fraction(1, 2)
        for step in range(3000):
            for i in range(len(cells)):
                if cells[i] is not None:
                    found["count"] += cells[i].denominator
                    found["most"] = max(found["most"], found["count"])
        total = found["most"]
    """,
}


@pytest.mark.parametrize("name", OF_OBJECTS)
def test_loops_on_objects_do_not_import_the_compiler(tmp_path, name):
    text = f"import sys\n{textwrap.dedent(OF_OBJECTS[name])}\nprint(total, 'fuseline.loops.sites' in sys.modules)"
    (script := tmp_path / "main.py").write_text(text)
    assert run_python("-m", "fuseline", "run", script).stdout == run_python(script).stdout


def test_a_loop_with_a_little_work_on_a_dict_is_still_compiled():
    source = SMOOTHING.format(steps=4000) + "    for name in names:\n        a[0] = len(name)\n"
    ours, theirs = run(source, names={"low": 0})
    assert [report.line for report in compiled()] == [3] and np.array_equal(ours["a"], theirs["a"])


def test_a_sum_of_a_list_of_numbers_is_compiled_without_the_list():
    source = """
        table, order = np.sqrt(np.arange(2500.0)).reshape(50, 50), np.arange(50) * 7 % 50
        def length(n):
            return sum([table[order[i % n], order[(i + 1) % n]] for i in range(n) if i != 3])
        lengths = list(map(length, [50, 49, 48] * 2000))
    """
    ours, theirs = run(source)
    assert [report.line for report in compiled()] == [4] and ours["lengths"] == theirs["lengths"]


def test_a_sum_of_a_list_of_arrays_waits_for_the_whole_list():
    source = """
        class Rows:
            def __init__(self): self.row = np.zeros(3)
            def __getitem__(self, i):
                self.row[0] = i
                return self.row
        rows, a = Rows(), np.zeros(64)
        for step in range(3000):
            total = sum([rows[i] for i in range(4)])
            for i in range(64):
                a[i] += total[0] * i
    """
    ours, theirs = run(source)
    assert ours["a"].tolist() == theirs["a"].tolist()


def test_only_a_loop_with_enough_work_is_compiled():
    before = fl.stats()
    for steps, count in (5, 0), (4000, 1):
        ours, theirs = run(SMOOTHING.format(steps=steps))
        assert ours["a"].tolist() == theirs["a"].tolist() and len(compiled()) == count
    after = fl.stats()
    assert after.compiled_loops > before.compiled_loops and after.loop_entries > before.loop_entries


@pytest.mark.parametrize("change", [{"compile_loops": False}, {"min_gpu_elements": 0}, {"execution_mode": "eager"}])
def test_settings_keep_it_python(change):
    with fl.settings(**change):
        ours, theirs = run("x = 0.0\nfor i in range(600_000):\n    x = x * 0.5 + i % 7 * 0.25 - 1")
    assert ours["x"] == theirs["x"] and not compiled()


def test_errors_that_the_program_asks_for_are_raised():
    source = SMOOTHING.format(steps=4000).replace("* 0.5", "* 1.01")
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        run(source)


def test_what_cannot_gain_does_not_import_the_compiler(tmp_path):
    path = script(
        tmp_path,
        """
        import sys
        from scipy.constants import convert_temperature
        def short(n):
            for i in range(n):
                n += i
            return n
        def warm(x):
            if x < 0:
                return -1
            return 2 * convert_temperature(x, "C", "K") - x
        total = sum(map(short, [2] * 60_000))
        for i in range(10**7):
            total += warm(i % 5)
            if i == 20:
                break
        np.seterr(all="raise")
        for i in range(400_000):
            total = total * 0.5 + i % 7 * 0.25 - abs(total) / 9
        print(total, "fuseline.loops.sites" in sys.modules)
        """,
    )
    assert run_python("-m", "fuseline", "run", path).stdout == run_python(path).stdout


@pytest.mark.parametrize(
    ("statement", "is_offered"),
    [
        ("x = x % 3 + call(x)", False),
        ("x = x % 3 + through(call, x)", False),
        ("x = x % 3 + holder.method(x)", False),
        ("if i % 5000 == 0: x = call(x)", True),
        ("x = call(x) if i % 5000 == 0 else x", True),
        ("x = seldom(i, x)", True),
    ],
)
def test_only_a_library_call_that_each_iteration_makes_keeps_the_compiler_away(statement, is_offered):
    source = f"""
        def through(f, x):
            if x < -9:
                return -1
            return f(x)
        def seldom(i, x):
            if i % 5000:
                return x + 1
            return call(x)
        class Holder:
            def method(self, x):
                return call(x)
        x, holder = 0.5, Holder()
        for i in range(10**7):
            {statement}
            x = x * 0.5 + i % 7 * 0.25 - abs(x) / 9
            if i == 20:
                break
    """
    ours, theirs = run(source, call=logsumexp)
    assert ours["x"] == theirs["x"]
    assert [report.reason == "most of its work is calls of a library" for report in reports.values()] == [
        not is_offered
    ]


def test_a_loop_is_compiled_once_the_program_stops_listening_for_errors():
    ours, theirs = run("""
        def total(x):
            for i in range(300_000):
                x = x * 0.5 + i % 7 * 0.25 - abs(x) / 9
            return x
        with np.errstate(all="raise"):
            first = total(0.0)
        second = total(1.0)
    """)
    assert (ours["first"], ours["second"]) == (theirs["first"], theirs["second"]) and compiled()


@pytest.mark.parametrize(("length", "reason"), [(3, "it is too short"), (60, "")])
def test_the_entries_of_a_loop_count_against_compiling_it(length, reason):
    source = f"""
        a = np.arange(64.0)
        def smooth(_):
            for i in range(1, {length} + 1):
                a[i] = abs(a[i - 1] + a[i + 1]) * 0.5 - abs(a[i]) / 9 + abs(a[0] - a[1]) / 7
        done = list(map(smooth, range({90_000 // length})))
    """
    ours, theirs = run(source)
    (report,) = (report for report in reports.values() if report.line == 4)
    assert np.array_equal(ours["a"], theirs["a"]) and (report.reason, report.variants) == (reason, int(not reason))


def test_large_regular_work_is_left_to_plans():
    ours, theirs = run("u = np.arange(2_000_000.0)\nfor _ in range(60):\n    u = u * 0.5 + 1")
    assert np.array_equal(ours["u"], theirs["u"])
    assert [report.reason for report in reports.values()] == ["its arrays are large enough for plans"]


def test_a_refusal_leaves_the_arrays_lazy():
    gc.disable()
    try:
        ours, _ = run("a, u = np.ones(2_000_000), np.zeros(2_000_000)\nfor _ in range(60):\n    u = u * 0.5 + a")
        assert reports and not compiled() and not is_shared(ours["a"])
    finally:
        gc.enable()


def test_the_code_does_not_depend_on_the_trip_count(monkeypatch):
    texts, region = [], variants.Region
    monkeypatch.setattr(variants, "Region", lambda lowered, *rest: texts.append(lowered.text) or region(lowered, *rest))
    for steps in 300_000, 3_000_000:
        run(f"n, x = {steps}, 0.0\nfor i in range(n):\n    x = x * 0.5 + i % 7 * 0.25 - x * x / 9")
    assert len(texts) == 2 and len(texts[1]) < 1.2 * len(texts[0])


def test_variants_are_bounded():
    ours, theirs = run("""
        def total(values):
            x = values[0]
            for i in range(30_000):
                x = x * values[i % 3] + values[1] - values[2] * values[1]
            return x
        shapes = [(3,), (3, 1), (3, 1, 1), (3, 1, 1, 1)]
        found = [total(np.ones(shape, kind)).item() for shape in shapes for kind in ("f8", "f4", "i8", "i4", "i2")]
    """)
    assert ours["found"] == theirs["found"] and 1 < sum(report.variants for report in compiled()) <= 16


def test_a_fault_of_the_compiler_leaves_the_loop_to_python(monkeypatch):
    monkeypatch.setattr(variants, "lower", lambda *args: 1 / 0)
    ours, theirs = run(SMOOTHING.format(steps=1000))
    assert ours["a"].tolist() == theirs["a"].tolist()
    assert all("the compiler failed with ZeroDivisionError" in report.reason for report in reports.values())


def test_a_solvers_callback_is_compiled():
    source = """
        coupling = np.arange(40.0) % 3
        def rates(y, t):
            pull = np.roll(y, 1) - 2 * y + np.roll(y, -1)
            return coupling * pull - y * y * y + np.cos(9 * t) * np.abs(y).max()
        path = odeint(rates, np.linspace(-1, 1, 40), np.linspace(0, 90, 30), mxstep=10**6, rtol=1e-10, atol=1e-10)
    """
    ours, theirs = run(source, odeint=odeint)
    assert np.allclose(ours["path"], theirs["path"], atol=1e-6) and compiled()[0].entries > 1000


def test_a_callback_that_is_little_more_than_call_outs_stays_python(tmp_path):
    path = script(
        tmp_path,
        """
        import sys
        n, k = 512, np.arange(512.0)
        def rates(y):
            z = y[:n] + 1j * y[n:]
            u = np.fft.ifft(z)
            change = -0.5 * 1j * np.power(k, 2) * z + 1j * np.fft.fft(np.power(np.abs(u), 2) * u)
            return np.concatenate((np.real(change), np.imag(change)))
        sum(map(rates, [np.ones(2 * n)] * 8000))
        print(*(report.reason for report in sys.modules["fuseline.profiling.loops"].reports.values()))
    """,
    )
    assert run_python("-m", "fuseline", "run", path).stdout == "most of its work would be Python's\n"


def test_scipys_special_functions_do_not_keep_a_loop_in_python():
    source = """
        total = 0.0
        for i in range(1, 60_000):
            x = i / 9000 + (i % 7) * (i % 5) / 40 + np.sin(i / 3) ** 2 + np.cos(i / 5) ** 2
            total += special.gammainc(0.5, x) / (2 * x**0.5) * np.exp(-x) + np.sqrt(x) * np.log(x + 1) - np.tanh(x)
    """
    ours, theirs = run(source, special=scipy.special)
    assert np.isclose(ours["total"], theirs["total"], rtol=1e-12)
    assert [(report.entries, report.exits) for report in compiled()] == [(1, 0)]


def test_the_loops_inside_one_that_waits_to_be_compiled_are_not_looked_at(tmp_path):
    body = "".join(f"x = np.sqrt(v * {n + 2} + x) / (v + i + j + k); " for n in range(12))
    path = script(
        tmp_path,
        f"""
        import sys
        def nest(v, x):
            for i in range(3):
                for j in range(3):
                    for k in range(3):
                        {body}
            return x
        for i in range(500_000):
            i = i * 0.5 + i % 7 - i * i / 99
        sum(map(lambda x: nest(np.ones(3), x), [np.ones(3)] * 130))
        print(*(report.line for report in sys.modules["fuseline.profiling.loops"].reports.values()))
    """,
    )
    lines = run_python("-m", "fuseline", "run", path).stdout.split()
    assert "5" in lines and not {"6", "7"} & {*lines}


def test_a_submodule_imported_from_numpy_soon_needs_no_boundary(tmp_path):
    path = script(
        tmp_path,
        """
        import sys
        from numpy import linalg
        routing, seen = sys.modules["fuseline.interop.routing"], []
        routed, routing.routed = routing.routed, lambda *args: seen.append(args[0].__name__) or routed(*args)
        print(sum([float(linalg.norm(np.full(4, n))) for n in range(300)]), 0 < seen.count("norm") < 100)
    """,
    )
    assert run_python("-m", "fuseline", "run", path).stdout == "89700.0 True\n"


def test_a_file_that_is_run_twice_uses_its_own_globals_each_time():
    source = "x = 0.0\nfor i in range(400_000):\n    x = x * 0.5 + i % 7 * scale - x * x / 99"
    for scale in 0.25, 0.5:
        ours, theirs = run(source, scale=scale)
        assert ours["x"] == theirs["x"]


def test_explain_and_the_profile_say_what_is_compiled_and_what_is_not():
    with fl.profile() as profile:
        run(SMOOTHING.format(steps=4000) + "    a[:] = np.sort(a)\n")
    for text in str(fl.explain()), " ".join(str(profile).split()):
        assert ":3 is compiled" in text and ":6 calls out for a call of sort" in text
    assert max(report.seconds for report in profile.loops) > 0


def cholesky(a, shift=0.0):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        if (rest := a[i, i] + shift - a[i, :i] @ a[i, :i]) <= 0:
            raise ValueError(i)
        a[i, i] = np.sqrt(rest)
    return a * np.tri(len(a))


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
def test_jit_compiles_a_function_with_loops():
    jitted = fl.jit(cholesky)
    for n, options in (60, {}), (70, {"shift": 1.0}):
        matrix = np.ones((n, n)) + n * np.eye(n)
        found = jitted(fnp.array(matrix), **options)
        assert type(found) is fnp.ndarray and np.allclose(found, cholesky(matrix, **options))
    with pytest.raises(ValueError, match="1"):
        jitted(fnp.ones((60, 60)))
    assert [(report.variants, report.entries) for report in compiled()] == [(1, 3)]


def script(folder, text):
    (path := folder / "main.py").write_text("import numpy as np\n" + textwrap.dedent(text))
    return path


def test_a_traceback_reads_as_pythons(tmp_path):
    path = script(
        tmp_path,
        """
        def part(a, i):
            return a[i // 3000] * 0.5 + a[i % 5]
        def total(a):
            x = 0.0
            for i in range(400_000):
                x += part(a, i)
        total(np.ones(100))
        """,
    )
    theirs, ours = (run_python(*how, path, check=False).stderr for how in ((), ("-m", "fuseline", "run")))
    lines = [[line for line in text.splitlines() if "main.py" in line or "Error" in line] for text in (theirs, ours)]
    assert len(lines[0]) == 4 and lines[0] == lines[1] and "loops" not in ours


def test_a_cold_run_and_a_warm_one_give_the_same_bits(tmp_path):
    path = script(
        tmp_path,
        """
        x = np.linspace(0, 1, 3000)
        for step in range(3000):
            x = np.sin(x * 1.7) + x.mean() / 3
        import fuseline as fl
        print(x.tobytes().hex(), fl.stats().compiled_loops, fl.stats().compiles > 0)
        """,
    )
    cold, warm = (run_python("-m", "fuseline", "run", path, FUSELINE_CACHE_DIR=tmp_path).stdout.split() for _ in "ab")
    assert cold[1:] == ["1", "True"] and warm == [cold[0], "1", "False"]


def test_a_script_warms_up_in_numpy_and_then_gets_kernels(tmp_path):
    path = script(
        tmp_path,
        """
        import sys
        stats = sys.modules["fuseline"].stats
        x = np.sqrt(np.linspace(0, 1, 1_500_000)) * 2
        print(x.sum() > 0, stats().launches)
        for _ in range(150):
            x = x * 0.5 + 1
        print(float(x.sum()), stats().launches > 0)
        """,
    )
    assert run_python("-m", "fuseline", "run", path).stdout.split() == ["True", "0", "3000000.0", "True"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("body", ["x = x * 0.5 + 1", "a = a * 0.5 + 1", "for j in range(64): a[j] = np.sin(x + j)"])
def test_ctrl_c_stops_a_native_loop(tmp_path, body):
    path = script(
        tmp_path,
        f"""
        import sys, threading, time
        def tell():
            while not sys.modules["fuseline"].stats().compiled_loops:
                time.sleep(0.02)
            time.sleep(0.1)
            print("native", flush=True)
        threading.Thread(target=tell, daemon=True).start()
        x, a = 0.0, np.ones(500)
        for i in range(10**13):
            {body}
        """,
    )
    command, pipes = (
        [sys.executable, "-m", "fuseline", "run", path],
        dict.fromkeys(("stdout", "stderr"), subprocess.PIPE),
    )
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "native\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n") and process.returncode == 130
        finally:
            process.kill()


def test_a_traceback_may_have_an_instruction_with_no_line():
    code = compile("1 / 0", "script.py", "exec")
    no_locations = bytes([0b1111_1000]) * (len(code.co_code) // 2)
    with pytest.raises(ZeroDivisionError) as caught:
        exec(code.replace(co_linetable=no_locations), {})
    assert region._without_ours(caught.tb).tb_next.tb_frame.f_code.co_filename == "script.py"
