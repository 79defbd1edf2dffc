"""A transcript lists the work of one call that depends on some arrays, so that it can be recorded again with no Python.

`vmap` repeats that work for a whole batch, and `checkpoint` repeats it in the backward pass. The call itself runs as it
would without a transcript, and gradients' tapes see all of it. So a transcript that meets something which it could not
repeat just gives up, and nothing is lost.

A variable stands for one storage through all its versions, so a repeat writes in place where the call did. Any other
operand is a constant, which is saved as it was when it was read.
"""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary

from fuseline.arrays.array import Lazy, wrap
from fuseline.arrays.containers import mapped, ours_in
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.tracking import alias, unobserved
from fuseline.arrays.writing import copied
from fuseline.config import get_config
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.view import View
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import Check, Site, SourceLine, caller, lock, log
from fuseline.runtime.log.scopes import call_at
from fuseline.runtime.memory.sharing import change_kind
from fuseline.runtime.memory.storage import Storage, Tracked, epochs
from fuseline.transforms.observer import Observer, Saved, whole_of


@dataclass(eq=False, slots=True)
class Variable:
    whole: View


@dataclass(eq=False, slots=True)
class Constant:
    whole: View
    saved: Saved


Operand: TypeAlias = Variable | Constant


@dataclass(slots=True)
class Seen:
    """An array among the arguments or results of a function."""

    operand: Operand
    view: View
    scalar: bool


@dataclass(eq=False, slots=True)
class Step:
    reads: Sequence[Operand]
    gives: Sequence[Variable]  # with none, it is there for its effect
    repeat: Callable[[Any], None]  # takes the Repeat
    site: Site = field(default_factory=caller)


def written_by(signature: Signature) -> Sequence[int]:
    """The places of the operands that an operation writes to."""
    return signature.call.written if signature.call is not None else (0,) * (signature.kind is Kind.WRITE)


class Transcript(Observer):
    """Apart from `observing`, its callers hold the lock."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.obstacle = ""  # why it has given up
        self._variables: WeakKeyDictionary[Storage, Variable] = WeakKeyDictionary()
        self._config, self._stopped = get_config(), False
        self._unheard: list[int] = []  # the threads whose work is left out for now

    @contextmanager
    def observing(self) -> Iterator[Self]:
        with lock:
            log.transcripts = [*log.transcripts, self]
        try:
            with super().observing():
                yield self
        finally:
            with lock:
                log.transcripts = [other for other in log.transcripts if other is not self]

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        self._unheard.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._unheard.remove(thread)

    def _is_listening(self) -> bool:
        return not self._stopped and threading.get_ident() not in self._unheard

    def _concerns(self, operands: Iterable[Storage]) -> bool:
        """Whether work on these belongs in the transcript."""
        return any(map(self._variables.__contains__, operands))

    def node_of(self, storage: Storage) -> Variable | None:
        return self._variables.get(storage)

    def follow(self, storage: Storage) -> Variable:
        variable = self._variables[storage] = Variable(log.whole(storage))
        change_kind(storage, Storage, Tracked)
        epochs.end()
        return variable

    def _release(self, storage: Storage) -> None:
        if self._variables.pop(storage, None) and not log.followers(storage):
            change_kind(storage, Tracked, Storage)

    def stop(self) -> None:
        self._stopped = True
        for storage in list(self._variables):
            self._release(storage)

    def give_up(self, what: str) -> None:
        if not self._stopped:
            self.obstacle, self.steps = f"{what} at {SourceLine.at(caller())}", []
            self.stop()

    def operand(self, storage: Storage) -> Operand:
        with self.leaving_out():
            return self._variables.get(storage) or Constant(log.whole(storage), self.save(storage))

    def seen(self, value: Any) -> Any:
        if not isinstance(value, Lazy):
            return value
        return Seen(self.operand(value._storage), value._view, type(value) in SCALARS)

    def keep(self, storage: Storage) -> None:
        with self.leaving_out():
            super().keep(storage)

    def _begin(self, storage: Storage) -> None:
        """Follow a storage from the values that it has now."""
        if storage in self._variables or self._stopped:
            return
        if type(storage) not in (Storage, Tracked):
            self.give_up("it writes to memory that others can read")
        elif storage.data is not None and storage.data.error is not None:
            self.give_up("it writes to an array that has no value")
        else:
            constant = self.operand(storage)
            self.keep(storage)
            variable = self.follow(storage)
            self.steps.append(Step([constant], [variable], lambda repeat: repeat.begin(variable, constant)))

    def before_write(self, operands: Sequence[Storage], targets: Sequence[Storage]) -> None:
        for target in targets if self._is_listening() and self._concerns(operands) else ():
            self._begin(target)

    def note(self, signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...], made: Storage) -> None:
        targets = [operands[place] for place in written_by(signature)]
        if not self._is_listening() or not self._concerns(operands) or (targets and made is not targets[0]):
            return
        if log.config is not self._config and log.config != self._config:
            return self.give_up("it changes a setting")
        reads, is_constant = list(map(self.operand, operands)), log.unobserved
        gives = [self._variables[target] for target in targets] or [self.follow(made)]
        operation = signature, reads, scalars, gives, is_constant
        return self.steps.append(Step(reads, gives, lambda repeat: repeat.operation(*operation)))

    def note_custom(
        self, name: str, backward: Callable[..., Any], args: Sequence[Any], results: Sequence[Lazy], several: bool
    ) -> None:
        if not self._is_listening() or not self._concerns(x._storage for x in args if isinstance(x, Lazy)):
            return
        for result in results:  # Its gradient depends on the arguments, even if its values do not.
            self._begin(result._storage)
        given, made = list(map(self.seen, args)), list(map(self.seen, results))
        reads = [x.operand for x in (*given, *made) if type(x) is Seen]
        gives = [x.operand for x in made]
        self.steps.append(Step(reads, gives, lambda repeat: repeat.custom(name, backward, given, made, several)))

    def _takes_whole(self, operands: Sequence[Storage]) -> bool:
        return self._is_listening() and self._concerns(operands)

    def as_one_step(self, call: Any, function: Any, rule: Any, /, *args: Any, **options: Any) -> Any:
        """Make a call of a function that is `batchable`. A repeat calls it again, so its own steps are left out."""
        if not self._takes_whole([x._storage for x in ours_in(args)]):
            return call(*args, **options)
        with self.leaving_out():
            result = mapped(call(*args, **options), lambda x: alias(x) if isinstance(x, Lazy) else x)
        with lock:
            if self._is_listening():
                seen = {id(x): self.seen(x) for x in ours_in(args)}
                reads, given = [x.operand for x in seen.values()], mapped(args, lambda x: seen.get(id(x), x))
                gives = [self.follow(x._storage) for x in ours_in([result])]
                made = list(map(self.seen, ours_in([result])))
                self.steps.append(Step(reads, gives, lambda repeat: repeat.call(function, rule, given, options, made)))
        return result

    @contextmanager
    def scope(self, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        """A repeat records what this thread does meanwhile inside such a context."""
        if is_heard := self.is_mine() and self._is_listening():
            self.steps.append(Step((), (), lambda repeat: repeat.enter(context())))
        try:
            yield
        finally:
            if is_heard:
                self.steps.append(Step((), (), Repeat.leave))

    @abstractmethod
    def note_read(self, storage: Storage) -> None: ...

    @abstractmethod
    def note_draw(self, operands: Sequence[Storage]) -> None: ...

    def note_check(self, check: Check, poisoned: Storage | None) -> None:
        """A repeat with the same values has nothing new to find."""

    def note_elsewhere(self, made: Storage) -> None:
        """The other thread has read what it made that from."""

    def batches(self, storage: Storage) -> bool:
        return False

    def differentiates(self, storage: Storage) -> bool:
        return False

    def needs_in_log(self, storage: Storage) -> bool:
        return False


def needed(steps: Sequence[Step], wanted: Iterable[Operand]) -> list[tuple[Step, list[Operand]]]:
    """The steps that lead to these or have an effect, each with the operands that no later one uses."""
    live, found = set(wanted), []
    for step in reversed(steps):
        if not step.gives or not live.isdisjoint(step.gives):
            found.append((step, [x for x in dict.fromkeys((*step.reads, *step.gives)) if x not in live]))
            live.update(step.reads, step.gives)
    return found[::-1]


def dense(array: Lazy, copy: bool = False) -> Storage:
    """A storage that has these elements in C order and no others. Without `copy` it may be the array's own."""
    if not copy and array._view.contiguous and array.nbytes == log.whole(array._storage).nbytes:
        return array._storage
    made: Storage = copied(array, order=tuple(range(array.ndim)), recorded=True)._storage
    return made


class Repeat:
    """Records a transcript's steps again, as they were."""

    def __init__(self) -> None:
        self.values: dict[Operand, Storage] = {}
        self._scopes: list[ExitStack] = []

    def run(self, steps: Sequence[tuple[Step, list[Operand]]]) -> None:
        """`steps` comes from `needed`. A value is let go after its last use, so that no plan has to store it."""
        try:
            for step, done in steps:
                call_at(step.site, step.repeat, self)
                for operand in done:
                    self.values.pop(operand, None)
        finally:
            while self._scopes:
                self.leave()

    def enter(self, context: AbstractContextManager[Any]) -> None:
        self._scopes.append(scope := ExitStack())
        scope.enter_context(context)

    def leave(self) -> None:
        self._scopes.pop().close()

    def storage(self, operand: Operand) -> Storage:
        return self.values[operand] if isinstance(operand, Variable) else operand.saved.current()

    def array(self, seen: Any) -> Any:
        return wrap(self.storage(seen.operand), seen.view, seen.scalar) if type(seen) is Seen else seen

    def begin(self, variable: Variable, constant: Constant) -> None:
        self.values[variable] = alias(whole_of(self.storage(constant)))._storage

    def operation(
        self,
        signature: Signature,
        reads: Sequence[Operand],
        scalars: tuple[Any, ...],
        gives: Sequence[Variable],
        is_constant: bool,
    ) -> None:
        operands = list(map(self.storage, reads))
        with unobserved(is_constant):
            self.values[gives[0]] = recorder.record(signature, operands, scalars, written_by(signature))

    def call(self, function: Any, rule: Any, args: Any, options: Mapping[str, Any], results: Sequence[Seen]) -> None:
        for result, made in zip(results, ours_in([function(*mapped(args, self.array), **options)]), strict=True):
            self.values[result.operand] = dense(made.transpose(result.view.memory_order()))

    def custom(
        self, name: str, backward: Callable[..., Any], args: Sequence[Any], results: Sequence[Seen], several: bool
    ) -> None:
        given, made = list(map(self.array, args)), list(map(self.array, results))
        with lock:
            for observer in log.observers:
                observer.note_custom(name, backward, given, made, several)
