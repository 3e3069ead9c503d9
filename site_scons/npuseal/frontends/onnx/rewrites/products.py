"""Einsum and Attention, as the matrix products that they are."""

import math

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Replacement, Writer
from npuseal.frontends.onnx.values import (
    Value,
    attributes_of,
    dtype_of,
    input_at,
    is_used,
    producer_of,
    reals_of,
    shape_of,
)

SPARE = "αβγδεζηθ"  # for the axes that an ellipsis stands for

MASKED, FAR_BELOW = -1e4, 16  # exporters hide a score with the first, or less; e to the minus second is no code


def einsum(op: Writer, node: ir.Node) -> Replacement:
    """Of one operand or two, with no diagonal and no broadcasting."""
    shapes = [shape for shape in map(shape_of, node.inputs) if shape is not None]
    left, arrow, wanted = attributes_of(node)["equation"].replace(" ", "").partition("->")
    if not len(shapes) == len(node.inputs) <= 2:
        return None
    terms = [
        term.replace("...", SPARE[len(SPARE) - (len(shape) - len(term) + 3) :])
        for term, shape in zip(left.split(","), shapes, strict=True)
    ]
    sizes = {
        axis: size for term, shape in zip(terms, shapes, strict=True) for axis, size in zip(term, shape, strict=True)
    }
    if any(len({*term}) < len(term) or (*map(sizes.get, term),) != s for term, s in zip(terms, shapes, strict=True)):
        return None
    wanted = wanted if arrow else "..." + "".join(sorted(axis for axis in sizes if left.count(axis) == 1))
    wanted = wanted.replace("...", "".join(axis for axis in SPARE if axis in sizes))

    def arranged(x: Value, term: str, *groups: str) -> ir.Value:
        """Summed over the axes that are in no group, and with one axis for each group."""
        order, rest = "".join(groups), [axis for axis in term if axis not in "".join(groups)]
        x = op.Transpose(x, perm=[term.index(axis) for axis in (*order, *rest)]) if len(term) > 1 else x
        x = op.ReduceSum(x, np.arange(len(order), len(term))) if rest else x
        return op.reshape(x, [math.prod(sizes[axis] for axis in group) for group in groups])

    if len(terms) == 1:
        return arranged(node.inputs[0], terms[0], *wanted)
    (a, first), (b, second) = sorted(zip(node.inputs, terms, strict=True), key=lambda x: reals_of(x[0]) is not None)
    batch = "".join(axis for axis in wanted if axis in first and axis in second)
    summed = "".join(axis for axis in first if axis in second and axis not in wanted)
    rows, columns = ("".join(axis for axis in wanted if axis in term and axis not in batch) for term in (first, second))
    if batch and reals_of(b) is not None:  # a grouped linear layer, which the NN engine runs as a convolution
        weights, groups = arranged(b, second, batch + columns, summed, ""), math.prod(sizes[axis] for axis in batch)
        product, order = (
            op.Conv(arranged(a, first, "", batch + summed, rows), weights, group=groups),
            batch + columns + rows,
        )
    else:
        front, order = [batch] * bool(batch), batch + rows + columns
        product = op.MatMul(arranged(a, first, *front, rows, summed), arranged(b, second, *front, summed, columns))
    return arranged(op.reshape(product, [sizes[axis] for axis in order]), order, *wanted)


def attention(op: Writer, node: ir.Node) -> Replacement:
    """With no cache, and with nothing read of it but its result."""
    attributes, mask, shapes = attributes_of(node), input_at(node, 3), [shape_of(x) or () for x in node.inputs[:3]]
    has_more = any(node.inputs[4:]) or any(map(is_used, node.outputs[1:])) or attributes.get("softcap")
    has_more = has_more or any(value >= 0 for key, value in attributes.items() if key.endswith("window_size"))
    if has_more or not all(shapes) or (mask and dtype_of(mask) != "float32"):
        return None
    operands, is_flat = list(node.inputs[:3]), len(shapes[0]) == 3
    for index, key in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads") if is_flat else ()):
        (batch, steps, width), heads = shapes[index], attributes[key]
        operands[index] = op.Transpose(op.reshape(operands[index], (batch, steps, heads, -1)), perm=[0, 2, 1, 3])
        shapes[index] = (batch, heads, steps, width // heads)
    (batch, heads, steps, width), (queries, keys, values) = shapes[0], operands
    if (shared := heads // shapes[1][1]) > 1:
        keys, values = (op.Gather(each, np.arange(heads) // shared, axis=1) for each in (keys, values))
    scale = np.array(attributes.get("scale", width**-0.5), np.float32)
    scores = op.Mul(op.MatMul(queries, op.Transpose(keys, perm=[0, 1, 3, 2])), scale)
    scores = op.Add(scores, mask) if mask else scores
    if attributes.get("is_causal"):
        scores = op.Add(scores, np.where(np.tri(steps, shapes[1][2]), 0, -np.inf).astype(np.float32))
    result = op.MatMul(op.Softmax(scores, axis=-1), values)
    return op.reshape(op.Transpose(result, perm=[0, 2, 1, 3]), (batch, steps, -1)) if is_flat else result


def finite_mask(op: Writer, node: ir.Node) -> Replacement:
    """No encoding holds a mask's -inf. A score that lies well below the least of its row is hidden just as well."""
    if not (add := producer_of(node.inputs[0], "Add")):
        return None
    axis = attributes_of(node).get("axis", -1)
    for scores, constant in (add.inputs, add.inputs[::-1]):
        if (mask := reals_of(constant)) is not None and (is_hidden := mask <= MASKED).any():
            floor = op.Sub(op.ReduceMin(scores, np.array([axis])), np.array(FAR_BELOW, np.float32))
            offsets = np.where(is_hidden, 0, mask).astype(np.float32)
            shown = op.Mul(op.Add(scores, offsets) if offsets.any() else scores, np.float32(~is_hidden))
            return op.Softmax(op.Add(shown, op.Mul(floor, np.float32(is_hidden))), axis=axis)
    return None
