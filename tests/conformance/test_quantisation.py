"""Link 2, and the findings that a build refuses unless they are accepted."""

import json

import numpy as np
import onnx
import pytest

from models import Net, around, imported, small_cnn
from npuseal.bundle.seal import open_bundle
from npuseal.conformance import fidelity
from npuseal.conformance.links import lost_outputs
from npuseal.errors import RefusedError
from npuseal.graph.model import Graph, Tensor
from tflite_files import small_classifier

MODEL, SAMPLES = small_cnn()


def drowned():
    """A small difference of two large values, which no encoding of theirs can hold."""
    net = Net()
    x = net.input("x", [1, 16])
    large = net.node("Add", x, np.float32(np.linspace(-1e7, 1e7, 16)))
    return net.model(net.node("Sub", net.node("Abs", large), np.abs(np.float32(np.linspace(-1e7, 1e7, 16))), name="y"))


ROWS = np.float32(np.random.default_rng(0).uniform(-9, 9, (8, 16)))


def test_one_loud_sample_does_not_hide_that_the_others_are_ruined():
    graph = Graph(
        name="g", tensors=(Tensor(name="y", shape=(16,), dtype="float16"),), nodes=(), inputs=(), outputs=("y",)
    )
    expected = [{"y": row * (1000 if index == 2 else 1)} for index, row in enumerate(ROWS)]
    found = [{"y": each["y"] + 10 * np.sign(row[::-1])} for each, row in zip(expected, ROWS, strict=True)]
    assert fidelity.measure(graph, expected, found)[0].snr_db < 0


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (
            np.concatenate([SAMPLES[:5], SAMPLES[5:6] * 255, SAMPLES[6:]]),
            "reaches 255 in sample 5, and at most 1 in the",
        ),
        (np.repeat(SAMPLES[:1], 3, 0), "all 3 samples are the same"),
        (np.zeros_like(SAMPLES[:1]), "the input 'image' is 0 throughout"),
    ],
)
def test_samples_that_give_no_real_ranges_are_named(samples, message):
    with pytest.raises(RefusedError, match=f"odd-samples: .*{message}"):
        imported(MODEL, samples={"image": samples})


def test_a_float_model_behind_one_dequantise_needs_samples():
    net = Net()
    x = net.node("DequantizeLinear", net.input("x", [1, 16], "uint8"), np.float32(0.1), np.uint8(128))
    model = net.model(
        net.node("MatMul", net.node("Relu", net.node("MatMul", x, net.weights(16, 16))), net.weights(16, 9))
    )
    with pytest.raises(RefusedError, match=r"(?s)guessed-range: .*calibrate=DATA.*accept=guessed-range"):
        imported(model)
    assert imported(model, samples={"x": ROWS})[0].source.accepted == ()


def test_a_range_that_follows_from_the_graph_is_no_guess():
    graph, _ = imported(around(lambda net, x: net.node("Tanh", net.node("Erf", x))))
    assert graph.source.fidelity.worst.snr_db > 30


def test_a_state_that_feeds_a_tanh_keeps_its_range_and_is_measured_over_the_whole_stream():
    net = Net()
    total = net.node("Add", net.input("c", [1, 4]), net.input("x", [1, 4]), name="next")
    model = net.model(net.node("Tanh", total, name="y"), total)
    steps = np.float32(np.concatenate([np.tile([0.5, -0.5], 40), [1] * 30, [-1] * 32, np.tile([0.5, -0.5], 9)]))
    graph, _ = imported(model, samples={"x": np.tile(steps[:, None], 4)}, state={"c": "next"})
    assert graph.by_name["c"].span[1] > 29
    assert graph.source.fidelity.samples == len(steps)


def test_a_quantised_model_and_its_rounding_by_per_channel_nn_are_measured_against_the_model():
    own, rounded = (imported(small_classifier(axis=0), per_channel=each)[0].source for each in ("shader", "nn"))
    assert [each.result for each in (*own.quantisation, *rounded.quantisation)] == ["exact", "within"]
    assert all("the original model on 4 made-up inputs" in each.fidelity.describe() for each in (own, rounded))
    assert own.fidelity != rounded.fidelity


def test_a_stored_warning_of_a_lost_output_is_a_finding():
    warnings = ["the output 'y' is lost: its signal is only 3.0 dB above its error. Try again.", "it is slow"]
    assert [each.finding for each in lost_outputs(warnings)] == ["lost-output"]


@pytest.mark.slow
def test_a_lost_output_is_refused_and_its_acceptance_follows_the_graph(project):
    onnx.save(drowned(), project / "m.onnx")
    np.savez(project / "d.npz", x=ROWS)
    command = ("import", "m.onnx", "--name", "m", "--calibrate", "d.npz")
    assert "lost-output: the output 'y' is lost" in project.npuseal(*command, status=1).stderr
    assert "WRONG" in project.npuseal(*command, "--accept", "lost-output").stdout
    source = json.loads((project / "graphs/m/source.json").read_text())
    project.write("graphs/m/source.json", json.dumps(source | {"accepted": []}))
    assert "accept=lost-output" in project.scons("graph=m", status=1).stderr


@pytest.mark.slow
def test_an_edited_graph_no_longer_claims_to_be_the_model(project):
    project.write("m.tflite", small_classifier())
    project.npuseal("import", "m.tflite", "--name", "m")
    assert "LiteRT" in project.scons("graph=m").stdout
    project.edit("graphs/m/graph.yaml.j2", "scale: 0.125", "scale: 0.25")
    summary = project.scons("graph=m").stdout
    assert "no longer compared with the model" in summary
    assert "LiteRT" not in summary


@pytest.mark.slow
def test_samples_are_run_and_not_sealed_unless_that_is_asked_and_pixels_are_not_taken_for_codes(project):
    onnx.save(MODEL, project / "cnn.onnx")
    np.savez(project / "d.npz", image=SAMPLES)

    def holds_a_sample(*more):
        summary = project.scons("model=cnn.onnx", "calibrate=d.npz", *more).stdout
        graph = open_bundle(data := project.bundle("cnn").read_bytes(), "b").graph
        codes = graph.by_name["image"].quantise(SAMPLES[:1])
        return codes.tobytes() in data, "4 samples too, not sealed" in summary

    assert (holds_a_sample("vectors=samples"), holds_a_sample()) == ((True, False), (False, True))
    np.save(project / "pixels.npy", np.uint8(SAMPLES[:, None] * 99 + 128))
    command = ("run", project.bundle("cnn"), "stream", "--input", "pixels.npy")
    assert "expected floats, found uint8" in project.npuseal(*command, status=2).stderr
    project.npuseal(*command, "--codes")
    failure = project.npuseal(
        "evaluate", project.bundle("cnn"), "--model", "cnn.onnx", "--data", "pixels.npy", status=2
    )
    assert "The model takes floats" in failure.stderr
