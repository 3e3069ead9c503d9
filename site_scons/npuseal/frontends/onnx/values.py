"""Small questions about the nodes and values of onnx-ir. A value may be None, for an input that is left out."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from npuseal.errors import InputError, NpusealError
from npuseal.graph.model import Array, Shape

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
UNTRANSLATED = "tflite"  # the domain of a TFLite operator that has no translation; its doc_string may say why
OPERATOR = "npuseal.operator"  # in a node's metadata: the kind and the name of the file's operator that it comes from
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
Value = ir.Value | None


class Operator(NamedTuple):
    """One of the user's own operators, which may have become several nodes."""

    kind: str
    name: str


def kind(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    return node.name or next(iter(names_of(node.outputs)), "")


def operator_of(node: ir.Node) -> Operator:
    if given := node.metadata_props.get(OPERATOR):
        return Operator(*given.split(" ", 1))
    return Operator(kind(node), label(node))


def names_of(values: Any) -> list[str]:  # noqa: ANN401 - onnx-ir has several containers of values
    return [value.name for value in values if value is not None and value.name]


def reads_of(node: ir.Node) -> list[str]:
    """The names of its inputs, and of what the bodies of an If, Loop or Scan take from around them."""
    bodies = (each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH)
    inner = (value for body in bodies for each in body.all_nodes() for value in each.inputs)
    return names_of([*node.inputs, *(value for value in inner if value and value.graph is node.graph)])


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        key: list(each.value) if isinstance(each.value, tuple) else each.value for key, each in node.attributes.items()
    }


def input_at(node: ir.Node, index: int) -> Value:
    return node.inputs[index] if index < len(node.inputs) else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def shape_of(value: Value) -> Shape | None:
    """None unless every size is fixed."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return sizes if min(sizes := value.shape.numpy(), default=0) >= 0 else None


def dtype_of(value: Value) -> str:
    return str(value.dtype.numpy().name) if value and value.dtype else "an unknown type"


def constant_of(value: Value) -> Array | None:
    return value.const_value.numpy() if value and value.const_value is not None else None


def reals_of(value: Value) -> Array | None:
    """The values of a constant, which may be the result of a DQ."""
    if (node := producer_of(value, DEQUANTISE)) is None:
        return constant_of(value)
    if (parts := quantised_constant(node)) is None:
        return None
    codes, scales, zero_points = parts
    return np.asarray((codes.astype(np.float64) - zero_points) * scales, np.float32)


def quantised_constant(dequantise: ir.Node) -> tuple[Array, Array, Array] | None:
    """What a DQ reads, if that is constant: the codes, and scales and zero points that broadcast against them."""
    codes, scales, zero_points = (constant_of(input_at(dequantise, index)) for index in range(3))
    if codes is None or scales is None or (zero_points is None and input_at(dequantise, 2)):
        return None
    attributes = attributes_of(dequantise)
    axis = attributes.get("axis", 1) % max(codes.ndim, 1)

    def along_axis(settings: Array) -> Array:
        if block := attributes.get("block_size"):
            return settings.repeat(block, axis).take(range(codes.shape[axis]), axis)
        return settings.reshape([-1 if each == axis else 1 for each in range(codes.ndim)])

    return (
        codes,
        along_axis(scales),
        along_axis(np.zeros(scales.shape) if zero_points is None else zero_points).astype(int),
    )


def producer_of(value: Value, *kinds: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node is not None and kind(node) in kinds else None


def sole_producer_of(value: Value, *kinds: str) -> ir.Node | None:
    """If nothing but the node in hand needs its result, so that the two may become one."""
    is_alone = value is not None and len(value.uses()) == 1 and not value.is_graph_output()
    return producer_of(value, *kinds) if is_alone else None


def quantisation_of(node: ir.Node) -> list[object]:
    """The scale and zero point of a Q or DQ, to compare with another's."""
    return [each if (array := constant_of(each)) is None else (array.dtype, array.tolist()) for each in node.inputs[1:]]


@contextlib.contextmanager
def explaining(context: str) -> Iterator[None]:
    """ONNX, protobuf and ONNX Runtime raise errors that share no base class."""
    try:
        yield
    except NpusealError:
        raise
    except Exception as error:  # noqa: BLE001
        raise InputError(f"{context}: {str(error).strip()[:500] or type(error).__name__}") from None
