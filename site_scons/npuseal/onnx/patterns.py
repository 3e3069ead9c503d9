"""Find a graph's nodes among a model's. Each node is hashed in a normal form, which holds no name."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from npuseal.graph.model import OMITTED, Graph, Node, Shape, Tensor
from npuseal.graph.ops import operation_of
from npuseal.schema import sha256

COMMUTATIVE = {"Add", "Mul"}
NEUTRAL = {"strides": 1, "dilations": 1, "pads": 0}
# Look-alike nodes can be paired in factorially many ways. This bounds the tries at one place, for each node sought.
TRIES = 200


@dataclass(frozen=True, eq=False)
class Step:
    """A graph's node. Its constants are in the digest, so `values` has the other inputs, and then the outputs."""

    digest: str
    values: tuple[str, ...]
    owner: ir.Node | None  # the model's node that it comes from


@dataclass(frozen=True)
class Match:
    nodes: list[ir.Node]  # the model's
    values: dict[str, str]  # the model's name for each of the graph's


def spellings(graph: Graph, node: Node, owner: ir.Node | None = None) -> list[Step]:
    """The node, and its mirror image if the order of its operands means nothing."""
    tensors = graph.by_name
    facts = {name: _facts(tensors[name]) for name in node.inputs + node.outputs if name != OMITTED}
    attributes = sorted(_attributes(node, tensors[node.inputs[0]].shape).items())
    steps = []
    for inputs in dict.fromkeys([node.inputs, node.inputs[:: -1 if node.op in COMMUTATIVE else 1]]):
        names = [name for name in inputs + node.outputs if name != OMITTED]
        digest = sha256(repr((node.op, attributes, [facts[name] for name in names])).encode())
        steps.append(Step(digest, tuple(name for name in names if not tensors[name].is_constant), owner))
    return steps


def _facts(tensor: Tensor) -> tuple[object, ...]:
    content = sha256(tensor.data) if tensor.is_constant else None
    return tensor.dtype, tensor.shape, tensor.scales, tensor.zero_point, tensor.axis, content


def _attributes(node: Node, shape: Shape) -> dict[str, Any]:
    """One spelling for each meaning. What the tensors' shapes already say is left out."""
    given, rank = operation_of(node).model_dump(by_alias=True), len(shape)
    if node.op == "Reshape":
        return {}
    if node.op == "Transpose":
        return {"perm": given["perm"] or tuple(reversed(range(rank)))}
    if node.op == "Slice":
        count = len(given["starts"])
        cuts = map(slice, given["starts"], given["ends"], given["steps"] or [1] * count)
        by_axis = {axis % rank: cut for axis, cut in zip(given["axes"] or range(count), cuts, strict=True)}
        return {"cuts": [by_axis.get(axis, slice(None)).indices(size)[::2] for axis, size in enumerate(shape)]}
    if node.op == "Conv":
        del given["kernel_shape"]
    if "axis" in given:
        given["axis"] %= rank
    return {key: value for key, value in given.items() if key not in NEUTRAL or set(value) - {NEUTRAL[key]}}


def same_graph(a: Graph, b: Graph) -> bool:
    """Whether they differ in nothing but names and spelling."""
    return _wiring(a) == _wiring(b)


def _wiring(graph: Graph) -> object:
    steps = Pattern(graph).steps
    names = dict.fromkeys([*graph.inputs, *graph.outputs, *(name for step in steps for name in step.values)])
    numbers = {name: number for number, name in enumerate(names)}
    return len(graph.inputs), len(graph.outputs), [(s.digest, [numbers[name] for name in s.values]) for s in steps]


class Pattern:
    def __init__(self, graph: Graph) -> None:
        self.steps = [spellings(graph, node)[0] for node in graph.nodes]

    def route(self, first: Step) -> list[tuple[Step, str | None]]:
        """Every step, each with a value that it shares with an earlier one, if there is any."""
        touching = defaultdict(list)
        for step in self.steps:
            for value in step.values:
                touching[value].append(step)
        route: dict[Step, str | None] = {}
        for start in (first, *self.steps):
            queue: deque[tuple[Step, str | None]] = deque([(start, None)])
            while queue:
                step, via = queue.popleft()
                if step not in route:
                    route[step] = via
                    queue += [(other, value) for value in step.values for other in touching.pop(value, ())]
        return list(route.items())


class Index:
    """The steps of a model that are still free, by digest, and by digest and value."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps: dict[tuple[str, str | None], dict[Step, None]] = defaultdict(dict)
        self._owned: dict[ir.Node | None, list[Step]] = defaultdict(list)
        for step in steps:
            self._owned[step.owner].append(step)
            for value in (None, *step.values):
                self._steps[step.digest, value][step] = None

    def take(self, owners: Iterable[ir.Node]) -> None:
        for step in (step for owner in owners for step in self._owned.pop(owner, ())):
            for value in {None, *step.values}:
                del self._steps[step.digest, value][step]

    def search(self, pattern: Pattern) -> Iterator[Iterator[Match]]:
        """For each place where its rarest node occurs, the ways in which it fits. After `take`, go to the next."""
        first = min(pattern.steps, key=lambda step: len(self._steps[step.digest, None]))
        route = pattern.route(first)
        for anchor in list(self._steps[first.digest, None]):
            if anchor.owner in self._owned:
                yield self._fits(route, anchor)

    def _fits(self, route: Sequence[tuple[Step, str | None]], anchor: Step) -> Iterator[Match]:
        """Backtracking, on a stack of its own, as a graph may have more nodes than Python has frames."""
        names: dict[str, str] = {}
        used: set[str] = set()
        chosen: list[tuple[Step, list[str]]] = []  # each with the names that it bound
        choices, tries = [iter([anchor])], TRIES * len(route)
        while choices and tries > 0:
            if len(chosen) == len(choices):
                used.difference_update([names.pop(name) for name in chosen.pop()[1]])
            if (step := next(choices[-1], None)) is None:
                choices.pop()
                continue
            tries -= 1
            pairs = list(zip(route[len(chosen)][0].values, step.values, strict=True))
            new = {name: value for name, value in pairs if name not in names}
            is_one_to_one = len(set(new.values()) - used) == len(new)
            if not is_one_to_one or any(names.get(name, new.get(name)) != value for name, value in pairs):
                continue
            names |= new
            used.update(new.values())
            chosen.append((step, list(new)))
            if len(chosen) == len(route):
                tries -= len(route)
                yield Match([step.owner for step, _ in chosen if step.owner], dict(names))
            else:
                wanted, via = route[len(chosen)]
                choices.append(iter(self._steps.get((wanted.digest, via and names[via]), ())))
