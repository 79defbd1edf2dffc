"""`checkpoint`: drop what a call saved for the backward pass, and record its work again when that is needed.

The tapes follow the call as they follow any other, so its gradient is the same. The work is repeated from a transcript
and not by calling the function, so its random numbers are the same too, and its effects happen once.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from fuseline.arrays.containers import ours_in
from fuseline.graph.ir.signature import Signature
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.gradients.tape import Tape
from fuseline.transforms.observer import Saved
from fuseline.transforms.transcript import Constant, Operand, Repeat, Step, Transcript, Variable, needed
from fuseline.transforms.wrappers import Wrapper


class _Differentiated(Transcript):
    """Of all that depends on the inputs of some tapes."""

    def __init__(self, tapes: Sequence[Tape]) -> None:
        super().__init__()
        self._tapes = tapes

    def is_mine(self) -> bool:
        """No: it takes no gradient, so the thread records what it would record without it."""
        return False

    def _concerns(self, operands: Iterable[Storage]) -> bool:
        return any(x in self._variables or any(tape.differentiates(x) for tape in self._tapes) for x in operands)

    def note_read(self, storage: Storage) -> None:
        """Its reader may write to it unseen, so later steps take it for a constant."""
        self._release(storage)

    def note_draw(self, operands: Sequence[Storage]) -> None:
        """Under `jit` each replay gives a draw new keys, which its repeat would not get."""
        if self._concerns(operands):
            self.give_up("it draws random numbers")

    def drop_saved(self, tape: Tape, held: Collection[Storage]) -> None:
        """Apart from what the program holds anyway, and what a `vmap` inside the gradient discards with its example."""
        inner = [each for each in log.transcripts if log.observers.index(each) > log.observers.index(tape)]
        found = {
            saved: variable
            for saved in tape.saved()
            if (variable := self.node_of(saved.storage)) and not any(each.batches(saved.storage) for each in inner)
        }
        dropped = {saved: x for saved, x in found.items() if saved.storage not in held and not _is_lost(saved.storage)}
        steps = needed(self.steps, dropped.values())
        constants = {x for step, _ in steps for x in step.reads if isinstance(x, Constant)}
        again = _Recomputation(steps, {x: tape.save(x.saved.storage) for x in constants})
        for saved, variable in dropped.items():
            tape.drop(saved, functools.partial(again.value_of, variable))


def _is_lost(storage: Storage) -> bool:
    return storage.data is not None and storage.data.error is not None


@functools.lru_cache(maxsize=4096)
def _apart(signature: Signature) -> Signature:
    """Else a plan that has both passes would keep the first result, and not compute the second."""
    return replace(signature, apart=True)


class _Recomputation(Repeat):
    def __init__(self, steps: list[tuple[Step, list[Operand]]], inputs: dict[Constant, Saved]) -> None:
        super().__init__()
        self._steps, self._inputs = steps, inputs

    def storage(self, operand: Operand) -> Storage:
        return self.values[operand] if isinstance(operand, Variable) else self._inputs[operand].current()

    def operation(self, signature: Signature, *rest: Any) -> None:
        super().operation(_apart(signature), *rest)

    def value_of(self, variable: Variable) -> Storage:
        self.run(self._steps)
        self._steps, self._inputs = [], {}
        return self.values[variable]


@contextmanager
def _checkpointing() -> Iterator[list[Any]]:
    """It gives a list for the results. If `vmap` records the work again for a batch, it does so in this context too."""
    results: list[Any] = []
    with ExitStack() as ending:
        for outer in log.transcripts:
            ending.enter_context(outer.scope(_checkpointing))
        if not (tapes := [tape for tape in log.tapes if isinstance(tape, Tape)]):
            yield results
            return
        transcript = ending.enter_context(_Differentiated(tapes).observing())
        yield results
        held = {array._storage for array in ours_in(results)}
        with lock:
            for tape in tapes:
                transcript.drop_saved(tape, held)


class Checkpointed(Wrapper):
    def __call__(self, *args: Any, **options: Any) -> Any:
        with _checkpointing() as results:
            results.append(self.__wrapped__(*args, **options))
        return results[0]


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function or layer, of which a gradient saves only the inputs, and computes the rest a second time."""
    return Checkpointed(function)
