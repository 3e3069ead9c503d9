"""Decide which nodes of a model go to which approved bundle. Nothing here runs anything."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from npuseal.bundle.verify import Verified
from npuseal.data.folders import open_data
from npuseal.errors import NpusealError
from npuseal.frontends.models import ModelFile, read_model
from npuseal.frontends.onnx.convert import fused_quantiser, origin
from npuseal.frontends.onnx.part import take_part
from npuseal.frontends.onnx.values import names_of
from npuseal.graph.model import Graph
from npuseal.onnx.candidates import CandidateBundle
from npuseal.onnx.flow import Flow
from npuseal.onnx.patterns import Index, Match, Pattern, same_graph, spellings
from npuseal.quantise.encodings import lacking, spread
from npuseal.quantise.quantiser import complete
from npuseal.regions import ImportOptions, Survey


@dataclass(frozen=True)
class Placed:
    candidate: CandidateBundle
    verified: Verified
    nodes: list[ir.Node]
    inputs: dict[str, str]  # for each of the bundle's tensors, the model's value: its codes, if it has any
    outputs: dict[str, list[str]]  # several, where the model quantises one value several times


def place(path: Path, candidates: Sequence[CandidateBundle], options: ImportOptions) -> "Placement":
    imported = [each.graph for each in candidates if each.graph and each.graph.source]
    kept = [name for graph in imported for name in graph.inputs + graph.outputs]
    data = open_data(options.calibrate) if options.calibrate else None
    return Placement(read_model(path, options.shapes, kept, data.shapes if data else lambda _: {}), candidates, options)


class Placement:
    """Larger bundles choose first, then those that come first. A value is named after its `origin`."""

    def __init__(self, file: ModelFile, candidates: Sequence[CandidateBundle], options: ImportOptions) -> None:
        self.file, self.source, self.candidates = file, file.source, candidates
        self.survey = Survey(self.source, options, self.source.outputs)
        self.flow = Flow(self.survey.nodes, self.source.outputs)
        self.parts: list[Placed] = []
        self.unapproved: dict[ir.Node, CandidateBundle] = {}  # nodes that it would take, if it counted
        self.obstacles: dict[ir.Node, tuple[CandidateBundle, str]] = {}  # nodes that it matches, and cannot take
        self._taken: set[ir.Node] = set()
        alone = self.survey.supported.items()
        self._index = Index(step for node, graph in alone for step in spellings(graph, graph.nodes[0], node))
        graphs = {each: each.graph for each in candidates if each.graph and each.graph.nodes}
        for candidate, graph in sorted(graphs.items(), key=lambda pair: (not pair[0].approved, -len(pair[1].nodes))):
            self._place_first(candidate, graph, self._as_imported(graph))
            for fits in self._index.search(Pattern(graph)):
                self._place_first(candidate, graph, fits)

    def members(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        """The nodes, and the Qs that give their results an encoding."""
        quantised = (y for node in nodes for y in node.outputs if fused_quantiser(y))
        return {*nodes, *(each for y in quantised for each in y.consumers())}

    def obstacle(self, nodes: Collection[ir.Node], inputs: Iterable[str], outputs: Collection[str]) -> str:
        """Why these nodes cannot be one part with these inputs and outputs; empty if they can."""
        for name in (name for node in nodes for name in names_of(node.outputs)):
            if name not in outputs and self.survey.is_needed_outside(name, nodes):
                return f"its inner tensor {name!r} is needed elsewhere"
        reads, writes = [self._stored(x)[0] for x in inputs], [name for y in outputs for name in self._stored(y)]
        if self.flow.makes_cycle(self.members(nodes), reads, writes):
            return "one of its inputs depends on one of its outputs, which would make a cycle"
        return ""

    def _stored(self, name: str) -> list[str]:
        """The names of a value's codes, or else its own."""
        value = self.source.values[name]
        return [str(each.outputs[0].name) for each in value.consumers()] if fused_quantiser(value) else [name]

    def _place_first(self, candidate: CandidateBundle, graph: Graph, fits: Iterable[Match]) -> None:
        for match in fits:
            nodes = dict.fromkeys(match.nodes)
            inputs, outputs = ({name: match.values[name] for name in names} for names in (graph.inputs, graph.outputs))
            if obstacle := self.obstacle(nodes, inputs.values(), outputs.values()):
                self.obstacles |= {node: (candidate, obstacle) for node in nodes if node not in self.obstacles}
                continue
            if candidate.approved:
                reads = {name: self._stored(value)[0] for name, value in inputs.items()}
                writes = {name: self._stored(value) for name, value in outputs.items()}
                written = [name for some in writes.values() for name in some]
                self.flow.join(len(self.parts), self.members(nodes), list(reads.values()), written)
                self.parts.append(Placed(candidate, candidate.approved, list(nodes), reads, writes))
            else:
                self.unapproved |= dict.fromkeys(nodes, candidate)
            self._taken.update(nodes)
            self._index.take(nodes)
            return

    def _as_imported(self, graph: Graph) -> Iterator[Match]:
        """An imported graph is no longer made of the model's nodes, but its inputs and outputs keep their names."""
        names = graph.inputs + graph.outputs
        try:
            part = take_part(self.source, graph.name, graph.inputs, graph.outputs)
            is_from_this = graph.source and graph.source.model == self.file.sha256
            is_same = is_from_this or (
                not lacking(spread(part.graph)) and same_graph(complete(part.graph).graph, graph)
            )
        except NpusealError:
            return
        has_same_shapes = all(part.graph.by_name[name].shape == graph.by_name[name].shape for name in names)
        if is_same and has_same_shapes and all(n in self.flow.ranks and n not in self._taken for n in part.nodes):
            yield Match(part.nodes, {name: str(origin(self.source.values[name]).name) for name in names})
