"""Each TFLite operator as ONNX nodes. A function adds them to the Builder, or raises UnsupportedError."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tflite

from npuseal.frontends.tflite.builder import BOUNDS, Builder, UnsupportedError, bounds_of, is_quantised
from npuseal.frontends.tflite.model import Operator, Tensor
from npuseal.frontends.tflite.reader import enum_name
from npuseal.graph.model import Shape

NCHW = "/nchw"  # follows the name of a convolution's or pool's result, before it is transposed back to NHWC
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
WEIGHTED = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"}


def _input(op: Operator, index: int) -> Tensor:
    if index >= len(op.inputs) or (tensor := op.inputs[index]) is None:
        raise UnsupportedError(f"its input {index} is missing")
    return tensor


def _operands(op: Operator, *indices: int, outputs: int = 1) -> list[Tensor]:
    """These inputs and then the outputs, which are all float32 or all codes of one type."""
    if len(op.outputs) != outputs:
        raise UnsupportedError(f"expected {outputs} output, found {len(op.outputs)}")
    tensors = [*(_input(op, index) for index in indices), *op.outputs]
    if len({is_quantised(tensor) for tensor in tensors}) > 1:
        raise UnsupportedError("hybrid operators, which mix float32 and quantised tensors, are not supported")
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise UnsupportedError("expected uint8 or int8, found both")
    weights = op.inputs[1] if op.kind in WEIGHTED else None
    if any(len(each.scales) > 1 and is_quantised(each) for each in tensors if each is not weights):
        raise UnsupportedError("only weights can have a scale for each channel")
    return tensors


def _unscaled(op: Operator, index: int = 0, outputs: int = 1) -> list[Tensor]:
    """The operands of an operator that LiteRT runs on the codes, whatever their scales say."""
    x, *results = _operands(op, index, outputs=outputs)
    for y in results if is_quantised(x) else ():
        if x.zero_points != y.zero_points or not math.isclose(x.scales[0], y.scales[0], rel_tol=1e-5):
            raise UnsupportedError("its input and output must have the same scale and zero point")
    return [x, *results]


def _integers(op: Operator, index: int, what: str, count: int | None = None) -> list[int]:
    data = _input(op, index).data
    if data is None or data.dtype.kind != "i":
        raise UnsupportedError(f"its {what} must be constant integers")
    if count is not None and data.size != count:
        raise UnsupportedError(f"expected {count} numbers for its {what}, found {data.size}")
    return list(data.ravel().tolist())


def _activation(op: Operator) -> str:
    return enum_name(tflite.ActivationFunctionType, op.options.fused_activation_function)


def _require_rank(rank: int, *tensors: Tensor) -> None:
    for tensor in tensors:
        if len(tensor.shape) != rank:
            raise UnsupportedError(f"expected a tensor with {rank} axes, found {len(tensor.shape)}")


def _axis(axis: int, tensor: Tensor) -> int:
    if not -len(tensor.shape) <= axis < len(tensor.shape):
        raise UnsupportedError(f"a tensor with {len(tensor.shape)} axes has no axis {axis}")
    return axis % len(tensor.shape)


def _bias(builder: Builder, op: Operator, x: Tensor, weights: Tensor) -> list[Tensor]:
    """No tensor or one. The first axis of `weights` is the output's channel."""
    if len(weights.scales) > 1 and weights.axis != 0:
        raise UnsupportedError("its weights must have one scale, or one for each output channel")
    if len(op.inputs) < 3 or (bias := op.inputs[2]) is None:
        return []
    dtype = "int32" if is_quantised(x) else "float32"
    if bias.data is None or (bias.dtype, bias.shape) != (dtype, weights.shape[:1]):
        raise UnsupportedError(f"its bias must be one constant {dtype} for each output channel")
    if dtype == "float32":
        return [bias]
    # LiteRT adds the codes to the accumulator, and ignores the scale that the file gives them.
    with np.errstate(over="ignore"):
        scales = np.float32(x.scales[0]) * np.array(weights.scales, np.float32)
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


def _in_nchw(builder: Builder, op_type: str, inputs: Sequence[Tensor], y: Tensor, **attributes: Any) -> None:  # noqa: ANN401
    result = builder.like(y, NCHW, tuple(y.shape[axis] for axis in TO_NCHW))
    builder.apply(op_type, [builder.transposed(inputs[0], TO_NCHW), *inputs[1:]], [result], **attributes)
    builder.apply("Transpose", [result], [y], is_main=False, perm=TO_NHWC)


def convolution(to_oihw: Shape, builder: Builder, op: Operator) -> None:
    x, weights, y = _operands(op, 0, 1)
    _require_rank(4, x, weights, y)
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
    _in_nchw(builder, "Conv", inputs, y, activation=_activation(op), group=group, dilations=dilations, **window)


def pool(op_type: str, builder: Builder, op: Operator) -> None:
    """ONNX's default is LiteRT's: an average does not count the padding."""
    x, y = _unscaled(op)
    _require_rank(4, x, y)
    window = _window(op, x, (op.options.filter_height, op.options.filter_width))
    _in_nchw(builder, op_type, [x], y, activation=_activation(op), **window)


def mean(builder: Builder, op: Operator) -> None:
    x, y = _operands(op, 0)
    if len(x.shape) != 4 or {_axis(axis, x) for axis in _integers(op, 1, "axes")} != {1, 2}:
        raise UnsupportedError("only a mean over the height and width of an NHWC tensor is supported")
    if len(y.shape) == 4:
        _in_nchw(builder, "GlobalAveragePool", [x], y)
        return
    pooled = builder.like(y, "/pooled", (x.shape[0], x.shape[3], 1, 1))
    builder.apply("GlobalAveragePool", [builder.transposed(x, TO_NCHW)], [pooled])
    builder.reshape(pooled, y)


def fully_connected(builder: Builder, op: Operator) -> None:
    x, weights, y = _operands(op, 0, 1)
    _require_rank(2, weights)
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
    builder.apply("Gemm", inputs, [result], activation=_activation(op), transB=1)
    if result is not y:  # keep_num_dims
        builder.reshape(result, y)


def batch_matmul(builder: Builder, op: Operator) -> None:
    *factors, y = _operands(op, 0, 1)
    for index, is_transposed in enumerate((op.options.adj_x, op.options.adj_y)):
        if (rank := len(factors[index].shape)) < 2:
            raise UnsupportedError(f"expected a tensor with 2 axes or more, found {rank}")
        if is_transposed:
            factors[index] = builder.transposed(factors[index], (*range(rank - 2), rank - 1, rank - 2))
    builder.apply("MatMul", factors, [y])


def binary(op_type: str, builder: Builder, op: Operator) -> None:
    a, b, y = _operands(op, 0, 1)
    builder.apply(op_type, [a, b], [y], activation=_activation(op))


def unary(op_type: str, builder: Builder, op: Operator) -> None:
    x, y = _operands(op, 0)
    builder.apply(op_type, [x], [y])


def clip(builder: Builder, op: Operator) -> None:
    x, y = _operands(op, 0)
    builder.apply("Clip", [x, *bounds_of(op.kind)], [y])


def leaky_relu(builder: Builder, op: Operator) -> None:
    x, y = _operands(op, 0)
    builder.apply("LeakyRelu", [x], [y], alpha=float(op.options.alpha))


def softmax(builder: Builder, op: Operator) -> None:
    x, y = _operands(op, 0)
    if op.options.beta != 1:
        raise UnsupportedError(f"expected beta 1, found {op.options.beta:g}")
    builder.apply("Softmax", [x], [y], axis=_axis(-1, x))


def concatenation(builder: Builder, op: Operator) -> None:
    *parts, y = _operands(op, *range(len(op.inputs)))
    _require_rank(len(y.shape), *parts)
    builder.apply("Concat", parts, [y], activation=_activation(op), axis=_axis(op.options.axis, y))


def split(x_index: int, axis_index: int, builder: Builder, op: Operator) -> None:
    x, *parts = _unscaled(op, x_index, outputs=len(op.outputs))
    _require_rank(len(x.shape), *parts)
    axis = _axis(_integers(op, axis_index, "axis", 1)[0], x)
    builder.apply("Split", [x, np.array([part.shape[axis] for part in parts], np.int64)], parts, axis=axis)


def reshape(builder: Builder, op: Operator) -> None:
    """The output has its shape in the file, so the operators that compute that shape are not needed."""
    x, y = _unscaled(op)
    builder.reshape(x, y, is_main=True)


def transpose(builder: Builder, op: Operator) -> None:
    x, y = _unscaled(op)
    perm = [_axis(axis, x) for axis in _integers(op, 1, "permutation", len(x.shape))]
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
    x, y = _unscaled(op)
    bounds = zip(_integers(op, 1, "begin", len(x.shape)), _integers(op, 2, "size", len(x.shape)), strict=True)
    _slice(builder, x, y, [slice(begin, None if size == -1 else begin + size) for begin, size in bounds])


def strided_slice(builder: Builder, op: Operator) -> None:
    x, y = _unscaled(op)
    options = op.options
    if options.ellipsis_mask or options.new_axis_mask or options.offset:
        raise UnsupportedError("ellipsis_mask, new_axis_mask and offset are not supported")
    begins = _integers(op, 1, "begin")
    ends, strides = _integers(op, 2, "end", len(begins)), _integers(op, 3, "strides", len(begins))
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
    x, y = _input(op, 0), op.outputs[0]
    if len(op.outputs) != 1 or x.shape != y.shape:
        raise UnsupportedError("expected one output, with the shape of its input")
    return x, y


def quantize(builder: Builder, op: Operator) -> None:
    x, y = _converted(op)
    if not is_quantised(y):
        raise UnsupportedError("expected a uint8 or int8 output, found float32")
    if is_quantised(x):
        builder.apply("Identity", [x], [y])
    else:
        builder.convert("QuantizeLinear", y, x.name, y.name, builder.label)


def dequantize(builder: Builder, op: Operator) -> None:
    x, y = _converted(op)
    if is_quantised(y):
        raise UnsupportedError(f"expected a float32 output, found {y.dtype}")
    if x.data is not None and x.dtype == "float16":
        builder.fold(y, x.data.astype(np.float32))
    elif not is_quantised(x):
        raise UnsupportedError("expected a uint8 or int8 input, found float32")
    elif x.data is None:
        builder.convert("DequantizeLinear", x, x.name, y.name, builder.label)
    else:
        along = [len(x.scales) if axis == x.axis else 1 for axis in range(len(x.shape))]
        scales, zero_points = (np.array(each, np.float32).reshape(along) for each in (x.scales, x.zero_points))
        with np.errstate(over="ignore"):
            builder.fold(y, np.asarray((x.data - zero_points) * scales))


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
}
