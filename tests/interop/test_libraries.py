"""Libraries that are handed our arrays with no `fuseline run` between give what they give for real ones."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.optimize
import scipy.signal
import scipy.sparse.linalg
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.model_selection import ParameterGrid

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, pending, run_python

TABLES = """s[m]; s.iloc[m]; s.loc[m]; s.iloc[i]; df[m]; df.iloc[m, 0]; df.iloc[:, m[:2]]; df.loc[m, 'a']; df.index[m]
    df.groupby(i % 2).mean(); df.groupby([i % 2, m]).a.sum(); df.set_index(i); df - A[:, :2]; df.where(df > 0, A[:, 1:])
    s.__setitem__(m, x[m]) or s; df.__setitem__(A[:, :2] > 0, 0) or df; df.iloc.__setitem__((m, 0), x[m]) or df
    (t := pd.Series(x * 1)).__setitem__(0, 1.0) or t; df.__setitem__("c", df.a * x) or df.iloc.__setitem__(2, 0) or df
    df.assign(c=x); pd.DataFrame(A); pd.DataFrame({'i': i.astype('i1'), 'm': m}, index=x); pd.Series(i); x + s; s * x
    pd.cut(x, 3); pd.crosstab(i % 2, m); pd.unique(i); pd.factorize(i); s.isin(x); x[s > 0]; df @ A[:2]; xp.exp(s)"""
NUMBERS = """scipy.signal.sosfiltfilt(scipy.signal.butter(1, 0.3, output='sos'), x); scipy.signal.find_peaks(x)[0]
    scipy.optimize.curve_fit(lambda t, a: a * xp.abs(t), x, i)[0]; scipy.sparse.linalg.cg(xp.eye(12) * 2, x)[0]
    scipy.integrate.odeint(lambda v, t: xp.array([v[1], -v[0]]), x[:2], xp.arange(3.0)); np.testing.assert_equal(A, A)
    KMeans(2, random_state=0).fit(A).labels_; np.asarray(Image.fromarray(A > 0)); np.asarray(Image.fromarray(u.T))"""
PLOTS = """ax.plot(x, A); ax.scatter(x, i, abs(x) * 40, c=i); ax.hist(A); ax.boxplot(A); ax.violinplot(A); ax.imshow(u)
    ax.errorbar(i, x, abs(A[:, :2].T)); ax.fill_between(i, x, where=m); ax.contourf(A, levels=xp.linspace(-1, 1, 3))
    ax.streamplot(xp.arange(3.0), xp.arange(12.0), A, A, density=0.2, color=A, linewidth=abs(A)); ax.axhline(x.max())"""


def evaluated(text, xp, **more):
    generator = np.random.default_rng(0)
    x, A, i = (
        pending(xp, host)
        for host in (generator.normal(size=12), generator.normal(size=(12, 3)), generator.permutation(12))
    )
    df, u = pd.DataFrame(generator.normal(size=(12, 2)), columns=["a", "b"]), (abs(A) * 50).astype("u1")
    names = {"np": np, "pd": pd} | more
    return eval(text, names | {"xp": xp, "x": x, "A": A, "i": i, "m": x > 0, "u": u, "df": df, "s": df.a.copy()})


def each(calls):
    return pytest.mark.parametrize("text", [text.strip() for text in calls.replace("\n", ";").split(";")])


@pytest.fixture(autouse=True)
def compiled():
    fl.configure(min_gpu_elements=0)


@each(TABLES)
def test_pandas(text):
    ours, theirs = evaluated(text, fnp), evaluated(text, np)
    assert (repr(ours), repr(getattr(ours, "dtypes", None))) == (repr(theirs), repr(getattr(theirs, "dtypes", None)))


@each(NUMBERS)
def test_scipy_scikit_learn_and_pillow(text):
    assert_same(*(evaluated(text, xp, scipy=scipy, KMeans=KMeans, Image=Image) for xp in (fnp, np)), rtol=1e-6)


@each(PLOTS)
def test_matplotlib_draws_the_same_pixels(text):
    def pixels(xp):
        canvas = FigureCanvasAgg(Figure(figsize=(1, 1), dpi=50))
        (ax := canvas.figure.add_axes((0, 0, 1, 1))).set_axis_off()
        evaluated(text, xp, ax=ax)
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    assert_same(pixels(fnp), pixels(np))


def test_a_grid_of_parameters_may_be_an_array():
    assert list(ParameterGrid({"alpha": fnp.arange(3.0)})) == list(ParameterGrid({"alpha": np.arange(3.0)}))


def test_what_a_function_sent_by_joblib_may_refer_to_can_be_pickled():
    for member in (fnp.random, fnp.linalg, fnp.lib.stride_tricks, fnp.random.Generator.normal, fnp.random.normal):
        assert pickle.loads(pickle.dumps(member)) is member


DISPATCH = """
    import pickle, numpy as np, scipy.special, sklearn
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import Ridge
    import fuseline.numpy as fnp

    def results(X, y, labels):
        pca, ridge = PCA(3, svd_solver="full").fit(X), Ridge(solver="svd").fit(X, y)
        lda = LinearDiscriminantAnalysis().fit(X, labels)
        fitted = pca.components_, pca.transform(X), ridge.coef_, ridge.predict(X), lda.predict(X), lda.predict_proba(X)
        return *fitted, scipy.special.softmax(X, axis=1)

    sklearn.set_config(array_api_dispatch=True)
    generator = np.random.default_rng(0)
    X = generator.normal(size=(600, 10))
    data = X, X @ generator.normal(size=10), generator.integers(0, 3, 600)
    for ours, theirs in zip(results(*map(fnp.array, data)), results(*data), strict=True):
        assert type(ours) is fnp.ndarray and ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=1e-10)
    assert type(fnp.ones(3).sum()) is type(fnp.ones(3)[0]) is np.float64  # Only the libraries' scalars are lazy.
    assert pickle.loads(pickle.dumps(fnp)) is fnp
"""


def test_array_api_dispatch():
    """X is work for kernels, while y and all that is fitted are small work."""
    run_python(code=DISPATCH, SCIPY_ARRAY_API=1)
