"""Under `fuseline run` small arrays are NumPy's own and large ones are ours, and a script cannot tell."""

import textwrap

import pytest

from fuseline.interop.tiers import speaks_to_us

from support import run_python

WHOSE = "import sys, numpy as np\ndef whose(*arrays): print(*('nf'[hasattr(x, '_storage')] for x in arrays), sep='')\n"


def printed(tmp_path, text, *launcher):
    (script := tmp_path / "main.py").write_text(WHOSE + textwrap.dedent(text))
    return run_python(*launcher, script).stdout


def ours(tmp_path, text):
    return printed(tmp_path, text, "-m", "fuseline", "run")


def test_an_array_is_ours_if_it_is_large_however_it_is_made(tmp_path):
    text = """
        import scipy.ndimage
        rng = np.random.default_rng(1)
        for n in 30, 1100:
            x, column = np.linspace(0, 1, n), np.ones((n, 1))
            labels = np.zeros(n * n, int)
            whose(np.zeros((n, n)), np.arange(n * n), x[:, None] - x, column.T < column, np.outer(x, x), x[labels],
                  np.meshgrid(x, x)[0], np.mgrid[:n, :n], np.random.rand(n, n), rng.normal(size=(n, n)), x.repeat(n),
                  np.hypot(column, x), scipy.ndimage.zoom(x, n, order=0), np.sqrt(column @ column.T))
    """
    assert ours(tmp_path, text).split() == ["n" * 14, "f" * 14]


def test_arrays_of_a_middling_size_are_ours_once_there_have_been_many(tmp_path):
    text = "for step in range(3):\n    whose(np.ones(500_000)); [np.ones(500_000) for _ in range(100)]"
    assert ours(tmp_path, text).split() == ["n", "n", "f"]


def test_a_call_that_has_only_seen_small_arrays_is_looked_at_again_after_a_large_one(tmp_path):
    text = "def make(n): return np.zeros(n)\n[make(3) for _ in range(99)]; a = np.ones(1 << 20); whose(make(1 << 20))"
    assert ours(tmp_path, text).split() == ["f"]


@pytest.mark.parametrize(
    "line", ["import fuseline", "import beside", "np.ones(2).to_numpy()", "np.ones(1, np.bfloat16)"]
)
def test_a_script_that_speaks_to_fuseline_has_only_our_arrays(tmp_path, line):
    (tmp_path / "beside.py").write_text("from fuseline import grad")
    assert ours(tmp_path, f"{line}\nwhose(np.ones(3), np.random.rand(2))").split() == ["ff"]


@pytest.mark.parametrize(
    ("text", "speaks"),
    [
        ("np.ones(2, device='cuda')", True),
        ("options = dict(device = 'cuda')", True),
        ("import torch as xp\nimport numpy as xp\nxp.ones(2, device=d)", True),
        ("import torch as xp\nxp = np\nxp.ones(2, device=d)", True),
        ("import torch\ntorch.tensor(np.ones(2, device=d), device=d)", True),
        ("%time np.ones(2, device=d)", True),
        ("def to(self, device=None):\n    self.device = device  # device=0", False),
        ("def to(a, d):\n    import torch\n    return torch.nn.Linear(1, 1, device=d)", False),
        ("from jax.numpy import ones\nones(2, device=d)", False),
    ],
)
def test_only_a_device_that_may_reach_numpy_speaks_to_fuseline(text, speaks):
    assert speaks_to_us(text.encode()) is speaks


def test_our_array_passes_for_numpys(tmp_path):
    text = """
        import functools, warnings
        from numpy import ndarray, sqrt
        @functools.singledispatch
        def kind(x): return "other"
        kind.register(ndarray, lambda x: "array")
        for a in np.ones(3), np.ones(1 << 20):
            print(isinstance(a, ndarray), type(a) is np.ndarray, a.__class__ is ndarray, kind(a), np.asarray(a) is a)
            match a:
                case np.ndarray(): print(*map(np.ndarray.sum, [a]), ndarray.max(a), *map(np.mean, [a]), sqrt(a)[0])
            np.random.seed(1); np.random.shuffle(b := a.cumsum()); np.random.default_rng(2).random(out=a)
            print(b[:2], a[:2], np.eye(2).dot(a.reshape(2, -1) if a.size > 3 else a[:2]).max(), np.add.reduce(b))
        with warnings.catch_warnings(record=True) as caught:
            np.log(np.zeros(2)); np.ones((2, 1)).T / np.zeros((2, 1))
        print([(each.filename == __file__, each.lineno) for each in caught])
    """
    assert ours(tmp_path, text) == printed(tmp_path, text)


AS_IN_PYTHON = {
    "pickle_starts_recording": """
        import pickle
        from numpy import ndarray
        rng = np.random.default_rng(np.arange(1 << 20)[:3])
        pickle.dumps(rng)
        print(np.__name__, isinstance(np.ones(3), ndarray))
    """,
    "is_numpy_module": """
        def to_list(x):
            return x.tolist() if type(x).__module__ == np.__name__ else "not an array"
        print(to_list(np.arange(1 << 20)[:3]))
    """,
    "settled_asarray": """
        def as_pairs(a):
            v = np.asarray(a)
            v.shape = (-1, 2)
            v.flags.writeable = False
        for _ in range(40):
            as_pairs(np.zeros(4))
        from_disk = np.zeros(1 << 20)
        for _ in range(40):
            as_pairs(np.zeros(4))
        as_pairs(from_disk)
        print(from_disk.shape, from_disk.flags.writeable)
    """,
    "spread_layout": """
        x = np.broadcast_to(np.ones(1024), (2, 1024))
        y = x[:, :, None] * np.ones(512)
        flat = y.reshape(-1)
        flat[0] = 9
        print(y.flags.c_contiguous, y[0, 0, 0])
    """,
    "open_site_first_array": """
        import hashlib
        def digest(n):
            x = np.arange(n)
            return hashlib.md5(x[:, None] * x).hexdigest()
        for n in range(2, 50):
            digest(n)
        print(digest(1024))
    """,
    "deep_first_array": """
        def f(n):
            return f(n - 1) if n else np.ones(1 << 20).sum()
        print(f(900))
    """,
    "error_types": """
        try: np.ones(1 << 20) + np.ones(3)
        except Exception as e: print(type(e).__name__)
        try: np.ones(1 << 23)[np.array([1 << 23])]
        except Exception as e: print(type(e).__name__)
    """,
    "cast_error": """
        try:
            a = np.ones(1 << 23, int); a += 0.5
        except TypeError as error:
            print(type(error).__name__)
    """,
    "late_recording": """
        from numpy import ndarray
        import beside
        print(isinstance(np.ones(3), ndarray), type(np.ones(3)) is ndarray)
    """,
    "standard_names": """
        print(np.ones(1 << 20).sum())
        import queue
        print(queue.mine)
    """,
    "draws": """
        rng = np.random.default_rng(0); np.random.seed(1)
        for n in 5, 1 << 24, 3, 1 << 21:
            print(rng.normal(2, 3, n)[-3:], rng.integers(9, size=(n, 2))[-1], np.random.randn(n, 1)[-1], rng.random())
    """,
}


@pytest.mark.parametrize("name", AS_IN_PYTHON)
def test_a_script_cannot_tell(tmp_path, name):
    (tmp_path / "beside.py").write_text("options = dict(device='cpu')")
    if name == "standard_names":
        (tmp_path / "queue.py").write_text("mine = True")
    assert ours(tmp_path, AS_IN_PYTHON[name]) == printed(tmp_path, AS_IN_PYTHON[name])


def test_a_device_is_chosen_only_for_enough_work(tmp_path):
    text = """
        def chosen(): print(sys.modules["fuse" + "line.config"].get_config().device)
        a = np.sqrt(np.ones(1 << 20)); chosen()
        for _ in range({calls}): a = np.sqrt(a)
        chosen(); b = np.ones({size}); chosen(); print(a.sum() + b.sum())
    """
    assert ours(tmp_path, text.format(calls=2, size=1 << 24)).split() == ["cpu", "cpu", "auto", "17825792.0"]
    assert ours(tmp_path, text.format(calls=120, size=1)).split() == ["cpu", "auto", "auto", "1048577.0"]


def test_reserving_memory_for_small_work_chooses_no_device(tmp_path):
    text = """
        def chosen(): print(sys.modules["fuse" + "line.config"].get_config().device)
        frames = np.empty((256, 256, 256), np.float32); masks = np.zeros_like(frames, bool)
        frames[0] = np.ones((256, 256)); chosen()
        print(np.count_nonzero(masks)); chosen()
    """
    assert ours(tmp_path, text).split() == ["cpu", "0", "auto"]


def test_work_on_real_arrays_counts_towards_the_warm_up(tmp_path):
    text = """
        [np.ones(1 << 19, bool) for _ in range(150)]
        whose(a := np.ones(1 << 19, np.uint8))
        exec("a = a + 1;" * 200)
        print(a.max(), sys.modules["fuse" + "line.profiling.counters"].counters.launches > 0)
    """
    assert ours(tmp_path, text).split() == ["f", "201", "True"]


@pytest.mark.parametrize(("step", "is_numpys"), [(1, True), (0, False)], ids=["new sizes", "one size"])
def test_numpy_takes_middling_work_while_each_log_needs_a_new_plan(tmp_path, step, is_numpys):
    text = f"""
        whole = np.ones(1 << 20, np.uint8)
        sys.modules["fuse" + "line.runtime.stepping"].steps.end_warm_up()
        counters = sys.modules["fuse" + "line.profiling.counters"].counters
        def launches(size):
            before, a = counters.launches, whole[:size]
            assert eval("a" + " + a" * 199).max() == 200
            return counters.launches - before
        print(*map(bool, map(launches, [100_000 + {step} * n for n in range(7)])))
    """
    assert ours(tmp_path, text).split() == ["True"] * 6 + [str(not is_numpys)]


def test_a_library_may_configure_from_any_thread_before_a_device_is_chosen(tmp_path):
    text = """
        import threading
        config = sys.modules["fuse" + "line.config"]
        first = config.get_config()
        thread = threading.Thread(target=config.configure, kwargs={"random_stream": "fuse" + "line"})
        thread.start(); thread.join()
        print(config.get_config().device, config.get_config().random_stream)
        config.configure(first)
        print(config.get_config().device, config.get_config().random_stream)
    """
    assert ours(tmp_path, text).split() == ["auto", "fuseline", "auto", "numpy"]
