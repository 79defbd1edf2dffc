"""Tell when a step of a team must wait for the steps before it, since it meets what another thread has touched."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import ANYWHERE, Array


class Access(NamedTuple):
    """If the threads take its elements in turn, `spread` has the extent and the stride of each axis."""

    array: Array
    writes: bool
    spread: Sequence[tuple[Poly, Poly]] | None
    reusers: frozenset[Hashable] = frozenset()  # the origins of later arrays, which may have been given its memory


def _is_made(origin: Hashable) -> bool:
    return origin != ANYWHERE and origin[0] != "given"  # type: ignore[index]


class Hazards:
    """The accesses since the threads last met."""

    def __init__(self, beginnings: set[Poly]) -> None:
        self.pending: list[Access] = []
        self.all: list[Access] = []  # so far
        self._beginnings = beginnings
        self._sites: dict[Poly | None, frozenset[Hashable]] = {}  # by owner, for the parts that a join writes

    def _origins(self, access: Access) -> frozenset[Hashable]:
        return (access.array.origins or self._sites.get(access.array.owner, frozenset([ANYWHERE]))) | access.reusers

    def note_new(self, array: Array) -> None:
        self._sites[array.owner] = array.origins
        self.pending = [
            x._replace(reusers=x.reusers | array.origins) if any(map(_is_made, self._origins(x))) else x
            for x in self.pending
        ]

    def _is_whole(self, access: Access) -> bool:
        """Two such arrays start at one address, or else share nothing."""
        given = [origin for origin in self._origins(access) if not _is_made(origin)]
        return access.array.address in self._beginnings and len(given) < 2 and ANYWHERE not in given

    def _clash(self, old: Access, new: Access) -> bool:
        a, b, first, second = old.array, new.array, self._origins(old), self._origins(new)
        if not (old.writes or new.writes) or not (first & second or ANYWHERE in first | second):
            return False
        if old.writes and new.writes and a.owner == b.owner and not (a.origins or b.origins):
            return False
        is_alike = new.spread is not None and old.spread == new.spread and a.dtype == b.dtype
        return not (is_alike and (a.address == b.address or (self._is_whole(old) and self._is_whole(new))))

    def must_wait_for(self, accesses: Sequence[Access]) -> bool:
        return any(self._clash(old, new) for old in self.pending for new in accesses if new.array.owner is not None)

    def note(self, accesses: Sequence[Access]) -> None:
        self.all += (new := [each for each in accesses if each.array.owner is not None])
        self.pending = self.pending + new

    def join(self, paths: Sequence[list[Access]]) -> None:
        self.pending = list({id(each): each for path in paths for each in path}.values())
