"""`stream=AXIS`. ONNX Runtime, on the whole sequence, says what the frames must give."""

import numpy as np
import onnx
import pytest

from models import Net, imported, run
from npuseal.conformance.fidelity import outputs_of
from npuseal.errors import InputError, RefusedError
from npuseal.graph.oracle import Oracle

SEQUENCE = np.float32(np.random.default_rng(0).normal(0, 1, (1, 4, 60)))
FRAMES = SEQUENCE.transpose(2, 0, 1)[..., None]


def sequence_model(pads=(2, 0), cell="GRU", last=lambda _, x: x, **attributes):
    net, gates = Net(opset=13), {"GRU": 3, "LSTM": 4}[cell]
    x = net.node("Pad", net.input("x", [1, 4, "time"]), [0, 0, 4, 0, 0, 0])
    x = net.node("Conv", net.node("Conv", x, net.weights(6, 4, 3), dilations=[2]), net.weights(6, 6, 3), pads=pads)
    weights = net.weights(1, gates * 8, 6), net.weights(1, gates * 8, 8)
    x = net.node(cell, net.node("Transpose", x, perm=[2, 0, 1]), *weights, hidden_size=8, **attributes)
    return net.model(net.node("Identity", last(net, x), name="y"))


@pytest.mark.parametrize(("cell", "axis", "pairs"), [("GRU", "time", 3), ("LSTM", "2", 4)])
def test_frames_give_what_the_whole_sequence_does(cell, axis, pairs):
    graph, _ = imported(model := sequence_model(cell=cell), samples={"x": FRAMES}, stream=axis)
    found = np.concatenate([each["y"] for each in outputs_of(graph, Oracle(graph), [{"x": x} for x in FRAMES])])
    (expected,) = run(model, {"x": SEQUENCE})
    assert np.std(found - expected) < np.std(expected) / 20
    assert len(graph.state) >= pairs


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (sequence_model(pads=(1, 1)), "Conv 'conv2' looks 1 frame ahead"),
        (sequence_model(direction="reverse"), "runs backwards in time"),
        (
            sequence_model(last=lambda net, x: net.node("Softmax", x, axis=0)),
            "not what it gives for the whole sequence",
        ),
        (sequence_model(last=lambda net, x: net.node("ReduceMean", x, axes=[0])), "has no time axis"),
    ],
)
def test_a_model_that_needs_the_future_is_refused(model, message):
    with pytest.raises(RefusedError, match=message):
        imported(model, samples={"x": FRAMES}, stream="time")


@pytest.mark.parametrize("axis", ["t", "1", "7"])
def test_an_axis_that_is_not_open_is_named(axis):
    with pytest.raises(InputError, match=r"found 'x' \[1, 4, time\]"):
        imported(sequence_model(), samples={"x": FRAMES}, stream=axis)


@pytest.mark.slow
def test_the_runner_carries_its_state_and_evaluate_streams_the_model_too(project):
    onnx.save(model := sequence_model(), project / "m.onnx")
    np.save(project / "frames.npy", FRAMES)
    assert (
        "carried rightly"
        in project.scons("model=m.onnx", "stream=time", "calibrate=frames.npy", "method=minmax").stdout
    )
    project.npuseal("run", "dist/m-sim.tar", "stream", "--input", "frames.npy", "--floats", "--output", "y.npy")
    (expected,) = run(model, {"x": SEQUENCE})
    assert np.std(np.load(project / "y.npy")[:, 0] - expected) < np.std(expected) / 20
    project.npuseal("evaluate", "dist/m-sim.tar", "--model", "m.onnx", "--data", "frames.npy", "--at-least", "0.8")
