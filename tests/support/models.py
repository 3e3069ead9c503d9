"""ONNX models for tests: written node by node or from a graph, and run by ONNX Runtime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from npuseal import import_model
from npuseal.frontends.yaml.write import graph_folder_files, graph_of


class Net:
    def __init__(self, opset=19):
        self.opset, self.random = opset, np.random.default_rng(0)
        self.inputs, self.nodes, self.constants = [], [], []

    def input(self, name, shape, dtype="float32"):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.constant(np.float32(self.random.normal(0, np.prod(shape[1:] or 9) ** -0.5, shape)))

    def node(self, op, *inputs, name=None, **attributes):
        """An input that is not a name becomes a constant. The node's output has the node's name."""
        name = name or f"{op.lower()}{len(self.nodes)}"
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def qdq(self, x, scale=1 / 32, zero_point=128, dtype=np.uint8, name=None):
        quantisation = np.float32(scale), dtype(zero_point)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *quantisation), *quantisation, name=name)

    def model(self, *outputs):
        graph = helper.make_graph(self.nodes, "net", self.inputs, [], self.constants)
        opsets = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()], ir_version=9)
        inferred = {each.name: each for each in onnx.shape_inference.infer_shapes(model).graph.value_info}
        for name in outputs:
            is_known = name in inferred and inferred[name].type.tensor_type.HasField("shape")
            model.graph.output.append(inferred[name] if is_known else helper.make_tensor_value_info(name, 1, [None]))
        return model


def run(model, inputs):
    """Unfused, so that each node computes what ONNX specifies."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


AS_INPUTS = {
    "Clip": ("min", "max"),
    "Gather": ("indices",),
    "Pad": ("pads", "constant_value"),
    "Reshape": ("shape",),
    "Resize": ("roi", "scales", "sizes"),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Tile": ("repeats",),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), ("axes",)),
}


def add_operation(net, node, inputs, shape):
    """A graph's node as ONNX writes it. `shape` is its first input's."""
    attributes = {key: value for key, value in node.attributes.items() if value != []}
    if node.op == "GRUCell":
        zeros = np.zeros(3 * attributes["hidden_size"], np.float32)
        x, state, weights, recurrent, *biases = (net.node("Unsqueeze", each or zeros, [0]) for each in inputs)
        steps = net.node("GRU", x, weights, recurrent, net.node("Concat", *biases, axis=1), "", state, **attributes)
        return net.node("Squeeze", steps, [0, 1])
    if node.op == "Requantize":
        return net.node("Identity", *inputs)
    if node.op == "Swish":
        return net.node("Mul", *inputs, net.node("Sigmoid", *inputs))
    if node.op == "Split":
        names, sizes = [f"piece{number}" for number in range(len(node.outputs))], net.constant(attributes.pop("split"))
        net.nodes.append(helper.make_node("Split", [*inputs, sizes], names, **attributes))
        return names
    if node.op == "Gemm":
        attributes |= {key: float(attributes[key]) for key in ("alpha", "beta")}
    if node.op == "Resize":
        attributes["sizes"] = [*shape[:2], *attributes["sizes"]]
    settings = [
        np.array(attributes.pop(key), np.float32 if key in {"min", "max", "constant_value"} else np.int64)
        if key in attributes
        else ""
        for key in AS_INPUTS.get(node.op, ())
    ]
    return net.node(node.op, *inputs, *settings, **attributes)


def model_of(graph):
    """An 8-bit graph in QDQ form, from codes to codes; a float graph in float32."""
    net, reals = Net(opset=20), {}

    def convert(op, tensor, value, name=None):
        if tensor.is_float:
            return net.node("Identity", value, name=name)
        scales = np.float32(tensor.scales if tensor.axis is not None else tensor.scales[0])
        zero_points = np.full(scales.shape, tensor.zero_point, tensor.dtype)
        return net.node(op, value, scales, zero_points, name=name, axis=tensor.axis or 0)

    for tensor in graph.tensors:
        dtype = "float32" if tensor.is_float else tensor.dtype
        if tensor.is_constant:
            reals[tensor.name] = convert("DequantizeLinear", tensor, graph.constant(tensor).astype(dtype))
        elif tensor.name in graph.inputs:
            reals[tensor.name] = convert("DequantizeLinear", tensor, net.input(tensor.name, tensor.shape, dtype))
    for node in graph.nodes:
        outputs = graph.select(node.outputs)
        if node.op == "GRUCell":
            node = node.model_copy(update={"attributes": node.attributes | {"hidden_size": outputs[0].shape[1]}})  # noqa: PLW2901
        results = add_operation(net, node, [reals.get(name) for name in node.inputs], graph.operands(node)[0].shape)
        if node.op == "ArgMax":
            net.nodes[-1].output[:] = node.outputs
            continue
        for y, result in zip(outputs, [results] if isinstance(results, str) else results, strict=True):
            reals[y.name] = convert("DequantizeLinear", y, convert("QuantizeLinear", y, result, y.name))
    return net.model(*graph.outputs)


def imported(model, inputs=(), outputs=(), samples=None, **options):
    """An ONNX model or a file's bytes, as a build would read it back from its folder; and the notes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.tflite" if isinstance(model, bytes) else "m.onnx")
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        if samples:
            options.setdefault("method", "minmax")  # the search compiles, and has tests of its own
            np.savez(options.setdefault("calibrate", Path(folder, "data.npz")), **samples)
        found = import_model(path, "g", inputs=inputs, outputs=outputs, **options)
    return graph_of("g", graph_folder_files(found.graph)), found.notes


def around(build, shape=(1, 2, 7, 6), opset=19, **output):
    """A model from x to y, with Q and DQ around what `build` adds."""
    net = Net(opset)
    return net.model(net.qdq(build(net, net.qdq(net.input("x", shape))), name="y", **output))


def conv(net, x, dtype=np.uint8, **attributes):
    """Its weights are quantised in the model, as after quantisation-aware training."""
    weights = net.qdq(net.weights(3, 2, 3, 2), 1 / 128, 128 if dtype is np.uint8 else -2, dtype)
    return net.node("Conv", x, weights, **attributes)


def computed_shape(net, x):
    batch = net.node("Slice", net.node("Shape", x), [0], [1])
    return net.node("Reshape", x, net.node("Concat", batch, [-1], axis=0))


def small_cnn():
    """A float classifier as an exporter leaves it, and samples of its input."""
    net = Net(opset=13)
    x = net.input("image", ["batch", 3, 12, 12])
    x = net.node("Conv", x, net.weights(8, 3, 3, 3), net.weights(8), auto_pad="SAME_UPPER", name="stem")
    x = net.node("MaxPool", net.node("Relu", x), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=0, name="pooled")
    y = net.node("Conv", x, net.weights(8, 1, 3, 3), group=8, pads=[1] * 4)
    bounds = (net.node("Constant", value=numpy_helper.from_array(np.array(b, np.float32))) for b in (0, 6))
    x = net.node("Add", x, net.node("Clip", y, *bounds), name="block")
    x = net.node("Flatten", net.node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]))
    x = net.node("Gemm", x, net.weights(10, 72), net.weights(10), transB=1, alpha=1.0, name="logits")
    return net.model(x), np.float32(net.random.uniform(-1, 1, (24, 3, 12, 12)))
