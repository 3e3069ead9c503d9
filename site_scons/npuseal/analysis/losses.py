"""Compare the chip's reference with the original model, a few frames at a time. Only sums are kept."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npuseal.analysis.evaluation import Accuracy, InputLoss, LayerLoss, OutputLoss
from npuseal.analysis.samples import Samples, classes
from npuseal.backend.chip.reference import Reference, Step
from npuseal.backend.chip.rules import MOVED
from npuseal.graph.model import Array, Arrays, Node
from npuseal.graph.ops import operation_of

LOWEST_DB = -200.0  # for noise on no signal at all
NOISELESS = 1e-20  # of the signal's energy: float64's own rounding


@dataclass
class Energies:
    signal: float = 0
    noise: float = 0

    def add(self, wanted: Array, found: Array) -> None:
        self.signal += _energy(wanted)
        self.noise += _energy(found - wanted)

    @property
    def snr_db(self) -> float | None:
        if self.noise <= NOISELESS * self.signal:
            return None
        return round(10 * math.log10(max(self.signal / self.noise, 10 ** (LOWEST_DB / 10))), 2)


def computed_tensors(reference: Reference) -> list[str]:
    """Not those that only move values. They add no error, and a pass may have reordered them under the same name."""
    return [y.name for step in reference.steps if step.unit.rule != MOVED for y in step.outputs]


class Losses:
    """`original` takes real inputs, and gives the model's real tensors under the graph's names."""

    def __init__(self, reference: Reference, original: Callable[[Arrays], Arrays], samples: Samples) -> None:
        self.reference, self.graph, self.original, self.samples = reference, reference.graph, original, samples
        self._constants = {each.name: each.dequantise(each.codes) for each in self.graph.constants}
        self._total: dict[str, Energies] = defaultdict(Energies)
        self._own: dict[str, Energies] = defaultdict(Energies)
        self._clipped, self._agreed, self._right = Counter[str](), Counter[str](), Counter[str]()

    def add(self, frames: slice) -> None:
        codes, reals = {}, {}
        for x in self.graph.select(self.graph.inputs):
            given = self.samples.inputs[x.name][frames]
            reals[x.name] = x.dequantise(given) if given.dtype == x.dtype else given.astype(np.float64)
            codes[x.name] = x.quantise(reals[x.name])
            self._total[x.name].add(reals[x.name], x.dequantise(codes[x.name]))
            middle, reach = x.span.mean(), (np.ptp(x.span) + sum(x.scales)) / 2  # half a step more is only rounded
            self._clipped[x.name] += int(np.count_nonzero(np.abs(reals[x.name] - middle) > reach))
        wanted = self._add_own(self.original(reals))
        for name, each in self.reference.batch(codes, wanted).items():
            self._total[name].add(wanted[name], self.graph.by_name[name].dequantise(each))
            if name in self.graph.outputs:
                self._add_choices(name, frames, wanted[name], each)

    def inputs(self) -> tuple[InputLoss, ...]:
        return tuple(
            InputLoss(
                name=name,
                given_as="codes" if given.dtype == self.graph.by_name[name].dtype else "floats",
                clipped=self._clipped[name] / given.size,
                snr_db=self._total[name].snr_db,
            )
            for name, given in self.samples.inputs.items()
        )

    def outputs(self) -> tuple[OutputLoss, ...]:
        return tuple(
            OutputLoss(
                name=y.name,
                snr_db=self._total[y.name].snr_db,
                top1_agreement=self._agreed[y.name] * classes(y) / y.size / self.samples.count if y.size > 1 else None,
            )
            for y in self.graph.select(self.graph.outputs)
        )

    def accuracy(self) -> Accuracy | None:
        shares = {side: right / self.samples.count for side, right in self._right.items()}
        return Accuracy(output=self.samples.labelled, **shares) if shares else None

    def layers(self) -> tuple[LayerLoss, ...]:
        """Nodes whose results could not be compared count with the next one that could."""
        layers = []
        waiting: dict[str, dict[str, Node]] = defaultdict(dict)  # by the tensor that carries their error
        for step in self.reference.steps:
            nodes = {key: node for name in step.inputs for key, node in waiting[name].items()}
            nodes |= {node.name: node for node in step.nodes if step.unit.rule != MOVED}
            for name in (y.name for y in step.outputs):
                if name not in self._own:
                    waiting[name] = nodes
                elif nodes:
                    ratios = {"snr_db": self._total[name].snr_db, "own_snr_db": self._own[name].snr_db}
                    layers.append(LayerLoss(nodes=tuple(nodes), ops=tuple(n.op for n in nodes.values()), **ratios))
        return tuple(layers)

    def _add_choices(self, name: str, frames: slice, wanted: Array, found: Array) -> None:
        model, bundle = (each.reshape(-1, classes(self.graph.by_name[name])).argmax(1) for each in (wanted, found))
        self._agreed[name] += int(np.count_nonzero(model == bundle))
        if self.samples.labels is not None and name == self.samples.labelled:
            for side, chosen in (("model", model), ("bundle", bundle)):
                self._right[side] += int(np.count_nonzero(chosen == self.samples.labels[frames]))

    def _add_own(self, model: Arrays) -> dict[str, Array]:
        """Give each step the model's values, so that it inherits no error. Returns those, in the graph's layout."""
        reals, wanted = {name: model[name] for name in self.graph.inputs}, {}
        for step in self.reference.steps:
            for y, found in zip(step.outputs, self._alone(step, reals), strict=True):
                if y.name in model:
                    wanted[y.name] = model[y.name] if y.name in self.graph.outputs else _laid_out(model[y.name], found)
                    self._own[y.name].add(wanted[y.name], found)
                reals[y.name] = wanted.get(y.name, found)
        return wanted

    def _alone(self, step: Step, reals: Arrays) -> list[Array]:
        """The chip takes only codes. What rounding to them does is an earlier node's fault, and is taken out."""
        inputs = [x for x in self.graph.select(step.inputs) if not x.is_constant]
        codes = {x.name: x.quantise(reals[x.name]) for x in inputs}
        results = [y.dequantise(each) for y, each in zip(step.outputs, step(codes), strict=True)]
        rounded = {x.name: x.dequantise(codes[x.name]) for x in inputs}
        if all(np.array_equal(each, reals[name]) for name, each in rounded.items()):
            return results
        exact, near = (self._unrounded(step, each) for each in ({name: reals[name] for name in rounded}, rounded))
        return [result + a - b for result, a, b in zip(results, exact, near, strict=True)]

    def _unrounded(self, step: Step, inputs: Arrays) -> list[Array]:
        frames = []
        for frame in zip(*inputs.values(), strict=True):
            reals = self._constants | dict(zip(inputs, frame, strict=True))
            for node in step.nodes:
                results = operation_of(node).results([*map(reals.get, node.inputs)])
                for y, each in zip(self.graph.select(node.outputs), results, strict=True):
                    reals[y.name] = each if step.unit.rule == MOVED else np.clip(each, *y.span)  # a range may be a Relu
            frames.append([reals[y.name] for y in step.outputs])
        return [np.stack(each) for each in zip(*frames, strict=True)]


def _laid_out(values: Array, like: Array) -> Array:
    """A pass may have permuted a tensor's axes. Where some are equally long, only the values can tell how."""
    shape = (len(like), *(size for size in like.shape[1:] if size > 1))
    values = values.reshape(len(values), *(size for size in values.shape[1:] if size > 1))
    orders = (values.transpose(0, *order) for order in itertools.permutations(range(1, values.ndim)))
    fitting = (each.reshape(like.shape) for each in orders if each.shape == shape)
    return min(fitting, key=lambda each: _energy(each - like))


def _energy(values: Array) -> float:
    return float(np.square(values).sum())
