import asyncio
import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.accelerator import Accelerator
from fuseline.runtime.log.records import lock

from support import assert_same, backend, sample

emulated = pytest.mark.parametrize("device", ["emulated"], indirect=True)


def streams_used():
    """Of the emulator's launches since the last call."""
    used = {stream for kind, stream, _ in backend().history if kind == "launch"}
    backend().history.clear()
    return used


@pytest.mark.every_platform
def test_work_that_passes_between_streams_keeps_its_order(accelerator):
    def step(x, y):
        x += y
        return x.sum() - y

    streams = [accelerator.stream(), accelerator.stream("high")]
    got, wanted = [xp.array(sample(500, "i4")), xp.ones(500, "i4")], [sample(500, "i4"), np.ones(500, "i4")]
    for turn in range(12):
        with streams[turn % 3] if turn % 3 < 2 else fl.settings():
            got[1], wanted[1] = step(*got), step(*wanted)
    assert_same(got, wanted)


@emulated
def test_work_runs_on_the_stream_in_which_it_was_recorded(accelerator):
    x, double, stream = xp.array(sample(100)), fl.jit(lambda x: x * 2), accelerator.stream("high")
    fl.evaluate(double(x))
    streams_used()
    fl.evaluate(x + 1)
    (usual,) = streams_used()
    earlier = x + 2
    with stream:
        inside = x + 3
        assert streams_used() == {usual}
    (own,) = streams_used()
    with stream, fl.settings(fusion=False):
        results = [double(x), double(x), x + 4]
    assert own.urgent and not usual.urgent and streams_used() == {own}
    fl.evaluate(double(x), x + 5)
    assert streams_used() == {usual}
    assert_same([earlier, inside, results[1]], [sample(100) + 2, sample(100) + 3, sample(100) * 2])


@emulated
def test_another_thread_is_not_drawn_into_a_stream(accelerator):
    x, results = xp.array(sample(100)), []
    with accelerator.stream("high"):
        thread = threading.Thread(target=lambda: fl.evaluate(results.append(x + 1) or results))
        streams_used()
        thread.start()
        thread.join()
        assert [stream.urgent for stream in streams_used()] == [False]


@emulated
def test_streams_with_nothing_in_common_do_not_wait_for_each_other(accelerator):
    (first, second), (x, y) = (accelerator.stream() for _ in "ab"), (xp.array(sample(777)) + n for n in (1, 2))
    fl.synchronize()
    with first:
        dropped = x * 2
    del dropped
    with second:
        result = y * 2
    assert not any(
        hasattr(step, "done") and not step.done for step in second._stream_set.order.of_stream_set(second._stream_set)
    )
    assert_same(result, (sample(777) + 2) * 2)


@emulated
def test_dropped_streams_are_used_again(accelerator):
    accelerator.stream().synchronize()
    count = len(backend().streams)
    for _ in range(20):
        accelerator.stream().synchronize()
    assert len(backend().streams) == count


@pytest.mark.every_platform
def test_a_stream_waits_for_an_event(accelerator):
    first, second, x = accelerator.stream(), accelerator.stream(), xp.array(sample(100))
    with first:
        result = x + 1
        event = accelerator.record()
    second.wait(event)
    second.synchronize()
    assert event.query()
    with first:
        result += 1
    event = first.record()
    while not event.query():  # Nothing else waits.
        pass
    assert_same(result, sample(100) + 2)


@pytest.mark.every_platform
def test_elapsed_time_is_told_or_refused(accelerator, device):
    def measure():
        start = accelerator.record()
        fl.evaluate(xp.array(sample(100)) + 1)
        return accelerator.record().elapsed_since(start)

    if device == "opencl":
        with pytest.raises(fl.DeviceError, match=r"cannot time events|`profiling`"):
            measure()
    with fl.settings(profiling=device == "opencl"):
        assert measure() >= 0


@emulated
def test_bad_arguments(accelerator):
    with Accelerator("cpu") as other, pytest.raises(fl.MixedDevicesError):
        assert other.stream("high").priority == "normal"
        accelerator.stream().wait(other.record())
    with pytest.raises(ValueError, match="'normal' or 'high'"):
        accelerator.stream(-1)
    with pytest.raises(TypeError, match="expected an event"):
        accelerator.stream().wait(None)


@pytest.mark.every_platform
def test_tasks_wait_side_by_side(accelerator):
    async def task(number):
        with accelerator.stream() as stream:
            x = xp.array(sample(100)) + number
            await stream.record().synchronize_async()
            x += 1
        await stream.synchronize_async()
        x += 1
        await accelerator.synchronize_async()
        assert x._storage.data is not None
        return x

    async def main():
        async with accelerator:
            return await asyncio.gather(*map(task, range(3)))

    assert_same(asyncio.run(main()), [sample(100) + number + 2 for number in range(3)])
    assert "closed" in repr(accelerator)


def test_an_async_wait_raises_what_the_device_found(accelerator, one_graph):
    _kept = xp.arange(100)[xp.arange(100) + 1]
    with pytest.raises(IndexError, match="index 100"):
        asyncio.run(accelerator.synchronize_async())


@emulated
@pytest.mark.parametrize("call", ["accelerator", "stream", "event", "elapsed", "view", "close"])
def test_a_wait_holds_nothing_and_can_be_cancelled(accelerator, call, monkeypatch):
    array, stream = accelerator.allocate(100, "f4", kind="mapped"), accelerator.stream()
    with stream:
        array[...] = 3
    event, polls = stream.record(), []

    async def view():
        async with accelerator.view_async(array) as view:
            return view.copy()

    calls = {"accelerator": accelerator.synchronize_async, "stream": stream.synchronize_async, "view": view}
    calls |= {"event": event.synchronize_async, "elapsed": lambda: event.elapsed_since_async(event)}
    calls["close"] = accelerator.close_async

    def lock_is_free():
        return lock.acquire(timeout=60) and not lock.release()

    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(backend(), "poll", polls.append)
            waiting = asyncio.create_task(calls[call]())
            while len(polls) < 3 and not waiting.done():
                await asyncio.sleep(0)
            assert await asyncio.to_thread(lock_is_free) and waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting
        array[...] += 1
        return await view()

    assert_same(asyncio.run(main()), np.full(100, 4, "f4"))


@emulated
def test_an_async_wait_keeps_the_platforms_time_limit(accelerator, monkeypatch):
    monkeypatch.setattr(backend(), "poll", lambda event: False)
    monkeypatch.setattr(backend(), "wait_limit", lambda: 0.0)
    with pytest.raises(TimeoutError):
        asyncio.run(accelerator.close_async())
    accelerator.synchronize()
