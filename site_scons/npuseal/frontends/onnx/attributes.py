"""An ONNX node's operation and attributes in a graph's terms. What is left over, the operation itself refuses."""

from typing import Any

from onnx import NodeProto

from npuseal.frontends.onnx.source import OnnxModel, attributes_of, kind
from npuseal.graph.errors import FieldError
from npuseal.graph.model import MAX_TENSOR_BYTES, Shape
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.ops.base import FLOAT32_MAX

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
SUPPORTED_OPS = sorted({*OPERATIONS, *RESHAPES} - {"GRUCell", "Requantize"})
# The inputs after the first, where they are attributes in a graph.
SETTINGS = {"Clip": ("min", "max"), "Slice": ("starts", "ends", "axes", "steps"), "Split": ("split",)}
# Attributes that a graph does not have, with the value at which they change nothing.
NEUTRAL = {"ceil_mode": 0, "storage_order": 0, "alpha": 1, "beta": 1}


def operands_of(node: NodeProto) -> list[str]:
    """The inputs that hold data, as opposed to settings."""
    return list(filter(None, node.input[:1] if kind(node) in {*RESHAPES, *SETTINGS} else node.input))


def translate(source: OnnxModel, node: NodeProto, shapes: list[Shape]) -> tuple[str, dict[str, Any]]:
    op, attributes = kind(node), attributes_of(node)
    if op in RESHAPES:
        if (shape := source.shape(node.output[0])) is None:
            raise FieldError("", "the shape of its output is not fixed")
        return "Reshape", {"shape": shape}
    if op in SETTINGS:
        attributes |= settings_of(source, node)
    if op == "Split":  # however the model says it, its outputs' shapes give the sizes
        axis, sizes = attributes.get("axis", 0), list(map(source.shape, node.output))
        return op, {
            "axis": axis,
            "split": [size[axis] if size and -len(size) <= axis < len(size) else 0 for size in sizes],
        }
    if op in {"Gemm", "MaxPool", "AveragePool"}:
        attributes = {key: value for key, value in attributes.items() if NEUTRAL.get(key) != value}
    if op.endswith("Pool") and set(attributes.get("dilations", ())) == {1}:
        del attributes["dilations"]
    if (mode := attributes.pop("auto_pad", b"NOTSET")) != b"NOTSET":
        attributes["pads"] = _pads(mode, attributes, shapes)
    if op == "Softmax" and source.opset < 13 and attributes.setdefault("axis", 1) not in {-1, len(shapes[0]) - 1}:
        raise FieldError("axis", "before opset 13 this spans several axes", "Convert the model to opset 13 or later.")
    return op, attributes


def settings_of(source: OnnxModel, node: NodeProto) -> dict[str, Any]:
    settings = {}
    for key, name in zip(SETTINGS[kind(node)], node.input[1:], strict=False):
        if name in source.constants:
            # Exporters write "no bound" as the largest number that they have.
            limit = FLOAT32_MAX if kind(node) == "Clip" else MAX_TENSOR_BYTES
            values = [min(max(value, -limit), limit) for value in source.constants[name].ravel().tolist()]
            settings[key] = values[0] if kind(node) == "Clip" and len(values) == 1 else values
        elif name:
            raise FieldError(key, f"expected a constant, found {name!r}, which is computed")
    return settings


def _pads(mode: bytes, attributes: dict[str, Any], shapes: list[Shape]) -> list[int]:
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
