"""`npuseal import`. Whatever it takes must compute what ONNX Runtime computes."""

import contextlib
import re
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from cases import CASES
from models import Net, around, computed_shape, conv, imported, model_of, run, small_cnn
from npuseal import import_model, runtime
from npuseal.errors import InputError, NpusealError, RefusedError
from npuseal.frontends.onnx.part import take_part
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.yaml.write import graph_folder_files, graph_of, write_folder
from npuseal.graph.oracle import Oracle
from npuseal.project import Project
from sketches import Sketch


def distance(graph, model, reals):
    """The largest difference between the graph's oracle and ONNX Runtime, in codes."""
    (x,), (y,) = graph.select(graph.inputs), graph.select(graph.outputs)
    (expected,) = run(model, {x.name: reals})
    assert expected.shape == y.shape
    return np.abs(Oracle(graph)({x.name: x.quantise(reals)})[y.name] - y.quantise(expected).astype(int)).max()


def test_a_float_cnn_becomes_a_sealed_bundle_that_agrees_with_onnx_runtime(project):
    model, samples = small_cnn()
    onnx.save(small_cnn()[0], project / "cnn.onnx", save_as_external_data=True, size_threshold=200)
    np.savez(project / "data.npz", image=samples[:20])
    options = ["--calibrate", "data.npz", "--save-qdq", "qdq.onnx", "--tolerance", "2"]
    said = project.npuseal("import", "cnn.onnx", "--name", "cnn", *options).stdout
    assert "taken as a batch of 1" in said
    assert "'image' is float32 in the model, and uint8 codes in the graph" in said
    project.scons("graph=cnn")

    with runtime.open(project.bundle("cnn"), "strict", project=Project(project.root)) as cnn:
        graph, unseen = cnn.graph, samples[20:, None]
        found = np.stack([cnn(frame) for frame in graph.by_name["image"].quantise(unseen)])
    for reference, allowed in ((onnx.load(project / "qdq.onnx"), 2), (model, 6)):
        expected = graph.by_name["logits"].quantise(np.array([run(reference, {"image": x})[0] for x in unseen]))
        assert np.ptp(expected) > 100
        assert np.abs(found - expected.astype(int)).max() <= allowed


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith(("GRUCell", "Swish"))])
def test_every_operation_comes_back_from_onnx_as_it_was(case):
    def essence(graph):
        (node,) = graph.nodes
        tensors = graph.select(node.inputs + node.outputs)
        codes = [graph.constant(each).tolist() for each in tensors if each.is_constant]
        attributes = {} if node.op == "Reshape" else node.attributes  # its 0 and -1 are worked out
        return node.op, attributes, codes, [each.model_dump(exclude={"name"}) for each in tensors]

    sketch = Sketch()
    graph = sketch.graph(CASES[case](sketch))
    assert essence(take_part(OnnxModel(model_of(graph), "m.onnx"), "g").graph) == essence(graph)
    assert imported(model_of(graph))[0].source.translation.result in {"exact", "within"}


@pytest.mark.parametrize(
    ("model", "ops"),
    [
        (around(lambda n, x: n.node("Flatten", x, axis=2)), "Reshape"),
        (around(lambda n, x: n.node("Squeeze", x, [0])), "Reshape"),
        (around(lambda n, x: n.node("Unsqueeze", x, [1]), scale=0.02, zero_point=9), "Reshape Clip Reshape"),
        (around(lambda n, x: n.node("Slice", x, [1], [2**63 - 1], [2])), "Slice"),
        (around(lambda n, x: n.node("Clip", x, np.float32(-np.inf), np.float32(1))), "Clip"),
        (around(lambda n, x: n.node("Clip", x, min=-1.0), opset=10), "Clip"),
        (around(lambda n, x: n.node("Softmax", x, axis=3), opset=11), "Softmax"),
        (around(lambda n, x: n.node("Slice", x, [5], [0], [2], [-1])), "Gather"),
        (around(lambda n, x: n.node("Tanh", x), dtype=np.int8, zero_point=0), "Requantize Tanh"),
        (around(lambda n, x: x, scale=0.02), "Clip"),
        (around(lambda n, x: n.node("Mul", x, n.qdq(np.float32(0.5)))), "Mul"),
        (around(lambda n, x: conv(n, x, auto_pad="SAME_UPPER", strides=[2, 1])), "Conv"),
        (around(lambda n, x: conv(n, x, auto_pad="SAME_LOWER")), "Conv"),
        (around(lambda n, x: conv(n, x, np.int8, auto_pad="VALID")), "Conv"),
        (around(lambda n, x: n.node("Relu", conv(n, x))), "Conv Relu"),
        (around(lambda n, x: n.node("MaxPool", x, kernel_shape=[2, 3], auto_pad="SAME_UPPER")), "MaxPool"),
        (around(lambda n, x: n.node("MaxPool", x, kernel_shape=[2, 3], dilations=[1, 1], ceil_mode=0)), "MaxPool"),
    ],
)
def test_other_spellings_keep_their_meaning(model, ops):
    graph, _ = imported(model)
    assert [node.op for node in graph.nodes] == ops.split()
    assert distance(graph, model, np.float32(np.random.default_rng(1).uniform(-4, 4, (1, 2, 7, 6)))) <= 1


def test_a_shape_that_the_model_computes_is_worked_out():
    model = around(computed_shape)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [None, None]))
    assert [node.attributes for node in imported(model)[0].nodes] == [{"shape": [1, 84]}]


def test_a_change_of_type_is_said():
    _, notes = imported(around(lambda n, x: conv(n, x, np.int8)))
    assert any("int8 weights are stored as uint8" in note for note in notes)


def test_one_refusal_names_every_node_and_attribute():
    def build(net, x):
        x = net.qdq(net.node("Cos", x, name="a"))
        x = net.node("MaxPool", x, kernel_shape=[2, 2], ceil_mode=1, dilations=[2, 2], name="b")
        x = net.qdq(net.node("Tanh", net.qdq(x), name="fine"))
        return net.node("Add", x, np.float32([1]), name="c")

    with pytest.raises(RefusedError) as refusal:
        imported(around(build))
    assert refusal.value.message.rpartition("/")[2].splitlines() == [
        "m.onnx: 2 of 4 operators cannot be imported",
        "  1 Cos: npuseal has no such operation",
        "      'a'",
        "  1 MaxPool: ceil_mode: 1 is not supported",
        "      'b'",
        "  1 MaxPool: dilations: [2, 2] is not supported",
        "      'b'",
    ]


def mismatched(net, x):
    codes = net.node("QuantizeLinear", net.node("Tanh", x), np.float32(0.1), np.uint8(0))
    return net.node("Tanh", net.node("DequantizeLinear", codes, np.float32(0.2), np.uint8(0)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (around(mismatched), "quantised as .*scale 0.1.* but dequantised as .*scale 0.2"),
        (around(lambda n, x: n.node("Tanh", x), shape=(1, "time")), "shape is not fixed"),
        (around(lambda n, x: n.node("Clip", x, n.input("low", []))), "min: expected a constant"),
        (around(lambda n, x: conv(n, x, auto_pad="SOME")), "auto_pad: expected NOTSET"),
    ],
)
def test_what_would_change_meaning_is_refused(model, message):
    with pytest.raises(RefusedError, match=message):
        imported(model)


def calibrated(model, data, outputs=()):
    return imported(model, [], outputs, data)[0]


def forked():
    net = Net()
    left = net.qdq(net.node("Cos", net.qdq(net.input("x", [8])), name="cos"), name="left")
    right = net.qdq(net.input("z", [8]), name="right")
    middle = net.qdq(net.node("Add", left, right, name="sum"), name="middle")
    return net.model(net.node("Sin", middle))


@pytest.mark.parametrize(("inputs", "output"), [(["right", "left"], "middle"), (["cos", "z"], "sum")])
def test_a_part_has_the_ends_that_were_named_in_their_order(inputs, output):
    graph, _ = imported(forked(), inputs, [output])
    assert (list(graph.inputs), graph.outputs, [node.op for node in graph.nodes]) == (inputs, (output,), ["Add"])


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["left"], ["middle"], r"also depends on \['z'\]"),
        (["left", "right", "x"], ["middle"], r"no node of the part reads \['x'\]"),
        (["left", "right"], ["middle", "sum"], "to be different values"),
        (["lefr"], [], "nearest names: left"),
    ],
)
def test_wrong_ends_are_explained(inputs, outputs, message):
    with pytest.raises(InputError, match=message):
        imported(forked(), inputs, outputs)


@pytest.mark.parametrize(
    "build",
    [
        lambda n, x: n.node("Relu", x),
        lambda n, x: n.node("Clip", n.node("Tanh", x), np.float32(0.3), np.float32(0.8)),
        lambda n, x: n.node("Relu", n.node("Transpose", x)),
        lambda n, x: n.node("Flatten", n.node("Softmax", x)),
        lambda n, x: n.node("Add", n.node("MatMul", x, n.weights(6, 6)), n.weights(6)),
    ],
)
def test_calibration_keeps_the_float_models_meaning(build):
    net = Net()
    model = net.model(build(net, net.input("x", [4, 6])))
    samples = np.float32(net.random.uniform(-1, 1, (8, 4, 6)))
    graph = calibrated(model, {"x": samples})
    assert distance(graph, model, samples[0]) <= 3


def test_a_part_of_a_float_model_may_end_before_a_relu():
    model, samples = small_cnn()
    graph = calibrated(model, {"image": samples}, ["stem"])
    assert [node.op for node in graph.nodes] == ["Conv"]
    assert graph.by_name["stem"].zero_point > 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"picture": x}, r"expected the arrays \['image'\], found \['picture'\]"),
        (lambda x: {"image": np.uint8(x)}, r"expected \[samples, 3, 12, 12\] of floats, found uint8"),
        (lambda x: {"image": x[0]}, r"found float32\[3, 12, 12\]"),
        (lambda x: {"image": x * np.nan}, "expected finite numbers"),
    ],
)
def test_wrong_samples_are_explained(change, message):
    model, samples = small_cnn()
    with pytest.raises(InputError, match=message):
        calibrated(model, change(samples))


PIECES = ["{{ 7 }}", "{% if", "{#", "../", '"', "\\", ": ", " #", "null", "*a", "é", "😀", "\u2028", "\ue000", "\ue001"]
PIECES += ["\n", "\r", "\0", "\x85", "\ufeff", "<<", "x" * 2000]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join))
def test_names_stay_text(name):
    net = Net()
    constant = net.qdq(np.float32([1]), name=f"{name}c")
    model = net.model(net.qdq(net.node("Add", net.qdq(net.input(name, [4])), constant, name=f"{name}n"), name=name * 2))
    contents = graph_folder_files(take_part(OnnxModel(model, "m.onnx"), "g").graph)
    (node,) = graph_of("g", contents).nodes
    assert (node.name, node.inputs, node.outputs) == (f"{name}n", (name, f"{name}c"), (name * 2,))
    assert all(re.fullmatch(r"\w[\w.-]*", file, re.ASCII) for file in contents)


GOOD = around(lambda n, x: n.node("Flatten", n.qdq(conv(n, x, auto_pad="SAME_UPPER")))).SerializeToString()


@given(st.integers(0, len(GOOD) - 1), st.integers(1, 255))
def test_a_damaged_model_never_crashes_the_import(tmp_path_factory, place, bits):
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(GOOD[:place] + bytes([GOOD[place] ^ bits]) + GOOD[place + 1 :])
    with contextlib.suppress(NpusealError):
        assert import_model(path, "m").graph.nodes


def test_the_command_writes_nothing_when_it_fails_and_never_overwrites(project):
    def attempt(model, name, status):
        project.write("m.onnx", model)
        return project.npuseal("import", "m.onnx", "--name", name, status=status).output

    assert "1 Cos: npuseal has no such operation\n      'cos'" in attempt(forked().SerializeToString(), "g", 1)
    assert "--calibrate" in attempt(small_cnn()[0].SerializeToString(), "g", 2)
    assert "--name: expected" in attempt(GOOD, "../g", 2)
    assert not (project / "graphs").exists()
    mine = project.write("graphs/g/notes.txt", "mine")
    assert "already exists" in attempt(GOOD, "g", 2)
    assert list(mine.parent.iterdir()) == [mine]


def test_a_failed_write_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="cannot be written"):
        write_folder(tmp_path / "g", {"graph.yaml.j2": b"", "x" * 300: b""})
    assert list(tmp_path.iterdir()) == []


def test_without_the_extra_help_works_and_import_says_what_to_install(project):
    script = "import sys; sys.modules['onnx'] = None; from npuseal.cli import main; main()"
    assert "audit" in project.run(sys.executable, "-c", script, "onnx", "--help").stdout
    project.write("m.onnx", GOOD)
    failure = project.run(sys.executable, "-c", script, "import", "m.onnx", "--name", "g", status=3)
    assert "npuseal[onnx]" in failure.stderr
