"""The NumPy oracle of every operation, against ONNX Runtime."""

import numpy as np
import pytest

from cases import CASES
from models import model_of, run
from npuseal.conformance.vectors import standard_vectors
from npuseal.graph.ops import OPERATIONS, operation_of
from npuseal.graph.oracle import Oracle
from sketches import Sketch


def graph_of(case, dtype):
    sketch = Sketch(dtype)
    return sketch.graph(CASES[case](sketch))


def frames(graph):
    columns = graph.unpack(graph.inputs, standard_vectors(graph))
    return [dict(zip(columns, frame, strict=True)) for frame in zip(*columns.values(), strict=True)]


REAL_CASES = [case for case in CASES if "per-channel" not in case]


def test_every_operation_is_checked():
    assert {graph_of(case, "float16").nodes[-1].op for case in REAL_CASES} == set(OPERATIONS)


@pytest.mark.parametrize("case", REAL_CASES)
def test_real_values_are_those_of_onnx_runtime(case):
    graph = graph_of(case, "float16")
    model, (node,) = model_of(graph), graph.nodes
    constants = {tensor.name: graph.constant(tensor) for tensor in graph.tensors if tensor.is_constant}
    for frame in frames(graph):
        reals = {name: np.float64(values) for name, values in (constants | frame).items()}
        results = operation_of(node).results([reals.get(name) for name in node.inputs])
        for found, expected in zip(results, run(model, {n: np.float32(v) for n, v in frame.items()}), strict=True):
            assert found.shape == expected.shape
            is_defined = np.isfinite(expected)
            np.testing.assert_allclose(found[is_defined], expected[is_defined], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("case", CASES)
def test_codes_are_those_of_onnx_runtime(case, dtype):
    graph = graph_of(case, dtype)
    model, oracle, output = model_of(graph), Oracle(graph), graph.by_name[graph.outputs[-1]]
    unrounded = next(node.input[0] for node in model.graph.node if output.name in node.output)
    if output.scales:  # an index is not rounded
        model.graph.output.add(name=unrounded)
    for frame in frames(graph):
        *_, codes, reals = run(model, frame) * (1 if output.scales else 2)
        is_defined = np.isfinite(reals)
        # float32 and float64 may round a tie apart.
        is_tie = np.abs(reals[is_defined] / (output.scales or [1])[0] % 1 - 0.5) < 1e-3
        assert (np.abs(oracle(frame)[output.name] - codes.astype(int))[is_defined] <= is_tie).all()
