"""Rebuild a function's statements from its bytecode, for functions that have no source.

Each stage keeps the meaning or refuses: `bytecode` hides the differences between Python's versions, `stack` turns
instructions into a graph of statements, `flow` folds branches into expressions, and `nesting` finds the blocks.
"""

import ast
from types import CodeType

from fuseline.frontend.decompiler.bytecode import UnsupportedBytecode, steps_of
from fuseline.frontend.decompiler.nesting import nested
from fuseline.frontend.decompiler.stack import graph_of

__all__ = ["UnsupportedBytecode", "body_of"]


def body_of(code: CodeType) -> list[ast.stmt]:
    """Return statements that do what `code` does, in the same order, or raise `UnsupportedBytecode`."""
    try:
        return nested(graph_of(steps_of(code), one_expression=code.co_name == "<lambda>"))
    except RecursionError:
        raise UnsupportedBytecode("code that is nested so deeply", code.co_firstlineno) from None
