"""Which nodes of a model a graph could hold, and the regions of them that can each be imported as a part."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from npuseal.errors import RefusedError
from npuseal.frontends.onnx.convert import Converted, convert, fused_quantiser, is_encoding, origin
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.onnx.values import QUANTISE, kind, operator_of, reads_of
from npuseal.graph.model import MAX_NODES, Graph, Node, Shape, Tensor
from npuseal.graph.ops import operation_of
from npuseal.quantise import DEFAULT_METHOD, Method
from npuseal.quantise.encodings import lacking, spread
from npuseal.quantise.legalise import legalise
from npuseal.text import count


@dataclass(frozen=True)
class Region:
    """Connected nodes, such that no path leaves them and comes back. Values are named after their `origin`."""

    nodes: list[ir.Node]
    inputs: list[str]
    outputs: list[str]
    cost: int  # roughly, in multiplications


@dataclass(frozen=True)
class ImportOptions:
    """How a model was read, so that a command can read it in the same way."""

    calibrate: Path | None = None
    method: Method = DEFAULT_METHOD
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    preprocess: str = ""

    def words(self) -> list[str]:
        words = ["--calibrate", str(self.calibrate)] if self.calibrate else []
        words += ["--preprocess", self.preprocess] if self.preprocess else []
        words += ["--method", self.method] if self.method != DEFAULT_METHOD else []
        return words + [w for x, shape in self.shapes.items() for w in ("--shape", f"{x}={','.join(map(str, shape))}")]


class Survey:
    """A verdict on each of a model's nodes that `outputs` need, but for the Qs and DQs that only give an encoding.

    Attributes:
        supported: Each node that a part could hold, as a graph of that node alone.
        refusals: Why a part cannot hold each of the others.

    """

    def __init__(
        self, source: OnnxModel, options: ImportOptions, outputs: Sequence[str], inputs: Collection[str] = ()
    ) -> None:
        self.source, self.options, self.outputs = source, options, outputs
        self.nodes = source.nodes_for(outputs, inputs)
        self._readers: dict[str, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            for name in reads_of(node):
                self._readers[name].append(node)
        verdicts = {node: convert(node) for node in self.nodes if not is_encoding(node)}
        converted = {node: each for node, each in verdicts.items() if isinstance(each, Converted)}
        self.refusals = {n: "; ".join(each.reasons) for n, each in verdicts.items() if not isinstance(each, Converted)}
        self.supported: dict[ir.Node, Graph] = {}
        tensors = {name: tensor for each in converted.values() for name, tensor in each.tensors.items()}
        shared = [name for name in tensors if self.is_needed_outside(name, converted)]
        whole = spread(_graph([each.node for each in converted.values()], tensors.values(), shared), is_lossless=True)
        for node, each in converted.items():
            own = (whole.by_name[name] if tensor.is_float else tensor for name, tensor in each.tensors.items())
            try:
                self.supported[node] = self._legalised(_graph([each.node], own, each.node.outputs))
            except RefusedError as error:
                self.refusals[node] = error.message

    def is_needed_outside(self, name: str, nodes: Collection[ir.Node]) -> bool:
        """Whether anything but `nodes` needs this value: as it is, as codes or after a DQ."""
        return name in self.outputs or any(
            self.is_needed_outside(str(each.outputs[0].name), nodes) if is_encoding(each) else each not in nodes
            for each in self._readers[name]
        )

    def regions(self, free: Collection[ir.Node]) -> Iterator[Region]:
        """Group the nodes in `free`. All in one region come after equally many other nodes, on the longest way."""
        depths: dict[ir.Node | None, int] = defaultdict(int)
        neighbours = defaultdict(list)
        for node in self.nodes:
            before = (depths[self.source.values[name].producer()] for name in reads_of(node))
            depths[node] = max(before, default=0) + (node not in free and not is_encoding(node))
            for name in self.supported[node].inputs if node in free else ():
                producer = self.source.values[name].producer()
                if producer and producer in free and depths[producer] == depths[node]:
                    neighbours[node].append(producer)
                    neighbours[producer].append(node)
        indexes = {node: index for index, node in enumerate(self.nodes) if node in free}
        for start in list(indexes):
            members, queue = {}, [start]
            while queue:
                if (node := queue.pop()) in indexes:
                    members[indexes.pop(node)] = node
                    queue += neighbours[node]
            if region := self._region([members[index] for index in sorted(members)]):
                yield region

    def command(self, region: Region, name: str) -> str | None:
        """The command that imports the region, unless an input or output has no name that a command can give."""
        inputs, outputs = ([self._spelling(each) for each in names] for names in (region.inputs, region.outputs))
        if not all(inputs + outputs):
            return None
        io = ["--inputs", ",".join(inputs), "--outputs", ",".join(outputs)]
        return shlex.join(["npuseal", "import", self.source.name, "--name", name, *self.options.words(), *io])

    def _legalised(self, graph: Graph) -> Graph:
        if not (floats := lacking(graph)):
            legal = legalise(graph)[0]
            return legal if len(legal.nodes) == 1 else graph
        if self.options.calibrate:
            return graph
        if any(kind(each) == QUANTISE for each in self._readers[floats[0]]):
            raise RefusedError(f"{floats[0]!r} is also needed before it is quantised")
        raise RefusedError(f"{floats[0]!r} has no scale, and there is no --calibrate to give it one")

    def _spelling(self, name: str) -> str:
        quantise = fused_quantiser(self.source.values[name])
        names = [str(quantise.outputs[0].name), name] if quantise else [name]
        return next((each for each in names if "," not in each and each == each.strip()), "")

    def _region(self, nodes: list[ir.Node]) -> Region | None:
        graphs = [self.supported[node] for node in nodes]
        read = dict.fromkeys(each for graph in graphs for each in graph.select(graph.inputs))
        made = {each.name: each for graph in graphs for each in graph.select(graph.outputs)}
        inputs = [each.name for each in read if made.get(each.name) != each]
        is_torn = len({*inputs} - made.keys()) < len(inputs)  # one tensor is dequantised in two ways
        if is_torn or not inputs or len(made) > MAX_NODES:
            return None
        members = set(nodes)
        outputs = [name for name in made if self.is_needed_outside(name, members)]
        cost = sum(operation_of(n).cost(g.by_name[n.outputs[0]], *g.operands(n)) for g in graphs for n in g.nodes)
        return Region(nodes, inputs, outputs, cost)


def _graph(nodes: Sequence[Node], tensors: Iterable[Tensor], outputs: Sequence[str]) -> Graph:
    made, tensors = {name for node in nodes for name in node.outputs}, tuple(tensors)
    inputs = tuple(each.name for each in tensors if not each.is_constant and each.name not in made)
    return Graph.model_construct(name="part", tensors=tensors, nodes=tuple(nodes), inputs=inputs, outputs=(*outputs,))


def offer_largest_part(
    source: OnnxModel, name: str, options: ImportOptions, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> str:
    """Advice for a model that does not fit whole. The largest part is the one with the most arithmetic."""
    starts = {str(origin(source.value(each)).name) for each in inputs}
    survey = Survey(source, options, outputs or source.outputs, starts)
    for region in sorted(survey.regions(survey.supported), key=lambda region: -region.cost):
        if command := survey.command(region, f"{name[:59]}_part"):
            part = f"its largest part, of {count(len({*map(operator_of, region.nodes)}), 'operator')}"
            return f"Change the model, or import {part}, and run the rest in a hybrid session:\n  {command}"
    return "Change the model: no part of it can be imported."
