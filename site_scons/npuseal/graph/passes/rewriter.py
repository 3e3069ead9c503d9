"""The next version of a graph, written node by node in the old one's order."""

from collections.abc import Sequence

from npuseal.graph.model import OMITTED, Graph, Node, Tensor, UniqueNames
from npuseal.graph.ops.base import Operation


class Rewriter:
    """A pass may leave nodes and tensors that nothing needs: `finish` drops them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors = dict(graph.by_name)
        self._nodes: list[Node] = []
        self._producers: dict[str, Node] = {}
        self._aliases: dict[str, str] = {}
        self._heirs: dict[str, str] = {}
        self._tensor_names = UniqueNames(graph.by_name)
        self._node_names = UniqueNames({node.name for node in graph.nodes})

    def keep(self, node: Node) -> None:
        self._nodes.append(node)
        self._producers |= dict.fromkeys(node.outputs, node)

    def add(self, operation: Operation, inputs: Sequence[str], outputs: Sequence[str], name: str | None = None) -> None:
        """`name` is that of the node whose place it takes."""
        op, name = type(operation).__name__, name or self._node_names(outputs[0])
        self.keep(Node(name=name, op=op, inputs=tuple(inputs), outputs=tuple(outputs), attributes=operation.attributes))

    def define(self, like: Tensor, suffix: str, **changes: object) -> str:
        """A new tensor, named after `like`. If that one goes, the first to be named after it takes its name."""
        name = self._tensor_names(f"{like.name}/{suffix}")
        self._heirs.setdefault(like.name, name)
        self.tensors[name] = like.model_copy(update={"name": name, **changes})
        return name

    def producer(self, name: str, op: str) -> Node | None:
        """Among the new nodes, if it is such an operation."""
        while name not in self._producers and name in self._aliases:
            name = self._aliases[name]
        node = self._producers.get(name)
        return node if node and node.op == op else None

    def merge(self, result: str, source: str) -> bool:
        """Let one tensor stand for two of equal codes. It cannot be done if both are inputs or outputs."""
        source = self._resolved(source)
        if result not in self.graph.outputs:
            self._aliases[result] = source
        elif source in self.graph.inputs or source in self.graph.outputs:
            return False
        else:
            self._aliases[source] = result
        return True

    def finish(self) -> Graph:
        """The old graph itself, if nothing has changed."""
        graph, needed, nodes = self.graph, set(self.graph.outputs), []
        for node in reversed(self._nodes):
            inputs, outputs = (tuple(map(self._resolved, names)) for names in (node.inputs, node.outputs))
            if not needed.isdisjoint(outputs):
                needed.update(inputs, outputs)
                nodes.append(node.model_copy(update={"inputs": inputs, "outputs": outputs}))
        if (ordered := tuple(reversed(nodes))) == graph.nodes:
            return graph
        made = [name for node in ordered for name in node.outputs]
        given = [name for node in ordered for name in node.inputs if name != OMITTED and self.tensors[name].is_constant]
        names = dict.fromkeys([*graph.inputs, *given, *made])
        graph = graph.replace(nodes=ordered, tensors=tuple(self.tensors[name] for name in names))
        return graph.renamed({heir: name for name, heir in self._heirs.items() if name not in names})

    def _resolved(self, name: str) -> str:
        while name in self._aliases:
            name = self._aliases[name]
        return name
