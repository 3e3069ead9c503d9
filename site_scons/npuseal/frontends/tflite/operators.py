"""Each TFLite operator as ONNX nodes. A function adds them to the Builder, or raises UnsupportedError."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tflite

from npuseal.frontends.tflite.builder import BOUNDS, Builder, UnsupportedError, bounds_of, is_quantised
from npuseal.frontends.tflite.model import Operator, Tensor
from npuseal.frontends.tflite.operands import (
    activation_of,
    axis_of,
    input_of,
    integers_of,
    operands_of,
    require_rank,
    unscaled,
)
from npuseal.graph.model import Array, Shape

NCHW = "/nchw"  # follows the name of a convolution's or pool's result, before it is transposed back to NHWC
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def _bias(builder: Builder, op: Operator, x: Tensor, weights: Tensor) -> list[Tensor]:
    """No tensor or one. The first axis of `weights` is the output's channel."""
    if len(weights.scales) > 1 and weights.axis != 0:
        raise UnsupportedError("its weights must have one scale, or one for each output channel")
    if len(op.inputs) < 3 or (bias := op.inputs[2]) is None:
        return []
    dtype = "float32" if not is_quantised(x) else "int64" if (x.dtype, bias.dtype) == ("int16", "int64") else "int32"
    if bias.data is None or (bias.dtype, bias.shape) != (dtype, weights.shape[:1]):
        raise UnsupportedError(f"its bias must be one constant {dtype} for each output channel")
    if dtype == "float32":
        return [bias]
    # LiteRT adds the codes to the accumulator, and ignores the scale that the file gives them.
    with np.errstate(over="ignore"):
        scales = np.float32(x.scales[0]) * np.array(weights.scales, np.float32)
    if dtype == "int64":  # no DQ takes that
        return [builder.floats(bias, bias.data * scales.astype(np.float64))]
    return [builder.bias(bias, bias.data, tuple(scales.tolist()))]


def _window(op: Operator, x: Tensor, kernel: Shape, dilations: Shape = (1, 1)) -> dict[str, Any]:
    strides = op.options.stride_h, op.options.stride_w
    if min(*kernel, *strides, *dilations) < 1:
        raise UnsupportedError("its window, strides and dilations must be positive")
    totals = [0, 0]
    if op.options.padding == tflite.Padding.SAME:
        axes = zip(x.shape[1:3], kernel, strides, dilations, strict=True)
        totals = [max((window - 1) * dilation - (size - 1) % stride, 0) for size, window, stride, dilation in axes]
    elif op.options.padding != tflite.Padding.VALID:
        raise UnsupportedError(f"expected SAME or VALID padding, found {op.options.padding}")
    pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return {"kernel_shape": kernel, "strides": strides, "pads": pads}


def _in_nchw(builder: Builder, op_type: str, inputs: Sequence[Any], y: Tensor, **attributes: Any) -> None:  # noqa: ANN401
    result = builder.like(y, NCHW, tuple(y.shape[axis] for axis in TO_NCHW))
    builder.apply(op_type, [builder.transposed(inputs[0], TO_NCHW), *inputs[1:]], [result], **attributes)
    builder.apply("Transpose", [result], [y], is_main=False, perm=TO_NHWC)


def convolution(to_oihw: Shape, builder: Builder, op: Operator) -> None:
    x, weights, y = operands_of(op, 0, 1)
    require_rank(4, x, weights, y)
    if weights.data is None:
        raise UnsupportedError("its weights must be constant")
    if weights.dtype == "int8" and any(weights.zero_points):  # LiteRT's kernels take them to be 0
        raise UnsupportedError("its int8 weights must have the zero point 0")
    weights = builder.transposed(weights, to_oihw)
    group, rest = divmod(x.shape[3], weights.shape[1])
    if rest or weights.shape[0] % group:
        raise UnsupportedError("its weights do not fit the channels of its input")
    dilations = op.options.dilation_h_factor, op.options.dilation_w_factor
    window = _window(op, x, weights.shape[2:], dilations)
    inputs = [x, weights, *_bias(builder, op, x, weights)]
    _in_nchw(builder, "Conv", inputs, y, activation=activation_of(op), group=group, dilations=dilations, **window)


def pool(op_type: str, builder: Builder, op: Operator) -> None:
    """ONNX's default is LiteRT's: an average does not count the padding."""
    x, y = unscaled(op)
    require_rank(4, x, y)
    window = _window(op, x, (op.options.filter_height, op.options.filter_width))
    _in_nchw(builder, op_type, [x], y, activation=activation_of(op), **window)


def mean(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    if len(x.shape) != 4 or {axis_of(axis, x) for axis in integers_of(op, 1, "axes")} != {1, 2}:
        reduction("ReduceMean", builder, op)
        return
    if len(y.shape) == 4:
        _in_nchw(builder, "GlobalAveragePool", [x], y)
        return
    pooled = builder.like(y, "/pooled", (x.shape[0], x.shape[3], 1, 1))
    builder.apply("GlobalAveragePool", [builder.transposed(x, TO_NCHW)], [pooled])
    builder.reshape(pooled, y)


def reduction(op_type: str, builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    axes = sorted({axis_of(axis, x) for axis in integers_of(op, 1, "axes")})
    keeps = int(op.options.keep_dims)
    builder.apply(op_type, [x, np.array(axes, np.int64)], [y], keepdims=keeps, noop_with_empty_axes=int(not axes))


def transposed_convolution(builder: Builder, op: Operator) -> None:
    """Its inputs are the output's shape, the weights, the data and the bias."""
    x, weights, y = operands_of(op, 2, 1)
    require_rank(4, x, weights, y)
    if weights.data is None or (weights.dtype == "int8" and any(weights.zero_points)):
        raise UnsupportedError("its weights must be constant, and int8 ones must have the zero point 0")
    bias = _bias(builder, replace(op, inputs=op.inputs[1:]), x, weights)
    window = _window(op, y, weights.shape[1:3])  # that of the convolution which it undoes
    axes = zip(x.shape[1:3], y.shape[1:3], weights.shape[1:3], window["strides"], strict=True)
    more = [new - (old - 1) * stride - size for old, new, size, stride in axes]
    window["output_padding"] = np.add(more, np.reshape(window["pads"], (2, 2)).sum(0)).tolist()
    inputs = [x, builder.transposed(weights, (3, 0, 1, 2)), *bias]
    _in_nchw(builder, "ConvTranspose", inputs, y, activation=activation_of(op), **window)


def mediapipe_transposed_convolution(builder: Builder, op: Operator) -> None:
    """MediaPipe's own operator. Its options are three integers: the padding, where 1 is SAME, and two strides."""
    if len(op.custom_options) < 12:
        raise UnsupportedError("its options are missing")
    padding, stride_w, stride_h = struct.unpack_from("<3i", op.custom_options)
    options = replace(op.options, padding=padding - 1, stride_h=stride_h, stride_w=stride_w)
    x, weights, bias = (input_of(op, index) for index in range(3))
    transposed_convolution(builder, replace(op, inputs=(None, weights, x, bias), options=options))


def resize_linear(builder: Builder, op: Operator) -> None:
    x, y = _resized(op)
    corners, centres = op.options.align_corners, op.options.half_pixel_centers
    mode = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    sizes = np.array([y.shape[axis] for axis in TO_NCHW], np.int64)
    _in_nchw(builder, "Resize", [x, None, None, sizes], y, mode="linear", coordinate_transformation_mode=mode)


def resize_nearest(builder: Builder, op: Operator) -> None:
    x, y = _resized(op)
    rows, columns = (_nearest(op, x.shape[axis], y.shape[axis]) for axis in (1, 2))
    repeated = (np.arange(x.shape[axis]).repeat(y.shape[axis] // x.shape[axis]) for axis in (1, 2))
    if all(map(np.array_equal, (rows, columns), repeated)):
        sizes = np.array([y.shape[axis] for axis in TO_NCHW], np.int64)
        _in_nchw(builder, "Resize", [x, None, None, sizes], y, mode="nearest")
        return
    taller = builder.like(y, "/rows", (*y.shape[:2], *x.shape[2:]))
    builder.apply("Gather", [x, rows], [taller], is_main=False, axis=1)
    builder.apply("Gather", [taller, columns], [y], axis=2)


def _resized(op: Operator) -> tuple[Tensor, Tensor]:
    x, y = unscaled(op)
    require_rank(4, x, y)
    if (size := integers_of(op, 1, "size", 2)) != list(y.shape[1:3]):
        raise UnsupportedError(f"the file gives shape {list(y.shape)} to a result of size {size}")
    return x, y


def _nearest(op: Operator, old: int, new: int) -> Array:
    """Which old index each new one takes. At a tie the last bit decides, so this is in float32, as LiteRT's is."""
    corners, offset = op.options.align_corners, np.float32(0.5 * op.options.half_pixel_centers)
    step = np.float32(old - 1) / np.float32(new - 1) if corners and new > 1 else np.float32(old) / np.float32(new)
    origins = ((np.arange(new, dtype=np.float32) + offset) * step).astype(np.float64)
    return np.asarray(np.minimum(np.floor(origins + 0.5 * corners), old - 1), np.int64)


def blocks(op_type: str, builder: Builder, op: Operator) -> None:
    x, y = unscaled(op)
    require_rank(4, x, y)
    if op.options.block_size < 1:
        raise UnsupportedError("its block size must be positive")
    _in_nchw(builder, op_type, [x], y, blocksize=op.options.block_size)


def pad(builder: Builder, op: Operator) -> None:
    x, y = unscaled(op)
    pads = np.array(integers_of(op, 1, "paddings", 2 * len(x.shape)), np.int64).reshape(-1, 2).T.ravel()
    if op.options.mode:
        raise UnsupportedError("only the mode REFLECT is supported")
    value = None
    if len(op.inputs) > 2 and (given := op.inputs[2]):
        if given.data is None or given.data.size != 1:
            raise UnsupportedError("its value must be one constant")
        scale, zero_point = (x.scales[0], x.zero_points[0]) if is_quantised(x) else (1, 0)
        value = np.array((given.data.item() - zero_point) * scale, np.float32)
    builder.apply("Pad", [x, pads, value], [y], mode="reflect" if op.kind == "MIRROR_PAD" else "constant")


def tile(builder: Builder, op: Operator) -> None:
    x, y = unscaled(op)
    builder.apply("Tile", [x, np.array(integers_of(op, 1, "multiples", len(x.shape)), np.int64)], [y])


def gather(builder: Builder, op: Operator) -> None:
    (x, y), indices = unscaled(op), integers_of(op, 1, "indices")
    axis = axis_of(op.options.axis, x)
    if op.options.batch_dims or not all(0 <= index < x.shape[axis] for index in indices):
        raise UnsupportedError("its indices must lie within one axis, and have no batch")
    builder.apply("Gather", [x, np.array(indices, np.int64).reshape(input_of(op, 1).shape)], [y], axis=axis)


def pack(builder: Builder, op: Operator) -> None:
    *parts, y = operands_of(op, *range(len(op.inputs)))
    axis = axis_of(op.options.axis, y)
    rows = [builder.like(part, "/row", (*y.shape[:axis], 1, *y.shape[axis + 1 :])) for part in parts]
    for part, row in zip(parts, rows, strict=True):
        builder.reshape(part, row)
    builder.apply("Concat", rows, [y], axis=axis)


def unpack(builder: Builder, op: Operator) -> None:
    x, *parts = unscaled(op, outputs=len(op.outputs))
    axis = axis_of(op.options.axis, x)
    if len(parts) != x.shape[axis]:
        raise UnsupportedError(f"expected {x.shape[axis]} outputs, found {len(parts)}")
    for index, part in enumerate(parts):
        builder.apply("Gather", [x, np.array(index, np.int64)], [part], is_main=not index, axis=axis)


def gelu(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    builder.apply("Gelu", [x], [y], approximate="tanh" if op.options.approximate else "none")


def fully_connected(builder: Builder, op: Operator) -> None:
    x, weights, y = operands_of(op, 0, 1)
    require_rank(2, weights)
    if op.options.weights_format:
        raise UnsupportedError("shuffled weights are not supported")
    units, depth = weights.shape
    batch, rest = divmod(math.prod(x.shape), depth)
    if rest:
        raise UnsupportedError("its weights do not fit the size of its input")
    rows = x
    if x.shape != (batch, depth):
        rows = builder.like(x, "/input", (batch, depth))
        builder.reshape(x, rows)
    result = y if y.shape == (batch, units) else builder.like(y, "/rows", (batch, units))
    inputs = [rows, weights, *_bias(builder, op, x, weights)]
    builder.apply("Gemm", inputs, [result], activation=activation_of(op), transB=1)
    if result is not y:  # keep_num_dims
        builder.reshape(result, y)


def batch_matmul(builder: Builder, op: Operator) -> None:
    *factors, y = operands_of(op, 0, 1)
    for index, is_transposed in enumerate((op.options.adj_x, op.options.adj_y)):
        if (rank := len(factors[index].shape)) < 2:
            raise UnsupportedError(f"expected a tensor with 2 axes or more, found {rank}")
        if is_transposed:
            factors[index] = builder.transposed(factors[index], (*range(rank - 2), rank - 1, rank - 2))
    builder.apply("MatMul", factors, [y])


def binary(op_type: str, builder: Builder, op: Operator) -> None:
    a, b, y = operands_of(op, 0, 1)
    builder.apply(op_type, [a, b], [y], activation=activation_of(op))


def extremum(op_type: str, builder: Builder, op: Operator) -> None:
    """LiteRT compares the codes, whatever their scales say."""
    unscaled(op, 0)
    unscaled(op, 1)
    binary(op_type, builder, op)


def unary(op_type: str, builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    builder.apply(op_type, [x], [y])


def clip(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    builder.apply("Clip", [x, *bounds_of(op.kind)], [y])


def leaky_relu(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    builder.apply("LeakyRelu", [x], [y], alpha=float(op.options.alpha))


def softmax(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    if op.options.beta != 1:
        raise UnsupportedError(f"expected beta 1, found {op.options.beta:g}")
    builder.apply("Softmax", [x], [y], axis=axis_of(-1, x))


def concatenation(builder: Builder, op: Operator) -> None:
    *parts, y = operands_of(op, *(index for index, x in enumerate(op.inputs) if not (x and 0 in x.shape)))
    require_rank(len(y.shape), *parts)
    builder.apply("Concat", parts, [y], activation=activation_of(op), axis=axis_of(op.options.axis, y))


def split(x_index: int, axis_index: int, builder: Builder, op: Operator) -> None:
    x, *parts = unscaled(op, x_index, outputs=len(op.outputs))
    require_rank(len(x.shape), *parts)
    axis = axis_of(integers_of(op, axis_index, "axis", 1)[0], x)
    builder.apply("Split", [x, np.array([part.shape[axis] for part in parts], np.int64)], parts, axis=axis)


def reshape(builder: Builder, op: Operator) -> None:
    """The output has its shape in the file, so the operators that compute that shape are not needed."""
    x, y = unscaled(op)
    builder.reshape(x, y, is_main=True)


def transpose(builder: Builder, op: Operator) -> None:
    x, y = unscaled(op)
    perm = [axis_of(axis, x) for axis in integers_of(op, 1, "permutation", len(x.shape))]
    if len(set(perm)) != len(perm):
        raise UnsupportedError("its permutation repeats an axis")
    builder.apply("Transpose", [x], [y], perm=perm)


def _slice(builder: Builder, x: Tensor, y: Tensor, slices: list[slice]) -> None:
    """`y` may lack axes of which one index is taken."""
    taken = [range(size)[each] for size, each in zip(x.shape, slices, strict=True)]
    shape = tuple(len(each) for each in taken)
    starts, steps = [each.start for each in taken], [each.step for each in taken]
    # A range that runs down to index 0 stops at -1, which to ONNX is the last index.
    ends = [each.stop if each.stop >= 0 else -size - 1 for size, each in zip(x.shape, taken, strict=True)]
    result = y if y.shape == shape else builder.like(y, "/sliced", shape)
    settings = [np.array(each, np.int64) for each in (starts, ends, range(len(shape)), steps)]
    builder.apply("Slice", [x, *settings], [result])
    if result is not y:
        builder.reshape(result, y)


def plain_slice(builder: Builder, op: Operator) -> None:
    x, y = unscaled(op)
    bounds = zip(integers_of(op, 1, "begin", len(x.shape)), integers_of(op, 2, "size", len(x.shape)), strict=True)
    _slice(builder, x, y, [slice(begin, None if size == -1 else begin + size) for begin, size in bounds])


def reverse(builder: Builder, op: Operator) -> None:
    x, y = unscaled(op)
    axes = {axis_of(axis, x) for axis in integers_of(op, 1, "axes")}
    _slice(builder, x, y, [slice(None, None, -1 if axis in axes else 1) for axis in range(len(x.shape))])


def strided_slice(builder: Builder, op: Operator) -> None:
    x, y = unscaled(op)
    options = op.options
    if options.ellipsis_mask or options.new_axis_mask or options.offset:
        raise UnsupportedError("ellipsis_mask, new_axis_mask and offset are not supported")
    begins = integers_of(op, 1, "begin")
    ends, strides = integers_of(op, 2, "end", len(begins)), integers_of(op, 3, "strides", len(begins))
    if len(begins) > len(x.shape) or 0 in strides:
        raise UnsupportedError("expected at most one stride for each axis, and none that is 0")
    slices = [slice(None)] * len(x.shape)
    for axis, stride in enumerate(strides):
        begin = None if options.begin_mask >> axis & 1 else begins[axis]
        end = None if options.end_mask >> axis & 1 else ends[axis]
        slices[axis] = slice(begin, end, stride)
        if options.shrink_axis_mask >> axis & 1:
            start, _, _ = slices[axis].indices(x.shape[axis])
            slices[axis] = slice(start, start + 1)
    _slice(builder, x, y, slices)


def _converted(op: Operator) -> tuple[Tensor, Tensor]:
    x, y = input_of(op, 0), op.outputs[0]
    if len(op.outputs) != 1 or x.shape != y.shape:
        raise UnsupportedError("expected one output, with the shape of its input")
    return x, y


def quantize(builder: Builder, op: Operator) -> None:
    x, y = _converted(op)
    if not is_quantised(y):
        raise UnsupportedError("expected a quantised output, found float32")
    if is_quantised(x):
        builder.apply("Identity", [x], [y])
    else:
        builder.convert("QuantizeLinear", y, x.name, y.name, builder.label)


def dequantize(builder: Builder, op: Operator) -> None:
    x, y = _converted(op)
    if is_quantised(y):
        raise UnsupportedError(f"expected a float32 output, found {y.dtype}")
    if not is_quantised(x):
        raise UnsupportedError("expected a quantised input, found float32")
    builder.convert("DequantizeLinear", x, x.name, y.name, builder.label)


OPERATORS: dict[str, Callable[[Builder, Operator], None]] = {
    "ADD": partial(binary, "Add"),
    "AVERAGE_POOL_2D": partial(pool, "AveragePool"),
    "BATCH_MATMUL": batch_matmul,
    "CONCATENATION": concatenation,
    "CONV_2D": partial(convolution, (0, 3, 1, 2)),  # from OHWI
    "DEPTHWISE_CONV_2D": partial(convolution, (3, 0, 1, 2)),  # from 1HWO
    "DEQUANTIZE": dequantize,
    "EXPAND_DIMS": reshape,
    "FULLY_CONNECTED": fully_connected,
    "LEAKY_RELU": leaky_relu,
    "LOGISTIC": partial(unary, "Sigmoid"),
    "MAX_POOL_2D": partial(pool, "MaxPool"),
    "MEAN": mean,
    "MUL": partial(binary, "Mul"),
    "QUANTIZE": quantize,
    "RELU": partial(unary, "Relu"),
    "RESHAPE": reshape,
    "REVERSE_V2": reverse,
    "SLICE": plain_slice,
    "SOFTMAX": softmax,
    "SPLIT": partial(split, 1, 0),
    "SPLIT_V": partial(split, 0, 2),
    "SQUEEZE": reshape,
    "STRIDED_SLICE": strided_slice,
    "SUB": partial(binary, "Sub"),
    "TANH": partial(unary, "Tanh"),
    "TRANSPOSE": transpose,
    **dict.fromkeys(BOUNDS, clip),
    **{op.upper(): partial(unary, op) for op in ("Abs", "Elu", "Exp", "Log", "Neg", "Sqrt")},
    **{op.upper(): partial(binary, op) for op in ("Div", "Pow", "PRelu")},
    "MAXIMUM": partial(extremum, "Max"),
    "MINIMUM": partial(extremum, "Min"),
    "HARD_SWISH": partial(unary, "HardSwish"),
    "GELU": gelu,
    **{f"REDUCE_{op.upper()}": partial(reduction, f"Reduce{op}") for op in ("Max", "Min")},
    "SUM": partial(reduction, "ReduceSum"),
    "PAD": pad,
    "PADV2": pad,
    "MIRROR_PAD": pad,
    "TILE": tile,
    "GATHER": gather,
    "PACK": pack,
    "UNPACK": unpack,
    "DEPTH_TO_SPACE": partial(blocks, "DepthToSpace"),
    "SPACE_TO_DEPTH": partial(blocks, "SpaceToDepth"),
    "RESIZE_BILINEAR": resize_linear,
    "RESIZE_NEAREST_NEIGHBOR": resize_nearest,
    "TRANSPOSE_CONV": transposed_convolution,
}
CUSTOM_OPERATORS = {"Convolution2DTransposeBias": mediapipe_transposed_convolution}
