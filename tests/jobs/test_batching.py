"""Items of different lengths, items with rows of their own, strings, and warm-ups."""

import os
import time
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import psutil
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.jobs import Hints, Padding, WorkerLostError

from support import sample


def same(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)


def together(service, gate, calls, **hints):
    gate.close(service)
    futures = [service.submit("job", *args, hints=Hints(**hints), **options) for args, options in calls]
    gate.open()
    wait(gate.held)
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


@pytest.mark.parametrize("job", [lambda x: list(x), lambda x: [(row, None) for row in x]])
def test_a_list_that_might_be_several_results_is_not_dealt_out_in_a_batch(service, gate, job):
    service.register("job", job, batched=True)
    for row, future in zip(sample((2, 2)), together(service, gate, [((x,), {}) for x in sample((2, 2))]), strict=True):
        same(future.result()[0] if type(future.result()) is tuple else future.result(), row)
    service.register("job", lambda x: [(x + 1,), x + 2], batched=True)
    for future in together(service, gate, [((x,), {}) for x in sample((2, 2))]):
        assert "a row for each" in str(future.exception())


@pytest.mark.parametrize(("declared", "hinted", "wanted"), [
    ({"padding": Padding([4], 1, result_axes=None)}, None, [8] * 16 + [4] * 4 + [2] * 2 + [1]),
    ({"padding": Padding([4], 1, result_axes=None)}, 3, [2, 2, 1] * 3 + [2] * 14),
    ({"batch_sizes": [2, 20]}, None, [2] * 23),
    ({}, None, [16] * 16 + [4] * 4 + [2] * 2 + [1]),
])  # fmt: skip
def test_a_cpu_splits_rows_into_the_allowed_sizes(service, gate, declared, hinted, wanted):
    service.register("job", lambda x: (x[:, 0], xp.full(len(x), len(x))), batched=True, rows=True, **declared)
    items = np.split(sample((23, 3)), [3, 6, 9])
    results = [each.result() for each in together(service, gate, [((x,), {}) for x in items], max_micro_batch=hinted)]
    same(np.concatenate([first for first, _ in results]), sample((23, 3))[:, 0])
    assert np.concatenate([sizes for _, sizes in results]).tolist() == wanted


def test_an_item_whose_rows_do_not_fit_at_once_is_run_in_pieces(service):
    def job(x):
        if len(x) > 4:
            raise MemoryError
        return x + 1

    service.register("job", job, batched=True, rows=True)
    future = service.submit("job", sample(19))
    same(future.result(), sample(19) + 1)
    assert future.metrics.attempts == 1


@pytest.mark.parametrize(("job", "result_axes", "words"), [
    (lambda x: x[:, :3], 0, "its length is 3 and not 4"),
    (lambda x: x, 1, r"result 0 has the shape \(4,\), and so no axis 1"),
    (lambda x: {"tokens": x}, {"token": 0}, r"names 'token', but the result has arrays at \['tokens'\]"),
    (lambda x: (x, ["a"]), 0, "the result 1 is a list"),
])  # fmt: skip
def test_a_result_that_cannot_be_cut_as_declared_is_an_error(service, job, result_axes, words):
    service.register("job", job, batched=True, padding=Padding([4], result_axes=result_axes))
    with pytest.raises(ValueError, match=words):
        service.submit("job", sample(2)).result()


def test_bad_declarations_and_items_fail_at_once(service):
    def register(**options):
        service.register("job", abs, **{"batched": True} | options)

    padding, ids = Padding([4], values=-1, result_axes=0, lengths="n"), np.arange(3)
    service.register("padded", abs, batched=True, padding=padding)
    service.register("rows", abs, batched=True, rows=True, gather=["text"])
    before = service.stats().submitted
    for call, error, words in [
        (lambda: Padding([4]), TypeError, "result_axes"),
        (lambda: Padding([4, 4], result_axes=0), ValueError, "numbers that increase"),
        (lambda: Padding(4, result_axes=0), TypeError, "a sequence of whole numbers"),
        (lambda: Padding([4], {0: "last"}, result_axes=0), TypeError, "an axis of axes is 'last'"),
        (lambda: Padding([4], values="", result_axes=0), TypeError, "must be a number"),
        (lambda: register(padding=[4]), TypeError, "must be a Padding"),
        (lambda: register(padding=padding, batched=False), ValueError, "with batched=True"),
        (lambda: register(padding=padding, rows=True), ValueError, "axis 0 holds the rows"),
        (lambda: register(gather="text"), TypeError, "positions or keywords"),
        (lambda: register(batch_sizes=[0]), ValueError, "at least 1"),
        (lambda: register(warm_up=[ids]), TypeError, "each a tuple of arguments"),
        (lambda: service.submit("padded", np.arange(5)), ValueError, "length is 5, but the last bucket is 4"),
        (lambda: service.submit("padded", ids, mask=ids[:2]), ValueError, "0 has 3 and 'mask' has 2"),
        (lambda: service.submit("padded", ids.astype("u1")), ValueError, "uint8, which cannot be padded with -1"),
        (lambda: service.submit("padded", 1), ValueError, "none of the item's arguments"),
        (lambda: service.submit("padded", ids, n=3), ValueError, "'n' is the padding's"),
        (lambda: service.submit("rows", ids, text=["a"]), ValueError, "0 has 3 and 'text' has 1"),
        (lambda: service.submit("rows", ids[:0]), ValueError, "at least 1"),
        (lambda: service.submit("rows", text="a"), TypeError, "a string for each row"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert service.stats().submitted == before


def test_the_bucket_that_has_waited_longest_goes_first_and_other_jobs_have_their_turn(service, gate):
    table, ended = service.put(np.zeros(1)), []  # It keeps the batches on one worker.
    service.register("second", lambda x, table: x)
    service.register("job", lambda x, table: x, batched=True, padding=Padding([2, 4], result_axes=0))
    gate.close(service)
    futures = [service.submit("job", np.ones(length), table) for length in [1] * 70 + [3] + [1] * 90]
    futures.append(service.submit("second", np.ones(9), table))
    for future in futures:
        future.add_done_callback(lambda future: ended.append(len(future.result())))
    gate.open()
    assert all(future.result().all() for future in futures)
    assert (ended.index(9), ended.index(3)) == (64, 97)


def note_shape(x, folder):
    """It waits while the folder has a file named after the shape."""
    with open(Path(folder, str(os.getpid())), "a") as log:
        log.write(f"{x.shape}\n")
    while Path(folder, str(x.shape)).exists():
        time.sleep(0.002)
    return x


def test_every_worker_warms_up_and_so_does_a_replacement(service, tmp_path, eventually):
    def shapes(pid):
        return set(file.read_text().splitlines()) if (file := tmp_path / str(pid)).exists() else set()

    wanted, folder = {str((size, length)) for size in (1, 3) for length in (2, 4)}, str(tmp_path)
    declared = {"batched": True, "padding": Padding([2, 4], result_axes=0), "batch_sizes": [1, 3]}
    before = service.stats()
    service.register("job", note_shape, warm_up=[{"x": np.ones(3), "folder": folder}], **declared)
    pids = {worker.pid for worker in service.stats().workers}
    assert [shapes(pid) for pid in pids] == [wanted] * 2 and service.stats().submitted == before.submitted
    (hold := tmp_path / "(1, 4)").touch()
    service.register("where", lambda table: os.getpid())
    table = service.put(np.zeros(1))
    psutil.Process(lost := service.submit("where", table).result()).kill()
    eventually(lambda: len(list(tmp_path.glob("[0-9]*"))) == 3)
    (new,) = {int(file.name) for file in tmp_path.glob("[0-9]*")} - pids
    eventually(lambda: "(1, 4)" in shapes(new))
    assert service.submit("where", table).result() not in (lost, new) and shapes(new) != wanted
    hold.unlink()
    eventually(lambda: shapes(new) == wanted)
    service.register("job", abs)


def test_the_cpu_runs_each_shape_of_a_warm_up_twice(make_service, tmp_path):
    with make_service(devices=["cpu"]) as service:
        service.register("job", note_shape, warm_up=[(np.ones(3), str(tmp_path))])
    assert [log.read_text().splitlines() for log in tmp_path.iterdir()] == [["(3,)"] * 2]


def test_a_warm_up_that_fails_raises_and_leaves_the_earlier_job(service):
    service.register("job", lambda n: n + 1)
    with pytest.raises(ZeroDivisionError) as caught:
        service.register("job", lambda n: 1 // n, warm_up=[(1,), (0,)])
    assert "the job 'job' on cpu:0" in caught.value.__notes__[-1] and service.submit("job", 0).result() == 1


def test_a_warm_up_that_kills_its_worker_raises_and_readiness_follows(make_service, eventually):
    with make_service(max_retries=0) as service:
        assert service.ready
        with pytest.raises(WorkerLostError, match="the warm-up of 'job' lost its worker"):
            service.register("job", lambda: psutil.Process().kill(), warm_up=[()])
        assert not service.ready
        eventually(lambda: service.ready)
    assert not service.ready


def test_all_declared_shapes_stay_replayed(service, gate):
    def count_recordings():
        from fuseline.transforms.jit import Jitted

        def counted(jitted, *args, record=Jitted._record):
            Jitted.recordings += 1
            return record(jitted, *args)

        if not hasattr(Jitted, "recordings"):
            Jitted.recordings, Jitted._record = 0, counted
        return Jitted.recordings

    gate.close(service, 1)
    service.register("count", count_recordings)
    service.register("job", fl.jit(lambda x: x), batched=True, padding=Padding(range(1, 81), result_axes=0))
    counts = [service.submit("count").result()]
    for _ in range(2):
        for length in range(1, 81):
            same(service.submit("job", sample(length)).result(), sample(length))
        counts.append(service.submit("count").result())
    assert np.diff(counts).tolist() == [80, 0]
