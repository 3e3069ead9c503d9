"""Each way in which a chip computes a node: where it applies, how far it may be from the ideal, and its codes.

Bundles name their rules, so a released rule keeps its name, and each result that the simulator shares. Add another.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from npuseal.backend.chip import functions, nn, shader, sums, tp
from npuseal.graph.model import Array, Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.activations import Activation, Clip, Requantize, Softmax
from npuseal.graph.ops.arithmetic import Add, Div, Max, Min, Mul, Pow, PRelu, Sub
from npuseal.graph.ops.base import FLOAT32_MAX, Operation
from npuseal.graph.ops.layout import Concat, Reshape, Slice, Split, Transpose
from npuseal.graph.ops.matrices import Gemm, MatMul
from npuseal.graph.ops.reductions import ArgMax, LayerNormalization, ReduceMax, ReduceMean, ReduceMin, ReduceSum
from npuseal.graph.ops.resampling import Resize
from npuseal.graph.ops.windows import AveragePool, Conv, GlobalAveragePool, MaxPool, Pool
from npuseal.targets.target import ChipArithmetic

MOVED, UNMODELLED = "moved", "unmodelled"
PRODUCTS, AVERAGES = (Conv, Gemm, MatMul), (AveragePool, GlobalAveragePool)
Kinds = tuple[type[Operation], ...]
Widths = Collection[tuple[int, int]]  # in bits, of the first input and of the result
NARROW, WIDE, EITHER, ANY = [(8, 8)], [(16, 16)], [(8, 8), (16, 16)], [(8, 8), (16, 16), (8, 16), (16, 8)]
WIDE_TABLE_BOUND = 128  # half a code of 8 bits
NN = "ConvolutionReluPoolingLayer2"

# From the codes of a node's operands to those of its results. Each has a leading axis of frames, of 1 for a constant.
Function = Callable[..., Array | list[Array]]


@dataclass(frozen=True)
class Site:
    """A node as a rule sees it. Where nodes are fused to it, `y` has the encoding of the last one's result."""

    chip: ChipArithmetic
    operation: Operation
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def y(self) -> Tensor:
        return self.outputs[0]


@dataclass(frozen=True)
class Rule:
    prepare: Callable[[Site], Function]
    ops: Kinds
    engine: str
    kernels: Collection[str]  # patterns of the vendor's, as a profile names them
    applies: Callable[[Operation, list[Tensor]], bool]
    bound: Callable[[Site], int]  # the furthest that it may be from the ideal result, in codes
    widths: Widths

    def fits(self, graph: Graph, node: Node, y: Tensor, kernels: Collection[tuple[str, str]]) -> bool:
        is_known = all(
            engine == self.engine and any(fnmatchcase(kernel, x) for x in self.kernels) for engine, kernel in kernels
        )
        is_known &= (graph.by_name[node.inputs[0]].bits, y.bits) in self.widths
        operation = operation_of(node)
        return is_known and isinstance(operation, self.ops) and self.applies(operation, graph.select(node.inputs))


RULES: dict[str, Rule] = {}


def rule(
    name: str,
    ops: Kinds,
    *kernels: str,
    applies: Callable[[Operation, list[Tensor]], bool] = lambda *_: True,
    bound: Callable[[Site], int] = lambda _: 1,
    widths: Widths = NARROW,
) -> Callable[[Callable[[Site], Function]], Rule]:
    """A rule's name begins with its engine."""

    def declare(prepare: Callable[[Site], Function]) -> Rule:
        return RULES.setdefault(name, Rule(prepare, ops, name.partition("-")[0], kernels, applies, bound, widths))

    return declare


def is_plain_copy(graph: Graph, node: Node) -> bool:
    """Whether a node only moves data, and keeps its encoding. No engine could round that."""
    encodings = {_unsigned(tensor) for tensor in graph.select(node.inputs + node.outputs)}
    return operation_of(node).is_data_movement and len(encodings) == 1


def _unsigned(tensor: Tensor) -> tuple[object, ...]:
    """The vendor computes int8 as uint8, with every code moved by 128."""
    return tensor.scale, tensor.zero_point + 128 * (tensor.dtype == "int8"), tensor.is_float, tensor.bits


def _has_one_scale(_: Operation, inputs: list[Tensor]) -> bool:
    return inputs[1].is_constant and inputs[1].axis is None


def _product(site: Site, finish: Callable[[Array, Array], Array]) -> Function:
    """`finish` takes the sums and the bias, with the channel last."""
    x, weights, *bias = site.inputs
    summed, offsets = sums.weighted(site.operation, x, weights), bias[0].codes if bias else np.zeros(1, np.int32)
    channel_axis = 2 if isinstance(site.operation, Conv) else -1
    return lambda codes, *_: np.moveaxis(finish(summed(codes), offsets), -1, channel_axis)


@rule("nn-product", PRODUCTS, NN, "FullyConnectedReluLayer", "ConvolutionLayer", applies=_has_one_scale, widths=EITHER)
def nn_product(site: Site) -> Function:
    """Exact sums, times a multiplier of `multiplier_bits`, rounded to even."""
    scales = site.x.scale, site.inputs[1].scale
    return _product(site, lambda summed, bias: nn.requantise(summed + bias, *scales, site.y, site.chip.multiplier_bits))


def _is_per_channel(_: Operation, inputs: list[Tensor]) -> bool:
    return inputs[1].axis is not None


@rule("nn-channel-product", PRODUCTS, NN, applies=_is_per_channel)
def nn_channel_product(site: Site) -> Function:
    """The same, with a multiplier for each channel."""
    weights, bits = site.inputs[1], site.chip.multiplier_bits
    return _product(site, lambda summed, bias: nn.requantise_channels(summed + bias, site.x, weights, site.y, bits))


@rule("nn-add", (Add, Sub), NN, bound=lambda site: nn.add_bound(site.inputs[0], site.inputs[1], site.y))
def nn_add(site: Site) -> Function:
    """A convolution with two 8-bit weights. Its bound is 1 + (A's scale + B's scale) / the result's, rounded up."""
    (a, b), sign = site.inputs, -1 if isinstance(site.operation, Sub) else 1
    return lambda first, second: nn.add(first, second, a, b, site.y, sign, site.chip.multiplier_bits)


@rule("nn-wide-add", (Add, Sub), NN, widths=WIDE)
def nn_wide_add(site: Site) -> Function:
    """In fixed point the two weights are powers of two, so the result is the ideal one."""
    (a, b), sign = site.inputs, -1 if isinstance(site.operation, Sub) else 1
    return lambda first, second: sums.stored((first * a.scale + second * (sign * b.scale)) / site.y.scale, site.y)


@rule("nn-average", AVERAGES, NN, "FullyConnectedReluLayer")
def nn_average(site: Site) -> Function:
    """A convolution whose weights are all 255."""
    return _averaging(site, partial(nn.average, x=site.x, y=site.y, multiplier_bits=site.chip.multiplier_bits))


@rule("nn-maximum", (MaxPool,), NN)
def nn_maximum(site: Site) -> Function:
    """A change of scale, by a convolution with one weight of 255."""
    bits = site.chip.multiplier_bits
    return _copying(site, lambda codes, x, y: nn.average(sums.centred(codes, x), 1, x, y, bits))


@rule("nn-copy", (Concat, Requantize), "ConcatLayer", "TensorCopy")
def nn_copy(site: Site) -> Function:
    """The same convolution, on a chip that has no TP engine."""
    return nn_maximum.prepare(site)


def _averaging(site: Site, finish: Callable[[Array, int], Array]) -> Function:
    """`finish` takes the sums, and the number of values in a window."""

    def average(codes: Array) -> Array:
        summed, counts = sums.pooled(site.operation, codes, site.x)
        return finish(summed, int(counts.max()))

    return average


def _looked_up(table: Array, codes: Array) -> Array:
    return np.asarray(table[codes.astype(np.int32) - np.iinfo(codes.dtype).min])


def _copying(site: Site, convert: Callable[[Array, Tensor, Tensor], Array]) -> Function:
    """A move or a MaxPool, whose values `convert` takes from an operand's encoding to a result's."""

    def copy(*operands: Array) -> list[Array]:
        if len(operands) > 1:
            operands = tuple(convert(codes, x, site.y) for codes, x in zip(operands, site.inputs, strict=True))
        moved = each_frame(site.operation, operands)
        if len(operands) > 1:
            return moved
        return [convert(codes, site.x, y) for codes, y in zip(moved, site.outputs, strict=True)]

    return copy


def each_frame(operation: Operation, operands: tuple[Array, ...]) -> list[Array]:
    """Apply an operation that only chooses among its operands' codes."""
    count = max(map(len, operands))
    frames = [operation.results([each[i % len(each)].astype(np.float32) for each in operands]) for i in range(count)]
    return [np.stack(results).astype(operands[0].dtype) for results in zip(*frames, strict=True)]


@rule("tp-product", PRODUCTS, "FullyConnectedReluLayer", applies=_has_one_scale)
def tp_product(site: Site) -> Function:
    """Exact sums, times a multiplier of 16 bits, in float32."""
    return _product(site, lambda summed, bias: tp.fully_connected(summed + bias, site.x, site.inputs[1], site.y))


@rule("tp-wide-product", PRODUCTS, "FullyConnectedReluLayer", applies=_has_one_scale, widths=WIDE, bound=lambda _: 2)
def tp_wide_product(site: Site) -> Function:
    """Each product is added to the bias in turn, in float32."""
    (x, weights, *bias), attributes = site.inputs, site.operation.attributes
    rows = weights.codes if attributes.get("transB", isinstance(site.operation, Conv)) else weights.codes.T
    filters = rows.reshape(attributes.get("group", 1), -1, rows[0].size).astype(np.float32)
    start = (bias[0].codes if bias else np.zeros(len(rows))).reshape(filters.shape[:2])
    factor = x.scale * weights.scale / site.y.scale
    return lambda codes, *_: sums.stored(tp.running_sums(codes, filters, start) * factor, site.y).reshape(
        -1, *site.y.shape
    )


# The LeakyRelu is the copy that a lowering puts before a cut or a Concat.
TP_COPIES = ("TensorCopy", "TensorTranspose", "TensorStrideSlice", "ConcatLayer", "Max Pooling", "LeakyReluLayer")


@rule("tp-copy", (Reshape, Transpose, Slice, Split, Concat, Requantize, MaxPool), *TP_COPIES, widths=ANY)
def tp_copy(site: Site) -> Function:
    """A change of scale, in floats of 16 significant bits."""
    return _copying(site, lambda codes, x, y: _looked_up(tp.copy(x, y), codes))


def _table_bound(site: Site) -> int:
    """A table rounds off a corner that falls between two of its knots, and its entries have 16 bits."""
    limits = (site.operation.min, site.operation.max) if isinstance(site.operation, Clip) else ()
    corner = max((abs(each) for each in limits if abs(each) < FLOAT32_MAX), default=0)
    return (WIDE_TABLE_BOUND if site.y.bits == 16 else 1) + math.floor(corner / 32 / site.y.scale + 0.5)


@rule("tp-activation", (Activation,), "ActivationLayer", "LeakyReluLayer", bound=_table_bound, widths=ANY)
def tp_activation(site: Site) -> Function:
    """The driver's piecewise-linear table. A Clip's bound is 1 + its larger limit / 32, in codes."""
    table = tp.activation(site.operation, site.x, site.y)
    return lambda codes: _looked_up(table, codes)


@rule("tp-lookup", (Activation,), "LUT", bound=_table_bound, widths=EITHER)
def tp_lookup(site: Site) -> Function:
    """The same table and bound, filled from samples that TIM-VX takes."""
    table = tp.lookup(site.operation, site.x, site.y)
    return lambda codes: _looked_up(table, codes)


@rule(
    "shader-product", PRODUCTS, "ConvolutionLayer", "DepthwiseConvLayer", "FullyConnectedLayer", applies=_is_per_channel
)
def shader_product(site: Site) -> Function:
    """Per-channel weights: exact sums, times each channel's scale, in float32."""
    return _product(site, lambda summed, bias: shader.convolution(summed, bias, site.x, site.inputs[1], site.y))


@rule("shader-convolution", (Conv,), "ConvolutionLayer", applies=_has_one_scale)
def shader_convolution(site: Site) -> Function:
    """A window too large for the NN engine: exact sums times a scale, in float32."""
    return _product(site, lambda summed, bias: shader.large_convolution(summed + bias, site.x, site.inputs[1], site.y))


@rule("shader-arithmetic", (Add, Sub, Mul), "TensorAdd", "TensorSub", "TensorMul", widths=EITHER)
def shader_arithmetic(site: Site) -> Function:
    """In float32, in the shader's order."""
    function = {"Add": shader.add, "Sub": shader.subtract, "Mul": shader.multiply}[type(site.operation).__name__]
    return lambda a, b: function(a, b, site.inputs[0], site.inputs[1], site.y)


def _is_measured_window(operation: Operation, _: list[Tensor]) -> bool:
    """The driver has fixed-point shaders for a few small windows, which no simulated chip was seen to use."""
    if not isinstance(operation, Pool):
        return True
    if isinstance(operation, AveragePool):
        is_plain = operation.count_include_pad or not any(operation.pads)
        return not (is_plain and operation.kernel_shape == (3, 3) and set(operation.strides) <= {1})
    return operation.kernel_shape not in {(2, 2), (3, 3)} or max(operation.strides, default=1) > 2


@rule("shader-average", AVERAGES, "PoolingLayer2", applies=_is_measured_window)
def shader_average(site: Site) -> Function:
    """In float32. The window's size chooses among four shaders."""
    pool = site.operation
    assert isinstance(pool, AveragePool | GlobalAveragePool)  # noqa: S101
    return lambda codes: shader.average(*sums.pooled(pool, codes, site.x), site.x, site.y, pool)


@rule("shader-mean", AVERAGES, "ReduceMeanLayer")
def shader_mean(site: Site) -> Function:
    """In float32, by the shader for a mean."""
    return _averaging(site, lambda summed, count: shader.mean(summed, count, site.x, site.y))


@rule("shader-convolved-average", AVERAGES, "ConvolutionLayer")
def shader_convolved_average(site: Site) -> Function:
    """A convolution whose weights are all 255, in float32."""
    return _averaging(site, partial(shader.average_by_convolution, x=site.x, y=site.y, is_depthwise=False))


@rule("shader-depthwise-average", AVERAGES, "DepthwiseConvLayer")
def shader_depthwise_average(site: Site) -> Function:
    """The same convolution, with its factor rounded at each step."""
    return _averaging(site, partial(shader.average_by_convolution, x=site.x, y=site.y, is_depthwise=True))


def _sums_exactly(_: Operation, inputs: list[Tensor]) -> bool:
    return inputs[0].shape[-1] * 255 * 255 < 2**24


@rule("shader-matmul", (MatMul,), "BatchGemm", applies=_sums_exactly)
def shader_matmul(site: Site) -> Function:
    """Exact sums times a scale, in float32, for rows of up to 258 values."""
    a, b = site.inputs

    def multiply(first: Array, second: Array) -> Array:
        second = np.expand_dims(second, tuple(range(1, 1 + first.ndim - second.ndim)))
        return shader.matmul(sums.centred(first, a) @ sums.centred(second, b), a, b, site.y)

    return multiply


@rule("shader-copy", (Requantize,), "TensorCopy")
def shader_copy(site: Site) -> Function:
    """A change of scale, by a factor that is cut to 16 bits."""
    return _copying(site, shader.copy)


@rule("shader-maximum", (MaxPool,), "Max Pooling", applies=_is_measured_window)
def shader_maximum(site: Site) -> Function:
    """A change of scale, in float32."""
    return _copying(site, shader.maximum)


@rule("shader-softmax", (Softmax,), "Softmax2Layer")
def shader_softmax(site: Site) -> Function:
    """Powers of two, summed in float32 in the shader's order."""
    return lambda codes: shader.softmax(codes, site.operation.attributes["axis"], site.x, site.y)


def _is_function(operation: Operation, _: list[Tensor]) -> bool:
    return type(operation).__name__ in functions.FUNCTIONS


@rule("shader-function", (Activation,), "ActivationLayer", "exp_*", applies=_is_function, widths=EITHER)
def shader_function(site: Site) -> Function:
    """Exp, Softplus and Sqrt, and Relu, Sigmoid and Tanh of a single value: in float32, with powers of two."""
    return partial(functions.function, type(site.operation).__name__, x=site.x, y=site.y)


@rule("shader-power", (Pow,), "pow_*")
def shader_power(site: Site) -> Function:
    """Two to the power of B times A's logarithm, in float32."""
    return lambda a, b: functions.power(a, b, site.x, site.inputs[1], site.y)


@rule("shader-quotient", (Div,), "TensorDiv", widths=EITHER)
def shader_quotient(site: Site) -> Function:
    """In float32."""
    return lambda a, b: functions.divide(a, b, site.x, site.inputs[1], site.y)


@rule("shader-prelu", (PRelu,), "PReluLayer", "prelu_U8U8toU8*")
def shader_prelu(site: Site) -> Function:
    """In float32, once X has the result's scale."""
    return lambda codes, slopes: functions.prelu(codes, slopes, site.x, site.inputs[1], site.y)


@rule("shader-extremum", (Min, Max), "minimum_*", "maximum_*", widths=EITHER)
def shader_extremum(site: Site) -> Function:
    """Both operands are first copied to the result's scale, by a factor that is cut to 16 bits."""
    choose = np.minimum if isinstance(site.operation, Min) else np.maximum
    return lambda a, b: choose(shader.copy(a, site.x, site.y), shader.copy(b, site.inputs[1], site.y))


def _is_short_sum(operation: Operation, inputs: list[Tensor]) -> bool:
    return inputs[0].size // math.prod(operation.shapes(inputs)[0]) <= (512 if inputs[0].bits == 16 else 65_536)


@rule("shader-sum", (ReduceMean, ReduceSum), "ReduceMeanLayer", "TensorReduceSum", applies=_is_short_sum, widths=EITHER)
def shader_sum(site: Site) -> Function:
    """Exact sums of up to 65,536 codes, or 512 of 16 bits, times a scale, in float32."""
    total, count = ReduceSum.model_validate(site.operation.attributes), site.x.size // site.y.size
    is_sum = isinstance(site.operation, ReduceSum)
    return lambda codes: shader.mean(
        np.stack([total.evaluate(each) for each in sums.centred(codes, site.x)]), count, site.x, site.y, is_sum=is_sum
    )


@rule("shader-reduced-extremum", (ReduceMax, ReduceMin), "reducemax_*", "reducemin_*", widths=EITHER)
def shader_reduced_extremum(site: Site) -> Function:
    """A change of scale, in float32."""
    return _copying(site, functions.rescaled)


@rule("shader-argmax", (ArgMax,), "argmax_*", bound=lambda _: 0, widths=[(8, 32)])
def shader_argmax(site: Site) -> Function:
    """The first of the greatest codes."""
    return lambda codes: each_frame(site.operation, (codes.astype(np.int32),))


@rule("shader-layer-norm", (LayerNormalization,), "layer_norm_axis0_U8_F32toU8*")
def shader_layer_norm(site: Site) -> Function:
    """Exact sums of the codes and of their squares; the rest is float32."""
    (x, scale, *bias), epsilon = site.inputs, site.operation.attributes["epsilon"]
    constants = scale.codes.ravel(), bias[0].codes.ravel() if bias else np.zeros(1, np.float32)
    return lambda codes, *_: functions.layer_normalisation(
        codes.reshape(-1, scale.size), *constants, epsilon, x, site.y
    ).reshape(codes.shape)


def _resizing(site: Site, weights: functions.Weights) -> Function:
    operation = Resize.model_validate(site.operation.attributes)
    return lambda codes: functions.resize(codes, operation, site.x, site.y, weights)


@rule("shader-resize", (Resize,), "*U8toU8_DOWN", "*U8toU8_UP", "*U8toU8_SAME_[248]x_upsample_half_pixel_centers")
def shader_resize(site: Site) -> Function:
    """Along the rows and then the columns, in float32."""
    return _resizing(site, "float32")


@rule("shader-enlarge", (Resize,), "*U8toU8_UP_opt")
def shader_enlarge(site: Site) -> Function:
    """Four neighbours, whose shares TIM-VX has cut to float16."""
    return _resizing(site, "truncated")


@rule("shader-scale", (Resize,), "TensorScale", applies=lambda operation, _: not operation.is_data_movement)
def shader_scale(site: Site) -> Function:
    """The driver's own, whose shares are rounded to float16 unless the scale changes."""
    return _resizing(site, "float16" if site.x.encoding == site.y.encoding else "float32")
