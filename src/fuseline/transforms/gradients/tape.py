"""The gradient tape follows the operations that depend on some inputs, and saves what their gradients will need.

A node is one version of a storage, so views and writes need no rules of their own. A value that a step saves is copied
just before anything writes to it.

A tape belongs to one thread, but it sees the operations of all. Another thread can reach most nodes only if the
function hands them over, so its work on those is part of the gradient. A model's parameters are public: any thread may
use and read them. What another thread makes from them alone saves nothing, and gets a public node that refuses, in
case the function does use it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fuseline.arrays.array import Lazy
from fuseline.arrays.kinds import SCALARS
from fuseline.errors import GradientError
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.runtime.log.records import Site, SourceLine, caller, log
from fuseline.runtime.memory.sharing import change_kind
from fuseline.runtime.memory.storage import Storage, Tracked, epochs
from fuseline.transforms.gradients.derivatives import needs_values
from fuseline.transforms.observer import Observer, Saved

_ELSEWHERE = (
    "the result depends on what another thread made from a model's parameters, which has no gradient",
    "Make it in the thread that takes the gradient, or put stop_gradient around it",
)


@dataclass(eq=False, slots=True)
class Node:
    whole: View
    refusal: str = ""  # why no gradient can pass it
    advice: str = "Wrap it with custom_gradient, or put stop_gradient around it"
    public: bool = False  # Other threads may read it.


class Operation(NamedTuple):
    """For a write, the first of the operands is the target."""

    signature: Signature
    sources: tuple[Node | None, ...]
    saved: tuple[Saved | None, ...]  # the operands, and then the result
    scalars: tuple[Any, ...]
    node: Node
    site: Site


class Argument(NamedTuple):
    saved: Saved
    view: View
    scalar: bool
    node: Node | None


class Custom(NamedTuple):
    name: str
    backward: Callable[..., Any]
    args: tuple[Any, ...]  # with an Argument for each array
    results: tuple[Argument, ...]
    several: bool
    site: Site


class Repeated(NamedTuple):
    """Iterations of a loop. Their backward pass takes the gradients so far."""

    backward: Callable[[Any], None]
    site: Site


def is_inexact(view: View) -> bool:
    return dtypes.kind(view.dtype) in "fc"


def is_bits(view: View, whole: View) -> bool:
    """Whether the view reinterprets a storage, other than between complex numbers and their parts."""
    if view.dtype == whole.dtype:
        return False
    return dtypes.component(view.dtype) != dtypes.component(whole.dtype) or whole.nbytes % view.dtype.itemsize != 0


def differentiating() -> bool:
    """Whether this thread is taking a gradient, or mapping over a batch."""
    return bool(log.tapes)


class Tape(Observer):
    """Its callers hold the lock."""

    def __init__(self) -> None:
        super().__init__()
        self._stopped = False
        self.read_elsewhere = False  # whether another thread has read a public value
        self.on_custom: Callable[..., None] | None = None  # while a loop's iteration is recorded
        self.steps: list[Operation | Custom | Repeated] = []
        self._nodes: WeakKeyDictionary[Storage, Node] = WeakKeyDictionary()

    def node_of(self, storage: Storage) -> Node | None:
        return self._nodes.get(storage)

    def _is_own_work(self, sources: Iterable[Node | None]) -> bool:
        """Whether what this thread does with these nodes is part of the gradient."""
        return self.is_mine() or any(node and not node.public for node in sources)

    def differentiates(self, storage: Storage) -> bool:
        return (node := self.node_of(storage)) is not None and self._is_own_work([node])

    def needs_in_log(self, storage: Storage) -> bool:
        """Whether a gradient may pass it, so that no library may share its memory."""
        return (node := self.node_of(storage)) is not None and not node.refusal

    def note_read(self, storage: Storage) -> None:
        self.read_elsewhere = True

    def note_elsewhere(self, made: Storage) -> None:
        """Another thread has made it from public values, or written them to it."""
        if not self._stopped:
            self._follow(made, Node(log.whole(made), *_ELSEWHERE, public=True))

    def _follow(self, storage: Storage, node: Node) -> Node:
        self._nodes[storage] = node
        change_kind(storage, Storage, Tracked)
        epochs.end()
        return node

    def track(self, storage: Storage, refusal: str = "") -> Node:
        if type(storage) not in (Storage, Tracked):
            where = SourceLine.at(caller())
            raise GradientError(f"a differentiated value is written to memory that others can read, at {where}")
        return self._follow(storage, Node(log.whole(storage), refusal))

    def forget(self, storage: Storage) -> None:
        del self._nodes[storage]
        if not log.followers(storage):
            change_kind(storage, Tracked, Storage)

    def stop(self) -> None:
        """Follow nothing more. What was saved is still looked after."""
        self._stopped = True
        for storage in list(self._nodes):
            self.forget(storage)

    def note(self, signature: Signature, operands: Sequence[Storage], scalars: tuple[Any, ...], made: Storage) -> None:
        """An operation has just been recorded. `made` is its result, or a target of its writes."""
        sources = tuple(map(self._nodes.get, operands))
        if not any(sources) or signature.kind is Kind.BLANK:
            return
        views = signature.views()
        site, pairs = caller(), [(node, view) for node, view in zip(sources, views, strict=True) if node]
        whole, as_bits = log.whole(made), any(is_bits(view, node.whole) for node, view in pairs)
        as_bits |= signature.kind is Kind.WRITE and is_bits(signature.out, whole)
        # An integer has a node only if it may hold a float's bits, which could become a float again.
        bits = [node.refusal for node, _ in pairs if not is_inexact(node.whole)]
        if whole.dtype == bool or not (as_bits or bits or is_inexact(whole)):
            return
        if not self._is_own_work(sources):
            self.note_elsewhere(made)
        elif signature.call is not None:
            self.track(made, f"{signature.call.name.strip('_')} at {SourceLine.at(site)} has no gradient")
        elif as_bits:
            where = f"{signature.op.name} at {SourceLine.at(site)}"
            self.track(made, f"{where} works on reinterpreted bits, which have no gradient")
        elif not is_inexact(whole):
            self.track(made, bits[0])
        elif len(bits) < len(pairs):
            sources = tuple(node if node and is_inexact(node.whole) else None for node in sources)
            wanted = needs_values(signature, len(operands))
            node = self.track(made)
            saved = tuple(self.save(x) if want else None for x, want in zip([*operands, made], wanted, strict=True))
            self.steps.append(Operation(signature, sources, saved, scalars, node, site))

    def note_custom(
        self, name: str, backward: Callable[..., Any], args: Sequence[Any], results: Sequence[Lazy], several: bool
    ) -> None:
        def argument(array: Lazy, node: Node | None) -> Argument:
            return Argument(self.save(array._storage), array._view, type(array) in SCALARS, node)

        nodes = [self.node_of(x._storage) if isinstance(x, Lazy) and is_inexact(x._view) else None for x in args]
        if any(nodes) and not self._is_own_work(nodes):
            for result in [result for result in results if is_inexact(result._view)]:
                self.note_elsewhere(result._storage)
        elif any(nodes):
            given = tuple(argument(x, node) if isinstance(x, Lazy) else x for x, node in zip(args, nodes, strict=True))
            made = tuple(argument(x, self.track(x._storage) if is_inexact(x._view) else None) for x in results)
            self.steps.append(Custom(name, backward, given, made, several, caller()))
            if self.on_custom is not None:
                self.on_custom(name, backward, args, results, several)
