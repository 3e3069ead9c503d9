"""Compare the chip's reference with the original model, sample by sample and layer by layer. Only sums are kept."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from npuseal.backend.chip.reference import Reference, Step
from npuseal.backend.chip.rules import MOVED
from npuseal.conformance.evaluation import Accuracy, InputLoss, LayerLoss, OutputLoss, confidence_interval
from npuseal.conformance.fidelity import decibels, score_outputs
from npuseal.graph.model import Array, Arrays, Node
from npuseal.graph.ops import operation_of


@dataclass
class Energies:
    signal: float = 0
    noise: float = 0

    def add(self, wanted: Array, found: Array) -> None:
        self.signal += _energy(wanted)
        self.noise += _energy(found - wanted)

    @property
    def snr_db(self) -> float | None:
        return decibels(self.signal, self.noise)


def computed_tensors(reference: Reference) -> list[str]:
    """Not those that only move values. They add no error, and a pass may have reordered them under the same name."""
    return [y.name for step in reference.steps if step.unit.rule != MOVED for y in step.outputs]


class Losses:
    """`first` is a sample as it was given. `labelled` is the output whose classes any labels are."""

    def __init__(self, reference: Reference, first: Arrays, labelled: str) -> None:
        self.reference, self.graph, self._first, self._labelled = reference, reference.graph, first, labelled
        self._constants = {each.name: each.dequantise(each.codes) for each in self.graph.constants}
        self._state = {x.name: x.quantise(np.zeros(x.shape)) for x in self.graph.select([*dict(self.graph.state)])}
        self._scores = [y.name for y in score_outputs(self.graph)]
        self._total: dict[str, Energies] = defaultdict(Energies)
        self._own: dict[str, Energies] = defaultdict(Energies)
        self._clipped, self._agreed, self._right, self._count = Counter[str](), Counter[str](), Counter[str](), 0

    @property
    def compared(self) -> list[str]:
        return list(self._own)

    def add(self, sample: Arrays, model: Arrays, label: int | None, *, by_layer: bool) -> Arrays:
        """Returns the bundle's outputs. All are real numbers. State that the sample leaves out is carried."""
        graph, codes = self.graph, dict(self._state)
        for x in graph.select(list(sample)):
            codes[x.name] = x.quantise(sample[x.name].astype(np.float64))
            self._total[x.name].add(sample[x.name], x.dequantise(codes[x.name]))
            reach = (np.ptp(x.span) + x.resolution(x.span)) / 2  # half a step more is only rounded
            self._clipped[x.name] += int(np.count_nonzero(np.abs(sample[x.name] - x.span.mean()) > reach))
        wanted = {name: model[name] for name in graph.outputs if name in model}
        if by_layer:
            wanted = self._add_own({x: graph.by_name[x].dequantise(each) for x, each in codes.items()} | dict(model))
        found = self.reference.batch({x: each[None] for x, each in codes.items()}, {*wanted, *graph.outputs})
        for name, each in wanted.items():
            self._total[name].add(each, graph.by_name[name].dequantise(found[name][0]))
        for name in (name for name in self._scores if name in wanted):
            theirs, ours = wanted[name].argmax(), found[name].argmax()
            self._agreed[name] += int(theirs == ours)
            if name == self._labelled:
                self._right.update(model=int(theirs == label), bundle=int(ours == label))
        self._state, self._count = {x: found[y][0] for x, y in graph.state}, self._count + 1
        return {y.name: y.dequantise(found[y.name][0]) for y in graph.select(graph.outputs)}

    def inputs(self) -> tuple[InputLoss, ...]:
        return tuple(
            InputLoss(
                name=name,
                given_as="codes" if given.dtype == self.graph.by_name[name].dtype else "floats",
                clipped=self._clipped[name] / given.size / self._count,
                snr_db=self._total[name].snr_db,
            )
            for name, given in self._first.items()
        )

    def outputs(self) -> tuple[OutputLoss, ...]:
        return tuple(
            OutputLoss(
                name=y.name,
                snr_db=self._total[y.name].snr_db,
                top1_agreement=self._agreed[y.name] / self._count if y.name in self._scores else None,
            )
            for y in self.graph.select([name for name in self.graph.outputs if name in self._own])
        )

    def accuracy(self) -> Accuracy | None:
        shares = {side: right / self._count for side, right in self._right.items()}
        intervals = {f"{side}_interval": confidence_interval(right, self._count) for side, right in self._right.items()}
        return Accuracy.model_validate({"output": self._labelled, **shares, **intervals}) if shares else None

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
        codes = {x.name: x.quantise(reals[x.name])[None] for x in inputs}
        results = [y.dequantise(each[0]) for y, each in zip(step.outputs, step(codes), strict=True)]
        rounded = {x.name: x.dequantise(codes[x.name][0]) for x in inputs}
        if all(np.array_equal(each, reals[name]) for name, each in rounded.items()):
            return results
        exact, near = (self._unrounded(step, each) for each in ({name: reals[name] for name in rounded}, rounded))
        return [result + a - b for result, a, b in zip(results, exact, near, strict=True)]

    def _unrounded(self, step: Step, inputs: Arrays) -> list[Array]:
        reals = self._constants | dict(inputs)
        for node in step.nodes:
            results = operation_of(node).results([*map(reals.get, node.inputs)])
            for y, each in zip(self.graph.select(node.outputs), results, strict=True):
                reals[y.name] = each if step.unit.rule == MOVED else np.clip(each, *y.span)  # a range may be a Relu
        return [reals[y.name] for y in step.outputs]


def _laid_out(values: Array, like: Array) -> Array:
    """A pass may have permuted a tensor's axes. Where some are equally long, only the values can tell how."""
    values, shape = values.squeeze(), like.squeeze().shape
    orders = (values.transpose(order) for order in itertools.permutations(range(values.ndim)))
    fitting = (each.reshape(like.shape) for each in orders if each.shape == shape)
    return min(fitting, key=lambda each: _energy(each - like))


def _energy(values: Array) -> float:
    return float(np.square(values).sum())
