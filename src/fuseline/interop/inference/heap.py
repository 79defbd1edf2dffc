"""The objects that a module's text makes, and the places that may hold them. Each set only ever grows.

An object stands for all that one expression makes. Once code that we cannot see may have it, it has *escaped*: each of
its places may then hold anything, and whatever is put there escapes too.
"""

import ast
import enum
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from fuseline.interop.inference.scopes import FUNCTIONS, parameters_of


class Kind(enum.IntEnum):
    PLAIN = enum.auto()  # a number, a string, a range or None
    FOREIGN = enum.auto()  # anything else that the text does not make, or that has escaped
    MODULE = enum.auto()
    BUILTIN = enum.auto()  # a function of Python's that only passes objects along
    CONTAINER = enum.auto()  # one of Python's, or an iterator
    FUNCTION = enum.auto()
    METHOD = enum.auto()  # a function whose first parameter has been given
    CLASS = enum.auto()
    INSTANCE = enum.auto()


class Object(NamedTuple):
    kind: Kind
    origin: object = None  # the node that makes it, or the name of a module or a built-in


Objects: TypeAlias = frozenset[Object]
Place: TypeAlias = tuple[object, str]  # an origin or a scope, and a name in it

NOTHING: Objects = frozenset()
PLAIN, FOREIGN = frozenset((Object(Kind.PLAIN),)), frozenset((Object(Kind.FOREIGN),))
# Names that no program can spell: what a container holds, what a function returns, and a class's bases and state.
ITEMS, RESULT, BASES, ESCAPED = "[]", "()", "<bases>", "<escaped>"
_MOST_OBJECTS = 64  # in a place, which bounds the time of the analysis


def of_instances(name: str) -> str:
    """A class's origin has places for its instances' attributes too."""
    return f".{name}"


class Heap:
    def __init__(self, root: ast.AST) -> None:
        self.reader = root  # the function or module that is being evaluated
        self.stale: dict[ast.AST, None] = {root: None}  # those that have read a place which has grown since
        self._held: dict[Place, Objects] = {}
        self._readers: dict[Place, dict[ast.AST, None]] = defaultdict(dict)
        self._names: dict[object, list[str]] = defaultdict(list)
        self._open: set[Place] = set()
        self._wholly_open: set[object] = set()
        self._escaping: list[Object] = []
        self._escaped: set[Object] = set()

    def read(self, place: Place) -> Objects:
        self._readers[place][self.reader] = None
        if place not in self._held:
            self.add(place, NOTHING)
        return self._held[place]

    def add(self, place: Place, objects: Objects) -> None:
        if (held := self._held.get(place)) is None:
            held = self._held[place] = NOTHING
            self._names[place[0]].append(place[1])
            if place[0] in self._wholly_open:
                self.open(place)
                held = self._held[place]
        if objects <= held:
            return
        if place in self._open or len(held) > _MOST_OBJECTS:
            self.escape(objects)
            objects = FOREIGN
        if not objects <= held:
            self._held[place] = held | objects
            self.stale |= self._readers[place]

    def open(self, place: Place) -> None:
        """Code that we cannot see may read and write it."""
        if place not in self._open:
            self._open.add(place)
            self.add(place, FOREIGN)
            self.escape(self._held[place])

    def escape(self, objects: Iterable[Object]) -> None:
        self._escaping += [each for each in objects if each.kind >= Kind.CONTAINER and each not in self._escaped]

    def has_escaped(self, origin: object) -> bool:
        return bool(self.read((origin, ESCAPED)))

    def settle(self) -> None:
        """Follow what has escaped to all that it leads to."""
        while self._escaping:
            if (each := self._escaping.pop()) in self._escaped:
                continue
            self._escaped.add(each)
            if isinstance(origin := each.origin, FUNCTIONS) and each.kind is not Kind.CONTAINER:
                self.add((origin, ESCAPED), FOREIGN)
                self.open((origin, RESULT))
                for parameter in parameters_of(origin):
                    self.add((origin, parameter.arg), FOREIGN)
            else:
                self._wholly_open.add(origin)
                for name in list(self._names[origin]):
                    self.open((origin, name))
