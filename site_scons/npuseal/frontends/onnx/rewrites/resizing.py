"""Resize, in the two forms that a graph has, or as Gathers.

Where a new index falls just between two old ones, the last bit decides. So indices are worked out in float32, in ONNX
Runtime's order of operations.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Replacement, Writer
from npuseal.frontends.onnx.values import attributes_of, constant_of, input_at, shape_of
from npuseal.graph.model import Array, Shape

F32 = np.float32
COORDINATES = "coordinate_transformation_mode"
PLACES = {"half_pixel", "align_corners", "asymmetric"}  # that a graph's `linear` has


def nearest(op: Writer, node: ir.Node) -> Replacement:
    """A graph's `nearest` only repeats rows and columns. Any other is Gathers."""
    attributes, x, shape, result = attributes_of(node), node.inputs[0], *map(shape_of, (node.inputs[0], *node.outputs))
    if attributes.get("mode", "nearest") != "nearest" or not shape or not result:
        return None
    if (origins := _origins(node, shape, result)) is None:
        return None
    mode = attributes.get("nearest_mode", "round_prefer_floor")
    indices = [_nearest(each, old, mode) for each, old in zip(origins, shape, strict=True)]
    repeated = (np.arange(old).repeat(new // old) for old, new in zip(shape, result, strict=True))
    if all(map(np.array_equal, indices, repeated)) and len(shape) == 4 and shape[:2] == result[:2]:
        return _to_sizes(op, node, result, mode="nearest")
    for axis, each in enumerate(indices):
        if not np.array_equal(each, np.arange(shape[axis])):
            x = op.Gather(x, each, axis=axis)
    return x if op.nodes else op.Identity(x)


def linear(op: Writer, node: ir.Node) -> Replacement:
    """A graph's `linear` changes an image's height and width, by just the ratios of their sizes."""
    attributes, shape, result = attributes_of(node), shape_of(node.inputs[0]), shape_of(node.outputs[0])
    if (
        attributes.get("mode") != "linear"
        or not shape
        or not result
        or (factors := _factors(node, shape, result)) is None
    ):
        return None
    mode = attributes.get(COORDINATES, "half_pixel")
    is_blurred = attributes.get("antialias") and factors.min() < 1
    is_point = mode == "pytorch_half_pixel" and any(new == 1 < old for old, new in zip(shape, result, strict=True))
    if not np.allclose(factors * shape, result) or shape[:2] != result[:2] or is_blurred or is_point:
        return None
    plain = {"mode": "linear", COORDINATES: "half_pixel" if "half_pixel" in mode else mode}
    if len(shape) != 3:
        return _to_sizes(op, node, result, **plain)
    image, sizes = op.reshape(node.inputs[0], (*shape, 1)), np.array([*result, 1], np.int64)
    return op.reshape(op.again(image, None, None, sizes, **plain), result)


def as_products(op: Writer, node: ir.Node) -> Replacement:
    """Any other linear Resize, such as by a fraction, weighs the old values of each axis by a constant matrix."""
    attributes, x, shape, result = attributes_of(node), node.inputs[0], *map(shape_of, (node.inputs[0], *node.outputs))
    if attributes.get("mode") != "linear" or attributes.get("antialias") or not shape or not result:
        return None
    is_plain = attributes.keys() == {"mode", COORDINATES} and input_at(node, 3) and shape[:2] == result[:2]
    if (is_plain and len(shape) == 4 and attributes[COORDINATES] in PLACES) or (
        origins := _origins(node, shape, result)
    ) is None:
        return None
    for axis, (old, places) in enumerate(zip(shape, origins, strict=True)):
        if not np.array_equal(places, np.arange(old)):
            weights = np.maximum(1 - np.abs(np.arange(old)[:, None] - np.clip(places, 0, old - 1)), 0)
            swap = [*range(len(shape))]
            swap[axis], swap[-1] = swap[-1], swap[axis]
            x = op.Transpose(op.MatMul(op.Transpose(x, perm=swap), weights.astype(F32)), perm=swap)
    return x if op.nodes else op.Identity(x)


def _to_sizes(op: Writer, node: ir.Node, sizes: Shape, **attributes: Any) -> Replacement:  # noqa: ANN401
    if attributes_of(node) == attributes and input_at(node, 3):
        return None
    return op.again(node.inputs[0], None, None, np.array(sizes, np.int64), **attributes)


def _factors(node: ir.Node, shape: Shape, result: Shape) -> Array | None:
    """For every axis. They may be other than the ratios of the sizes, which are rounded."""
    attributes, factors = attributes_of(node), np.divide(result, shape, dtype=F32)
    axes, policy = (
        list(attributes.get("axes", range(len(shape)))),
        attributes.get("keep_aspect_ratio_policy", "stretch"),
    )
    scales, sizes = (constant_of(input_at(node, index)) for index in (2, 3))
    if attributes.get(COORDINATES, "").startswith("tf_crop"):
        return None
    if scales is not None and scales.size:
        factors[axes] = scales
    elif sizes is None:
        return None
    elif policy != "stretch":
        factors[axes] = (min if policy == "not_larger" else max)(sizes / np.take(shape, axes))
    return np.asarray(factors)


def _origins(node: ir.Node, shape: Shape, result: Shape) -> list[Array] | None:
    """Along each axis, where each new index lies among the old ones."""
    if (factors := _factors(node, shape, result)) is None:
        return None
    origins = []
    for old, new, factor in zip(shape, result, factors, strict=True):
        indices = np.arange(new, dtype=F32)
        centred = (indices + F32(0.5)) / factor - F32(0.5)
        found = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (old - new / factor) / 2,
            "pytorch_half_pixel": centred * (new > 1),
            "tf_half_pixel_for_nn": (indices + F32(0.5)) / factor,
            "asymmetric": indices / factor,
            "align_corners": indices * F32(old - 1) / F32(max(new - 1, 1)),
        }[attributes_of(node).get(COORDINATES, "half_pixel")]
        origins.append(indices if factor == 1 else found)
    return origins


def _nearest(origins: Array, old: int, mode: str) -> Array:
    if mode == "simple":  # before opset 11
        mode = "ceil" if len(origins) < old else "floor"
    exact = origins.astype(np.float64)
    rounded = {"floor": np.floor(exact), "ceil": np.ceil(exact), "round_prefer_ceil": np.floor(exact + 0.5)}
    return np.clip(rounded.get(mode, np.ceil(exact - 0.5)), 0, old - 1).astype(np.int64)
