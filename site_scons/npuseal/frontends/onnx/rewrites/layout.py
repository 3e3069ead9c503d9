"""Operations that only choose or arrange values, as the few that the NPU does best."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Replacement, Writer
from npuseal.frontends.onnx.values import (
    DEQUANTISE,
    QUANTISE,
    Value,
    attributes_of,
    constant_of,
    input_at,
    producer_of,
    quantisation_of,
    reals_of,
    shape_of,
    sole_producer_of,
)
from npuseal.graph.model import Array, Shape

MAX_JOINED = 32


def long_concat(op: Writer, node: ir.Node) -> Replacement:
    if len(node.inputs) <= MAX_JOINED:
        return None
    groups = (node.inputs[start : start + MAX_JOINED] for start in range(0, len(node.inputs), MAX_JOINED))
    return op.again(*(op.Concat(*group, **attributes_of(node)) for group in groups), **attributes_of(node))


def split_as_slices(op: Writer, node: ir.Node) -> Replacement:
    """Into many pieces; or of a constant, as only a node with one result is folded."""
    axis, shapes = attributes_of(node).get("axis", 0), [each for each in map(shape_of, node.outputs) if each]
    if (reals_of(node.inputs[0]) is None and 1 < len(shapes) <= MAX_JOINED) or len(shapes) < len(node.outputs):
        return None
    bounds = itertools.pairwise(np.cumsum([0, *(shape[axis] for shape in shapes)]))
    return [op.slice(node.inputs[0], axis, start, stop) for start, stop in bounds]


def empty_pad(op: Writer, node: ir.Node) -> Replacement:
    pads = constant_of(node.inputs[1])
    return op.Identity(node.inputs[0]) if pads is not None and not pads.any() else None


def plain_pad(op: Writer, node: ir.Node) -> Replacement:
    """With an amount for every axis, and none of them negative."""
    x, amounts, axes = node.inputs[0], constant_of(node.inputs[1]), constant_of(input_at(node, 3))
    if amounts is None or not (shape := shape_of(x)) or (axes is None and (input_at(node, 3) or amounts.min() >= 0)):
        return None
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, slice(None) if axes is None else axes] = amounts.reshape(2, -1)
    for axis in np.flatnonzero(pads.min(0) < 0).tolist():
        x = op.slice(x, axis, max(-pads[0, axis], 0), shape[axis] + min(pads[1, axis], 0))
    return op.again(x, np.maximum(pads, 0).ravel(), *node.inputs[2:3], **attributes_of(node))


def wrapping_pad(op: Writer, node: ir.Node) -> Replacement:
    x, amounts, shape = node.inputs[0], constant_of(node.inputs[1]), shape_of(node.inputs[0])
    if attributes_of(node).get("mode") != "wrap" or amounts is None or not shape or input_at(node, 3):
        return None
    for axis, (size, before, after) in enumerate(zip(shape, *amounts.reshape(2, -1), strict=True)):
        x = op.Gather(x, np.arange(-before, size + after) % size, axis=axis) if before or after else x
    return x


def plain_blocks(op: Writer, node: ir.Node) -> Replacement:
    """A SpaceToDepth in the mode `CRD` has the same channels in another order."""
    attributes, shape = attributes_of(node), shape_of(node.inputs[0])
    if not shape or (mode := attributes.pop("mode", None)) is None:
        return None
    result = op.again(node.inputs[0], **attributes)
    order = np.arange(shape[1] * attributes["blocksize"] ** 2).reshape(-1, shape[1]).T.ravel()
    return result if mode == "DCR" else op.Gather(result, order, axis=1)


def expand_as_tile(op: Writer, node: ir.Node) -> Replacement:
    shape, result = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    if shape is None or not result:
        return None
    x = op.reshape(node.inputs[0], full := (1,) * (len(result) - len(shape)) + shape)
    return x if full == result else op.Tile(x, np.floor_divide(result, full))


def forward_slice(op: Writer, node: ir.Node) -> Replacement:
    """A Slice that runs backwards is a Gather."""
    x, shape = node.inputs[0], shape_of(node.inputs[0])
    starts, ends, axes, steps = (constant_of(input_at(node, index)) for index in range(1, 5))
    if not shape or starts is None or ends is None or steps is None or (axes is None and input_at(node, 3)):
        return None
    if steps.min() > 0:
        return None
    for axis, start, end, step in zip(range(len(starts)) if axes is None else axes, starts, ends, steps, strict=True):
        first = max(start, -shape[axis])  # from before the beginning ONNX takes the first value, and Python none
        x = op.Gather(x, np.arange(shape[axis])[first:end:step], axis=int(axis))
    return x


def fold_pad(op: Writer, node: ir.Node) -> Replacement:
    """A convolution pads with zeros for nothing, by less than its window."""
    x, attributes, weights = node.inputs[0], attributes_of(node), shape_of(node.inputs[1])
    dequantise = sole_producer_of(x, DEQUANTISE)
    quantise = dequantise and sole_producer_of(dequantise.inputs[0], QUANTISE)
    pad = sole_producer_of(quantise.inputs[0] if quantise else x, "Pad")
    if pad is None or not weights or attributes.pop("auto_pad", "NOTSET") not in {"NOTSET", "VALID"}:
        return None
    amounts, filling = constant_of(pad.inputs[1]), constant_of(input_at(pad, 2))
    is_zero = not input_at(pad, 2) or (filling is not None and not filling.any())
    if amounts is None or input_at(pad, 3) or not is_zero or attributes_of(pad).get("mode", "constant") != "constant":
        return None
    earlier = producer_of(pad.inputs[0], DEQUANTISE)
    if quantise and not (earlier and quantisation_of(earlier) == quantisation_of(quantise)):
        return None
    amounts = amounts.reshape(2, -1)
    total = amounts[:, 2:] + np.reshape(attributes.get("pads", 0 * amounts[:, 2:]), (2, -1))
    reach = (np.array(weights[2:]) - 1) * attributes.get("dilations", 1)
    if amounts[:, :2].any() or amounts.min() < 0 or (total > reach).any():
        return None
    return op.again(pad.inputs[0], *node.inputs[1:], **attributes | {"pads": total.ravel().tolist()})


def wide_padding(op: Writer, node: ir.Node) -> Replacement:
    """Padding as large as a convolution's window becomes a Pad."""
    attributes, weights = attributes_of(node), shape_of(node.inputs[1])
    if not weights or not (given := attributes.pop("pads", None)):
        return None
    pads = np.reshape(given, (2, -1))
    if (pads <= (np.array(weights[2:]) - 1) * attributes.get("dilations", 1)).all():
        return None
    return op.again(op.Pad(node.inputs[0], np.pad(pads, [(0, 0), (2, 0)]).ravel()), *node.inputs[1:], **attributes)


def gather_as_slice(op: Writer, node: ir.Node) -> Replacement:
    """For one constant index, or several at even steps. Any others become a plain list."""
    x, given, result = node.inputs[0], constant_of(node.inputs[1]), shape_of(node.outputs[0])
    if given is None or not given.size or not (shape := shape_of(x)) or result is None:
        return None
    axis = attributes_of(node).get("axis", 0) % len(shape)
    indices = given.ravel() % shape[axis]
    step, *others = set(np.diff(indices).tolist()) or {1}
    if not others and step > 0:
        return op.reshape(op.slice(x, axis, indices[0], indices[-1] + 1, step), result)
    return op.reshape(op.again(x, indices, axis=axis), result) if given.ndim > 1 else None


def scatter_as_concat(op: Writer, node: ir.Node) -> Replacement:
    """`x[a:b, c:d] = updates`, as PyTorch exports it: constant indices that fill a box, in order."""
    if (found := _scattered(node)) is None:
        return None
    shape, indices = found
    box = [range(low, high + 1) for low, high in zip(indices.min(0), indices.max(0), strict=True)]
    if len(indices) != math.prod(map(len, box)) or not np.array_equal(indices, list(itertools.product(*box))):
        return None
    return _filled(op, node.inputs[0], shape, box, op.reshape(node.inputs[2], (*map(len, box), *shape[len(box) :])))


def scatter_as_gather(op: Writer, node: ir.Node) -> Replacement:
    """Any other constant indices choose among the old rows and the new."""
    if (found := _scattered(node)) is None:
        return None
    shape, indices = found
    outer, row = shape[: indices.shape[1]], math.prod(shape[indices.shape[1] :])
    chosen = np.arange(math.prod(outer)).reshape(outer)
    chosen[tuple(indices.T)] = chosen.size + np.arange(len(indices))
    rows = op.reshape(node.inputs[0], (chosen.size, row)), op.reshape(node.inputs[2], (len(indices), row))
    return op.reshape(op.Gather(op.Concat(*rows, axis=0), chosen.ravel()), shape)


def _scattered(node: ir.Node) -> tuple[Shape, Array] | None:
    """The data's shape, and a row of indices for each update, if they are constant and only replace values."""
    indices, shape = constant_of(node.inputs[1]), shape_of(node.inputs[0])
    if indices is None or not indices.size or not shape or attributes_of(node).get("reduction", "none") != "none":
        return None
    return shape, indices.reshape(-1, indices.shape[-1]) % shape[: indices.shape[-1]]


def _filled(op: Writer, data: Value, shape: Shape, box: list[range], filling: ir.Value, axis: int = 0) -> ir.Value:
    """`data` is already cut to the box along the axes before `axis`."""
    if axis == len(box):
        return filling
    inside = box[axis]
    if len(inside) == shape[axis]:
        return _filled(op, data, shape, box, filling, axis + 1)
    if any(len(each) < size for each, size in zip(box[axis + 1 :], shape[axis + 1 :], strict=False)):
        filling = _filled(op, op.slice(data, axis, inside.start, inside.stop), shape, box, filling, axis + 1)
    before = [op.slice(data, axis, 0, inside.start)] if inside.start else []
    after = [op.slice(data, axis, inside.stop, shape[axis])] if inside.stop < shape[axis] else []
    return op.Concat(*before, filling, *after, axis=axis)
