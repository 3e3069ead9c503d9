"""TFLite files for tests: written with LiteRT's own schema classes, and run by its interpreter."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

# The option tables whose names do not follow from the operator's.
TABLES = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), "Reducer"),
}
ENUMS = {"padding": schema.Padding, "fusedActivationFunction": schema.ActivationFunctionType}


@dataclass(frozen=True)
class Handle:
    index: int
    shape: tuple
    scale: object


class TfliteNet:
    """Tensors have the type `dtype` unless told otherwise. Zero points are given as for int8, and moved for uint8."""

    def __init__(self, dtype="int8"):
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.model = schema.ModelT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []

    def tensor(self, shape, scale=1 / 16, zero_point=-3, *, dtype=None, name=None, axis=0, data=None):
        dtype = dtype or self.dtype
        tensor = schema.TensorT()
        tensor.name = f"t{len(self.graph.tensors)}" if name is None else name
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.upper())
        if scale is not None and "int" in dtype:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).tolist()
            tensor.quantization.zeroPoint = [zero_point + 128 * (dtype == "uint8")] * np.size(scale)
            tensor.quantization.quantizedDimension = axis
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return Handle(len(self.graph.tensors) - 1, tuple(shape), scale)

    def input(self, shape, *quantisation, **more):
        tensor = self.tensor(shape, *quantisation, **more)
        self.graph.inputs.append(tensor.index)
        return tensor

    def constant(self, shape, *quantisation, dtype=None, **more):
        data = random_array(self.random, shape, dtype or self.dtype)
        return self.tensor(shape, *quantisation, dtype=dtype, data=data, **more)

    def weights(self, shape, axis=None):
        """With `axis`, int8 weights have a scale for each channel. Only uint8 weights are asymmetric."""
        is_per_channel = axis is not None and self.dtype == "int8"
        scale = self.random.uniform(1 / 1024, 1 / 256, shape[axis] if is_per_channel else None)
        return self.constant(shape, scale, -5 * (self.dtype == "uint8"), axis=axis or 0)

    def bias(self, size, x, weights):
        if self.dtype == "float32":
            return self.constant([size])
        codes = self.random.integers(-9000, 9000, size)
        return self.tensor([size], x.scale * weights.scale, 0, dtype="int32", data=codes)

    def op(self, kind, inputs, outputs, **options):
        """Returns `outputs`, a tensor or a list. An input may be None, or integers, which become a constant.

        Options have the schema's names, such as strideH=2 and padding="SAME". A `kind` unknown to it is custom.
        """
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = kind if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [self._index(each) for each in inputs]
        operator.outputs = [each.index for each in (outputs if isinstance(outputs, list) else [outputs])]
        if options:
            table = TABLES.get(kind, kind.title().replace("_", "")) + "Options"
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, table + "T")()
            for key, value in options.items():
                assert hasattr(operator.builtinOptions, key), key
                setattr(operator.builtinOptions, key, getattr(ENUMS[key], value) if key in ENUMS else value)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs

    def file(self, *outputs):
        self.graph.outputs = [each.index for each in outputs]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _index(self, value):
        if value is None:
            return -1
        if not isinstance(value, Handle):
            value = self.tensor(np.shape(value), None, dtype="int32", data=value)
        return value.index


def small_classifier(dtype="int8", axis=None):
    """A file with a convolution, a pool and a fully connected layer, and names as a converter writes them."""
    net = TfliteNet(dtype)
    x, filters = net.input((1, 6, 5, 3), name="serving_default_image:0"), net.weights((4, 3, 3, 3), axis)
    options = {"padding": "SAME", "strideH": 1, "strideW": 1, "fusedActivationFunction": "RELU"}
    y = net.tensor((1, 6, 5, 4), 1 / 20, -128, name="model/conv/Relu;model/conv/BiasAdd;" * 20)
    y = net.op("CONV_2D", [x, filters, net.bias(4, x, filters)], y, **options)
    options = {"padding": "VALID", "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    y, weights = net.op("MAX_POOL_2D", [y], net.tensor((1, 3, 2, 4), 1 / 20, -128), **options), net.weights((10, 24))
    logits = net.tensor((1, 10), 1 / 8, name="StatefulPartitionedCall:0")
    return net.file(net.op("FULLY_CONNECTED", [y, weights, net.bias(10, y, weights)], logits))


def random_array(random, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return np.asarray(random.normal(0, 2, shape), dtype)
    return np.asarray(random.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def _interpreter(data, kernels=OpResolverType.BUILTIN_REF, **options):
    """Only XNNPACK, the default, has MediaPipe's own operator."""
    kernels = OpResolverType.AUTO if b"Convolution2DTransposeBias" in data else kernels
    return Interpreter(model_content=data, experimental_op_resolver_type=kernels, **options)


def random_inputs(data, seed=0):
    """An array for each input of a TFLite file, by name."""
    random = np.random.default_rng(seed)
    details = _interpreter(data).get_input_details()
    return {each["name"]: random_array(random, each["shape"], each["dtype"]) for each in details}


def litert(data, inputs, *, every_tensor=False, **options):
    """What LiteRT's reference kernels make of `inputs`: the outputs in order, or every tensor by name."""
    interpreter = _interpreter(data, experimental_preserve_all_tensors=every_tensor, **options)
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.set_tensor(each["index"], inputs[each["name"]])
    interpreter.invoke()
    if every_tensor:
        # A variable's handle is an object, and reading it can crash LiteRT.
        named = [each for each in interpreter.get_tensor_details() if each["name"] and each["dtype"] is not np.object_]
        return {each["name"]: interpreter.get_tensor(each["index"]) for each in named if _has_data(interpreter, each)}
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def litert_stream(data, frames):
    """For a model with one input and one output. LiteRT carries its state."""
    interpreter, results = _interpreter(data), []
    interpreter.allocate_tensors()
    for frame in frames:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], frame)
        interpreter.invoke()
        results.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return np.stack(results)


def _has_data(interpreter, details):
    try:
        interpreter.get_tensor(details["index"])
    except ValueError:
        return False
    return True
