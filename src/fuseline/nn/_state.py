"""Write saved values into arrays: all of them, or none."""

from collections.abc import Collection, Mapping
from typing import Any

from fuseline.arrays.array import NeedsHost, as_array
from fuseline.errors import WeightsError
from fuseline.graph.ops import dtypes
from fuseline.runtime.log import recorder

_LISTED = 50  # faults of each kind


def _family(dtype: Any) -> str:
    return dtypes.kind(dtype).replace("u", "i")


def _misfit(target: Any, value: Any) -> bool:
    return value is None or value.shape != target.shape or _family(value.dtype) != _family(target.dtype)


def _described(array: Any) -> str:
    return "no array of numbers" if array is None else f"{array.dtype}{list(array.shape)}"


def _as_array(value: Any) -> Any:
    try:
        return as_array(value)
    except (NeedsHost, ValueError):
        return None


def _untied(targets: Mapping[str, Any], values: Mapping[str, Any]) -> list[str]:
    """The pairs of names that are one array here, and have different values."""
    firsts, pairs = dict[int, str](), []
    for name, value in values.items():
        if not _misfit(targets[name], value) and (first := firsts.setdefault(id(targets[name]), name)) != name:
            other = values[first]
            if other is not value and ((other != value) & ((other == other) | (value == value))).any():
                pairs.append(f"{first} and {name}")
    return pairs


def restore(
    targets: Mapping[str, Any],
    state: Mapping[str, Any],
    may_be_missing: Collection[str],
    not_kept: Collection[str],
    strict: bool,
    source: str,
) -> tuple[list[str], list[str]]:
    """It gives the missing names and the unexpected ones. An array that has several names needs only one of them."""
    values = {name: _as_array(state[name]) for name in targets if name in state}
    given = {id(targets[name]) for name in values}
    missing = [name for name, array in targets.items() if id(array) not in given and name not in may_be_missing]
    unexpected = [name for name in state if name not in targets and name not in not_kept]
    faults = {
        "missing": missing * bool(strict),
        "not expected": unexpected * bool(strict),
        "of another shape or dtype": [
            f"{name} is {_described(value)} and must be {_described(targets[name])}"
            for name, value in values.items()
            if _misfit(targets[name], value)
        ],
        "different, though tied here": _untied(targets, values),
        "read-only here": [name for name in values if not targets[name].flags.writeable],
    }
    if any(faults.values()):
        lines = [
            f"  {kind}: {', '.join(names[:_LISTED])}" + f", and {len(names) - _LISTED} more" * (len(names) > _LISTED)
            for kind, names in faults.items()
            if names
        ]
        raise WeightsError("\n".join([f"{source} does not fit, and nothing was changed", *lines]))
    values = {name: value.astype(targets[name].dtype) for name, value in values.items()}  # It may be another target.
    for name, value in values.items():
        targets[name][...] = value
    values.clear()
    recorder.evaluate(array._storage for array in targets.values())
    return missing, unexpected
