"""A TFLite file as an ONNX model that computes the same: QDQ where it is quantised, plain float32 elsewhere.

Each TFLite tensor X is the ONNX tensor X, with the same type and layout. Convolutions and pools are wrapped in
Transposes, which a graph pass cancels. An operator that has no translation becomes a node in the domain "tflite",
so that an importer can list every refusal, or take a part of the model that has none.
"""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from npuseal.frontends.onnx.source import STATE
from npuseal.frontends.onnx.values import OPERATOR, UNTRANSLATED
from npuseal.frontends.tflite.builder import OPSET, Builder, UnsupportedError
from npuseal.frontends.tflite.composites import COMPOSITES
from npuseal.frontends.tflite.indices import INDEX_OPERATORS
from npuseal.frontends.tflite.model import NUMPY_TYPES, Model, Operator, Tensor
from npuseal.frontends.tflite.operators import CUSTOM_OPERATORS, OPERATORS
from npuseal.frontends.tflite.state import State

Translation = Callable[[Builder, Operator], None]


def translate(model: Model) -> ModelProto:
    """Leaves out the operators that the outputs do not need.

    An unsupported operator raises nothing: its node is in the domain UNTRANSLATED, with the reason in its doc_string
    unless the operator is unknown.
    """
    builder, state = Builder(model.tensors), State()
    known = (
        OPERATORS
        | COMPOSITES
        | INDEX_OPERATORS
        | {
            "CALL_ONCE": state.call_once,
            "VAR_HANDLE": state.handle,
            "READ_VARIABLE": state.read,
            "ASSIGN_VARIABLE": state.assign,
            "UNIDIRECTIONAL_SEQUENCE_LSTM": state.lstm,
        }
    )
    translations = [_nodes_of(builder, each, CUSTOM_OPERATORS if each.is_custom else known) for each in model.operators]
    for operator, nodes in zip(model.operators, translations, strict=True):
        for node in nodes:
            name = operator.outputs[0].name if operator.outputs else node.name
            node.metadata_props.add(key=OPERATOR, value=f"{operator.kind.replace(' ', '_')} {name}")
    pairs = {}
    for variable, first in state.first.items():
        with contextlib.suppress(UnsupportedError):  # then it is an input like any other, and nothing carries it
            pairs[first] = state.finish(builder, variable)
            translations.append(builder.nodes)
    outputs = [*model.outputs, *pairs.values()]
    needed = {tensor.name for tensor in outputs}
    kept = []
    for nodes in reversed(translations):
        if any(name in needed for node in nodes for name in node.output):
            kept.append(nodes)
            needed.update(name for node in nodes for name in node.input)
    nodes = [node for each in reversed(kept) for node in each]
    inner = {name for node in nodes for name in node.output} - {tensor.name for tensor in outputs}
    graph = helper.make_graph(
        nodes,
        "main",
        inputs=[_value_info(tensor) for tensor in (*model.inputs, *state.first.values())],
        outputs=[_value_info(tensor) for tensor in outputs],
        initializer=[numpy_helper.from_array(data, name) for name, data in builder.constants.items() if name in needed],
        value_info=[_value_info(tensor) for tensor in model.tensors if tensor.name in inner],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    if any(node.domain == UNTRANSLATED for node in nodes):
        opsets.append(helper.make_opsetid(UNTRANSLATED, 1))
    result = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="npuseal")
    for x, y in pairs.items():
        result.metadata_props.add(key=STATE + x.name, value=y.name)
    return result


def _nodes_of(builder: Builder, operator: Operator, known: Mapping[str, Translation]) -> list[NodeProto]:
    if not operator.outputs and operator.kind not in {"CALL_ONCE", "ASSIGN_VARIABLE"}:
        return []
    if operator.kind not in known:
        return [_untranslated(operator, "it is a custom operator" if operator.is_custom else "")]
    builder.start(operator.outputs[0].name if operator.outputs else "")
    try:
        known[operator.kind](builder, operator)
    except UnsupportedError as error:
        return [_untranslated(operator, str(error))]
    return builder.nodes


def _untranslated(operator: Operator, reason: str) -> NodeProto:
    """It reads and writes codes, as the operator does. An input that has no value in ONNX is omitted."""
    given = (each and not (each.unreadable or 0 in each.shape or each.dtype == "resource") for each in operator.inputs)
    inputs = [each.name if each and is_given else "" for each, is_given in zip(operator.inputs, given, strict=True)]
    outputs = [tensor.name for tensor in operator.outputs]
    return helper.make_node(operator.kind, inputs, outputs, next(iter(outputs), ""), reason, UNTRANSLATED)


def _value_info(tensor: Tensor) -> ValueInfoProto:
    is_number = tensor.dtype in NUMPY_TYPES
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)) if is_number else TensorProto.STRING
    return helper.make_tensor_value_info(tensor.name, dtype, tensor.shape)
