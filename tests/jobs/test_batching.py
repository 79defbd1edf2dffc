"""Items of different lengths, items with rows of their own, strings, and warm-ups."""

import numpy as np
import pytest

import fuseline.numpy as xp
from fuseline.jobs import Hints, Padding

from support import sample


def same(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)


def together(service, gate, calls, **hints):
    gate.close(service)
    futures = [service.submit("job", *args, hints=Hints(**hints), **options) for args, options in calls]
    gate.open()
    return futures


def test_items_of_a_bucket_share_a_batch_and_only_the_named_results_are_cut(service, gate):
    def job(ids, scale, *, mask, lengths):
        hidden = table[ids] * scale[:, None, None]
        pooled = (hidden * mask[..., None]).sum(1) / lengths[:, None].astype("f4")
        return {"tokens": hidden, "pooled": pooled, "pairs": ids[:, :, None] - ids[:, None], "ids": ids}

    table, values = xp.array(sample((10, 8))), sample((10, 8))  # As wide as a bucket
    cuts = {"tokens": 0, "pairs": (0, -1)}
    padding = Padding([4, 8], {0: 0, "mask": -1}, {0: 9}, result_axes=cuts, lengths="lengths")
    service.register("job", job, batched=True, padding=padding)
    items = [np.arange(length) for length in (5, 1, 8, 4, 7)]
    calls = [((ids, np.float32(2)), {"mask": np.ones(len(ids), "f4")}) for ids in items]
    for ids, future in zip(items, together(service, gate, calls), strict=True):
        found, bucket = future.result(), 4 if len(ids) <= 4 else 8
        same(found["tokens"], values[ids] * 2)
        same(found["pooled"], (values[ids] * 2).mean(0))
        same(found["pairs"], ids[:, None] - ids)
        same(found["ids"], np.pad(ids, (0, bucket - len(ids)), constant_values=9))
        assert future.metrics.batch_size == {4: 2, 8: 3}[bucket]


def test_items_with_rows_get_their_own_back_and_a_bad_one_fails_alone(service, gate):
    table = xp.array(sample(50))
    padding = Padding([6], 1, result_axes={0: 1})
    service.register("job", lambda ids: (table[ids + 0], ids.sum(1)), batched=True, rows=True, padding=padding)
    items = [np.arange(rows * length).reshape(rows, length) for rows, length in [(2, 3), (1, 6), (3, 1), (11, 4)] * 2]
    items[2] = items[2] + 99
    futures = together(service, gate, [((), {"ids": ids}) for ids in items])
    assert isinstance(futures.pop(2).exception(), IndexError)
    for ids, future in zip(items[:2] + items[3:], futures, strict=True):
        same(future.result()[0], sample(50)[ids])
        same(future.result()[1], ids.sum(1))


def test_strings_are_gathered_only_where_declared_and_a_list_is_dealt_out(service, gate):
    def job(texts, separator):
        words = [text.split(separator) for text in texts]
        return words, [[len(word) for word in own] for own in words], xp.full(len(texts), len(texts))

    service.register("job", job, batched=True, gather=[0])
    futures = together(service, gate, [((text, " "), {}) for text in ("a bc", "", "d\0")])
    wanted = [(["a", "bc"], [1, 2], 3), ([""], [0], 3), (["d\0"], [2], 3)]
    assert [future.result() for future in futures] == wanted
    service.register("job", lambda text: [each * 2 for each in text], batched=True, rows=True, gather=["text"])
    futures = together(service, gate, [((), {"text": text}) for text in (["a", b"b"], np.array(["c"]))])
    assert [(future.result(), future.metrics.batch_size) for future in futures] == [(["aa", b"bb"], 2), (["cc"], 2)]


def test_a_warm_up_runs(service):
    service.register(
        "job", lambda x: x * 2, batched=True, padding=Padding([2, 4], result_axes=0), warm_up=[(sample(3),)]
    )
    same(service.submit("job", sample(3)).result(), sample(3) * 2)
    with pytest.raises(ZeroDivisionError):
        service.register("job", lambda x: 1 // x, warm_up=[{"x": 0}])
    assert service.ready
