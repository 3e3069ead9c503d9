"""A convolution pads with zeros for nothing. Exporters write a Pad before it, often behind a Transpose."""

import numpy as np

from npuseal.graph.model import Graph, Node
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.resampling import Pad
from npuseal.graph.ops.windows import Conv
from npuseal.graph.passes.rewriter import Rewriter


def fold_pads(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        pad = rewriter.producer(node.inputs[0], "Pad")
        if pad and (conv := _padded(graph, node, pad)):
            rewriter.add(conv, (pad.inputs[0], *node.inputs[1:]), node.outputs, node.name)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _padded(graph: Graph, node: Node, before: Node) -> Conv | None:
    conv, pad = operation_of(node), operation_of(before)
    if not (isinstance(conv, Conv) and isinstance(pad, Pad) and pad.mode == "constant" and pad.constant_value == 0):
        return None
    x, padded, weights = graph.select((before.inputs[0], *node.inputs[:2]))
    pairs, window = np.array(pad.pairs), np.array(weights.shape[2:])
    total = pairs[2:] + conv.padding(len(window))
    if x.encoding != padded.encoding or pairs[:2].any() or ((window - 1) * (conv.dilations or 1) < total.T).any():
        return None
    return conv.model_copy(update={"pads": tuple(total.T.ravel().tolist())})
