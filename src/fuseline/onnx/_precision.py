"""`compute_in`: round the factors of a product to another dtype, and give its result in the graph's own."""

from collections.abc import Callable, Sequence
from typing import Any

from fuseline.arrays.array import Lazy
from fuseline.graph.ops import dtypes

# The places of each operator's factors and bias. A mask keeps its dtype, since the lowest float32 would round to -inf.
PRODUCTS: dict[str, Sequence[int]] = dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose"), range(3))
PRODUCTS |= {"Einsum": range(1 << 16), "Attention": (0, 1, 2, 4, 5), "fuseline.Attention": range(5)}


def _is_floats(value: Any) -> bool:
    """Unless it is one number on the host, such as a scale."""
    is_array = isinstance(value, Lazy) or (value is not None and value.size > 1)
    return is_array and dtypes.supported(value.dtype) and dtypes.kind(value.dtype) == "f"


def computed_in(dtype: Any, places: Sequence[int], function: Callable[[list[Any]], Any], args: list[Any]) -> Any:
    if not (factors := [place for place, arg in enumerate(args) if place in places and _is_floats(arg)]):
        return function(args)
    result = function([arg.astype(dtype, copy=False) if place in factors else arg for place, arg in enumerate(args)])
    results = result if type(result) is tuple else (result,)
    return tuple(x if x is None else x.astype(args[factors[0]].dtype, copy=False) for x in results)
