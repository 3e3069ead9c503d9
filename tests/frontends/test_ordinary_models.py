"""What today's exporters write. Each import is judged against the file in its own runtime, operator by operator."""

import copy
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models import Net, imported, run
from npuseal import import_model
from npuseal.conformance import fidelity
from npuseal.errors import RefusedError
from npuseal.frontends.onnx.part import take_part
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.oracle import Oracle
from sketches import simulate
from tflite_files import TfliteNet

RANDOM = np.random.default_rng(0)
SIZES = {"a": 2, "b": 3, "c": 4, "d": 1}


def one(kind, *constants, shape=(2, 4, 5, 6), opset=23, inputs=1, **attributes):
    net = Net(opset)
    return net.model(net.node(kind, *(net.input(f"x{n}", shape) for n in range(inputs)), *constants, **attributes))


def floats(*shape):
    return np.float32(RANDOM.normal(1, 0.5, shape))


def guarded_softplus():
    net = Net()
    x = net.input("x0", [1, 30])
    return net.model(net.node("Where", net.node("Greater", x, np.float32(20)), x, net.node("Softplus", x)))


def many_pieces():
    net, names = Net(), [f"piece{n}" for n in range(40)]
    net.nodes.append(onnx.helper.make_node("Split", [net.input("x0", [1, 40]), net.constant([1] * 40)], names, axis=1))
    return net.model(net.node("Concat", *names[::-1], axis=1))


ONNX = {
    "attention": one("Attention", inputs=3),
    "attention, flat and masked": one(
        "Attention", floats(5, 5), shape=(2, 5, 8), inputs=3, q_num_heads=2, kv_num_heads=2
    ),
    "instance norm": one("InstanceNormalization", floats(4), floats(4)),
    "group norm": one("GroupNormalization", floats(4), floats(4), num_groups=2),
    "log softmax": one("LogSoftmax", axis=1),
    "unit length": one("LpNormalization", axis=1),
    "mish": one("Mish"),
    "softplus as PyTorch writes it": guarded_softplus(),
    "resize by a fraction": one("Resize", "", np.float32([1, 1, 0.7, 1.3]), mode="linear"),
    "resize of channels": one("Resize", "", np.float32([1, 2, 1, 1]), mode="linear"),
    "padding beyond the window": one("Conv", floats(3, 4, 1, 1), pads=[1, 0, 2, 1]),
    "a slope for each value": one("PRelu", floats(4, 5, 6)),
    "a split into many": many_pieces(),
}


def assert_same_floats(model):
    graph = take_part(OnnxModel(model, "m"), "g").graph
    inputs = {x.name: np.float32(RANDOM.normal(0, 1, x.shape)) for x in graph.select(graph.inputs)}
    (found,), (expected,) = Oracle(graph)(inputs).values(), run(model, inputs)
    assert np.allclose(found, expected.reshape(found.shape), 1e-4, 1e-5)


@pytest.mark.parametrize("name", ONNX)
def test_an_onnx_operator_is_rewritten_to_compute_the_same(name):
    assert_same_floats(ONNX[name])


TERMS = st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True).map("".join)


@settings(max_examples=40)
@given(st.lists(TERMS, min_size=1, max_size=2), st.data())
def test_any_einsum_of_one_or_two_operands(terms, data):
    wanted = "".join(data.draw(st.lists(st.sampled_from(sorted({*"".join(terms)})), min_size=1, unique=True)))
    net, shapes = Net(), [[SIZES[axis] for axis in term] for term in terms]
    others = [floats(*each) if data.draw(st.booleans()) else net.input("z", each) for each in shapes[1:]]
    result = net.node(
        "Einsum", net.node("Tanh", net.input("x", shapes[0])), *others, equation=f"{','.join(terms)}->{wanted}"
    )
    assert_same_floats(net.model(result))


@pytest.mark.parametrize("equation", ["...ij,...kj", "b...j,b...j->b..."])
def test_an_einsum_may_leave_axes_and_its_result_unsaid(equation):
    assert_same_floats(one("Einsum", inputs=2, equation=equation))


def test_a_diagonal_is_refused():
    with pytest.raises(RefusedError, match="1 Einsum"):
        imported(one("Einsum", shape=(3, 3), equation="ii->i"), samples={"x0": floats(4, 3, 3)})


def test_a_relu_that_16_bit_codes_hide_is_kept():
    net = Net(opset=21)
    x = net.node(
        "MatMul", net.qdq(net.input("x", [1, 16]), 1e-4, 30_000, np.uint16), net.qdq(net.weights(16, 16), 0.01)
    )
    graph, _ = imported(net.model(net.qdq(net.node("Neg", net.qdq(x, 1e-3, 0, np.uint16)), 1e-3, 60_000, np.uint16)))
    assert graph.source.fidelity.worst.snr_db > 40


def unary(kind, shape=(1, 5, 16), result=(1 / 16, -3), given=(1 / 16, -3), settings=()):
    def build(net):
        return net.op(kind, [net.input(shape, *given), *settings], net.tensor(shape, *result))

    return build


def dilated(net):
    x, weights = net.input((2, 7, 9, 3)), net.weights((4, 3, 3, 3))
    x = net.op("SPACE_TO_BATCH_ND", [x, [2, 3], [[2, 3], [3, 3]]], net.tensor((12, 6, 5, 3)))
    y = net.tensor((12, 4, 3, 4))
    y = net.op("CONV_2D", [x, weights, net.bias(4, x, weights)], y, padding="VALID", strideH=1, strideW=1)
    return net.op("BATCH_TO_SPACE_ND", [y, [2, 3], [[0, 1], [0, 0]]], net.tensor((2, 7, 9, 4)))


def in_groups(net):
    pieces, results = [net.tensor((1, 5, 5, 2)) for _ in range(3)], []
    for x in net.op("SPLIT", [3, net.input((1, 5, 5, 6))], pieces, numSplits=3):
        inputs = [x, weights := net.weights((2, 3, 3, 2), 0), net.bias(2, x, weights)]
        results.append(net.op("CONV_2D", inputs, net.tensor((1, 5, 5, 2)), padding="SAME", strideH=1, strideW=1))
    return net.op("CONCATENATION", results, net.tensor((1, 5, 5, 6)), axis=3)


TFLITE = {
    "L2_NORMALIZATION": lambda net: net.op("L2_NORMALIZATION", [net.input((2, 32))], net.tensor((2, 32), 1 / 128, 0)),
    "LOG_SOFTMAX": unary("LOG_SOFTMAX", result=(1 / 16, 127)),
    "REVERSE_V2": unary("REVERSE_V2", settings=[[1]]),
    "SQUARED_DIFFERENCE": lambda net: net.op(
        "SQUARED_DIFFERENCE", [net.input((4, 9)), net.input((4, 1))], net.tensor((4, 9), 0.5, -128)
    ),
    "dilated": dilated,
    "in groups": in_groups,
}


@pytest.mark.parametrize("name", TFLITE)
def test_a_tflite_operator_of_several_nodes_follows_litert(name):
    graph, _ = imported((net := TfliteNet()).file(TFLITE[name](net)))
    assert (graph.source.fidelity.worst.snr_db or 99) > 30
    assert sum(node.op == "Conv" for node in graph.nodes) <= 1


def dense(activations, bias_type):
    net = TfliteNet(activations)
    x, weights = net.input((1, 64), 1 / 4096, 0), net.constant((32, 64), 1 / 512, 0, dtype="int8")
    bias = net.tensor([32], x.scale * weights.scale, 0, dtype=bias_type, data=RANDOM.integers(-5, 5, 32))
    return net.file(
        net.op(
            "FULLY_CONNECTED",
            [x, weights, bias],
            net.tensor((1, 32), 1 / 1024, 0, name="y"),
            keepNumDims=False,
            quantizedBiasType=4 * (bias_type == "int64"),
        )
    )


def test_int8_weights_may_serve_16_bits_or_floats():
    assert (imported(dense("int16", "int64"))[0].source.fidelity.worst.snr_db or 99) > 60
    source = imported(dense("float32", "float32"), samples={"t0": floats(20, 64)})[0].source
    assert "within 3.1% of LiteRT" in source.translation.describe()
    assert source.fidelity.worst.snr_db > 30


def loop(depends_on_data=False):
    """H = tanh(h + x[i]), for i from 0 to 3."""
    net, graphs = TfliteNet("float32"), []

    def carried():
        graphs.append(net.graph)
        net.graph = copy.copy(net.graph)
        net.graph.tensors, net.graph.operators, net.graph.inputs = [], [], []
        return net.input((), None, dtype="int32"), net.input((8,)), net.input((4, 8))

    x, start = net.input((4, 8), name="x"), net.tensor((8,), data=np.zeros(8))
    results = net.op(
        "WHILE",
        [0, start, x],
        [net.tensor((), None, dtype="int32"), net.tensor((8,)), net.tensor((4, 8))],
        condSubgraphIndex=1,
        bodySubgraphIndex=2,
    )
    index, state, _ = carried()
    tested = [net.op("GATHER", [state, 0], net.tensor(())), net.tensor((), data=-9)] if depends_on_data else [index, 4]
    net.graph.outputs = [net.op("LESS", tested, net.tensor((), dtype="bool")).index]
    index, state, rows = carried()
    total = net.op("ADD", [state, net.op("GATHER", [rows, index], net.tensor((8,)))], net.tensor((8,)))
    following = (
        net.op("ADD", [index, 1], net.tensor((), None, dtype="int32")),
        net.op("TANH", [total], net.tensor((8,))),
        rows,
    )
    net.graph.outputs = [each.index for each in following]
    net.model.subgraphs, net.graph = [*graphs, net.graph], graphs[0]
    return net.file(results[1])


def test_a_loop_of_a_fixed_length_is_written_out():
    graph, _ = imported(loop(), samples={"x": floats(20, 4, 8) - 1})
    assert sum(node.op == "Tanh" for node in graph.nodes) == 4
    assert graph.source.fidelity.worst.snr_db > 30
    with pytest.raises(RefusedError, match="1 WHILE"):
        imported(loop(depends_on_data=True), samples={"x": floats(20, 4, 8)})


if corpus := os.environ.get("NPUSEAL_FAILING_CORPUS"):
    FOLDERS = sorted(Path(corpus, "refused").iterdir())

    def graph_in(folder):
        samples = next(folder.glob("calibrate.npz"), None)
        return import_model(next(folder.glob("model.*")), "m", calibrate=samples, method="minmax").graph

    @pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
    def test_a_stored_export_gives_its_stored_result(folder):
        graph, (inputs, expected) = (
            graph_in(folder),
            (np.load(folder / f"{each}.npz") for each in ("input", "expected")),
        )
        (x,), (y,), (given,), (wanted,) = (
            graph.select(graph.inputs),
            graph.select(graph.outputs),
            inputs.values(),
            expected.values(),
        )
        frames = [
            {x.name: each if each.dtype.kind == "f" else x.dequantise(each)} for each in given.reshape(-1, *x.shape)
        ]
        found = np.reshape([each[y.name] for each in fidelity.outputs_of(graph, Oracle(graph), frames)], wanted.shape)
        wanted = wanted if wanted.dtype.kind == "f" else y.dequantise(wanted)
        assert np.std(found - wanted) < np.std(wanted) / 15

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
    def test_a_stored_export_is_exact_on_the_simulator(context, folder):
        comparison, rules = simulate(context, graph_in(folder), "imx8mp")
        assert ("unmodelled" in rules, comparison.differing) == (False, 0)
