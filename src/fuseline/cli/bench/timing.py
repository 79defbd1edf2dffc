"""Time one program on one system, and check what it computes."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from fuseline.cli.bench.cases import Case, odd_prime_from
from fuseline.cli.bench.systems import System

_FEWEST_BATCHES, _BATCHES = 3, 9
_SAMPLE = 1 << 24  # elements of an output that are fetched and compared

Outputs = list[NDArray[Any]]


class Timing(TypedDict):
    ms: float
    first_ms: float
    bytes: NotRequired[int]  # of the device's memory, inputs included


class WrongAnswer(Exception):
    pass


def _each(out: Any) -> tuple[Any, ...]:
    return out if isinstance(out, tuple) else (out,)


def _sample(system: System, array: Any) -> NDArray[Any]:
    """All of a smaller output. Of a larger one, elements a prime apart, which meet every place of a tile."""
    size = int(np.prod(array.shape))
    if size > _SAMPLE:
        step = odd_prime_from(-(-size // _SAMPLE))
        array = array.reshape(-1)[(size - 1) % step :: step] * 1  # The product packs them, on the device.
    return np.array(system.get(array))


def _put(system: System, host: NDArray[Any]) -> Any:
    """An input that starts some way into its memory does so on the device too."""
    if host.base is None or host.base.size == host.size:
        return system.put(host)
    return system.put(host.base)[-host.size :].reshape(host.shape)


def require_close(got: Sequence[NDArray[Any]], wanted: Sequence[NDArray[Any]], tolerance: float) -> None:
    for ours, theirs in zip(got, wanted, strict=True):
        if ours.shape != theirs.shape:
            raise WrongAnswer(f"shape {ours.shape}, not {theirs.shape}")
        difference = ours - theirs
        error = np.abs(difference, out=difference).max() / max(theirs.max(), -theirs.min())
        if not error < tolerance:
            raise WrongAnswer(f"relative error {error:.1e}")


def check(system: System, case: Case, dtype: str, tolerance: float) -> None:
    """Against NumPy in float64, on two small inputs, so that a replay of stale values fails."""
    call = None
    for seed in (1, 2):
        inputs = case.inputs("tiny", seed, dtype=dtype)
        wanted = _each(case.run(np, *[host.astype(np.float64) for host in inputs]))
        arrays = [system.put(host) for host in inputs]
        call = call or system.wrap(case.run, arrays)
        require_close([system.get(array) for array in _each(call(*arrays))], wanted, tolerance)


def measure(system: System, case: Case, inputs: Outputs, seconds: float) -> tuple[Timing, Outputs]:
    """The median over batches that take about `seconds` together, and the first call's outputs."""
    arrays = [_put(system, host) for host in inputs]
    system.wait(arrays)
    call, wait = system.wrap(case.run, arrays), system.wait

    def batch(count: int) -> tuple[float, Any]:
        start = time.perf_counter()
        for _ in range(count):
            out = call(*arrays)
        wait(out)
        return (time.perf_counter() - start) / count, out

    first, out = batch(1)
    outputs = [_sample(system, array) for array in _each(out)]
    del out
    warm = min(batch(1)[0] for _ in range(4 if system.compiles else 1))
    count = max(1, int(seconds / _BATCHES / warm))
    batches = min(_BATCHES, max(_FEWEST_BATCHES, int(seconds / warm)))
    timing = Timing(ms=1e3 * statistics.median(batch(count)[0] for _ in range(batches)), first_ms=1e3 * first)
    if (held := system.held()) is not None:
        timing["bytes"] = held
    return timing, outputs


def copy_bandwidth(cupy: Any) -> float:
    """Bytes read and written a second by the driver's own device-to-device copy of 1 GiB."""
    source = cupy.arange(1 << 28, dtype=np.int32)
    target, times = cupy.empty_like(source), []
    for _ in range(_BATCHES):
        start = time.perf_counter()
        for _ in range(20):
            target.data.copy_from_device_async(source.data, source.nbytes)
        cupy.cuda.Device().synchronize()
        times.append((time.perf_counter() - start) / 20)
    return float(2 * source.nbytes / statistics.median(times))
