"""Operations that only choose or place values, as the few that the NPU does best."""

import itertools
import math

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import DEQUANTISE, QUANTISE, attributes_of, input_at, is_empty, kind, label
from npuseal.graph.model import Shape

MAX_JOINED = 32


def first_result(editor: Editor, node: NodeProto) -> bool:
    """Exporters keep results that only training needs, such as a MaxPool's indices."""
    if len(node.output) == 1 or any(editor.uses[name] for name in node.output[1:]):
        return False
    attributes = {key: value for key, value in attributes_of(node).items() if key != "storage_order"}
    editor.add(node.op_type, *node.input, out=node.output[0], name=label(node), **attributes)
    return True


def empty_parts(editor: Editor, node: NodeProto) -> bool:
    empty = {name for name in node.input if name in editor.types and is_empty(editor.types[name].tensor_type)}
    parts = [name for name in node.input if name not in empty and 0 not in (editor.shape(name) or ())]
    return 0 < len(parts) < len(node.input) and editor.replace(node, "Concat", *parts, **attributes_of(node))


def lone_concat(editor: Editor, node: NodeProto) -> bool:
    return len(node.input) == 1 and editor.replace(node, "Identity", node.input[0])


def long_concat(editor: Editor, node: NodeProto) -> bool:
    if len(node.input) <= MAX_JOINED:
        return False
    groups = (node.input[start : start + MAX_JOINED] for start in range(0, len(node.input), MAX_JOINED))
    parts = [editor.add("Concat", *group, **attributes_of(node)) for group in groups]
    return editor.replace(node, "Concat", *parts, **attributes_of(node))


def undo_transpose(editor: Editor, node: NodeProto) -> bool:
    """The layers of a model that was written channels-last then meet, and can be equalised."""
    first = editor.producer(node.input[0], "Transpose")
    perms = [attributes_of(each).get("perm", []) for each in (first, node) if each is not None]
    if first is None or not all(perms) or np.argsort(perms[0]).tolist() != perms[1]:
        return False
    if editor.uses[node.input[0]] == 1:
        editor.remove(first)
    return editor.replace(node, "Identity", first.input[0])


def activate_before_transpose(editor: Editor, node: NodeProto) -> bool:
    transpose = editor.sole_producer(node.input[0], "Transpose")
    settings = [editor.constants.get(name) if name else "" for name in node.input[1:]]
    if (
        transpose is None
        or any(each is None for each in settings)
        or not (perm := attributes_of(transpose).get("perm"))
    ):
        return False
    if kind(node) == "PRelu":
        settings = [np.array(settings[0], ndmin=len(perm)).transpose(np.argsort(perm))]
    editor.remove(transpose)
    operands = (each for each in settings if each is not None)
    result = editor.add(node.op_type, transpose.input[0], *operands, name=label(node), **attributes_of(node))
    editor.add("Transpose", result, out=node.output[0], name=label(transpose), perm=perm)
    return True


def dropout(editor: Editor, node: NodeProto) -> bool:
    is_training = editor.constants.get(input_at(node, 2), np.array(bool(input_at(node, 2)))).any()
    if is_training or any(editor.uses[name] for name in node.output[1:]):
        return False
    editor.add("Identity", node.input[0], out=node.output[0], name=label(node))
    return True


def empty_pad(editor: Editor, node: NodeProto) -> bool:
    pads = editor.constants.get(node.input[1])
    return pads is not None and not pads.any() and editor.replace(node, "Identity", node.input[0])


def plain_pad(editor: Editor, node: NodeProto) -> bool:
    """With an amount for every axis, and none of them negative."""
    x, amounts, shape = node.input[0], editor.constants.get(node.input[1]), editor.shape(node.input[0])
    axes = editor.constants.get(input_at(node, 3))
    if amounts is None or not shape or (axes is None and (input_at(node, 3) or amounts.min() >= 0)):
        return False
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, slice(None) if axes is None else axes] = amounts.reshape(2, -1)
    for axis in np.flatnonzero(pads.min(0) < 0).tolist():
        x = editor.slice(x, axis, max(-pads[0, axis], 0), shape[axis] + min(pads[1, axis], 0))
    return editor.replace(node, "Pad", x, np.maximum(pads, 0).ravel(), *node.input[2:3], **attributes_of(node))


def wrapping_pad(editor: Editor, node: NodeProto) -> bool:
    x, amounts, shape = node.input[0], editor.constants.get(node.input[1]), editor.shape(node.input[0])
    if attributes_of(node).get("mode") != b"wrap" or amounts is None or not shape or input_at(node, 3):
        return False
    for axis, (size, before, after) in enumerate(zip(shape, *amounts.reshape(2, -1), strict=True)):
        x = editor.add("Gather", x, np.arange(-before, size + after) % size, axis=axis) if before or after else x
    return editor.replace(node, "Identity", x)


def plain_blocks(editor: Editor, node: NodeProto) -> bool:
    """A SpaceToDepth in the mode `CRD` has the same channels in another order."""
    attributes, shape = attributes_of(node), editor.shape(node.input[0])
    if not shape or (mode := attributes.pop("mode", None)) is None:
        return False
    if mode == b"DCR":
        return editor.replace(node, "SpaceToDepth", node.input[0], **attributes)
    order = np.arange(shape[1] * attributes["blocksize"] ** 2).reshape(-1, shape[1]).T.ravel()
    return editor.replace(node, "Gather", editor.add("SpaceToDepth", node.input[0], **attributes), order, axis=1)


def expand_as_tile(editor: Editor, node: NodeProto) -> bool:
    shape, result = editor.shape(node.input[0]), editor.shape(node.output[0])
    if shape is None or not result:
        return False
    full = (1,) * (len(result) - len(shape)) + shape
    if full == result:
        return editor.replace(node, "Reshape", node.input[0], np.array(result, np.int64))
    return editor.replace(node, "Tile", editor.reshape(node.input[0], full), np.floor_divide(result, full))


def forward_slice(editor: Editor, node: NodeProto) -> bool:
    """A Slice that runs backwards is a Gather."""
    x, shape, given = node.input[0], editor.shape(node.input[0]), [input_at(node, place) for place in range(1, 5)]
    if not shape or not given[3] or not all(name in editor.constants for name in filter(None, given)):
        return False
    starts, ends, axes, steps = (list(map(int, editor.constants.get(name, ()))) for name in given)
    if min(steps) > 0:
        return False
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps, strict=True):
        first = max(start, -shape[axis])  # from before the beginning ONNX takes the first value, and Python none
        x = editor.add("Gather", x, np.arange(shape[axis])[first:end:step], axis=axis)
    return editor.replace(node, "Identity", x)


def fold_pad(editor: Editor, node: NodeProto) -> bool:
    """A convolution pads with zeros for nothing, by less than its window."""
    name, attributes, weights = node.input[0], attributes_of(node), editor.shape(node.input[1])
    between = []
    if (dequantise := editor.sole_producer(name, DEQUANTISE)) and (
        quantise := editor.sole_producer(dequantise.input[0], QUANTISE)
    ):
        name, between = quantise.input[0], [quantise, dequantise]
    pad = editor.sole_producer(name, "Pad")
    if pad is None or not weights or attributes.pop("auto_pad", b"NOTSET") not in {b"NOTSET", b"VALID"}:
        return False
    amounts, filling = editor.constants.get(pad.input[1]), editor.constants.get(input_at(pad, 2))
    is_zero = not input_at(pad, 2) or (filling is not None and not filling.any())
    if amounts is None or input_at(pad, 3) or not is_zero or attributes_of(pad).get("mode", b"constant") != b"constant":
        return False
    if between and not _is_same_quantisation(editor, editor.producer(pad.input[0], DEQUANTISE), between[0]):
        return False
    amounts = amounts.reshape(2, -1)
    total = amounts[:, 2:] + np.reshape(attributes.get("pads", 0 * amounts[:, 2:]), (2, -1))
    reach = (np.array(weights[2:]) - 1) * attributes.get("dilations", 1)
    if amounts[:, :2].any() or amounts.min() < 0 or (total > reach).any():
        return False
    for each in (pad, *between):
        editor.remove(each)
    return editor.replace(node, "Conv", pad.input[0], *node.input[1:], **attributes | {"pads": total.ravel().tolist()})


def _is_same_quantisation(editor: Editor, first: NodeProto | None, second: NodeProto) -> bool:
    if first is None or not all(name in editor.constants for name in (*first.input[1:], *second.input[1:])):
        return False
    first_values, second_values = ([editor.constants[n].tolist() for n in each.input[1:]] for each in (first, second))
    return first_values == second_values


def gather_as_slice(editor: Editor, node: NodeProto) -> bool:
    """For one constant index, or several at even steps. Any others become a plain list."""
    indices, shape, result = editor.constants.get(node.input[1]), *map(editor.shape, (node.input[0], node.output[0]))
    if indices is None or not indices.size or not shape or result is None:
        return False
    axis = attributes_of(node).get("axis", 0) % len(shape)
    places = indices.ravel() % shape[axis]
    step, *others = set(np.diff(places).tolist()) or {1}
    if not others and step > 0:
        taken = editor.slice(node.input[0], axis, places[0], places[-1] + 1, step)
    elif indices.ndim > 1:
        taken = editor.add("Gather", node.input[0], places, axis=axis)
    else:
        return False
    editor.reshape(taken, result, node.output[0])
    return True


def scatter_as_concat(editor: Editor, node: NodeProto) -> bool:
    """`x[a:b, c:d] = updates`, as PyTorch exports it: constant indices that fill a box, in order."""
    (data, _, updates), indices, shape = node.input, editor.constants.get(node.input[1]), editor.shape(node.input[0])
    if indices is None or not indices.size or not shape or attributes_of(node).get("reduction", b"none") != b"none":
        return False
    places = indices.reshape(-1, indices.shape[-1]) % shape[: indices.shape[-1]]
    box = [range(low, high + 1) for low, high in zip(places.min(0), places.max(0), strict=True)]
    if len(places) != math.prod(map(len, box)) or not np.array_equal(places, list(itertools.product(*box))):
        return False
    filling = editor.reshape(updates, (*map(len, box), *shape[len(box) :]))
    return editor.replace(node, "Identity", _filled(editor, data, shape, box, filling))


def scatter_as_gather(editor: Editor, node: NodeProto) -> bool:
    """Any other constant indices choose among the old rows and the new."""
    (data, _, updates), indices, shape = node.input, editor.constants.get(node.input[1]), editor.shape(node.input[0])
    if indices is None or not indices.size or not shape or attributes_of(node).get("reduction", b"none") != b"none":
        return False
    outer, row = shape[: indices.shape[-1]], math.prod(shape[indices.shape[-1] :])
    places, chosen = indices.reshape(-1, len(outer)), np.arange(math.prod(outer)).reshape(outer)
    chosen[tuple(places.T)] = chosen.size + np.arange(len(places))
    rows = editor.reshape(data, (chosen.size, row)), editor.reshape(updates, (len(places), row))
    editor.reshape(editor.add("Gather", editor.add("Concat", *rows, axis=0), chosen.ravel()), shape, node.output[0])
    return True


def _filled(editor: Editor, data: str, shape: Shape, box: list[range], filling: str, axis: int = 0) -> str:
    """`data` is already cut to the box along the axes before `axis`."""
    if axis == len(box):
        return filling
    inside = box[axis]
    if len(inside) == shape[axis]:
        return _filled(editor, data, shape, box, filling, axis + 1)
    if any(len(each) < size for each, size in zip(box[axis + 1 :], shape[axis + 1 :], strict=False)):
        filling = _filled(editor, editor.slice(data, axis, inside.start, inside.stop), shape, box, filling, axis + 1)
    before = [editor.slice(data, axis, 0, inside.start)] if inside.start else []
    after = [editor.slice(data, axis, inside.stop, shape[axis])] if inside.stop < shape[axis] else []
    return editor.add("Concat", *before, filling, *after, axis=axis)
