"""TFLite's variables and LSTM become state. Over a stream, the graph must follow LiteRT."""

import os
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from npuseal import import_model
from npuseal.errors import RefusedError
from npuseal.graph.oracle import Oracle
from npuseal.graph.state import State
from tflite_files import TfliteNet, litert_stream

FRAMES = 12


def delay_line(start=-3):
    """As a streaming convolution is exported: a variable holds the last frames, and begins as `start`."""
    net = TfliteNet()
    main, net.graph = net.graph, schema.SubGraphT()
    net.graph.tensors, net.graph.operators, net.graph.inputs, net.graph.outputs = [], [], [], []
    net.model.subgraphs.append(net.graph)

    def handle():
        return net.op("VAR_HANDLE", [], net.tensor([], None, dtype="resource"), container="", sharedName="past")

    net.op("ASSIGN_VARIABLE", [handle(), net.tensor((1, 8), data=[start] * 8)], [])
    net.graph = main
    net.op("CALL_ONCE", [], [], initSubgraphIndex=1)
    past = net.op("READ_VARIABLE", [variable := handle()], net.tensor((1, 8)))
    both = net.op("CONCATENATION", [past, net.input((1, 4))], net.tensor((1, 12)), axis=1)
    net.op("ASSIGN_VARIABLE", [variable, net.op("SLICE", [both, [0, 4], [1, 8]], net.tensor((1, 8)))], [])
    return net.file(net.op("FULLY_CONNECTED", [both, net.weights((5, 12)), None], net.tensor((1, 5))))


def float_lstm():
    net = TfliteNet("float32")

    def weights(*shape):
        return [net.tensor(shape, data=net.random.normal(0, 0.4, shape)) for _ in range(4)]

    variables = [net.tensor((1, 6)) for _ in range(2)]
    for each in variables:
        net.graph.tensors[each.index].isVariable = True
    inputs = [net.input((1, 2, 4), name="x"), *weights(6, 4), *weights(6, 6), *[None] * 3, *weights(6), None, None]
    options = {"fusedActivationFunction": "TANH", "cellClip": 1.0}
    return net.file(net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [*inputs, *variables], net.tensor((1, 2, 6)), **options))


def streamed(graph, frames):
    state = State(graph)
    (x,), (y,) = state.view.inputs, state.view.outputs
    return np.stack([state.step(Oracle(graph), {x: frame})[y] for frame in frames])


def test_a_variable_is_carried_as_litert_carries_it(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(delay_line())
    graph, frames = import_model(path, "m").graph, np.random.default_rng(0).integers(-99, 99, (FRAMES, 1, 4), np.int8)
    assert len(graph.state) == 1
    np.testing.assert_allclose(streamed(graph, frames), litert_stream(delay_line(), frames).astype(int), atol=1)


def test_a_variable_that_does_not_begin_as_zero_is_refused(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(delay_line(start=7))
    with pytest.raises(RefusedError, match="a variable must begin as zeros"):
        import_model(path, "m")


@pytest.mark.parametrize(("method", "error"), [("float16", 0.003), ("minmax", 0.05)])
def test_a_float_lstm_is_calibrated_on_a_stream_and_keeps_its_state(tmp_path, method, error):
    (path := tmp_path / "m.tflite").write_bytes(float_lstm())
    frames = np.float32(np.random.default_rng(0).uniform(-2, 2, (5 * FRAMES, 1, 2, 4)))
    np.savez(tmp_path / "data.npz", x=frames)
    graph = import_model(path, "m", calibrate=tmp_path / "data.npz", method=method).graph
    x, y = graph.select([graph.inputs[0], graph.outputs[0]])
    found = y.dequantise(streamed(graph, x.quantise(frames[:FRAMES])))
    np.testing.assert_allclose(found, litert_stream(float_lstm(), frames[:FRAMES]), atol=error)


if folder := os.environ.get("NPUSEAL_MODEL_CORPUS"):

    def test_a_public_integer_lstm_follows_litert():
        graph = import_model(path := Path(folder, "dtln_int8.tflite"), "m").graph
        x = graph.by_name[graph.inputs[0]]
        frames = x.quantise(np.random.default_rng(0).rayleigh(0.3, (FRAMES, *x.shape)))
        expected = litert_stream(path.read_bytes(), frames).astype(int)
        forgetful = np.concatenate([streamed(graph, frames[index : index + 1]) for index in range(FRAMES)])
        assert np.abs(streamed(graph, frames) - expected).mean() < 1
        assert np.abs(forgetful - expected).mean() > 3
