"""A plan bound to a device: its kernels loaded, and every argument but addresses and scalars filled in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from fuseline.backends.protocol import Backend, Event, Launch, Memory
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.templates.arrangement import Arrangement
from fuseline.codegen.templates.choice import KernelKey
from fuseline.config import Config
from fuseline.errors import CompileError, DeviceError
from fuseline.graph.ir.calls import Call
from fuseline.graph.passes.products import is_generated
from fuseline.graph.passes.spec import Spec
from fuseline.graph.passes.streams import place_steps
from fuseline.graph.plan import Plan, Product, Step
from fuseline.runtime.launch.kernels import Blame, KernelCache, here, refusal
from fuseline.runtime.launch.streams import StreamOrder
from fuseline.runtime.memory.pool import size_class

Pick = Callable[[Any], Sequence[Any]]
PickedLaunch = tuple[Launch, Pick, Pick]  # a step's launch, and what picks its blocks and its scalars
Calls = Sequence[PickedLaunch]
_WORTH_A_GRAPH = 4  # launches
_LARGEST_ARENA = 64 << 20  # a plan with more temporaries than this is not bound by its launches


def picker(places: Sequence[int]) -> Pick:
    """From a sequence or a dict."""
    if len(places) > 1:
        return itemgetter(*places)
    return (lambda table: (table[places[0]],)) if places else lambda table: ()


def _from_sequence(places: Sequence[int]) -> Pick:
    """It makes no call of Python's."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(*[places[0], places[0] + 1] if places else [0]))


def _scalar_picker(step: Step) -> Pick:
    if not isinstance(step.work, Spec) or all(dtype.kind != "c" for dtype in step.work.scalars):
        return _from_sequence(step.scalars)
    pairs = [(at, dtype.kind == "c") for at, dtype in zip(step.scalars, step.work.scalars, strict=True)]
    return lambda table: [x for at, both in pairs for x in ((table[at].real, table[at].imag) if both else (table[at],))]


class Prepared(NamedTuple):
    launch: Launch
    scratch: tuple[int, ...]  # bytes of each buffer that follows the step's own
    launches: int
    library: bool = False  # a graph cannot give it new arguments
    capturable: bool = True


class Code(Protocol):
    """A user's kernel with its launch shape, or a library's routine, as a Call holds it."""

    def prepare(self, sizes: tuple[int, ...], kernels: KernelCache, config: Config) -> Prepared | UnsupportedByDevice:
        """It has been prepared for this device before it was recorded, so only the CPU's can be new here."""

    def source(self, kernels: KernelCache, config: Config) -> str: ...


def prepare_all(
    work: Sequence[tuple[Spec | Product | Call, tuple[int, ...]]],
    kernels: KernelCache,
    config: Config,
    blame: Blame = here,
) -> list[Prepared | UnsupportedByDevice]:
    """For each piece of work and its sizes. `blame` takes its place. Whatever must be compiled is compiled together."""
    backend = kernels.backend
    found: dict[int, Prepared | UnsupportedByDevice] = {}
    for number, (what, sizes) in enumerate(work):
        if isinstance(what, Call):
            is_left = what.for_cpu and not backend.host_memory
            found[number] = UnsupportedByDevice("float64") if is_left else what.code.prepare(sizes, kernels, config)
        elif isinstance(what, Product) and not is_generated(what.left, what.right, backend.target):
            with contextlib.suppress(UnsupportedByDevice):  # The template has every dtype.
                launch, workspace = backend.prepare_product(what)
                found[number] = Prepared(launch, (workspace,) * bool(workspace), 1, library=True)
    # A plan's equal specs are one object, so the layers of a network share the choice, and a spec is seldom hashed.
    alike: dict[object, tuple[list[int], KernelKey, Arrangement]] = {}
    for number, (what, sizes) in enumerate(work):
        if number not in found and not isinstance(what, Call):
            if (same := (id(what), sizes) if isinstance(what, Spec) else what) not in alike:
                alike[same] = [], *kernels.arranged(what, sizes, config)
            alike[same][0].append(number)
    places = {key: numbers[0] for numbers, key, _ in reversed(alike.values())}
    programs = kernels.programs(reversed(places), config, lambda key: blame(places[key]))
    for numbers, key, (_, groups, extras, scratch) in alike.values():
        program = programs[key]
        for number in numbers:
            found[number] = (
                program
                if isinstance(program, UnsupportedByDevice)
                else Prepared(program.prepare(groups, work[number][1] + extras), scratch, len(groups))
            )
    return [found[number] for number in range(len(work))]


def prepare_each(
    work: Sequence[tuple[Spec | Product | Call, tuple[int, ...]]], kernels: KernelCache, config: Config
) -> list[Prepared]:
    """The same, for work that the device is known to have."""
    prepared = [found for found in prepare_all(work, kernels, config) if isinstance(found, Prepared)]
    assert len(prepared) == len(work)
    return prepared


def _lack_for_blocks(
    classes: list[int], step: Step, prepared: Prepared, backend: Backend
) -> UnsupportedByDevice | None:
    """This is found before the first launch, while the CPU can still take the step."""
    scratch = dict(enumerate(prepared.scratch, len(classes)))
    sizes = {block: classes[block] for block in step.blocks} | scratch
    if not backend.target.takes(list(sizes.values())):
        return UnsupportedByDevice("room in one kernel for arrays this large")
    try:
        backend.compile_for(prepared.launch, blocks := [*step.blocks, *scratch], [sizes[block] for block in blocks])
    except CompileError as error:
        return refusal(error)
    return None


class Executable:
    def __init__(
        self,
        plan: Plan,
        kernels: KernelCache,
        host: Callable[[], KernelCache],
        config: Config,
        streams: int,
        blame: Blame,
    ) -> None:
        self.plan = plan
        work = [(step.work, step.sizes) for step in plan.steps]
        found = dict(enumerate(prepare_all(work, kernels, config, blame)))
        self.lacks: dict[int, str] = {}  # by step: why the CPU takes it over
        classes, backend = list(map(size_class, plan.block_sizes)), kernels.backend
        for number, (step, own) in enumerate(zip(plan.steps, found.values(), strict=True)):
            lack = own if isinstance(own, UnsupportedByDevice) else _lack_for_blocks(classes, step, own, backend)
            if lack is not None:
                self.lacks[number] = str(lack)
        if self.lacks:
            found.update(zip(self.lacks, prepare_each([work[n] for n in self.lacks], host(), config), strict=True))
        self.prepared = [own for own in found.values() if isinstance(own, Prepared)]

        accesses = [([read.block for read in s.reads], [write.block for write in s.writes]) for s in plan.steps]
        self.placements = place_steps(accesses, streams)
        self._awaited = {other for placement in self.placements for other in placement.after}
        self.streams = 1 + max((placement.stream for placement in self.placements), default=0)
        sizes, scratch = list(plan.block_sizes), dict[tuple[int, int], int]()  # each stream has its own
        self.calls: list[PickedLaunch] = []
        self.refused = -1  # the step whose launch last raised
        self.library_blocks: set[int] = set()
        self.users: dict[int, list[int]] = {}  # by block: the steps that take it
        for step, prepared, placement in zip(plan.steps, self.prepared, self.placements, strict=True):
            blocks = list(step.blocks)
            for place, nbytes in enumerate(prepared.scratch):
                blocks.append(scratch.setdefault((placement.stream, place), len(sizes)))
                sizes[blocks[-1] : blocks[-1] + 1] = [max(nbytes, *sizes[blocks[-1] : blocks[-1] + 1], 0)]
            for block in blocks:
                self.users.setdefault(block, []).append(len(self.calls))
            self.calls.append((prepared.launch, picker(blocks), _scalar_picker(step)))
            self.library_blocks.update(blocks if prepared.library else ())
        inputs = dict(plan.inputs)
        self.blocks, self.launches = len(sizes), sum(prepared.launches for prepared in self.prepared)
        self.in_order = picker(range(self.blocks))
        self.capturable = not config.debug and all(prepared.capturable for prepared in self.prepared)
        classes += map(size_class, sizes[len(classes) :])
        self.fresh = [(block, size) for block, size in enumerate(classes) if block not in inputs]
        temporaries = {block: size for block, size in self.fresh if block not in plan.lasting}
        self.in_arena = frozenset(temporaries if sum(temporaries.values()) <= _LARGEST_ARENA else ())  # as a graph
        self.is_short = self.launches < _WORTH_A_GRAPH
        self.footprint = sum(classes)

    def issue(
        self,
        blocks: Sequence[Memory],
        scalars: Sequence[Any],
        order: StreamOrder,
        spread: bool,
        calls: Calls | None = None,
    ) -> None:
        """Launch every step, on the main stream or spread over streams that fork from it and join it."""
        steps = iter(calls or self.calls)
        try:
            if spread and self.streams > 1:
                return self._spread(steps, blocks, scalars, order)
            for launch, pick_blocks, pick_scalars in steps:
                launch(pick_blocks(blocks), pick_scalars(scalars), order.main)
        except DeviceError:
            self.refused = len(self.calls) - len(list(steps)) - 1
            raise

    def _spread(
        self, steps: Iterator[PickedLaunch], blocks: Sequence[Memory], scalars: Sequence[Any], order: StreamOrder
    ) -> None:
        backend, streams = order.backend, [order.compute(number) for number in range(self.streams)]
        start, events = backend.record(order.main), dict[int, Event]()
        for stream in streams[1:]:
            backend.wait(stream, start)
        try:
            for step, ((launch, pick_blocks, pick_scalars), placement) in enumerate(
                zip(steps, self.placements, strict=True)
            ):
                stream = streams[placement.stream]
                for other in placement.after:
                    backend.wait(stream, events[other])
                launch(pick_blocks(blocks), pick_scalars(scalars), stream)
                if step in self._awaited:
                    events[step] = backend.record(stream)
        finally:
            for stream in streams[1:]:
                backend.wait(order.main, backend.record(stream))
