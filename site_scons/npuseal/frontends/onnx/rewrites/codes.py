"""Whatever works on codes becomes an operation on real numbers, between a DQ and a Q."""

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Operand, Replacement, Writer
from npuseal.frontends.onnx.values import (
    DEQUANTISE,
    QUANTISE,
    Value,
    attributes_of,
    constant_of,
    dtype_of,
    input_at,
    kind,
    label,
    producer_of,
    reals_of,
)
from npuseal.graph.model import Array

CODES = {"uint8", "int8", "uint16", "int16"}
# Each operator's plain form, where its operands' (codes, scale, zero point) begin, and where its result's scale is.
QLINEAR: dict[str, tuple[str, tuple[int, ...], int]] = {
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "com.microsoft.QGemm": ("Gemm", (0, 3), 7),
    "com.microsoft.QLinearConcat": ("Concat", (), 0),
    **{f"com.microsoft.QLinear{op}": (op, (0, 3), 6) for op in ("Add", "Mul")},
    **{
        f"com.microsoft.QLinear{op}": (op, (0,), 3)
        for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
}
BIAS_INDEXES = {"Conv": 8, "Gemm": 6}


def as_qdq(op: Writer, node: ir.Node) -> Replacement:
    (plain, starts, result), attributes = QLINEAR[kind(node)], attributes_of(node)
    if attributes.pop("channels_last", 0) or (attributes.pop("opset", 13) < 13 and attributes.get("axis", -1) != -1):
        return None
    given = [input_at(node, index) for index in range(len(node.inputs) + 3)]
    if plain == "Gemm":  # its alpha scales the bias too, as a larger scale of the weights does
        given[4] = op.Mul(given[4], np.array(attributes.pop("alpha", 1), np.float32))
    starts = starts or tuple(range(2, len(node.inputs), 3))
    axis = 0 if plain == "Conv" or attributes.get("transB") else 1  # of the weights' channels
    inputs = [op.DequantizeLinear(*given[start : start + 3], axis=axis) for start in starts]
    if plain in BIAS_INDEXES and (bias := input_at(node, BIAS_INDEXES[plain])):
        inputs.append(op.DequantizeLinear(bias, op.Mul(given[1], given[4]), axis=0))
    reals = op.write(plain, *inputs, name=label(node), **attributes)
    if given[result] is None:  # a QGemm may give floats
        return reals
    return op.QuantizeLinear(reals, given[result], given[result + 1] or np.zeros((), dtype_of(given[starts[0]])))


def cast(op: Writer, node: ir.Node) -> Replacement:
    """From codes to floats it is a DQ with a scale of 1."""
    if (dtype := dtype_of(node.inputs[0])) not in CODES or dtype_of(node.outputs[0]) != "float32":
        return None
    return op.DequantizeLinear(node.inputs[0], np.ones((), np.float32), np.zeros((), dtype))


def requantised_constant(op: Writer, node: ir.Node) -> Replacement:
    """Weights that two layers share are quantised again for the second."""
    reals = reals_of(node.inputs[0]) if producer_of(node.inputs[0], DEQUANTISE) else None
    return None if reals is None else op.again(reals, *node.inputs[1:], **attributes_of(node))


def move_constant_codes(op: Writer, node: ir.Node) -> Replacement:
    """Weights that are rearranged after their DQ are rearranged before it, and so once."""
    if (dequantise := producer_of(node.inputs[0], DEQUANTISE)) is None:
        return None
    codes, scales, *others = map(constant_of, filter(None, (*dequantise.inputs, *node.inputs[1:])))
    if codes is None or scales is None or any(each is None for each in others) or scales.ndim > 1:
        return None
    attributes, axis = attributes_of(node), attributes_of(dequantise).get("axis", 1) % max(codes.ndim, 1)
    if scales.size > 1:
        if kind(node) != "Transpose":
            return None
        axis = list(attributes.get("perm", range(codes.ndim - 1, -1, -1))).index(axis)
    moved = op.write(node.op_type, dequantise.inputs[0], *node.inputs[1:], **attributes)
    return op.DequantizeLinear(moved, *dequantise.inputs[1:], axis=axis)


def move_reals(op: Writer, node: ir.Node) -> Replacement:
    """A node that rearranges codes gets the DQ and Q that they have elsewhere."""
    if dtype_of(node.inputs[0]) not in CODES or (len(node.outputs) > 1 and kind(node) != "Split"):
        return None
    data = node.inputs if kind(node) == "Concat" else node.inputs[:1]
    found = [each for each in map(_quantisation, data) if each]
    if not found or any(each != found[0] for each in found):
        return None
    scale, zero_point = found[0]
    inputs: list[Operand] = [*(op.DequantizeLinear(x, scale, zero_point) for x in data), *node.inputs[len(data) :]]
    if kind(node) == "Pad":  # its filling is a code too, 0 by default
        filling = op.Cast(input_at(node, 2) or np.zeros((), np.float32), to=ir.DataType.FLOAT)
        inputs[2:3] = [op.Mul(op.Sub(filling, zero_point.astype(np.float32)), scale)]
    results = op.write_many(node.op_type, len(node.outputs), *inputs, name=label(node), **attributes_of(node))
    return [op.QuantizeLinear(each, scale, zero_point) for each in results]


def _quantisation(codes: Value) -> tuple[Array, Array] | None:
    """The one scale and zero point that the Q before some codes, or else the first DQ after them, gives them."""
    if (node := producer_of(codes, QUANTISE)) is not None:
        return _settings(node, dtype_of(codes))
    values = [codes] if codes and constant_of(codes) is None else []
    for value in values:
        for reader in (each for each in value.consumers() if each.inputs[0] is value):
            if kind(reader) == "Cast" and attributes_of(reader)["to"] == ir.DataType.FLOAT:
                return np.ones((), np.float32), np.zeros((), dtype_of(codes))
            if kind(reader) == DEQUANTISE or kind(reader) in QLINEAR:
                return _settings(reader, dtype_of(codes))
            values += reader.outputs
    return None


def _settings(node: ir.Node, dtype: str) -> tuple[Array, Array] | None:
    scale, zero_point = constant_of(node.inputs[1]), constant_of(input_at(node, 2))
    zero_point = zero_point if input_at(node, 2) else np.zeros((), dtype)
    if scale is None or zero_point is None or max(scale.size, zero_point.size) > 1 or zero_point.dtype != dtype:
        return None
    return scale.reshape(()), zero_point.reshape(())
