"""Each row of `arrays/passing` gives NumPy's answer in the installed library. One that is not needed is skipped."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse.linalg
from matplotlib.figure import Figure
from sklearn.model_selection import ParameterGrid

import fuseline.numpy as fnp
from fuseline.arrays import passing

CALLS = {
    ("pandas.core.common", "is_bool_indexer"): "df.iloc[m]",
    ("pandas.core.algorithms", "_ensure_arraylike"): "pd.unique(i)",
    ("pandas.core.algorithms", "factorize"): "pd.factorize(i)",
    (
        "pandas.core.dtypes.common",
        "is_array_like_deprecate_non_pandas",
    ): "df.a[m]",
    ("pandas.core.frame", "__setitem__"): "df.__setitem__(m, 0) or df",
    ("pandas.core.frame", "_setitem_frame"): "df.__setitem__(A > 2, 0) or df",
    ("pandas.core.frame", "set_index"): "df.set_index(i)",
    ("pandas.core.frame", "_align_for_op"): "df - A",
    ("pandas.core.generic", "_where"): "df.where(df > 2, A * 10)",
    ("pandas.core.groupby.grouper", "__init__"): "df.groupby(i).sum()",
    ("pandas.core.groupby.grouper", "<genexpr>"): "df.groupby([i, m, i, m]).sum()",
    ("pandas.core.groupby.grouper", "_convert_grouper"): "df.groupby(i[:3]).sum()",
    ("matplotlib.lines", "_set_markercolor"): "ax.plot(i, mfc=x[:3] / 2)[0].set_mfc(x[:3] / 4)",
    ("matplotlib.streamplot", "streamplot"): "ax.streamplot(x[:2], x, A, A, color=A, density=0.1).lines.get_array()",
    ("scipy.sparse.linalg._interface", "aslinearoperator"): "scipy.sparse.linalg.aslinearoperator(A)",
    ("sklearn.model_selection._search", "__init__"): "list(ParameterGrid({'alpha': x}))",
    ("numpy.testing._private.utils", "assert_equal"): "np.testing.assert_equal(A, A)",
    ("numpy.testing._private.utils", "assert_almost_equal"): "np.testing.assert_almost_equal(A, A + 1)",
}


def shown(text, xp):
    A = np.arange(8.0).reshape(4, 2)
    names = {"np": np, "pd": pd, "scipy": scipy, "ParameterGrid": ParameterGrid, "ax": Figure().add_subplot()}
    names |= {"A": xp.array(A), "x": xp.arange(4.0), "i": xp.array([1, 0, 1, 3]), "m": xp.arange(4) > 1}
    try:
        with warnings.catch_warnings(record=True, action="always") as heard:
            result = eval(text, names | {"df": pd.DataFrame(A, columns=["a", "b"])})
        return repr((result, [warning.category for warning in heard]))
    except Exception as error:
        return repr(error)


@pytest.mark.parametrize("row", sorted(passing.CALLERS), ids=".".join)
def test_a_row_is_right_and_needed(row, monkeypatch):
    wanted = shown(CALLS[row], np)
    assert shown(CALLS[row], fnp) == wanted
    monkeypatch.setattr(passing, "CALLERS", passing.CALLERS - {row})
    if shown(CALLS[row], fnp) == wanted:
        pytest.skip("the installed version does without this row")


KEPT = """pd.Series(i); pd.Index(i); df.set_index(i); pd.Series(x, dtype='Float64'); pd.DataFrame(A)
    pd.DataFrame({'i': i}); pd.TimedeltaIndex(i); pd.Series(i, copy=False); pd.DataFrame({'i': i}, copy=False)
    pd.Series(i, copy=True)"""


@pytest.mark.parametrize("text", [text.strip() for text in KEPT.replace("\n", ";").split(";")])
def test_pandas_sees_a_later_write_exactly_when_it_would_in_a_real_array(text):
    text = f"{text}, i.fill(9), x.fill(9), A.fill(9)"
    assert shown(text, fnp) == shown(text, np)
