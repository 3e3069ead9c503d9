"""Find a sealed graph's tensors in a model, which may be the one that it was built from or its float original."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from npuseal.conformance.original import Original
from npuseal.errors import InputError
from npuseal.frontends.models import read_model
from npuseal.frontends.onnx.convert import origin, tensor_of
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.onnx.values import UNTRANSLATED, dtype_of, kind, reads_of
from npuseal.graph.errors import FieldError
from npuseal.graph.model import Graph, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.state import stream_view

SAME_MODEL = "Give the model that the bundle was built from, or its float original."


def original_of(path: Path, graph: Graph, inner: Iterable[str]) -> tuple[Original, dict[str, str]]:
    """The model, and its name for each of the graph's inputs and outputs, and for those of `inner` that it has."""
    view, shapes = stream_view(graph), {x.name: x.shape for x in graph.select(graph.inputs)}
    kept = graph.inputs + graph.outputs
    stream = graph.source.stream if graph.source else ""
    file = read_model(
        path, None, kept, lambda given: {x: shapes[x] for x in given if x in shapes and None in given[x]}, stream
    )
    source = file.source
    for side, some in (("input", view.inputs), ("output", view.outputs)):
        for x in (x for x in graph.select(some) if x.name not in source.values or source.shape(x.name) != x.shape):
            found = ", ".join(f"{name!r} {list(source.shape(name) or '?')}" for name in getattr(source, f"{side}s"))
            expected = f"the bundle's {side} {x.name!r} {list(x.shape)}"
            raise InputError(f"{path}: expected {expected}, found the {side}s {found}", SAME_MODEL)
    # Calibration may have split one pair of state into several, which it numbers.
    pairs = (pair if pair[0] in source.values else [name.rpartition("/")[0] for name in pair] for pair in graph.state)
    source.add_state({x: y for x, y in pairs if x in source.inputs and x not in source.state})
    nodes = source.nodes_for(view.outputs, view.inputs)
    for node in (each for each in nodes if each.domain == UNTRANSLATED):
        raise InputError(f"{path}: npuseal cannot run its {node.op_type}", SAME_MODEL)
    read = {name for node in nodes for name in reads_of(node)}
    inputs = (*view.inputs, *(x for x in source.state if x in read))
    if more := [x for x in source.inputs if x in read and x not in inputs]:
        raise InputError(f"{path}: it also needs the inputs {more}, which the bundle lacks", SAME_MODEL)
    names, tensors = {}, {}
    for name in (*inputs, *view.outputs):
        try:
            names[name], tensors[name] = name, _tensor(source.value(name))
        except FieldError as error:
            raise InputError(f"{path}: {name!r}: {error.reason}", SAME_MODEL) from None
    for name in (each for each in inner if each not in names):
        with contextlib.suppress(FieldError):
            if value := _inner(source, graph, name):
                names[name], tensors[str(value.name)] = str(value.name), _tensor(value)
    state = tuple((x, y) for x, y in source.state.items() if x in inputs)
    theirs = view.replace(tensors=tuple(tensors.values()), nodes=(), inputs=inputs, state=state)
    return Original(file, theirs), names


def _tensor(value: ir.Value) -> Tensor:
    if (tensor := tensor_of(value)).is_float and dtype_of(value) != "float32":
        raise FieldError("", f"expected floats, or codes with a scale, found {dtype_of(value)} without one")
    return tensor.model_copy(update={"name": value.name})


def _inner(source: OnnxModel, graph: Graph, name: str) -> ir.Value | None:
    if name not in source.values or sorted(source.shape(name) or ()) != sorted(graph.by_name[name].shape):
        return None
    readers = origin(value := source.values[name]).consumers()
    if len(readers) != 1 or kind(readers[0]) not in {"Relu", "Clip"}:
        return value
    # The graph's tensor has the range of the clamp's result. If that did all the work, it is that result.
    return None if any(operation_of(node).is_clamp for node in graph.consumers[name]) else readers[0].outputs[0]
