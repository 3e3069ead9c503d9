"""Even out the sizes of channels, so that one scale for all of a layer's weights costs little.

A channel that is multiplied by s in the layers that write it, and divided by s in those that read it, gives the same
result if all between them commutes with a scale. Relu, pools and sums do, and so does a Relu6 that is not reached.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from npuseal.graph.model import Array, Arrays, Graph, Node, UniqueNames
from npuseal.graph.ops import operation_of
from npuseal.graph.oracle import Oracle
from npuseal.progress import counted
from npuseal.quantise.statistics import float_layers

SWEEPS = 8  # a layer can write one set of channels and read another, and each disturbs the other


@dataclass
class Channels:
    """Tensors whose channels must all be scaled alike."""

    tensors: list[str]
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    limit: float = math.inf  # of a Clip among them


def equalise(graph: Graph, samples: Sequence[Arrays]) -> tuple[Graph, int]:
    """Also returns how many sets were scaled. Their tensors are renamed, as they are no longer the model's."""
    if not (sets := list(_sets(graph))):
        return graph, 0
    # What a clamp cuts off need not fit.
    watched = {x: index for index, each in enumerate(sets) for x in each.tensors if not _is_clamped(graph, x)}
    oracle, peaks = Oracle(graph), [np.zeros(())] * len(sets)
    for sample in counted(samples, "equalising channels"):
        for name, values in oracle.tensors(sample):
            if name in watched:
                peaks[watched[name]] = np.maximum(peaks[watched[name]], np.abs(values).max((0, *range(2, values.ndim))))
    constants = {each.name: each.codes for each in graph.constants}
    for index, channels in [*enumerate(sets)] * SWEEPS:
        peaks[index] = peaks[index] * _balance(constants, channels, peaks[index])
    names = UniqueNames(graph.by_name)
    graph = graph.with_tensors(graph.by_name[name].holding(codes) for name, codes in constants.items())
    return graph.renamed({name: names(f"{name}/equalised") for each in sets for name in each.tensors}), len(sets)


def _is_clamped(graph: Graph, name: str) -> bool:
    return bool((reader := graph.sole_consumer(name)) and operation_of(reader).is_clamp)


def _sets(graph: Graph) -> Iterator[Channels]:
    layers, seen = {node.name for node in float_layers(graph) if node.op == "Conv"}, set[str]()
    for start in (node.outputs[0] for node in graph.nodes if node.name in layers and node.outputs[0] not in seen):
        found, is_closed = Channels([start]), True
        for name in found.tensors:
            writer, tensor = graph.producers.get(name), graph.by_name[name]
            is_closed &= bool(writer) and tensor.dtype == "float32" and name not in graph.outputs
            for node in filter(None, (writer, *graph.consumers[name])):
                if node.name in layers:
                    (found.writers if node is writer else found.readers).append(node)
                elif passed := _passed_through(graph, node):
                    is_closed &= name in passed
                    found.tensors += [each for each in dict.fromkeys(passed) if each not in found.tensors]
                    found.limit = min(found.limit, node.attributes.get("max", math.inf))
                else:
                    is_closed = False
        seen.update(found.tensors)
        if is_closed and found.readers:
            yield found


def _passed_through(graph: Graph, node: Node) -> tuple[str, ...]:
    """The node's tensors that a scale for each channel goes through."""
    shapes = {each.shape for each in graph.select(node.inputs)}
    if node.op in {"Add", "Sub", "Max", "Min"} and len(shapes) == 1:
        return *node.inputs, *node.outputs
    is_relu6 = node.op == "Clip" and node.attributes["min"] == 0
    return (node.inputs[0], *node.outputs) if operation_of(node).commutes_with_scale or is_relu6 else ()


def _balance(constants: dict[str, Array], channels: Channels, peaks: Array) -> Array:
    """Scale each channel so that it is as large in the writers as in the readers. Returns the factors."""

    def grouped(node: Node) -> Array:
        weights, groups = constants[node.inputs[1]], node.attributes["group"]
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)

    def shares(sizes: Iterator[Array]) -> Array:
        return np.asarray(np.max([each.ravel() / each.max() for each in sizes], axis=0), np.float64)

    with np.errstate(all="ignore"):
        gives = shares(np.abs(grouped(node)).max((2, 3)) for node in channels.writers)
        takes = shares(np.abs(grouped(node)).max((1, 3)) for node in channels.readers)
        # No channel may outgrow the tensor's range: with a large bias, small weights can give large values.
        factors = np.minimum(np.sqrt(takes / gives), min(peaks.max(), 0.9 * channels.limit) / peaks)
    is_free = np.isfinite(factors) & (factors > 0) & (peaks > 0) & (peaks <= 0.901 * channels.limit)
    factors = np.where(is_free, factors, 1).astype(np.float32)
    for name in (name for node in channels.writers for name in node.inputs[1:]):
        constants[name] = constants[name] * factors.reshape(-1, *(1,) * (constants[name].ndim - 1))
    for node in channels.readers:
        scaled = grouped(node) / factors.reshape(node.attributes["group"], 1, -1, 1)
        constants[node.inputs[1]] = scaled.reshape(constants[node.inputs[1]].shape)
    return factors
