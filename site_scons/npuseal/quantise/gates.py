"""Exporters write Swish and Mish as x times a gate. One table computes each, and never rounds the gate."""

from npuseal.graph.model import Graph
from npuseal.graph.ops.activations import Mish, Swish
from npuseal.graph.passes.rewriter import Rewriter

GATES = {("Sigmoid",): Swish, ("Tanh", "Softplus"): Mish}  # from the product backwards


def with_fused_gates(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        pairs = (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ()
        found = [(x, fused) for x, gate in pairs for ops, fused in GATES.items() if _origin(graph, gate, ops) == x]
        if found:
            rewriter.add(found[0][1](), [found[0][0]], node.outputs, node.name)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _origin(graph: Graph, name: str, ops: tuple[str, ...]) -> str | None:
    for op in ops:
        if (node := graph.producers.get(name)) is None or node.op != op:
            return None
        name = node.inputs[0]
    return name
