"""Which rule gives each node's codes. A build reads it from the compile, and seals it as arithmetic.json."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from npuseal.backend.chip.profile import Layer, Profile
from npuseal.backend.chip.rules import MOVED, RULES, UNMODELLED, is_plain_copy
from npuseal.graph.model import Graph, Node
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.reductions import ArgMax, LayerNormalization, Reduction
from npuseal.schema import Model
from npuseal.targets.target import ChipArithmetic

# The vendor adds these around a node's own work. They change no code.
REARRANGEMENTS = {
    "reshuffle",
    "tensor_trans",
    "tensor_pad",
    "dilation_reshuffle",
    "dilation_upsample",
    "dilation_upsample2",
}
RESHAPED = (Reduction, ArgMax, LayerNormalization)  # their lowerings add Reshapes, which may become copies


class Unit(Model):
    """Nodes that the chip computes as one: usually a single node. Only the last one's results ever exist."""

    nodes: tuple[str, ...]
    rule: str

    @property
    def is_exact(self) -> bool:
        return self.rule != UNMODELLED


class Arithmetic(Model):
    format: Literal[1] = 1
    chip: ChipArithmetic | None  # None if the compiler or the chip is one whose arithmetic is not known
    units: tuple[Unit, ...]  # in an order in which they can be computed

    @property
    def unmodelled(self) -> tuple[str, ...]:
        """The nodes that have no rule."""
        return tuple(name for unit in self.units if not unit.is_exact for name in unit.nodes)


def choose_arithmetic(graph: Graph, chip: ChipArithmetic | None, profile: Profile | None) -> Arithmetic:
    """A rule is chosen only where the engine and kernel are those that it was measured on."""
    compiled = _Compiled(graph, profile.layers if profile and chip else ())
    units = [Unit(nodes=tuple(node.name for node in nodes), rule=compiled.rule(nodes)) for nodes in compiled.units()]
    return Arithmetic(chip=chip, units=tuple(units))


class _Compiled:
    """A graph's nodes, each with the layers that the vendor made of it."""

    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self.graph, self.is_profiled = graph, any(layer.nodes for layer in layers)
        self.plain_copies = {node.name for node in graph.nodes if is_plain_copy(graph, node)}
        self.layers: dict[str, list[Layer]] = defaultdict(list)
        self.last_layers: dict[str, int] = {}  # where each node's last layer is among all
        copies = {node.name for node in graph.nodes if node.op == "Requantize"}
        done: set[str] = set()
        for index, layer in enumerate(layers):
            # An int8 copy is listed again with the layer that reads it, though its own layer has done the work.
            names = tuple(name for name in layer.nodes if name not in done)
            done |= copies.intersection(names) if len(names) == 1 else set()
            for name in names:
                self.layers[name].append(layer.model_copy(update={"nodes": names}))
                self.last_layers[name] = index

    def units(self) -> list[list[Node]]:
        """A node joins those before it that it was fused with, and any that only move values between them."""
        indexes = {node.name: index for index, node in enumerate(self.graph.nodes)}
        units: dict[str, list[Node]] = {}  # by their last node
        for node in self.graph.nodes:
            unit = [node]
            for name in () if node.name in self.plain_copies and node.op != "MaxPool" else node.inputs:
                if (path := _sole_feeders(self.graph, name)) and self.are_fused(path[-1].name, node.name):
                    unit += [member for each in path for member in units.pop(each.name, ())]
            units[node.name] = sorted(unit, key=lambda member: indexes[member.name])
        return list(units.values())

    def are_fused(self, first: str, second: str) -> bool:
        """They share a layer; or the vendor has swapped them, or dropped one and left its work to the other."""
        if not (first in self.last_layers and second in self.last_layers):
            return self.is_profiled
        is_swapped = self.last_layers[second] < self.last_layers[first] and second not in self.plain_copies
        return is_swapped or any(first in layer.nodes for layer in self.layers[second])

    def rule(self, nodes: Sequence[Node]) -> str:
        graph, (head, *rest) = self.graph, nodes
        if any(tensor.is_float for tensor in graph.select(head.inputs[:1] + nodes[-1].outputs)):
            return UNMODELLED  # even a copy may lose the smallest numbers
        if all(node.name in self.plain_copies for node in nodes):
            return MOVED
        layers = self.layers[head.name]
        ignored = REARRANGEMENTS | ({"tensor_copy"} if isinstance(operation_of(head), RESHAPED) else set())
        own = [layer for layer in layers if layer.operation not in ignored] or layers
        kernels = {(layer.engine, layer.kernel) for layer in own}
        is_one_layer = (
            {name for layer in own for name in layer.nodes} ^ {node.name for node in nodes}
        ) <= self.plain_copies
        has_epilogues = all(operation_of(node).is_fusable or node.name in self.plain_copies for node in rest)
        if not (own and is_one_layer and has_epilogues) or (rest and own[-1].engine == "shader"):
            return UNMODELLED
        return next(
            (
                name
                for name, rule in RULES.items()
                if rule.fits(graph, head, graph.by_name[nodes[-1].outputs[0]], kernels)
            ),
            UNMODELLED,
        )


def _sole_feeders(graph: Graph, name: str) -> list[Node]:
    """Upwards from a tensor to the first node that computes something, if nothing else needs any of their results."""
    path = []
    while (node := graph.producers.get(name)) and node.outputs == (name,) and name not in graph.outputs:
        if len(graph.consumers[name]) > 1:
            break
        path.append(node)
        if node.op == "MaxPool" or not is_plain_copy(graph, node):
            return path
        name = node.inputs[0]
    return []
