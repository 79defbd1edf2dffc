"""Launch a plan's steps with a timing event on either side of each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fuseline.backends.protocol import Backend, Launch, Memory, Stream
from fuseline.profiling.attribution import PlanWork
from fuseline.profiling.clock import TimingEvents
from fuseline.runtime.launch.executable import Calls, Executable


def with_timing_events(
    executable: Executable, work: PlanWork, backend: Backend, in_graph: bool
) -> tuple[Calls, TimingEvents]:
    """The timing events are there once the calls have been issued.

    In a graph a kernel follows the last at once, so one event serves both, unless it waits for another stream.
    """
    timing, latest = TimingEvents(), dict[int, int]()  # by the stream's number
    record, events = backend.record_timed_in_graph if in_graph else backend.record_timed, timing.events
    commands = work.commands  # Its first use takes milliseconds, which must not count for a kernel.

    def timed(step: int, launch: Launch, buffers: Sequence[Memory], scalars: Sequence[Any], stream: Stream) -> None:
        number, waits = executable.placements[step]
        if in_graph and number in latest and not waits:
            timing.starts.append(latest[number])
        else:
            timing.starts.append(len(events))
            events.append(record(stream))
        with backend.labelled(commands[step].name):
            launch(buffers, scalars, stream)
        timing.stops.append(len(events))
        latest[number] = len(events)
        events.append(record(stream))

    return [(partial(timed, step, call[0]), call[1], call[2]) for step, call in enumerate(executable.calls)], timing
