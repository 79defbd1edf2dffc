"""The layers of NumPy's ziggurat for normal numbers, found by asking NumPy for one number from each."""

from functools import cache
from typing import Any

import numpy as np

from fuseline.graph.ops.dtypes import DType

TAIL = 3.6541528853610088  # where the tail of 256 layers starts
WIDTH, LIMIT, HEIGHT = range(3)  # the table's rows
_LAYERS = 256


def _drawn_from(word: int, generator: Any) -> float:
    """The word of a PCG64 state that is less than 2**64 is that state."""
    bits = generator.bit_generator
    bits.state = bits.state | {"state": bits.state["state"] | {"state": word}}
    bits.advance(-1)
    return float(generator.standard_normal())


@cache
def table(dtype: DType) -> Any:
    """For each layer: the width of one unit, the units that lie wholly under the curve, and the curve's height.

    The widths are NumPy's to the bit. The others are derived, and a try that is too near to them is in doubt.
    """
    generator, unit = np.random.Generator(np.random.PCG64(0)), 2.0 ** -np.finfo(dtype).nmant
    edges = np.array([_drawn_from(1 << 9 | layer, generator) for layer in range(_LAYERS)]) * 2.0**52
    inner = np.array([edges[-1], 0, *edges[1:-1]])
    heights = np.exp(-0.5 * np.array([0, *edges[1:]]) ** 2)
    return np.array([edges * unit, np.rint(inner / edges / unit), heights], dtype)
