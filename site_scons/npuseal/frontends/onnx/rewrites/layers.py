"""Layers with weights, and the arithmetic with constants that can become a part of them."""

import math

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Operand, Replacement, Writer
from npuseal.frontends.onnx.values import (
    Value,
    attributes_of,
    constant_of,
    dtype_of,
    input_at,
    kind,
    label,
    reals_of,
    shape_of,
    sole_producer_of,
)
from npuseal.graph.model import Array, Shape

MAX_POWER = 64


def batch_normalisation(op: Writer, node: ir.Node) -> Replacement:
    """Folded into the layer before it, or else a Mul and an Add."""
    x, (gamma, beta, mean, variance) = node.inputs[0], map(reals_of, node.inputs[1:])
    is_training = attributes_of(node).get("training_mode") or len(node.outputs) > 1
    if gamma is None or beta is None or mean is None or variance is None or not (shape := shape_of(x)) or is_training:
        return None
    factor = gamma / np.sqrt(variance.astype(np.float64) + attributes_of(node).get("epsilon", 1e-5))
    along = (-1, *(1,) * (len(shape) - 2))
    factor, offset = (each.reshape(along).astype(gamma.dtype) for each in (factor, beta - mean * factor))
    return _fold(op, x, factor, offset) or op.Add(op.Mul(x, factor), offset)


def times_zero(op: Writer, node: ir.Node) -> Replacement:
    """An exporter drops an input that nothing reads, so some models add `0 * rate` to a result."""
    shape, dtype = shape_of(node.outputs[0]), dtype_of(node.outputs[0])
    if shape is None or not dtype.startswith("int") or all(each.any() for _, each in _with_a_constant(node)):
        return None
    return op.Identity(np.zeros(shape, dtype))


def plus_zero(op: Writer, node: ir.Node) -> Replacement:
    for x, constant in _with_a_constant(node):
        if not constant.any() and shape_of(x) == shape_of(node.outputs[0]) is not None:
            return op.Identity(x)
    return None


def fold_bias(op: Writer, node: ir.Node) -> Replacement:
    return next(filter(None, (_fold(op, x, np.ones(()), bias) for x, bias in _with_a_constant(node))), None)


def fold_factor(op: Writer, node: ir.Node) -> Replacement:
    return next(filter(None, (_fold(op, x, factor, np.zeros(())) for x, factor in _with_a_constant(node))), None)


def _with_a_constant(node: ir.Node) -> list[tuple[Value, Array]]:
    pairs = ((x, reals_of(other)) for x, other in (node.inputs, node.inputs[::-1]))
    return [(x, constant) for x, constant in pairs if constant is not None]


def _fold(op: Writer, x: Value, factor: Array, offset: Array) -> Value:
    """Make x * factor + offset a part of the layer that gives `x`."""
    layer, shape = sole_producer_of(x, "Conv", "ConvTranspose", "Gemm"), shape_of(x)
    if layer is None or not shape or shape_of(op.old.outputs[0]) != shape:
        return None
    factors, offsets = (_by_channel(each, shape) for each in (factor, offset))
    bias = reals_of(input_at(layer, 2)) if input_at(layer, 2) else np.zeros(1, np.float32)
    if factors is None or offsets is None or bias is None or bias.ndim > 1 or reals_of(layer.inputs[1]) is None:
        return None
    weights: Operand = layer.inputs[1]
    if (factors != 1).any():
        if (floats := constant_of(layer.inputs[1])) is None:  # quantised weights keep their codes
            return None
        weights = _scaled(layer, floats, factors)
    biases = (bias * factors + offsets).astype(dtype_of(x))
    return op.write(layer.op_type, layer.inputs[0], weights, biases, name=label(layer), **attributes_of(layer))


def _by_channel(values: Array, shape: Shape) -> Array | None:
    """If they differ only along the second axis of `shape`."""
    sizes = (1,) * (len(shape) - values.ndim) + values.shape
    return np.broadcast_to(values.ravel(), shape[1]).astype(np.float64) if values.size == sizes[1] else None


def _scaled(layer: ir.Node, weights: Array, factors: Array) -> Array:
    attributes = attributes_of(layer)
    if kind(layer) == "ConvTranspose":  # [inputs, outputs in a group, ...]
        groups = attributes.get("group", 1)
        grouped = weights.reshape(groups, -1, weights.shape[1], math.prod(weights.shape[2:]))
        return np.asarray(grouped * factors.reshape(groups, 1, -1, 1), weights.dtype).reshape(weights.shape)
    is_first = kind(layer) == "Conv" or attributes.get("transB")
    return np.asarray(weights * factors.reshape(-1, *(1,) * (weights.ndim - 1) * bool(is_first)), weights.dtype)


def matmul_and_bias(op: Writer, node: ir.Node) -> Replacement:
    """A dense layer as most exporters write it. As one Gemm, its sums are rounded once."""
    for x, bias in _with_a_constant(node):
        product, shape = sole_producer_of(x, "MatMul"), shape_of(x)
        weights = None if product is None else reals_of(product.inputs[1])
        if product is None or weights is None or weights.ndim != 2 or not shape:
            continue
        if shape_of(node.outputs[0]) == shape and bias.size == shape[-1] and bias.shape[-1:] == shape[-1:]:
            rows = op.reshape(product.inputs[0], (math.prod(shape[:-1]), len(weights)))
            result = op.Gemm(rows, product.inputs[1], bias.ravel(), name=label(product))
            return result if len(shape) == 2 else op.reshape(result, shape)
    return None


def flat_gemm(op: Writer, node: ir.Node) -> Replacement:
    """The newest Gemm takes data with any number of axes."""
    shape, result, attributes = shape_of(node.inputs[0]), shape_of(node.outputs[0]), attributes_of(node)
    bias = shape_of(input_at(node, 2)) or ()
    if not shape or len(shape) == 2 or not result or attributes.get("transA") or len(bias) > 1:
        return None
    rows = op.reshape(node.inputs[0], (math.prod(shape[:-1]), shape[-1]))
    return op.reshape(op.again(rows, *node.inputs[1:], **attributes), result)


def plain_gemm(op: Writer, node: ir.Node) -> Replacement:
    """A graph's Gemm has constant weights, a bias for each column, and no factors."""
    attributes, (a, b, c) = attributes_of(node), (input_at(node, index) for index in range(3))
    alpha, beta, shape = attributes.get("alpha", 1), attributes.get("beta", 1), shape_of(node.outputs[0])
    bias, has_weights = reals_of(c), reals_of(b) is not None
    is_plain = not c or (bias is not None and shape and bias.shape == shape[1:] and beta == 1)
    if not shape or len(shape) != 2 or (is_plain and has_weights and alpha == 1 and not attributes.get("transA")):
        return None
    scalar, transposes = np.dtype(dtype_of(a)).type, attributes.get("transB", 0)
    a = op.Transpose(a) if attributes.get("transA") else a
    if has_weights and alpha == 1 and (not c or (bias is not None and _by_channel(bias, shape) is not None)):
        biases = [] if bias is None else [np.broadcast_to(bias.ravel() * scalar(beta), shape[1:])]
        return op.again(a, b, *biases, transB=transposes)
    result = op.MatMul(a, op.Transpose(b) if transposes else b)
    result = result if alpha == 1 else op.Mul(result, scalar(alpha))
    return op.Add(result, c if beta == 1 else op.Mul(c, scalar(beta))) if c else result


def plain_matmul(op: Writer, node: ir.Node) -> Replacement:
    """A graph's MatMul has two to four axes, and broadcasts only a matrix."""
    (a, b), result = node.inputs, shape_of(node.outputs[0])
    first, second = shape_of(a), shape_of(b)
    if not first or not second or result is None:
        return None
    if 2 <= len(first) <= 4 and (len(second) == 2 or (len(second) > 2 and first[:-2] == second[:-2])):
        return None
    first, second = (1, *first) if len(first) == 1 else first, (*second, 1) if len(second) == 1 else second
    if math.prod(second[:-2]) == 1:
        operands = op.reshape(a, (math.prod(first[:-1]), first[-1])), op.reshape(b, second[-2:])
    else:
        batch = np.broadcast_shapes(first[:-2], second[:-2])
        operands = _stacked(op, a, first, batch), _stacked(op, b, second, batch)
    return op.reshape(op.again(*operands), result)


def _stacked(op: Writer, x: Value, shape: Shape, batch: Shape) -> ir.Value:
    if math.prod(shape[:-2]) != math.prod(batch):
        x = op.Expand(op.reshape(x, shape), np.array([*batch, *shape[-2:]], np.int64))
    return op.reshape(x, (math.prod(batch), *shape[-2:]))


def divide_by_constant(op: Writer, node: ir.Node) -> Replacement:
    divisor = constant_of(node.inputs[1])
    if divisor is None or divisor.dtype.kind != "f" or not divisor.all():
        return None
    return op.Mul(node.inputs[0], 1 / divisor)


def simple_power(op: Writer, node: ir.Node) -> Replacement:
    """A whole power is multiplied out, since a graph's Pow is not defined for a negative base."""
    x, exponent, dtype = node.inputs[0], reals_of(node.inputs[1]), dtype_of(node.inputs[0])
    if exponent is None or not exponent.size or not dtype.startswith("float"):
        return None
    if exponent.dtype != dtype:
        return op.again(x, exponent.astype(dtype))
    power = float(f"{exponent.item(0):.6g}")  # a DQ leaves it a little off
    is_one_number = (exponent == exponent.item(0)).all() and shape_of(x) == shape_of(node.outputs[0])
    if is_one_number and power in {0.5, 1}:
        return op.Identity(x) if power == 1 else op.Sqrt(x)
    if not (is_one_number and power.is_integer() and 0 < abs(power) <= MAX_POWER):
        return None
    product = _power(op, x, int(abs(power)))
    return product if power > 1 else op.Div(np.ones((), dtype), product)


def _power(op: Writer, x: Value, power: int) -> Value:
    if power == 1:
        return x
    factor = _power(op, x, power - 1 if power % 2 else power // 2)
    return op.Mul(factor, x if power % 2 else factor)


def in_pairs(op: Writer, node: ir.Node) -> Replacement:
    """A Sum, Min or Max of any number of tensors."""
    binary, (total, *others) = {"Sum": "Add"}.get(node.op_type, node.op_type), node.inputs
    if binary == node.op_type and len(others) == 1:
        return None
    for x in others:
        total = op.write(binary, total, x)
    return total if others else op.Identity(total)


def one_slope(op: Writer, node: ir.Node) -> Replacement:
    slope = reals_of(node.inputs[1])
    if slope is None or not slope.size or (slope != slope.item(0)).any():
        return None
    return op.LeakyRelu(node.inputs[0], alpha=slope.item(0))


def many_slopes(op: Writer, node: ir.Node) -> Replacement:
    """Keras gives every value a slope of its own. In one row, those vary along one axis."""
    (x, slope), shape = node.inputs, shape_of(node.inputs[0])
    if not shape or (slopes := reals_of(slope)) is None or max(slopes.shape, default=1) == slopes.size:
        return None
    size = math.prod(inner := shape[len(shape) - slopes.ndim :])
    row = op.reshape(op.Expand(slope, np.array(inner)), (size,))
    return op.reshape(op.again(op.reshape(x, (-1, size)), row), shape)


def standard_gelu(op: Writer, node: ir.Node) -> Replacement:
    return op.Gelu(node.inputs[0])
