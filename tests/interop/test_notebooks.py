"""`%load_ext fuseline`, in a real Jupyter kernel."""

import sys

import pytest
from jupyter_client import KernelManager


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """It runs a cell, and gives all that a notebook would show."""
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "beside.py").write_text("import numpy as np\ndef make(): return np.ones(1 << 20)")
    (folder / "before.py").write_text("def kind(x): return hasattr(x, '_storage')")
    manager = KernelManager(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder)
    (client := manager.client()).start_channels()
    client.wait_for_ready(120)

    def run(source):
        shown = []
        client.execute_interactive(source, output_hook=lambda message: shown.append(message["content"]), timeout=120)
        return "".join(x.get("text") or x.get("data", {}).get("text/plain") or x.get("evalue", "") for x in shown)

    run("import numpy as np, sys, time, json\nearlier = np.ones(3)")
    run("import before\ndef kind(x): return hasattr(x, '_storage')")
    assert run("%load_ext fuseline") == ""
    run("def launches(): return sys.modules['fuseline.profiling.counters'].counters.launches")
    run("def compiled(): return sum(x.entries for x in sys.modules['fuseline.profiling.loops'].reports.values())")
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_large_arrays_are_ours_and_libraries_get_real_ones(cell):
    cell("import beside, scipy.ndimage\nbig = np.arange(2_000_000.0)")
    assert (
        cell("[hasattr(x, '_storage') for x in (big, beside.make(), earlier, np.ones(3))]")
        == "[True, True, False, False]"
    )
    assert cell("big[:3] * 2") == "array([0., 2., 4.])"
    assert cell("json.dumps([scipy.ndimage.maximum(big), big.sum()])") == "'[1999999.0, 1999999000000.0]'"
    assert "out of bounds" in cell("big[big.size]")


def test_functions_from_before_the_extension_get_real_arrays(cell):
    assert cell("big = np.arange(2_000_000.0)\nkind(big), before.kind(big)") == "(False, False)"
    assert cell("def later(x): return hasattr(x, '_storage')\nlater(big)") == "True"


def test_a_cell_may_await(cell):
    assert cell("import asyncio\nfor k in range(3):\n    await asyncio.sleep(0)\nk") == "2"


def test_a_builtin_that_an_earlier_cell_replaced_is_respected(cell):
    cell("from numpy import max\nwide = np.ones((2, 1 << 20))")
    assert cell("json.dumps(max(wide) + 1)") == "'2.0'"
    cell("del max")


@pytest.mark.parametrize("magic", ["", "%%time\n"])
def test_loops_are_compiled(cell, magic):
    cell("def part(i): return i % 7\nfor i in range(9_000_000): pass")
    before = int(cell("compiled()"))
    assert cell(f"{magic}total = 0\nfor i in range(7_000_000):\n    total += part(i)\ntotal").endswith("21000000")
    assert int(cell("compiled()")) > before


@pytest.mark.parametrize(
    "timed", ["%time y = x + 1", "%time x + 1;", "%timeit -n 1 -r 1 x + 1", "%%timeit -n 1 -r 1 z = 2\ny = x + z"]
)
def test_timings_include_the_work(cell, timed):
    cell("x = np.ones(5_000_000) * 2; time.time()")
    before = int(cell("launches()"))
    assert "s" in cell(timed) and int(cell("launches()")) == before + 1


@pytest.mark.parametrize(
    "timed",
    [
        "%%timeit -n 2 -r 1 total = 0\nfor i in range(7_000_000):\n    total += i % 7\nseen.append(total)",
        "%%timeit -n 2 -r 1 t = 0; get = lambda: t\nfor i in range(7_000_000): t += i % 7\nseen.append(get())",
        "%timeit -n 2 -r 1 for i in range(7_000_000): kept[0] += i % 7",
    ],
    ids=["a variable", "a cell", "one line"],
)
def test_a_loop_under_timeit_is_compiled_and_has_its_own_variables(cell, timed):
    cell("seen = []; total = i = 'mine'; kept = np.zeros(1, int)\nfor k in range(9_000_000): pass")
    before = int(cell("compiled()"))
    assert "per loop" in cell(timed)
    assert cell("int(max(seen + [kept[0]])), total, i") == "(42000000, 'mine', 'mine')"
    assert int(cell("compiled()")) > before


def test_the_profile_of_a_cell(cell):
    assert "launch" in cell("%%fuseline_profile\ny = np.ones(5_000_000) * 3") and cell("print(y[0])") == "3.0\n"


def test_unloading_and_loading_again(cell):
    for line, is_ours in [("%unload_ext", False), ("%load_ext", True), ("%reload_ext", True)]:
        cell(f"{line} fuseline")
        assert cell("hasattr(np.ones(1 << 20), '_storage')") == str(is_ours)
