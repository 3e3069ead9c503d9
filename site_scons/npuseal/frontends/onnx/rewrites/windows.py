"""Pools, reductions and the padding of convolutions, in the forms that a graph has."""

import math

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Replacement, Writer
from npuseal.frontends.onnx.values import attributes_of, constant_of, input_at, kind, label, shape_of

# Each is a sum: what is done to the values before it, and to the sum after it.
SUMS = {
    "ReduceL1": ("Abs", ""),
    "ReduceL2": ("Square", "Sqrt"),
    "ReduceLogSum": ("Identity", "Log"),
    "ReduceSumSquare": ("Square", ""),
}


def ceiling_as_padding(op: Writer, node: ir.Node) -> Replacement:
    """`ceil_mode` lets the last window hang over the end, which is padding that is not counted."""
    attributes, shape, result = attributes_of(node), shape_of(node.inputs[0]), shape_of(node.outputs[0])
    is_plain = set(attributes.get("dilations", [1])) == {1} and len(node.outputs) == 1
    if not attributes.pop("ceil_mode", 0) or not shape or not result or not is_plain:
        return None
    if attributes.get("auto_pad") == "VALID":
        del attributes["auto_pad"]
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":  # it has decided the size already
        return op.again(node.inputs[0], **attributes)
    sizes, kernel = np.array(shape[2:]), np.array(attributes["kernel_shape"])
    before, after = np.reshape(attributes.get("pads", [0] * 2 * len(sizes)), (2, -1))
    strides = np.array(attributes.get("strides", 1))
    last = np.minimum(np.array(result[2:]) - 1, (sizes + before - 1) // strides)  # no window begins in the padding
    needed = np.maximum(last * strides + kernel - sizes - before, after)
    if attributes.get("count_include_pad") and (needed > after).any() and (before.any() or after.any()):
        return None
    counted = {"count_include_pad": 0} if kind(node) == "AveragePool" and (needed > after).any() else {}
    return op.again(node.inputs[0], **attributes | counted | {"pads": [*before.tolist(), *needed.tolist()]})


def transposed_padding(op: Writer, node: ir.Node) -> Replacement:
    """A ConvTranspose may give the size of its result, or ask for its input's times the strides, in place of pads."""
    attributes, shape, weights = attributes_of(node), shape_of(node.inputs[0]), shape_of(node.inputs[1])
    mode, wanted = attributes.pop("auto_pad", "NOTSET"), attributes.pop("output_shape", None)
    if not shape or not weights or not (wanted or mode.startswith("SAME")):
        return None
    sizes, strides, more = np.array(shape[2:]), attributes.get("strides", 1), attributes.get("output_padding", 0)
    whole = (sizes - 1) * strides + (np.array(weights[2:]) - 1) * attributes.get("dilations", 1) + 1 + more
    spare = whole - (wanted[-len(sizes) :] if wanted else np.minimum(sizes * strides, whole))
    cut = np.maximum(spare, 0)
    halves = [cut // 2, cut - cut // 2][:: 1 if mode == "SAME_UPPER" else -1]
    attributes |= {"pads": np.concatenate(halves).tolist(), "output_padding": (more + cut - spare).tolist()}
    return op.again(*node.inputs, **attributes)


def no_reduction(op: Writer, node: ir.Node) -> Replacement:
    attributes, axes = attributes_of(node), constant_of(input_at(node, 1))
    if not attributes.pop("noop_with_empty_axes", 0) or (input_at(node, 1) and axes is None):
        return None
    return op.Identity(node.inputs[0]) if axes is None or not axes.size else op.again(*node.inputs, **attributes)


def global_maximum(op: Writer, node: ir.Node) -> Replacement:
    shape = shape_of(node.inputs[0])
    return op.ReduceMax(node.inputs[0], np.arange(2, len(shape))) if shape else None


def mean_as_pool(op: Writer, node: ir.Node) -> Replacement:
    """A mean over the last axes is a pool, which the NN engine runs and the chip's reference has a rule for."""
    shape, result, given = shape_of(node.inputs[0]), shape_of(node.outputs[0]), constant_of(input_at(node, 1))
    if not shape or result is None or given is None or not given.size:
        return None
    axes = sorted({axis % len(shape) for axis in given.ravel().tolist()})
    if (count := math.prod(shape[axis] for axis in axes)) == 1:
        return op.reshape(node.inputs[0], result)
    if axes != list(range(axes[0], len(shape))):
        return None
    image = shape if axes[0] == 2 and len(shape) <= 4 else (1, math.prod(shape) // count, count)
    return op.reshape(op.GlobalAveragePool(op.reshape(node.inputs[0], image), name=label(node)), result)


def reduction_as_sum(op: Writer, node: ir.Node) -> Replacement:
    (before, after), x = SUMS[kind(node)], node.inputs[0]
    terms = op.Mul(x, x) if before == "Square" else op.write(before, x)
    total = op.ReduceSum(terms, *node.inputs[1:], **attributes_of(node))
    return op.write(after, total) if after else total
