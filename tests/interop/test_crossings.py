"""Scripts that share memory with libraries print under `fuseline run` what they print under Python."""

import importlib.util
import textwrap

import pytest

from support import run_python

SHARING = """
    import ctypes, dataclasses, pathlib
    import matplotlib, pandas as pd
    matplotlib.use("Agg")
    from joblib import Parallel, delayed
    from matplotlib import animation, path, pyplot
    from scipy import ndimage, optimize, sparse
    from scipy.linalg import blas

    for n in (6, 50_000, 1 << 20):
        points, values = np.zeros((n, 2)), np.ones(n)
        line, matrix = path.Path(points), sparse.csr_matrix((values, np.arange(n), np.arange(n + 1)))
        points += 7
        values *= 2
        line.vertices[0] = 1
        print(line.vertices.sum(), (matrix @ np.ones(n)).sum(), points.sum(), line.vertices is points)

        image = ndimage.maximum_filter(np.arange(n) * 1.0, 3)
        np.asarray(image)[...] *= 2
        column = (frame := pd.DataFrame({"v": image})).v.to_numpy()
        print(image.sum(), np.asarray(column) is column, type(column) is np.ndarray, type(image.sum()) is np.float64)
        print(frame.agg(np.std).round(6).to_dict(), blas.daxpy(values, image) is image, image[-1])

        out, parts = np.zeros(n), [np.zeros(n), np.zeros(n)]
        Parallel(2, require="sharedmem")([delayed(out[i:].fill)(i) for i in range(1)])
        pd.Series([1, 2]).apply(lambda v, given: given.append(given[0] + v), given=parts)
        parts[0] += 1
        ctypes.memset(values.ctypes.data, 0, 16)
        print(len(parts), [part.sum() for part in parts], values.sum())

        def cost(x, given):
            given[0] += 1
            out[1] = out[0]
            if out[0] == 3:
                raise KeyError(given is out)
            return x * x
        try:
            optimize.minimize_scalar(cost, args=(out,))
        except KeyError as error:
            print(error, out[:3])

        def step(frame, u):
            u += values
        movie = animation.FuncAnimation(pyplot.figure(figsize=(1, 1)), step, frames=2, fargs=(out,))
        movie.save(pathlib.Path(__file__).with_suffix(".gif"), writer="pillow")

        @dataclasses.dataclass
        class Row:
            mean: float
        row = Row(out.mean())
        row.top, row.low = out.max(), out.min()
        print(pd.DataFrame([row, row]).dtypes.to_dict(), pd.Series(vars(row)).dtype, out.sum())
"""
IDENTITY = """
    import pandas as pd
    from scipy import integrate, linalg, ndimage

    class Frame(pd.DataFrame): pass
    class Series(pd.Series): pass
    class Tagged(np.ndarray):
        def __getitem__(self, key):
            return np.ndarray.__getitem__(self, key)

    for n in (4, 50_000):
        a, made = np.ones(n), ndimage.uniform_filter1d(np.ones(n), 1)
        kinds = type(a), type(made), type(np.array(["text"])), made.__class__
        print(kinds, len({*kinds}), type(made) in {np.ndarray: 1}, isinstance(a, type(made)), type(a.sum()))
        print(a is pd.Series(a, copy=False).values, np.ma.array(a).data is a, a is not made, np.ndarray.sum(made))
        np.asarray(made).shape = (2, n // 2)
        Series(a, copy=False).iloc[0] = 9
        print(made.shape, a[0], Frame(np.zeros((0, n))).shape, a.view(Tagged)[:2])

        parts, pairs = [a, made], [(a, 1)]
        try:
            linalg.inv(parts)
        except ValueError:
            parts.remove(a)
        pair, state = pairs[0], [np.ones(1), np.ones(1)]
        names = {id(state[0]): "first"}
        pd.DataFrame(pairs)
        integrate.solve_ivp(lambda t, y: state, (0, 1), [0.0, 0.0], vectorized=True)
        print(len(parts), pairs.index(pair), names[id(state[0])])
"""
NUMBA = """
    import functools, numba
    from numba.experimental import jitclass
    from numpy import sqrt

    TABLE = np.arange(5000.0) * 2

    def fast(function):
        return numba.njit(function)

    def jitter(function):
        return function

    @numba.extending.register_jitable
    def helper(x):
        return np.maximum(x, 1.0)

    @fast
    def roots(a):
        out = np.zeros(a.shape[0])
        for i in numba.prange(a.shape[0]):
            out[i] = sqrt(helper(a[i])) + TABLE[i]
        a[0] = 5
        return out

    @numba.vectorize
    def halved(x):
        return np.float32(x) / 2

    @jitclass([("values", numba.float64[:])])
    class Bag:
        def __init__(self, values):
            self.values = values
        def total(self):
            return np.sum(self.values)

    def scaled(factors):
        @functools.partial(numba.jit, nopython=True)
        def scale(a):
            np.random.seed(1)
            return a * factors + np.random.rand()
        return scale

    @jitter
    def plain(a):
        return roots(a)

    a = np.arange(5000.0)
    bag = Bag(a)
    print(plain(a)[-2:], a[0], halved(a)[-1], scaled(np.ones(5000) * 3)(a)[-1])
    a += 1
    print(bag.total())
"""
JAX = """
    import jax, jax.numpy as jnp

    WEIGHTS, traces = np.arange(5000.0, dtype="f4") % 3, []

    def scale():
        traces.append((np.__name__, type(np.ones(2)).__module__, type(WEIGHTS).__module__))
        return np.sqrt(WEIGHTS)

    @jax.jit
    def energy(x):
        return jnp.sum(x * scale())

    x = np.ones(5000, "f4")
    print(energy(x), jax.grad(energy)(x)[:3], jax.vmap(lambda v: v * np.pi)(x)[0], np.asarray(jnp.ones(2)) + 1, traces)
"""
WORKERS = """
    import multiprocessing

    def draw(seed):
        return np.random.default_rng(seed).normal(size=50_000)[-1]

    if __name__ == "__main__":
        for method in multiprocessing.get_all_start_methods():
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.map(draw, [1]))
"""


def written(folder, source):
    (script := folder / "script.py").write_text("import numpy as np\n" + textwrap.dedent(source))
    return script


@pytest.mark.parametrize(
    ("source", "library"),
    [(SHARING, "scipy"), (IDENTITY, "scipy"), (NUMBA, "numba"), (JAX, "jax"), (WORKERS, "numpy")],
    ids=["sharing", "identity", "numba", "jax", "workers"],
)
@pytest.mark.parametrize("threshold", [4096, 4000], ids=["large arrays", "recording"])
def test_a_script_prints_the_same(tmp_path, need, source, library, threshold):
    need(importlib.util.find_spec(library), library)
    script, variables = written(tmp_path, source), {"JAX_PLATFORMS": "cpu", "FUSELINE_MIN_GPU_ELEMENTS": threshold}
    variables |= {"FUSELINE_DEVICE": "cpu"} if source is WORKERS else {}  # A forked child cannot use a GPU.
    ours, theirs = (run_python(*launcher, script, **variables) for launcher in (["-m", "fuseline", "run"], []))
    assert theirs.stdout and ours.stdout == theirs.stdout


def test_a_dataclass_holds_a_real_scalar_where_ours_stay_lazy(tmp_path):
    source = """
        import dataclasses
        @dataclasses.dataclass
        class Row:
            mean: float
        print(type(vars(Row((np.ones(100_000) * 2).mean()))["mean"]).__module__)
    """
    done = run_python("-m", "fuseline", "run", written(tmp_path, source), FUSELINE_EXECUTION_MODE="deferred")
    assert done.stdout == "numpy\n"


def test_a_librarys_fresh_result_is_accelerated_and_a_lent_list_is_ours_again(tmp_path):
    source = """
        import fuseline as fl
        from scipy import linalg, ndimage, stats

        image, (q, r) = ndimage.gaussian_filter(np.ones((300, 300)), 1), linalg.qr(np.eye(300))
        stats.zscore(groups := [np.arange(90_000.0), np.arange(90_000.0)])
        assert all(len(fl.explain(x * 2 + 1).kernels) == 1 for x in (image, q, r, *groups))
        assert type(image.to_numpy()).__module__ == "numpy"
    """
    run_python("-m", "fuseline", "run", written(tmp_path, source))
