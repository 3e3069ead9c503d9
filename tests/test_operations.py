"""Every operation through the real compiler and simulator, and every rule that stops one before it."""

import os
import re

import pytest

from bundles import DEFAULTS, flipped
from npuseal.elf import parse_elf
from npuseal.errors import InputError
from npuseal.graph.ops import OPERATIONS
from npuseal.policy import Subject, check
from sketches import Sketch, simulate


def conv(s, shape, filters, *, axis=None, bias=True, **attributes):
    x, weights = s.input(*shape), s.constant(*filters, axis=axis)
    return s.node("Conv", x, weights, *([s.bias(filters[0], x, weights)] if bias else []), **attributes)


def gemm(s, *, axis=None, transposed=1):
    x, weights = s.input(2, 24), s.constant(*(10, 24)[:: 1 if transposed else -1], axis=axis)
    return s.node("Gemm", x, weights, s.bias(10, x, weights), transB=transposed)


def gru(s):
    x, state = s.input(1, 12), s.input(1, 8, scale=1 / 128)
    weights, recurrent = s.constant(24, 12), s.constant(24, 8)
    biases = s.bias(24, x, weights), s.bias(24, state, recurrent)
    return s.node("GRUCell", x, state, weights, recurrent, *biases, like=state, linear_before_reset=1)


def moved(s, op, **attributes):
    return s.node(op, x := s.input(2, 3, 4, 5), like=x, **attributes)


CASES = {
    **{op: lambda s, op=op: s.node(op, s.input(2, 150)) for op in ("Erf", "Sigmoid", "Tanh", "Relu")},
    "LeakyRelu": lambda s: s.node("LeakyRelu", s.input(300), alpha=0.2),
    "Clip": lambda s: s.node("Clip", s.input(300), min=-0.5, max=2),
    "Clip-unbounded": lambda s: s.node("Clip", s.input(300)),
    "Add": lambda s: s.node("Add", s.input(2, 3, 16), s.constant(3, 1, scale=0.01)),
    "Sub": lambda s: s.node("Sub", s.input(16), s.input(4, 16, scale=0.013)),
    "Mul": lambda s: s.node("Mul", s.input(1, 4, 6, 6), s.input(1, 4, 1, 1)),
    "Conv": lambda s: conv(s, (1, 3, 9, 12), (4, 3, 3, 2), strides=[1, 2], pads=[1, 0, 2, 1]),
    "Conv-dilated": lambda s: conv(s, (2, 3, 10, 12), (4, 3, 3, 3), dilations=[2, 3], bias=False),
    "Conv-1d": lambda s: conv(s, (1, 4, 21), (6, 4, 3), strides=[2], pads=[2, 0]),
    "Conv-depthwise": lambda s: conv(s, (1, 4, 8, 8), (8, 1, 3, 3), group=4, pads=[1, 1, 1, 1]),
    "Conv-depthwise-1d": lambda s: conv(s, (1, 4, 16), (4, 1, 3), group=4, dilations=[2]),
    "Conv-per-channel": lambda s: conv(s, (1, 4, 6, 6), (4, 1, 3, 3), group=4, axis=0),
    "Gemm": gemm,
    "Gemm-untransposed": lambda s: gemm(s, transposed=0),
    "Gemm-per-channel": lambda s: gemm(s, axis=1, transposed=0),
    "MatMul": lambda s: s.node("MatMul", s.input(2, 4, 8), s.input(2, 8, 5)),
    "MatMul-broadcast": lambda s: s.node("MatMul", s.input(2, 4, 8), s.input(8, 5)),
    "MatMul-constant": lambda s: s.node("MatMul", s.input(2, 4, 8), s.constant(8, 5)),
    "MaxPool": lambda s: s.node("MaxPool", s.input(1, 3, 9, 8), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]),
    "MaxPool-1d": lambda s: s.node("MaxPool", s.input(1, 3, 9), kernel_shape=[2], strides=[2]),
    "AveragePool": lambda s: s.node("AveragePool", s.input(1, 3, 8, 8), kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    "AveragePool-counting-pads": lambda s: s.node(
        "AveragePool", s.input(1, 3, 8, 8), kernel_shape=[3, 2], pads=[1, 1, 1, 0], count_include_pad=1
    ),
    "GlobalAveragePool": lambda s: s.node("GlobalAveragePool", x := s.input(1, 6, 5, 7), like=x),
    "Softmax": lambda s: s.node("Softmax", s.input(3, 10)),
    "Softmax-axis": lambda s: s.node("Softmax", s.input(2, 5, 3), axis=1),
    "Reshape": lambda s: moved(s, "Reshape", shape=[0, -1, 6]),
    "Transpose": lambda s: moved(s, "Transpose", perm=[0, 2, 3, 1]),
    "Slice": lambda s: moved(s, "Slice", starts=[1, -4], ends=[3, 99], axes=[1, -1], steps=[1, 2]),
    "Concat": lambda s: s.node("Concat", s.input(2, 3, 4), s.input(2, 1, 4, scale=0.02), s.constant(2, 2, 4), axis=1),
    "GRUCell": gru,
}
OTHER_TYPES = ("Tanh", "Add", "Conv-depthwise", "Gemm", "GRUCell")


def test_every_operation_has_a_case():
    assert set(OPERATIONS) <= set(CASES)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "uint8") for case in CASES), *((case, dtype) for case in OTHER_TYPES for dtype in ("int8", "float16"))],
)
def test_the_simulator_agrees_with_the_oracle(workshop, case, dtype):
    sketch = Sketch(dtype)
    comparison = simulate(workshop, sketch.graph(CASES[case](sketch)))
    assert comparison.passed, comparison.describe()


def test_outputs_of_equal_shape_keep_their_order(workshop):
    sketch = Sketch()
    a, b = sketch.input(40), sketch.input(40)
    first, second = sketch.node("Tanh", a, like=a), sketch.node("Relu", b, like=a)
    assert simulate(workshop, sketch.graph(second, first)).passed


def link(s, x):
    """A random operation on [1, C, H, W] that keeps that form."""
    _, channels, height, width = s.reals[x].shape
    pick = lambda *choices: choices[s.random.integers(len(choices))]  # noqa: E731

    def convolution():
        group = pick(1, channels)
        weights = s.constant(channels if group > 1 else pick(2, 4), channels // group, pick(1, 3), 3)
        pad = s.reals[weights].shape[2] // 2
        return s.node("Conv", x, weights, s.bias(len(s.reals[weights]), x, weights), group=group, pads=[pad, 1, pad, 1])

    return pick(
        convolution,
        convolution,
        lambda: s.node(pick("Relu", "Tanh", "Sigmoid", "Erf", "LeakyRelu"), x),
        lambda: s.node(pick("Add", "Sub", "Mul"), x, s.constant(channels, 1, 1, scale=0.01)),
        lambda: s.node(pick("MaxPool", "AveragePool"), x, like=x, kernel_shape=[min(2, height), min(2, width)]),
        lambda: s.node("Transpose", x, like=x, perm=[0, *map(int, s.random.permutation([1, 2, 3]))]),
        lambda: s.node("Reshape", x, like=x, shape=[1, channels, width, height]),
        lambda: s.node("Slice", x, like=x, starts=[width // 3], ends=[width], axes=[3]),
        lambda: s.node("Concat", x, s.input(1, 1, height, width), axis=1),
    )()


@pytest.mark.parametrize("seed", range(int(os.environ.get("NPUSEAL_CHAINS", "5"))))
def test_random_chains_agree_with_the_oracle(workshop, seed):
    sketch = Sketch(seed=seed)
    x = sketch.input(1, 3, 8, 10)
    for _ in range(5):
        x = link(sketch, x)
    graph = sketch.graph(x, tolerance=3)  # a later node can magnify an earlier one's rounding
    comparison = simulate(workshop, graph)
    assert comparison.passed, ([node.op for node in graph.nodes], comparison.describe())


def changed(case, node=None, constant=None, dtype="uint8"):
    """A good case, with changes to its node or to its last constant."""

    def build():
        sketch = Sketch(dtype)
        output = (CASES[case] if isinstance(case, str) else case)(sketch)
        sketch.definition["nodes"][-1] |= node or {}
        if constant:
            sketch.definition["constants"][max(sketch.definition["constants"])] |= constant
        return sketch.graph(output)

    return build


def per_channel(op):
    def build(s):
        x, weights = s.input(4), s.constant(4, axis=0)
        return s.node(op, x, weights)

    return changed(build)


def rewired(case, *order):
    return changed(case, {"inputs": [f"t{index}" for index in order]})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (per_channel("Add"), "Add 't2': 't1' has per-channel scales(.|\n)*Give it one scale"),
        (per_channel("Mul"), "Mul 't2': 't1' has per-channel scales"),
        (changed("MatMul", {"op": "Add"}), r"\[2, 4, 8\] and \[2, 8, 5\] do not broadcast"),
        (changed("Conv", constant={"scale": 0.5}), r"Conv 't3': the bias 't2': expected scale 0.00010416"),
        (changed("Conv", constant={"zero_point": 1}), "and zero point 0"),
        (changed("Conv", constant={"file": "t1.npy"}), "expected int32, but t1.npy holds uint8"),
        (changed("Conv", constant={"file": "../w.npy"}), "cannot be read"),
        (changed("Conv", {"attributes": {"group": 2}}), "group: .*expected 1, or 3"),
        (changed("Conv", {"attributes": {"strides": [1]}}), "strides: .*expected 2 numbers"),
        (changed("Conv", {"attributes": {"dilations": [9, 9]}}), "does not fit"),
        (changed("Conv", {"attributes": {"pads": [3, 0, 0, 0]}}), "less than the window"),
        (changed("Conv", {"attributes": {"kernel_shape": [3, 3]}}), r"expected shape \[4, 3, 3, 3\]"),
        (changed("Conv-per-channel", dtype="float16"), "on 8-bit data"),
        (changed("Gemm", {"attributes": {}}), r"expected shape \[24, 24\], found \[10, 24\]"),
        (changed("Gemm", {"attributes": {"transB": 1, "alpha": 2}}), "alpha: expected 1"),
        (changed(lambda s: s.node("Gemm", s.input(2, 3), s.input(3, 4))), "must be a constant\nMatMul"),
        (changed("MatMul", {"op": "Gemm"}), "expected two axes"),
        (rewired("MatMul", 1, 0), r"expected shape \[2, 5, 8\]"),
        (rewired("GRUCell", 0, 1, 3, 2, 4, 5), r"expected shape \[24, 12\]"),
        (changed("GRUCell", {"attributes": {}}), "wrong values"),
        (changed("Clip", {"attributes": {"min": 2, "max": 1}}), "expected at most max"),
        (changed("Relu", {"op": "GlobalAveragePool"}), r"expected \[N, C, W\] or"),
        (changed("Softmax", {"attributes": {"axis": 2}}), r"expected an axis of \[3, 10\]"),
        (changed("Reshape", {"attributes": {"shape": [7, -1]}}), "cannot be reshaped"),
        (changed("Relu", {"op": "Reshape", "attributes": {"shape": [-1]}}), "expected the quantisation of"),
        (changed("Transpose", {"attributes": {"perm": [0, 1, 1, 2]}}), "each of 0 to 3 once"),
        (changed("Concat", {"attributes": {"axis": 0}}), "differ only along axis 0"),
        (changed("Slice", {"attributes": {"starts": [2], "ends": [2]}}), "is empty"),
        (changed("Slice", {"attributes": {"starts": [0], "ends": [1, 1]}}), "of one length"),
        (changed(lambda s: s.node("Add", s.input(4), s.node("Relu", s.constant(4)))), "every input is a constant"),
    ],
)
def test_a_refusal_names_the_node_and_says_what_would_work(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_weights_do_not_pass_through_source_text_and_policy_checks_each_byte(workshop):
    sketch = Sketch()
    graph = sketch.graph(sketch.node("Gemm", sketch.input(1, 1000), sketch.constant(500, 1000), transB=1))
    graph = graph.model_copy(update={"weights": b"/dev/" + graph.weights[5:]})  # weights may spell anything
    program = workshop.programs(DEFAULTS.target("sim")).compile_program(graph)
    assert len(program.source) < 3000

    def failed(binary):
        report = check(DEFAULTS.policy("compile"), Subject(parse_elf(binary, "b"), graph=graph))
        return [finding.message for result in report.results for finding in result.findings]

    assert failed(program.binary) == []
    altered = flipped(program.binary, program.binary.index(graph.weights) + 499_999)
    assert failed(altered) == ["the constant 't1' differs from the graph's"]


def test_every_shipped_graph_builds(project):
    assert project.scons("graph=all", "-j2").stdout.count("on the simulator, not on hardware") == 5


def test_every_board_gets_an_nbg_for_its_own_chip(project):
    products = {"stm32mp25": "0x15", "a311d": "0x88", "s905d3": "0x99", "imx8mp": "0x9f"}
    summaries = project.scons("graph=erf_mask", f"target={','.join(products)}", "-j2").stdout
    assert dict(re.findall(r"Sealed dist/erf_mask-(\w+).tar\n.*\n.*product (\w+)", summaries)) == products
