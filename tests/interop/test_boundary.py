"""A script that hands arrays to libraries prints the same under `fuseline run` as under plain Python."""

import pytest

from support import run_python

NEIGHBOUR = """
def pick(frame, mask):
    return frame.iloc[mask]
"""
SCRIPT = """
import collections, dataclasses, datetime, decimal, hashlib, io, json, multiprocessing, statistics
import numpy as np, pandas as pd, scipy.ndimage, scipy.sparse, scipy.sparse.linalg
import rich.progress
from matplotlib.figure import Figure
from PIL import Image
from neighbour import pick

@dataclasses.dataclass
class Point:
    x: "float"
    tags: list[str] = dataclasses.field(default_factory=list)

class Base:
    def twice(self, a): return 2 * a
class Derived(Base):
    def twice(self, a): return super().twice(a)

class Held:
    def __array__(self, dtype=None, copy=None): return np.arange(5000.0) * 2

def peaks(a):
    for scale in (1, 2):
        yield (a * scale).max(), scale

def scaled_peak(a):
    def peak(v):
        return (a * v).max()
    return peak

def trough(v):
    return (np.ones(1_100_000) * v).min()

def kind(a):
    return isinstance(a, np.ndarray), a.sum()

if __name__ == "__main__":
    a = np.arange(9999.0) % 7
    frame, limit = pd.DataFrame({"v": a}), 5
    print(pick(frame, a > 5).v.sum(), frame[a > 5].shape, frame.loc[a.argmax()].v, len(frame.query("v > @limit")))
    frame.loc[a > 3, "v"] += 1
    frame["w"] = Derived().twice(a)
    print(frame.groupby((a > 2) * 1).w.agg(lambda s: np.mean(s.values)), pd.DataFrame([{"top": a.max()}]).dtypes)
    print(Figure().add_subplot().hist(a.reshape(-1, 3), 2)[0], Image.fromarray(a.reshape(99, -1) > 2).histogram()[0])
    big, found = np.arange(1_100_000.0) % 7, collections.defaultdict(list)
    found["top"] += [0.0, *[big.max()] * 300, 0.0]
    at, table = big.argmax(), {big.argmin(): big.min()}
    print(pd.DataFrame(found).dtypes, frame.iloc[at : at + 2], pd.Series(table).index, pd.Series(table.values()))
    print(pd.DataFrame(table.items()).dtypes, pd.DataFrame(peaks(big)).dtypes, pd.Series(x.max() for x in [big]))
    print(pd.DataFrame(zip(table, table)).dtypes, frame.v[:2].apply(lambda v: (big * v).max()), np.mean(Held()))
    print(at in frame.index, at not in frame.index, at in table)
    print(frame.v[:2].apply(scaled_peak(big)), frame.v[:2].apply(trough))
    stencil = scipy.sparse.linalg.LinearOperator((9999, 9999), lambda v: 3 * np.asarray(v) - np.roll(v, 1))
    print(scipy.sparse.linalg.gmres(stencil, a)[0][:2].round(3))
    table = np.zeros((2, 3))
    for row in rich.progress.track(table, disable=True):
        row += 1
    print(table)
    smooth = np.zeros(9999)
    print(scipy.ndimage.uniform_filter(a, output=smooth) is smooth, smooth[:4])
    m, sparse = np.eye(3) * 2, scipy.sparse.eye(3).tocsr()
    print(m - sparse, scipy.sparse.linalg.cg(m, np.ones(3))[0])
    m += sparse
    np.testing.assert_equal(a, a + 0)
    print(m, hashlib.md5(a).hexdigest(), io.BytesIO().write(a), bytearray(a[:1]), decimal.Decimal(a.max()))
    print(statistics.mean([a.max(), a.min()]), datetime.timedelta(seconds=a.sum()))
    print(json.dumps([Point(a.sum()), {"a": a.max()}], default=vars), Point.__annotations__)
    for x in np.nditer(a, op_flags=["readwrite"]):
        x[...] = 1
    print(a.min())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(kind, [smooth > 0]))
    raise SystemExit("")
"""


@pytest.mark.parametrize("variables", [{}, {"FUSELINE_MIN_GPU_ELEMENTS": 4000}], ids=["large arrays", "recording"])
def test_libraries_see_real_arrays(tmp_path, variables):
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    (tmp_path / "main.py").write_text(SCRIPT)
    theirs = run_python(tmp_path / "main.py", check=False)
    ours = run_python("-m", "fuseline", "run", tmp_path / "main.py", check=False, **variables)
    assert "[(True," in theirs.stdout and (ours.stdout, ours.returncode) == (theirs.stdout, 1), ours.stderr
