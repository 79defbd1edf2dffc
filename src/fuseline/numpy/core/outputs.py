"""Which forms of `out=` a kernel's result may be assigned to. NumPy takes the rest."""

from typing import Any

import numpy as np

from fuseline.arrays.array import NeedsHost, ndarray
from fuseline.graph.ops.dtypes import DType


def require_plain(out: Any, dtype: DType | None = None) -> None:
    """Raise NeedsHost unless `out` is None or a plain array.

    Give the result's dtype where NumPy keeps intermediate values in `out`, since another dtype changes their rounding.
    """
    if out is not None and (type(out) not in (ndarray, np.ndarray) or (dtype is not None and out.dtype != dtype)):
        raise NeedsHost
