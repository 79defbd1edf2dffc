"""The operators on numbers with which scikit-learn's scalers and linear models are exported."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import nn
from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.onnx.operators.norms import lp_normalization
from fuseline.onnx.operators.operands import check, check_broadcasts, check_choice, like
from fuseline.onnx.operators.products import gemm
from fuseline.onnx.operators.table import operator

_TRANSFORMS = {"NONE": as_array, "LOGISTIC": nn.sigmoid, "SOFTMAX": nn.softmax}


def _floats(x: Any) -> Any:
    return as_array(x).astype(np.float32, copy=False)


def _by_feature(name: str, values: Sequence[float], x: Any) -> Any:
    check_broadcasts(name, found := xp.asarray(values, x.dtype), x.shape)
    return found


@operator("ai.onnx.ml.Scaler")
def scaler(x: Any, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Any:
    x = x if x.dtype == np.float64 else _floats(x)
    return _floats((x - _by_feature("offset", offset, x)) * _by_feature("scale", scale, x))


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Any, *, norm: str) -> Any:
    """For MAX, ONNX Runtime and the reference differ on negative numbers, so that is left to the reference."""
    if norm == "MAX":
        raise NeedsHost
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    return lp_normalization(_floats(x), p=int(norm[1]))


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Any, *, threshold: float = 0.0) -> Any:
    return like(x > threshold, x)


@operator("ai.onnx.ml.Imputer")
def imputer(x: Any, *, imputed_value_floats: Sequence[float] = (), replaced_value_float: float = 0.0) -> Any:
    missing = np.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    return xp.where(missing, _by_feature("imputed_value_floats", imputed_value_floats, x), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def feature_extractor(x: Any, places: Any) -> Any:
    return xp.take(xp.atleast_2d(x), places.reshape(-1), -1)


def _scores(x: Any, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Any:
    x = xp.atleast_2d(_floats(x))
    check(len(coefficients) == count * x.shape[-1], f"{len(coefficients)} coefficients do not fit shape {x.shape}")
    return gemm(x, _floats(coefficients).reshape(count, -1), _floats(intercepts) if intercepts else None, transB=1)


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Any,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Any:
    if post_transform != "NONE":
        raise NeedsHost
    return _scores(x, coefficients, intercepts, targets)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Any,
    *,
    classlabels_ints: Sequence[int] = (),
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Any:
    if post_transform not in _TRANSFORMS or not len(intercepts) == len(classlabels_ints) > 1:
        raise NeedsHost
    scores = _scores(x, coefficients, intercepts, len(intercepts))
    labels = xp.take(xp.asarray(classlabels_ints, np.int64), scores.argmax(-1), mode="clip")
    return labels, _TRANSFORMS[post_transform](scores)
