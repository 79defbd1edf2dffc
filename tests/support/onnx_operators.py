"""Models of one node, and seeded calls of operators with random attributes, ranks, empty axes and edge values."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fuseline.onnx

F32, I64 = np.float32, np.int64
HUGE = np.iinfo(I64).max


class Call(NamedTuple):
    kind: str
    inputs: list  # None is one that is left out. All but plain arrays are constants, and a list is of int64.
    attributes: dict = {}  # noqa: RUF012
    opset: int = 21
    outputs: int = 1

    def arrays(self):
        return [x for x in self.inputs if type(x) is np.ndarray]

    def model(self, constant=False):
        """Its inputs are the arrays, unless those are to be `constant` too."""
        domain, _, name = self.kind.rpartition(".")
        names = ["" if x is None else f"x{place}" for place, x in enumerate(self.inputs)]
        inputs, nodes, outputs = [], [], [f"y{place}" for place in range(self.outputs)]
        for each, x in zip(names, self.inputs, strict=True):
            if type(x) is np.ndarray and not constant:
                inputs.append(helper.make_tensor_value_info(each, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
            elif x is not None:
                value = numpy_helper.from_array(np.asarray(x, getattr(x, "dtype", I64)))
                nodes.append(helper.make_node("Constant", [], [each], value=value))
        given = {key: value for key, value in self.attributes.items() if value is not None}
        nodes.append(helper.make_node(name, names, outputs, domain=domain, **given))
        untyped = onnx.TypeProto(sequence_type={"elem_type": {}})  # The checker wants some type, and reads no more.
        graph = helper.make_graph(nodes, "one", inputs, [helper.make_value_info(y, untyped) for y in outputs])
        opsets = [helper.make_opsetid(*pair) for pair in {"": 21, domain: self.opset}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def ours(self, constant=False):
        got = fuseline.onnx.load(self.model(constant))(*[] if constant else self.arrays())
        return [np.array(y) for y in (got if self.outputs > 1 else [got])]

    def theirs(self):
        """ONNX Runtime's outputs, or None if it refuses the call."""
        import onnxruntime

        model, options = self.model(), onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for output in model.graph.output:
            output.ClearField("type")
        feeds = dict(zip((x.name for x in model.graph.input), self.arrays(), strict=True))
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            return session.run(None, feeds)
        except Exception:
            return None


def assert_same(got, wanted, tolerance=2e-5):
    for ours, theirs in zip(got, wanted, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.one(value, None)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return self.rng.integers(low, high + 1, count).tolist()

    def shape(self, least=1, most=3, empty=False):
        return [0 if empty and not self.number(0, 7) else n for n in self.numbers(self.number(least, most), 1, 5)]

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def axes(self, rank):
        return [axis - self.one(0, rank) for axis in self.rng.permutation(rank)[: self.number(1, rank)].tolist()]

    def floats(self, *shape):
        return np.asarray(self.rng.normal(size=shape), F32)

    def integers(self, dtype, shape, low=None, high=None):
        low, high = np.iinfo(dtype).min if low is None else low, np.iinfo(dtype).max if high is None else high
        return np.asarray(self.rng.integers(low, high, shape, dtype, endpoint=True))

    def small(self, dtype, shape):
        """With many ties."""
        return self.integers(I64, shape, 0 if np.dtype(dtype).kind in "ub" else -3, 3).astype(dtype)

    def edges(self, dtype, shape):
        if np.dtype(dtype).kind == "f":
            values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1, -1, 3, -7, 100, -100]
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            values = [low, low + 1, high, high - 1, 0, 1, 2, 3, 7, *[-1, -2, -7] * (low < 0)]
        return np.asarray(self.rng.choice(np.array(values, dtype), shape))

    def window(self, axes, dilated=True):
        kernel, auto_pad = self.numbers(axes, 1, 3), self.one(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = None if auto_pad else [self.number(0, size - 1) for size in kernel * 2]
        dilations = self.maybe(self.numbers(axes, 1, 2)) if dilated and not auto_pad else None
        strides = [self.number(1, size if auto_pad else 3) for size in kernel]
        return {"kernel_shape": kernel, "auto_pad": auto_pad, "pads": pads, "dilations": dilations, "strides": strides}


CALLS = {}


def calls(function):
    CALLS[function.__name__] = function
    return function


@calls
def unary(r):
    names = "Abs Neg Ceil Floor Round Sign Sqrt Reciprocal Exp Log Tanh Erf IsNaN IsInf Relu Sigmoid Softplus Softsign"
    kind = r.one(*f"{names} Elu Selu Celu LeakyRelu ThresholdedRelu HardSigmoid HardSwish Mish Gelu Shrink".split())
    x = r.edges(F32, r.shape(0, empty=True))
    return Call(kind, [np.where(np.isnan(x) & (kind == "Sign"), F32(1), x)])


@calls
def arithmetic(r):
    kind, dtype = r.one("Add", "Sub", "Mul", "Div", "Mod", "Less", "Max"), r.one(F32, np.int8, np.int32, I64, np.uint8)
    a, b = r.edges(dtype, shape := r.shape(0, empty=True)), r.edges(dtype, shape[r.number(0, 2) :])
    if kind in ("Div", "Mod") and dtype != F32:  # The processor traps on these.
        b = np.where((b == 0) | (b == -1), dtype(5), b)
    exact_in_float64 = dtype != I64  # ONNX Runtime's `fmod` goes through that.
    return Call(kind, [a, b], {"fmod": 1 if dtype == F32 else r.one(0, int(exact_in_float64))} if kind == "Mod" else {})


@calls
def power(r):
    x, y = (r.small(r.one(F32, np.int32, I64), shape) for shape in [r.shape(0)] * 2)
    return Call("Pow", [x if x.dtype == F32 else np.where(x == 0, x.dtype.type(4), x), y])


@calls
def cast(r):
    dtypes = F32, np.float16, np.float64, np.int8, np.uint8, np.int32, I64, np.uint64
    old, new = np.dtype(r.one(*dtypes)), np.dtype(r.one(bool, *dtypes))
    x = np.array(abs(r.floats(9) * 20), old) if old.kind == "f" and new.kind in "iu" else r.edges(old, r.shape(0))
    return Call("Cast", [x], {"to": helper.np_dtype_to_tensor_dtype(new)})


@calls
def clip(r):
    x = r.small(dtype := r.one(F32, np.int8, I64), r.shape(0, empty=True))
    if dtype == F32 and r.one(0, 1):
        return Call("Clip", [x], {"min": r.maybe(-1.5), "max": r.maybe(0.5)}, 10)
    return Call("Clip", [x, r.maybe(r.small(dtype, ())), r.maybe(r.small(dtype, ()))])


@calls
def reduction(r):
    kind = r.one("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    x = r.small(F32 if "Log" in kind else r.one(F32, np.int32, I64), r.shape(0, empty=kind != "Mean"))
    axes, options = r.maybe(r.axes(x.ndim)) if x.ndim else None, {"keepdims": r.one(0, 1)}
    if axes and not x.size:  # There ONNX Runtime ignores a negative axis.
        axes = [axis % x.ndim for axis in axes]
    if r.one(0, 1):
        return Call(f"Reduce{kind}", [x], options | {"axes": axes}, 11)
    return Call(f"Reduce{kind}", [x, axes], options | {"noop_with_empty_axes": r.one(0, 1)})


@calls
def along_an_axis(r):
    x = r.small(r.one(F32, np.int32), r.shape())
    axis, flag, other = r.axis(x.ndim), r.one(0, 1), r.one(0, 1)
    return r.one(
        Call(r.one("ArgMax", "ArgMin"), [x], {"axis": axis, "keepdims": flag, "select_last_index": other}),
        Call("TopK", [x, [r.number(0, x.shape[axis])]], {"axis": axis, "largest": flag}, outputs=2),
        Call("CumSum", [x, I64(axis)], {"exclusive": flag, "reverse": other}),
        Call(r.one("Softmax", "LogSoftmax", "Hardmax"), [x.astype(F32)], {"axis": axis}, r.one(11, 13)),
        Call("Unique", [x.astype(F32)], {"sorted": flag}, outputs=4),
    )


@calls
def slicing(r):
    x = r.floats(*r.shape(empty=True))
    count = len(axes := r.axes(x.ndim))
    starts, ends = ([r.one(*range(-7, 8), HUGE - 1, -HUGE - 1) for _ in axes] for _ in range(2))
    if not r.number(0, 3):
        return Call("Slice", [x], {"starts": starts, "ends": ends, "axes": [axis % x.ndim for axis in axes]}, 9)
    return Call("Slice", [x, starts, ends, axes, r.maybe([r.one(1, 2, 3, -1, -2, 99, -99) for _ in range(count)])])


@calls
def pad(r):
    x, mode = r.small(r.one(F32, np.int32), r.shape()), r.one("constant", "reflect", "edge", "wrap")
    axes = r.maybe(r.axes(x.ndim))
    pads = [r.number(-(x.shape[axis] // 3), 2) for axis in (axes or list(range(x.ndim))) * 2]
    return Call("Pad", [x, pads, r.one(None, np.array(7, x.dtype), x.dtype.type(5)), axes], {"mode": mode})


@calls
def rearranging(r):
    x = r.small(r.one(F32, I64, bool), r.shape(2, empty=True))
    axis, blocks = r.axis(x.ndim), {"blocksize": 2, "mode": r.one("DCR", "CRD")}
    return r.one(
        Call("Tile", [x, r.numbers(x.ndim, 0, 3)]),
        Call("Split", [x], {"axis": axis, "num_outputs": 2}, outputs=2),
        Call("Trilu", [x, r.maybe(I64(r.number(-6, 6)))], {"upper": r.one(0, 1)}),
        Call("Expand", [x, [2, *[1] * x.ndim]]),
        Call("Flatten", [x], {"axis": axis}),
        Call("Concat", [x, x], {"axis": axis}),
        Call("NonZero", [x]),
        Call("Compress", [x, r.small(bool, x.shape[axis])], {"axis": axis}),
        Call("DepthToSpace", [r.floats(2, 8, 2, 3)], blocks),
        Call("OneHot", [r.integers(I64, r.shape(), -5, 5), [3], r.floats(2)], {"axis": r.one(0, 1, -1, -2)}),
        Call("Range", [I64(r.number(-5, 5)), I64(r.number(-40, 40)), I64(r.one(1, 3, -2))]),
        Call("ReverseSequence", [r.floats(4, 3, 2), r.integers(I64, 3, 1, 4)]),
    )


@calls
def gathering(r):
    x = r.small(r.one(F32, I64), r.shape())
    axis, batch = r.axis(x.ndim), r.number(0, x.ndim - 1)
    low, high, shape = -x.shape[axis], x.shape[axis] - 1, (*x.shape[:batch], *r.shape(0, 2))
    tuples = np.stack([r.integers(I64, shape, -n, n - 1) for n in x.shape[batch : r.number(batch + 1, x.ndim)]], -1)
    return r.one(
        Call("Gather", [x, r.integers(r.one(I64, np.int32), r.shape(0, 2, empty=True), low, high)], {"axis": axis}),
        Call("GatherElements", [x, r.integers(I64, [r.number(1, n) for n in x.shape], low, high)], {"axis": axis}),
        Call("GatherND", [x, tuples], {"batch_dims": batch}),
    )


@calls
def scattering(r):
    x, reduction = r.small(r.one(F32, I64), r.shape()), r.one("none", "add", "mul", "max", "min")
    if r.one(0, 1):
        axis, shape = r.axis(x.ndim), [r.number(1, n) for n in x.shape]
        places = r.integers(I64, shape, -x.shape[axis], x.shape[axis] - 1)
        return Call("ScatterElements", [x, places, r.small(x.dtype, shape)], {"axis": axis, "reduction": reduction})
    shape, count = r.shape(0, 2), r.number(1, x.ndim)
    places = np.stack([r.integers(I64, shape, -n, n - 1) for n in x.shape[:count]], -1)
    return Call("ScatterND", [x, places, r.small(x.dtype, (*shape, *x.shape[count:]))], {"reduction": reduction})


@calls
def product(r):
    rows, inner, columns = r.numbers(3, 1, 4)
    first, second, bias = r.one(0, 1), r.one(0, 1), r.maybe(r.floats(*r.one((), (columns,), (rows, 1))))
    a, b = r.floats(*(rows, inner)[:: 1 - 2 * first]), r.floats(*(inner, columns)[:: 1 - 2 * second])
    return r.one(
        Call("Gemm", [a, b, bias], {"transA": first, "transB": second, "alpha": r.maybe(0.5), "beta": r.maybe(2.0)}),
        Call("MatMul", [r.floats(*r.shape(0, 2), inner), r.floats(inner, *r.shape(0, 1))]),
        Call("Einsum", [r.floats(2, rows, inner), r.floats(inner, columns)], {"equation": "...ij, jk -> ...ki"}),
    )


@calls
def convolution(r):
    axes, groups = r.one(1, 2, 2, 3), r.one(1, 1, 2)
    options, (inputs, outputs) = r.window(axes) | {"group": groups}, r.numbers(2, 1, 3)
    x, bias = r.floats(r.number(1, 2), groups * inputs, *r.numbers(axes, 3, 7)), r.maybe(r.floats(groups * outputs))
    if r.one(0, 1):
        return Call("Conv", [x, r.floats(groups * outputs, inputs, *options["kernel_shape"]), bias], options)
    options["output_padding"] = r.maybe([r.number(0, step - 1) for step in options["strides"]])
    if not r.number(0, 3):
        options["output_shape"] = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], options["strides"], strict=True)]
    return Call("ConvTranspose", [x, r.floats(groups * inputs, outputs, *options["kernel_shape"]), bias], options)


@calls
def pool(r):
    options = r.window(axes := r.one(1, 2, 2, 3))
    options["ceil_mode"], shape = 0 if options["auto_pad"] else r.one(0, 1), (2, 2, *r.numbers(axes, 5, 8))
    return r.one(
        Call("MaxPool", [r.small(r.one(F32, np.int8), shape)], options),
        Call("MaxPool", [r.small(F32, shape)], options | {"storage_order": r.one(0, 1)}, outputs=2),
        Call("AveragePool", [r.floats(*shape)], options | {"count_include_pad": r.one(0, 1)}),
        Call("AveragePool", [r.floats(*shape)], options | {"count_include_pad": r.one(0, 1)}),
        Call("LpPool", [r.floats(*shape)], options | {"p": r.one(1, 2, 3)}),
    )


@calls
def normalisation(r):
    x = r.floats(2, 4, *r.numbers(r.number(1, 2), 2, 5))
    axis, vectors = r.axis(x.ndim), [r.floats(4), r.floats(4), r.floats(4), abs(r.floats(4))]
    scale = r.floats(*x.shape[axis:])
    return r.one(
        Call("LayerNormalization", [x, scale, r.maybe(scale + 1)], {"axis": axis}, outputs=r.one(1, 3)),
        Call("RMSNormalization", [x, scale], {"axis": axis}, 23),
        Call("BatchNormalization", [x, *vectors], {"momentum": 0.5}, r.one(7, 9, 15)),
        Call("BatchNormalization", [x, *vectors], {"training_mode": 1}, outputs=3),
        Call("InstanceNormalization", [x, *vectors[:2]]),
        Call("GroupNormalization", [x, *vectors[:2]], {"num_groups": 2}),
        Call("LpNormalization", [x], {"axis": axis, "p": r.one(1, 2)}),
        Call("LRN", [r.floats(2, 4, 2, 3)], {"size": r.one(1, 3, 5), "alpha": 0.5}),
    )


@calls
def resize(r):
    x, mode = r.floats(1, 2, *r.numbers(2, 2, 9)), r.one("nearest", "nearest", "linear", "cubic")
    scales = [F32(1), F32(1), *(F32(r.one(0.5, 0.6, 0.7, 1.3, 1.5, 2, 3)) for _ in range(2))]
    if mode != "cubic" and not r.number(0, 4):
        return Call("Resize", [x, np.ma.array(scales)], {"mode": mode}, 10)
    positions = r.one("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", None)
    options = {"mode": mode, "coordinate_transformation_mode": positions or "tf_crop_and_resize"}
    options["nearest_mode"] = r.one("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    options |= {"exclude_outside": r.one(0, 1), "cubic_coeff_a": r.maybe(-0.5)} if mode == "cubic" else {}
    options["antialias"] = r.one(0, 1) if mode != "nearest" and positions == "half_pixel" else 0
    roi = None if positions else np.ma.array([0, 0, 0.13, -0.21, 1, 1, 1.17, 0.83], F32)
    given = r.one([np.ma.array(scales)], [None, [1, 2, *r.numbers(2, 1, 12)]])
    if not positions:  # ONNX Runtime does not crop an axis that keeps its extent.
        given = [np.ma.array(scales)]
    return Call("Resize", [x, roi, *given], options | {"extrapolation_value": 9.0})


@calls
def sampling(r):
    axes = r.one(2, 2, 3)
    x, grid = r.floats(2, 2, *r.numbers(axes, 2, 5)), r.floats(2, *r.numbers(axes, 1, 3), axes)
    options = {"mode": r.one(*["nearest", "linear", "cubic"][: 5 - axes]), "align_corners": r.one(0, 1)}
    boxes = np.sort(r.rng.uniform(-3, 12, (3, 2, 2)).astype(F32), 1).reshape(3, 4)
    bins = {"output_height": 2, "output_width": 3, "sampling_ratio": r.one(0, 2), "spatial_scale": r.maybe(0.5)}
    moved = [r.floats(2, 4, 4, 4), r.floats(2, 2, 2, 2), r.floats(2, 16, 2, 4), r.floats(2), r.floats(2, 8, 2, 4)]
    deformed = {"group": 2, "offset_group": 2, "pads": [0, 1, 1, 0], "strides": [2, 1]}
    return r.one(
        *[Call("GridSample", [x, grid], options | {"padding_mode": r.one("zeros", "border", "reflection")})] * 3,
        Call("RoiAlign", [r.floats(2, 2, 6, 7), boxes, r.integers(I64, 3, 0, 1)], bins, r.one(10, 16)),
        Call("DeformConv", moved[: r.number(3, 5)], deformed, 19),
    )


@calls
def detection(r):
    limits = [[r.number(0, 9)], np.ma.array([r.one(0, 0.1, 0.5)], F32), r.maybe(np.ma.array([r.one(0, 2)], F32))]
    inputs = [abs(r.small(F32, (2, 8, 4))), r.small(F32, (2, 2, 8)), *limits]
    return Call("NonMaxSuppression", inputs, {"center_point_box": r.one(0, 1)})


@calls
def recurrent(r):
    kind, direction = r.one("RNN", "GRU", "LSTM"), r.one("forward", "reverse", "bidirectional")
    ways, rows, usual = 1 + (direction == "bidirectional"), 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind], r.one(0, 1)
    inputs = [r.floats(3, 3, 4), r.floats(ways, rows, 4), r.floats(ways, rows, 2), r.maybe(r.floats(ways, 2 * rows))]
    inputs += [None if usual else r.maybe(r.integers(np.int32, 3, 0, 3)), r.maybe(r.floats(ways, 3, 2))]
    options = {"direction": direction, "hidden_size": 2, "clip": None if usual else r.maybe(0.7)}
    if kind == "GRU":
        options["linear_before_reset"] = usual or r.one(0, 1)
    if kind == "LSTM":
        inputs += [r.maybe(r.floats(ways, 3, 2)), None if usual else r.maybe(r.floats(ways, 6))]
        options["input_forget"] = 0 if usual else r.one(0, 1)
    if not usual and r.one(0, 1):
        options["activations"] = ["HardSigmoid", "Softsign", "Relu"][: max(rows // 2 - 1, 1)] * ways
        options |= {"activation_alpha": [0.3, 0.1][:ways], "activation_beta": [0.4, 0.6][:ways]}
    return Call(kind, inputs, options, outputs=2 + (kind == "LSTM"))


@calls
def quantisation(r):
    dtype, shape = r.one(np.uint8, np.int8, np.int16), r.shape(2)
    axis, block = r.axis(len(shape)), r.one(0, 0, 2)
    each = [-(-n // 2) if place == axis % len(shape) else n for place, n in enumerate(shape)]
    each = each if block else r.one((), shape[axis])
    scale, zero = r.rng.choice(F32([0.5, 0.25, 2, 0.3]), each)[...], r.integers(dtype, each, 0, 9)
    halves = np.asarray(r.integers(I64, shape, -700, 700) / 4, F32)
    return r.one(
        Call("QuantizeLinear", [halves, np.asarray(scale), zero], {"axis": axis, "block_size": block}),
        Call(
            "DequantizeLinear", [r.integers(dtype, shape), np.asarray(scale), zero], {"axis": axis, "block_size": block}
        ),
        Call("DynamicQuantizeLinear", [r.one(halves, abs(halves), -abs(halves), halves * 0)], outputs=3),
    )


@calls
def integer_product(r):
    def operand(*shape):
        return r.integers(np.uint8, shape), np.array(r.one(0.02, 0.013), F32), r.integers(np.uint8, ())

    inner, window = r.one(3, 700), r.window(2) | {"group": 2}
    a, b, result = operand(2, 3, inner), operand(inner, 4), (np.array(0.7, F32), np.array(128, np.uint8))
    x, w = operand(2, 4, 5, 6), operand(4, 2, *window["kernel_shape"])
    return r.one(
        Call("MatMulInteger", [a[0], b[0], r.maybe(a[2]), r.one(None, b[2], r.integers(np.uint8, 4))]),
        Call("QLinearMatMul", [*a, *b, *result]),
        Call("ConvInteger", [x[0], w[0], x[2], w[2]], window),
        Call("QLinearConv", [*x, w[0], abs(r.floats(4)) / 50, w[2], *result, r.integers(np.int32, 4, -99, 99)], window),
    )


@calls
def attention(r):
    heads, queries, keys, past = r.one(1, 2), r.number(1, 3), r.number(1, 3), r.one(0, 2)
    inputs = [r.floats(2, 2, queries, 4), r.floats(2, heads, keys, 4), r.floats(2, heads, keys, 6)]
    mask = r.floats(*r.one((), (2, 1), (2, 2)), queries, keys + past)
    inputs += [r.one(None, mask, (mask > 0) | (np.arange(keys + past) == 0))]
    inputs += [r.floats(2, heads, past, 4), r.floats(2, heads, past, 6)] if past else []
    causal = r.one(0, int(queries > 1))  # ONNX Runtime lets a single query see all keys.
    options = {"is_causal": causal, "scale": r.maybe(0.3), "softcap": r.one(None, None, 2.0)}
    turned = {"interleaved": r.one(0, 1), "rotary_embedding_dim": 4, "num_heads": 2}
    angles = [r.floats(5, 2), r.floats(5, 2), r.integers(I64, (2, 3), 0, 4)]
    return r.one(
        *[Call("Attention", inputs, options, 23, 3 if past else 1)] * 2,
        Call("RotaryEmbedding", [r.floats(*r.one((2, 2, 3, 4), (2, 3, 12))), *angles], turned, 23),
    )


@calls
def signal(r):
    x = r.floats(2, r.number(4, 9), r.one(1, 2))
    real = int(x.shape[2] == 1)
    return r.one(
        Call("DFT", [x, r.maybe(I64(r.number(3, 10)))], r.one({"inverse": 1}, {"onesided": real}), r.one(17, 20)),
        Call("STFT", [x[..., :1], I64(r.number(1, 3)), r.maybe(r.floats(4)), I64(4)], {"onesided": r.one(0, 1)}),
    )


@calls
def loss(r):
    x, options = r.floats(3, 4, *r.shape(0, 1)), {"reduction": r.one("none", "sum", "mean"), "ignore_index": r.maybe(9)}
    inputs = [x, r.integers(I64, (3, *x.shape[2:]), 0, 3), r.maybe(abs(r.floats(4)))]
    return Call(r.one("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"), inputs, options)


@calls
def microsoft(r):
    x, vectors = r.floats(2, 3, 4), [r.floats(4) for _ in range(3)]
    tables = [r.integers(np.int32, (2, 3), 0, 1) for _ in range(2)] + [r.floats(3, 4) for _ in range(3)]
    mask = np.array([[1, 1, 0], [1, 0, 0]], np.int32)
    flags = {name: r.one(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    kind, inputs, options, outputs = r.one(
        (r.one("Gelu", "QuickGelu", "FastGelu"), [x], {}, 1),
        (r.one("BiasGelu", "FastGelu"), [x, vectors[0]], {}, 1),
        ("FusedMatMul", [r.floats(3, 3, 3), r.floats(3, 3, 3)], flags | {"alpha": 0.5}, 1),
        ("SkipLayerNormalization", [x, x * x, *vectors[: r.number(1, 3)]], {"epsilon": 1e-3}, 1),
        ("SkipSimplifiedLayerNormalization", [x, x * x, *vectors[: r.number(1, 2)]], {"epsilon": 1e-3}, 1),
        ("EmbedLayerNormalization", [*tables, *vectors[:2], r.maybe(mask)], {"epsilon": 1e-3}, 3),
    )
    return Call(f"com.microsoft.{kind}", inputs, options, 1, outputs)


@calls
def microsoft_products(r):
    x, bits = r.floats(2, 3, 4), r.one(4, 8)
    masks = r.one(None, np.int32([2, 3]), np.int32([[1, 0, 1], [1, 0, 0]])), r.maybe(r.floats(2, 2, 3, 3))
    heads = {"num_heads": 2, "scale": r.maybe(0.4), "unidirectional": r.one(0, 1)}
    packed = [r.floats(2, 40), r.integers(np.uint8, (5, 3, 2 * bits)), r.floats(15) / (1 << bits)]
    packed += [r.maybe(r.integers(np.uint8, 10 if bits == 4 else 15)), None, r.maybe(r.floats(5))]
    factor = [r.integers(np.uint8, (4, 5)), r.floats(5) / 99, r.integers(np.uint8, 5), r.maybe(r.floats(5))]
    kind, inputs, options = r.one(
        ("Attention", [x, r.floats(4, 12), r.floats(12), masks[0], None, masks[1]], heads),
        ("MultiHeadAttention", [x, x * x, -x, r.maybe(r.floats(12)), *masks], heads),
        ("MatMulNBits", packed, {"K": 40, "N": 5, "bits": bits, "block_size": 16}),
        ("DynamicQuantizeMatMul", [x, *factor], {}),
    )
    return Call(f"com.microsoft.{kind}", inputs, options, 1)


@calls
def classical(r):
    x, row = r.floats(3, 4), r.floats(4).tolist()
    linear = {"coefficients": r.floats(8).tolist(), "intercepts": row[:2]}
    labelled = linear | {"classlabels_ints": [5, 7], "post_transform": r.one("NONE", "LOGISTIC", "SOFTMAX")}
    kind, inputs, options, outputs = r.one(
        ("Scaler", [x], {"offset": row, "scale": row[::-1]}, 1),
        ("Normalizer", [x], {"norm": r.one("L1", "L2")}, 1),
        (
            "Imputer",
            [r.edges(F32, (3, 4))],
            {"imputed_value_floats": row, "replaced_value_float": r.one(np.nan, 1.0)},
            1,
        ),
        ("ArrayFeatureExtractor", [r.one(x, x[0]), r.integers(I64, r.shape(1, 2), 0, 3)], {}, 1),
        ("LinearRegressor", [x], linear | {"targets": 2}, 1),
        ("LinearClassifier", [x], labelled, 2),
    )
    return Call(f"ai.onnx.ml.{kind}", inputs, options, 1, outputs)
