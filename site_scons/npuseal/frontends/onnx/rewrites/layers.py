"""Layers with weights, and the arithmetic with constants that can become a part of them."""

import math

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import attributes_of, input_at, kind, label
from npuseal.graph.model import Array

MAX_POWER = 64


def batch_normalisation(editor: Editor, node: NodeProto) -> bool:
    """Folded into the layer before it, or else a Mul and an Add."""
    shape, constants = editor.shape(node.input[0]), [editor.reals(name) for name in node.input[1:]]
    gamma, beta, mean, variance = constants
    if gamma is None or beta is None or mean is None or variance is None or not shape or any(node.output[1:]):
        return False
    factor = gamma / np.sqrt(variance.astype(np.float64) + attributes_of(node).get("epsilon", 1e-5))
    along = (-1, *(1,) * (len(shape) - 2))
    factor, offset = (each.reshape(along).astype(gamma.dtype) for each in (factor, beta - mean * factor))
    if not _fold(editor, node, node.input[0], factor, offset):
        editor.add("Add", editor.add("Mul", node.input[0], factor), offset, out=node.output[0], name=label(node))
    return True


def times_zero(editor: Editor, node: NodeProto) -> bool:
    """An exporter drops an input that nothing reads, so some models add `0 * rate` to a result."""
    shape, dtype = editor.shape(node.output[0]), editor.dtype(node.output[0])
    if shape is None or not dtype.startswith("int") or all(each.any() for _, each in _with_a_constant(editor, node)):
        return False
    return editor.replace(node, "Identity", np.zeros(shape, dtype))


def plus_zero(editor: Editor, node: NodeProto) -> bool:
    for name, value in _with_a_constant(editor, node):
        if not value.any() and editor.shape(name) == editor.shape(node.output[0]) is not None:
            return editor.replace(node, "Identity", name)
    return False


def fold_bias(editor: Editor, node: NodeProto) -> bool:
    return any(_fold(editor, node, name, np.ones(()), value) for name, value in _with_a_constant(editor, node))


def fold_factor(editor: Editor, node: NodeProto) -> bool:
    return any(_fold(editor, node, name, value, np.zeros(())) for name, value in _with_a_constant(editor, node))


def _with_a_constant(editor: Editor, node: NodeProto) -> list[tuple[str, Array]]:
    pairs = ((name, editor.reals(other)) for name, other in (node.input, node.input[::-1]))
    return [(name, value) for name, value in pairs if value is not None]


def _fold(editor: Editor, node: NodeProto, name: str, factor: Array, offset: Array) -> bool:
    """Make `node`, which gives name * factor + offset, a part of the layer that gives `name`."""
    layer, shape = editor.sole_producer(name, "Conv", "ConvTranspose", "Gemm"), editor.shape(name)
    if layer is None or not shape or editor.shape(node.output[0]) != shape:
        return False
    factors, offsets = (_by_channel(each, shape) for each in (factor, offset))
    bias = editor.reals(input_at(layer, 2)) if input_at(layer, 2) else np.zeros(1, np.float32)
    if factors is None or offsets is None or bias is None or bias.ndim > 1 or editor.reals(layer.input[1]) is None:
        return False
    weights: str | Array = layer.input[1]
    if (factors != 1).any():
        if weights not in editor.constants:  # quantised weights keep their codes
            return False
        weights = _scaled(layer, editor.constants[layer.input[1]], factors)
    editor.remove(layer)
    biases = (bias * factors + offsets).astype(editor.dtype(name))
    editor.add(
        layer.op_type, layer.input[0], weights, biases, out=node.output[0], name=label(layer), **attributes_of(layer)
    )
    return True


def _by_channel(values: Array, shape: tuple[int, ...]) -> Array | None:
    """If they differ only along the second axis of `shape`."""
    sizes = (1,) * (len(shape) - values.ndim) + values.shape
    return np.broadcast_to(values.ravel(), shape[1]).astype(np.float64) if values.size == sizes[1] else None


def _scaled(layer: NodeProto, weights: Array, factors: Array) -> Array:
    attributes = attributes_of(layer)
    if kind(layer) == "ConvTranspose":  # [inputs, outputs in a group, ...]
        groups = attributes.get("group", 1)
        grouped = weights.reshape(groups, -1, weights.shape[1], math.prod(weights.shape[2:]))
        return np.asarray(grouped * factors.reshape(groups, 1, -1, 1), weights.dtype).reshape(weights.shape)
    is_first = kind(layer) == "Conv" or attributes.get("transB")
    return np.asarray(weights * factors.reshape(-1, *(1,) * (weights.ndim - 1) * bool(is_first)), weights.dtype)


def matmul_and_bias(editor: Editor, node: NodeProto) -> bool:
    """A dense layer as most exporters write it. As one Gemm, its sums are rounded once."""
    for name, bias in _with_a_constant(editor, node):
        product, shape = editor.sole_producer(name, "MatMul"), editor.shape(name)
        weights = None if product is None else editor.reals(product.input[1])
        if product is None or weights is None or weights.ndim != 2 or not shape:
            continue
        if editor.shape(node.output[0]) != shape or bias.size != shape[-1] or bias.shape[-1:] != shape[-1:]:
            continue
        editor.remove(product)
        rows, is_flat = editor.reshape(product.input[0], (math.prod(shape[:-1]), len(weights))), len(shape) == 2
        result = editor.add(
            "Gemm", rows, product.input[1], bias.ravel(), out=node.output[0] * is_flat, name=label(product)
        )
        editor.reshape(result, shape, "" if is_flat else node.output[0])
        return True
    return False


def flat_gemm(editor: Editor, node: NodeProto) -> bool:
    """The newest Gemm takes data with any number of axes."""
    shape, result, attributes = editor.shape(node.input[0]), editor.shape(node.output[0]), attributes_of(node)
    bias = editor.shape(input_at(node, 2)) or ()
    if not shape or len(shape) == 2 or not result or attributes.get("transA") or len(bias) > 1:
        return False
    rows = editor.reshape(node.input[0], (math.prod(shape[:-1]), shape[-1]))
    editor.reshape(editor.add("Gemm", rows, *node.input[1:], name=label(node), **attributes), result, node.output[0])
    return True


def plain_gemm(editor: Editor, node: NodeProto) -> bool:
    """A graph's Gemm has constant weights, a bias for each column, and no factors."""
    attributes, (a, b, c) = attributes_of(node), (input_at(node, place) for place in range(3))
    alpha, beta, shape = attributes.get("alpha", 1), attributes.get("beta", 1), editor.shape(node.output[0])
    bias, has_weights = editor.reals(c), editor.reals(b) is not None
    is_plain = not c or (bias is not None and shape and bias.shape == shape[1:] and beta == 1)
    if not shape or len(shape) != 2 or (is_plain and has_weights and alpha == 1 and not attributes.get("transA")):
        return False
    scalar, transposes = np.dtype(editor.dtype(a)).type, attributes.get("transB", 0)
    a = editor.add("Transpose", a) if attributes.get("transA") else a
    if has_weights and alpha == 1 and (not c or (bias is not None and _by_channel(bias, shape) is not None)):
        biases = [] if bias is None else [np.broadcast_to(bias.ravel() * scalar(beta), shape[1:])]
        return editor.replace(node, "Gemm", a, b, *biases, transB=transposes)
    result = editor.add("MatMul", a, editor.add("Transpose", b) if transposes else b)
    result = result if alpha == 1 else editor.add("Mul", result, np.asarray(scalar(alpha)))
    if not c:
        return editor.replace(node, "Identity", result)
    return editor.replace(node, "Add", result, c if beta == 1 else editor.add("Mul", c, np.asarray(scalar(beta))))


def plain_matmul(editor: Editor, node: NodeProto) -> bool:
    """A graph's MatMul has two to four axes, and broadcasts only a matrix."""
    (a, b), result = node.input, editor.shape(node.output[0])
    first, second = editor.shape(a), editor.shape(b)
    if not first or not second or result is None:
        return False
    if 2 <= len(first) <= 4 and (len(second) == 2 or (len(second) > 2 and first[:-2] == second[:-2])):
        return False
    first, second = (1, *first) if len(first) == 1 else first, (*second, 1) if len(second) == 1 else second
    if math.prod(second[:-2]) == 1:
        operands = editor.reshape(a, (math.prod(first[:-1]), first[-1])), editor.reshape(b, second[-2:])
    else:
        batch = np.broadcast_shapes(first[:-2], second[:-2])
        operands = _stacked(editor, a, first, batch), _stacked(editor, b, second, batch)
    editor.reshape(editor.add("MatMul", *operands, name=label(node)), result, node.output[0])
    return True


def _stacked(editor: Editor, name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> str:
    if math.prod(shape[:-2]) != math.prod(batch):
        name = editor.add("Expand", editor.reshape(name, shape), np.array([*batch, *shape[-2:]], np.int64))
    return editor.reshape(name, (math.prod(batch), *shape[-2:]))


def divide_by_constant(editor: Editor, node: NodeProto) -> bool:
    divisor = editor.constants.get(node.input[1])
    if divisor is None or divisor.dtype.kind != "f" or not divisor.all():
        return False
    return editor.replace(node, "Mul", node.input[0], np.asarray(1 / divisor))


def simple_power(editor: Editor, node: NodeProto) -> bool:
    """A whole power is multiplied out, since a graph's Pow is not defined for a negative base."""
    x, exponent, dtype = node.input[0], editor.reals(node.input[1]), editor.dtype(node.input[0])
    if exponent is None or not exponent.size or not dtype.startswith("float"):
        return False
    if exponent.dtype != dtype:
        return editor.replace(node, "Pow", x, exponent.astype(dtype))
    power = float(f"{exponent.item(0):.6g}")  # a DQ leaves it a little off
    if (exponent != exponent.item(0)).any() or editor.shape(x) != editor.shape(node.output[0]):
        return False
    if power in {0.5, 1}:
        return editor.replace(node, "Identity" if power == 1 else "Sqrt", x)
    if not power.is_integer() or not 0 < abs(power) <= MAX_POWER:
        return False
    product = _power(editor, x, int(abs(power)), node.output[0] if power > 1 else "")
    return power > 1 or editor.replace(node, "Div", np.ones((), dtype), product)


def _power(editor: Editor, x: str, power: int, out: str = "") -> str:
    if power == 1:
        return x
    factor = _power(editor, x, power - 1 if power % 2 else power // 2)
    return editor.add("Mul", factor, x if power % 2 else factor, out=out)


def in_pairs(editor: Editor, node: NodeProto) -> bool:
    """A Sum, Min or Max of any number of tensors."""
    op, (total, *others) = {"Sum": "Add"}.get(node.op_type, node.op_type), node.input
    if op == node.op_type and len(others) == 1:
        return False
    for name in others[:-1]:
        total = editor.add(op, total, name)
    return editor.replace(node, op if others else "Identity", total, *others[-1:])


def one_slope(editor: Editor, node: NodeProto) -> bool:
    slope = editor.reals(node.input[1])
    is_one = slope is not None and slope.size > 0 and (slope == slope.item(0)).all()
    return slope is not None and is_one and editor.replace(node, "LeakyRelu", node.input[0], alpha=slope.item(0))


def standard_gelu(editor: Editor, node: NodeProto) -> bool:
    return editor.replace(node, "Gelu", node.input[0])
