"""Fourier transforms. The last axis of a signal has its real parts, and may have its imaginary parts."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._arrays import wide
from fuseline.numpy.core.composing import sliced
from fuseline.onnx.operators.operands import check, check_room, check_shape, like, number
from fuseline.onnx.operators.table import operator


@operator("DFT", static="length axis")
def dft(x: Any, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int) -> Any:
    axis = normalize_axis_index((-2 if opset >= 20 else 1) if axis is None else number(axis), x.ndim)
    check(x.shape[-1] in (1, 2) and axis < x.ndim - 1, f"shape {x.shape} is not that of signals along axis {axis}")
    parts, length = wide(as_array(x)), number(length)
    check(length is None or length > 0, f"the length is {length}, but must be over 0")
    check_room([*x.shape[:axis], length or 1, *x.shape[axis + 1 :]], parts.dtype)
    signal = parts[..., 0] if x.shape[-1] == 1 else parts[..., 0] + 1j * parts[..., 1]
    if inverse and onesided:
        return like(xp.fft.irfft(signal, length, axis)[..., None], x)
    if onesided and x.shape[-1] == 1:
        result = xp.fft.rfft(signal, length, axis)
    else:
        result = (xp.fft.ifft if inverse else xp.fft.fft)(signal, length, axis)
        result = sliced(result, axis, 0, result.shape[axis] // 2 + 1) if onesided else result
    return like(xp.stack([result.real, result.imag], -1), x)


@operator("STFT", static="step length")
def stft(x: Any, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1) -> Any:
    x = x[..., None] if x.ndim == 2 else x
    check(x.ndim == 3, f"shape {x.shape} is not that of a batch of signals")
    step, length = number(step), number(length) if length is not None else x.shape[1] if window is None else window.size
    check(step > 0 and 0 < length <= x.shape[1], f"{x.shape[1]} samples have no frames of {length}, {step} apart")
    check_shape("the window", window, length)
    frames = xp.lib.stride_tricks.sliding_window_view(wide(as_array(x)), length, 1)[:, :: min(step, x.shape[1])].mT
    return like(dft(frames if window is None else frames * wide(window)[:, None], onesided=onesided, opset=20), x)
