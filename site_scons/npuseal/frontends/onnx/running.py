"""Run an ONNX model, or a part of it, in ONNX Runtime, and see any of its values."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Fused kernels round differently, from one processor to the next and wherever a model is cut.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy works between the runs
    options.log_severity_level = 4  # it raises what it would log
    return options


def session_of(
    model: onnx.ModelProto, inputs: Mapping[str, str], outputs: Sequence[str]
) -> onnxruntime.InferenceSession:
    """`inputs` has their types."""
    part = _cut(model, inputs, outputs)
    return onnxruntime.InferenceSession(part.SerializeToString(), session_options(), ["CPUExecutionProvider"])


def _without_saturation(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> onnx.NodeProto:
    """On a processor without VNNI, ONNX Runtime's products of uint8 and int8 saturate. Those of two uint8s do not."""
    if node.op_type not in {"QLinearConv", "QLinearMatMul", "QGemm"} or not constants.keys() >= {*node.input[2:6]}:
        return node
    if [constants[name].data_type for name in node.input[2:4]] != [onnx.TensorProto.UINT8, onnx.TensorProto.INT8]:
        return node
    node = copy.deepcopy(node)
    for index in (3, 5):  # the weights and their zero point
        codes = onnx.numpy_helper.to_array(constants[node.input[index]]).view(np.uint8) ^ np.uint8(128)
        node.input[index] += "/npuseal.uint8"
        constants[node.input[index]] = onnx.numpy_helper.from_array(np.asarray(codes), node.input[index])
    return node


def _cut(model: onnx.ModelProto, inputs: Mapping[str, str], outputs: Sequence[str]) -> onnx.ModelProto:
    """Keep only the nodes that `outputs` need, as the rest may be impossible to run. `inputs` has their types."""

    def reads(node: onnx.NodeProto) -> list[str]:
        return [*node.input, *(name for each in node.attribute for inner in each.g.node for name in reads(inner))]

    needed, nodes, whole = {*inputs, *outputs}, [], model.graph
    for node in reversed(whole.node):
        if any(name in needed and name not in inputs for name in node.output):
            needed.update(reads(node))
            nodes.append(node)
    constants = {each.name: each for each in whole.initializer if each.name in needed}
    nodes = [_without_saturation(node, constants) for node in nodes]
    types = {x: onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for x, dtype in inputs.items()}
    types |= {x.name: x.type.tensor_type.elem_type for x in whole.input if x.name in needed and x.name not in constants}
    fed = [onnx.helper.make_tensor_value_info(x, dtype, None) for x, dtype in types.items()]
    graph = onnx.helper.make_graph(
        nodes[::-1], "part", fed, [onnx.ValueInfoProto(name=y) for y in outputs], [*constants.values()]
    )
    versions = {"opset_imports": model.opset_import, "ir_version": min(max(model.ir_version, 4), 11)}
    return onnx.helper.make_model(graph, functions=model.functions, **versions)
