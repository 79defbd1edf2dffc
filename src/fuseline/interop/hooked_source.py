"""Find the syntax trees of hot code again, in the texts that were rewritten. They are shared, so none may change."""

import ast
import warnings
from functools import lru_cache
from types import FunctionType
from typing import Any

from fuseline.frontend.source import rewritings
from fuseline.interop.loop_hooks import HOOKS, SCOPES, LoopKey, checksum_of


@lru_cache(maxsize=8)
def module_of(text: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it first compiled the text.
        return ast.parse(text)


def _enclosed(node: ast.AST, key: LoopKey, around: tuple[Any, ...] = ()) -> tuple[Any, ...] | None:
    """The statement, after the functions and classes around it."""
    if isinstance(node, ast.stmt) and (node.lineno, node.col_offset) == (
        key.line,
        key.column,
    ):
        return *around, node
    around += (node,) * isinstance(node, SCOPES)
    inner = (
        x
        for x in ast.iter_child_nodes(node)
        if getattr(x, "lineno", 0) <= key.line <= getattr(x, "end_lineno", key.line)
    )
    return next(filter(None, (_enclosed(child, key, around) for child in inner)), None)


def statement_of(key: LoopKey) -> tuple[str | bytes, tuple[Any, ...]] | None:
    """The file's text, and the hooked statement after the functions and classes around it."""
    texts = [text for text, _ in rewritings(key.path) if checksum_of(text) == key.checksum]
    return (texts[0], found) if texts and (found := _enclosed(module_of(texts[0]), key)) else None


@lru_cache(maxsize=8)
def _definitions(text: str | bytes) -> dict[tuple[str, int], ast.FunctionDef]:
    nodes = [node for node in ast.walk(module_of(text)) if isinstance(node, ast.FunctionDef)]
    return {(node.name, min([node.lineno, *(x.lineno for x in node.decorator_list)])): node for node in reversed(nodes)}


def rewritten_definition(function: FunctionType) -> tuple[ast.FunctionDef, str | bytes] | None:
    """With the file's text, if the function can come from only one that was rewritten."""
    code, texts = function.__code__, rewritings(function.__code__.co_filename)
    if len(texts) != 1 or HOOKS not in function.__globals__:
        return None
    found = _definitions(text := texts[0][0]).get((code.co_name, code.co_firstlineno))
    return None if found is None else (found, text)
