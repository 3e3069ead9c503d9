"""The chip's reference: what an NBG gives, code for code, computed by NumPy from a graph and its sealed arithmetic."""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from npuseal.backend.chip.arithmetic import Arithmetic, Unit
from npuseal.backend.chip.rules import MOVED, RULES, UNMODELLED, WIDE_TABLE_BOUND, Function, Site, is_plain_copy
from npuseal.errors import InputError
from npuseal.graph.model import FAR, Array, Arrays, Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.oracle import Oracle
from npuseal.schema import Bytes
from npuseal.targets.target import ChipArithmetic

UNMODELLED_BOUND = 2  # the chip's own rounding, and that of a table or of weights that the vendor has merged
BATCH_VALUES = 1 << 18  # in a batch's largest tensor: more would leave the processor's cache


class Step:
    """A unit, ready to compute. Every array that it takes or gives has a leading axis of frames."""

    def __init__(self, graph: Graph, unit: Unit, nodes: list[Node], chip: ChipArithmetic | None) -> None:
        self.graph, self.unit, self.nodes = graph, unit, nodes
        made = {name for node in nodes for name in node.outputs}
        self.inputs = [name for node in nodes for name in node.inputs if name and name not in made]
        self.outputs = graph.select(nodes[-1].outputs)
        self.site: Site | None = None
        if chip and unit.rule in RULES:
            head, last = graph.select(nodes[0].outputs), dict(self.outputs[0].encoding)
            results = [each.model_copy(update=last) for each in head] if len(nodes) > 1 else head
            self.site = Site(chip, operation_of(nodes[0]), graph.select(nodes[0].inputs), results)

    @property
    def bound(self) -> int:
        """The furthest that its results may be from the ideal ones, in codes."""
        if self.site:
            return RULES[self.unit.rule].bound(self.site)
        if self.unit.is_exact or self.outputs[0].is_index:
            return 0
        return WIDE_TABLE_BOUND if self.outputs[0].dtype == "int16" else UNMODELLED_BOUND

    def __call__(self, codes: Arrays) -> list[Array]:
        """Where there is no rule, the ideal result stands in for the chip's."""
        if self.site is None:
            return self.ideal(codes, self.nodes)
        rank = max(len(each.shape) for each in self.site.inputs) if self.site.operation.is_elementwise else 0
        operands = [each.codes[None] if each.is_constant else codes[each.name] for each in self.site.inputs]
        results = self._function(*(np.expand_dims(each, tuple(range(1, rank + 2 - each.ndim))) for each in operands))
        if len(self.nodes) == 1:
            return results if isinstance(results, list) else [results]
        return self.ideal({self.site.y.name: np.asarray(results)}, self.nodes[1:], self.site.y)

    def distance(self, codes: Arrays, found: list[Array]) -> Array:
        """Of each found value from the ideal one. A fused tensor may or may not have been rounded on the way."""
        ideals = [self.ideal(codes, self.nodes, rounds=each) for each in (True, False)[: len(self.nodes)]]
        # No vendor's fusion is known to take in a node that has undefined results, or a distance of its own.
        operation, inputs = operation_of(self.nodes[0]), self.graph.select(self.nodes[0].inputs)
        rows = []
        for frame in range(len(found[0])):
            reals = [x.dequantise(x.codes if x.is_constant else codes[x.name][frame]) for x in inputs]
            errors = [
                [
                    operation.distance(y, y.dequantise(a[frame]), y.dequantise(b[frame]), reals[0]).ravel()
                    for y, a, b in zip(self.outputs, ideal, found, strict=True)
                ]
                for ideal in ideals
            ]
            least = np.nan_to_num(np.min([*map(np.hstack, errors)], axis=0), nan=FAR, posinf=FAR)
            rows.append(np.ceil(least - 1e-6) * np.ravel(len(self.nodes) > 1 or operation.is_defined(*reals)))
        return np.stack(rows).astype(np.int64)

    def ideal(
        self, codes: Arrays, nodes: list[Node], like: Tensor | None = None, *, rounds: bool = True
    ) -> list[Array]:
        """With `like`, every tensor is taken to have its encoding."""
        graph, names = self.graph, [name for node in nodes for name in node.inputs + node.outputs if name]
        tensors = {name: like or graph.by_name[name] for name in names}
        constants = {name: each.dequantise(each.codes) for name, each in tensors.items() if each.is_constant}
        given = [name for name in (nodes[0].inputs if like else self.inputs) if name not in constants]
        steps, frames = [(operation_of(node), node) for node in nodes], []
        for frame in zip(*(codes[name] for name in given), strict=True):
            reals = constants | {name: tensors[name].dequantise(each) for name, each in zip(given, frame, strict=True)}
            for operation, node in steps:
                for name, result in zip(node.outputs, operation.results([*map(reals.get, node.inputs)]), strict=True):
                    tensor = tensors[name]
                    reals[name] = (
                        tensor.dequantise(tensor.quantise(result)) if rounds else np.clip(result, *tensor.span)
                    )
            frames.append([each.quantise(reals[each.name]) for each in self.outputs])
        return [np.stack(each) for each in zip(*frames, strict=True)]

    @cached_property
    def _function(self) -> Function:
        assert self.site is not None  # noqa: S101
        return RULES[self.unit.rule].prepare(self.site)


class Reference:
    """Computes a graph as the chip does.

    Args:
        graph: The graph.
        arithmetic: What was sealed with it.

    Raises:
        InputError: The arithmetic is for another graph, or names a rule that this npuseal lacks.

    """

    def __init__(self, graph: Graph, arithmetic: Arithmetic) -> None:
        check_arithmetic(graph, arithmetic)
        self.graph, nodes = graph, {node.name: node for node in graph.nodes}
        self.steps = [
            Step(graph, unit, [nodes[name] for name in unit.nodes], arithmetic.chip) for unit in arithmetic.units
        ]

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        """Return the outputs of one frame."""
        return {name: each[0] for name, each in self.batch({n: x[None] for n, x in inputs.items()}).items()}

    def batch(self, inputs: Arrays, names: Collection[str] = ()) -> dict[str, Array]:
        """Return the outputs, or the tensors `names`, for `inputs` that have a leading axis of frames."""
        parts = [{name: codes[name] for name in names or self.graph.outputs} for codes in self.tensors(inputs)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def tensors(self, inputs: Arrays) -> Iterator[dict[str, Array]]:
        """Yield every tensor that exists on the chip, for a few frames of `inputs` at a time."""
        count = max(1, BATCH_VALUES // max(each.size for each in self.graph.tensors if not each.is_constant))
        for start in range(0, len(inputs[self.graph.inputs[0]]), count):
            codes = {name: inputs[name][start : start + count] for name in self.graph.inputs}
            for step in self.steps:
                codes |= {tensor.name: each for tensor, each in zip(step.outputs, step(codes), strict=True)}
            yield codes

    def stream(self, packed_inputs: Bytes) -> bytes:
        """Return the frames that the runner gives for `packed_inputs`, which hold any state too."""
        graph = self.graph
        return graph.pack(graph.outputs, self.batch(graph.unpack(graph.inputs, packed_inputs)))

    @property
    def is_state_exact(self) -> bool:
        """Whether every node that leads to the graph's state has a rule."""
        doubtful: set[str] = set()
        for step in self.steps:
            if not (step.unit.is_exact and doubtful.isdisjoint(step.inputs)):
                doubtful.update(each.name for each in step.outputs)
        return doubtful.isdisjoint(y for _, y in self.graph.state)

    @cached_property
    def error_bound(self) -> int | None:
        """How far the chip may be from this, in codes. None if later nodes magnify an unmodelled node's rounding."""
        bounds: dict[str, int] = {}
        for step in self.steps:
            inherited = max(bounds.get(name, 0) for name in step.inputs)
            if inherited and not all(is_plain_copy(self.graph, node) for node in step.nodes):
                return None
            bounds |= {each.name: inherited if step.unit.is_exact else step.bound for each in step.outputs}
        return max(bounds[name] for name in self.graph.outputs)


def reference_of(graph: Graph, arithmetic: Arithmetic | None) -> Reference | Oracle:
    """Format 1 and imported NBGs have no sealed arithmetic, and are held to the ideal result."""
    return Reference(graph, arithmetic) if arithmetic else Oracle(graph)


def check_arithmetic(graph: Graph, arithmetic: Arithmetic, source: str = "arithmetic.json") -> None:
    nodes = {node.name: node for node in graph.nodes}
    if sorted(name for unit in arithmetic.units for name in unit.nodes) != sorted(nodes):
        raise InputError(f"{source}: expected a rule for each node of {graph.name}, once")
    known = {"", *graph.inputs, *(tensor.name for tensor in graph.constants)}
    for unit in arithmetic.units:
        members = [nodes[name] for name in unit.nodes]
        if unit.rule not in {*RULES, MOVED, UNMODELLED}:
            raise InputError(f"{source}: this npuseal does not know the rule {unit.rule!r}", "Upgrade it.")
        inner = {name for node in members for name in node.outputs}
        is_ready = members and all(name in known or name in inner for node in members for name in node.inputs)
        rule = RULES.get(unit.rule)
        if not is_ready or (rule and not (arithmetic.chip and isinstance(operation_of(members[0]), rule.ops))):
            raise InputError(f"{source}: the rule {unit.rule} does not fit the nodes {list(unit.nodes)}")
        known.update(members[-1].outputs)
    if not known.issuperset(graph.outputs):
        raise InputError(f"{source}: it gives no rule for an output of {graph.name}")
