"""Encodings that fit a range, and those that a tensor can take from its neighbours at no cost."""

import math
from collections.abc import Mapping

import numpy as np

from npuseal.graph.model import Encoding, Graph, Node, Tensor
from npuseal.graph.ops import operation_of

MAX_POSITION = 24


def fitting(low: float, high: float, dtype: str, least_scale: float = 0) -> Encoding:
    """The encoding whose codes just cover a range, and zero."""
    if dtype == "float16":
        return Encoding(dtype="float16")
    if dtype == "int16":
        scale = max(-low / 2**15, high / (2**15 - 1), least_scale)
        return Encoding(dtype="int16", position=min(math.floor(-math.log2(scale or 2**-15)), MAX_POSITION))
    low, high = min(low, 0), max(high, 0)
    scale = float(np.float32(max((high - low) / 255 or 1 / 255, least_scale, 1e-30)))
    return Encoding(dtype=dtype, scales=[scale], zero_point=round(-low / scale) + int(np.iinfo(dtype).min))


def encoded(tensor: Tensor, encoding: Encoding) -> Tensor:
    """A constant keeps its real values, as nearly as it can."""
    result = tensor.model_copy(update=dict(encoding.encoding))
    return result.holding(result.quantise(tensor.dequantise(tensor.codes))) if tensor.is_constant else result


def with_encodings(graph: Graph, encodings: Mapping[str, Encoding]) -> Graph:
    return graph.with_tensors(encoded(graph.by_name[name], each) for name, each in encodings.items())


def with_own_encodings(graph: Graph, encodings: Mapping[str, Encoding]) -> Graph:
    """Give each group its encoding. The input of a pair of state takes its output's, if that has one of its own."""
    state = dict(graph.state)
    graph = spread(with_encodings(graph, {name: each for name, each in encodings.items() if name not in state}))
    own = {x: graph.by_name[y] for x, y in state.items() if x in encodings and graph.by_name[y].dtype != "float32"}
    return spread(with_encodings(graph, {x: own.get(x, encodings[x]) for x in state if x in encodings}))


def usual_type(graph: Graph) -> str:
    """That of the model's own 8-bit results, if it has any."""
    return next((x.dtype for x in graph.tensors if x.bits == 8 and x.name in graph.producers), "uint8")


def lacking(graph: Graph) -> list[str]:
    """The inputs and computed tensors that have no encoding yet."""
    return [each.name for each in graph.tensors if each.dtype == "float32" and not each.is_constant]


def group_of(graph: Graph, name: str) -> str:
    """The tensor whose encoding this one takes in the end, which may be itself."""
    while graph.by_name[name].dtype == "float32" and (leader := _leader_of(graph, name)):
        name = leader
    return name


def _leader_of(graph: Graph, name: str) -> str | None:
    """The tensor whose encoding this one takes: that of a clamp after it, or that of the values that it only moves."""
    reader, writer = graph.sole_consumer(name), graph.producers.get(name)
    if writer and _passes_range_on(writer):
        return writer.inputs[0]
    is_clamped = reader and writer and operation_of(reader).is_clamp and not operation_of(writer).is_clamp
    return reader.outputs[0] if reader and is_clamped else None


def spread(graph: Graph, *, is_lossless: bool = False) -> Graph:
    """Give each tensor that lacks an encoding a neighbour's. With `is_lossless`, only where no value changes by it."""
    missing = set(lacking(graph))
    known = {each.name: each.encoding for each in graph.tensors if each.name not in missing}
    # To round before a clamp or a move is the same as to round after it.
    for node in reversed(graph.nodes):
        x, operation, found = node.inputs[0], operation_of(node), {known.get(y) for y in node.outputs}
        is_transparent = (operation.is_data_movement and _passes_range_on(node)) or (
            operation.is_clamp and x in graph.producers
        )
        if is_transparent and x not in known and graph.sole_consumer(x) and len(found) == 1 and (each := found.pop()):
            known[x] = each
    for node in graph.nodes:
        if (
            _passes_range_on(node)
            and node.inputs[0] in known
            and (operation_of(node).is_data_movement or not is_lossless)
        ):
            known |= {y: known[node.inputs[0]] for y in node.outputs if y not in known}
    return with_encodings(graph, {name: known[name] for name in missing if name in known})


def _passes_range_on(node: Node) -> bool:
    """A mean is not among these: it is often far smaller than what it is taken of."""
    operation = operation_of(node)
    return len(node.inputs) == 1 and operation.keeps_range and (operation.is_data_movement or node.op == "Resize")
