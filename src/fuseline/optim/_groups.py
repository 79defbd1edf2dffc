"""Parameter groups: some of an optimiser's parameters, with options of their own."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set, ValuesView
from fnmatch import fnmatchcase
from typing import Any

from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.transforms.containers import leaves


def _named(chosen: Any, parameters: Mapping[str, Any], group: str) -> Iterator[str]:
    names = {id(array): name for name, array in parameters.items()}
    for path, item in leaves(list(chosen) if isinstance(chosen, Iterator | Set | ValuesView) else chosen).items():
        if isinstance(item, str):
            if not (found := [name for name in parameters if name == item or fnmatchcase(name, item)]):
                raise ArgumentError(f"{group} has the pattern {item!r}, which fits the name of no parameter")
            yield from found
        elif id(item) in names:
            yield names[id(item)]
        else:
            place = f" at {path!r}" if path else ""
            raise ArgumentError(
                f"{group} has a {type(item).__name__}{place} that is none of the optimiser's parameters"
            )


def members(groups: Any, parameters: Mapping[str, Any], options: Collection[str]) -> list[tuple[str, ...]]:
    """The names in each group, and last those that are in none."""
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and "params" in group for group in groups
    ):
        raise ArgumentTypeError('groups must be a list of dicts, each with "params" and its own options')
    places: dict[str, int] = {}
    for place, group in enumerate(groups):
        if unknown := [key for key in group if key != "params" and key not in options]:
            raise ArgumentError(f"group {place} has the option {unknown[0]!r}, but may have only {', '.join(options)}")
        for name in _named(group["params"], parameters, f"group {place}"):
            if places.setdefault(name, place) != place:
                raise ArgumentError(f"{name!r} is in group {places[name]} and in group {place}, but may be in only one")
    rest = len(groups)
    return [tuple(name for name in parameters if places.get(name, rest) == place) for place in range(rest + 1)]
