"""Derive the descriptive fields of a DeviceInfo from what a driver reports.

They are for people; no tuning reads them.
"""

from typing import Any
from uuid import UUID

_ALWAYS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "bfloat16", "float32", "complex64")

# From each compute capability on: the architecture, and the float32 cores of a multiprocessor.
_NVIDIA = {
    (3, 0): ("Kepler", 192),
    (5, 0): ("Maxwell", 128),
    (6, 0): ("Pascal", 64),
    (6, 1): ("Pascal", 128),
    (7, 0): ("Volta", 64),
    (7, 5): ("Turing", 64),
    (8, 0): ("Ampere", 64),
    (8, 6): ("Ampere", 128),
    (8, 9): ("Ada Lovelace", 128),
    (9, 0): ("Hopper", 128),
    (10, 0): ("Blackwell", 128),
    (13, 0): None,
}


def switch(told: int | None) -> bool | None:
    return None if told is None else bool(told)


def uuid_text(told: bytes) -> str | None:
    return str(UUID(bytes=told)) if any(told) else None


def dtype_names(int64: bool = True, float64: bool = True) -> tuple[str, ...]:
    return _ALWAYS + ("int64", "uint64") * int64 + ("float64", "complex128") * float64


def nvidia_generation(capability: tuple[int, int] | None, multiprocessors: int) -> dict[str, Any]:
    """`architecture` and `estimated_cores`, where they are known."""
    found = capability and next((_NVIDIA[first] for first in reversed(_NVIDIA) if first <= capability), None)
    return {"architecture": found[0], "estimated_cores": found[1] * multiprocessors} if found else {}
