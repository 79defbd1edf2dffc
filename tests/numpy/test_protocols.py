import collections
import copy
import io
import pickle
import re
import runpy
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, counted, matches_numpy, outcome, pending, sample


def each(calls, **names):
    return {text.strip(): outcome(lambda: eval(text.strip(), names)) for text in calls.replace("\n", ";").split(";")}


def test_the_real_numpys_functions_stay_on_the_device(device):
    def work(a):
        joined = np.concatenate([a, np.ones((1, 6), "f4")])
        return np.where(joined > 0, joined, 0), np.sort(a[0]), np.sum(a, axis=0), np.zeros(3, like=a), np.transpose(a)

    ours = pending(fnp, sample((5, 6)))
    with fl.settings(host_fallback="raise"), counted() as grown:
        results = work(ours)
        assert np.shape(ours) == (5, 6) and np.shares_memory(ours, ours[1])
    assert {type(result) for result in results} == {fnp.ndarray} and not grown["bytes_to_host"]
    assert_same(results, work(sample((5, 6))))


@matches_numpy()
def test_the_real_numpy_on_arrays_that_it_cannot_see_or_must_write(xp):
    a, real = pending(xp, sample((4, 4), "f8")), np.zeros((4, 4))
    np.fill_diagonal(a, 7)
    np.copyto(real, a)
    hidden = np.concatenate(deque([a, a])), np.select(deque([a > 0]), deque([a]))
    return a, real, hidden, np.lib.scimath.sqrt(a[0] * 0 - 4), np.concatenate([a, np.ma.ones((1, 4))]).tolist()


def test_another_arrays_type_gets_its_turn():
    class Other:
        def __array_function__(self, function, types, args, options):
            return "theirs"

    assert np.concatenate([fnp.ones(2), Other()]) == "theirs"


def test_the_namespace_and_its_inspection(device, one_graph):
    a = fnp.ones(3, "f4")
    xp = a.__array_namespace__(api_version="2023.12")
    info, theirs = xp.__array_namespace_info__(), np.__array_namespace_info__()
    assert xp is fnp is a.sum().__array_namespace__() and xp.__array_api_version__ >= "2024.12"
    assert info.default_device() == a.device and a.device in info.devices()
    assert info.dtypes(device=a.device, kind="integral") == theirs.dtypes(kind="integral")
    assert (info.default_dtypes(), info.capabilities()) == (theirs.default_dtypes(), theirs.capabilities())
    assert xp.finfo(a) == np.finfo("f4") and isinstance(xp.iinfo(a.astype("i1")), xp.iinfo)
    assert str(xp.astype(a, xp.int8, device="cpu").device) == "cpu:0"
    assert_same(xp.fft.rfftfreq(9, d=0.1, dtype=xp.float32), np.fft.rfftfreq(9, 0.1).astype("f4"))
    assert outcome(lambda: a.__array_namespace__(api_version="1999.12")) == "ValueError"


@pytest.mark.large
@matches_numpy()
def test_the_standards_unique_values_are_sorted(xp):
    """NumPy's are not, but scikit-learn counts on it."""
    values = pending(xp, sample(50, "i8"))
    return np.unique(values) if xp is np else xp.unique_values(values)


@pytest.mark.large
@matches_numpy()
def test_flat_and_item(xp):
    def changed(key, value, layout):
        a = layout(pending(xp, sample((4, 5))))
        a.flat[key] = value
        return a

    keys = [-1, 20, slice(None, None, 6), np.arange(20) % 3 == 0, ..., np.array([[0, 1], [5, 9]])]
    layouts, a = (lambda a: a, lambda a: a.T), pending(xp, sample((4, 5))).T
    writes = [outcome(lambda: changed(k, v, at)) for k in keys for v in (9.5, [1, 2], range(30)) for at in layouts]
    next(iterator := a.flat)
    reads = """a.flat[7]; a.flat[-21]; a.flat[2:9:3]; a.flat[[[3], [4]]]; list(a.flat); a.flat > 0; len(a.flat)
        iterator.index, iterator.coords; a.item(7); a.item(-1, 2); a.item((1, 1)); a.item(); a.item(20); a.item(1, 2, 3)
        a[:1, :1].item(); a.sum().item(); a.item(1.0); list(a[0, 0, ...].flat); a.__delitem__(0)"""
    return writes, each(reads, a=a, iterator=iterator)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_printing_and_single_elements_download_little(device):
    host = sample((300, 400))
    fl.evaluate(ours := pending(fnp, host))
    with counted() as grown, fl.settings(host_fallback="raise"):
        for a in (ours, host):
            a.flat[5::401] = 9
        texts = [(repr(a), f"{a.T}", repr(a.ravel()), a.item(77), a.T.flat[9]) for a in (ours, host)]
        assert texts[0] == texts[1]
    assert grown["bytes_to_host"] < host.nbytes // 100


@pytest.mark.parametrize("options", [{}, {"edgeitems": 1, "linewidth": 30}, {"threshold": 300, "precision": 2}])
def test_printing_is_numpys(options):
    for shape, dtype in [(5000, "f8"), ((7, 6, 90), "c8"), ((2, 700), "i1"), ((900, 2), bool), ((3,) * 7, "f2")]:
        host = (sample(shape, "f8") * np.pi**3).astype(dtype)
        with np.printoptions(**options):
            for ours, wanted in zip(*[(a, a.T, a[::-2]) for a in (fnp.array(host), host)], strict=True):
                assert (repr(ours), str(ours)) == (repr(wanted), str(wanted))


@matches_numpy()
def test_pickles_and_copies(xp):
    a, buffers = pending(xp, sample((60, 70))), []
    loaded = [pickle.loads(pickle.dumps((a.T, a[::2], a.sum()), protocol)) for protocol in (2, 4, 5)]
    loaded.append(pickle.loads(pickle.dumps(a, 5, buffer_callback=buffers.append), buffers=buffers).copy())
    twins = copy.deepcopy([a, a, a.T])
    a += 1
    sizes = sys.getsizeof(a) > a.nbytes > sys.getsizeof(a[:])
    kept = twins[0] is twins[1], twins[2].flags.f_contiguous, len(buffers)
    return loaded, pickle.loads(a.dumps()), twins, kept, sizes


def test_files_are_numpys_and_are_no_fallback(device, threshold, tmp_path):
    def through_files(xp):
        a, path = pending(xp, sample((70, 80), "f8")), tmp_path / "a.npy"
        xp.save(path, a.T)
        xp.savez_compressed(tmp_path / "b", a, total=a.sum(), names=xp.array(["x"]))
        xp.savetxt(text := io.StringIO(), a, delimiter=",")
        a.tofile(tmp_path / "raw")
        with xp.load(tmp_path / "b.npz") as archive:
            stored = [archive["arr_0"], archive.f.total, dict(archive)["names"]]
        lines = text.getvalue().splitlines()
        read = [xp.loadtxt(lines, delimiter=",", unpack=True), xp.genfromtxt(lines, delimiter=",")]
        read += [xp.load(path), xp.fromfile(tmp_path / "raw")]
        assert {type(x) for x in read + stored[:2]} == {xp.ndarray}
        mapped = xp.load(path, mmap_mode="r+")
        mapped[0] = a[:, 1] + mapped[2]
        return read, stored, xp.load(path), path.read_bytes(), xp.array2string(a)

    with fl.settings(host_fallback="raise"), counted() as grown:
        assert_same(through_files(fnp), through_files(np))
    assert not grown["host_fallbacks"]


def test_a_pickled_file_is_refused_by_default(tmp_path):
    fnp.save(path := tmp_path / "objects.npy", fnp.array([{}], object))
    with pytest.raises(ValueError, match="allow_pickle"):
        fnp.load(path)
    assert fnp.load(path, allow_pickle=True).tolist() == [{}]


@pytest.mark.large
@matches_numpy()
def test_strings_dates_objects_and_records_mix_with_our_arrays(xp):
    x, names = pending(xp, sample(6, "f8")), xp.array(list("abcdef"))
    dates, records = xp.arange(6).astype("M8[D]"), xp.zeros(6, [("x", "f8"), ("name", "U1")])
    order = xp.argsort(x, kind="stable")
    records["x"], records["name"] = x, names
    names[x < -2] = "z"
    calls = """names[x > 0]; names[order]; names[x.argmax()]; x[names == 'b']; dates + order; dates[x > 0]
        xp.where(x > 0, names, '-'); xp.sort(records, order='x'); records[order]['x'] * x; xp.lexsort((x, names))
        x.astype(str)
        xp.column_stack([names, order]); xp.unique(names, return_inverse=True); x.astype(object) + 1; xp.diff(dates)
        xp.char.add(names, order.astype(str)); order * xp.timedelta64(1, 'h'); xp.take(names, order); names == x"""
    assert type(names) is type(dates) is type(records) is np.ndarray
    return each(calls, xp=xp, x=x, names=names, dates=dates, records=records, order=order)


def test_the_table_of_functions_is_current():
    """NumPy's versions differ in their names, so only those that both know are compared."""
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "list_functions.py"))
    sections = dict(re.findall(r"## `(.*?)`\n(.*?)(?=\n## |\Z)", script["PAGE"].read_text("utf-8"), re.S))
    assert list(sections) == list(script["OWNERS"])
    for owner, text in sections.items():
        rows = re.findall(r"\| ([a-z ]+) \| (`.*`) \|", text)
        listed = {name.strip("`"): place for place, names in rows for name in names.split()}
        found = script["places"](owner)
        stale = {name for name in listed.keys() & found.keys() if listed[name] != found[name]}
        assert not stale, "run: python scripts/list_functions.py"
        assert len(listed.keys() & found.keys()) >= 0.9 * len(found)


def test_a_write_through_asarray_reaches_a_memory_map(tmp_path):
    mapped = np.memmap(tmp_path / "values", "f4", "w+", shape=5000)
    fnp.asarray(mapped)[:] = fnp.ones(5000) * 2
    assert (mapped == 2).all()


def test_a_duck_array_knows_our_ufuncs():
    assert np.add == fnp.add != np.subtract and {fnp.add: "sum"}[np.add] == "sum"


@matches_numpy()
def test_a_programs_own_class_may_convert_itself_to_our_array(xp):
    class Box:
        def __array__(self, dtype=None, copy=None):
            return xp.arange(3.0)

    return xp.asarray(Box()), xp.mean(Box()), xp.ones(3) + Box(), xp.polyfit(Box(), Box(), 0).round(6)


@matches_numpy()
def test_a_programs_own_array_function_finds_numpys_functions(xp):
    class Duck:
        def __array_function__(self, function, types, args, options):
            return {xp.sum: "sum", xp.linalg.norm: "norm"}[function], function == xp.sum

    return xp.sum(Duck()), xp.linalg.norm(Duck())


@matches_numpy()
def test_a_real_array_is_viewed_as_a_plain_one(xp):
    tagged = xp.arange(3.0).view(type("Tagged", (xp.ndarray,), {}))
    plain = [tagged.view(xp.ndarray), xp.ma.array([1.0]).view(type=xp.ndarray), xp.array(["a"]).view(xp.ndarray)]
    return [type(x) is np.ndarray for x in plain], xp.ones(2).view(xp.ndarray), xp.empty(1, xp.ndarray).dtype


@matches_numpy()
def test_a_function_in_a_class_is_a_method_only_if_numpys_is(xp):
    class Settings:
        zeros, permutation, scalar = xp.zeros, xp.random.permutation, xp.iscomplexobj

    return Settings().zeros(3), Settings().permutation(1), Settings().scalar()


@matches_numpy()
def test_a_named_tuple_is_an_index_like_any_tuple(xp):
    cell, grid = collections.namedtuple("Cell", "row column")(1, 2), xp.zeros((70, 70)) + 1
    grid[cell] = 5
    return grid, (grid + 1)[cell], grid.item(cell), grid[cell._replace(row=xp.array([1, 2]))]


@matches_numpy()
def test_rare_forms_of_methods(xp):
    a, b = xp.arange(4200.0) * 2, xp.arange(4200.0)
    later = a + 1
    a.dtype = np.int64
    found = [a, later, b.flags == (b + 1).flags, (b * 1j).conjugate(xp.zeros(4200, complex)), b.clip(1)]
    return found, outcome(lambda: xp.clip(b, 1)), xp.round(b.astype("f4") / 7, 1, out=xp.zeros(4200))
