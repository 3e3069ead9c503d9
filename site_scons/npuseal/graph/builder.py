"""Make a graph a tensor and a node at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from npuseal.graph.errors import FieldError, within
from npuseal.graph.model import OMITTED, Array, Encoding, Graph, Node, Tensor, UniqueNames
from npuseal.graph.validate import Validator, infer_shapes, parse_operation
from npuseal.schema import validate


class GraphBuilder:
    """Builds a `Graph`, inferring each shape. A call that breaks a rule raises InputError, and changes nothing.

    Args:
        name: The graph's name.

    Example:
        builder = GraphBuilder("erf_mask")
        builder.input("x", [481], Encoding(dtype="uint8", scales=[1 / 32], zero_point=128))
        builder.node("Erf", ["x"], {"y": Encoding(dtype="uint8", scales=[1 / 128], zero_point=128)})
        graph = builder.build(["y"])

    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._inputs: list[str] = []
        self._validator = Validator()
        self._node_names = UniqueNames()

    def input(self, name: str, shape: Sequence[int], encoding: Encoding) -> Tensor:
        """Return a new input of this `name`, `shape` and `encoding`, which comes after those that there are."""
        self._validator.define("inputs", tensor := Tensor(name=name, shape=tuple(shape), **dict(encoding.encoding)))
        self._inputs.append(name)
        return tensor

    def constant(self, name: str, codes: Array, encoding: Encoding) -> Tensor:
        """Add a constant.

        Args:
            name: Any text that no other tensor has.
            codes: Its stored values, in the encoding's type: nothing is converted.
            encoding: What they stand for.

        Returns:
            The constant.

        Raises:
            InputError: The name is taken, or the codes do not fit the encoding.

        """
        if codes.dtype != encoding.dtype:
            raise FieldError(("constants", name), f"expected codes of {encoding.dtype}, found {codes.dtype}")
        tensor = Tensor(name=name, shape=codes.shape, **dict(encoding.encoding)).holding(codes)
        self._validator.define("constants", tensor)
        return tensor

    def node(
        self,
        op: str,
        inputs: Sequence[str | None],
        outputs: Mapping[str, Encoding],
        attributes: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> list[Tensor]:
        """Add a node.

        Args:
            op: The operation's name.
            inputs: Names of tensors that were added before. None leaves an optional input out.
            outputs: The name and encoding of each result, in order.
            attributes: The operation's settings.
            name: By default, that of its first output. If another node has it, a number is added: `conv#2`.

        Returns:
            Its outputs, with their shapes.

        Raises:
            InputError: An input is unknown, or the node breaks its operation's rules.

        """
        label, names = name or next(iter(outputs), op), [each or OMITTED for each in inputs]
        while names and names[-1] == OMITTED:
            names.pop()
        with within("nodes", len(self._validator.nodes)):
            operation, operands = parse_operation(op, attributes or {}), self._validator.operands(names)
            with within(subject=f"{op} {label!r}: "):
                shapes = infer_shapes(operation, operands, len(outputs))
        tensors = [
            Tensor(name=output, shape=shape, **dict(encoding.encoding))
            for (output, encoding), shape in zip(outputs.items(), shapes, strict=True)
        ]
        while label in self._validator.nodes:
            label = self._node_names(name or tensors[0].name)
        node = Node(name=label, op=op, inputs=tuple(names), outputs=tuple(outputs), attributes=operation.attributes)
        self._validator.add_node(node, tensors)
        return tensors

    def build(
        self,
        outputs: Sequence[str],
        *,
        state: Mapping[str, str] | None = None,
        tolerance: int = 0,
        pins: Mapping[str, str] | None = None,
    ) -> Graph:
        """Return the graph that ends in the tensors `outputs`.

        Args:
            outputs: Names of nodes' outputs, in the order in which a frame holds them.
            state: For an input's name, the output that feeds it in a stream's next frame.
            tolerance: As in `Graph`.
            pins: As in `Graph`.

        Returns:
            The graph, validated.

        Raises:
            InputError: An output is unknown, a tensor is unused, or a pair of state does not fit.

        """
        fields = {
            "name": self._name,
            "tensors": tuple(self._validator.tensors.values()),
            "nodes": tuple(self._validator.nodes.values()),
            "inputs": self._inputs,
            "outputs": outputs,
            "state": tuple((state or {}).items()),
            "tolerance": tolerance,
            "pins": pins or {},
        }
        graph = validate(Graph, fields, f"graphs/{self._name}")
        self._validator.finish(graph)
        return graph
