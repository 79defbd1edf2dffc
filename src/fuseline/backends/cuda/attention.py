"""Build the routines whose names start with `attention` from the CUDA files in this folder. This needs no driver."""

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fuseline.backends.protocol import Memory
from fuseline.graph.ir.routines import MOST_PARTS, Routine

_DECODING = "attention_decoding"
_INPUTS = ("query", "key", "value", "bias", "start")
_TILED_SLOTS = (*_INPUTS, "state", "out", "logs", "d_out", "delta", "d_query", "d_key", "d_value")
_DECODING_SLOTS = (*_INPUTS, "out", "partials", "tickets", "keys", "values", "length", "fits")
_FLAGS = ("causal", "biased", "boolean", "shifted", "dropped", "cached", "nan_if_blind")
_OPTIONAL = {"bias": "biased", "start": "shifted", "state": "dropped"}
_HALVES = {"bfloat16": "bf16", "float16": "f16"}
_TENSOR_CORES_FROM = 80  # the first architecture with both of those
_SHARED_BYTES = 48 << 10
_WIDEST_DECODED = 256  # two packs of float32 for each lane of a warp
_BLOCKS = ((128, 512), (512, 256))  # Threads for up to so many queries. More fill a card with smaller blocks.


@cache
def _text(name: str) -> str:
    return "".join(Path(__file__).with_name(f"{part}.cu").read_text("utf-8") for part in ("attention_operands", name))


def _slots(routine: Routine) -> tuple[str, ...]:
    return _DECODING_SLOTS if routine.name == _DECODING else _TILED_SLOTS


def _rows(routine: Routine) -> int:
    """The most for which four tiles, the shares of float32 and three columns fit in shared memory; 0 if none do."""
    (*_, width), size = routine.views[0].shape, routine.views[0].dtype.itemsize
    fitting = (
        n for n in (64, 32, 16) if n * (4 * (width * size + 16) + 4 * (n + 1) * (size == 4) + 12) <= _SHARED_BYTES
    )
    return next(fitting, 0)


def _threads(routine: Routine) -> int:
    """In a block; 0 if there are too many features."""
    if routine.name != _DECODING:
        return 2 * _rows(routine)
    *queries, width = routine.views[0].shape
    return 0 if width > _WIDEST_DECODED else next((n for most, n in _BLOCKS if math.prod(queries) <= most), 128)


def source(routine: Routine, architecture: int) -> str | None:
    options, query, threads = dict(routine.options), routine.views[0], _threads(routine)
    half, decoding = _HALVES.get(query.dtype.name), routine.name == _DECODING
    if not threads or not (
        query.dtype.name == "float32" or (half and (decoding or architecture >= _TENSOR_CORES_FROM))
    ):
        return None
    defined = {"SLOTS": ", ".join(_slots(routine)).upper(), "WIDTH": query.shape[-1], "THREADS": threads}
    defined |= {"ELEMENT": "unsigned short", "HALF": f'"{half}"'} if half else {"ELEMENT": "float"}
    defined |= {name.upper(): int(options.get(name, False)) for name in _FLAGS}
    defined |= {"BACKWARD": int(routine.name == "attention_backward"), "BFLOAT": int(half == "bf16")}
    defined |= {"MOST_PARTS": MOST_PARTS, "ARCHITECTURE": architecture}
    text = _text(_DECODING if decoding else "attention")
    return "".join(f"#define {name} {value}\n" for name, value in defined.items()) + text


def launches(routine: Routine) -> list[tuple[str, int, int]]:
    """Each kernel's name, blocks and threads."""
    (batch, heads, queries, _), keys, threads = routine.views[0].shape, routine.views[1].shape[2], _threads(routine)
    if routine.name == _DECODING:
        return [("decode", batch * heads * queries * dict(routine.options)["parts"], threads)]
    lengths = {"forward": queries} if routine.name == "attention" else {"of_queries": queries, "of_keys": keys}
    return [(name, batch * heads * -(-length // _rows(routine)), threads) for name, length in lengths.items()]


class Arguments:
    """The struct of that name."""

    def __init__(self, routine: Routine) -> None:
        options, names = dict(routine.options), _slots(routine)
        present = [n for n, name in enumerate(names) if name not in _OPTIONAL or options.get(_OPTIONAL[name])]
        self._slots, layouts = present[: len(routine.views)], [0] * 5 * len(names)
        for slot, view in zip(self._slots, routine.views, strict=True):
            steps = [step * view.dtype.itemsize for step in (view.offset, *view.strides)]
            layouts[5 * slot : 5 * slot + len(steps)] = steps
        keys = routine.views[self._slots.index(names.index("keys" if options.get("cached") else "key"))]
        sizes = *routine.views[0].shape[1:3], keys.shape[2], options.get("parts", 1)
        numbers = options["scale"], options.get("boost", 1), options.get("threshold", 0), options.get("skipped", 0)
        packed = struct.pack(f"={8 * len(names)}x{len(layouts)}q4i2f2Q", *layouts, *sizes, *numbers)
        self._words = (ctypes.c_uint64 * (len(packed) // 8)).from_buffer_copy(packed)
        self.address = ctypes.addressof(self._words)

    def fill(self, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
        for slot, memory in zip(self._slots, buffers, strict=True):
            self._words[slot] = memory.handle
