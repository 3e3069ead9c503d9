"""Which rule gives each node's codes. A build reads it from the compile, and seals it as arithmetic.json."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from npuseal.backend.chip.profile import Layer, Profile
from npuseal.backend.chip.rules import MOVED, RULES, UNMODELLED, keeps_codes
from npuseal.graph.model import Graph, Node
from npuseal.schema import Model
from npuseal.targets.target import ChipArithmetic

# What the NN engine does to a result on its way out, with no second rounding.
EPILOGUES = {"Relu", "MaxPool"}
# The vendor adds these around a node's own work. They change no code.
REARRANGEMENTS = {"reshuffle", "tensor_trans", "tensor_pad", "dilation_reshuffle", "dilation_upsample"}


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
    layers: dict[str, list[Layer]] = defaultdict(list)
    for layer in profile.layers if profile and chip else ():
        for name in layer.nodes:
            layers[name].append(layer)
    units = [
        Unit(nodes=tuple(node.name for node in nodes), rule=_rule(graph, nodes, layers))
        for nodes in _fused(graph, layers)
    ]
    return Arithmetic(chip=chip, units=tuple(units))


def _fused(graph: Graph, layers: dict[str, list[Layer]]) -> list[list[Node]]:
    """A node joins the nodes before it with which it shares a layer, and any that only move values between them."""
    places = {node.name: place for place, node in enumerate(graph.nodes)}
    groups: dict[str, list[Node]] = {}  # by their last node
    for node in graph.nodes:
        sharers = {name for layer in layers[node.name] for name in layer.nodes}
        group = [node]
        for name in () if keeps_codes(graph, node) else node.inputs:
            path = _sole_feeders(graph, name)
            if path and path[-1].name in sharers:
                group += [member for each in path for member in groups.pop(each.name, ())]
        groups[node.name] = sorted(group, key=lambda member: places[member.name])
    return list(groups.values())


def _sole_feeders(graph: Graph, name: str) -> list[Node]:
    """Upwards from a tensor to the first node that computes something, if nothing else needs any of their results."""
    path = []
    while (node := graph.producers.get(name)) and node.outputs == (name,) and name not in graph.outputs:
        if len(graph.consumers[name]) > 1:
            break
        path.append(node)
        if node.op == "MaxPool" or not keeps_codes(graph, node):
            return path
        name = node.inputs[0]
    return []


def _rule(graph: Graph, nodes: Sequence[Node], layers: dict[str, list[Layer]]) -> str:
    head, *rest = nodes
    if not rest and keeps_codes(graph, head):
        return MOVED
    if any(tensor.is_float for node in nodes for tensor in graph.select(node.inputs + node.outputs)):
        return UNMODELLED
    own = [layer for layer in layers[head.name] if layer.operation not in REARRANGEMENTS] or layers[head.name]
    kernels = {(layer.engine, layer.kernel) for layer in own}
    if rest and not all(engine == "nn" for engine, _ in kernels):
        return UNMODELLED
    if not all(node.op in EPILOGUES or keeps_codes(graph, node) for node in rest):
        return UNMODELLED
    fitting = (name for name, rule in RULES.items() if kernels and rule.fits(graph, head, kernels))
    return next(fitting, UNMODELLED)
