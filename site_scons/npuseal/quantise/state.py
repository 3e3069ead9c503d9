"""The state of a streaming graph, as the quantiser needs it."""

from dataclasses import replace

import numpy as np

from npuseal.data.samples import Samples
from npuseal.graph.model import Array, Arrays, Graph, Node, UniqueNames
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.layout import Reshape
from npuseal.graph.oracle import Oracle
from npuseal.graph.passes.rewriter import Rewriter


def with_state_values(graph: Graph, frames: Samples) -> Samples:
    """Frames that leave the state out are those of one stream, which begins with zeros."""
    if not (carried := {x: y for x, y in graph.state if x not in frames[0]}):
        return frames
    oracle, state, samples = Oracle(graph), {x: np.zeros(graph.by_name[x].shape) for x in carried}, []
    for frame in frames:
        samples.append({**frame, **state})
        results = {name: each for name, each in oracle.tensors(samples[-1]) if name in graph.outputs}
        state = {x: results[y] for x, y in carried.items()}
    return replace(frames, read=samples.__getitem__)


def with_matching_state(graph: Graph) -> Graph:
    """An exporter quantises the two tensors of a pair apart, and a stream copies codes from one to the other."""
    names, state = UniqueNames({*graph.by_name, *(node.name for node in graph.nodes)}), graph.state
    for x, y in (pair for pair in map(graph.select, state) if pair[0].encoding != pair[1].encoding):
        own = names(f"{y.name}/own")
        inner, tensor = graph.renamed({y.name: own}), x.model_copy(update={"name": y.name})
        node = Node(name=names(y.name), op="Requantize", inputs=(own,), outputs=(y.name,), attributes={})
        graph = inner.replace(tensors=(*inner.tensors, tensor), nodes=(*inner.nodes, node), outputs=graph.outputs)
    return graph.replace(state=state)


def unpack_state(graph: Graph, x: str, y: str) -> Graph:
    """Exporters pack several states into one tensor, such as an LSTM's h and c. With one scale, the smaller is lost.

    Where the input `x` is only cut into the parts that the output `y` is joined from, each part becomes a pair.
    """
    if len(pairs := _parts(graph, x, y)) < 2:
        return graph
    rewriter, names, state = Rewriter(graph), UniqueNames(graph.by_name), {}
    for number, cut in enumerate(pairs):
        new_x, new_y, like = names(f"{x}/{number}"), names(f"{y}/{number}"), graph.by_name[cut]
        rewriter.tensors |= {name: like.model_copy(update={"name": name}) for name in (new_x, new_y)}
        rewriter.add(Reshape.to(like.shape), [new_x], [cut])
        state[new_x] = new_y
    for node in (each for each in graph.nodes if pairs.keys().isdisjoint(each.outputs)):
        rewriter.keep(node)
    for joined, new_y in zip(pairs.values(), state.values(), strict=True):
        rewriter.add(Reshape.to(rewriter.tensors[new_y].shape), [joined], [new_y])
    rewriter.graph = graph.replace(
        inputs=(*(name for name in graph.inputs if name != x), *state),
        outputs=(*(name for name in graph.outputs if name != y), *state.values()),
        state=(*(pair for pair in graph.state if pair[0] != x), *state.items()),
    )
    return rewriter.finish()


def _parts(graph: Graph, x: str, y: str) -> dict[str, str]:
    """For each tensor that is cut from `x`, the one that was put in its place in `y`. It follows numbered elements."""
    joined, names, total = {}, [y], 0
    for name in names:
        if (node := graph.producers.get(name)) and _only_rearranges(node):
            names += (each for each in node.inputs if each not in names)
        else:
            joined[name] = total + np.arange(float(graph.by_name[name].size)).reshape(graph.by_name[name].shape)
            total += joined[name].size
    origins = {each.tobytes(): name for name, each in joined.items()}
    cut = _rearranged(graph, {x: _rearranged(graph, joined)[y]})
    used = [name for name in cut if any(node.outputs[0] not in cut for node in graph.consumers[name])]
    pairs = {name: origins.get(cut[name].tobytes(), "") for name in used}
    return pairs if all(pairs.values()) and cut.keys().isdisjoint(graph.outputs) else {}


def _only_rearranges(node: Node) -> bool:
    return operation_of(node).is_data_movement and node.op not in {"MaxPool", "Pad"}


def _rearranged(graph: Graph, numbers: Arrays) -> dict[str, Array]:
    moved = dict(numbers)
    for node in graph.nodes:
        if _only_rearranges(node) and all(name in moved for name in node.inputs):
            moved |= zip(node.outputs, operation_of(node).results([moved[name] for name in node.inputs]), strict=True)
    return moved
