"""Whatever a pass does, the graph keeps its ends and every code of its results."""

import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cases import MANY_AXES
from npuseal.conformance.vectors import standard_vectors
from npuseal.errors import RefusedError
from npuseal.graph import passes
from npuseal.graph.oracle import Oracle
from npuseal.graph.passes import run_passes
from sketches import Sketch

NCHW, NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def rewritten(graph):
    result, inputs = run_passes(graph), standard_vectors(graph)
    assert result.select(result.inputs + result.outputs) == graph.select(graph.inputs + graph.outputs)
    assert Oracle(result).stream(inputs) == Oracle(graph).stream(inputs)
    return result


def transposed(s, x, perm):
    return s.node("Transpose", x, like=x, perm=perm)


def conv(s, x, filters=4):
    """As a model in NHWC has it."""
    y = s.node("Conv", transposed(s, x, NCHW), s.constant(filters, s.reals[x].shape[3], 1, 1))
    return transposed(s, y, NHWC)


def residual(s, x):
    return conv(s, s.node("Relu", s.node("Add", conv(s, x), x)))


def excited(s, x):
    gains = s.node("Reshape", s.input(4), like=x, shape=[1, 4])
    return conv(s, s.node("Mul", s.node("Add", conv(s, x), s.constant(4)), gains))


def classifier(s, x):
    y = conv(s, x)
    return s.node("Gemm", s.node("Reshape", y, like=y, shape=[1, -1]), s.constant(120, 3))


def pieces(s, x):
    a, b = s.split(conv(s, x), axis=-1, split=[1, 3])
    y = s.node("Softmax", s.node("Concat", b, a, axis=3))
    return conv(s, s.node("Slice", y, starts=[0, 1], ends=[1, 4]))


@pytest.mark.parametrize(
    ("build", "ops"),
    [
        (lambda s, x: conv(s, conv(s, x)), "Transpose Conv Conv Transpose"),
        (residual, "Transpose Conv Add Relu Conv Transpose"),
        (excited, "Transpose Conv Add Reshape Mul Conv Transpose"),
        (
            lambda s, x: conv(s, s.node("Add", s.input(1, 5, 6, 4), conv(s, x))),
            "Transpose Conv Transpose Add Conv Transpose",
        ),
        (pieces, "Transpose Conv Split Concat Softmax Slice Conv Transpose"),
        (classifier, "Transpose Conv Reshape Gemm"),
        (lambda s, x: conv(s, x, filters=1), "Transpose Conv Reshape"),
        (lambda s, x: transposed(s, transposed(s, x, NCHW), NCHW), "Transpose"),
        (lambda s, x: transposed(s, transposed(s, x, NCHW), NHWC), "Reshape"),
        (lambda s, x: s.node("Tanh", transposed(s, x, NCHW)), "Transpose Tanh"),
        (lambda s, x: s.node("Transpose", s.node("Transpose", s.node("Tanh", x), like=x)), "Tanh Transpose Transpose"),
    ],
)
def test_no_transpose_is_left_that_could_be_cancelled(build, ops):
    sketch = Sketch()
    graph = sketch.graph(build(sketch, sketch.input(1, 5, 6, 4)))
    result = rewritten(graph)
    assert [node.op for node in result.nodes] == ops.split()
    assert run_passes(result) is result
    kept = [node for node in graph.nodes if node.op not in {"Transpose", "Reshape"}]
    assert {node.name for node in kept} <= {node.name for node in result.nodes}


@pytest.mark.parametrize("case", MANY_AXES)
def test_only_reshapes_are_left_with_more_than_four_axes(case):
    sketch = Sketch()
    graph = sketch.graph(MANY_AXES[case](sketch))
    result = rewritten(graph)
    (node,) = (each for each in result.nodes if each.op != "Reshape")
    assert node.name == graph.nodes[0].name
    assert max(len(each.shape) for each in result.select(node.inputs + node.outputs)) <= 4
    assert run_passes(result) is result


def test_axes_that_cannot_be_joined_stay():
    sketch = Sketch()
    graph = sketch.graph(sketch.node("Tile", x := sketch.input(2, 2, 2, 2, 2), like=x, repeats=[2, 1, 2, 1, 2]))
    assert run_passes(graph) is graph


def test_a_node_that_moves_before_a_transpose_keeps_the_name_of_its_result():
    sketch = Sketch()
    inner = sketch.node("Tanh", conv(sketch, sketch.input(1, 5, 6, 4)))
    assert rewritten(sketch.graph(conv(sketch, inner))).by_name[inner].shape == (1, 4, 5, 6)


@pytest.mark.parametrize(
    ("op", "bounds", "is_removed"),
    [("Relu", {}, True), ("Clip", {"min": 0, "max": 9}, True), ("Clip", {"min": 0, "max": 0.5}, False)],
)
def test_an_activation_goes_only_if_the_range_does_its_work(op, bounds, is_removed):
    sketch = Sketch()
    x = sketch.node("Tanh", sketch.input(300))
    sketch.types[x]["zero_point"] = 0
    result = rewritten(sketch.graph(sketch.node(op, x, like=x, **bounds)))
    assert [node.op for node in result.nodes] == ["Tanh", op][: 2 - is_removed]


@pytest.mark.parametrize(
    ("op", "x", "weights", "axis", "ops"),
    [
        ("Conv", (1, 2, 5), (3, 2, 1), 0, "Conv"),
        ("Gemm", (2, 4), (4, 3), 1, "Gemm"),
        ("MatMul", (2, 4), (4, 3), 1, "Gemm"),
        ("MatMul", (5, 2, 4), (4, 3), 1, "Reshape Gemm Reshape"),
    ],
)
def test_per_channel_weights_get_a_zero_bias(op, x, weights, axis, ops):
    sketch = Sketch("int8")
    result = rewritten(sketch.graph(sketch.node(op, sketch.input(*x), sketch.constant(*weights, axis=axis))))
    assert [node.op for node in result.nodes] == ops.split()
    assert result.constants[-1].codes.tolist() == [0, 0, 0]


@given(st.data())
def test_random_graphs_keep_their_results(data):
    s = Sketch()
    made = [s.input(*data.draw(st.sampled_from([(2, 2, 2), (1, 2, 3), (2, 1, 1)])))]
    for _ in range(data.draw(st.integers(1, 9))):
        x = data.draw(st.sampled_from(made[-3:]))
        shape = s.reals[x].shape
        peer = data.draw(st.sampled_from([each for each in made if s.reals[each].shape == shape]))
        choices = [
            *[lambda x=x: transposed(s, x, data.draw(st.permutations(range(3))))] * 3,
            lambda x=x, shape=shape: s.node("Reshape", x, like=x, shape=data.draw(st.permutations(shape))),
            lambda x=x, peer=peer: s.node("Sub", x, peer),
            lambda x=x, shape=shape: s.node("Mul", x, s.constant(shape[-1])),
            lambda x=x, peer=peer: s.node("Concat", x, peer, axis=data.draw(st.integers(-3, 2))),
            lambda x=x: s.node("Clip", x, like=x),
        ]
        made.append(choices[data.draw(st.integers(0, len(choices) - 1))]())
    read = {name for node in s.definition["nodes"] for name in node["inputs"]}
    graph = s.graph(*(name for name in made[1:] if name not in read or data.draw(st.booleans())))
    count = lambda graph: sum(node.op == "Transpose" for node in graph.nodes)  # noqa: E731
    assert count(rewritten(graph)) <= count(graph)


def test_a_pass_that_breaks_a_graph_is_named(monkeypatch):
    def reverse_nodes(graph):
        return graph.replace(nodes=graph.nodes[::-1])

    monkeypatch.setattr(passes, "PASSES", (reverse_nodes,))
    sketch = Sketch()
    with pytest.raises(RefusedError, match=r"the pass reverse_nodes broke the graph sketch: .*out of order"):
        run_passes(sketch.graph(conv(sketch, sketch.input(1, 5, 6, 4))))


def test_each_pass_is_logged(caplog):
    sketch = Sketch()
    with caplog.at_level(logging.INFO, "npuseal"):
        run_passes(sketch.graph(residual(sketch, sketch.input(1, 5, 6, 4))))
    assert "sketch: cancel_transposes: 8 nodes to 6" in caplog.messages


@pytest.mark.parametrize(
    ("pad", "ops"),
    [
        ({"pads": [0, 0, 1, 0, 0, 0, 1, 1]}, ["Conv"]),
        ({"pads": [0, 0, 1, 2, 0, 0, 1, 1]}, ["Pad", "Conv"]),  # with the Conv's own, as large as its window
        ({"pads": [1, 0, 1, 0, 0, 0, 1, 1]}, ["Pad", "Conv"]),
        ({"pads": [0, 0, 1, 0, 0, 0, 1, 1], "constant_value": 1.0}, ["Pad", "Conv"]),
        ({"pads": [0, 0, 1, 0, 0, 0, 1, 1], "mode": "edge"}, ["Pad", "Conv"]),
    ],
)
def test_a_convolution_takes_over_the_zeros_of_a_pad(pad, ops):
    s = Sketch()
    padded = s.node("Pad", x := s.input(1, 3, 6, 7), like=x, **pad)
    graph = s.graph(s.node("Conv", padded, s.constant(4, 3, 3, 3), pads=[0, 1, 1, 0], strides=[2, 1]))
    passed, frame = run_passes(graph), np.random.default_rng(0).bytes(graph.frame_bytes(graph.inputs))
    assert [node.op for node in passed.nodes] == ops
    assert Oracle(passed).stream(frame) == Oracle(graph).stream(frame)
