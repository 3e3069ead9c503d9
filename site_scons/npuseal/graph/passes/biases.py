"""The vendor refuses per-channel weights without a bias, and its GRU cell takes every bias or crashes."""

import numpy as np

from npuseal.graph.model import Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.layout import Reshape
from npuseal.graph.ops.matrices import Gemm
from npuseal.graph.passes.rewriter import Rewriter


def add_zero_biases(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        inputs = graph.select(node.inputs)
        lacks_bias = len(inputs) == 2 and inputs[1].axis is not None
        if node.op in {"Conv", "Gemm"} and lacks_bias:
            bias = _zero_bias(rewriter, *inputs)
            rewriter.add(operation_of(node), [*node.inputs[:2], bias], node.outputs, node.name)
        elif node.op == "MatMul" and lacks_bias:
            _as_gemm(rewriter, node)
        elif node.op == "GRUCell":
            x, state, weights, recurrent, *_ = inputs
            bias, recurrent_bias, *_ = *node.inputs[4:], None, None
            biases = bias or _zero_bias(rewriter, x, weights), recurrent_bias or _zero_bias(rewriter, state, recurrent)
            rewriter.add(operation_of(node), [*node.inputs[:4], *biases], node.outputs, node.name)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _zero_bias(rewriter: Rewriter, x: Tensor, weights: Tensor) -> str:
    codes = np.zeros(weights.shape[weights.axis or 0], "float32" if x.is_float else "int32")
    scales = tuple(float(np.float32(x.scale) * np.float32(scale)) for scale in weights.scales)
    axis = None if weights.axis is None else 0
    position = None if x.position is None else x.position + (weights.position or 0)
    bias = weights.holding(codes, dtype=codes.dtype.name, scales=scales, zero_point=0, position=position, axis=axis)
    return rewriter.define(bias, "zero_bias")


def _as_gemm(rewriter: Rewriter, node: Node) -> None:
    """A MatMul has no bias to give. `merge_reshapes` removes the two Reshapes where they do nothing."""
    a, weights, result = rewriter.graph.select(node.inputs + node.outputs)
    rows, product = (rewriter.define(t, "rows", shape=(t.size // t.shape[-1], t.shape[-1])) for t in (a, result))
    rewriter.add(Reshape.to(rewriter.tensors[rows].shape), [a.name], [rows])
    rewriter.add(Gemm(), [rows, weights.name, _zero_bias(rewriter, a, weights)], [product], node.name)
    rewriter.add(Reshape.to(result.shape), [product], node.outputs)
