"""Changes of shape that leave every byte where it is."""

from npuseal.graph.model import Graph, Node
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.layout import Reshape, Slice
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


def squeeze_slices(graph: Graph) -> Graph:
    """Drop the axes of size 1 around a Slice that has more than four: next to those, the vendor gives wrong values."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        x, y, operation = graph.by_name[node.inputs[0]], graph.by_name[node.outputs[0]], operation_of(node)
        if not isinstance(operation, Slice) or len(x.shape) <= 4 or 1 not in x.shape or x.size == 1:
            rewriter.keep(node)
            continue
        shape = tuple(size for size in x.shape if size > 1)
        ranges = [each for each, size in zip(operation.ranges(x.shape), x.shape, strict=True) if size > 1]
        starts, ends, steps = zip(*((each.start, each.stop, each.step) for each in ranges), strict=True)
        whole = rewriter.define(x, "squeezed", shape=shape)
        part = rewriter.define(y, "squeezed", shape=tuple(map(len, ranges)))
        rewriter.add(Reshape.to(shape), [x.name], [whole])
        rewriter.add(Slice(starts=starts, ends=ends, steps=steps), [whole], [part], node.name)
        rewriter.add(Reshape.to(y.shape), [part], node.outputs)
    return rewriter.finish()


def _is_reshape(graph: Graph, node: Node) -> bool:
    perm = plain_permutation(graph.by_name, node)
    return node.op == "Reshape" or (perm is not None and not moves_data(graph.by_name[node.inputs[0]].shape, perm))
