"""Write out each WHILE of a fixed length, which is what Keras 3 makes of a GRU or an LSTM."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npuseal.frontends.tflite import litert
from npuseal.frontends.tflite.model import Model, Operator
from npuseal.frontends.tflite.reader import MAX_ENTRIES, read
from npuseal.frontends.tflite.resolve import made_up
from npuseal.graph.model import Shape


def unrolled(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """Its tensors keep their names. A loop whose length depends on the data stays."""
    if all(each.kind != "WHILE" for each in model.operators):
        return model
    file = litert.unpacked(model)
    graph, operators = file.subgraphs[model.index], list[Any]()
    for raw, operator in zip(graph.operators, model.operators, strict=True):
        if operator.kind != "WHILE":
            operators.append(raw)
            continue
        condition, body = (
            file.subgraphs[i] for i in (raw.builtinOptions.condSubgraphIndex, raw.builtinOptions.bodySubgraphIndex)
        )
        rounds = _rounds(file, model, shapes, operator, condition, body)
        carried = list(raw.inputs)
        for number in range(rounds):
            results = raw.outputs if number == rounds - 1 else ()
            carried = _inline(graph, body, carried, results, f"{operator.outputs[0].name}/{number}/", operators)
        operators += [raw] * (not rounds)
        # A result that the body only passes on has no operator of its own.
        same = {old: new for old, new in zip(raw.outputs, carried, strict=True) if rounds}
        for later in graph.operators:
            later.inputs = [same.get(each, each) for each in later.inputs]
        graph.outputs = [same.get(each, each) for each in graph.outputs]
    graph.operators = operators
    return read(litert.packed(file), model.source)


def _rounds(file: Any, model: Model, shapes: Mapping[str, Shape], loop: Operator, condition: Any, body: Any) -> int:  # noqa: ANN401
    """0 unless its condition reads only counters, which start at a constant. LiteRT tells how far they get."""
    tested = [i for i, x in enumerate(condition.inputs) if any(x in each.inputs for each in condition.operators)]
    steps = {}
    for index in tested:
        for each in (
            op for op in body.operators if body.outputs[index] in op.outputs and body.inputs[index] in op.inputs
        ):
            is_sum = file.operatorCodes[each.opcodeIndex].deprecatedBuiltinCode == schema.BuiltinOperator.ADD
            constants = [file.buffers[body.tensors[x].buffer].data for x in each.inputs if x != body.inputs[index]]
            if is_sum and constants and constants[0] is not None and bytes(constants[0]) == np.int32(1).tobytes():
                steps[index] = loop.inputs[index]
    starts = [steps.get(index) for index in tested]
    if not starts or any(each is None or each.data is None for each in starts):
        return 0
    counter, frame = loop.outputs[tested[0]], {x.name: made_up(x, shapes[x.name]) for x in model.inputs}
    (values,) = litert.run(model, model.inputs, [counter], [frame])
    rounds = int((values[counter.name] - starts[0].data).item())  # type: ignore[union-attr]
    return rounds if rounds * len(body.tensors) < MAX_ENTRIES else 0


def _inline(graph: Any, body: Any, carried: list[int], results: Any, prefix: str, operators: list[Any]) -> list[int]:  # noqa: ANN401
    """Add one round, which writes any `results`. Returns what it carries on."""
    indexes = {-1: -1, **dict(zip(body.outputs, results, strict=False)), **dict(zip(body.inputs, carried, strict=True))}
    for index, tensor in enumerate(body.tensors):
        if index not in indexes:
            indexes[index] = len(graph.tensors)
            graph.tensors.append(copy.copy(tensor))
            graph.tensors[-1].name = prefix.encode() + (tensor.name or b"")
    for each in map(copy.copy, body.operators):
        each.inputs, each.outputs = [indexes[x] for x in each.inputs], [indexes[y] for y in each.outputs]
        operators.append(each)
    return [indexes[each] for each in body.outputs]
