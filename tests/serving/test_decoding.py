import asyncio
import json

import ml_dtypes
import numpy as np
import pytest

from fuseline.serving._body import Body, Memory, Nesting
from fuseline.serving._encodings import from_json
from fuseline.serving._errors import RequestError


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 1, 2), (2, 0), (0, 2)])
@pytest.mark.parametrize("dtype", ["u1", "f2", ml_dtypes.bfloat16])
def test_data_may_be_flat_or_nested(shape, dtype):
    wanted = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for data in (wanted.ravel().tolist(), np.atleast_1d(wanted).tolist()):
        np.testing.assert_array_equal(from_json(data, np.dtype(dtype), shape), wanted.astype(dtype), strict=True)


@pytest.mark.parametrize(
    "data", [[[1, 2], [3, 4], [5, 6]], [[1, 2, 3, 4], [5, 6]], [[1, 2, 3], "abc"], [[[1] * 3] * 2]]
)
def test_nested_data_must_have_the_shape(data):
    with pytest.raises(ValueError, match=r"neither flat nor nested as its shape \[2, 3\]"):
        from_json(data, np.dtype("i4"), [2, 3])


@pytest.mark.parametrize(
    ("dtype", "value"), [("f2", 70000), (ml_dtypes.bfloat16, 1e39), ("u8", -1), ("i8", 2**63), ("?", 1)]
)
def test_a_value_must_fit(dtype, value):
    with pytest.raises(ValueError, match="does not fit"):
        from_json([value], np.dtype(dtype), [1])


@pytest.mark.parametrize("step", [1, 2, 3, 7, 1000])
def test_nesting_skips_strings_wherever_the_pieces_end(step):
    def feed(depth):
        text, nesting = (
            b"[" * depth + json.dumps(["\\", '"' + "[" * 70, '\\"]]]', []]).encode() + b"]" * depth,
            Nesting(),
        )
        for start in range(0, len(text), step):
            nesting.feed(text[start : start + step])

    feed(62)
    with pytest.raises(RequestError, match="more than 64 deep"):
        feed(63)


def test_a_body_that_stops_coming_gets_408():
    async def read():
        await Body(asyncio.Event().wait, {}, Memory(10, 20), 0.001).json()

    with pytest.raises(RequestError, match="did not arrive") as caught:
        asyncio.run(read())
    assert caught.value.status == 408


def test_the_number_of_lists_is_bounded():
    with pytest.raises(RequestError, match="send the data flat"):
        Nesting().feed(b"[" + b"[]," * (1 << 20))
