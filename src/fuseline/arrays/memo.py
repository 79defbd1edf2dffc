"""Bounded caches, such as those from views and dtypes to signatures. A cache that is full is emptied.

There is one for each operation and for many functions, and an entry keeps about 1 KiB alive. A bound on each alone
would let a program with changing shapes grow for hours, so those that only save time share a budget too.
"""

from typing import Any, TypeVar

_LIMIT = 8192
_BUDGET = 16_384  # new entries, over all caches that share it
_Found = TypeVar("_Found")
_sharing: dict[int, dict[Any, Any]] = {}  # by id: the caches that have an entry in the budget
_spent = 0


def remember(memo: dict[Any, _Found], key: object, found: _Found, limit: int = _LIMIT) -> _Found:
    if len(memo) >= limit:
        memo.clear()
    memo[key] = found
    return found


def memoise(memo: dict[Any, _Found], key: object, found: _Found, limit: int = _LIMIT) -> _Found:
    """`remember` within the shared budget, for a cache that lasts as long as the process."""
    global _spent
    if key not in memo:
        if (_spent := _spent + 1) > _BUDGET:
            _spent = 1
            for number in list(_sharing):
                _sharing.pop(number, {}).clear()
        _sharing[id(memo)] = memo
    return remember(memo, key, found, limit)
