"""A translated TFLite file computes what LiteRT does, keeps what it cannot translate, and notices damage."""

import contextlib
import runpy
import sys
from functools import partial

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

from models import run
from npuseal.errors import BlockedError, InputError
from npuseal.frontends import tflite
from npuseal.frontends.onnx.values import UNTRANSLATED
from npuseal.frontends.tflite.operators import NCHW, OPERATORS
from npuseal.frontends.tflite.reader import read
from npuseal.frontends.tflite.resolve import resolve
from npuseal.frontends.tflite.translate import translate
from tflite_files import TfliteNet, litert, random_inputs

IMAGE = (1, 9, 8, 4)


def translated(data, *, is_resolved=False):
    file = read(data, "m.tflite")
    model = translate(resolve(file, {x.name: x.shape for x in file.inputs}) if is_resolved else file)
    onnx.checker.check_model(model, full_check=True)
    return model


def refusals(model):
    return [(node.op_type, node.doc_string) for node in model.graph.node if node.domain == UNTRANSLATED]


def assert_close(found, expected, codes=1):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype == np.float32:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    else:
        assert np.abs(found.astype(int) - expected).max() <= codes


def assert_agrees(data, **options):
    model, inputs = translated(data, **options), random_inputs(data)
    assert refusals(model) == []
    for found, expected in zip(run(model, inputs), litert(data, inputs), strict=True):
        assert len(np.unique(expected)) > min(expected.size // 4, 8), "the outputs are too alike to show a mistake"
        assert_close(found, expected)
    return model


def window(size, strides=(1, 1), padding="SAME", dilations=(1, 1)):
    """The output's height and width for IMAGE, and the options."""
    spans = [1 if padding == "SAME" else (n - 1) * d + 1 for n, d in zip(size, dilations, strict=True)]
    shape = [(n - span) // stride + 1 for n, span, stride in zip(IMAGE[1:3], spans, strides, strict=True)]
    options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
    if dilations != (1, 1):
        options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    return shape, options


def conv(net, x=None, groups=1, activation="NONE", axis=0, name=None, **geometry):
    x = x or net.input(IMAGE, name="x")
    weights, (shape, options) = net.weights((6, 3, 2, 4 // groups), axis), window((3, 2), **geometry)
    y = net.tensor((1, *shape, 6), 1 / 12, 5, name=name)
    return net.op("CONV_2D", [x, weights, net.bias(6, x, weights)], y, fusedActivationFunction=activation, **options)


def depthwise(net, multiplier=1, has_bias=True, **geometry):
    x, weights = net.input(IMAGE), net.weights((1, 3, 2, 4 * multiplier), 3)
    inputs = [x, weights, net.bias(4 * multiplier, x, weights)] if has_bias else [x, weights]
    shape, options = window((3, 2), **geometry)
    y = net.tensor((1, *shape, 4 * multiplier))
    return net.op("DEPTHWISE_CONV_2D", inputs, y, depthMultiplier=multiplier, **options)


def pool(net, kind, activation="NONE", **geometry):
    shape, options = window((3, 2), **geometry)
    options |= {"filterHeight": 3, "filterWidth": 2, "fusedActivationFunction": activation}
    return net.op(kind, [net.input(IMAGE)], net.tensor((1, *shape, 4)), **options)


def dense(net, shape=(3, 12), result=(3, 10), axis=None, has_bias=True, **options):
    x, weights = net.input(shape), net.weights((10, 12), axis)
    bias = net.bias(10, x, weights) if has_bias else None
    return net.op("FULLY_CONNECTED", [x, weights, bias], net.tensor(result, 1 / 12), **options)


def binary(net, kind, shape=IMAGE, is_constant=False, **options):
    other = (net.constant if is_constant else net.input)(shape, 1 / 40, 9)
    return net.op(kind, [other, net.input(IMAGE)], net.tensor(IMAGE, 1 / 9, 2), **options)


def simple(net, kind, result=IMAGE, settings=(), shape=IMAGE, quantisation=(), **options):
    return net.op(kind, [net.input(shape), *settings], net.tensor(result, *quantisation), **options)


def concatenation(net):
    scale = 1 / 16 if net.dtype == "int8" else 1 / 20  # only uint8 can be rescaled here
    parts = [net.input(IMAGE), net.constant((1, 9, 2, 4), scale), net.input((1, 9, 1, 4))]
    return net.op("CONCATENATION", parts, net.tensor((1, 9, 11, 4)), axis=-2)


def split(net):
    return net.op("SPLIT", [-1, net.input(IMAGE)], [net.tensor((1, 9, 8, 2)) for _ in range(2)], numSplits=2)


def split_v(net):
    parts = [net.tensor((1, size, 8, 4)) for size in (2, 4, 3)]
    return net.op("SPLIT_V", [net.input(IMAGE), [2, -1, 3], 1], parts, numSplits=3)


def matmul(net, adj_x=False, adj_y=False, is_constant=False):
    a = net.input((2, 7, 5) if adj_x else (2, 5, 7))
    b = (net.constant if is_constant else net.input)((6, 7) if adj_y else (7, 6), 1 / 300, 0)
    return net.op("BATCH_MATMUL", [a, b], net.tensor((2, 5, 6)), adjX=adj_x, adjY=adj_y)


def keras_flatten(net):
    x, integers = net.input(IMAGE), partial(net.tensor, scale=None, dtype="int32")
    net.graph.tensors[x.index].shapeSignature = [-1, *IMAGE[1:]]
    shape = net.op("SHAPE", [x], integers([4]), outType=schema.TensorType.INT32)
    batch = net.op("STRIDED_SLICE", [shape, [0], [1], [1]], integers([]), shrinkAxisMask=1)
    return net.op("RESHAPE", [x, net.op("PACK", [batch, 288], integers([2]), valuesCount=2)], net.tensor((1, 288)))


def strided(result, *settings, **options):
    return partial(simple, kind="STRIDED_SLICE", result=result, settings=settings, **options)


def mean(result, axes, keep):
    return partial(simple, kind="MEAN", result=result, settings=[axes], quantisation=(1 / 90, 4), keepDims=keep)


def positive(net, kind, *others):
    x = net.op("ABS", [net.input(IMAGE, 1 / 16, 0)], net.tensor(IMAGE, 1 / 16, 0))
    x = net.op("ADD", [x, net.tensor([1], 1 / 16, 0, data=[1 + 128 * (net.dtype == "uint8")])], net.tensor(IMAGE))
    return net.op(kind, [x, *others], net.tensor(IMAGE))


def division(net):
    divisor = net.tensor([4], 1 / 2, 0, data=np.add([2, -3, 5, 7], 128 * (net.dtype == "uint8")))
    return net.op("DIV", [net.input(IMAGE), divisor], net.tensor(IMAGE), fusedActivationFunction="NONE")


def transposed_conv(net, padding, result):
    x, weights = net.input(IMAGE), net.weights((3, 3, 4, 4), 0)
    options = {"padding": padding, "strideH": 2, "strideW": 3}
    return net.op("TRANSPOSE_CONV", [result, weights, x, net.bias(3, x, weights)], net.tensor(result), **options)


def resize(kind, size=(18, 24), **options):
    return partial(simple, kind=f"RESIZE_{kind}", result=(1, *size, 4), settings=[size], **options)


def reduced(kind, *quantisation):
    return partial(simple, kind=kind, result=(1, 9, 4), settings=[[2]], quantisation=quantisation, keepDims=False)


def pack(net):
    return net.op("PACK", [net.input((9, 4)), net.input((9, 4))], net.tensor((9, 2, 4)), valuesCount=2, axis=1)


def unpack(net):
    return net.op("UNPACK", [net.input(IMAGE)], [net.tensor((1, 9, 8)) for _ in range(4)], num=4, axis=-1)


PADDED = {"result": (1, 12, 9, 4), "settings": [[[0, 0], [1, 2], [0, 1], [0, 0]]]}
GEOMETRIES = {
    "same": {},
    "same, strided": {"strides": (2, 3)},
    "valid, strided": {"strides": (3, 2), "padding": "VALID"},
}
DILATED = {"same, dilated": {"dilations": (2, 3)}, "valid, dilated": {"dilations": (3, 2), "padding": "VALID"}}
POOLS, BINARY, FUSED = ("AVERAGE_POOL_2D", "MAX_POOL_2D"), ("ADD", "SUB", "MUL"), ("RELU", "RELU6", "RELU_N1_TO_1")
CASES = {
    **{f"conv {name}": partial(conv, **each) for name, each in (GEOMETRIES | DILATED).items()},
    **{f"conv {each}": partial(conv, activation=each) for each in FUSED},
    "conv grouped": partial(conv, groups=2),
    "conv per-tensor": partial(conv, axis=None),
    **{f"depthwise {name}": partial(depthwise, **each) for name, each in (GEOMETRIES | DILATED).items()},
    "depthwise multiplier": partial(depthwise, multiplier=3),
    "depthwise no bias": partial(depthwise, has_bias=False),
    **{f"{kind} {name}": partial(pool, kind=kind, **each) for kind in POOLS for name, each in GEOMETRIES.items()},
    **{f"{kind} RELU6": partial(pool, kind=kind, activation="RELU6") for kind in POOLS},
    "dense": dense,
    "dense per-channel": partial(dense, axis=0, fusedActivationFunction="RELU"),
    "dense no bias": partial(dense, has_bias=False),
    "dense flattening": partial(dense, shape=(3, 2, 2, 3)),
    "dense keeping axes": partial(dense, shape=(2, 3, 12), result=(2, 3, 10), keepNumDims=True),
    "mean": mean((1, 4), [1, 2], keep=False),
    "mean keeping axes": mean((1, 1, 1, 4), [-2, 1], keep=True),
    **{kind: partial(binary, kind=kind) for kind in BINARY},
    **{
        f"{kind} broadcast": partial(binary, kind=kind, shape=(8, 1), fusedActivationFunction="RELU") for kind in BINARY
    },
    **{f"{kind} scalar": partial(binary, kind=kind, shape=(), is_constant=True) for kind in BINARY},
    "concatenation": concatenation,
    "split": split,
    "split_v": split_v,
    "reshape": partial(simple, kind="RESHAPE", result=(36, 8), settings=[[-1, 8]]),
    "reshape computed": keras_flatten,
    "squeeze": partial(simple, kind="SQUEEZE", result=IMAGE[1:], squeezeDims=[0]),
    "expand": partial(simple, kind="EXPAND_DIMS", result=(*IMAGE, 1), settings=[-1]),
    "transpose": partial(simple, kind="TRANSPOSE", result=(8, 1, 4, 9), settings=[[2, 0, -1, 1]]),
    "slice": partial(simple, kind="SLICE", result=(1, 3, 7, 2), settings=[[0, 2, 1, 1], [1, 3, -1, 2]]),
    "strided": strided((1, 3, 6, 2), [0, 1, -7, 0], [1, 99, -1, 4], [1, 3, 1, 2]),
    "strided masks": strided((1, 5, 6, 4), [0, 3, 2, 1], [0, 5, 3, 2], [1] * 4, beginMask=0b1010, endMask=0b1101),
    "strided backwards": strided((1, 9, 3, 4), [0, 0, 6, 0], [1, 0, 1, 4], [1, -1, -2, 1], beginMask=2, endMask=2),
    "strided shrinking": strided((1, 8, 4), [0, -1, 0, 0], [1, 0, 8, 4], [1] * 4, shrinkAxisMask=2),
    "strided leading axes": strided((1, 3, 8, 4), [0, 2], [1, 5], [1, 1]),
    "softmax": partial(simple, kind="SOFTMAX", quantisation=(1 / 256, -128), beta=1),
    "logistic": partial(simple, kind="LOGISTIC", quantisation=(1 / 256, -128)),
    "tanh": partial(simple, kind="TANH", quantisation=(1 / 128, 0)),
    "leaky": partial(simple, kind="LEAKY_RELU", quantisation=(1 / 20, -50), alpha=0.2),
    **{kind: partial(simple, kind=kind, quantisation=(1 / 30, -60)) for kind in (*FUSED, "RELU_0_TO_1")},
    **{kind: partial(simple, kind=kind) for kind in ("ABS", "ELU", "EXP", "NEG", "HARD_SWISH")},
    "GELU": partial(simple, kind="GELU", approximate=False),
    "GELU tanh": partial(simple, kind="GELU", approximate=True),
    **{kind: partial(positive, kind=kind) for kind in ("LOG", "SQRT")},
    "POW": lambda net: positive(net, "POW", net.constant([4])),
    "DIV": division,
    "PRELU": lambda net: net.op("PRELU", [net.input(IMAGE), net.constant((1, 1, 4), 1 / 200)], net.tensor(IMAGE)),
    **{
        kind: lambda net, kind=kind: net.op(kind, [net.input(IMAGE), net.input((8, 4))], net.tensor(IMAGE))
        for kind in ("MAXIMUM", "MINIMUM")
    },
    **{kind: reduced(kind) for kind in ("REDUCE_MAX", "REDUCE_MIN", "MEAN")},
    "SUM": reduced("SUM", 1 / 4),
    "PAD": partial(simple, kind="PAD", **PADDED),
    "PADV2": lambda net: simple(net, "PADV2", PADDED["result"], [*PADDED["settings"], net.constant([1])]),
    "MIRROR_PAD": partial(simple, kind="MIRROR_PAD", mode=0, **PADDED),
    "TILE": partial(simple, kind="TILE", result=(2, 9, 8, 12), settings=[[2, 1, 1, 3]]),
    "REVERSE_V2": partial(simple, kind="REVERSE_V2", settings=[[2]]),
    "GATHER": partial(simple, kind="GATHER", result=(1, 3, 8, 4), settings=[[7, 0, 7]], axis=1),
    "PACK": pack,
    "UNPACK": unpack,
    "DEPTH_TO_SPACE": partial(simple, kind="DEPTH_TO_SPACE", shape=(1, 3, 4, 8), result=(1, 6, 8, 2), blockSize=2),
    "SPACE_TO_DEPTH": partial(simple, kind="SPACE_TO_DEPTH", shape=(1, 6, 8, 2), result=(1, 3, 4, 8), blockSize=2),
    **{
        f"{kind} {each}": resize(kind, size, **{"alignCorners": False, each: True} if each else {"alignCorners": False})
        for kind, size in (("BILINEAR", (13, 16)), ("NEAREST_NEIGHBOR", (18, 24)))
        for each in ("", "alignCorners", "halfPixelCenters")
    },
    "TRANSPOSE_CONV same": partial(transposed_conv, padding="SAME", result=(1, 18, 24, 3)),
    "TRANSPOSE_CONV valid": partial(transposed_conv, padding="VALID", result=(1, 19, 25, 3)),
    "matmul": matmul,
    "matmul adjoint": partial(matmul, adj_x=True, adj_y=True),
    "matmul adjoint constant": partial(matmul, adj_y=True, is_constant=True),
}


def file_of(build, dtype="int8", change=None):
    net = TfliteNet(dtype)
    outputs = build(net)
    if change:
        change(net)
    return net.file(*(outputs if isinstance(outputs, list) else [outputs]))


def in_litert(name, dtype):
    lacking = {"uint8": ("matmul", "ABS", "ELU", "EXP", "LOG", "SQRT", "NEG", "POW"), "int8": ("NEG", "POW")}
    return not name.startswith(lacking.get(dtype, ()))


@pytest.mark.parametrize(
    ("name", "dtype"), [(n, t) for n in CASES for t in ("int8", "uint8", "float32") if in_litert(n, t)]
)
def test_an_operator_agrees_with_litert(name, dtype):
    assert_agrees(file_of(CASES[name], dtype), is_resolved=name == "reshape computed")


def test_every_operator_has_a_case():
    files = [schema.ModelT.InitFromPackedBuf(file_of(build)) for build in CASES.values()]
    codes = {code.builtinCode for each in files for code in each.operatorCodes}
    assert {kind for kind in OPERATORS if getattr(schema.BuiltinOperator, kind) not in codes} == {
        "QUANTIZE",
        "DEQUANTIZE",
    }


@pytest.mark.parametrize(
    ("kind", "before", "after", "ops"),
    [
        *(("QUANTIZE", "float32", dtype, ["QuantizeLinear"]) for dtype in ("int8", "uint8")),
        *(("DEQUANTIZE", dtype, "float32", ["DequantizeLinear"]) for dtype in ("int8", "uint8")),
        *(
            ("QUANTIZE", before, after, ["DequantizeLinear", "Identity", "QuantizeLinear"])
            for before in ("int8", "uint8")
            for after in ("int8", "uint8")
        ),
    ],
)
def test_a_conversion_agrees_with_litert(kind, before, after, ops):
    net = TfliteNet()
    y = net.op(kind, [net.input(IMAGE, dtype=before)], net.tensor(IMAGE, 1 / 13, 7, dtype=after))
    assert [node.op_type for node in assert_agrees(net.file(y)).graph.node] == ops


@pytest.mark.parametrize(("dtype", "scale"), [("float16", None), ("int8", 1 / 90), ("int8", [0.01, 0.02, 0.03])])
def test_dequantised_weights_are_float_constants(dtype, scale):
    net = TfliteNet("float32")
    weights = net.op("DEQUANTIZE", [net.constant((2, 3, 3, 4), scale, dtype=dtype, axis=1)], net.tensor((2, 3, 3, 4)))
    inputs = [net.input(IMAGE), weights, net.constant([2])]
    model = assert_agrees(
        net.file(net.op("CONV_2D", inputs, net.tensor((1, 9, 8, 2)), strideH=1, strideW=1)), is_resolved=True
    )
    assert [node.op_type for node in model.graph.node] == ["Transpose", "Conv", "Transpose"]


def test_a_convolution_is_wrapped_in_quantised_transposes():
    model = translated(file_of(partial(conv, activation="RELU6", name="y")))
    ops = [node.op_type.replace("DequantizeLinear", "DQ").replace("QuantizeLinear", "Q") for node in model.graph.node]
    assert ops == ["DQ", "Transpose", "Q", "DQ", "DQ", "DQ", "Conv", "Clip", "Q", "DQ", "Transpose", "Q"]
    nodes = model.graph.node
    assert (nodes[0].input[0], nodes[6].name, nodes[8].output, nodes[11].output) == ("x", "y", ["y" + NCHW], ["y"])


def test_a_bias_has_the_scale_of_its_accumulator_wherever_it_is_used():
    net = TfliteNet()
    weights, bias = net.weights((10, 12), 0), net.tensor([10], 7.0, 0, dtype="int32", data=range(-9000, 9000, 1800))
    inputs = [net.input((3, 12), scale) for scale in (1 / 16, 1 / 30)]
    model = assert_agrees(
        net.file(*(net.op("FULLY_CONNECTED", [x, weights, bias], net.tensor((3, 10))) for x in inputs))
    )
    producers = {node.output[0]: node for node in model.graph.node}
    assert len({producers[node.input[2]].input[0] for node in model.graph.node if node.op_type == "Gemm"}) == 2


def test_the_ends_keep_their_order_and_unneeded_operators_are_left_out():
    net = TfliteNet()
    a, b, _ = (net.input([20], name=name) for name in ("a", "b", "unread"))
    net.graph.inputs.reverse()
    net.op("LOG_SOFTMAX", [a], net.tensor([20], 1 / 16, 127))
    first, second = (net.op("SUB", pair, net.tensor([20], name=name)) for name, pair in (("c", [a, b]), ("d", [b, a])))
    graph = assert_agrees(net.file(second, first)).graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["unread", "b", "a", "d", "c"]


def test_names_are_kept_or_made_unique_and_invented_ones_avoid_them():
    net = TfliteNet()
    x = net.input(IMAGE, name="x")
    names = ["y", "y#2", "", "", b"\xff", "y" + NCHW, "y/real", "y/Transpose", "x/scale", "é; /" * 500]
    for name in names:
        x = net.op("RELU", [x], net.tensor(IMAGE, name=name))
    graph = translated(net.file(conv(net, x, name="y"))).graph
    assert [node.name for node in graph.node if node.op_type == "Relu"] == [
        *("y#3", "y#2", "tensor3", "tensor4", "\\xff"),
        *names[5:],
    ]
    assert graph.output[0].name == "y"
    assert len({node.name for node in graph.node}) == len(graph.node)


def setting(path, value):
    """Change one field of a net, such as "graph.tensors.1.shape"."""

    def change(target):
        *steps, last = path.split(".")
        for step in steps:
            target = target[int(step)] if step.isdigit() else getattr(target, step)
        setattr(target, last, value)

    return change


def test_an_operator_code_may_be_in_either_field():
    for field in ("builtinCode", "deprecatedBuiltinCode"):
        assert_agrees(file_of(conv, change=setting(f"model.operatorCodes.0.{field}", 0)))


def test_data_may_follow_the_flatbuffer():
    net = TfliteNet()
    y, buffer = conv(net), net.model.buffers[1]
    expected, weights = translated(net.file(y)), buffer.data.tobytes()
    buffer.data, buffer.offset, buffer.size = None, 4096, len(weights)
    data = net.file(y).ljust(4096, b"\0") + weights
    assert translated(data) == expected
    with pytest.raises(InputError, match="buffer 1: expected data within"):
        translate(read(data[:-1], "m.tflite"))


def one_scale_for_each_row(net):
    quantisation = net.graph.tensors[1].quantization
    quantisation.scale, quantisation.zeroPoint, quantisation.quantizedDimension = [0.01] * 3, [0] * 3, 1


# In conv and dense the tensors are the input, the weights, and then the output and bias or the bias and output.
OPTIONS = "graph.operators.0.builtinOptions"
REFUSED = [
    (partial(simple, kind="ZEROS_LIKE"), None, ""),
    (partial(simple, kind="RELU"), setting("model.operatorCodes.0.builtinCode", 9999), ""),
    (partial(simple, kind="Add"), setting("model.operatorCodes.0.customCode", "ADD"), "custom operator"),
    (partial(simple, kind="SOFTMAX", beta=2), None, "expected beta 1, found 2"),
    (partial(simple, kind="RESHAPE", quantisation=(1, 0)), None, "same scale"),
    (partial(simple, kind="RESHAPE", result=(1, 1)), None, "the file gives shape [1, 1]"),
    (partial(simple, kind="TRANSPOSE", settings=[[0, 1, 1, 3]]), None, "repeats an axis"),
    (partial(simple, kind="ADD"), None, "input 1 is missing"),
    (partial(binary, kind="ADD", shape=(5,)), None, "do not fit"),
    (strided(IMAGE, [0], [1], [1], ellipsisMask=1), None, "ellipsis_mask"),
    (strided(IMAGE, [0], [1], [0]), None, "none that is 0"),
    (lambda net: simple(net, "SLICE", settings=[net.input([4], dtype="int32"), IMAGE]), None, "must be constant"),
    (partial(conv, activation="TANH"), None, "fused activation TANH"),
    (partial(depthwise, has_bias=False), one_scale_for_each_row, "one for each output channel"),
    (conv, setting(f"{OPTIONS}.strideW", 0), "must be positive"),
    (conv, setting(f"{OPTIONS}.padding", 2), "SAME or VALID"),
    (conv, setting("graph.tensors.0.shape", [1, 9, 8, 3]), "do not fit the channels"),
    (conv, setting("graph.tensors.0.type", schema.TensorType.INT16), "found int16"),
    (conv, setting("graph.tensors.0.quantization", None), "positive scale"),
    (conv, setting("graph.tensors.0.quantization.zeroPoint", [128]), "outside the range"),
    (conv, setting("graph.tensors.1.quantization.zeroPoint", [1]), "zero point 0"),
    (conv, setting("graph.tensors.1.type", schema.TensorType.INT4), "int4 tensors"),
    (conv, setting("graph.tensors.1.sparsity", schema.SparsityParametersT()), "sparse tensors"),
    (conv, setting("graph.tensors.1.isVariable", value=True), "variable tensors"),
    (conv, setting("graph.tensors.2.shape", [1, 9, 9, 6]), "the file gives shape"),
    (conv, setting("graph.tensors.3.shape", [6, 1]), "its bias"),
    (partial(dense, weightsFormat=1), None, "shuffled"),
    (partial(dense, shape=(3, 11)), None, "do not fit the size"),
]


@pytest.mark.parametrize(("build", "change", "reason"), REFUSED)
def test_an_unsupported_operator_becomes_one_node_with_the_reason(build, change, reason):
    (node,) = translated(file_of(build, change=change)).graph.node
    assert (node.domain, node.name) == (UNTRANSLATED, node.output[0])
    assert reason in node.doc_string if reason else node.doc_string == ""


def test_the_neighbours_of_an_unsupported_operator_are_translated():
    net = TfliteNet()
    a = net.op("RELU", [net.input(IMAGE)], net.tensor(IMAGE, name="a"))
    b = net.op("MATRIX_SET_DIAG", [a, net.constant((*IMAGE[:2], min(IMAGE[2:])))], net.tensor(IMAGE, name="b"))
    data = net.file(conv(net, b, name="y"))
    model, values = translated(data), litert(data, random_inputs(data), every_tensor=True)
    assert refusals(model) == [("MATRIX_SET_DIAG", "")]
    part = onnx.utils.Extractor(model).extract_model(["b"], ["y"])
    assert_close(run(part, {"b": values["b"]})[0], values["y"])


def chain(net):
    """Tensors 0 to 3 are those of `conv`."""
    x = net.op("MAX_POOL_2D", [conv(net)], net.tensor((1, 3, 4, 6), 1 / 12, 5), **window((3, 2), (3, 2))[1])
    net.graph.operators[1].builtinOptions.filterHeight = net.graph.operators[1].builtinOptions.filterWidth = 2
    return net.op("FULLY_CONNECTED", [x, net.weights((5, 72)), None], net.tensor((1, 5)))


def share_one_name(net):
    net.graph.tensors[0].name = "x" * 50_000
    net.graph.operators[0].inputs = [0] * 1000


DAMAGED = [
    (setting("model.version", 2), "expected schema version 3, found 2"),
    (setting("model.subgraphs", []), "expected a subgraph"),
    (setting("graph.inputs", [99]), "tensors, found 99"),
    (setting("graph.inputs", [0, 0]), "found a second for 'x'"),
    (setting("graph.inputs", [0] * 100_001), "at most 100000 inputs"),
    (setting("graph.operators", []), "expected outputs that have a value"),
    (setting("graph.operators.0.inputs", [0, -2]), "operator 0: expected the index of one of the 7 tensors, found -2"),
    (setting("graph.operators.0.outputs", [1]), "found a second for 't1'"),
    (setting("graph.operators.1.opcodeIndex", 3), "3 operator codes, found 3"),
    (lambda net: net.graph.operators.reverse(), "operator 0 (FULLY_CONNECTED): expected inputs that have a value"),
    (setting("graph.tensors.0.shape", [1] * 9), "at most 8 axes, found 9"),
    (setting("graph.tensors.0.shape", [1, -9]), "found [1, -9]"),
    (setting("graph.tensors.0.shape", [1 << 30] * 4), "expected a shape of 0 to"),
    (setting("graph.tensors.1.buffer", 99), "buffers, found 99"),
    (setting("model.buffers.1.data", [1, 2]), "expected 144 bytes for int8[6, 3, 2, 4], found a buffer of 2"),
    (setting("graph.tensors.1.quantization.quantizedDimension", 4), "along axis 4"),
    (setting("graph.tensors.1.quantization.zeroPoint", [0, 0]), "each of 6 scales, found 2"),
    (share_one_name, "counting every use"),
]


def error_of(data):
    with pytest.raises(InputError) as caught:
        translate(read(data, "m.tflite"))
    assert caught.value.message.startswith("m.tflite: ")
    assert caught.value.hint
    return str(caught.value)


@pytest.mark.parametrize(("change", "message"), DAMAGED)
def test_an_inconsistent_file_is_an_error(change, message):
    assert message in error_of(file_of(chain, change=change))


def test_other_files_are_errors():
    data = file_of(partial(simple, kind="RELU"), change=setting("graph.tensors.0.name", "named"))
    assert "found a file of 0 bytes" in error_of(b"")
    assert "found b'TFL2'" in error_of(data.replace(b"TFL3", b"TFL2"))
    assert "an offset or length beyond them" in error_of(data[: len(data) // 2])
    assert "an offset or length beyond them" in error_of(data.replace(b"\5\0\0\0named", b"\5\0\0\1named"))


SEEDS = [file_of(chain), *(file_of(CASES[name]) for name in CASES if not name.startswith(("conv", "depthwise")))]
BYTES = st.binary(min_size=1, max_size=1) | st.sampled_from([b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\1", b"\2"])


@settings(max_examples=300)
@given(st.sampled_from(range(len(SEEDS))), st.randoms(use_true_random=True), st.lists(BYTES, max_size=3))
def test_a_damaged_file_is_an_error_or_a_valid_model(seed, random, patches):
    data = bytearray(SEEDS[seed])
    for patch in patches:
        start = random.randrange(len(data))
        data[start : start + len(patch)] = patch
    with contextlib.suppress(InputError):
        translated(bytes(data if patches else data[: random.randrange(len(data))]))


def test_without_the_schema_package_the_pip_line_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(BlockedError, match=r"pip install 'npuseal\[tflite\]'"):
        runpy.run_path(tflite.__file__)
