"""How near a graph's outputs are to the original model's, sample by sample."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from npuseal.conformance.results import OutputFidelity
from npuseal.graph.model import Array, Arrays, Graph, Tensor
from npuseal.graph.state import State, stream_view

FEW_VALUES = 8  # an output with fewer says little by its own spread, so it is measured around the mean of all samples
LOWEST_DB = -200.0  # for noise on no signal at all


def class_count(tensor: Tensor) -> int:
    """The length of its last axis that is longer than 1."""
    return next((size for size in reversed(tensor.shape) if size > 1), 1)


def is_scores(tensor: Tensor) -> bool:
    """Whether it could be a classifier's output."""
    return tensor.size == class_count(tensor) > 1 and not tensor.is_index


def score_outputs(graph: Graph) -> list[Tensor]:
    """The outputs that are one row of class scores. State is none."""
    return [y for y in graph.select(stream_view(graph).outputs) if is_scores(y)]


def outputs_of(graph: Graph, compute: Callable[[Arrays], Arrays], frames: Iterable[Arrays]) -> Iterator[Arrays]:
    """From real inputs to real outputs. `compute` works on codes. State that the frames leave out is carried."""
    state = State(graph)
    for frame in frames:
        codes = {name: graph.by_name[name].quantise(reals) for name, reals in frame.items() if name in graph.inputs}
        yield {name: graph.by_name[name].dequantise(each) for name, each in state.step(compute, codes).items()}


def measure(graph: Graph, expected: Iterable[Arrays], found: Iterable[Arrays]) -> tuple[OutputFidelity, ...]:
    """Only a few sums are kept of each sample."""
    outputs = graph.select(stream_view(graph).outputs)
    rows = [[_sums(a[y.name], b[y.name]) for y in outputs] for a, b in zip(expected, found, strict=True)]
    has_scores = len(outputs) == 1 and is_scores(outputs[0]) and not graph.state
    return tuple(_fidelity(y, np.array(rows)[:, index], has_scores=has_scores) for index, y in enumerate(outputs))


def decibels(signal: float, noise: float) -> float | None:
    """None where there is no noise but float64's own."""
    return None if noise <= 1e-20 * signal else round(max(10 * math.log10(signal / noise or 1e-300), LOWEST_DB), 1)


def _sums(expected: Array, found: Array) -> list[float]:
    means = (expected, expected**2, (found - expected) ** 2, found**2, expected * found)
    return [*(float(each.mean()) for each in means), expected.argmax() == found.argmax()]


def _fidelity(y: Tensor, rows: Array, *, has_scores: bool) -> OutputFidelity:
    """Pooled sums alone would let one loud sample hide that all the others are ruined."""
    mean, energy, noise, found_energy, product, agrees = rows.T
    centre = mean if y.size > FEW_VALUES else mean.mean()
    signal = np.maximum(energy - 2 * centre * mean + centre**2, 0)
    signal = signal if signal.max() > 1e-12 * energy.max() else energy
    signal_or_usual = np.maximum(signal, np.median(signal))  # silence may have the noise of the rest
    ratios = noise / np.maximum(signal_or_usual, 1e-300)
    pooled = noise.sum() / max(signal.sum(), 1e-300)
    return OutputFidelity(
        name=y.name,
        snr_db=decibels(1, max(pooled, float(np.median(ratios)))),
        worst_db=decibels(1, ratios.max()),
        worst_sample=int(ratios.argmax()),
        cosine=round(float(np.median(product / np.sqrt(np.maximum(energy * found_energy, 1e-300)))), 4),
        top1_agreement=round(float(agrees.mean()), 4) if has_scores else None,
    )
