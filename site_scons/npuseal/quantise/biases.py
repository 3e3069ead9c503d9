"""Rounded weights shift the mean of each channel. Its bias can take that back."""

from collections.abc import Sequence

import numpy as np

from npuseal.graph.model import Arrays, Graph
from npuseal.graph.oracle import Oracle
from npuseal.quantise.encodings import encoded, fitting
from npuseal.quantise.equalise import by_channel, is_float_layer


def correct_biases(graph: Graph, samples: Sequence[Arrays]) -> Graph:
    if not (layers := [node for node in graph.nodes if is_float_layer(graph, node) and len(node.inputs) == 3]):
        return graph
    oracle, means = Oracle(graph), {node.inputs[0]: np.zeros(()) for node in layers}
    for sample in samples:
        means |= {n: means[n] + by_channel(x).mean(1) / len(samples) for n, x in oracle.tensors(sample) if n in means}
    corrected = []
    for node in layers:
        (x, weights, bias), groups = graph.select(node.inputs), node.attributes["group"]
        rounded = encoded(weights, fitting(weights.codes.min(), weights.codes.max(), "uint8"))
        errors = (rounded.dequantise(rounded.codes) - weights.codes).reshape(
            groups, -1, weights.shape[1], weights.codes[0, 0].size
        )
        shifts = np.einsum("goi,gi->go", errors.sum(3), means[x.name].reshape(groups, -1))
        corrected.append(bias.holding((bias.codes - shifts.ravel()).astype(np.float32)))
    return graph.with_tensors(corrected)
