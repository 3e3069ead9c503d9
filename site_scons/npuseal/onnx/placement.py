"""Decide which nodes of a model go to which approved bundle. Nothing here runs anything."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from npuseal.bundle.verify import Verified
from npuseal.errors import NpusealError
from npuseal.frontends.onnx.attributes import operands_of
from npuseal.frontends.onnx.nodes import DEQUANTISE, QUANTISE, kind, label
from npuseal.frontends.onnx.part import take_part
from npuseal.frontends.onnx.qdq import Group, classify
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Graph
from npuseal.graph.passes import run_passes
from npuseal.onnx.candidates import CandidateBundle
from npuseal.onnx.flow import Flow
from npuseal.onnx.patterns import Index, Match, Pattern, Step, same_graph, spellings


@dataclass(frozen=True)
class Placed:
    candidate: CandidateBundle
    verified: Verified
    nodes: list[int]
    inputs: dict[str, str]  # for each of the bundle's tensors, the model's codes
    outputs: dict[str, list[str]]  # several, where the model quantises one value several times


class Placement:
    """Larger bundles choose first, then those that come first. A value has the name that `OnnxModel.origin` gives."""

    def __init__(self, source: OnnxModel, candidates: Sequence[CandidateBundle]) -> None:
        self.source, self.candidates, self.flow = source, candidates, Flow(source)
        self.groups: dict[int, Group] = {}  # the nodes that a bundle could hold
        self.refusals: dict[int, str] = {}  # the other operations, and why
        self.parts: dict[int, Placed] = {}  # by their unit in the flow
        self.unapproved: dict[int, CandidateBundle] = {}  # nodes that it would take, if it counted
        self.obstacles: dict[int, tuple[CandidateBundle, str]] = {}  # nodes that it matches, and cannot take
        self.codes: dict[str, str] = {}  # where a part can read each value
        self._quantisers: dict[int, list[int]] = {}
        self._classify()
        index = Index(step for unit in self.groups for step in self._steps(unit))
        patterns = {
            candidate: Pattern(candidate.graph) for candidate in candidates if candidate.graph and candidate.graph.nodes
        }
        for candidate in sorted(
            patterns, key=lambda candidate: (not candidate.approved, -len(patterns[candidate].steps))
        ):
            index.take(
                self._place_first(candidate, patterns[candidate], self._as_imported(patterns[candidate].graph, index))
            )
            for fits in index.search(patterns[candidate]):
                index.take(self._place_first(candidate, patterns[candidate], fits))

    def members(self, nodes: Iterable[int]) -> set[int]:
        """The nodes, and the Qs after them."""
        return {member for unit in nodes for member in (unit, *self._quantisers[unit])}

    def codes_made(self, unit: int) -> list[str]:
        return [self.flow.writes[each][0] for each in self._quantisers[unit]]

    def is_needed_outside(self, unit: int, nodes: Collection[int]) -> bool:
        """Whether anything but `nodes` needs this node's result, as codes or after a DQ."""
        flow = self.flow

        def escapes(name: str) -> bool:
            return name in flow.outputs or any(
                escapes(flow.writes[each][0]) if flow.is_a(each, DEQUANTISE) else each not in nodes
                for each in flow.readers[name]
            )

        return any(map(escapes, self.codes_made(unit)))

    def obstacle(self, nodes: Collection[int], inputs: Sequence[str], outputs: Sequence[str]) -> str:
        """Why these nodes cannot be one part with these values as its ends; empty if they can."""
        results = {self.flow.writes[unit][0]: unit for unit in sorted(nodes)}
        bare = [name for name in inputs if name not in self.codes]
        if bare := bare + [name for name in outputs if name not in results or not self._quantisers[results[name]]]:
            return f"the model has no codes for {bare[0]!r}, at its edge"
        for name, unit in results.items():
            if name not in outputs and self.is_needed_outside(unit, nodes):
                return f"its inner tensor {name!r} is needed elsewhere"
        writes = [codes for name in outputs for codes in self.codes_made(results[name])]
        if self.flow.makes_cycle(self.members(nodes), [self.codes[name] for name in inputs], writes):
            return "one of its inputs depends on one of its outputs, which would make a cycle"
        return ""

    def _place_first(self, candidate: CandidateBundle, pattern: Pattern, fits: Iterable[Match]) -> Collection[int]:
        """Returns the nodes that are now spoken for."""
        for match in fits:
            nodes = {step.owner for step in match.steps}
            inputs = {name: match.values[name] for name in pattern.graph.inputs}
            outputs = {name: match.values[name] for name in pattern.graph.outputs}
            if obstacle := self.obstacle(nodes, list(inputs.values()), list(outputs.values())):
                self.obstacles |= {unit: (candidate, obstacle) for unit in nodes if unit not in self.obstacles}
                continue
            if candidate.approved:
                reads = {name: self.codes[value] for name, value in inputs.items()}
                writes = {name: self.codes_made(self.flow.producers[value]) for name, value in outputs.items()}
                written = [codes for some in writes.values() for codes in some]
                unit = self.flow.join(self.members(nodes), list(reads.values()), written)
                self.parts[unit] = Placed(candidate, candidate.approved, sorted(nodes), reads, writes)
            else:
                self.unapproved |= dict.fromkeys(nodes, candidate)
            return nodes
        return ()

    def _as_imported(self, graph: Graph, index: Index) -> list[Match]:
        """The passes may have rewritten a part, so that its nodes are not the model's. Its ends keep their names."""
        try:
            part = take_part(self.source, graph.name, graph.inputs, graph.outputs)
        except NpusealError:
            return []
        rewritten = run_passes(part.graph)
        if rewritten is part.graph or not (index.are_free(part.owners) and same_graph(rewritten, graph)):
            return []
        steps = [step for unit in part.owners for step in self._steps(unit)]
        return [Match(steps, {name: self.source.origin(name) for name in graph.inputs + graph.outputs})]

    def _steps(self, unit: int) -> list[Step]:
        group = self.groups[unit]
        return [step for node in group.nodes for step in spellings(node, group.tensors, unit)]

    def _classify(self) -> None:
        source, flow = self.source, self.flow
        for unit in flow.ranks:
            node = source.nodes[unit]
            if kind(node) == DEQUANTISE:
                self.codes.setdefault(source.origin(node.output[0]), node.input[0])
            elif kind(node) != QUANTISE:
                if len(flow.writes[unit]) > 1 and kind(node) == "Split":
                    self.refusals[unit] = "a node with several outputs can be imported, but not placed"
                elif isinstance(verdict := classify(source, node), Group):
                    self.groups[unit] = verdict
                    self._quantisers[unit] = [u for u in flow.readers[node.output[0]] if flow.is_a(u, QUANTISE)]
                else:
                    self.refusals[unit] = "; ".join(verdict.reasons)
        self._require_codes_at_edges()

    def _require_codes_at_edges(self) -> None:
        source, flow = self.source, self.flow
        for unit in self.groups:
            name, quantisers = flow.writes[unit][0], self._quantisers[unit]
            if name in flow.outputs or (
                len(quantisers) < len(flow.readers[name]) and source.fused_activation(name) is None
            ):
                self.refusals[unit] = f"{name!r} is also needed before it is quantised, and a bundle gives only codes"
        # A node and the Relu or Clip before its Q have no codes between them, so they stay together.
        for unit in self.groups:
            for name in operands_of(source.nodes[unit]):
                pair = (flow.producers[name], unit)
                if not flow.is_a(pair[0], DEQUANTISE) and (stays := [each for each in pair if each in self.refusals]):
                    reason = f"no {QUANTISE} parts it from {label(source.nodes[stays[0]])!r}, which is on the CPU"
                    self.refusals |= {each: reason for each in pair if each not in stays}
        self.groups = {unit: group for unit, group in self.groups.items() if unit not in self.refusals}
