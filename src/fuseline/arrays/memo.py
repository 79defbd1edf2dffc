"""Bounded caches, such as those from views and dtypes to signatures. A cache that is full is emptied."""

from typing import Any, TypeVar

_LIMIT = 8192
_Found = TypeVar("_Found")


def remember(memo: dict[Any, _Found], key: object, found: _Found, limit: int = _LIMIT) -> _Found:
    if len(memo) >= limit:
        memo.clear()
    memo[key] = found
    return found
