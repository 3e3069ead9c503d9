"""Turn a rendered definition into a graph, refusing every mistake before vendor code can see it."""

import contextlib
import graphlib

import numpy as np

from npuseal.errors import InputError, unknown
from npuseal.frontends.yaml.document import Document, Location
from npuseal.frontends.yaml.render import Reader, Rendered
from npuseal.graph.arrays import parse_npy
from npuseal.graph.definition import ConstantDefinition, ContractDefinition, FieldError, GraphDefinition, NodeDefinition
from npuseal.graph.model import WEIGHT_ALIGNMENT, Array, Graph, Node, Tensor
from npuseal.graph.ops import OPERATIONS
from npuseal.schema import validate


def parse_graph(name: str, rendered: Rendered, read: Reader) -> Graph:
    """`read` gives the files that the definition names."""
    document = Document(rendered)
    data = document.data
    if isinstance(data, dict) and "nodes" not in data and isinstance(data.get("outputs"), dict):
        return _contract(name, document)
    return _Parser(document, read).graph(name)


def _contract(graph_name: str, document: Document) -> Graph:
    definition = document.validate(ContractDefinition, document.data)
    tensors: dict[str, Tensor] = {}
    for side, ports in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, port in ports.items():
            if name in tensors:
                raise document.error((side, name), "a tensor of this name is already defined", "Rename one of them.")
            with document.at(side, name):
                tensors[name] = port.resolve(name, port.shape)
    fields = {
        "name": graph_name,
        "tensors": tuple(tensors.values()),
        "nodes": (),
        "inputs": tuple(definition.inputs),
        "outputs": tuple(definition.outputs),
        "tolerance": definition.tolerance,
        "pins": definition.pins,
    }
    return validate(Graph, fields, f"graphs/{graph_name}")


class _Parser:
    def __init__(self, document: Document, read: Reader) -> None:
        self.document, self.read = document, read
        self.definition = document.validate(GraphDefinition, document.data)
        self.tensors: dict[str, Tensor] = {}
        self.weights = bytearray()

    def graph(self, graph_name: str) -> Graph:
        definition = self.definition
        self.check_names()
        for name, tensor in definition.inputs.items():
            with self.document.at("inputs", name):
                self.tensors[name] = tensor.resolve(name, tensor.shape)
        for name, constant in definition.constants.items():
            with self.document.at("constants", name):
                self.add_constant(name, constant)
        nodes = [self.add_node(index, definition.nodes[index]) for index in self.node_order()]
        fields = {
            "name": graph_name,
            "tensors": tuple(self.tensors.values()),
            "nodes": nodes,
            "inputs": tuple(definition.inputs),
            "outputs": definition.outputs,
            "tolerance": definition.tolerance,
            "pins": definition.pins,
            "weights": bytes(self.weights),
        }
        return validate(Graph, fields, f"graphs/{graph_name}")

    def check_names(self) -> None:
        """Every tensor is defined once and used."""
        definition, error = self.definition, self.document.error
        places: list[Location] = [
            *(("inputs", name) for name in definition.inputs),
            *(("constants", name) for name in definition.constants),
            *(("nodes", i, "outputs", name) for i, node in enumerate(definition.nodes) for name in node.outputs),
        ]
        defined: dict[str, Location] = {}
        for place in places:
            if defined.setdefault(str(place[-1]), place) != place:
                raise error(place, "a tensor of this name is already defined", "Rename one of them.")
        uses: list[tuple[Location, str]] = [
            *((("nodes", i, "inputs"), name) for i, node in enumerate(definition.nodes) for name in node.inputs),
            *((("outputs",), name) for name in definition.outputs),
        ]
        for place, name in uses:
            if name not in defined:
                mistake = unknown("tensor", name, defined)
                raise error(place, mistake.message, mistake.hint)
        for name in definition.outputs:
            if defined[name][0] != "nodes" or definition.outputs.count(name) > 1:
                raise error(("outputs",), f"expected each to be a node's output, listed once, found {name!r}")
        used = {name for _, name in uses}
        for name, place in defined.items():
            if name not in used:
                raise error(place, "nothing uses this tensor", "Remove it, or give it to a node or to `outputs`.")

    def node_order(self) -> list[int]:
        nodes = self.definition.nodes
        producers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
        needs = {i: [producers[name] for name in node.inputs if name in producers] for i, node in enumerate(nodes)}
        if all(maker < index for index, some in needs.items() for maker in some):
            return list(needs)
        try:
            return list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as cycle:
            path = " -> ".join(next(iter(nodes[index].outputs)) for index in cycle.args[1])
            hint = "Carry state from frame to frame as an input and an output."
            raise self.document.error(("nodes", cycle.args[1][0]), f"a cycle: {path}", hint) from None

    def add_constant(self, name: str, constant: ConstantDefinition) -> None:
        array = self.constant_array(constant)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise FieldError("file", "expected finite numbers, found NaN or infinity")
        self.weights += bytes(-len(self.weights) % WEIGHT_ALIGNMENT)
        typed = constant.model_copy(update={"dtype": array.dtype.name})
        self.tensors[name] = typed.resolve(name, array.shape, constant.axis, len(self.weights))
        self.weights += array.tobytes()

    def constant_array(self, constant: ConstantDefinition) -> Array:
        is_typed = "dtype" in constant.model_fields_set
        if constant.file is not None and constant.values is None:
            try:
                array = parse_npy(self.read(constant.file), constant.file)
            except InputError as error:
                raise FieldError("file", error.message, error.hint) from None
            allowed = [constant.dtype] if is_typed else ["uint8", "int8", "int32", "float16", "float32"]
            if array.dtype.name not in allowed:
                found = f"expected {' or '.join(allowed)}, but {constant.file} holds {array.dtype}"
                raise FieldError("file", found, "Save the codes in that type; no type is changed silently.")
            return array
        if constant.file is not None or constant.values is None or not is_typed:
            raise FieldError("file", "expected either `file`, or `values` with a `dtype`")
        with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
            written = np.array(constant.values)
            array = written.astype(constant.dtype)
            if written.size and written.dtype.kind in "iuf" and (array.dtype.kind == "f" or (array == written).all()):
                return array
        raise FieldError("values", f"expected a rectangular list of {constant.dtype} values")

    def add_node(self, index: int, node: NodeDefinition) -> Node:
        if node.op not in OPERATIONS:
            mistake = unknown("operation", node.op, OPERATIONS)
            raise self.document.error(("nodes", index, "op"), mistake.message, mistake.hint)
        label = node.name or next(iter(node.outputs), node.op)
        subject = f"{node.op} {label!r}: "
        operation = self.document.validate(OPERATIONS[node.op], node.attributes, ("nodes", index, "attributes"))
        inputs = [self.tensors[name] for name in node.inputs]
        with self.document.at("nodes", index, subject=subject):
            if len(inputs) not in operation.arity:
                raise FieldError("inputs", f"expected {operation.takes}, found {len(inputs)} inputs")
            if len(node.outputs) != 1:
                raise FieldError("outputs", f"expected one output, found {len(node.outputs)}")
            if all(tensor.is_constant for tensor in inputs):
                raise FieldError("inputs", "every input is a constant", "Store the result as a constant.")
            shape = operation.shape(inputs)
        ((name, output),) = node.outputs.items()
        with self.document.at("nodes", index, "outputs", name, subject=subject):
            self.tensors[name] = output.resolve(name, shape)
        with self.document.at("nodes", index, subject=subject):
            operation.check_types(inputs, self.tensors[name])
        attributes = operation.model_dump(mode="json", by_alias=True)
        return Node(name=label, op=node.op, inputs=node.inputs, outputs=(name,), attributes=attributes)
