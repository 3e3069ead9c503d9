"""Make a graph's node of one ONNX node, or say why it cannot be one.

The Q after a value and the DQ before it become its tensor's encoding. A value that has neither is float32.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from pydantic import ValidationError

from npuseal.frontends.onnx.attributes import SUPPORTED_OPS, operands_of, translate
from npuseal.frontends.onnx.values import (
    DEQUANTISE,
    QUANTISE,
    UNTRANSLATED,
    Operator,
    Value,
    attributes_of,
    constant_of,
    dtype_of,
    input_at,
    is_used,
    kind,
    label,
    operator_of,
    producer_of,
    quantisation_of,
    quantised_constant,
    reals_of,
    shape_of,
)
from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Node, Shape, Tensor
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.ops.base import finite
from npuseal.graph.validate import check_buildable, check_structure, check_tensor
from npuseal.schema import explain, field_path

ADVICE = {
    "BatchNormalization": "it is taken only as it is after training, with constant statistics and one output",
    "Dropout": "it is taken only as it is after training, when nothing reads its mask",
    "ScatterND": "it is taken only with constant indices and no reduction",
    "GRU": "only its usual form is taken: constant weights, a fixed length, no clip and the default activations",
    "LSTM": "only its usual form is taken: constant weights, a fixed length, no clip and the default activations",
}
UNSIGNED_OFFSET = 1 << 15  # a graph has no uint16, and holds such codes as int16


@dataclass(frozen=True)
class Converted:
    """Its tensors are named after their `origin`, but a constant after its DQ's output."""

    operator: Operator
    node: Node
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Refusal:
    operator: Operator
    reasons: list[str]


def fused_quantiser(value: Value) -> ir.Node | None:
    """The Q that gives a value its encoding, if nothing needs the value before it is quantised."""
    if value is None or value.is_graph_output() or producer_of(value, DEQUANTISE):
        return None
    readers = value.consumers()
    are_alike = (kind(each) == QUANTISE and quantisation_of(each) == quantisation_of(readers[0]) for each in readers)
    return readers[0] if readers and all(are_alike) else None


def origin(value: ir.Value) -> ir.Value:
    """A tensor has up to three values: before its Q, as codes, and after its DQ. This is the first."""
    if (cast := producer_of(value, "Cast")) and dtype_of(value) == "int32" and producer_of(cast.inputs[0], "ArgMax"):
        return cast.inputs[0] or value  # a graph's indices are int32 already
    if dequantise := producer_of(value, DEQUANTISE):
        value = dequantise.inputs[0] or value
    if (quantise := producer_of(value, QUANTISE)) and fused_quantiser(quantise.inputs[0]):
        value = quantise.inputs[0] or value
    return value


def is_encoding(node: ir.Node) -> bool:
    """Whether it is a Q or DQ that becomes a part of a tensor, and no node."""
    return origin(node.outputs[0]) is not node.outputs[0]


def stored_name(value: ir.Value) -> str:
    """The name of a tensor's codes, if it has any, or else of its floats."""
    return str((quantise.outputs[0] if (quantise := fused_quantiser(origin(value))) else origin(value)).name)


def tensor_of(value: ir.Value) -> Tensor:
    """The tensor that an input or a computed value belongs to. Raises FieldError if a graph can have no such tensor."""
    readers = [each for each in origin(value).consumers() if kind(each) == DEQUANTISE]
    return _operand(readers[0].outputs[0]) if readers else _result(origin(value))


def convert(node: ir.Node) -> Converted | Refusal:
    operator = operator_of(node)
    if reason := _obstacle(node):
        return Refusal(operator, [reason])
    results = node.outputs if kind(node) == "Split" else node.outputs[:1]
    reasons = [f"its output {each.name!r} is not supported" for each in node.outputs[len(results) :] if is_used(each)]
    inputs, outputs = [], []
    for value in operands_of(node):
        with _noting(reasons, f"input {value.name!r}"):
            inputs.append(_operand(value))
    for value in results:
        with _noting(reasons, f"output {value.name!r}"):
            outputs.append(_result(value))
    with _noting(reasons):
        op, attributes = translate(node, [shape_of(each) or (1,) for each in operands_of(node)])
        attributes = OPERATIONS[op].model_validate(attributes).attributes
        if not reasons:
            reads, writes = (tuple(each.name for each in some) for some in (inputs, outputs))
            made = Node(name=label(node), op=op, inputs=reads, outputs=writes, attributes=attributes)
            check_structure(made, inputs, outputs)
            return Converted(operator, made, {each.name: each for each in (*inputs, *outputs)})
    return Refusal(operator, reasons)


def _obstacle(node: ir.Node) -> str:
    if kind(node) not in SUPPORTED_OPS:
        given = node.doc_string if node.domain == UNTRANSLATED else ADVICE.get(kind(node))
        return given or "npuseal has no such operation"
    if any(0 in (shape_of(each) or ()) for each in (*operands_of(node), *node.outputs)):
        return "empty tensors are not supported"
    if (dtype := dtype_of(node.inputs[0])) != "float32" and node.inputs[0] and node.inputs[0].dtype:
        return f"it works on {dtype}, and a graph only on float32 or on codes that stand for it"
    return ""


@contextlib.contextmanager
def _noting(reasons: list[str], subject: str = "") -> Iterator[None]:
    """Keep a reason and go on, so that one run names them all."""
    try:
        yield
    except FieldError as error:
        problems = [(field_path(error.location), ". ".join(filter(None, (error.reason, error.hint))))]
    except ValidationError as failure:
        problems = [
            (field_path(e["loc"]), f"{e['input']} is not supported" if "extra" in e["type"] else explain(e))
            for e in failure.errors()
        ]
    else:
        return
    reasons += [": ".join(filter(None, (subject, *problem))) for problem in problems]


def _operand(value: ir.Value) -> Tensor:
    dequantise = producer_of(value, DEQUANTISE)
    if (reals := reals_of(value)) is not None:
        floats = Tensor(name=value.name, shape=(), dtype="float32").holding(np.atleast_1d(finite(reals)).astype("f"))
        parts = dequantise and quantised_constant(dequantise)
        return (parts and _quantised_constant(floats, *parts)) or floats
    if dequantise is None:
        return Tensor(name=value.name, shape=_shape(value), dtype="float32")
    tensor = _encoded(origin(value), dequantise, dtype_of(dequantise.inputs[0]))
    if producer_of(dequantise.inputs[0], QUANTISE) and (made := _result(origin(value))) != tensor:
        raise FieldError("", f"it is quantised as {made.describe()}, but dequantised as {tensor.describe()}")
    return tensor


def _result(value: ir.Value) -> Tensor:
    if quantise := producer_of(value, QUANTISE) or fused_quantiser(value):
        return _encoded(value, quantise, dtype_of(quantise.outputs[0]))
    return Tensor(name=value.name, shape=_shape(value), dtype="int32" if producer_of(value, "ArgMax") else "float32")


def _shape(value: ir.Value) -> Shape:
    if (shape := shape_of(value)) is None:
        raise FieldError("", "its shape is not fixed", "Fix the sizes of the model's inputs, with --shape.")
    return shape or (1,)


def _encoded(value: ir.Value, node: ir.Node, dtype: str) -> Tensor:
    """As the Q or DQ `node` describes it."""
    scale, zero = constant_of(node.inputs[1]), constant_of(input_at(node, 2)) if input_at(node, 2) else np.zeros(1)
    if scale is None or zero is None or attributes_of(node).get("block_size") or max(scale.size, zero.size) > 1:
        raise FieldError("", "expected one constant scale and zero point: only weights can have one for each channel")
    if dtype not in {"uint8", "int8", "uint16", "int16"}:
        raise FieldError("", f"expected codes of 8 or 16 bits, found {dtype}")
    zero_point = int(zero.item()) - UNSIGNED_OFFSET * (dtype == "uint16")
    encoding = {"dtype": dtype.replace("uint16", "int16"), "scales": [scale.item()], "zero_point": zero_point}
    tensor = Tensor(name=value.name, shape=_shape(value), **encoding)
    check_tensor(tensor, is_contract=tensor.bits == 16)  # the quantiser makes it fixed-point
    check_buildable(tensor)
    return tensor


def _quantised_constant(floats: Tensor, codes: Array, scales: Array, zero_points: Array) -> Tensor | None:
    """With the same real values. None where no encoding can give those, as with a scale for each block."""
    dtype = codes.dtype.name
    is_plain = scales.size == max(scales.shape, default=1) and np.isfinite(scales).all() and scales.min() >= 0
    if not is_plain or "int" not in dtype or scales.max() < np.finfo(np.float32).tiny:
        return None
    is_dead = scales < np.finfo(np.float32).tiny
    codes, scales = np.where(is_dead, zero_points, codes.astype(np.int64)), np.where(is_dead, scales.max(), scales)
    encoding = {"scales": scales.ravel().tolist(), "zero_point": int(zero_points.item(0)), "axis": None}
    if scales.size > 1 or dtype not in {"uint8", "int8", "int16", "int32"}:
        codes = codes - zero_points
        dtype = "int8" if dtype != "int32" and codes.min() >= -128 and codes.max() <= 127 else "int32"
        encoding |= {"zero_point": 0, "axis": int(np.argmax(scales.shape)) if scales.size > 1 else None}
    tensor = Tensor(name=floats.name, shape=floats.shape, dtype=dtype, **encoding)
    return tensor.holding(codes.reshape(floats.shape).astype(dtype))
