"""Load an ONNX model as a module of ordinary operations. This needs the extra `onnx`."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("fuseline.onnx needs the onnx package: pip install 'fuseline[onnx]'") from error

from fuseline.onnx._files import ModelError, describe
from fuseline.onnx._model import Model, load
from fuseline.onnx._specs import TensorSpec

__all__ = ["Model", "ModelError", "TensorSpec", "describe", "load"]
