"""Where the windows of a convolution or a pool lie. Each attribute is checked here, before any view is made."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import as_array
from fuseline.graph.ir.view import Shape
from fuseline.nn._windows import Geometry, channels_first, channels_last, sizes, windows
from fuseline.onnx.operators.operands import check, check_choice, check_room, framed

Sizes = Sequence[int] | None


class Sliding(NamedTuple):
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape
    overhang: Shape  # by how much the last window passes the margin, under `ceil_mode`

    @staticmethod
    def of(axes: int, kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str) -> "Sliding":
        """With no margins, unless `auto_pad` is NOTSET."""
        check(axes > 0, "the input must have a batch, channels, and at least one more axis")
        check_choice("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        margins = sizes("the node", "pads", pads if pads and auto_pad == "NOTSET" else 0, 2 * axes, 0)
        given = {"kernel_shape": kernel, "strides": strides or 1, "dilations": dilations or 1}
        kernel, stride, dilation = (sizes("the node", name, value, axes) for name, value in given.items())
        return Sliding(kernel, stride, dilation, margins[:axes], margins[axes:], (0,) * axes)

    def spans(self) -> list[int]:
        return Geometry(self.stride, self.before, self.dilation).spans(self.kernel)

    def sharing(self, totals: Sequence[int], auto_pad: str) -> "Sliding":
        """With these margins in all. Only SAME_UPPER puts an odd one at the end. What is negative goes there too."""
        before = tuple((max(total, 0) + (auto_pad != "SAME_UPPER")) // 2 for total in totals)
        return self._replace(before=before, after=tuple(a - b for a, b in zip(totals, before, strict=True)))

    def over(self, extents: Sequence[int], auto_pad: str, ceil_mode: int = 0) -> "Sliding":
        """Fitted to images, in which at least one window must lie."""
        axes, overhang = list(zip(extents, self.spans(), self.stride, strict=True)), []
        if auto_pad.startswith("SAME"):
            self = self.sharing([max(span - 1 - (extent - 1) % step, 0) for extent, span, step in axes], auto_pad)
        for (extent, span, step), before, after in zip(axes, self.before, self.after, strict=True):
            room = extent + before + after - span
            last = -(-room // step) * step
            overhang.append(last - room if ceil_mode and auto_pad == "NOTSET" and 0 <= last < extent + before else 0)
            check(extent and room + overhang[-1] >= 0, f"a window of {self.kernel} does not fit images of {extents}")
            if ceil_mode and last == room >= extent + before:  # No window may start in the last margin.
                overhang[-1] = -1
        return self._replace(overhang=tuple(overhang))

    def padded(self, x: Any, fill: Any = 0) -> tuple[Any, Geometry]:
        """`nn` pads only equally on both sides."""
        x, after = as_array(x), tuple(a + b for a, b in zip(self.after, self.overhang, strict=True))
        extents = list(map(sum, zip(x.shape[2:], self.before, after, strict=True)))
        check_room([*x.shape[:2], *extents], x.dtype)
        stride, dilation = (tuple(map(min, steps, extents)) for steps in (self.stride, self.dilation))  # No more fits.
        if after == self.before and x.size:
            return x, Geometry(stride, self.before, dilation)
        x = as_array(framed(channels_last(x), [(0, 0), *zip(self.before, after, strict=True), (0, 0)], fill))
        return channels_first(x), Geometry(stride, (0,) * len(after), dilation)

    def windows(self, x: Any, fill: Any = 0) -> tuple[Any, tuple[int, ...]]:
        """A view whose axes are the batch, the places, those of a window, and the channel. With a window's axes."""
        x, geometry = self.padded(x, fill)
        return windows(x, self.kernel, geometry, fill), tuple(range(x.ndim - 1, 2 * x.ndim - 3))

    def counts(self, axis: int, extent: int, places: int, with_margins: bool) -> Any:
        """How many elements each window along an axis has."""
        before, after, gap = self.before[axis], self.after[axis], self.dilation[axis]
        low, high = (-before, extent + after) if with_margins else (0, extent)
        starts = np.arange(places) * self.stride[axis] - before
        first, last = (np.clip(-((starts - end) // gap), 0, self.kernel[axis]) for end in (low, high))
        return last - first
