"""peer.py [MODEL.tflite]: what a user of acuitylite runs for an NBG, by default Erf's. It needs the peer's Python."""

import sys
from pathlib import Path

from acuitylib.interface.exporter import OvxlibExporter
from acuitylib.interface.importer import OnnxLoader, TFLiteLoader


def erf() -> object:
    import onnx
    from onnx import TensorProto, helper

    constants = [
        helper.make_tensor("step_in", TensorProto.FLOAT, [], [1 / 32]),
        helper.make_tensor("step_out", TensorProto.FLOAT, [], [1 / 128]),
        helper.make_tensor("zero", TensorProto.UINT8, [], [128]),
    ]
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "step_in", "zero"], ["real"]),
        helper.make_node("Erf", ["real"], ["erf"]),
        helper.make_node("QuantizeLinear", ["erf", "step_out", "zero"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.UINT8, [481]) for name in "xy")
    graph = helper.make_graph(nodes, "erf", [x], [y], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), "erf.onnx")

    return OnnxLoader(model="erf.onnx").load(
        inputs=["x"], input_size_list=[[481]], outputs=["y"], input_dtype_list=["uint8"]
    )


net = TFLiteLoader(model=sys.argv[1]).load() if sys.argv[1:] else erf()
OvxlibExporter(net).export("out/net", pack_nbg_only=True)
if not any(Path().rglob("*.nb")):
    raise SystemExit("the peer wrote no NBG")
