"""Launch a plan's steps with a mark on either side of each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fuseline.backends.protocol import Backend, Launch, Memory, Stream
from fuseline.profiling.attribution import PlanWork
from fuseline.profiling.clock import Marks
from fuseline.runtime.launch.executable import Calls, Executable


def with_marks(executable: Executable, work: PlanWork, backend: Backend, in_graph: bool) -> tuple[Calls, Marks]:
    """The marks are there once the calls have been issued.

    In a graph a kernel follows the last at once, so one mark serves both, unless it waits for another stream.
    """
    marks, latest = Marks(), dict[int, int]()  # by the stream's number
    mark, events = backend.mark_in_graph if in_graph else backend.mark, marks.events

    def timed(step: int, launch: Launch, buffers: Sequence[Memory], scalars: Sequence[Any], stream: Stream) -> None:
        number, waits = executable.placements[step]
        if in_graph and number in latest and not waits:
            marks.starts.append(latest[number])
        else:
            marks.starts.append(len(events))
            events.append(mark(stream))
        with backend.labelled(work.commands[step].name):
            launch(buffers, scalars, stream)
        marks.stops.append(len(events))
        latest[number] = len(events)
        events.append(mark(stream))

    return [(partial(timed, step, call[0]), call[1], call[2]) for step, call in enumerate(executable.calls)], marks
