"""An ONNX model, checked and simplified, with its constants and shapes worked out."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

import onnx_ir as ir
from onnx import ModelProto

from npuseal.errors import InputError, unknown
from npuseal.frontends.onnx.loading import fix_sizes, modernised
from npuseal.frontends.onnx.simplify import simplify
from npuseal.frontends.onnx.values import dtype_of, explaining, names_of, reads_of, shape_of
from npuseal.graph.model import Graph, Shape

STATE = "npuseal.state:"  # in a model's metadata, before an input's name; the value is the output that feeds it


class OnnxModel:
    """A model in onnx-ir, in which each node is as a graph would have it, if a graph can.

    Args:
        proto: The model as its file has it.
        name: What messages call it.
        shapes: For the inputs whose sizes it leaves open.
        kept: The names of values that must not be merged away.

    Attributes:
        notes: Whatever had to be assumed.
        state: For each input that is state, the output that feeds it in the next frame.
        folded: The operators that only gave constants, or that nothing needs.

    """

    def __init__(
        self, proto: ModelProto, name: str, shapes: Mapping[str, Shape] | None = None, kept: Collection[str] = ()
    ) -> None:
        self.name = name
        self.state = {p.key.removeprefix(STATE): p.value for p in proto.metadata_props if str(p.key).startswith(STATE)}
        with explaining(f"{name}: not a valid ONNX model"):
            self.model = modernised(proto)
            self.notes = list(fix_sizes(self.model.graph, shapes or {}))
            self.folded = simplify(self.model, kept)
        graph = self.model.graph
        self.nodes, self.inputs, self.outputs = list(graph), names_of(graph.inputs), names_of(graph.outputs)
        self.values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)

    def with_own_names(self, graph: Graph) -> Graph:
        """A part of it, with each tensor named as the model's file names it."""
        return graph

    def value(self, name: str) -> ir.Value:
        if name not in self.values:
            nearest = ", ".join(get_close_matches(name, self.values, n=5, cutoff=0))  # a model has too many to list
            raise InputError(f"{self.name}: unknown tensor {name!r}", f"The nearest names: {nearest}.")
        return self.values[name]

    def shape(self, name: str) -> Shape | None:
        """None unless every size is fixed. A graph has no scalars, so theirs is [1]."""
        return None if (shape := shape_of(self.value(name))) is None else shape or (1,)

    def dtype(self, name: str) -> str:
        return dtype_of(self.value(name))

    def nodes_for(self, outputs: Iterable[str], inputs: Collection[str] = ()) -> list[ir.Node]:
        """In order, those that `outputs` need, if `inputs` are given."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in inputs for name in names_of(node.outputs)):
                needed.update(reads_of(node))
                nodes.append(node)
        return nodes[::-1]

    def add_state(self, pairs: Mapping[str, str]) -> None:
        self.state |= pairs
        for x, y in self.state.items():
            for side, name, names in (("input", x, self.inputs), ("output", y, self.outputs)):
                if name not in names:
                    mistake = unknown(side, name, names)
                    raise InputError(f"{self.name}: state: {mistake.message}", mistake.hint)
            if not self.shape(x):
                raise InputError(f"{self.name}: the shape of {x!r} is not fixed", "Give it with --shape.")
            if (self.shape(x), self.dtype(x)) != (self.shape(y), self.dtype(y)):
                found = " and ".join(f"{n!r} of {self.dtype(n)}{list(self.shape(n) or ())}" for n in (x, y))
                raise InputError(f"{self.name}: state: expected one type and shape for a pair, found {found}")
