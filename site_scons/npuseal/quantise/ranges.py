"""The least and greatest values that a graph's tensors take: as samples show, or as follows from the graph."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from npuseal.errors import RefusedError
from npuseal.graph.model import Array, Arrays, Graph, Node, Range
from npuseal.graph.ops import operation_of
from npuseal.graph.oracle import Oracle

PERCENTILE = 99.95
POOLED = 1 << 16  # values of each tensor, over all samples, that a percentile is taken of
MARGIN = math.exp(-7)  # of a saturating result's range: a quarter of a code
UNBOUNDED = 1e30
GRID = 257  # values that are tried of an operand, when only its range is known
MASK_ADVICE = (
    "No encoding holds that beside ordinary values. A mask should be a constant that is added just before its Softmax."
)


def observed_ranges(
    graph: Graph, names: Collection[str], samples: Sequence[Arrays], *, is_robust: bool
) -> dict[str, Range]:
    """Robust ranges leave out the rarest values, except in an output, whose peak is often its answer."""
    oracle, random, share = Oracle(graph), np.random.default_rng(0), max(POOLED // len(samples), 1)
    ranges = dict.fromkeys(names, (math.inf, -math.inf))
    pools: dict[str, list[Array]] = {name: [] for name in names if is_robust and name not in graph.outputs}
    for sample in samples:
        for name, values in oracle.tensors(sample):
            if name in ranges:
                ranges[name] = hull(ranges[name], extremes(graph, name, values))
            if name in pools:
                pools[name].append(values.ravel() if values.size <= share else random.choice(values.ravel(), share))
    for name, pool in pools.items():
        low, high = np.percentile(np.concatenate(pool), [100 - PERCENTILE, PERCENTILE]).tolist()
        ranges[name] = (low, high) if low < high else ranges[name]
    return useful_ranges(graph, ranges)


def extremes(graph: Graph, name: str, values: Array) -> Range:
    low, high = float(values.min()), float(values.max())
    if not -UNBOUNDED < low <= high < UNBOUNDED:
        operands = graph.select(graph.producers[name].inputs) if name in graph.producers else []
        masks = [x.name for x in operands if x.is_constant and not np.abs(x.codes).max() < UNBOUNDED]
        found = f"on these samples {name!r} reaches infinity, NaN or float32's limit"
        raise RefusedError(found + "".join(f", because of the constant {each!r}" for each in masks[:1]), MASK_ADVICE)
    return low, high


def hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def useful_ranges(graph: Graph, ranges: Mapping[str, Range], margin: float = MARGIN) -> dict[str, Range]:
    """Each range without the part in which the one node that reads its tensor gives the same result."""
    cut = dict(ranges)
    for name in (name for node in reversed(graph.nodes) for name in node.outputs if name in cut):
        if (reader := graph.sole_consumer(name)) is None:
            continue
        low, high = operation_of(reader).useful_range(margin)
        if reader.op == "Add" and all(each in cut for each in (*reader.inputs, *reader.outputs)):
            (least, most), (low, high) = cut[reader.inputs[name == reader.inputs[0]]], cut[reader.outputs[0]]
            low, high = low - max(most, 0), high - min(least, 0)
        cut[name] = float(np.clip(cut[name][0], low, high)), float(np.clip(cut[name][1], low, high))
    return cut


def known_ranges(graph: Graph) -> dict[str, Range]:
    """Of the tensors with no encoding, those whose range no input can leave, or that the model quantises elsewhere."""
    ranges: dict[str, Range] = {}
    for tensor in graph.tensors:
        quantised = [graph.by_name[n.outputs[0]] for n in graph.consumers[tensor.name] if n.op == "Requantize"]
        if tensor.is_constant:
            ranges[tensor.name] = _limits(tensor.dequantise(tensor.codes))
        elif spans := [_limits(each.span) for each in (quantised if tensor.is_float else [tensor])]:
            ranges[tensor.name] = hull(*spans)
    for node in graph.nodes:
        for name in (each for each in node.outputs if each not in ranges):
            ranges[name] = _result_range(node, ranges)
    ranges = useful_ranges(graph, {name: each for name, each in ranges.items() if not graph.by_name[name].is_constant})
    return {name: (low, high) for name, (low, high) in ranges.items() if high - low < UNBOUNDED}


def _result_range(node: Node, ranges: Mapping[str, Range]) -> Range:
    operation = operation_of(node)
    known = {name: ranges.get(name, (-math.inf, math.inf)) for name in node.inputs}
    if operation.keeps_range or node.op == "Pad":
        return hull(*known.values(), (node.attributes.get("constant_value", 0),) * 2)
    if node.op == "Softmax":
        return 0, 1
    if not operation.is_elementwise:
        return -math.inf, math.inf
    spans = (np.clip(each, -UNBOUNDED, UNBOUNDED) for each in known.values())
    grids = np.meshgrid(*(np.append(np.linspace(low, high, GRID), np.clip(0, low, high)) for low, high in spans))
    return _limits(operation.results([grids[list(known).index(name)] for name in node.inputs])[0])


def _limits(values: Array) -> Range:
    return float(values.min()), float(values.max())
