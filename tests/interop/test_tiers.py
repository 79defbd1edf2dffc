"""Under `fuseline run` small arrays are NumPy's own and large ones are ours, and a script cannot tell."""

import textwrap

import pytest

from support import run_python

WHOSE = "import sys, numpy as np\ndef whose(*arrays): print(*(type(x).__module__[0] for x in arrays), sep='')\n"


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
    text = "for step in range(3):\n    whose(np.ones(500_000)); [np.ones(500_000) for _ in range(40)]"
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
