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
    if not (operation_of(node).is_clamp or node.op == "Requantize"):
        return False
    x, y = graph.select(node.inputs + node.outputs)
    if x.is_float or x.encoding != y.encoding:
        return False
    codes = np.arange(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1)
    (reals,) = operation_of(node).results([x.dequantise(codes)])
    return np.array_equal(y.quantise(reals), codes)
