"""Read the values of a stored tensor, which may be sparse, or lie in a file beside the model."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

_MOST_FROM_SPARSE = 1 << 31  # bytes in a model, which is as much as one file could hold densely


def _file_at(location: str, model: Path) -> Path:
    """With no links in its path, since onnx follows none.

    Hugging Face's cache has a model and its data as links from one folder into another, which is named `blobs`.
    """
    named = Path(os.path.normpath(location))
    if not named.anchor and os.pardir not in named.parts:
        folder, home, found = (Path(os.path.realpath(x)) for x in (model.parent, model, model.parent / named))
        if found.is_relative_to(folder) or (found.parent == home.parent and home.parent.name == "blobs"):
            if not os.path.isfile(found):
                raise ValueError(f"its file {location!r} is missing from {model.parent}")
            return found
    raise ValueError(f"its file {location!r} is outside the model's folder")


class Stored:
    def __init__(self, model: Path | None) -> None:
        self._model, self._from_sparse = model, 0

    def _external(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        if self._model is None:
            raise ValueError("it is in a file beside the model, so give the model's path")
        place = ExternalDataInfo(tensor)
        file = _file_at(place.location, self._model)
        direct = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=b"")
        onnx.external_data_helper.set_external_data(direct, file.name, place.offset, place.length)
        try:
            return numpy_helper.to_array(direct, str(file.parent))
        except ValueError as error:
            raise ValueError(f"its file {place.location!r} is too short, or is another model's: {error}") from error

    def _dense(self, tensor: onnx.SparseTensorProto) -> NDArray[Any]:
        values, places = self.read(tensor.values), self.read(tensor.indices)
        self._from_sparse += math.prod(shape := tuple(tensor.dims)) * values.itemsize
        if self._from_sparse > _MOST_FROM_SPARSE:
            raise ValueError(f"it is sparse with the shape {shape}, and a model's sparse tensors may fill only 2 GiB")
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        np.put(dense, places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape), values)
        return dense

    def read(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> NDArray[Any]:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {tuple(tensor.dims)}")
            if isinstance(tensor, onnx.SparseTensorProto):
                return self._dense(tensor)
            if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
                raise ValueError(f"it has the unknown element type {tensor.data_type}")
            return self._external(tensor) if uses_external_data(tensor) else numpy_helper.to_array(tensor)
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            name = (tensor if isinstance(tensor, onnx.TensorProto) else tensor.values).name
            raise ValueError(f"tensor {name!r} cannot be read: {error}") from error
