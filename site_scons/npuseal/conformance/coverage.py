"""Choose vectors that exercise a network, and find where its values say enough for a fault to show."""

import itertools
from collections.abc import Iterator

import numpy as np

from npuseal.backend.chip.reference import Reference
from npuseal.conformance.vectors import SEED, xorshift32
from npuseal.graph.model import Array, Arrays, Graph, Tensor

ENOUGH = 32  # values that a runner could give only by computing them
MAX_CHOSEN = 6
WATCHED = 256  # places in each tensor
SPREADS = (2, 6, 18, 54)  # in codes
GRAINS = (1, 3, 9)  # how far a value's likeness reaches, along each axis


def variety(tensor: Tensor, frames: Array) -> int:
    """At each place, count the different values after the first. Those at the ends of the range count as one."""
    values = np.sort(_unsaturated(tensor, frames.reshape(len(frames), -1)), axis=0)
    return int(np.count_nonzero(values[1:] != values[:-1]))


def says_enough(tensor: Tensor, frames: Array) -> bool:
    return variety(tensor, frames) >= min(ENOUGH, 3 * tensor.size)


def is_constant(graph: Graph, outputs: Arrays) -> bool:
    """Whether a runner that always gave the same bytes would pass."""
    return all((outputs[name] == outputs[name][:1]).all() for name in graph.outputs)


def overflows(reference: Reference, inputs: Arrays) -> Array:
    """For each frame, whether it drives a tensor to float16's limit."""
    floats = [each for step in reference.steps for each in step.outputs if each.is_float]
    if not floats:
        return np.zeros(len(inputs[reference.graph.inputs[0]]), bool)
    peaks = (
        np.max([np.abs(codes[each.name]).reshape(-1, each.size).max(axis=1) for each in floats], axis=0)
        for codes in reference.tensors(inputs)
    )
    return ~(np.concatenate(list(peaks)) < np.finfo(np.float16).max)


def choose_vectors(reference: Reference, inputs: Arrays, most: int = MAX_CHOSEN) -> dict[str, dict[str, Array]]:
    """More frames, by name, for as long as some tensor says little and a frame can be found that helps."""
    graph = reference.graph
    tensors = [tensor for step in reference.steps for tensor in step.outputs]
    seen = _watched(reference, inputs, tensors)
    if not (quiet := [each for each in tensors if not says_enough(each, seen[each.name])]):
        return {}
    candidates = dict(itertools.islice(_candidates(graph), 0, None, 1 if most > 1 else 5))  # each costs a frame
    frames = {name: np.stack([each[name] for each in candidates.values()]) for name in graph.inputs}
    offered = _watched(reference, frames, quiet)
    chosen: dict[str, dict[str, Array]] = {}
    while quiet and len(chosen) < most:
        trials = [
            {each.name: np.vstack([seen[each.name], offered[each.name][index]]) for each in quiet}
            for index in range(len(candidates))
        ]
        scores = [sum(variety(each, trial[each.name]) for each in quiet) for trial in trials]
        if max(scores) == sum(variety(each, seen[each.name]) for each in quiet):
            break
        name, seen = list(candidates)[best := int(np.argmax(scores))], trials[best]
        chosen[name] = candidates[name]
        quiet = [each for each in quiet if not says_enough(each, seen[each.name])]
    return chosen


def telling_tensors(reference: Reference, inputs: Arrays) -> list[str]:
    """Above each output that says little, the nearest inner tensors that say enough."""
    graph, makers = reference.graph, {tensor.name: step for step in reference.steps for tensor in step.outputs}
    seen = _watched(reference, inputs, graph.select(list(makers)))
    wanted, telling = set(graph.outputs), []
    for name in reversed(makers):
        if name in wanted and not says_enough(graph.by_name[name], seen[name]):
            wanted.update(makers[name].inputs)
        elif name in wanted and name not in graph.outputs:
            telling.append(name)
    return telling


def _watched(reference: Reference, inputs: Arrays, tensors: list[Tensor]) -> dict[str, Array]:
    """A row for each frame. An output is watched whole, as a classifier's few live values may lie anywhere."""
    rows: dict[str, list[Array]] = {each.name: [] for each in tensors}
    for codes in reference.tensors(inputs):
        for each in tensors:
            stride = 1 if each.name in reference.graph.outputs else each.size // WATCHED | 1
            rows[each.name].append(codes[each.name].reshape(-1, each.size)[:, ::stride].copy())
    return {name: np.vstack(parts) for name, parts in rows.items()}


def _unsaturated(tensor: Tensor, codes: Array) -> Array:
    if tensor.is_float:
        return codes
    limits = np.iinfo(tensor.dtype)
    return np.where(codes == limits.max, limits.min, codes)


def _candidates(graph: Graph) -> Iterator[tuple[str, dict[str, Array]]]:
    """Real inputs are quieter and smoother than uniform noise, which drives most networks to their limits."""
    for spread in SPREADS:
        for grain in GRAINS:
            for centre in ("zero", "middle"):
                seed = SEED + 1000 * spread + 10 * grain + 5 * (centre == "zero")
                inputs = enumerate(graph.select(graph.inputs))
                frame = {x.name: _noise(x, spread, grain, centre, seed + 100_000 * number) for number, x in inputs}
                yield f"noise-{centre}-{spread}-{grain}", frame


def _noise(x: Tensor, spread: int, grain: int, centre: str, seed: int) -> Array:
    coarse = tuple(-(-size // grain) for size in x.shape)
    levels = xorshift32(int(np.prod(coarse)), seed).reshape(coarse) - 127.5
    levels = levels[np.ix_(*(np.arange(size) // grain for size in x.shape))] * (spread / 64)
    if x.is_float:
        return x.quantise(levels / 32)
    return x.quantise(levels * x.scale + (0 if centre == "zero" else x.span.mean()))
