"""Pools, reductions and resizing, in the forms that a graph has."""

import math
from typing import Any

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import attributes_of, input_at, kind, label
from npuseal.graph.model import Array, Shape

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
    if attributes.get("auto_pad") == b"VALID":
        del attributes["auto_pad"]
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


def transposed_padding(editor: Editor, node: NodeProto) -> bool:
    """A ConvTranspose may give the size of its result, or ask for its input's times the strides, in place of pads."""
    attributes, shape, weights = attributes_of(node), editor.shape(node.input[0]), editor.shape(node.input[1])
    mode, wanted = attributes.pop("auto_pad", b"NOTSET"), attributes.pop("output_shape", None)
    if not shape or not weights or not (wanted or mode.startswith(b"SAME")):
        return False
    sizes, strides, more = np.array(shape[2:]), attributes.get("strides", 1), attributes.get("output_padding", 0)
    whole = (sizes - 1) * strides + (np.array(weights[2:]) - 1) * attributes.get("dilations", 1) + 1 + more
    spare = whole - (wanted[-len(sizes) :] if wanted else np.minimum(sizes * strides, whole))
    cut = np.maximum(spare, 0)
    halves = [cut // 2, cut - cut // 2][:: 1 if mode == b"SAME_UPPER" else -1]
    attributes |= {"pads": np.concatenate(halves).tolist(), "output_padding": (more + cut - spare).tolist()}
    return editor.replace(node, "ConvTranspose", *node.input, **attributes)


def no_reduction(editor: Editor, node: NodeProto) -> bool:
    attributes, axes = attributes_of(node), editor.constants.get(input_at(node, 1))
    if not attributes.pop("noop_with_empty_axes", 0) or (input_at(node, 1) and axes is None):
        return False
    if axes is None or not axes.size:
        return editor.replace(node, "Identity", node.input[0])
    return editor.replace(node, node.op_type, *node.input, **attributes)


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


def nearest_resize(editor: Editor, node: NodeProto) -> bool:
    """A graph's `nearest` only repeats rows and columns. Any other is Gathers."""
    attributes, shape, result = attributes_of(node), editor.shape(node.input[0]), editor.shape(node.output[0])
    is_nearest = attributes.get("mode", b"nearest") == b"nearest"
    if not is_nearest or not shape or not result or (factors := _factors(editor, node, shape, result)) is None:
        return False
    found = (_nearest(attributes, *axis) for axis in zip(shape, result, factors, strict=True))
    if len(indices := [each for each in found if each is not None]) < len(shape):
        return False
    repeated = (np.arange(old).repeat(new // old) for old, new in zip(shape, result, strict=True))
    if all(map(np.array_equal, indices, repeated)) and len(shape) == 4 and shape[:2] == result[:2]:
        return _to_sizes(editor, node, result, mode=b"nearest")
    name = node.input[0]
    for axis, each in enumerate(indices):
        if not np.array_equal(each, np.arange(shape[axis])):
            name = editor.add("Gather", name, each, axis=axis)
    return editor.replace(node, "Identity", name)


def linear_resize(editor: Editor, node: NodeProto) -> bool:
    """A graph's `linear` changes an image's height and width, by just the ratios of their sizes."""
    attributes, shape, result = attributes_of(node), editor.shape(node.input[0]), editor.shape(node.output[0])
    is_linear = attributes.get("mode") == b"linear"
    if not is_linear or not shape or not result or (factors := _factors(editor, node, shape, result)) is None:
        return False
    places = attributes.get("coordinate_transformation_mode", b"half_pixel")
    is_blurred = attributes.get("antialias") and factors.min() < 1
    is_point = places == b"pytorch_half_pixel" and any(new == 1 < old for old, new in zip(shape, result, strict=True))
    if not np.allclose(factors * shape, result) or shape[:2] != result[:2] or is_blurred or is_point:
        return False
    plain: dict[str, Any] = {
        "mode": b"linear",
        "coordinate_transformation_mode": b"half_pixel" if b"half_pixel" in places else places,
    }
    if len(shape) != 3:
        return _to_sizes(editor, node, result, **plain)
    image, sizes = editor.reshape(node.input[0], (*shape, 1)), np.array([*result, 1], np.int64)
    editor.reshape(editor.add("Resize", image, "", "", sizes, name=label(node), **plain), result, node.output[0])
    return True


def _to_sizes(editor: Editor, node: NodeProto, sizes: Shape, **attributes: bytes) -> bool:
    is_done = attributes_of(node) == attributes and input_at(node, 3)
    return not is_done and editor.replace(
        node, "Resize", node.input[0], "", "", np.array(sizes, np.int64), **attributes
    )


def _factors(editor: Editor, node: NodeProto, shape: Shape, result: Shape) -> Array | None:
    """For every axis. They may be other than the ratios of the sizes, which are rounded."""
    attributes, factors = attributes_of(node), np.divide(result, shape)
    axes, policy = attributes.get("axes", range(len(shape))), attributes.get("keep_aspect_ratio_policy", b"stretch")
    scales, sizes = (editor.constants.get(input_at(node, place)) for place in (2, 3))
    if attributes.get("coordinate_transformation_mode", b"").startswith(b"tf_"):
        return None
    if scales is not None and scales.size:
        factors[axes] = scales
    elif sizes is None:
        return None
    elif policy != b"stretch":
        factors[axes] = (min if policy == b"not_larger" else max)(sizes / np.take(shape, axes))
    return np.asarray(factors)


def _nearest(attributes: dict[str, bytes], old: int, new: int, factor: float) -> Array | None:
    """Which of the old places each new one takes."""
    places, centred = np.arange(new), (np.arange(new) + 0.5) / factor - 0.5
    origins = {
        b"half_pixel": centred,
        b"half_pixel_symmetric": centred + (old - new / factor) / 2,
        b"pytorch_half_pixel": centred * (new > 1),
        b"asymmetric": places / factor,
        b"align_corners": places * (old - 1) / max(new - 1, 1),
    }.get(attributes.get("coordinate_transformation_mode", b"half_pixel"))
    if origins is None:
        return None
    rounded = {b"floor": np.floor(origins), b"ceil": np.ceil(origins), b"round_prefer_ceil": np.floor(origins + 0.5)}
    chosen = rounded.get(attributes.get("nearest_mode", b""), np.ceil(origins - 0.5))
    return np.clip(chosen, 0, old - 1).astype(np.int64)
