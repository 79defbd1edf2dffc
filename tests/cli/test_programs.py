"""`fuseline run` takes whatever `python` does, and speeds up packages, tests and workers too."""

import re
import zipfile

import pytest

from support import run_python

FACTS = """
import sys, numpy as np
print(__name__, sys.argv, sys.path[0], __spec__ and __spec__.name, "__file__" in globals(), np.ones(1 << 20).sum())
print(hasattr(np.ones(1 << 20), "_storage"), file=sys.stderr)
"""
LIBRARY = """
import numpy as np
def is_ours(): return hasattr(np.ones(1 << 20), "_storage")
def doubled(x): return x * 2
"""


def run(*args, **options):
    return run_python("-m", "fuseline", "run", *args, **options)


@pytest.mark.parametrize("flags", [(), ("--device", "cpu")], ids=["alone", "after a flag"])
@pytest.mark.parametrize(
    "program", [("-m", "tool"), ("-m", "tool.part"), ("-c", FACTS), ("tool",), ("tool.pyz",)], ids=lambda x: x[0]
)
def test_each_form_runs_as_under_python(write, tmp_path, program, flags):
    for name in "__main__", "part":
        write(f"tool/{name}.py", FACTS)
    with zipfile.ZipFile(tmp_path / "tool.pyz", "w") as archive:
        archive.writestr("__main__.py", FACTS)
    arguments = *program, "--device", "-m", "x"
    ours = run(*flags, *arguments, cwd=tmp_path)
    assert (ours.stdout, ours.stderr) == (run_python(*arguments, cwd=tmp_path).stdout, "True\n")


@pytest.mark.parametrize("program", ["-mtool", f"-c{FACTS}", "bundle", "plain.zip"], ids=lambda x: x[:2])
def test_a_value_may_join_its_flag_and_a_zip_file_is_known_by_its_contents(write, tmp_path, program):
    for name in "tool.py", "plain.zip":
        write(name, FACTS)
    with zipfile.ZipFile(tmp_path / "bundle", "w") as archive:
        archive.writestr("__main__.py", FACTS)
    ours = run(program, "x", cwd=tmp_path)
    assert (ours.stdout, ours.stderr) == (run_python(program, "x", cwd=tmp_path).stdout, "True\n")


def test_compare_refuses_a_missing_package_before_it_runs_anything(tmp_path):
    done = run("--compare", "--accelerate", "absent", "-c", "open('ran', 'w')", cwd=tmp_path, check=False)
    assert done.stderr.startswith("fuseline: there is no package") and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "absent"], "No module named absent"),
        (["old.pyc"], "needs a program's source"),
        (["-m"], "-m needs the name of a module"),
        (["."], "can't find '__main__' module"),
        (["--acelerate", "x"], "there is no option --acelerate"),
        (["--accelerate", "absent", "-c", "print(1)"], "no package named 'absent'.*PYTHONPATH"),
        (["--accelerate", "scikit-learn", "-c", "print(1)"], "as `import` does"),
        (["--accelerate", "numpy", "-c", "print(1)"], "numpy is not one"),
        (["-c", "1 / 0"], 'last\\):\n  File "<command>", line 1'),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    (tmp_path / "old.pyc").write_bytes(bytes(16))
    done = run(*arguments, cwd=tmp_path, check=False)
    assert done.returncode and not done.stdout and re.search(message, done.stderr), done.stderr


def test_only_the_named_packages_are_accelerated(write, tmp_path):
    for name in "site-packages/chosen/inner", "site-packages/single", "site-packages/other", "sibling/inner":
        write(f"{name}.py", LIBRARY)
    source = """
        import sys
        sys.path += ["..", "../site-packages"]
        import chosen.inner, single, other, sibling.inner
        print([each.is_ours() for each in (chosen.inner, single, sibling.inner, other)])
    """
    script, names = write("project/main.py", source), [f"--accelerate={x}" for x in ("chosen", "single", "sibling")]
    starter = "import sys; sys.path.append('../site-packages'); from fuseline.cli import main; main()"
    done = run_python("run", *names, script, code=starter, cwd=script.parent)
    assert done.stdout == "[True, True, True, False]\n"
    assert not list(tmp_path.glob("site-packages/chosen/__pycache__/*"))


@pytest.mark.parametrize("options", [(), ("-n", "1"), ("--import-mode=importlib",)], ids=str)
def test_a_projects_tests_run_on_fuseline(write, tmp_path, options):
    write("model.py", LIBRARY)
    write("conftest.py", "import numpy as np, pytest\n@pytest.fixture\ndef big(): return np.ones(1 << 20)")
    source = """
        import numpy as np, model, pytest
        def test_right(big):
            assert model.is_ours() and hasattr(big, "_storage") and isinstance(big, np.ndarray)
            np.testing.assert_array_equal(model.doubled(big), 2)
            with pytest.warns(RuntimeWarning, match="divide by zero"):
                np.ones(1 << 23) / 0
        def test_wrong(big):
            assert int(model.doubled(big).sum()) == 7
    """
    write("test_model.py", source)
    done = run("-m", "pytest", "-q", *options, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "1 failed, 1 passed in" in done.stdout and "assert 2097152 == 7" in done.stdout
    assert not list(tmp_path.glob("__pycache__/*"))


WORKERS = """
import concurrent.futures, multiprocessing, sys
import joblib, numpy as np
import helper
def work(n):
    total = 0
    for i in range(n):
        total += i % 7
    loops = sys.modules["fuseline.profiling.loops"].reports.values()
    return total, hasattr(np.ones(1 << 20), "_storage"), helper.is_ours(), np.__name__, any(x.entries for x in loops)
if __name__ == "__main__":
    found = joblib.Parallel(2)([joblib.delayed(work)(7_000_000)])
    for method in {"spawn", "fork", "forkserver"}.intersection(multiprocessing.get_all_start_methods()):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            found += pool.map(work, [7_000_000])
    print(set(found) == {work(7_000_000)}, found[0])
"""


@pytest.mark.parametrize(("first", "name"), [("", "numpy"), ("import fuseline", "fuseline.numpy")])
def test_workers_get_their_parents_numpy(write, first, name):
    write("helper.py", LIBRARY)
    assert run(write("main.py", first + WORKERS)).stdout == f"True (21000000, True, True, {name!r}, True)\n"


@pytest.mark.parametrize(
    "timed", ["y = x + 1; time.perf_counter()", "y = x + 1; clock()", "timeit.timeit(lambda: x + 1, number=1)"]
)
def test_a_clock_waits_for_the_work(timed):
    source = f"""if 1:
        import time, timeit, numpy as np, fuseline as fl
        from time import monotonic as clock
        fl.evaluate(x := np.arange(100_000.0))
        before = fl.stats().launches
        {timed}
        print(fl.stats().launches - before)
    """
    assert run("--device", "cpu", "-c", source).stdout == "1\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("", "Its 3 global arrays are the same."),
        ("b[:5] += is_ours / 4; c += is_ours", "differs is `b`. It differs in 5 of 2,000,000 elements, by up to 0.25 "),
        ("b[0] += is_ours * 1e-15", "agree but for rounding. The first is `b`"),
        ("b[0] += is_ours * 1e-15; c += is_ours", "differs is `c`"),
        ("a[1] = np.nan if is_ours else 1", "other NaNs"),
        ("c = c[is_ours:]", "is int64[2], and NumPy's is int64[3]"),
    ],
)
def test_compare_names_the_first_array_that_differs(change, message):
    source = "import numpy as np; a = np.ones(2_000_000); a[0] = np.nan; b = np.ones_like(a); c = np.arange(3)"
    assert message in run("--compare", "-c", f"{source}; is_ours = hasattr(a, '_storage'); {change}").stderr
