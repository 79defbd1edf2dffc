"""A plan bound to a device: its kernels loaded, and every argument but addresses and scalars filled in."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from fuseline.backends.protocol import Backend, Launch, Memory
from fuseline.codegen import templates
from fuseline.codegen.body import scratch_buffers
from fuseline.config import Config
from fuseline.graph.plan import Plan, Product
from fuseline.graph.spec import Spec
from fuseline.observe.counters import counters
from fuseline.runtime.kernels import KernelCache
from fuseline.runtime.memory import size_class

_Pick = Callable[[Sequence[Any]], Sequence[Any]]


def _picker(places: Sequence[int]) -> _Pick:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _scalar_picker(spec: Spec, places: Sequence[int]) -> _Pick:
    if all(dtype.kind != "c" for dtype in spec.scalars):
        return _picker(places)
    pairs = list(zip(places, spec.scalars, strict=True))
    return lambda table: [
        part
        for at, dtype in pairs
        for part in ((table[at].real, table[at].imag) if dtype.kind == "c" else (table[at],))
    ]


class Executable:
    def __init__(self, plan: Plan, backend: Backend, kernels: KernelCache, config: Config) -> None:
        self.plan = plan
        arrangements = [
            templates.arrange(step.work, step.sizes, backend.target) if isinstance(step.work, Spec) else None
            for step in plan.steps
        ]
        keys = [
            (s.work, a.schedule)
            for s, a in zip(plan.steps, arrangements, strict=True)
            if a and isinstance(s.work, Spec)
        ]
        programs = kernels.programs(keys, config)

        sizes, first_scratch = list(plan.block_sizes), len(plan.block_sizes)
        self._launches: list[tuple[Launch, _Pick, _Pick]] = []
        self._count = 0
        for step, arrangement in zip(plan.steps, arrangements, strict=True):
            if isinstance(step.work, Product):
                self._launches.append((backend.prepare_product(*step.work), _picker(step.blocks), _picker(())))
                self._count += 1
                continue
            assert arrangement is not None
            scratch = range(first_scratch, first_scratch + (scratch_buffers(step.work) if arrangement.partials else 0))
            sizes += [0] * (scratch.stop - len(sizes))
            for block in scratch:
                sizes[block] = max(sizes[block], 8 * arrangement.partials)
            program = programs[step.work, arrangement.schedule]
            launch = program.prepare(arrangement.groups, step.sizes + arrangement.extras)
            self._launches.append((launch, _picker((*step.blocks, *scratch)), _scalar_picker(step.work, step.scalars)))
            self._count += len(arrangement.groups)
        inputs = dict(plan.inputs)
        self.blocks = len(sizes)
        self.fresh = [(block, size_class(size)) for block, size in enumerate(sizes) if block not in inputs]

    def run(self, blocks: Sequence[Memory], scalars: Sequence[Any]) -> None:
        counters.launches += self._count
        for launch, pick_blocks, pick_scalars in self._launches:
            launch(pick_blocks(blocks), pick_scalars(scalars))
