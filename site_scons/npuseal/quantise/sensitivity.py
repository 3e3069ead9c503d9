"""What each rounding costs at a graph's outputs, and the 8-bit range of each tensor that costs least.

A cost is noise as a share of the outputs' signal. To the first order the costs add up, and a tensor's error e moves a
random sum of the outputs by the sum of e times that tensor's gradient. So one pass backwards weighs them all.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from npuseal.graph.model import Array, Arrays, Encoding, Graph, Node, Range, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.oracle import Oracle
from npuseal.progress import counted
from npuseal.quantise.gradients import backwards
from npuseal.quantise.statistics import Spread, float_layers

SHARES = 2.0 ** (-np.arange(25) / 6)  # of each end of a range, that are tried
CLIPPING = 2  # its cost counts so many times, as other samples will reach further than these


@dataclass
class Sensitivity:
    """Of one tensor."""

    gain: float = 0  # the cost of errors that each have the size 1
    clipping: Array = field(default_factory=lambda: np.zeros((2, len(SHARES))))  # of cutting each end to each share

    def cost(self, encoding: Encoding) -> float:
        return self.gain * encoding.scale**2 / 12

    def best_range(self, whole: Range, may_clip: tuple[bool, bool]) -> tuple[Range, float]:
        """Also returns the cost of what it cuts off."""
        lows, highs = min(whole[0], 0) * SHARES, max(whole[1], 0) * SHARES
        low_costs, high_costs = np.where(np.array(may_clip)[:, None] | (SHARES == 1), self.clipping, np.inf)
        clipping = CLIPPING * (low_costs[:, None] + high_costs)
        costs = (clipping + self.gain * ((highs - lows[:, None]) / 255) ** 2 / 12).astype(np.float32)
        low, high = np.unravel_index(costs.argmin(), costs.shape)
        return (float(lows[low]), float(highs[high])), float(clipping[low, high])

    def add(self, x: Array, gradient: Array, whole: Range, weight: float) -> None:
        self.gain += weight * float(np.vdot(gradient, gradient * (x != 0)))  # zero is never rounded
        for end, limit in enumerate(whole):
            if (limit > 0) == end and limit:
                shares = x / limit
                tail = shares > SHARES[-1]
                shares, gradients = shares[tail], gradient[tail]
                bins = np.ceil(-6 * np.log2(np.minimum(shares, 1))).astype(np.intp)  # the first share that cuts it
                total, moment = (
                    np.bincount(bins, each, len(SHARES)).cumsum() for each in (gradients, gradients * shares)
                )
                self.clipping[end] += weight * (limit * (moment - SHARES * total)) ** 2


def importance(graph: Graph, spreads: Mapping[str, Spread]) -> dict[str, Array]:
    """For each value of each output, what its error is multiplied by, so that the squares add up to a cost.

    A Concat may join unlike things, such as boxes and their scores. Each part counts alike, by its own spread.
    """
    parts, moves = dict.fromkeys(graph.outputs), []
    for node in reversed(graph.nodes):
        is_moved = operation_of(node).is_data_movement and node.op != "Pad"
        if (is_moved or graph.by_name[node.outputs[0]].is_index) and not parts.keys().isdisjoint(node.outputs):
            parts = {name: None for name in parts if name not in node.outputs} | dict.fromkeys(node.inputs)
            moves += [node] * is_moved
    varying = [x for x in graph.select(list(parts)) if not x.is_constant]
    factors = {x.name: np.zeros(x.shape) for x in graph.constants if x.name in parts}
    factors |= {x.name: np.full(x.shape, (spreads[x.name].variance * x.size * len(varying)) ** -0.5) for x in varying}
    for node in reversed(moves):
        factors |= zip(node.outputs, operation_of(node).results([factors[x] for x in node.inputs]), strict=True)
    # A class number has no gradient, so its scores stand for it.
    scores = (graph.producers[y.name].inputs[0] if y.is_index else y.name for y in graph.select(graph.outputs))
    return {name: factors[name] for name in scores}


def weigh_tensors(
    graph: Graph, samples: Sequence[Arrays], factors: Arrays, ranges: Mapping[str, Range]
) -> tuple[dict[str, Sensitivity], dict[str, Array]]:
    """The sensitivity of each tensor in `ranges`; and by each layer's name, how much each of its channels counts."""
    tensors, channels = (
        {name: Sensitivity() for name in ranges},
        {node.name: np.zeros(()) for node in float_layers(graph)},
    )
    for node, values, gradients in _passes(graph, counted(samples, "weighing tensors"), factors):
        for name in gradients.keys() & ranges.keys():
            tensors[name].add(values[name], gradients[name], ranges[name], 1 / len(samples))
        if node and node.name in channels:
            rows = np.moveaxis(gradients[node.outputs[0]], 1 if node.op == "Conv" else -1, 0)
            channels[node.name] = channels[node.name] + np.square(rows).reshape(len(rows), -1).sum(1)
    return tensors, channels


def weigh_constants(
    graph: Graph, samples: Sequence[Arrays], factors: Arrays, rounded: Mapping[str, Sequence[Tensor]]
) -> dict[str, float]:
    """By a node's name, the cost of giving it the constants in `rounded`."""
    changed = {name: {x.name: x.dequantise(x.codes) for x in some} for name, some in rounded.items() if some}
    costs = dict.fromkeys(changed, 0.0)
    for node, values, gradients in _passes(graph, counted(samples, "weighing weights"), factors):
        if node and node.name in changed:
            inputs, y = [changed[node.name].get(x, values.get(x)) for x in node.inputs], node.outputs[0]
            error = graph.by_name[y].rounded(operation_of(node).results(inputs)[0]) - values[y]
            costs[node.name] += float(np.vdot(gradients[y], error)) ** 2 / len(samples)
    return costs


def _passes(graph: Graph, samples: Iterable[Arrays], factors: Arrays) -> Iterator[tuple[Node | None, Arrays, Arrays]]:
    """For each sample and each node, all the tensors, and the gradients of the node's results."""
    oracle, random = Oracle(graph), np.random.default_rng(0)
    constants = {x.name: x.dequantise(x.codes) for x in graph.constants}
    for sample in samples:
        values = constants | dict(oracle.tensors(sample))
        seeds = {y: each * random.choice((-1, 1), each.shape) for y, each in factors.items()}
        yield from ((node, values, gradients) for node, gradients in backwards(graph, values, seeds))


def decibels(cost: float) -> float:
    return -10 * math.log10(max(cost, 1e-20))
