"""One sweep through a model: at each node, onnxscript infers its shape and folds it, or else a rewrite applies."""

import math
from collections.abc import Collection, Iterable

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer._constant_folding import FoldConstantsPass

from npuseal.frontends.onnx.rewrites import REWRITES
from npuseal.frontends.onnx.rewrites.writer import Writer
from npuseal.frontends.onnx.values import (
    DEQUANTISE,
    Operator,
    Value,
    attributes_of,
    constant_of,
    input_at,
    is_used,
    kind,
    label,
    operator_of,
    shape_of,
)
from npuseal.graph.model import UniqueNames

MAX_FOLDED = 1 << 26  # values in one result
MAX_NODES = 200_000  # a long sequence through a recurrent layer becomes many


def simplify(model: ir.Model, kept: Collection[str]) -> list[Operator]:
    """The values in `kept` are not merged away. Returns the operators that gave constants, or that nothing needs."""
    graph, count = model.graph, len(model.graph.outputs)
    passes.InlinePass()(model)
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    graph.outputs.extend(values[name] for name in kept if name in values and not values[name].is_graph_output())
    before = {node: operator_of(node) for node in graph}
    passes.RemoveUnusedNodesPass()(model)
    simplifier = _Simplifier(UniqueNames(values))
    simplifier.folded += [operator for node, operator in before.items() if node.graph is None]
    simplifier(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.RemoveUnusedNodesPass()(model)
    while len(graph.outputs) > count:
        graph.outputs.pop()
    return [operator for operator in dict.fromkeys(simplifier.folded) if operator in set(before.values())]


def _is_worth_folding(node: ir.Node) -> bool:
    return kind(node) != DEQUANTISE and all(math.prod(shape_of(each) or ()) <= MAX_FOLDED for each in node.outputs)


class _Simplifier(FoldConstantsPass):
    """New nodes follow the one that they replace, so the sweep reaches them next."""

    def __init__(self, names: UniqueNames) -> None:
        limits = {"input_size_limit": MAX_FOLDED, "output_size_limit": MAX_FOLDED}
        super().__init__(shape_inference=True, should_fold=_is_worth_folding, **limits)
        self.names, self.visits = names, 0
        self.folded: list[Operator] = []

    def visit_node(self, node: ir.Node, root: ir.Graph | ir.Function) -> None:
        self.visits += 1
        if self.visits > MAX_NODES:
            raise ValueError(f"written out, it has more than the limit of {MAX_NODES:,} nodes")
        # A file's shapes can be stale. They stand only where ONNX cannot tell, as for another domain's node.
        inputs, declared = node.inputs, [each.shape for each in node.outputs]
        for output in node.outputs:
            output.shape = None
        is_constant = kind(node) in {"Shape", "Size"} or all(x.const_value is not None for x in filter(None, inputs))
        super().visit_node(node, root)
        if is_constant and (node.graph is None or kind(node) == "Constant"):
            self.folded.append(operator_of(node))
        for output, shape in zip(node.outputs, declared, strict=True):
            output.shape = shape if output.shape is None else output.shape
        _shape_pieces(node)
        _remove_unused(inputs)
        if node.graph is not None:
            self._rewrite(node, root)

    def _rewrite(self, node: ir.Node, root: ir.Graph | ir.Function) -> None:
        for rewrite in REWRITES.get(kind(node), ()):
            if (results := rewrite(op := Writer(node, self.names), node)) is None:
                continue
            results, inputs = [results] if isinstance(results, ir.Value) else results, node.inputs
            pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if new is not None]
            if label(node) not in {each.name for each in op.nodes}:
                op.nodes[-1].name = op.nodes[-1].name or label(node)
            for each in op.nodes:
                each.name = label(each)
            ir.convenience.replace_nodes_and_values(root, node, [node], op.nodes, *zip(*pairs, strict=True))
            _remove_unused(inputs)
            return


def _shape_pieces(node: ir.Node) -> None:
    """ONNX Script shows inference no constant of more than 20 values."""
    if (
        kind(node) == "Split"
        and (shape := shape_of(node.inputs[0]))
        and (sizes := constant_of(input_at(node, 1))) is not None
    ):
        axis = attributes_of(node).get("axis", 0) % len(shape)
        for output, size in zip(node.outputs, sizes.tolist(), strict=True):
            output.shape = ir.Shape([*shape[:axis], size, *shape[axis + 1 :]])


def _remove_unused(values: Iterable[Value]) -> None:
    """At once, as a rewrite asks how many nodes read a value."""
    waiting = list(values)
    while waiting:
        node = value.producer() if (value := waiting.pop()) else None
        if node is not None and node.graph is not None and not any(map(is_used, node.outputs)):
            waiting += node.inputs
            node.graph.remove(node, safe=True)
