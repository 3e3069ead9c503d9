"""Charts with a column for each layer. Places and sizes are percentages, so any number of layers fits any page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npuseal.analysis.costs import Costs
from npuseal.conformance.evaluation import Evaluation, decibels
from npuseal.conformance.results import Choice
from npuseal.text import count

FILLED = 0.8  # a column's part of its place
MAX_LABELS = 12
FAINTEST_DB, STEP_DB = 100, 20


@dataclass(frozen=True)
class Column:
    x: float
    height: float
    kind: str  # its class in page.css
    tooltip: str


@dataclass(frozen=True)
class Chart:
    description: str
    columns: list[Column]  # later ones are drawn over earlier ones
    width: float  # of each
    levels: list[tuple[float, str]]  # from the top
    labels: list[tuple[float, int]]  # layers' numbers, from the left


@dataclass(frozen=True)
class Scatter:
    points: list[tuple[float, float, Choice]]  # from the left and from the top
    levels: list[tuple[float, str]]
    labels: list[tuple[float, str]]


def choices_chart(choices: Sequence[Choice]) -> Scatter:
    """The first choice is the graph in 8 bits."""
    ratios, dbs = [each.cycles / (choices[0].cycles or 1) for each in choices], [each.snr_db for each in choices]
    low, high = 4 * math.ceil(min(dbs) / 4 - 1), 4 * math.floor(max(dbs) / 4 + 1)
    left, right = math.ceil(min(ratios) * 10 - 1) / 10, math.floor(max(ratios) * 10 + 1) / 10
    return Scatter(
        [
            (100 * (x - left) / (right - left), 100 * (high - c.snr_db) / (high - low), c)
            for x, c in zip(ratios, choices, strict=True)
        ],
        [(25 * step, f"{high - (high - low) * step // 4} dB") for step in range(5)],
        [(25 * step, f"{left + (right - left) * step / 4:.2f}") for step in range(5)],
    )


def cycles_chart(costs: Costs) -> Chart:
    most = max((each.cycles for each in costs.layers), default=0) or 1
    steps = (first * 10**power for power in range(len(str(most))) for first in (1, 2, 5))
    step = next(each for each in steps if most <= 5 * each)
    top = step * math.ceil(most / step)
    layers = [
        [
            (
                each.cycles / top,
                each.engine + " bits16" * each.is_wide,
                f"{each.work} {each.label}: {count(each.cycles, 'cycle')} on {each.engine}",
            )
        ]
        for each in costs.layers
    ]
    return _chart("The estimated cycles of each layer", layers, [f"{n:,}" for n in range(top, -1, -step)])


def error_chart(evaluation: Evaluation) -> Chart:
    """A taller column has more noise, so the ratio grows downwards."""
    ratios = [db for each in evaluation.layers for db in (each.snr_db, each.own_snr_db) if db is not None]
    bottom = STEP_DB * (math.floor(min(max([0, *ratios]) + STEP_DB / 4, FAINTEST_DB - 1) / STEP_DB) + 1)
    layers = []
    for each in evaluation.layers:
        tooltip = f"{each.work} {each.label}: own SNR {decibels(each.own_snr_db)}, so far {decibels(each.snr_db)}"
        pairs = (("inherited", each.snr_db), ("own", each.own_snr_db))
        layers.append([(min(max(1 - db / bottom, 0.01), 1), kind, tooltip) for kind, db in pairs if db is not None])
    return _chart("The error of each layer", layers, [f"{db} dB" for db in range(0, bottom + 1, STEP_DB)])


def _chart(description: str, layers: Sequence[Sequence[tuple[float, str, str]]], levels: Sequence[str]) -> Chart:
    """Each layer has columns: a height from 0 to 1, a kind and a tooltip."""
    pitch = 100 / max(len(layers), MAX_LABELS)
    steps = (first * 10**power for power in range(6) for first in (1, 2, 5))
    stride = next(each for each in steps if len(layers) <= each * MAX_LABELS)
    columns = [
        Column((number - (1 + FILLED) / 2) * pitch, 100 * height, kind, f"{number}. {tooltip}")
        for number, layer in enumerate(layers, 1)
        for height, kind, tooltip in layer
    ]
    return Chart(
        description,
        columns,
        pitch * FILLED,
        [(100 * place / (len(levels) - 1), text) for place, text in enumerate(levels)],
        [((number - 0.5) * pitch, number) for number in range(stride, len(layers) + 1, stride)],
    )
