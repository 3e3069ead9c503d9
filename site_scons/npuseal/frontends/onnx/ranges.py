"""The least and greatest values that a model's tensors take."""

from collections.abc import Sequence

import numpy as np

from npuseal.errors import RefusedError
from npuseal.frontends.onnx.nodes import RESHAPES, kind
from npuseal.frontends.onnx.runner import Runner
from npuseal.frontends.onnx.samples import Sample
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Array

PERCENTILE = 99.95
POOLED = 1 << 16  # values of each tensor, over all samples, that a percentile is taken of
SATURATES = {"Sigmoid": 7, "Tanh": 3.5}  # beyond these, the result is within half a code of its limit
CELL_LIMIT = 10  # an LSTM's cell can grow without end, by steps of 1 at most. TFLite's converter clips it here too.
UNBOUNDED = 1e30
MASK_ADVICE = "Eight bits cannot hold that beside ordinary values. For a mask before a Softmax, use about -20."

Range = tuple[float, float]


def ranges_of(
    source: OnnxModel, names: Sequence[str], samples: Sequence[Sample], *, is_robust: bool
) -> dict[str, Range]:
    """Robust ranges leave out the rarest values, except in an output, whose peak is often its answer."""
    run, random, share = Runner(source, names), np.random.default_rng(0), max(POOLED // len(samples), 1)
    extremes: dict[str, list[float]] = {name: [] for name in names}
    pools: dict[str, list[Array]] = {name: [] for name in names if is_robust and name not in source.outputs}
    for sample in samples:
        for name, values in run(sample).items():
            if not np.abs(values).max() < UNBOUNDED:
                raise _unbounded(source, name)
            extremes[name] += [float(values.min()), float(values.max())]
            if name in pools:
                pools[name].append(values.ravel() if values.size <= share else random.choice(values.ravel(), share))
    ranges = {name: (min(each), max(each)) for name, each in extremes.items()}
    for name, pool in pools.items():
        low, high = np.percentile(np.concatenate(pool), [100 - PERCENTILE, PERCENTILE]).tolist()
        ranges[name] = (low, high) if low < high else ranges[name]
    for node in reversed(source.nodes):
        for name in (each for each in node.output if each in ranges):
            low, high = _useful(source, name, ranges)
            ranges[name] = float(np.clip(ranges[name][0], low, high)), float(np.clip(ranges[name][1], low, high))
    return ranges


def _useful(source: OnnxModel, name: str, ranges: dict[str, Range]) -> Range:
    """Beyond this range, the one node that reads a tensor gives the same result."""
    readers = source.readers[name]
    after = {name, *(each for node in readers if kind(node) in RESHAPES for each in node.output)}
    if not after.isdisjoint(source.state.values()) and "Tanh" in map(kind, readers):
        return -CELL_LIMIT, CELL_LIMIT
    if name in source.outputs or len(readers) != 1:
        return -np.inf, np.inf
    if kind(reader := readers[0]) == "Add" and all(each in ranges for each in (*reader.input, *reader.output)):
        (least, most), (low, high) = ranges[reader.input[name == reader.input[0]]], ranges[reader.output[0]]
        return low - max(most, 0), high - min(least, 0)
    return -(limit := SATURATES.get(kind(reader), np.inf)), limit


def _unbounded(source: OnnxModel, name: str) -> RefusedError:
    operands = source.producers[name].input if name in source.producers else ()
    constants = (each for each in operands if each in source.constants)
    mask = next((each for each in constants if not np.abs(source.constants[each]).max() < UNBOUNDED), None)
    found = f"on these samples {name!r} reaches infinity, NaN or float32's limit"
    return RefusedError(f"{source.name}: {found}" + f", because of the constant {mask!r}" * bool(mask), MASK_ADVICE)
