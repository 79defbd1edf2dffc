"""The layers of convolutions and transposed convolutions. Their weights have the channels last in memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.errors import ArgumentError
from fuseline.graph.ir.view import Shape
from fuseline.nn._arrays import counts, require_extent, uniform
from fuseline.nn._routines.convolving import convolution, transposed_convolution
from fuseline.nn._windows import Size, Windowed, channels_first, channels_last

# NumPy's name for each mode, and by how much an axis must be longer than its margin.
_PADDING_MODES = {"zeros": ("constant", None), "reflect": ("reflect", 1), "replicate": ("edge", None)}
_PADDING_MODES |= {"circular": ("wrap", 0)}


class _Filters(Windowed):
    def _create(self, inputs: int, outputs: int, groups: int, bias: bool, dtype: Any, transposed: bool) -> None:
        counts(name := type(self).__name__, in_channels=inputs, out_channels=outputs, groups=groups)
        if inputs % groups or outputs % groups:
            raise ArgumentError(f"{name}'s {groups} groups must divide its {inputs} and {outputs} channels")
        filters, channels = (inputs, outputs) if transposed else (outputs, inputs)
        self._groups, window = groups, (*self._kernel, channels // groups)
        self.weight = channels_first(uniform((filters, *window), math.prod(window), dtype))
        self.bias = uniform((outputs,), math.prod(window), dtype) if bias else None

    def _operands(self, x: Any) -> list[Any]:
        """The weight, the bias and the images, in the dtype of the product."""
        if (shape := self.weight.shape)[2:] != self._kernel:
            raise ArgumentError(f"{type(self).__name__}'s window is {self._kernel}, but its weight has shape {shape}")
        return self._for_product(as_array(self.weight), self.bias, x)


def biased(result: Any, bias: Any) -> Any:
    return result if bias is None else channels_first(channels_last(result) + bias)


class _Convolution(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(kernel_size, stride, 0 if isinstance(padding, str) else padding, dilation)
        if padding_mode not in list(_PADDING_MODES):
            modes = ", ".join(map(repr, _PADDING_MODES))
            raise ArgumentError(f"{type(self).__name__}'s padding_mode is {padding_mode!r}, but must be one of {modes}")
        margins = self._named_margins(padding) if isinstance(padding, str) else [(n, n) for n in self._padding]
        # The convolution itself pads only with zeros, and equally on both sides.
        itself = padding_mode == "zeros" and all(before == after for before, after in margins)
        self._padding = tuple(before * itself for before, _ in margins)
        self._margins, self._mode = () if itself else tuple(margins), padding_mode
        self._create(in_channels, out_channels, groups, bias, dtype, transposed=False)

    def _named_margins(self, padding: str) -> list[tuple[int, int]]:
        if padding == "valid":
            return [(0, 0)] * self._axes
        if padding != "same" or max(self._stride) > 1:
            raise ArgumentError(
                f"{type(self).__name__}'s padding is {padding!r}, but must be integers, 'valid', "
                "or with a stride of 1 'same'"
            )
        return [((span - 1) // 2, span // 2) for span in self._geometry().spans(self._kernel)]

    def _padded(self, x: Any) -> Any:
        mode, spare = _PADDING_MODES[self._mode]
        pairs = zip(self._margins, x.shape[2:], strict=True)
        if spare is not None and any(max(margins) + spare > extent for margins, extent in pairs):
            raise ArgumentError(
                f"{type(self).__name__}'s {self._mode} padding of {self._margins} is too wide for shape {x.shape}"
            )
        return channels_first(xp.pad(channels_last(x), [(0, 0), *self._margins, (0, 0)], mode))

    def _of_batch(self, x: Any, **options: Any) -> Any:
        weight, bias, x = self._operands(x)
        require_extent(type(self).__name__, x, 1, self._groups * weight.shape[1])
        self._require_a_window(x := self._padded(x) if self._margins else x)
        return biased(convolution(x, weight, self._geometry()), bias)


class Conv1d(_Convolution):
    _axes = 1


class Conv2d(_Convolution):
    _axes = 2


class Conv3d(_Convolution):
    _axes = 3


class _Transposed(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        *,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)
        self._extra = self._sizes("output_padding", output_padding, 0)
        if any(extra >= max(limits) for extra, *limits in zip(self._extra, self._stride, self._dilation, strict=True)):
            raise ArgumentError(
                f"{type(self).__name__}'s output_padding {output_padding} must be under its stride or its dilation"
            )
        self._create(in_channels, out_channels, groups, bias, dtype, transposed=True)

    def _extents(self, x: Any, wanted: Sequence[int] | None) -> Shape:
        """Of the result, after its channels."""
        name, spans = type(self).__name__, self._geometry().spans(self._kernel)
        axes = zip(x.shape[2:], self._stride, spans, self._padding, strict=True)
        least = tuple((extent - 1) * step + span - 2 * margin for extent, step, span, margin in axes)
        if wanted is None:
            extents = tuple(extent + extra for extent, extra in zip(least, self._extra, strict=True))
            if min(extents) < 1:
                raise ArgumentError(f"{name}'s padding of {self._padding} leaves nothing of images of shape {x.shape}")
            return extents
        whole = isinstance(wanted, tuple | list) and len(wanted) - self._axes in (1, 2)
        extents = self._sizes("output_size", wanted[-self._axes :] if whole else wanted)
        most = tuple(extent + step - 1 for extent, step in zip(least, self._stride, strict=True))
        if not all(low <= extent <= high for low, extent, high in zip(least, extents, most, strict=True)):
            raise ArgumentError(f"{name}'s output_size is {wanted}, but must be from {least} to {most} for {x.shape}")
        return extents

    def _of_batch(self, x: Any, **options: Any) -> Any:
        weight, bias, x = self._operands(x)
        require_extent(type(self).__name__, x, 1, len(weight))
        shape = (len(x), self._groups * weight.shape[1], *self._extents(x, options["output_size"]))
        return biased(transposed_convolution(x, weight, shape, self._geometry()), bias)

    def forward(self, x: Any, output_size: Sequence[int] | None = None) -> Any:
        """A stride leaves a choice of sizes for the result. `output_size` picks one, as `output_padding` does."""
        return self._applied(x, output_size=output_size)


class ConvTranspose1d(_Transposed):
    _axes = 1


class ConvTranspose2d(_Transposed):
    _axes = 2


class ConvTranspose3d(_Transposed):
    _axes = 3
