"""Give a log its plan without the planner, if earlier logs have differed from it only in their sizes.

Once a skeleton keeps coming back, it is planned with symbolic sizes. That gives a *variant*: a draft, and a tape that
checks all that the planner relied on and works out the draft's figures. If the tape's guards hold for a later log, the
planner would have taken the same path, so the plan is exactly the planner's, whatever has run before.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.sizes import SizeTape
from fuseline.graph.ir.skeleton import Skeleton
from fuseline.graph.ir.tape import Tape
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View, views_apart
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.plan import Draft, Figures, Options, Plan, draft_plan, finish_plan, make_plan

_MAX_SKELETONS = 128
_MAX_VARIANTS = 32  # of one skeleton
_MAX_ENTRIES = 1 << 16  # over all skeletons and variants


class _Variant(NamedTuple):
    draft: Draft
    tape: Tape
    views: list[tuple[list[int], DType]]  # the cells of an offset, a shape and strides
    sizes: list[list[int]]  # cells

    def figures(self, numbers: Sequence[int]) -> Figures | None:
        try:
            at = self.tape.play(numbers).__getitem__
        except ArithmeticError:
            return None
        views = [View.flat(list(map(at, cells)), dtype) for cells, dtype in self.views]
        return Figures(views, [tuple(map(at, cells)) for cells in self.sizes])


def _variant(skeleton: Skeleton, numbers: Sequence[int], target: Target, options: Options) -> _Variant:
    symbolic = SizeTape(numbers)
    with views_apart():
        draft, (views, sizes) = draft_plan(
            skeleton.entries(symbolic), skeleton.reachable, skeleton.wanted, target, options
        )
    tape, cells = symbolic.finished([*(view.numbers for view in views), *sizes])
    return _Variant(draft, tape, [(own, v.dtype) for own, v in zip(cells, views, strict=False)], cells[len(views) :])


@dataclass(eq=False)
class _Family:
    """The logs that have one skeleton."""

    length: int
    variants: list[_Variant] = field(default_factory=list)  # most recently used first
    hits: int = 0
    misses: int = 0
    traced: int = 0
    has_stencils: bool = False  # at the last miss; their tiles are chosen for each size

    @property
    def weight(self) -> int:
        return self.length * (1 + len(self.variants))

    @property
    def is_worth_tracing(self) -> bool:
        """A trace takes as long as 1.5 plans. With no hits to pay for more, misses 3, 5, 9, 17 and so on get one."""
        return self.traced < self.hits + (self.misses - 1).bit_length() - 1 and not self.has_stencils


class Planner:
    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}  # least recently used first

    def plan(
        self,
        entries: Sequence[Entry],
        reachable: tuple[int, ...],
        wanted: frozenset[int],
        target: Target,
        options: Options,
    ) -> tuple[Plan, bool]:
        """What `make_plan` gives, and whether a variant served."""
        skeleton, numbers, places = Skeleton.of(entries, reachable, wanted)
        family = self._families.pop(key := (skeleton, target, options), None) or _Family(len(entries))
        self._families[key] = family
        for place, variant in enumerate(family.variants):
            if figures := variant.figures(numbers):
                family.variants.insert(0, family.variants.pop(place))
                family.hits += 1
                return finish_plan(variant.draft, figures, entries, places), True
        family.misses += 1
        if family.is_worth_tracing:
            family.traced += 1
            variant = _variant(skeleton, numbers, target, options)
            family.variants = [variant, *family.variants[: _MAX_VARIANTS - 1]]
            figures = variant.figures(numbers)
            assert figures, "a tape's guards hold for the numbers that it was made with"
            plan = finish_plan(variant.draft, figures, entries, places)
        else:
            plan = make_plan(entries, reachable, wanted, target, options)
        family.has_stencils = plan.has_stencils
        self._trim()
        return plan, False

    def _trim(self) -> None:
        weight = sum(family.weight for family in self._families.values())
        while len(self._families) > _MAX_SKELETONS or weight > _MAX_ENTRIES:
            weight -= self._families.pop(next(iter(self._families))).weight
