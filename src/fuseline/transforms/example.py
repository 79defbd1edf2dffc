"""Follow the first example of a batch, and tell whether the others would take the same steps.

They would if the call reads no value of the example, draws nothing, and changes nothing that outlives it. What the call
can reach is found as `jit` finds it.
"""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from fuseline.arrays.array import to_numpy
from fuseline.arrays.containers import ours_in
from fuseline.errors import LostValueError
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.runtime.log.handlers import has_handler
from fuseline.runtime.log.records import Check, SourceLine, caller, lock, log
from fuseline.runtime.memory.storage import Data, Storage, epochs
from fuseline.transforms.observer import Saved, whole_of
from fuseline.transforms.tracing.snapshot import Snapshot, Watch
from fuseline.transforms.transcript import Step, Transcript

_watches: deque[Watch] = deque(maxlen=16)  # the latest first
_CAUGHT = "it could catch an error that depends on an example's values"


def _snapshot(function: Any, values: Sequence[Any], names: tuple[str, ...]) -> Snapshot | str:
    for watch in list(_watches):
        if watch.serves(values, names) and not isinstance(found := watch.look(function, values), str):
            return found
    _watches.appendleft(watch := Watch(function, values, names, None))
    return watch.look(function, values)


def _change(before: Snapshot, after: Snapshot | str) -> str | None:
    """The path of something that differs."""
    if isinstance(after, str):
        return after
    watch = before.watch
    places = zip(
        (*watch.arrays, *watch.containers), *((*x.arrays, *x.containers) for x in (before, after)), strict=True
    )
    replaced = next((leaf.path for leaf, was, now in places if was is not now), None)
    return replaced or next((path for path, _ in watch.changes(before.contents, after.contents)), None)


class Example(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self._frame: FrameType | None = None  # which calls the function, while it runs
        self._outside: dict[Storage, tuple[str, Saved]] = {}  # what outlives the call, with its path
        self._checks: dict[Check, Step | None] = {}

    def call(self, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        values = [*args, *options.values()]
        before = _snapshot(function, values, tuple(options))
        with lock:
            if isinstance(before, str):
                self.give_up(f"another thread changes {before}")
            elif before.watch.opaque:
                self.give_up(f"it uses {before.watch.opaque}, which may give another answer next time,")
            else:
                pairs = zip(before.watch.arrays, before.arrays, strict=True)
                paths = {x._storage: leaf.path for leaf, x in pairs if not self.node_of(x._storage)}
                self._outside = {storage: (path, self.save(storage)) for storage, path in paths.items()}
        try:
            self._frame = sys._getframe()
            result = function(*args, **options)
        finally:
            self._frame = None
        if isinstance(before, Snapshot) and not self.obstacle:
            with lock:
                if path := self._written_on_the_host() or _change(before, before.watch.look(function, values)):
                    self.give_up(f"it changes {path}")
        return result

    def _written_on_the_host(self) -> str | None:
        """Whatever was lent to NumPy may have been written to. While `jit` records, all writes go through the log."""
        if log.tracer is not None and log.tracer.is_mine() and not log.tracer.refusal:
            return None
        for storage, (path, saved) in self._outside.items():
            if saved.storage is not storage:
                was, now = (to_numpy(whole_of(x)).tobytes() for x in (saved.storage, storage))
                if was != now:
                    return path
        return None

    def batches(self, storage: Storage) -> bool:
        return self._is_listening() and storage in self._variables

    def before_write(self, operands: Sequence[Storage], targets: Sequence[Storage]) -> None:
        for target in self._outside.keys() & targets:
            self.give_up(f"it writes to {self._outside[target][0]}")
        super().before_write(operands, targets)

    def note(self, signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...], made: Storage) -> None:
        for storage, view in zip(operands, signature.views(), strict=signature.kind is not Kind.BLANK):
            if (variable := self.node_of(storage)) and variable.whole.nbytes % view.dtype.itemsize:
                self.give_up("it views an example as a dtype that does not divide its size")
        super().note(signature, operands, scalars, made)

    def note_read(self, storage: Storage) -> None:
        if self._is_listening():
            self.give_up("it reads a value that differs between examples")

    def note_draw(self, operands: Sequence[Storage]) -> None:
        if self.is_mine() or self._concerns(operands):
            self.give_up("it draws random numbers")

    def note_check(self, check: Check, poisoned: Storage | None) -> None:
        if not self._is_listening():
            self._checks[check] = None  # The batchable function that makes it will make it again.
        elif self._concerns([check.error_flag, poisoned or check.error_flag]):
            flag, result = self.operand(check.error_flag), poisoned and self.node_of(poisoned)
            self._checks[check] = step = Step([flag], (), lambda batch: batch.check(flag, check.handler, result))
            self.steps.append(step)
            if has_handler(self._frame):
                self.give_up(_CAUGHT)

    def _takes_whole(self, operands: Sequence[Storage]) -> bool:
        """Not if a gradient inside the call follows it, since its backward pass would use what was left out."""
        later = itertools.dropwhile(lambda observer: observer is not self, log.observers)
        inner = [observer for observer in later if observer not in log.transcripts]
        return super()._takes_whole(operands) and not any(tape.node_of(x) for tape in inner for x in operands)

    def as_one_step(self, call: Any, function: Any, rule: Any, /, *args: Any, **options: Any) -> Any:
        unrepeatable, is_batched = log.unrepeatable, any(self.batches(x._storage) for x in ours_in(args))
        try:
            return super().as_one_step(call, function, rule, *args, **options)
        finally:
            if is_batched and unrepeatable != log.unrepeatable and has_handler(self._frame):
                with lock:
                    self.give_up(_CAUGHT)

    def discard(self) -> None:
        """The batch takes the example's place, so its work need not run, and what is left of it must not be used."""
        error = LostValueError(
            f"this array stands for a batch, and was made inside the vmap at {SourceLine.at(caller())}, which has "
            "ended. Return it, or pass it to a gradient function as an argument"
        )
        for storage in list(self._variables):
            storage.data, storage.slot = Data.failed(log.whole(storage), error), -1
        epochs.end()
        log.checks[:] = [check for check in log.checks if check not in self._checks]
        for outer in log.transcripts:
            if isinstance(outer, Example) and outer is not self and outer.is_mine():
                dropped = {outer._checks.get(check) for check in self._checks}
                outer.steps = [step for step in outer.steps if step not in dropped]
        self._outside = {}
        self.stop()
