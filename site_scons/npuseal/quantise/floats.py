"""Take a quantised graph back to floats, so that the search can choose its encodings anew."""

import numpy as np

from npuseal.graph.model import Encoding, Graph, Node
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.activations import Clip, Relu
from npuseal.graph.passes.rewriter import Rewriter
from npuseal.quantise.encodings import with_encodings


def has_per_channel_layers(graph: Graph) -> bool:
    return any(each.axis is not None for each in graph.constants)


def in_floats(graph: Graph) -> Graph:
    """Its inputs and outputs keep their encodings, which applications know."""
    rewriter = Rewriter(graph := with_clamps(graph, bits=8))
    for node in graph.nodes:
        if node.op != "Requantize" or node.outputs[0] in graph.outputs or node.inputs[0] in graph.inputs:
            rewriter.keep(node)
        else:
            rewriter.merge(node.outputs[0], node.inputs[0])
    graph = rewriter.finish()
    inner = (x.name for x in graph.tensors if x.quantisation != "none" and x.name not in graph.inputs + graph.outputs)
    return with_encodings(graph, dict.fromkeys(inner, Encoding(dtype="float32")))


def with_clamps(graph: Graph, bits: int) -> Graph:
    """Write out each Relu that a range of so many `bits` does the work of, before that range is changed."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if (y := graph.by_name[node.outputs[0]]).bits == bits and _hides_relu(graph, node):
            rewriter.add(operation_of(node), node.inputs, [sums := rewriter.define(y, "sums")], node.name)
            rewriter.add(Clip(min=0, max=float(y.span[1])) if bits == 8 else Relu(), [sums], node.outputs)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _hides_relu(graph: Graph, node: Node) -> bool:
    """Exporters drop a Relu or a Relu6 whose work the result's range does."""
    y, reader = graph.by_name[node.outputs[0]], graph.sole_consumer(node.outputs[0])
    may_be_negative = operation_of(node).has_weights or node.op in {"Add", "Sub", "Mul", "MatMul"}
    is_clamped = reader is not None and operation_of(reader).is_clamp
    return may_be_negative and bool(y.scales) and y.zero_point == np.iinfo(y.dtype).min and not is_clamped
