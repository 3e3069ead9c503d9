"""Changes of shape that leave every byte where it is."""

from npuseal.graph.model import Graph, Node
from npuseal.graph.ops.layout import Reshape
from npuseal.graph.passes.rewriter import Rewriter
from npuseal.graph.passes.transposes import moves_data, plain_permutation


def merge_reshapes(graph: Graph) -> Graph:
    """Make one Reshape of a run of them, or none. A Transpose that moves only axes of size 1 counts as one."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if not _is_reshape(graph, node):
            rewriter.keep(node)
            continue
        (source,), (result,) = node.inputs, graph.select(node.outputs)
        if earlier := rewriter.producer(source, "Reshape"):
            source = earlier.inputs[0]
        if rewriter.tensors[source].shape == result.shape and rewriter.merge(result.name, source):
            continue
        if node.op == "Reshape" and not earlier:
            rewriter.keep(node)
        else:
            rewriter.add(Reshape.to(result.shape), [source], node.outputs, node.name)
    return rewriter.finish()


def _is_reshape(graph: Graph, node: Node) -> bool:
    perm = plain_permutation(graph.by_name, node)
    return node.op == "Reshape" or (perm is not None and not moves_data(graph.by_name[node.inputs[0]].shape, perm))
