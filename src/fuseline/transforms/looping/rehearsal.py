"""Take a recorded iteration back before its work runs, so that no kernel is compiled for that iteration alone.

A trace lists all that its call did. If that wrote to no array, it is enough to put the variables back, and to forget
the log and the tape's last steps. The loop then starts from that same iteration.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Data, Storage, Tracked
from fuseline.transforms.gradients.tape import Node, Tape
from fuseline.transforms.tracing.snapshot import Snapshot
from fuseline.transforms.tracing.trace import Trace


class Rehearsal:
    def __init__(self, tape: Tape, before: Snapshot) -> None:
        self._tape, self._steps, self._before, watch = tape, len(tape.steps), before, before.watch
        slots = (leaf.slot or leaf.outer for leaf in (*watch.arrays, *watch.values, *watch.numbers))
        self._values = {slot: slot.get(before.holder(slot)) for slot in slots if slot}
        self.after: Snapshot | None = None  # once it has been taken back. Its new arrays have no values.

    def take_back(self, trace: Trace, result: object, after: Snapshot) -> bool:
        """Gives whether it could. The caller holds the lock."""
        is_private = all(type(storage) in (Storage, Tracked) for storage in self._before.storages)
        if result is not None or trace.work.written or trace.work.tests or trace.draws or not is_private:
            return False
        for slot in trace.effects.slots:
            slot.set(self._before.holder(slot), self._values[slot])
        del self._tape.steps[self._steps :]
        for storage in log.reachable().values():
            storage.data = storage.data or Data(log.whole(storage), None)
        log.discard()
        self.after = after
        return True


@contextmanager
def tracking(tape: Tape, storages: Sequence[Storage]) -> Iterator[None]:
    """Meanwhile these constants have a gradient, as those in their places will have. Other threads may read them."""
    nodes: dict[Storage, Node] = {}
    try:
        with lock:
            for storage in storages:
                nodes[storage] = tape.track(storage)
                nodes[storage].public = True
        yield
    finally:
        with lock:
            for storage in [storage for storage, node in nodes.items() if tape.node_of(storage) is node]:
                tape.forget(storage)
