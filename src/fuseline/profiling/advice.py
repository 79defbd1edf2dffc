"""Name a program's bottlenecks. Each verdict rests only on measurements, and quotes them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from fuseline.profiling import figures
from fuseline.profiling.figures import Bottleneck, Figures, Line
from fuseline.profiling.history import Record

_NOTICEABLE = 0.1  # of the time that is not spent compiling or planning
_COPIES_SHARE = 0.5  # of the kernels' time
_MANY_LAUNCHES, _SHORT_KERNEL, _MOSTLY_IDLE = 100, 50e-6, 0.5
_OFTEN = {figures.COMPILE: 4, figures.PLAN: 6}  # times for one line, where a steady loop needs two or three


def _seconds(records: Sequence[Record]) -> float:
    return sum(record.seconds[0] for record in records if record.seconds is not None)


def _most_at_fault(records: Sequence[Record], among: Collection[Line] = ()) -> Line | None:
    weights: dict[Line, float] = defaultdict(float)
    for record in records:
        for line, share in record.work.commands[0].shares:
            weights[line] += share * record.seconds[0] if record.seconds else 0
    return max(sorted(among) or weights, key=weights.__getitem__, default=None)


def _repeated(records: Sequence[Record], often: int) -> tuple[Line | None, int, float]:
    """The costliest line with that many occasions, their number, and the seconds of all such lines' records.

    The kernels of one plan are compiled on one occasion.
    """
    occasions: dict[Line, set[float]] = defaultdict(set)
    for record in records:
        for line, _ in record.work.commands[0].shares:
            occasions[line].add(record.start)
    lines = {line for line, starts in occasions.items() if len(starts) >= often}
    own = [record for record in records if any(line in lines for line, _ in record.work.commands[0].shares)]
    worst = _most_at_fault(own, lines)
    return worst, len(occasions[worst]) if worst else 0, _seconds(own)


def bottlenecks(profile: Figures, records: Sequence[Record], gpus: Sequence[str]) -> Iterator[Bottleneck]:
    of: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        of[record.work.kind].append(record)
    running = max(profile.seconds - (profile.compile_seconds or 0) - _seconds(of[figures.PLAN]), 0)
    computing = sum(kernel.seconds or 0 for kernel in profile.kernels)

    copies = [*of[figures.UPLOAD], *of[figures.DOWNLOAD], *of[figures.PEER_COPY]]
    if (copying := _seconds(copies)) > max(_COPIES_SHARE * computing, _NOTICEABLE * running):
        yield Bottleneck(
            "transfer-bound",
            f"{len(copies):,} copies took {copying * 1e3:,.1f} ms, against {computing * 1e3:,.1f} ms of kernels",
            "Keep arrays on the device: convert them once, outside the loop, and read results after it. "
            "Bring batches in through fl.prefetch. An array that shares memory with a real one is uploaded at each "
            "use, so work on a copy from np.array.",
            _most_at_fault(copies),
        )
    timed = [kernel for kernel in profile.kernels if kernel.seconds is not None and kernel.device in gpus]
    launches, busy = sum(kernel.count for kernel in timed), sum(kernel.seconds or 0 for kernel in timed)
    if launches >= _MANY_LAUNCHES and busy < min(_SHORT_KERNEL * launches, _MOSTLY_IDLE * running):
        yield Bottleneck(
            "launch-bound",
            f"{launches:,} kernels took {busy / launches * 1e6:.1f} µs each, and {busy / running:.0%} of the time",
            "Put the loop's body under fl.jit, read values less often, or work on larger arrays at once.",
            next(iter(max(timed, key=lambda kernel: kernel.count).lines), None),
        )
    for kind, verb in ((figures.COMPILE, "compiled"), (figures.PLAN, "planned")):
        line, times, seconds = _repeated(of[kind], _OFTEN[kind])
        if seconds > _NOTICEABLE * running:
            yield Bottleneck(
                "recompiling",
                f"the work of {line} was {verb} {times:,} times",
                "Keep shapes, dtypes and the order of operations the same from one iteration of the loop to the next.",
                line,
            )
            break
    if spills := of[figures.SPILL]:
        yield Bottleneck(
            "spilling",
            f"{sum(record.nbytes for record in spills) / 2**20:,.1f} MiB went to the host to make room",
            "Drop arrays that are no longer needed, work in smaller pieces, or raise memory_limit or memory_fraction.",
            _most_at_fault(spills),
        )
    if (on_host := _seconds(fallbacks := of[figures.FALLBACK])) > _NOTICEABLE * running:
        yield Bottleneck(
            "falling back",
            f"{len(fallbacks):,} calls ran on the host, for {on_host * 1e3:,.1f} ms",
            "Use a function or a dtype that the device has, or write that step with fl.vectorize or fl.kernel.",
            _most_at_fault(fallbacks),
        )
