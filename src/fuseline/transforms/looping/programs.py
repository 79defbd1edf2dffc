"""Record the work of an iteration, and its backward pass, in a form that a device can repeat on its own.

Such a program counts its iterations in an array, and looks up the numbers that change in tables. The forward one pushes
what the backward one needs onto stacks: the state at the start of the iteration, or of a large array only the parts
that are read. The backward one does the iteration's work again from those under a tape, and has no rules of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any, TypeAlias

from fuseline.arrays.array import wrap
from fuseline.arrays.loop_variant import read_at, write_at
from fuseline.arrays.symbolic import ScalarTape
from fuseline.arrays.tracking import unobserved
from fuseline.arrays.writing import copied, record_map, zeros
from fuseline.config import Config, settings
from fuseline.errors import GradientError
from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.signature import Arg, Kind, Signature
from fuseline.graph.ir.values import build_graph
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import COPY
from fuseline.runtime.device import Device
from fuseline.runtime.launch.job import Job, run
from fuseline.runtime.launch.repetition import Repetition
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log import recorder
from fuseline.runtime.log.flush import flush_all
from fuseline.runtime.log.records import Site, log
from fuseline.runtime.log.scopes import call_at
from fuseline.runtime.memory.storage import Data, Storage
from fuseline.transforms.gradients.backward import propagate
from fuseline.transforms.gradients.sums import Sums
from fuseline.transforms.gradients.tape import Tape
from fuseline.transforms.looping.iteration import Iteration, NotRepeatable
from fuseline.transforms.looping.rules import Calls
from fuseline.transforms.tracing.moving import core_of
from fuseline.transforms.tracing.trace import start_recording
from fuseline.transforms.tracing.work import Cell, Operation, Test
from fuseline.transforms.transcript import dense, written_by

# A kind of input and its number: a place, a gradient, a table, a stack of saved values or of error flags, the counter.
Name: TypeAlias = tuple[str, Any]
COUNTER: Name = "counter", 0


@dataclass(eq=False)
class Program:
    device: Device
    entries: tuple[Entry, ...]
    sites: Sequence[Site | None]
    scalars: Sequence[Any]
    inputs: Mapping[Name, int]  # by name: the slot
    successors: Mapping[Name, int]  # of the inputs that an iteration changes
    constants: Mapping[int, Storage]
    shapes: Mapping[Name, View]
    tests: Sequence[Test]  # with the number of a stack of error flags in place of a slot

    def __post_init__(self) -> None:
        self._feedback = tuple((self.inputs[name], slot) for name, slot in self.successors.items())
        self._fixed = [(name, slot) for name, slot in self.inputs.items() if name not in self.successors]

    def run(self, given: Mapping[Name, Storage], times: int, config: Config) -> dict[Name, Storage]:
        """Gives the inputs that change, after so many iterations. It uses their data up.

        The caller holds the lock, and the log is empty.
        """
        changing, device = {name: given[name] for name in self.successors}, self.device
        fixed = {slot: given[name] for name, slot in self._fixed} | dict(self.constants)
        while times:
            inputs: Any = {slot: each.data for slot, each in fixed.items()}
            inputs |= {self.inputs[name]: each.data for name, each in changing.items()}
            changing = {name: Storage(None) for name in self.successors}
            made = {slot: changing[name] for name, slot in self.successors.items()}
            job = Job(
                self.entries,
                self.sites,
                self.scalars,
                inputs,
                dict(sorted((fixed | made).items())),
                frozenset(made),
                (),
            )
            job.stream_set, job.logged, job.replay = chosen_stream_set.get(), False, device.replays.get(self)
            job.repetition = repetition = Repetition(self._feedback, times)
            try:
                log.busy = True
                run(job, device, config, lambda: None)
            finally:
                log.busy = False
            if job.replay is not None and config.cache_graphs:
                device.replays[self] = job.replay
            recorder.evaluate(changing.values())  # which raises the error of any that found no room
            times -= repetition.done
        return changing


class _Builder:
    """Records an iteration on storages that have no values."""

    def __init__(self, iteration: Iteration, lengths: Mapping[str, int]) -> None:
        self.iteration, self._lengths = iteration, lengths
        self.inputs: dict[Name, Storage] = {}
        self.constants: list[Storage] = []
        self._cells: dict[Name, Any] = {}
        self.counter = self.given(COUNTER, View.dense((), dtypes.INT64))

    def given(self, name: Name, whole: View) -> Any:
        if name not in self.inputs:
            log.enter(self.inputs.setdefault(name, Storage(Data(whole, None))))
        return wrap(self.inputs[name], whole)

    def stack(self, name: Name, row: View) -> tuple[Storage, Any]:
        """With the offset of this iteration's row."""
        whole = View.dense((self._lengths[name[0]], row.size), row.dtype)
        return self.given(name, whole)._storage, self.counter * row.size

    def top(self, name: Name, row: View) -> Any:
        storage, offset = self.stack(name, row)
        return read_at(storage, row, offset)

    def push(self, name: Name, storage: Storage) -> None:
        stack, offset = self.stack(name, row := log.whole(storage))
        write_at(stack, row, offset, wrap(storage, row))

    def _with_tables(self, operation: Operation, operands: list[Storage]) -> tuple[Signature, tuple[Any, ...]]:
        """A number that changes becomes an operand. So does the flag of a write whose offset does."""
        signature, scalars = operation.entry[0], list(operation.scalars)
        if Cell not in map(type, scalars):
            return signature, operation.scalars
        args, kept, at = list(signature.args), [], int(signature.kind is Kind.WRITE)
        for number, arg in enumerate(args):
            if (
                arg.source is Kind.SCALAR
                and type(scalar := scalars.pop(0)) is not Cell
                and (number, at) != (2, at or -1)
            ):
                kept.append(scalar)
            elif arg.source is Kind.SCALAR:
                array = self._cell(scalar, arg.view.dtype)
                args[number] = Arg.array(array._view.broadcast(arg.view.shape))
                operands.insert(at, array._storage)
            at += args[number].source is Kind.INPUT
        return replace(signature, args=tuple(args)), tuple(kept)

    def _cell(self, scalar: Any, dtype: dtypes.DType) -> Any:
        if type(scalar) is not Cell:
            return record_map(COPY, [scalar], (dtype,), (), dtype)
        if (name := ("table", (scalar.number, dtype))) not in self._cells:
            self._cells[name] = self.top(name, View.dense((), dtype))
        return self._cells[name]

    def _with_parts(
        self,
        signature: Signature,
        operands: list[Storage],
        large: Collection[Storage],
        saved: Callable[[Storage], None],
    ) -> Signature:
        """What it reads of a large array is copied first, so that only that need be saved."""
        args, arrays = list(signature.args), [n for n, arg in enumerate(signature.args) if arg.source is Kind.INPUT]
        for place, number in enumerate(arrays, signature.kind is Kind.WRITE):
            if operands[place] in large and (signature.kind is not Kind.GATHER or number):
                core, seen = core_of(args[number].view)
                operands[place], args[number] = (
                    copied(wrap(operands[place], core), recorded=True)._storage,
                    Arg.array(seen),
                )
                saved(operands[place])
        return signature if args == list(signature.args) else replace(signature, args=tuple(args))

    def iterate(
        self, places: Sequence[Storage], saved: Callable[[Storage], None]
    ) -> tuple[list[Storage], list[Storage]]:
        """Gives the storage of each slot, and the next one of each place. `saved` hears of each part that is read."""
        iteration, storages, calls = self.iteration, list[Any](), Calls()
        work, large = iteration.work, {places[place] for place in iteration.large}
        for slot, operation in enumerate(work.operations):
            signature, *slots = operation.entry
            if signature.kind is Kind.INPUT:
                storages.append(places[work.given[slot]] if slot in work.given else Storage(work.constants[slot]))
                self.constants += storages[-1:] if slot in work.constants else []
                continue
            start, operands = len(log.records), [storages[each] for each in slots]
            signature, scalars = self._with_tables(operation, operands)
            signature = self._with_parts(signature, operands, large, saved)
            with unobserved(slot in work.stopped):
                storages.append(
                    call_at(operation.site, recorder.record, signature, operands, scalars, written_by(signature))
                )
            if signature.kind is Kind.GATHER and operands[0] in large:
                saved(storages[-1])
            if slot in work.marks:
                calls.add(work.marks[slot], storages[-1])
            log.records[start:] = [(*each[:3], operation.site) for each in log.records[start:]]
        made = list(work.made)
        return storages, [storages[made[n]] if is_made else places[n] for is_made, n in iteration.effects.successors]

    def finished(self, successors: dict[Name, Storage], step: int, checks: Sequence[tuple[Storage, Test]]) -> Program:
        """Without the inputs that those do not need. Each check comes with its error flag."""
        flags = list(dict.fromkeys(flag for flag, _ in checks))
        for number, flag in enumerate(flags):
            self.push(name := ("flags", number), flag)
            successors[name] = self.inputs[name]
        tests = [test._replace(error_flag=flags.index(flag)) for flag, test in checks]
        successors[COUNTER] = (self.counter + step)._storage
        assert log.tracer is not None and log.device is not None
        if log.tracer.refusal:
            raise NotRepeatable(log.tracer.refusal)
        entries, _, tables, sites = zip(*log.records, strict=True)
        graph = build_graph(entries)
        needed = graph.needed_by(graph.latest[storage.slot] for storage in successors.values())
        read = {value.entry for value in needed if value.kind is Kind.INPUT}
        inputs = {name: each.slot for name, each in self.inputs.items() if each.slot in read or name in successors}
        held = [*self.constants, *log.tracer.constants]
        if read.difference(inputs.values(), (storage.slot for storage in held)):
            raise NotRepeatable("its gradient reads an array that cannot be followed")
        return Program(
            log.device,
            entries,
            sites,
            list(chain.from_iterable(tables)),
            inputs,
            {name: storage.slot for name, storage in successors.items()},
            {storage.slot: Storage(storage.data) for storage in held if storage.slot in read},
            {name: entries[slot][0].out for name, slot in inputs.items()},
            tests,
        )


@contextmanager
def _building(iteration: Iteration, lengths: Mapping[str, int]) -> Iterator[_Builder]:
    """The caller holds the lock. Nothing that is recorded meanwhile runs."""
    with settings(iteration.config) as config:
        flush_all()
        try:
            tracer = start_recording(config, ScalarTape(()), config)
            tracer.flushed = _refuse_to_run  # type: ignore[method-assign]
            tracer.frame = sys._getframe(2)  # No handler of the program's is around this work.
            yield _Builder(iteration, lengths)
        finally:
            log.tracer = None  # before any call, in which Ctrl-C could leave a tracer that lets nothing run
            log.discard()
            log.trace(None)


def _refuse_to_run() -> None:
    raise NotRepeatable("its gradient reads a value")


def forward_program(iteration: Iteration, lengths: Mapping[str, int], wanted: Collection[Name]) -> Program:
    """`lengths` has the rows of each kind of stack, and `wanted` the stacks of saved values to fill."""
    with _building(iteration, lengths) as builder:
        places = [builder.given(("place", n), whole)._storage for n, whole in enumerate(iteration.wholes)]
        parts = (("saved", -number) for number in count(1))

        def save(name: Name, storage: Storage) -> None:
            if name in wanted:
                builder.push(name, storage)

        for place in iteration.state:
            save(("saved", place), places[place])
        storages, following = builder.iterate(places, lambda part: save(next(parts), part))
        checks = [(storages[test.error_flag], test) for test in iteration.work.tests if "flags" in lengths]
        stacks = {name: storage for name, storage in builder.inputs.items() if name[0] == "saved"}
        return builder.finished(stacks | {("place", place): following[place] for place in iteration.state}, 1, checks)


def dense_storage(total: Any, whole: View, taken: set[Storage]) -> Storage:
    """A storage that holds a gradient and nothing else, and is not one of those that are taken."""
    total = zeros(whole.shape, whole.dtype) if total is None else total
    is_unfit = total._storage in taken or log.whole(total._storage).dtype != whole.dtype
    taken.add(storage := dense(total, copy=is_unfit))
    return storage


def backward_program(iteration: Iteration, lengths: Mapping[str, int], idle: Collection[int]) -> Program:
    """It turns the gradient of each place after an iteration into that before it. Idle places have none after it."""
    tape, sums, wholes = Tape(), Sums(), iteration.wholes
    tracked = [place for place, is_tracked in enumerate(iteration.is_tracked) if is_tracked]
    with _building(iteration, lengths) as builder:
        saved_whole, parts = set(iteration.state) - iteration.large, (("saved", -number) for number in count(1))
        places = [
            (builder.top(("saved", n), whole) if n in saved_whole else builder.given(("place", n), whole))._storage
            for n, whole in enumerate(wholes)
        ]
        try:
            with tape.observing():
                starts = {place: tape.track(places[place]) for place in tracked}
                _, following = builder.iterate(places, lambda part: _restore(builder, next(parts), part))
                ends = {place: tape.node_of(following[place]) for place in tracked}
                tape.stop()
                for place, node in ends.items():
                    if node is None or node.refusal:
                        raise NotRepeatable("one of its arrays has no gradient")
                    gradient = builder.given(("gradient", place), wholes[place])
                    if place not in idle:
                        sums.add_whole(node, gradient, own=True)
                propagate(tape, sums)
        except GradientError as error:
            raise NotRepeatable(str(error)) from None
        taken = set[Storage]()
        gradients = {("gradient", n): dense_storage(sums.get(starts[n]), wholes[n], taken) for n in tracked}
        # The forward pass has checked every index, but a function's own rule may check more.
        checks = [(x.error_flag, Test(0, x.handler, None, x.place)) for x in log.checks if iteration.work.marks]
        return builder.finished(gradients, -1, checks)


def _restore(builder: _Builder, name: Name, part: Storage) -> None:
    """The tape has seen where the part came from, but its values now come from a stack."""
    part.slot = builder.top(name, log.whole(part))._storage.slot
