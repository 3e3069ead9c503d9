"""The state of a streaming model: pairs of an input and the output that feeds it in the next frame."""

from collections.abc import Mapping, Sequence

from npuseal.errors import InputError, unknown
from npuseal.frontends.onnx.nodes import reads_of
from npuseal.frontends.onnx.runner import nodes_for
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Graph, Node, UniqueNames


def add_state(source: OnnxModel, pairs: Mapping[str, str]) -> None:
    source.state |= pairs
    for x, y in source.state.items():
        for side, name, names in (("input", x, source.inputs), ("output", y, source.outputs)):
            if name not in names:
                mistake = unknown(side, name, names)
                raise InputError(f"{source.name}: state: {mistake.message}", mistake.hint)
        if not source.shape(x):
            raise InputError(f"{source.name}: the shape of {x!r} is not fixed", "Give it with --shape.")
        if (source.shape(x), source.dtype(x)) != (source.shape(y), source.dtype(y)):
            found = " and ".join(f"{n!r} of {source.dtype(n)}{list(source.shape(n) or ())}" for n in (x, y))
            raise InputError(f"{source.name}: state: expected one type and shape for a pair, found {found}")


def ends_with_state(source: OnnxModel, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The ends of a part, and those of whatever state it needs."""
    ends = list(outputs or source.outputs)
    while True:
        read = {name for node in nodes_for(source, ends, inputs) for name in reads_of(node)}
        if not (more := [y for x, y in source.state.items() if x in read and y not in ends]):
            more = [x for x in source.state if x in read and x not in inputs]
            return [*inputs, *more] if inputs else [], ends if outputs else []
        ends += more


def with_state(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """An exporter quantises the two ends of a pair apart, and a stream copies codes from one to the other."""
    kept = tuple((x, y) for x, y in pairs.items() if x in graph.inputs and y in graph.outputs)
    names = UniqueNames({*graph.by_name, *(node.name for node in graph.nodes)})
    for x, y in (pair for pair in map(graph.select, kept) if pair[0].encoding != pair[1].encoding):
        own = names(f"{y.name}/own")
        inner, tensor = graph.renamed({y.name: own}), x.model_copy(update={"name": y.name})
        node = Node(name=names(y.name), op="Requantize", inputs=(own,), outputs=(y.name,), attributes={})
        graph = inner.replace(tensors=(*inner.tensors, tensor), nodes=(*inner.nodes, node), outputs=graph.outputs)
    return graph.replace(state=kept)
