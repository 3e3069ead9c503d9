"""Pools, reductions and resizing, in the forms that a graph has."""

import math

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import attributes_of, input_at, kind, label
from npuseal.graph.model import Array

# Each is a sum: what is done to the values before it, and to the sum after it.
SUMS = {
    "ReduceL1": ("Abs", "Identity"),
    "ReduceL2": ("Square", "Sqrt"),
    "ReduceLogSum": ("Identity", "Log"),
    "ReduceSumSquare": ("Square", "Identity"),
}


def ceiling_as_padding(editor: Editor, node: NodeProto) -> bool:
    """`ceil_mode` lets the last window hang over the end, which is padding that is not counted."""
    attributes, shape, result = attributes_of(node), editor.shape(node.input[0]), editor.shape(node.output[0])
    if not attributes.pop("ceil_mode", 0) or not shape or not result or set(attributes.get("dilations", [1])) != {1}:
        return False
    if attributes.get("auto_pad", b"NOTSET") != b"NOTSET":  # it has decided the size already
        return editor.replace(node, node.op_type, node.input[0], **attributes)
    sizes, kernel = np.array(shape[2:]), np.array(attributes["kernel_shape"])
    before, after = np.reshape(attributes.get("pads", [0] * 2 * len(sizes)), (2, -1))
    strides = np.array(attributes.get("strides", 1))
    last = np.minimum(np.array(result[2:]) - 1, (sizes + before - 1) // strides)  # no window begins in the padding
    needed = np.maximum(last * strides + kernel - sizes - before, after)
    if attributes.get("count_include_pad") and (needed > after).any() and (before.any() or after.any()):
        return False
    counted = {"count_include_pad": 0} if kind(node) == "AveragePool" and (needed > after).any() else {}
    pads = {"pads": [*before.tolist(), *needed.tolist()]}
    return editor.replace(node, node.op_type, node.input[0], **attributes | counted | pads)


def global_maximum(editor: Editor, node: NodeProto) -> bool:
    shape = editor.shape(node.input[0])
    return bool(shape) and editor.replace(node, "ReduceMax", node.input[0], np.arange(2, len(shape or ())))


def mean_as_pool(editor: Editor, node: NodeProto) -> bool:
    """A mean over the last axes is a pool, which the NN engine runs and the chip's reference has a rule for."""
    shape, result = editor.shape(node.input[0]), editor.shape(node.output[0])
    given = editor.constants.get(input_at(node, 1))
    if not shape or result is None or given is None or not given.size:
        return False
    axes = sorted({axis % len(shape) for axis in given.ravel().tolist()})
    if (count := math.prod(shape[axis] for axis in axes)) == 1:
        return editor.replace(node, "Reshape", node.input[0], np.array(result, np.int64))
    if axes != list(range(axes[0], len(shape))):
        return False
    image = shape if axes[0] == 2 and len(shape) <= 4 else (1, math.prod(shape) // count, count)
    pooled = editor.add("GlobalAveragePool", editor.reshape(node.input[0], image), name=label(node))
    editor.reshape(pooled, result, node.output[0])
    return True


def reduction_as_sum(editor: Editor, node: NodeProto) -> bool:
    (before, after), x = SUMS[kind(node)], node.input[0]
    terms = editor.add("Mul", x, x) if before == "Square" else editor.add(before, x)
    return editor.replace(node, after, editor.add("ReduceSum", terms, *node.input[1:], **attributes_of(node)))


def plain_resize(editor: Editor, node: NodeProto) -> bool:
    """A graph's Resize is given its sizes, and its `nearest` only repeats. Any other `nearest` is Gathers."""
    attributes, shape, result = attributes_of(node), editor.shape(node.input[0]), editor.shape(node.output[0])
    mode, places = attributes.get("mode", b"nearest"), attributes.get("coordinate_transformation_mode", b"half_pixel")
    is_stretched = attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    if not shape or not result or "axes" in attributes or not is_stretched:
        return False
    given = editor.constants.get(input_at(node, 2), np.empty(0))
    factors = given.astype(np.float64) if given.size else np.divide(result, shape)
    if mode == b"nearest":
        found = (_nearest(attributes, *axis) for axis in zip(shape, result, factors, strict=True))
        if len(indices := [each for each in found if each is not None]) < len(shape):
            return False
        repeated = (np.arange(old).repeat(new // old) for old, new in zip(shape, result, strict=True))
        if not (all(map(np.array_equal, indices, repeated)) and len(shape) == 4 and shape[:2] == result[:2]):
            name = node.input[0]
            for axis, each in enumerate(indices):
                if not np.array_equal(each, np.arange(shape[axis])):
                    name = editor.add("Gather", name, each, axis=axis)
            return editor.replace(node, "Identity", name)
        plain = {"mode": "nearest"}
    else:
        is_whole = np.allclose(factors * shape, result) and shape[:2] == result[:2] and not attributes.get("antialias")
        if mode != b"linear" or not is_whole or (places == b"pytorch_half_pixel" and min(result[2:]) == 1):
            return False
        plain = {"mode": "linear", "coordinate_transformation_mode": places.decode().removeprefix("pytorch_")}
    if attributes.keys() == plain.keys() and input_at(node, 3) and not places.startswith(b"pytorch_"):
        return False
    return editor.replace(node, "Resize", node.input[0], "", "", np.array(result, np.int64), **plain)


def _nearest(attributes: dict[str, bytes], old: int, new: int, factor: float) -> Array | None:
    """Which of the old places each new one takes."""
    places, centred = np.arange(new), (np.arange(new) + 0.5) / factor - 0.5
    origins = {
        b"half_pixel": centred,
        b"pytorch_half_pixel": centred * (new > 1),
        b"asymmetric": places / factor,
        b"align_corners": places * (old - 1) / max(new - 1, 1),
    }.get(attributes.get("coordinate_transformation_mode", b"half_pixel"))
    if origins is None:
        return None
    rounded = {b"floor": np.floor(origins), b"ceil": np.ceil(origins), b"round_prefer_ceil": np.floor(origins + 0.5)}
    chosen = rounded.get(attributes.get("nearest_mode", b""), np.ceil(origins - 0.5))
    return np.clip(chosen, 0, old - 1).astype(np.int64)
