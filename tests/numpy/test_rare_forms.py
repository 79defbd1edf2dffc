"""Forms of a call that are rare, such as subclasses of Python's types for arguments, and unusual kinds of `out`."""

import collections
import enum

import numpy as np
import pytest

import fuseline.numpy as fnp

from support import matches_numpy, outcome, sample

Point = collections.namedtuple("Point", "row column")
Count = enum.IntEnum("Count", {"NONE": 0, "ONE": 1, "TWO": 2})


class Row(list):
    pass


class Fraction(float):
    pass


def outcomes(cases, **names):
    return {case: outcome(lambda case=case: eval(case, globals() | names)) for case in cases}


@matches_numpy()
def test_named_tuple_is_an_index_for_each_axis(xp):
    grid, rows, columns = xp.array(sample((40, 50))), xp.array([1, 1, 3]), xp.array([2, 2, 4])
    xp.add.at(grid, Point(1, 2), 10)
    xp.add.at(grid, Point(rows, columns), 100)
    grid[Point(rows + 1, columns)] = 7
    grid[Point(slice(5, 7), grid[0] > 0)] = 9
    return grid, grid[Point(rows, columns)], grid[Point(slice(2), columns)], grid[Point(grid[:, 0] > 0, 1)]


@matches_numpy(rtol=1e-6)
def test_subclasses_of_numbers_and_sequences_as_arguments(xp):
    cases = [
        *("a.sum(Count.ONE)", "a.sum(Point(0, 1))", "a.sum(Row([0]))", "a.sum((0, True))", "a.sum(np.True_)"),
        *("a.argmax(Count.ONE)", "a.argmax(Point(0, 1))", "a[0, 0, ...].sum(Count.NONE)", "a.cumsum(Count.ONE)"),
        *("xp.linalg.norm(a, axis=Point(0, 1))", "xp.median(a, Point(0, 1))", "xp.quantile(a, Fraction(0.3))"),
        *("xp.roll(a, Count.TWO, Count.ONE)", "xp.roll(a, Point(1, 2), Point(0, 1))", "xp.tile(a, Point(1, 2))"),
        *("xp.pad(a, Point(1, 2))", "xp.repeat(a, Count.TWO)", "xp.repeat(a, True)", "xp.sort(a, Count.NONE)"),
        *("xp.delete(a, Count.ONE, 0)", "xp.delete(a, True, 0)", "xp.delete(a, Row(), 0)", "xp.take(a, Point(1, 2))"),
        *("xp.insert(a, Count.ONE, 7, 0)", "xp.r_[Point(a[0], a[1])]", "xp.mgrid[Point(slice(3), slice(4))]"),
        *("xp.concatenate(Point(a, a))", "xp.block(Row([a, a]))", "xp.lexsort(Point(a[0], a[1]))", "a[Row([1, 2])]"),
        *("xp.choose(a > 0, Point(a, Fraction(2)))", "xp.select([a > 0], [a], Fraction(2))", "a[Count.ONE, [1, 2]]"),
        *("xp.tensordot(a, a.T, Count.ONE)", "xp.trapezoid(a, axis=Count.NONE)", "xp.unwrap(a, period=Fraction(3))"),
        *("xp.append(a, Fraction(2))", "xp.append(a, Count.TWO)", "xp.linalg.pinv(a[:3, :3], Fraction(0.01))"),
    ]
    return outcomes(cases, xp=xp, a=xp.array(sample((40, 50))))


@matches_numpy()
def test_choose_method_takes_its_choices_one_by_one_or_together(xp):
    index, first, second = xp.array([0, 1, 3]), xp.array([1, 2, 3]), xp.array([4, 5, 6])
    cases = ["i.choose(a, b, mode='clip')", "i.choose([a, b], mode='wrap')", "i.choose(a, b, 0, 7)", "i.choose()"]
    return outcomes(cases, i=index, a=first, b=second), second


@matches_numpy()
def test_sum_keeps_a_negative_zero_given_as_initial(xp):
    zeros = xp.full((3, 2000), -0.0)
    return zeros.sum(initial=-0.0), zeros.sum(1, initial=-0.0), zeros.sum(initial=-0.0, where=zeros > 0)


@matches_numpy()
def test_out_of_a_wider_dtype_holds_the_intermediate_values(xp):
    a = xp.array(np.tile(np.float32([2**24, 1, 1, -0.5]), (600, 1)))
    return [getattr(xp, name)(a, 1, out=xp.zeros(600)) for name in ("sum", "mean", "nanmean", "var", "std", "ptp")]


@matches_numpy()
def test_unusual_out_is_left_to_numpy(xp):
    cases = [
        *("xp.add.reduce(v, out=...)", "xp.percentile(v, 50, out=xp.zeros(1))", "v.sum(out=(xp.zeros(()),))"),
        *("v.mean(out=[])", "v.argmax(out=xp.zeros(()))", "v.take([1], out=[0])", "xp.dot(v, v, out=0)"),
        *("xp.fft.fft(v, out='')", "xp.einsum('i,i', v, v, out='')", "xp.concatenate([v, v], out=[])"),
        "xp.fft.fftn(v.reshape(50, 60), (3, 3), (0, 1), out=xp.zeros((3, 3), complex))",
    ]
    return outcomes(cases, xp=xp, v=xp.arange(3000.0))


@matches_numpy()
def test_searches_compare_in_the_common_dtype(xp):
    return [
        xp.searchsorted(xp.arange(3000), xp.array([2.5, -0.5, 1e30, np.nan])),
        xp.searchsorted(xp.arange(3000) / 2, xp.array([3])),
        xp.isin(xp.arange(3000).astype(np.uint8), [-255, 257, 2.5, 7]),
        xp.setdiff1d(xp.array([2**53 + 1, 5] * 1500), xp.array([2**53, 5] * 1500, np.uint64)),
    ]


@matches_numpy(rtol=1e-12)
def test_einsum_of_many_operands(xp):
    a, v = xp.array(sample((9, 9), "float64")), xp.array(sample(9, "float64"))
    return [
        xp.einsum("i,j,k,l->ijkl", v, v, v, v),
        xp.einsum("ab,bc,cd,de,ef,fa,a", *[a] * 6, v),
        xp.einsum("...a,,a,...b,b", a, 2.0, v, a, v),
    ]


@pytest.mark.parametrize("name", ["nanmin", "nanmax"])
def test_small_extreme_of_nothing_but_nan_warns(name):
    with pytest.warns(RuntimeWarning, match="All-NaN"):
        getattr(fnp, name)(fnp.array([np.nan]))
