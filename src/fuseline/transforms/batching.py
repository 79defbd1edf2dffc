"""Record a transcript of one example's work again for a whole batch.

The batch of a variable is one storage that has the examples' storages end to end. So each view gets a first axis whose
stride is the size of one of those, or 0 for a constant, and each kind of entry keeps its meaning.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, wrap
from fuseline.arrays.containers import mapped, ours_in
from fuseline.arrays.tracking import unobserved
from fuseline.arrays.writing import assign, blank, copied, in_c_order
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.view import View
from fuseline.numpy.core.products import product
from fuseline.runtime.log import recorder
from fuseline.transforms.transcript import Constant, Operand, Repeat, Seen, Variable, dense, written_by


def _stride(operand: Operand, view: View) -> int:
    return operand.whole.nbytes // view.dtype.itemsize if isinstance(operand, Variable) else 0


def _lifted(view: View, count: int, stride: int) -> View:
    return View.of(view.offset, (count, *view.shape), (stride, *view.strides), view.dtype)


@functools.lru_cache(maxsize=4096)
def _for_batch(signature: Signature, count: int, strides: tuple[int, ...]) -> Signature:
    """`strides` has one for each storage. The first of a write's is its target."""
    arrays = iter(strides)
    out = _lifted(signature.out, count, next(arrays) if signature.kind is Kind.WRITE else signature.out.size)
    args = [
        arg.seen(_lifted(arg.view, count, next(arrays) if arg.source is Kind.INPUT else 0)) for arg in signature.args
    ]
    axes, boxes = [axis + 1 for axis in signature.axes], [((0, count), *box) for box in signature.boxes]
    return replace(signature, out=out, result=out, args=tuple(args), axes=tuple(axes), boxes=tuple(boxes))


def _products(a: Any, b: Any) -> Any:
    """Both are (examples, batch, rows, columns). A matrix that all share is multiplied once, by all the others."""
    if a.shape[3] == 1:  # as in each example's gradient of a weight
        return a * b
    if not any(b._view.strides[:2]):
        return product(a, b[0, 0])
    if not any(a._view.strides[:2]):
        return product(b.mT, a[0, 0].T).mT
    return product(a, b)


def _first_error(handler: Callable[[Any], Any], values: Any, line: object) -> Any:
    return next(filter(None, map(handler, values)), None)


class Batch(Repeat):
    """`mapping(function, axes)` is `vmap`, for the gradient functions of the program."""

    def __init__(self, count: int, inputs: Mapping[Variable, Lazy], mapping: Callable[..., Any]) -> None:
        super().__init__()
        self.values = {variable: in_c_order(batch)._storage for variable, batch in inputs.items()}
        self._count, self._mapping = count, mapping
        self._blank: set[Variable] = set()  # that nothing has written to yet

    def seen(self, operand: Operand, view: View) -> Any:
        """With a first axis for the examples, even if they all share it."""
        return wrap(self.storage(operand), _lifted(view, self._count, _stride(operand, view)))

    def array(self, seen: Any) -> Any:
        if type(seen) is Seen and isinstance(seen.operand, Variable):
            return self.seen(seen.operand, seen.view)
        return super().array(seen)

    def begin(self, variable: Variable, constant: Constant) -> None:
        self.values[variable] = dense(self.seen(constant, constant.whole))

    def operation(
        self,
        signature: Signature,
        reads: Sequence[Operand],
        scalars: tuple[Any, ...],
        gives: Sequence[Variable],
        is_constant: bool,
    ) -> None:
        operands, views = list(map(self.storage, reads)), signature.views()
        if signature.kind is Kind.BLANK:
            beside = [self.seen(x, x.whole) for x in reads]
            self.values[gives[0]] = blank(beside, (self._count, *signature.out.shape), signature.out.dtype)._storage
            return self._blank.add(gives[0])
        if signature.kind is Kind.CALL:
            self._launch_in_turn(signature, reads, scalars, gives)
        elif signature.kind is Kind.PRODUCT:
            self.values[gives[0]] = dense(_products(*map(self.seen, reads, views)))
        else:
            found = _for_batch(signature, self._count, tuple(map(_stride, reads, views)))
            with unobserved(is_constant):
                self.values[gives[0]] = recorder.record(found, operands, scalars, written_by(signature))
        return self._blank.difference_update(gives)

    def _launch_in_turn(
        self, signature: Signature, reads: Sequence[Operand], scalars: tuple[Any, ...], gives: Sequence[Variable]
    ) -> None:
        """A kernel takes whole storages, so each example's is copied out, and back if it is written to."""
        batches = {x: self.seen(x, x.whole) for x in reads if isinstance(x, Variable)}
        for number in range(self._count):
            own = {
                x: blank([batch], x.whole.shape, x.whole.dtype) if x in self._blank else example_of(batch, number)
                for x, batch in batches.items()
            }
            operands = [own[x]._storage if isinstance(x, Variable) else self.storage(x) for x in reads]
            recorder.record_call(signature, operands, scalars)
            for x in dict.fromkeys(gives):
                assign(batches[x][number, ...], own[x])

    def call(self, function: Any, rule: Any, args: Any, options: Mapping[str, Any], results: Sequence[Seen]) -> None:
        given = mapped(args, lambda x: self.seen(x.operand, x.view) if type(x) is Seen else x)
        try:
            made = list(ours_in([rule(function, *given, **options)]))
        except NeedsHost:
            examples = (
                mapped(given, lambda x, number=number: x[number, ...] if isinstance(x, Lazy) else x)  # type: ignore[misc]
                for number in range(self._count)
            )
            each = [list(ours_in([function(*example, **options)])) for example in examples]
            made = [xp.stack(parts) for parts in zip(*each, strict=True)]
        for result, batch in zip(results, made, strict=True):
            order = (0, *(axis + 1 for axis in result.view.memory_order()))
            self.values[result.operand] = dense(batch.transpose(order))

    def check(self, flag: Operand, handler: Callable[[Any], Any], poisoned: Variable | None) -> None:
        """The values that pass a test lie in one range, so the host need only see the extremes."""
        storage = None if poisoned is None else self.values.get(poisoned)
        flags = self.seen(flag, flag.whole)
        flags = xp.stack([flags.max(), flags.min()]) if flag.whole.size == 1 else in_c_order(flags)
        recorder.watch(flags._storage, functools.partial(_first_error, handler), storage)

    def custom(
        self, name: str, backward: Callable[..., Any], args: Sequence[Any], results: Sequence[Seen], several: bool
    ) -> None:
        axes = [0 if type(x) is Seen and isinstance(x.operand, Variable) else None for x in args]
        # A subclass of `partial` may say how it is to be called.
        kind = type(backward) if isinstance(backward, functools.partial) else functools.partial
        rule = kind(_gradients, self._mapping(backward, (0, 0, *axes)), axes)
        super().custom(name, rule, args, results, several)


def _gradients(backward: Callable[..., Any], axes: Sequence[int | None], *args: Any) -> tuple[Any, ...]:
    """The gradient of what all examples share is the sum of theirs."""
    found = backward(*args)
    found, shared = found if type(found) is tuple else (found,), {n for n, axis in enumerate(axes) if axis is None}
    return tuple(g.sum(0) if place in shared and g is not None else g for place, g in enumerate(found))


def example_of(batch: Lazy, number: int, recorded: bool = True) -> Any:
    """A copy in C order."""
    return copied(batch[number, ...], order=tuple(range(batch.ndim - 1)), recorded=recorded)
