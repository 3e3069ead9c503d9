"""Even out the sizes of a layer's channels, so that one scale for all its weights costs little.

A channel that is multiplied by s in one layer and divided by s in the next gives the same result, if what lies between
them commutes with a scale, as Relu does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npuseal.graph.model import Array, Arrays, Graph, Node, UniqueNames
from npuseal.graph.ops import operation_of
from npuseal.graph.oracle import Oracle

SWEEPS = 4  # a layer can be in two pairs, and each disturbs the other


@dataclass(frozen=True)
class Pair:
    first: Node
    second: Node
    between: list[str]  # the tensors


def equalise(graph: Graph, samples: Sequence[Arrays]) -> tuple[Graph, int]:
    """Also returns the number of pairs. A tensor whose values change is renamed, as it is no longer the model's."""
    if not (pairs := list(_pairs(graph))):
        return graph, 0
    oracle, peaks = Oracle(graph), {pair.between[-1]: np.zeros(()) for pair in pairs}
    for sample in samples:
        peaks |= {
            n: np.maximum(peaks[n], np.abs(by_channel(x)).max(1)) for n, x in oracle.tensors(sample) if n in peaks
        }
    constants = {each.name: each.codes for each in graph.constants}
    for pair in pairs * SWEEPS:
        peaks[pair.between[-1]] = peaks[pair.between[-1]] * _balance(constants, pair, peaks[pair.between[-1]])
    names = UniqueNames(graph.by_name)
    graph = graph.with_tensors(graph.by_name[name].holding(codes) for name, codes in constants.items())
    return graph.renamed({name: names(f"{name}/equalised") for pair in pairs for name in pair.between}), len(pairs)


def by_channel(values: Array) -> Array:
    """A row for each channel."""
    return values.swapaxes(0, 1).reshape(values.shape[1], -1)


def is_float_layer(graph: Graph, node: Node) -> bool:
    """Whether it is a convolution whose float weights are its own."""
    constants = graph.select(node.inputs[1:])
    return node.op == "Conv" and all(each.dtype == "float32" and graph.sole_consumer(each.name) for each in constants)


def _pairs(graph: Graph) -> Iterator[Pair]:
    for first in (node for node in graph.nodes if is_float_layer(graph, node)):
        between = [first.outputs[0]]
        while (reader := graph.sole_consumer(between[-1])) and graph.by_name[between[-1]].dtype == "float32":
            if is_float_layer(graph, reader):
                yield Pair(first, reader, between)
            if not operation_of(reader).commutes_with_scale or reader.inputs[0] != between[-1]:
                break
            between = [*between, reader.outputs[0]]


def _balance(constants: dict[str, Array], pair: Pair, peaks: Array) -> Array:
    """Scale each channel so that it is as large in one layer as in the other. Returns the factors."""
    first, second = constants[pair.first.inputs[1]], constants[pair.second.inputs[1]]
    groups = pair.second.attributes["group"]
    grouped = second.reshape(groups, len(second) // groups, second.shape[1], -1)
    gives, takes = np.abs(first).reshape(len(first), -1).max(1), np.abs(grouped).max((1, 3)).ravel()
    with np.errstate(all="ignore"):
        # No channel may outgrow the tensor's range: with a large bias, small weights can give large values.
        factors = np.minimum(np.sqrt(takes / takes.max() / (gives / gives.max())), peaks.max() / peaks)
    factors = np.where(np.isfinite(factors) & (factors > 0) & (peaks > 0), factors, 1).astype(np.float32)
    constants[pair.first.inputs[1]] = first * factors.reshape(-1, *(1,) * (first.ndim - 1))
    for bias in pair.first.inputs[2:]:
        constants[bias] = constants[bias] * factors
    constants[pair.second.inputs[1]] = (grouped / factors.reshape(groups, 1, -1, 1)).reshape(second.shape)
    return factors
