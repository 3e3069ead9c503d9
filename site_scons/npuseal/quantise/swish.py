"""Exporters write SiLU as x * Sigmoid(x). The vendor computes that in one table, and never rounds the Sigmoid."""

from npuseal.graph.model import Graph
from npuseal.graph.ops.activations import Swish
from npuseal.graph.passes.rewriter import Rewriter


def with_swishes(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        gates = (rewriter.producer(name, "Sigmoid") for name in node.inputs if node.op == "Mul")
        if gate := next((each for each in gates if each and {*node.inputs} == {*each.inputs, *each.outputs}), None):
            rewriter.add(Swish(), gate.inputs, node.outputs, node.name)
        else:
            rewriter.keep(node)
    return rewriter.finish()
