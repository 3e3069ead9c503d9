"""An ONNX node's operation and attributes in a graph's terms. What is left over, the operation itself refuses."""

from typing import Any

from onnx import NodeProto

from npuseal.frontends.onnx.nodes import RESHAPES, attributes_of, kind, same_pads
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.errors import FieldError
from npuseal.graph.model import MAX_TENSOR_BYTES, Shape
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.ops.base import FLOAT32_MAX

SUPPORTED_OPS = sorted({*OPERATIONS, *RESHAPES} - {"GRUCell", "Requantize"})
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
NEUTRAL = {"ceil_mode": 0, "storage_order": 0, "noop_with_empty_axes": 0, "stash_type": 1}
RESIZES = (
    "expected the mode nearest, or linear over height and width to exact sizes, "
    "with constant settings, no cropping and no antialiasing"
)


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
    neutral = NEUTRAL | ({"alpha": 1, "beta": 1} if op == "Gemm" else {})
    attributes = {key: value for key, value in attributes.items() if neutral.get(key) != value}
    if op == "Resize":  # a rewrite has left only its height and width to change, wherever it could
        sizes = attributes.pop("sizes", ())
        if tuple(sizes[:2]) != shapes[0][:2] or attributes.keys() - {"mode", "coordinate_transformation_mode"}:
            raise FieldError("", RESIZES)
        attributes["sizes"] = sizes[2:]
    if op.endswith("Pool") and set(attributes.get("dilations", ())) == {1}:
        del attributes["dilations"]
    if (mode := attributes.pop("auto_pad", b"NOTSET")) != b"NOTSET":
        attributes["pads"] = same_pads(mode, attributes, shapes)
    return op, {
        key: value.decode(errors="replace") if isinstance(value, bytes) else value for key, value in attributes.items()
    }


def settings_of(source: OnnxModel, node: NodeProto) -> dict[str, Any]:
    settings, keys = {}, SETTINGS[kind(node)]
    if any(node.input[1 + len(keys) :]):
        raise FieldError("", f"its input {node.input[-1]!r} is not supported")
    for key, name in zip(keys, node.input[1:], strict=False):
        if key and name in source.constants:
            # Exporters write "no bound" as the largest number that they have.
            limit = FLOAT32_MAX if key in SCALARS else MAX_TENSOR_BYTES
            values = [min(max(value, -limit), limit) for value in source.constants[name].ravel().tolist()]
            settings[key] = values[0] if key in SCALARS and len(values) == 1 else values
        elif key and name:
            raise FieldError(key, f"expected a constant, found {name!r}, which is computed")
    return settings
