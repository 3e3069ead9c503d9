"""The quantiser's search, judged by the real compiler's cycles and by ONNX Runtime's floats."""

import json
import re

import numpy as np
import onnx
import pytest
from PIL import Image

from models import Net, imported, run, small_cnn
from npuseal.bundle.seal import open_bundle
from npuseal.conformance.probes import Prober
from npuseal.errors import RefusedError
from npuseal.frontends.onnx.part import take_part
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.oracle import Oracle
from npuseal.quantise.search import Search
from projects import stages_run
from sketches import prober
from tflite_files import small_classifier

RANDOM = np.random.default_rng(0)
SMOOTH = np.float32(RANDOM.normal(0, 1, (60, 8, 3, 3)).repeat(4, 2).repeat(4, 3))


def lopsided():
    """Channels of very different sizes meet a Tanh, through which nothing can be equalised."""
    net, sizes = Net(), np.float32(np.geomspace(1, 1e-3, 8))
    x = net.node(
        "Conv",
        net.input("x", [1, 8, 12, 12]),
        np.float32(net.random.normal(0, 0.1, (8, 8, 1, 1)) * sizes[:, None, None, None]),
    )
    x = net.node(
        "Conv", net.node("Tanh", x), np.float32(net.random.normal(0, 0.3, (16, 8, 1, 1)) / sizes[:, None, None])
    )
    for _ in range(6):
        x = net.node("Relu", net.node("Conv", x, net.weights(16, 16, 3, 3), net.weights(16), pads=[1] * 4))
    return net.model(x)


def decibels(model, graph):
    """On samples that no quantiser saw."""
    (x,), (y,), fresh = graph.select(graph.inputs), graph.select(graph.outputs), SMOOTH[40:, None]
    theirs = np.stack([run(model, {"x": each})[0] for each in fresh])
    ours = y.dequantise(Oracle(graph).batch({x.name: x.quantise(fresh)})[y.name])
    return 10 * np.log10(theirs.var() / np.square(ours - theirs).mean())


def searched(model, **options):
    return imported(model, samples={"x": SMOOTH[:40]}, method="search", accept=["lost-output"], **options)


def test_one_sample_is_not_clipped_because_its_errors_happen_to_cancel(context):
    net, x = Net(), np.float32([[[1, 2, 2], [3, 4, 1]], [[1, 5, 5], [6, 8, 2]]])
    model = net.model(net.node("LpNormalization", net.input("x", x.shape), axis=0))
    graph = take_part(OnnxModel(model, "m.onnx"), "m").graph
    search = Search(graph, [{"x": x}], [{"x": x}], prober(context))
    (sums,) = (node.outputs[0] for node in graph.nodes if node.op == "ReduceSum")
    assert search.narrow[sums].scale * 255 > 0.8 * (4**2 + 8**2)


@pytest.mark.slow
def test_it_widens_the_layers_that_need_it_within_the_budget(context):
    model = lopsided()
    (narrow, _), (wide, notes) = searched(model, budget=1), searched(model)
    assert decibels(model, wide) > decibels(model, narrow) + 6
    assert {x.dtype for x in narrow.tensors} == {"uint8", "int32"}
    assert 0 < sum(wide.by_name[node.outputs[0]].dtype == "int16" for node in wide.nodes) < len(wide.nodes) / 2
    (before, _), (after, arithmetic) = (prober(context).estimate(each) for each in (narrow, wide))
    assert before.cycles < after.cycles <= 1.5 * before.cycles
    assert (after.on_shaders(wide), arithmetic.unmodelled) == ([], ())
    assert [each.cycles for each in wide.source.choices if each.is_chosen] == [after.cycles]
    assert "fitted to 32 samples, and judged on 8" in "".join(notes)
    assert "on 8 held-out samples" in wide.source.fidelity.describe()


def test_weights_are_rounded_so_that_their_errors_cancel():
    """The inputs are nearly equal, so only the sum of a filter's errors counts."""
    net, rows = Net(), np.float32(RANDOM.normal(0, 1, (400, 1)) + RANDOM.normal(0, 0.01, (400, 64)))
    weights = np.float32(RANDOM.normal(0, 1, (16, 64)))
    model = net.model(net.node("Gemm", net.input("x", [1, 64]), weights, transB=1))
    (ours,) = imported(model, samples={"x": rows})[0].constants
    errors = (each.sum(1) - weights.sum(1) for each in (ours.dequantise(ours.codes), ours.rounded(weights)))
    assert 3 * np.std(next(errors)) < np.std(next(errors))


def test_an_output_whose_parts_differ_in_size_gets_16_bits():
    net = Net()
    x = net.node("Conv", net.input("x", [1, 8, 12, 12]), net.weights(4, 8, 1, 1))
    model = net.model(net.node("Concat", net.node("Mul", x, np.float32(300)), net.node("Sigmoid", x), axis=1))
    with pytest.raises(RefusedError, match="is lost in the output"):
        imported(model, samples={"x": SMOOTH[:40]})
    graph, _ = searched(model, budget=4)
    assert (graph.by_name[graph.outputs[0]].dtype, graph.source.accepted) == ("int16", ())


def test_a_choice_that_cannot_be_compiled_ends_the_search_and_not_the_build(monkeypatch):
    def estimate(self, graph, real=Prober.estimate):
        if any(x.dtype == "int16" for x in graph.tensors):
            raise RefusedError("it crashed")
        return real(self, graph)

    monkeypatch.setattr(Prober, "estimate", estimate)
    graph, notes = searched(lopsided())
    assert len(graph.source.choices) == 1
    assert "cannot be compiled: it crashed" in "".join(notes)


@pytest.mark.slow
def test_samples_move_per_channel_layers_to_the_nn_engine(context):
    own, _ = imported(data := small_classifier(axis=0))
    (x,) = own.select(own.inputs)
    samples = {x.name: np.float32(RANDOM.uniform(*x.span, (30, *x.shape)))}
    moved, kept = (imported(data, samples=samples, method="search", per_channel=each)[0] for each in (None, "shader"))
    assert kept.digest == own.digest
    assert [bool(prober(context).estimate(each)[0].on_shaders(each)) for each in (own, moved)] == [True, False]
    assert moved.select(moved.inputs + moved.outputs) == own.select(own.inputs + own.outputs)
    assert moved.source.fidelity.worst.snr_db > 20


@pytest.mark.slow
def test_from_a_folder_of_pictures_to_accuracy(project):
    model, _ = small_cnn()
    onnx.save(model, project / "cnn.onnx")
    (project / "pictures").mkdir()
    pixels = RANDOM.integers(0, 256, (30, 3, 3, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    scores = np.concatenate(
        [run(model, {"image": np.float32(each[..., ::-1].transpose(2, 0, 1)[None] / 127.5 - 1)})[0] for each in pixels]
    )
    for index, each in enumerate(pixels):
        Image.fromarray(each).save(project / f"pictures/{index:02}.png")
    labels = (scores.argmax(1) + (np.arange(30) < 6)) % 10
    project.write("pictures/labels.txt", "".join(f"{index:02}.png {label}\n" for index, label in enumerate(labels)))
    project.write("how.toml", 'preset = "signed"\nchannels = "bgr"')
    build = ["model=cnn.onnx", "calibrate=pictures", "preprocess=how.toml", "input=pixels"]

    printed = project.scons(*build, env={"OPENBLAS_NUM_THREADS": "1"}).stdout
    assert re.search(r"held-out samples.*top-1 agreement(.|\n)*time +[\d.]+ ms a frame", printed)
    bundle, digest = open_bundle(project.bundle("cnn").read_bytes(), "b"), project.digest("cnn")
    assert bundle.graph.by_name["pixels"].describe() == "uint8[1, 12, 12, 3], scale 1.0, zero point 0"
    assert b"_PICTURE_STD {1.0, 1.0, 1.0}" in bytes(bundle.member("include/npuseal_cnn.h"))
    project.npuseal("run", "dist/cnn-sim.tar", "stream", "--input", "pictures", "--floats", "--output", "y.npy")
    assert np.abs(np.load(project / "y.npy")[:, 0] - scores).max() < 0.05 * np.ptp(scores)

    evaluate = ["evaluate", "dist/cnn-sim.tar", "--model", "cnn.onnx", "--data", "pictures"]
    accuracy = json.loads(project.npuseal(*evaluate, "--at-least", "0.7", "--json").stdout)["accuracy"]
    assert (accuracy["model"], accuracy["model_interval"]) == (0.8, [0.6269, 0.9049])
    assert "expected at least 90.00% accuracy" in project.npuseal(*evaluate, "--at-least", "0.9", status=1).stderr
    refusal = project.npuseal(*evaluate, "--preprocess", "unit", status=2).stderr
    assert "seals another: stretched, bilinear; RGB bytes as they are, which its graph turns into BGR" in refusal
    project.write("flat/labels.txt", "cat\ndog\n")
    project.write("flat/inner/notes", "")
    Image.fromarray(pixels[0]).save(project / "flat/a.png")
    printed = project.npuseal(*evaluate[:-1], "flat/inner/..").stdout
    assert re.search(r"flat, 1 sample\n +labels +none, so there is no accuracy: labels.txt", printed)
    project.npuseal("report", "dist/cnn-sim.tar", "--output", "page.html")
    assert (project / "page.html").read_text().count("<circle") == len(bundle.graph.source.choices)

    assert "graph" not in stages_run(project.scons(*build, "runtime=openvx"))
    project.scons(*build, "-c")
    project.scons(*build, env={"OPENBLAS_NUM_THREADS": "2", "OPENBLAS_CORETYPE": "Nehalem"})
    assert project.digest("cnn") == digest
    Image.fromarray(pixels[0]).save(project / "pictures/07.png")
    assert "graph" in stages_run(project.scons(*build, "build/sim/cnn/graph.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=m.onnx", "calibrate=d", "budget=0.5"], "a number from 1 to 100"),
        (["model=m.onnx", "calibrate=d", "budget=nan"], "a number from 1 to 100"),
        (["model=m.onnx", "budget=2"], "budget= goes with calibrate="),
        (["graph=erf_mask", "preprocess=unit"], "preprocess= goes with model="),
        (["model=m.onnx", "input=pixels"], "Give preprocess="),
    ],
)
def test_options_that_do_not_go_together(project, arguments, message):
    assert message in project.scons(*arguments, status=2).stderr
