"""Find the code of a rewritten function as it was written."""

import warnings
from types import CodeType

from fuseline.bytecode import inner_code
from fuseline.interop.loop_hooks import CELLS

_unread: dict[str, list[tuple[CodeType, bytes]]] = {}  # by file: rewritten modules, and their source
_originals: dict[int, tuple[CodeType, CodeType]] = {}  # by the id of rewritten code: that, and the code as written


def note_original(module: CodeType, source: bytes) -> None:
    _unread.setdefault(module.co_filename, []).append((module, source))


def pair(rewritten: CodeType, written: CodeType) -> None:
    """Rewriting neither adds a function nor moves one."""
    _originals[id(rewritten)] = rewritten, written
    for inner in zip([x for x in inner_code(rewritten) if x.co_varnames != (CELLS,)], inner_code(written), strict=True):
        pair(*inner)


def as_written(code: CodeType) -> CodeType | None:
    for module, source in _unread.pop(code.co_filename, ()):
        with warnings.catch_warnings(action="ignore"):  # They were given when it was first compiled.
            pair(module, compile(source, module.co_filename, "exec", dont_inherit=True))
    return _originals[id(code)][1] if id(code) in _originals else None
