import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn
from fuseline.nn._attention import attend


@pytest.fixture(autouse=True)
def on_the_cpu():
    with fl.settings(device="cpu", min_gpu_elements=0, host_fallback="raise"):
        yield


def expected(q, k, v, mask, causal):
    scores = q.astype(float) @ k.astype(float).mT / np.sqrt(q.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.nan_to_num(powers / powers.sum(-1, keepdims=True)) @ v.astype(float)


@pytest.mark.parametrize(
    ("dtype", "features", "mask", "causal"),
    [
        (np.float32, (32, 32), None, False),
        (np.float32, (5, 19), "keys", True),
        (np.float64, (9, 6), "both", False),
        (np.float32, (256, 3), "bools", False),
        (np.float16, (32, 32), None, False),
    ],
)
def test_one_kernel_gives_numpys_attention(dtype, features, mask, causal):
    random = np.random.default_rng(0)
    for queries, keys in [(5, 1), (16, 96), (37, 197), (131, 50)]:
        q = random.normal(size=(2, queries, 3, features[0])).astype(dtype).swapaxes(1, 2)
        k, v = (random.normal(size=(2, 1, keys, count)).astype(dtype) for count in features)
        masks = {"keys": random.normal(size=(2, 1, 1, keys)), "both": random.normal(size=(3, queries, keys))}
        given = (masks | {"bools": random.random((queries, keys)) < 0.5}).get(mask)
        result = nn.attention(*map(xp.array, (q, k, v)), given, causal=causal)
        assert sum("@attention" in kernel.source for kernel in fl.explain(result).kernels) == 1
        assert result.dtype == dtype
        np.testing.assert_allclose(result, expected(q, k, v, given, causal), atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("nan_if_blind", [False, True])
def test_extreme_scores_stay_in_their_own_rows(nan_if_blind):
    q, k, v = np.random.default_rng(1).normal(size=(3, 100, 32)).astype(np.float32)
    mask = np.zeros((100, 100), np.float32)
    mask[0], mask[1], mask[2, :97], q[3, 0], mask[4, 5] = -np.inf, np.finfo(np.float32).min, -np.inf, np.nan, 1e4
    result = np.asarray(attend(*map(xp.array, (q, k, v, mask)), None, 32**-0.5, None, nan_if_blind))
    wanted = expected(q, k, v, mask, False)
    wanted[0], wanted[3] = np.nan if nan_if_blind else 0, np.nan
    np.testing.assert_allclose(result, wanted, atol=2e-6)


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
def test_one_trace_serves_slices_that_move():
    random = np.random.default_rng(2)
    x, mask = (random.normal(size=(40, *shape)).astype(np.float32) for shape in [(9, 32), (1, 9)])
    ours, our_mask = xp.array(x), xp.array(mask)
    jitted = fl.jit(lambda part, at: nn.attention(part, ours[at], part, our_mask[at]))
    for at in range(38):
        part = x[at : at + 2]
        np.testing.assert_allclose(
            jitted(ours[at : at + 2], at), expected(part, x[at], part, mask[at], False), atol=1e-5
        )


@pytest.mark.parametrize("rows", [1, 20])
def test_a_hidden_key_may_be_nan(rows):
    q, k, v = np.random.default_rng(2).normal(size=(3, 20, 32)).astype(np.float32)
    k[7], mask = np.nan, np.tile(np.arange(20) != 7, (rows, 1))
    np.testing.assert_allclose(nn.attention(*map(xp.array, (q, k, v, mask))), expected(q, k, v, mask, False), atol=2e-6)
