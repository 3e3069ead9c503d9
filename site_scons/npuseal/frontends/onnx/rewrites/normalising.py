"""Normalisations and their kin, with the operations that a graph has."""

import math

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Replacement, Writer
from npuseal.frontends.onnx.values import attributes_of, producer_of, reals_of, shape_of


def in_groups(op: Writer, node: ir.Node) -> Replacement:
    """An InstanceNormalization has a group for each channel. Before opset 21, the scales were a group's."""
    shape, attributes, (scales, biases) = shape_of(node.inputs[0]), attributes_of(node), map(reals_of, node.inputs[1:])
    if not shape or scales is None or biases is None:
        return None
    size = math.prod(shape[1:]) // attributes.get("num_groups", shape[1])
    rows, epsilon = op.reshape(node.inputs[0], (-1, size)), attributes.get("epsilon", 1e-5)
    result = op.reshape(op.LayerNormalization(rows, np.ones(size, np.float32), epsilon=epsilon), shape)
    scales, biases = (x.repeat(shape[1] // x.size).reshape(-1, *(1,) * len(shape[2:])) for x in (scales, biases))
    return op.Add(result if (scales == 1).all() else op.Mul(result, scales), biases)


def log_softmax(op: Writer, node: ir.Node) -> Replacement:
    """The Log of a Softmax would lose every class that is less likely than one code."""
    axes = np.array([attributes_of(node).get("axis", -1)])
    shifted = op.Sub(node.inputs[0], op.ReduceMax(node.inputs[0], axes))
    return op.Sub(shifted, op.Log(op.ReduceSum(op.Exp(shifted), axes)))


def lp_normalisation(op: Writer, node: ir.Node) -> Replacement:
    attributes, x = attributes_of(node), node.inputs[0]
    norm = op.write(f"ReduceL{attributes.get('p', 2)}", x, np.array([attributes.get("axis", -1)]))
    return op.Div(x, op.Max(norm, np.array(1e-20, np.float32)))  # zeros stay zeros


def guarded_softplus(op: Writer, node: ir.Node) -> Replacement:
    """PyTorch takes x itself above a threshold, where float32 cannot tell it from its Softplus."""
    test, x, softplus = producer_of(node.inputs[0], "Greater"), node.inputs[1], producer_of(node.inputs[2], "Softplus")
    if not (test and softplus and test.inputs[0] is x is softplus.inputs[0]):
        return None
    return op.Softplus(x) if (threshold := reals_of(test.inputs[1])) is not None and threshold.min() >= 16 else None


def reciprocal(op: Writer, node: ir.Node) -> Replacement:
    return op.Div(np.ones((), np.float32), node.inputs[0])
