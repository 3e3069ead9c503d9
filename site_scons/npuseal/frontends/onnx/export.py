"""A graph as an ONNX model with a Q and a DQ around each node, for other tools to run or to show."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from npuseal.frontends.onnx.attributes import SCALARS, SETTINGS
from npuseal.frontends.onnx.values import DEQUANTISE, QUANTISE
from npuseal.graph.model import Array, Graph, Node, Tensor

OPSET = 21  # the first whose Q and DQ have 16 bits


def export(graph: Graph, floats: Collection[str]) -> ModelProto:
    """The inputs and outputs in `floats` are float32, and the others codes. float16 is written as float32."""
    model = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=graph.name)
    tape, reals, codes = ir.tape.Tape(model), {}, {}

    def constant(array: Array) -> ir.Value:
        return tape.initializer(ir.tensor(array), name=f"{graph.name}/constant{len(model.initializers)}")

    def converted(op_type: str, x: Tensor, value: ir.Value) -> ir.Value:
        if x.quantisation == "none":
            return tape.op("Cast", [value], {"to": ir.DataType.INT32 if x.is_index else ir.DataType.FLOAT})
        scales = np.ravel(x.resolution(x.span)).astype(np.float32).reshape(-1 if x.axis is not None else ())
        settings = constant(scales), constant(np.full(scales.shape, x.zero_point, x.dtype))
        return tape.op(op_type, [value, *settings], {"axis": x.axis or 0})

    def typed(x: Tensor, value: ir.Value) -> ir.Value:
        value.name, value.shape = x.name, ir.Shape(x.shape)
        value.dtype = ir.DataType.from_numpy(np.dtype("float32" if x.name in floats or x.is_float else x.dtype))
        return value

    for x in graph.select(graph.inputs):
        model.inputs.append(value := typed(x, ir.Value()))
        reals[x.name] = converted(DEQUANTISE, x, converted(QUANTISE, x, value) if x.name in floats else value)
    reals |= {x.name: converted(DEQUANTISE, x, constant(x.codes)) for x in graph.constants}
    for node in graph.nodes:
        op_type, settings, attributes = _spelling(graph, node)
        inputs = [*map(reals.get, node.inputs), *(None if each is None else constant(each) for each in settings)]
        inputs += [tape.op("Sigmoid", inputs)] if node.op == "Swish" else []
        results = tape.op_multi_out(op_type, inputs, attributes, num_outputs=len(node.outputs), name=node.name)
        for y, result in zip(graph.select(node.outputs), results, strict=True):
            codes[y.name] = converted(QUANTISE, y, result)
            reals[y.name] = converted(DEQUANTISE, y, codes[y.name])
    for y in graph.select(graph.outputs):
        model.outputs.append(typed(y, tape.op("Identity", [(reals if y.name in floats else codes)[y.name]])))
    return ir.to_proto(ir.Model(model, ir_version=10, producer_name="npuseal"))


def _spelling(graph: Graph, node: Node) -> tuple[str, list[Array | None], dict[str, Any]]:
    """ONNX's name for its operation, the attributes that are inputs there, and the others."""
    attributes = {key: value for key, value in node.attributes.items() if value != []}
    keys = {**SETTINGS, "Reshape": ("shape",), "Split": ("split",)}.get(node.op, ())
    if node.op == "Resize":
        attributes["sizes"] = graph.by_name[node.outputs[0]].shape
    if node.op == "Gemm":
        del attributes["alpha"], attributes["beta"]
    settings = [
        np.array(attributes.pop(key), np.float32 if key in SCALARS else np.int64) if key in attributes else None
        for key in keys
    ]
    return {"Requantize": "Identity", "Swish": "Mul"}.get(node.op, node.op), settings, attributes
