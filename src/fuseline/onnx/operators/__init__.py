"""ONNX's operators, in NumPy's and `nn`'s operations. Importing a module here enters its operators in the table."""

from fuseline.onnx.operators import control, elementwise, fused, indexing, layers, reductions, sequences, shapes
from fuseline.onnx.operators.table import MOST_ON_HOST, Operator, beside_device, find

__all__ = [
    "MOST_ON_HOST",
    "Operator",
    "beside_device",
    "control",
    "elementwise",
    "find",
    "fused",
    "indexing",
    "layers",
    "reductions",
    "sequences",
    "shapes",
]
