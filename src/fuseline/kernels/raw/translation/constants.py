"""Translate named constants. OpenCL C has the common ones as macros; in CUDA C they replace names left undeclared."""

import numpy as np

_MATH = {"M_PI": np.pi, "M_PI_2": np.pi / 2, "M_PI_4": np.pi / 4, "M_1_PI": 1 / np.pi, "M_2_PI": 2 / np.pi, "M_E": np.e}
_MATH |= {"M_LN2": np.log(2), "M_LN10": np.log(10), "M_SQRT2": np.sqrt(2), "M_SQRT1_2": np.sqrt(0.5)}
COMMON = {name + ending: f"{float(x)!r}{ending[1:].lower()}" for name, x in _MATH.items() for ending in ("", "_F")}
COMMON |= {"INFINITY": "(1.0f / 0.0f)", "NAN": "(0.0f / 0.0f)", "NULL": "0", "MAXFLOAT": "FLT_MAX"}
COMMON |= {"INT_MAX": "2147483647", "INT_MIN": "(-INT_MAX - 1)", "UINT_MAX": "4294967295u"}
for _prefix, _info, _ending in (("FLT", np.finfo("f4"), "f"), ("DBL", np.finfo("f8"), "")):
    _limits = {"MAX": _info.max, "MIN": _info.tiny, "EPSILON": _info.eps}
    COMMON |= {f"{_prefix}_{name}": f"{float(x)!r}{_ending}" for name, x in _limits.items()}
CUDA = COMMON | {"CUDART_INF_F": "INFINITY", "CUDART_NAN_F": "NAN", "CUDART_PI_F": "M_PI_F", "CUDART_PI": "M_PI"}
CUDA |= {"CUDART_INF": "(1.0 / 0.0)", "CUDART_NAN": "(0.0 / 0.0)", "CUDART_MAX_NORMAL_F": "FLT_MAX"}
