"""Small questions about ONNX's messages."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from npuseal.errors import InputError, NpusealError
from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
UNTRANSLATED = "tflite"  # the domain of a TFLite operator that has no translation; its doc_string may say why
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
# Their results lie among the values of their first input.
MOVES = {
    *RESHAPES,
    "Transpose",
    "Slice",
    "Split",
    "Gather",
    "MaxPool",
    "DepthToSpace",
    "SpaceToDepth",
    "Tile",
    "Expand",
    "Resize",
}


def kind(node: NodeProto) -> str:
    return str(node.op_type if node.domain in {"", "ai.onnx"} else f"{node.domain}.{node.op_type}")


def label(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def reads_of(node: NodeProto) -> list[str]:
    """Its inputs, and what the bodies of an If, Loop or Scan take from around them."""
    names = list(filter(None, node.input))
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {each.name for each in (*body.input, *body.initializer)} | {n for each in body.node for n in each.output}
        used = [name for each in body.node for name in reads_of(each)] + [each.name for each in body.output]
        names += [name for name in used if name not in own]
    return names


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def input_at(node: NodeProto, place: int) -> str:
    """Empty if it is left out."""
    return str(node.input[place]) if place < len(node.input) else ""


def is_empty(tensor: onnx.TypeProto.Tensor) -> bool:
    return any(size.HasField("dim_value") and not size.dim_value for size in tensor.shape.dim)


def constant_reals(constants: Mapping[str, Array], producers: Mapping[str, NodeProto], name: str) -> Array | None:
    """The values of a constant, which may be the result of a DQ."""
    node = producers.get(name)
    if node is None or kind(node) != DEQUANTISE or not all(each in constants for each in filter(None, node.input)):
        return constants.get(name)
    codes, axis = constants[node.input[0]], attributes_of(node).get("axis", 1)
    scale, zero = (constants.get(input_at(node, place), np.zeros(1)) for place in (1, 2))
    along = [-1 if place == axis % max(codes.ndim, 1) else 1 for place in range(codes.ndim)]
    return np.asarray((codes.astype(np.float64) - zero.reshape(along)) * scale.reshape(along), scale.dtype)


@contextlib.contextmanager
def explaining(context: str) -> Iterator[None]:
    """ONNX, protobuf and ONNX Runtime raise errors that share no base class."""
    try:
        yield
    except NpusealError:
        raise
    except Exception as error:  # noqa: BLE001
        raise InputError(f"{context}: {str(error).strip()[:500] or type(error).__name__}") from None


def same_pads(mode: bytes, attributes: dict[str, Any], shapes: list[Shape]) -> list[int]:
    if mode == b"VALID":
        return []
    if mode not in {b"SAME_UPPER", b"SAME_LOWER"}:
        raise FieldError("auto_pad", f"expected NOTSET, VALID, SAME_UPPER or SAME_LOWER, found {mode!r}")
    sizes = shapes[0][2:]
    kernel = attributes.get("kernel_shape", shapes[1][2:] if len(shapes) > 1 else ())
    strides, dilations = (attributes.get(key, [1] * len(sizes)) for key in ("strides", "dilations"))
    totals = [
        max((window - 1) * dilation - (size - 1) % max(stride, 1), 0)
        for size, window, stride, dilation in zip(sizes, kernel, strides, dilations, strict=False)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == b"SAME_UPPER" else more + less
