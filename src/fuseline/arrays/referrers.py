"""Put one object in place of another, wherever the garbage collector sees that the program keeps it."""

import gc
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, MemberDescriptorType
from typing import Any

_DEEPEST = 6  # tuples inside tuples; each level searches the whole heap
_FIELDS = (vars(CellType)["cell_contents"], vars(BaseException)["args"])


def _in_dict(holder: Any, new: Mapping[int, Any]) -> None:
    base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
    items, store = list(base.items(holder)), base.__setitem__
    if any(id(key) in new for key, _ in items):
        base.clear(holder)
    elif not (items := [(key, value) for key, value in items if id(value) in new]):
        return
    elif dict.__contains__(holder, "__module__"):  # Python caches a class's attributes, so it must hear of a change.
        for cls in gc.get_referrers(holder):
            if isinstance(cls, type):
                holder, store = cls, type.__setattr__
    for key, value in items:
        store(holder, new.get(id(key), key), new.get(id(value), value))


def _in_attributes(holder: Any, new: Mapping[int, Any]) -> None:
    for field in [each for base in type(holder).__mro__ for each in vars(base).values()]:
        if type(field) is MemberDescriptorType or any(field is each for each in _FIELDS):
            with suppress(AttributeError, TypeError, ValueError):  # It is empty, or read-only.
                if id(value := field.__get__(holder)) in new:
                    field.__set__(holder, new[id(value)])
    if type(holder).__dictoffset__ and not isinstance(holder, type):
        _in_dict(object.__getattribute__(holder, "__dict__"), new)


def replace_everywhere(old: list[Any], replacements: list[Any]) -> None:
    """A tuple that holds one of them is replaced in turn. The variables of running functions stay as they are."""
    for _ in range(_DEEPEST):
        if not (sought := tuple(old)):
            return
        new, tuples = dict(zip(map(id, old), replacements, strict=True)), []
        for holder in gc.get_referrers(*sought):
            kind = type(holder)
            if issubclass(kind, tuple):
                tuples += [holder] * (holder is not sought and (kind is tuple or hasattr(kind, "_make")))
            elif issubclass(kind, dict):
                _in_dict(holder, new)
            elif issubclass(kind, set):
                found = [item for item in holder if id(item) in new]
                holder.difference_update(found)
                holder.update(new[id(item)] for item in found)
            elif issubclass(kind, list | deque):
                for place, item in enumerate(list(holder) if holder is not old else ()):
                    if id(item) in new:
                        holder[place] = new[id(item)]
            else:
                _in_attributes(holder, new)
        replacements = [tuple.__new__(type(each), [new.get(id(item), item) for item in each]) for each in tuples]
        old = tuples
