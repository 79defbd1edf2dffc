import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from fuseline.graph.ir.view import View, compose, disjoint

INT = np.dtype(np.int64)


@st.composite
def views_of(draw, shape):
    key = np.index_exp[draw(basic_indices(shape, allow_ellipsis=False))]
    whole = View.dense(shape, INT)
    view = whole.like_phantom(whole.phantom()[*key, ...])
    return view.transposed(draw(st.permutations(range(len(view.shape)))))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.data(), array_shapes(max_dims=3, max_side=6))
def test_composing_and_overlap_agree_with_the_elements(data, shape):
    memory = np.arange(np.prod(shape))
    inner, other = data.draw(views_of(shape)), data.draw(views_of(shape))
    if inner.size and other.size:
        assert disjoint(inner, other) == set(inner.on(memory).flat).isdisjoint(other.on(memory).flat)
        outer = data.draw(views_of(data.draw(st.sampled_from([inner.shape, inner.shape[::-1], (inner.size,)]))))
        composed = compose(outer, inner) if outer.size else None
        if composed is not None:
            np.testing.assert_array_equal(composed.on(memory), outer.on(inner.on(memory).copy()))
