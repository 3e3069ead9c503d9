"""Link 1. A translation that differs from the file's own runtime is refused by its operator's name."""

import os
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from models import Net, around, imported, run, small_cnn
from npuseal import import_model
from npuseal.conformance import fidelity
from npuseal.conformance.original import Original
from npuseal.errors import InputError, NpusealError, RefusedError
from npuseal.frontends.models import read_model
from npuseal.frontends.onnx import rewrites
from npuseal.frontends.tflite.operators import NCHW, OPERATORS
from npuseal.graph.ops.reductions import ArgMax
from npuseal.graph.ops.windows import MaxPool
from npuseal.graph.oracle import Oracle
from tflite_files import TfliteNet, litert, random_inputs, small_classifier


def assert_equals_litert(data, **options):
    graph, inputs = imported(data, **options)[0], random_inputs(data)
    np.testing.assert_allclose([*Oracle(graph)(inputs).values()], np.array(litert(data, inputs), int), atol=1)
    return graph


def test_a_spoiled_tflite_translation_is_named(monkeypatch):
    monkeypatch.setitem(OPERATORS, "MAX_POOL_2D", OPERATORS["AVERAGE_POOL_2D"])
    with pytest.raises(RefusedError, match=r"wrong-translation: on the same inputs, MAX_POOL_2D 't\d' gives values up"):
        imported(small_classifier())
    assert imported(small_classifier(), accept=["wrong-translation"])[0].source.translation.result == "wrong"


def test_a_spoiled_rewrite_of_a_float_model_is_named(monkeypatch):
    monkeypatch.setitem(rewrites.REWRITES, "Add", [lambda op, node: op.Sub(*node.inputs)])
    model, samples = small_cnn()
    with pytest.raises(RefusedError, match=r"Add 'block' gives values up to .* from those of ONNX Runtime"):
        imported(model, samples={"image": samples})


def test_a_spoiled_operation_is_named_though_it_is_off_by_little(monkeypatch):
    right = MaxPool.evaluate
    monkeypatch.setattr(MaxPool, "evaluate", lambda self, x: right(self, x) * 1.01)
    model, samples = small_cnn()
    with pytest.raises(RefusedError, match="MaxPool 'pooled'"):
        imported(model, samples={"image": samples})


def test_a_neighbouring_class_is_no_rounding(monkeypatch):
    right, net = ArgMax.evaluate, Net()
    monkeypatch.setattr(ArgMax, "evaluate", lambda self, x: np.maximum(right(self, x) - 1, 0))
    with pytest.raises(RefusedError, match="ArgMax 'y' gives another class"):
        imported(net.model(net.node("ArgMax", net.qdq(net.input("x", [6, 9])), axis=1, name="y")))


def test_a_model_that_its_own_runtime_cannot_run_is_unjudged():
    model = around(lambda net, x: net.node("Pow", x, np.uint64(2)))
    with pytest.raises(RefusedError, match="unjudged-translation: ONNX Runtime cannot run it"):
        imported(model)


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_a_part_that_is_cut_inside_an_operator_is_unjudged(tmp_path, side):
    (path := tmp_path / "m.tflite").write_bytes(small_classifier())
    cut = {side: [next(name for name in read_model(path).source.values if name.endswith(NCHW))]}
    with pytest.raises(RefusedError, match=r"unjudged-translation: .* lies inside an operator, where LiteRT cannot"):
        import_model(path, "m", **cut)
    assert import_model(path, "m", accept=["unjudged-translation"], **cut).graph.source.fidelity is None


@pytest.mark.parametrize("size", [9, 18])
@pytest.mark.parametrize("option", ["halfPixelCenters", "alignCorners"])
def test_tflites_nearest_resize_breaks_ties_as_litert_does(size, option):
    net = TfliteNet()
    x, y = net.input((1, 14, 14, 2)), net.tensor((1, size, size, 2))
    assert_equals_litert(net.file(net.op("RESIZE_NEAREST_NEIGHBOR", [x, [size, size]], y, **{option: True})))


def resized(size, mode):
    return around(lambda n, x: n.node("Resize", x, "", "", [1, 2, size, size], nearest_mode=mode), (1, 2, 14, 14))


def quantised_gemm():
    net = Net()
    x, weights = net.input("x", [1, 8], "uint8"), np.int8(net.random.integers(-99, 99, (4, 8)))
    inputs = x, np.float32(0.05), np.uint8(128), weights, np.float32(0.01), np.int8(0), np.int32([900, -2000, 3000, 0])
    model = net.model(
        net.node("QGemm", *inputs, np.float32(0.05), np.uint8(128), domain="com.microsoft", alpha=0.5, transB=1)
    )
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4
    return model


def upsampled(mode):
    net = Net(opset=9)
    return net.model(net.node("Upsample", net.input("x", [1, 2, 5, 4]), np.float32([1, 1, 2, 3]), mode=mode))


@pytest.mark.parametrize(
    "model",
    [
        *(resized(size, mode) for size in (9, 18) for mode in ("round_prefer_ceil", "round_prefer_floor")),
        quantised_gemm(),
        *map(upsampled, ("nearest", "linear")),
    ],
)
def test_an_onnx_form_that_is_easily_mistaken_gives_what_onnx_runtime_does(model):
    tensor = model.graph.input[0].type.tensor_type
    values = np.random.default_rng(0).uniform(-1, 1, (4, *(each.dim_value for each in tensor.shape.dim)))
    values = np.float32(values) if tensor.elem_type == 1 else np.uint8(values * 127 + 128)
    graph, _ = imported(model, samples={"x": values} if len(model.graph.node) == 1 and tensor.elem_type == 1 else None)
    (x,), (y,), (expected,) = graph.select(graph.inputs), graph.select(graph.outputs), run(model, {"x": values[0]})
    found = Oracle(graph)({"x": x.quantise(values[0]) if tensor.elem_type == 1 else values[0]})[y.name]
    assert np.abs(found.astype(int) - (y.quantise(expected) if tensor.elem_type == 1 else expected)).max() <= 1


def test_a_resize_follows_its_size_input_and_not_a_stale_shape():
    net = TfliteNet()
    y = net.op(
        "RESIZE_BILINEAR", [net.input((1, 4, 4, 2)), [12, 12]], net.tensor((1, 8, 8, 2), name="y"), alignCorners=True
    )
    assert assert_equals_litert(net.file(y)).by_name["y"].shape == (1, 12, 12, 2)


def test_a_pad_keeps_its_value():
    net = TfliteNet()
    inputs = [net.input((1, 3, 3, 2)), [[0, 0], [1, 1], [0, 2], [0, 0]], net.tensor([1], data=[-128])]
    assert_equals_litert(net.file(net.op("PAD", inputs, net.tensor((1, 5, 5, 2)))))


def test_a_maximum_of_two_scales_is_refused_as_litert_compares_the_codes():
    net = TfliteNet()
    with pytest.raises(RefusedError, match=r"MAXIMUM: .*same scale"):
        imported(net.file(net.op("MAXIMUM", [net.input([8]), net.input([8], 1 / 4)], net.tensor([8]))))


def test_open_sizes_must_be_given():
    net = TfliteNet()
    x = net.input((1, 1, 1, 3), name="x")
    net.graph.tensors[x.index].shapeSignature = [-1, -1, -1, 3]
    data = net.file(net.op("RELU", [x], net.tensor((1, 1, 1, 3), name="y")))
    with pytest.raises(InputError, match="the shape of 'x' is not fixed"):
        imported(data)
    assert imported(data, shapes={"x": (1, 5, 4, 3)})[0].by_name["y"].shape == (1, 5, 4, 3)


def with_signatures(*keys):
    """Its first subgraph is a Relu, and its second an Abs."""
    net, graphs = TfliteNet(), []
    net.model.signatureDefs = []
    for index, (key, kind) in enumerate(zip(keys, ("RELU", "ABS"), strict=True)):
        net.graph = schema.SubGraphT()
        net.graph.tensors, net.graph.operators, net.graph.inputs = [], [], []
        net.graph.outputs = [(y := net.op(kind, [net.input([9])], net.tensor([9]))).index]
        net.model.signatureDefs.append(signature := schema.SignatureDefT())
        signature.signatureKey, signature.subgraphIndex = key, index
        graphs.append(net.graph)
    net.model.subgraphs = graphs
    return net.file(y)


def test_of_several_signatures_only_the_default_is_taken_and_that_is_said():
    graph, notes = imported(with_signatures("embed", "serving_default"))
    assert ([node.op for node in graph.nodes], notes) == (["Abs"], ["of its signatures, 'serving_default' is taken"])
    with pytest.raises(InputError, match=r"expected one signature, found \['embed', 'train'\]"):
        imported(with_signatures("embed", "train"))


if corpus := os.environ.get("NPUSEAL_FAILING_CORPUS"):
    OPTIONS = {
        "state_past_cell_limit": {"state": {"c": "c2"}},
        "tflite_open_sizes": {"shapes": {"serving_default_x:0": (1, 12, 10, 3)}},
    }

    @pytest.mark.parametrize("folder", sorted(Path(corpus, "wrong").iterdir()), ids=lambda folder: folder.name)
    def test_a_stored_file_that_is_easily_mistaken_gives_its_stored_result_or_is_refused(folder):
        options = {"calibrate": next(folder.glob("calibrate.npz"), None), **OPTIONS.get(folder.name, {})}
        if folder.name == "tflite_maximum_scales":
            with pytest.raises(NpusealError, match="same scale"):
                import_model(folder / "model.tflite", "m")
            return
        graph = import_model(next(folder.glob("model.*")), "m", **options).graph
        inputs, expected = (dict(np.load(folder / f"{each}.npz")) for each in ("input", "expected"))
        (given,), (wanted,), name = inputs.values(), expected.values(), graph.outputs[0]
        if folder.name == "qgemm_alpha":  # its stored result is that of a processor on which the products saturate
            (wanted,) = Original(read_model(folder / "model.onnx"), graph).run(["x"], [name], [{"x": given}])
            wanted = wanted[name]
        y, x = graph.by_name[name], graph.by_name[graph.inputs[0]]
        frames = [
            {x.name: each if each.dtype.kind == "f" else x.dequantise(each)} for each in given.reshape(-1, *x.shape)
        ]
        found = np.reshape([each[name] for each in fidelity.outputs_of(graph, Oracle(graph), frames)], wanted.shape)
        wanted = wanted if wanted.dtype.kind == "f" else y.dequantise(wanted)
        if not graph.state:
            assert np.abs(found - wanted).max() <= 1.01 * y.scales[0]
            return
        true_db = 10 * np.log10(wanted.var() / np.mean((found - wanted) ** 2))
        assert true_db > 10
        assert graph.source.fidelity.worst.snr_db == pytest.approx(true_db, abs=4)
