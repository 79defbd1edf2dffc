"""`fuseline serve` puts an ONNX file or a Python function behind the Open Inference Protocol."""

from fuseline.serving._declaration import tensors

__all__ = ["tensors"]
