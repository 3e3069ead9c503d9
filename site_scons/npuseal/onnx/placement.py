"""Decide which nodes of a model go to which approved bundle. Nothing here runs anything."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from npuseal.bundle.verify import Verified
from npuseal.errors import NpusealError
from npuseal.frontends.onnx.part import take_part
from npuseal.frontends.onnx.regions import Survey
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
        self.survey = Survey(source, sorted(self.flow.ranks), self.flow.outputs)
        self.groups, self.refusals = self.survey.groups, self.survey.refusals
        self.parts: dict[int, Placed] = {}  # by their unit in the flow
        self.unapproved: dict[int, CandidateBundle] = {}  # nodes that it would take, if it counted
        self.obstacles: dict[int, tuple[CandidateBundle, str]] = {}  # nodes that it matches, and cannot take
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
        writes, survey = self.flow.writes, self.survey
        return {each for unit in nodes for name in writes[unit] for each in (unit, *survey.quantisers(name))}

    def obstacle(self, nodes: Collection[int], inputs: Sequence[str], outputs: Sequence[str]) -> str:
        """Why these nodes cannot be one part with these values as its ends; empty if they can."""
        survey, results = self.survey, [name for unit in sorted(nodes) for name in self.flow.writes[unit]]
        needed = [name for name in outputs if name not in results or survey.is_needed_outside(name, ())]
        bare = [name for name in inputs if name not in survey.codes]
        if bare := bare + [name for name in needed if name not in results or not survey.quantisers(name)]:
            return f"the model has no codes for {bare[0]!r}, at its edge"
        for name in results:
            if name not in outputs and survey.is_needed_outside(name, nodes):
                return f"its inner tensor {name!r} is needed elsewhere"
        writes = [codes for name in outputs for codes in survey.codes_made(name)]
        if self.flow.makes_cycle(self.members(nodes), [survey.codes[name] for name in inputs], writes):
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
                reads = {name: self.survey.codes[value] for name, value in inputs.items()}
                writes = {name: self.survey.codes_made(value) for name, value in outputs.items()}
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
