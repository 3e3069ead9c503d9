"""Turn a rendered definition into a graph, and each broken rule into a message with its file and line."""

import contextlib
import graphlib

import numpy as np

from npuseal.conformance.results import Source
from npuseal.data.arrays import parse_npy
from npuseal.errors import InputError
from npuseal.frontends.yaml.definition import ConstantDefinition, ContractDefinition, GraphDefinition
from npuseal.frontends.yaml.document import Document
from npuseal.frontends.yaml.render import Reader, Rendered
from npuseal.graph.builder import GraphBuilder
from npuseal.graph.errors import FieldError, within
from npuseal.graph.model import Array, Graph, Shape, Tensor
from npuseal.graph.validate import validate
from npuseal.schema import parse_json
from npuseal.schema import validate as validate_fields


def parse_graph(name: str, rendered: Rendered, read: Reader) -> Graph:
    """`read` gives the files that the definition names."""
    document = Document(rendered)
    data, order = document.data, []
    try:
        if isinstance(data, dict) and "nodes" not in data and isinstance(data.get("outputs"), dict):
            return _contract(name, document.validate(ContractDefinition, data))
        definition = document.validate(GraphDefinition, data)
        order = _node_order(definition)
        return _graph(name, definition, order, read)
    except FieldError as error:
        section, *rest = error.location
        if section == "nodes" and order:  # the builder counts nodes in the order in which it got them
            rest[0] = order[int(rest[0])]
        raise document.error((section, *rest), error.reason, error.hint) from None


def _contract(graph_name: str, definition: ContractDefinition) -> Graph:
    tensors: dict[str, Tensor] = {}
    for side, ports in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, port in ports.items():
            with within(side, name):
                port.check_quantisation()
            tensors.setdefault(name, Tensor(name=name, shape=port.shape, **dict(port.encoding())))
    fields = {
        "name": graph_name,
        "tensors": tuple(tensors.values()),
        "nodes": (),
        "inputs": tuple(definition.inputs),
        "outputs": tuple(definition.outputs),
        "state": tuple(definition.state.items()),
        "tolerance": definition.tolerance,
        "pins": definition.pins,
    }
    validate(graph := validate_fields(Graph, fields, f"graphs/{graph_name}"))
    return graph


def _graph(graph_name: str, definition: GraphDefinition, order: list[int], read: Reader) -> Graph:
    builder = GraphBuilder(graph_name)
    for name, tensor in definition.inputs.items():
        builder.input(name, tensor.shape, tensor.encoding())
    for name, constant in definition.constants.items():
        with within("constants", name):
            codes = _constant_codes(constant, read)
            _require_shape(constant.shape, codes.shape)
        axis = constant.axis + codes.ndim if constant.axis and -codes.ndim <= constant.axis < 0 else constant.axis
        builder.constant(name, codes, constant.encoding(dtype=codes.dtype.name, axis=axis))
    for place, node in enumerate(definition.nodes[index] for index in order):
        encodings = {name: output.encoding() for name, output in node.outputs.items()}
        for result in builder.node(node.op, node.inputs, encodings, node.attributes, node.name):
            with within("nodes", place, "outputs", result.name, subject=f"{node.op} {node.name or result.name!r}: "):
                _require_shape(node.outputs[result.name].shape, result.shape)
    graph = builder.build(
        definition.outputs, state=definition.state, tolerance=definition.tolerance, pins=definition.pins
    )
    source = _source(definition.source, read, graph) if definition.source else None
    return graph.replace(per_channel=definition.per_channel, warnings=definition.warnings, source=source)


def _source(file: str, read: Reader, graph: Graph) -> Source:
    try:
        source = parse_json(Source, read(file), file)
    except InputError as error:
        raise FieldError("source", error.message, "Import the model again, or delete this line.") from None
    return source if source.graph in {graph.digest, None} else source.after_editing()


def _require_shape(written: Shape | None, actual: Shape) -> None:
    if written not in {None, actual}:
        raise FieldError("shape", f"expected {list(actual)}, found {list(written or ())}")


def _node_order(definition: GraphDefinition) -> list[int]:
    """A file may list its nodes in any order."""
    nodes, given = definition.nodes, {*definition.inputs, *definition.constants}
    producers = {name: i for i, node in reversed(list(enumerate(nodes))) for name in node.outputs if name not in given}
    needs = {i: [producers[name] for name in node.inputs if name in producers] for i, node in enumerate(nodes)}
    if all(producer < index for index, some in needs.items() for producer in some):
        return list(needs)
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as cycle:
        path = " -> ".join(next(iter(nodes[index].outputs)) for index in cycle.args[1])
        hint = "Carry state from frame to frame as an input and an output."
        raise FieldError(("nodes", cycle.args[1][0]), f"a cycle: {path}", hint) from None


def _constant_codes(constant: ConstantDefinition, read: Reader) -> Array:
    is_typed = "dtype" in constant.model_fields_set
    if constant.file is not None and constant.values is None:
        try:
            array = parse_npy(read(constant.file), constant.file)
        except InputError as error:
            raise FieldError("file", error.message, error.hint) from None
        allowed = [constant.dtype] if is_typed else ["uint8", "int8", "int16", "int32", "float16", "float32"]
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
