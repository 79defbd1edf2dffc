"""One run of a region: its state block, and the exchange of variables with Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from fuseline.arrays.array import ndarray
from fuseline.arrays.costs import reports_float_errors
from fuseline.arrays.host import shared, traced_back
from fuseline.codegen.printers.llvm_objects import DATA
from fuseline.guards import Slot
from fuseline.interop.tiers import tier
from fuseline.loops.model.code import Given
from fuseline.loops.model.values import MISSING
from fuseline.loops.walk.boxing import SESSION

_MOST_BOXES = 4096
_NATIVE = ctypes.PYFUNCTYPE(None, ctypes.c_int64)
_RELEASE = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


class Readers(dict[int, Callable[["Session"], Any]]):
    """By tag: a function that gives a variable's value. Each is compiled when it is first wanted."""

    def __init__(self, slot: int, texts: dict[int, str]) -> None:
        self.slot, self._texts = slot, texts

    def __missing__(self, tag: int) -> Callable[[Session], Any]:
        return self.setdefault(tag, eval(f"lambda {SESSION}: {self._texts[tag]}"))


class Visible(NamedTuple):
    """A variable that other code can see."""

    slot: Slot
    holder: int  # in the guard's result
    reader: int
    dirty: int  # the word that says whether native code has assigned it


class Layout(NamedTuple):
    """What a region's sessions have in common."""

    roots: int
    words: Any  # of the state block, as they are on entry
    slots: dict[str, int]  # of the words that have names
    constants: Sequence[Any]
    readers: Sequence[Readers]
    visible: Sequence[Visible]
    probe: Callable[..., Any]  # from the guard's arguments to every object that the guard reads


class Session:
    def __init__(self, layout: Layout, region: int, release: int) -> None:
        """With the addresses of the region's two functions."""
        self.layout, self.constants, count = layout, layout.constants, len(layout.words)
        self._block = block = (ctypes.c_int64 * (layout.roots + count))()
        self.address = ctypes.addressof(block) + 8 * layout.roots
        self._bytes = memoryview(block).cast("B")[8 * layout.roots :]
        self.ints, self.floats = self._bytes.cast("q"), self._bytes.cast("d")
        self.roots = (ctypes.py_object * layout.roots).from_buffer(block)
        self.objects = (ctypes.py_object * count).from_buffer(block, 8 * layout.roots)
        self._bytes[:], self._found_slot = bytes(layout.words), layout.slots["found"]
        self.ints[layout.slots["session"]] = id(self)
        self._start, word = bytes(self._bytes), ctypes.c_int64
        self.run = partial(_NATIVE(region), word(self.address))
        self._release = partial(_RELEASE(release), word(ctypes.addressof(block)), word(layout.roots))
        self.area_bytes = ctypes.sizeof(block) + 128  # which keeps each off the next one's cache lines
        self._areas: Any = None
        self.found: Any = None
        self._arguments: Any = None
        self._known: Any = None
        self._held: list[Any] = []  # what the visible variables had when Python last saw them
        self._layouts: list[Any] = []
        self._boxes: dict[Any, ref[Any]] = {}  # the arrays that the program has been given, which keep their identity

    def begin(self, start: tuple[Any, ...], guarded: tuple[Any, Any], given: Sequence[tuple[int, Given]]) -> None:
        """`start` has the globals, and then the guard's arguments."""
        self._bytes[:], self._arguments, (found, self._known) = self._start, start, guarded
        self.found, self.ints[self._found_slot] = found, id(found)
        if visible := self.layout.visible:
            self._held = [slot.get(found[holder]) for slot, holder, _, _ in visible]
        for word, each in given:
            self.ints[word] = each.number(self)

    def areas(self, count: int) -> int:
        """The address of the first of some more state blocks, for tasks."""
        if self._areas is None:
            self._areas = ctypes.create_string_buffer(count * self.area_bytes)
        return ctypes.addressof(self._areas) + 8 * self.layout.roots

    def end(self) -> None:
        self._release()
        self._arguments = self.found = self._known = None
        if self._held or self._boxes:
            self._held, self._boxes = [], {}

    def read(self, number: int) -> Any:
        """A variable, or MISSING if native code has not set it."""
        readers = self.layout.readers[number]
        return readers[tag](self) if (tag := self.ints[readers.slot]) else MISSING

    def assigned(self) -> list[tuple[int, Any]]:
        """The place and the value of each visible variable that other code has yet to see."""
        return [(place, self.read(x.reader)) for place, x in enumerate(self.layout.visible) if self.ints[x.dirty]]

    def array(self, owner: Any, layout: tuple[Any, ...] | None, finish: Callable[[Any], Any] | None = None) -> Any:
        """The same object each time, for as long as the program holds it. With no layout it is the whole owner."""
        if not layout and (owner.base is not None or not (finish or self._boxes)):
            return finish(owner) if finish else owner  # What was lent is traced back, and its id may be used again.
        known = self._boxes.get(key := (*layout, owner.flags.writeable) if layout else id(owner))
        if known is not None and (found := known()) is not None and (not layout or found.shape == layout[1]):
            return found
        found = self.view(owner, *layout) if layout else owner
        if (found := finish(found) if finish else found) is not owner:
            if len(self._boxes) >= _MOST_BOXES:
                self._boxes = {
                    key: box for key, box in list(self._boxes.items())[-_MOST_BOXES // 2 :] if box() is not None
                }
            self._boxes[key] = ref(found)
        return found

    @staticmethod
    def view(owner: Any, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        """Its base is the array that owns the memory, or that was lent it, as with any of NumPy's views."""
        base = owner.base if type(owner.base) is np.ndarray else owner
        start, steps = ctypes.c_int64.from_address(id(base) + DATA).value, [step * dtype.itemsize for step in strides]
        if 0 in shape:
            address, steps = start, [0] * len(shape)
        if not base.flags.forc:
            interface = {"data": (address, not owner.flags.writeable), "shape": shape, "strides": tuple(steps)}
            holder = SimpleNamespace(owner=owner, __array_interface__=interface | {"typestr": dtype.str, "version": 3})
            return np.asarray(holder)
        view = np.ndarray(shape, dtype, base.reshape(-1, order="A"), address - start, steps)
        if not owner.flags.writeable:
            view.flags.writeable = False
        return view

    @staticmethod
    def as_given(real: Any) -> Any:
        return real if not tier.has_arrays or real.base is None or (ours := traced_back(real)) is None else ours

    @staticmethod
    def as_ours(real: Any) -> Any:
        return shared(real) if tier.records else real

    errstate = np.errstate

    def _note_changes(self) -> None:
        now = self.layout.probe(*self._arguments[1:])
        if type(now) is int or type(self._known) is int or not all(map(is_, now, self._known)):
            self.ints[self.layout.slots["stale"]] = 1

    def _array_layouts(self) -> list[Any]:
        known = () if type(self._known) is int else self._known
        ours = [(x.shape, x._writeable) for x in known if type(x) is ndarray]
        return ours + [(x.shape, x.dtype, x.flags.writeable) for x in known if type(x) is np.ndarray]

    def before(self) -> None:
        """Let other code see the variables as they are now."""
        self._note_changes()
        for place, value in self.assigned():
            slot, holder, _, dirty = self.layout.visible[place]
            self._held[place], self.ints[dirty] = for_the_program(value), 0
            slot.set(self.found[holder], self._held[place])
        self._known = self.layout.probe(*self._arguments[1:])
        self._layouts = self._array_layouts()

    def poll(self) -> None:
        self.before()
        self.after()

    def after(self) -> None:
        self._note_changes()
        held = (slot.get(self.found[holder]) for slot, holder, _, _ in self.layout.visible)
        if not all(map(is_, held, self._held)) or self._array_layouts() != self._layouts or reports_float_errors():
            self.ints[self.layout.slots["stale"]] = 1


def for_the_program(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(for_the_program, value))
    return Session.as_given(value) if type(value) is np.ndarray else value
