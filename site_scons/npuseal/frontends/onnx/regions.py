"""Which nodes of a model a graph could hold, and the regions of them that can each be imported as a part."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from npuseal.frontends import Method
from npuseal.frontends.onnx.attributes import operands_of
from npuseal.frontends.onnx.nodes import DEQUANTISE, QUANTISE, kind, label, reads_of
from npuseal.frontends.onnx.qdq import Group, classify
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import MAX_NODES, Shape
from npuseal.graph.ops import operation_of
from npuseal.text import count


@dataclass(frozen=True)
class Region:
    """Connected nodes, such that no path leaves them and comes back. Its ends are named by `OnnxModel.origin`."""

    units: list[int]
    inputs: list[str]
    outputs: list[str]
    cost: int  # roughly, in multiplications


@dataclass(frozen=True)
class ImportOptions:
    """How a model was read, so that a command can read it in the same way."""

    names: Collection[str]  # of its tensors before any calibration, which are those that a command may name
    calibrate: Path | None = None
    method: Method = "minmax"
    shapes: Mapping[str, Shape] = field(default_factory=dict)

    def words(self) -> list[str]:
        words = ["--calibrate", str(self.calibrate)] if self.calibrate else []
        words += ["--method", self.method] if self.method != "minmax" else []
        return words + [w for x, shape in self.shapes.items() for w in ("--shape", f"{x}={','.join(map(str, shape))}")]


class Survey:
    """A verdict on each of `units`, the places among the model's nodes of those that give `outputs`, in order."""

    def __init__(self, source: OnnxModel, units: Iterable[int], outputs: Collection[str]) -> None:
        self.source, self.outputs, self.nodes = source, outputs, {unit: source.nodes[unit] for unit in units}
        self.groups: dict[int, Group] = {}  # the nodes that a part could hold
        self.refusals: dict[int, str] = {}  # the other operations, and why
        self.codes: dict[str, str] = {}  # where a part can read each value
        self._producers = {name: unit for unit, node in self.nodes.items() for name in node.output}
        self._readers: dict[str, list[int]] = defaultdict(list)
        for unit, node in self.nodes.items():
            for name in reads_of(node):
                self._readers[name].append(unit)
            if kind(node) == DEQUANTISE:
                self.codes.setdefault(source.origin(node.output[0]), node.input[0])
            elif kind(node) == QUANTISE:
                continue
            elif isinstance(verdict := classify(source, node), Group):
                self.groups[unit] = verdict
            else:
                self.refusals[unit] = "; ".join(verdict.reasons)
        if not source.is_float16:
            self._require_codes_at_edges()

    def quantisers(self, value: str) -> list[int]:
        return [unit for unit in self._readers[value] if kind(self.nodes[unit]) == QUANTISE]

    def codes_made(self, value: str) -> list[str]:
        return [self.nodes[unit].output[0] for unit in self.quantisers(value)]

    def is_needed_outside(self, name: str, units: Collection[int]) -> bool:
        """Whether anything but `units` needs this tensor, as it is, as codes or after a DQ."""
        return name in self.outputs or any(
            self.is_needed_outside(self.nodes[each].output[0], units) if self._converts(each) else each not in units
            for each in self._readers[name]
        )

    def regions(self, free: Collection[int]) -> Iterator[Region]:
        """Of the nodes in `free`. All in one region come after equally many nodes that are not, on the longest way."""
        depths: dict[int, int] = {}
        neighbours = defaultdict(list)
        for unit, node in self.nodes.items():
            before = (depths[self._producers[name]] for name in reads_of(node) if name in self._producers)
            depths[unit] = max(before, default=0) + (unit not in free and not self._converts(unit))
            for name in self.groups[unit].tensors if unit in free else ():
                if (producer := self._producers.get(name, -1)) in free and depths[producer] == depths[unit]:
                    neighbours[unit].append(producer)
                    neighbours[producer].append(unit)
        unseen = set(free)
        for start in sorted(free):
            units, queue = set(), [start]
            while queue:
                if (unit := queue.pop()) in unseen:
                    unseen.remove(unit)
                    units.add(unit)
                    queue += neighbours[unit]
            if region := self._region(units):
                yield region

    def command(self, region: Region, name: str, options: ImportOptions) -> str | None:
        """That imports the region. None if one of its ends has no name that a command can give."""
        inputs, outputs = ([self._spelling(v, options) for v in ends] for ends in (region.inputs, region.outputs))
        if not all(inputs + outputs):
            return None
        ends = ["--inputs", ",".join(inputs), "--outputs", ",".join(outputs)]
        return shlex.join(["npuseal", "import", self.source.name, "--name", name, *options.words(), *ends])

    def _spelling(self, value: str, options: ImportOptions) -> str:
        codes = self.codes_made(value) or [value]
        reals = [self.nodes[each].output[0] for each in self._readers[codes[0]] if self._converts(each)]
        names = (name for name in (codes[0], value, *reals) if name in options.names)
        return next((name for name in names if "," not in name and name == name.strip()), "")

    def _converts(self, unit: int) -> bool:
        return kind(self.nodes[unit]) in {QUANTISE, DEQUANTISE}

    def _region(self, units: set[int]) -> Region | None:
        groups = [self.groups[unit] for unit in sorted(units)]
        tensors = dict.fromkeys(each for group in groups for each in group.tensors.values() if not each.is_constant)
        made = dict.fromkeys(name for group in groups for node in group.nodes for name in node.outputs)
        inputs = [each.name for each in tensors if each.name not in made]
        is_torn = len(tensors) != len(made) + len(set(inputs))  # one tensor, dequantised in two ways
        if is_torn or not inputs or len(made) > MAX_NODES:
            return None
        outputs = [name for name in made if self.is_needed_outside(name, units)]
        return Region(sorted(units), inputs, outputs, sum(map(_cost, groups)))

    def _require_codes_at_edges(self) -> None:
        source = self.source
        for unit in self.groups:
            for name in self.nodes[unit].output:
                is_fused = source.fused_activation(name) is not None
                if name in self.outputs or (len(self.quantisers(name)) < len(self._readers[name]) and not is_fused):
                    need = (
                        "is an index" if kind(self.nodes[unit]) == "ArgMax" else "is also needed before it is quantised"
                    )
                    self.refusals[unit] = f"{name!r} {need}, and a part gives only codes"
        # A node and the Relu or Clip before its Q have no codes between them, so they stay together.
        for unit in self.groups:
            for name in filter(self._producers.__contains__, operands_of(self.nodes[unit])):
                pair = (self._producers[name], unit)
                if not self._converts(pair[0]) and (stays := [each for each in pair if each in self.refusals]):
                    reason = f"no {QUANTISE} parts it from {label(self.nodes[stays[0]])!r}, which is on the CPU"
                    self.refusals |= {each: reason for each in pair if each not in stays}
        self.groups = {unit: group for unit, group in self.groups.items() if unit not in self.refusals}


def _cost(group: Group) -> int:
    tensors = group.tensors
    return sum(operation_of(n).cost(tensors[n.outputs[0]], *map(tensors.get, n.inputs)) for n in group.nodes)


def offer_largest_part(
    source: OnnxModel, name: str, options: ImportOptions, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> str:
    """Advice for a model that does not fit between these ends. The largest part is the one with the most arithmetic."""
    needed, units = set(outputs := outputs or source.outputs), []
    starts = {source.origin(each) for each in inputs}
    for unit, node in reversed(list(enumerate(source.nodes))):
        if any(each in needed and each not in starts for each in node.output):
            needed.update(reads_of(node))
            units.append(unit)
    survey = Survey(source, reversed(units), outputs)
    for region in sorted(survey.regions(survey.groups), key=lambda region: -region.cost):
        if command := survey.command(region, f"{name[:59]}_part", options):
            part = f"its largest part, of {count(len(region.units), 'node')}"
            return f"Change the model, or import {part}, and run the rest in a hybrid session:\n  {command}"
    return "Change the model: no part of it can be imported."
