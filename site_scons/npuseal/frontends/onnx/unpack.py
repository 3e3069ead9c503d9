"""Exporters pack several states into one tensor, such as an LSTM's h and c. With one scale, the smaller is lost."""

import numpy as np
from onnx import NodeProto, TypeProto, helper
from onnx.reference import ReferenceEvaluator

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import RESHAPES, kind
from npuseal.frontends.onnx.runner import nodes_for
from npuseal.frontends.onnx.source import OPSET, STATE, OnnxModel
from npuseal.graph.model import Array

PACKING = {*RESHAPES, "Transpose", "Slice", "Split", "Gather", "Concat"}


def unpack_state(source: OnnxModel) -> OnnxModel:
    """Where the input is only cut into the parts that the output is joined from, each part becomes a pair."""
    for x, y in dict(source.state).items():
        if len(pairs := _parts(source, x, y)) > 1:
            source = _with_parts(source, x, y, pairs)
    return source


def _parts(source: OnnxModel, x: str, y: str) -> dict[str, str]:
    """For each tensor that is cut from `x`, the one that was put in its place in `y`. It follows numbered elements."""
    parts, numbers, total = _put_into(source, y), {}, 0
    for name in parts:
        numbers[name] = total + np.arange(np.prod(shape := source.shape(name) or (0,))).reshape(shape)
        total += numbers[name].size
    origins = {each.tobytes(): name for name, each in numbers.items()}
    if (packed := _moved(source, nodes_for(source, [y], parts), numbers).get(y)) is None:
        return {}
    cut = _moved(source, source.nodes, {x: packed})
    used = [name for name in cut if any(node.output[0] not in cut for node in source.readers[name])]
    pairs = {name: origins.get(cut[name].tobytes(), "") for name in used}
    return pairs if all(pairs.values()) and cut.keys().isdisjoint(source.outputs) else {}


def _put_into(source: OnnxModel, name: str) -> list[str]:
    parts, names = [], [name]
    for each in names:
        if (node := source.producers.get(each)) is not None and kind(node) in PACKING:
            names += (new for new in _data(node) if new not in names)
        else:
            parts.append(each)
    return parts


def _data(node: NodeProto) -> list[str]:
    return list(node.input if kind(node) == "Concat" else node.input[:1])


def _moved(source: OnnxModel, nodes: list[NodeProto], numbers: dict[str, Array]) -> dict[str, Array]:
    known = dict(source.constants) | numbers
    moved = dict(numbers)
    for node in nodes:
        if kind(node) in PACKING and all(n in moved for n in _data(node)) and all(n in known for n in node.input if n):
            results = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, {n: known[n] for n in node.input if n})
            made = dict(zip(node.output, map(np.asarray, results), strict=False))
            moved |= made
            known |= made
    return moved


def _with_parts(source: OnnxModel, x: str, y: str, pairs: dict[str, str]) -> OnnxModel:
    editor, state = Editor(source.model), {old: new for old, new in source.state.items() if old != x}
    inputs = {name: editor.name(f"{x}/{number}") for number, name in enumerate(pairs)}
    editor.types |= {new: TypeProto(tensor_type=source.types[old]) for old, new in inputs.items()}
    for old, new in inputs.items():
        editor.add("Identity", new, out=old)
    for node in nodes_for(source, [*(name for name in source.outputs if name != y), *pairs.values()], pairs):
        editor.write(node)
    for number, (old, new) in enumerate(inputs.items()):
        state[new] = editor.reshape(pairs[old], source.shape(old) or (), editor.name(f"{y}/{number}"))
    outputs = [*(name for name in source.outputs if name != y), *(state[name] for name in inputs.values())]
    model = editor.finish([*(name for name in source.inputs if name != x), *inputs.values()], outputs)
    helper.set_model_props(model, {STATE + old: new for old, new in state.items()})
    result = source.rewritten(model, [f"the state {x!r} is split into {len(pairs)}, each with a scale of its own"])
    result.state = state
    return result
