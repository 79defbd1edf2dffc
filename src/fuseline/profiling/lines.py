"""Find the line of the user's program that caused a piece of work."""

import linecache
import sys
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

from fuseline.packages import OUR_PACKAGES
from fuseline.profiling.figures import Layer, Line


class Origin(NamedTuple):
    """What a line does not say of an operation."""

    layer: Layer | None = None
    backward: bool = False


# The user's code, and the offset of the instruction in it.
Site: TypeAlias = tuple[CodeType, int] | tuple[CodeType, int, Origin]


def origin_of(site: Site) -> Origin:
    return site[2] if len(site) == 3 else Origin()


class Scope(NamedTuple):
    """Gives operations their origin. In a backward pass, what `frame` would get goes to the site `forward`."""

    origin: Origin = Origin()
    frame: FrameType | None = None
    forward: Site | None = None

    def inside(self, layer: Layer) -> "Scope":
        return self._replace(origin=self.origin._replace(layer=layer))

    def site_in(self, frame: FrameType) -> Site:
        if self.forward is not None and frame is self.frame:
            return self.forward[0], self.forward[1], self.origin
        return frame.f_code, frame.f_lasti, self.origin


NO_SCOPE = Scope()
scope: ContextVar[Scope] = ContextVar("fuseline.scope", default=NO_SCOPE)

_NOT_THE_PROGRAM = sys.stdlib_module_names | {"fuseline", "numpy"}


started_at: ContextVar[Site | None] = ContextVar("fuseline.started_at", default=None)  # of a thread of ours


def outside(frame: FrameType) -> FrameType:
    """The first frame, from this one up, that is not ours."""
    while OUR_PACKAGES[frame.f_globals.get("__package__")] and (outer := frame.f_back):
        frame = outer
    return frame


def number_at(site: Site) -> int:
    code, offset = site[:2]
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop and line)
    return next(lines, code.co_firstlineno)


@lru_cache(maxsize=4096)
def _line(site: Site, file: str) -> Line:
    """Code from two files can be equal."""
    return Line(file, number := number_at(site), linecache.getline(file, number).strip())


def line_at(site: Site) -> Line:
    return _line(site[:2], site[0].co_filename)


def running_site() -> Site | None:
    """Where this thread is in the program. A thread of ours is where it was started, or nowhere."""
    frame = sys._getframe(1)
    while str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_PROGRAM:
        if frame.f_back is None:
            return started_at.get()
        frame = frame.f_back
    return frame.f_code, frame.f_lasti
