"""An ONNX node's operation and attributes in a graph's terms. What is left over, the operation itself refuses."""

from typing import Any

import onnx_ir as ir

from npuseal.frontends.onnx.values import QUANTISE, RESHAPES, attributes_of, kind, reals_of, shape_of
from npuseal.graph.errors import FieldError
from npuseal.graph.model import MAX_TENSOR_BYTES, Shape
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.ops.base import FLOAT32_MAX

SUPPORTED_OPS = sorted({*OPERATIONS, *RESHAPES, QUANTISE} - {"GRUCell", "Requantize"})
# The inputs after the first, where they are attributes in a graph.
SETTINGS = {
    "Clip": ("min", "max"),
    "Gather": ("indices",),
    "Pad": ("pads", "constant_value"),
    "Resize": ("", "", "sizes"),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Split": ("",),
    "Tile": ("repeats",),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), ("axes",)),
}
SCALARS = {"min", "max", "constant_value"}
# Attributes that a graph does not have, with the value at which they change nothing.
NEUTRAL = {"ceil_mode": 0, "noop_with_empty_axes": 0, "stash_type": 1}
RESIZES = "expected the mode nearest or linear, with constant settings, no cropping and no antialiasing"


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that hold data, as opposed to settings."""
    return list(filter(None, node.inputs[:1] if kind(node) in {*RESHAPES, *SETTINGS, QUANTISE} else node.inputs))


def translate(node: ir.Node, shapes: list[Shape]) -> tuple[str, dict[str, Any]]:
    op, attributes = kind(node), attributes_of(node)
    if op == QUANTISE:
        return "Requantize", {}
    if op in RESHAPES:
        if (shape := shape_of(node.outputs[0])) is None:
            raise FieldError("", "the shape of its output is not fixed")
        return "Reshape", {"shape": shape or (1,)}
    if op in SETTINGS:
        attributes |= _settings(node)
    if op == "Split":  # however the model says it, its outputs' shapes give the sizes
        axis, sizes = attributes.get("axis", 0), list(map(shape_of, node.outputs))
        return op, {
            "axis": axis,
            "split": [size[axis] if size and -len(size) <= axis < len(size) else 0 for size in sizes],
        }
    attributes.pop("storage_order", None)  # of a MaxPool's indices
    neutral = NEUTRAL | ({"alpha": 1, "beta": 1} if op in {"Gemm", "Swish"} else {})
    attributes = {key: value for key, value in attributes.items() if neutral.get(key) != value}
    if op == "Resize":  # a rewrite has left only its height and width to change, wherever it could
        sizes = attributes.pop("sizes", ())
        if tuple(sizes[:2]) != shapes[0][:2] or attributes.keys() - {"mode", "coordinate_transformation_mode"}:
            raise FieldError("", RESIZES)
        attributes["sizes"] = sizes[2:]
    if op.endswith("Pool") and set(attributes.get("dilations", ())) == {1}:
        del attributes["dilations"]
    if (mode := attributes.pop("auto_pad", "NOTSET")) != "NOTSET":
        attributes["pads"] = _same_pads(mode, attributes, shapes)
    return op, attributes


def _settings(node: ir.Node) -> dict[str, Any]:
    settings, keys = {}, SETTINGS[kind(node)]
    if extra := next(filter(None, node.inputs[1 + len(keys) :]), None):
        raise FieldError("", f"its input {extra.name!r} is not supported")
    for key, given in zip(keys, node.inputs[1:], strict=False):
        if key and (array := reals_of(given)) is not None:
            # Exporters write "no bound" as the largest number that they have.
            limit = FLOAT32_MAX if key in SCALARS else MAX_TENSOR_BYTES
            values = [min(max(value, -limit), limit) for value in array.ravel().tolist()]
            settings[key] = values[0] if key in SCALARS and len(values) == 1 else values
        elif key and given:
            raise FieldError(key, f"expected a constant, found {given.name!r}, which is computed")
    return settings


def _same_pads(mode: str, attributes: dict[str, Any], shapes: list[Shape]) -> list[int]:
    if mode == "VALID":
        return []
    if mode not in {"SAME_UPPER", "SAME_LOWER"}:
        raise FieldError("auto_pad", f"expected NOTSET, VALID, SAME_UPPER or SAME_LOWER, found {mode!r}")
    sizes = shapes[0][2:]
    kernel = attributes.get("kernel_shape", shapes[1][2:] if len(shapes) > 1 else ())
    strides, dilations = (attributes.get(key, [1] * len(sizes)) for key in ("strides", "dilations"))
    totals = [
        max((window - 1) * dilation - (size - 1) % max(stride, 1), 0)
        for size, window, stride, dilation in zip(sizes, kernel, strides, dilations, strict=False)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less
