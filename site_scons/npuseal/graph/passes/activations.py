"""Quantisers choose a range that does a fused activation's work, and exporters write the activation all the same."""

import numpy as np

from npuseal.graph.model import Graph, Node
from npuseal.graph.ops import operation_of
from npuseal.graph.passes.rewriter import Rewriter


def remove_redundant_activations(graph: Graph) -> Graph:
    """Remove each Relu, Clip and Requantize that changes no code."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if not (_changes_nothing(graph, node) and rewriter.merge(node.outputs[0], node.inputs[0])):
            rewriter.keep(node)
    return rewriter.finish()


def _changes_nothing(graph: Graph, node: Node) -> bool:
    if node.op not in {"Relu", "Clip", "Requantize"}:
        return False
    x, y = graph.select(node.inputs + node.outputs)
    if x.is_float or x.encoding != y.encoding:
        return False
    codes = np.arange(256, dtype=np.uint8).view(x.dtype)
    (reals,) = operation_of(node).results([x.dequantise(codes)])
    return np.array_equal(y.quantise(reals), codes)
