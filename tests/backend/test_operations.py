"""Every operation through the real compiler and simulator, and every rule that stops one before it."""

import pytest

from bundles import DEFAULTS, flipped
from cases import CASES, MANY_AXES, conv
from npuseal.errors import InputError
from npuseal.graph.ops import OPERATIONS
from npuseal.policy import Subject, check
from npuseal.policy.elf import parse_elf
from sketches import Sketch, simulate

OTHER_TYPES = ("Tanh", "Add", "Conv-depthwise", "Gemm", "GRUCell")
UNMODELLED = ("GRUCell", "Conv-depthwise-far")  # these have no rule, so they are held to the ideal result
# Their shaders take the vendor many seconds to compile. test_shaders.py has more values for the second kind.
SLOW = ("ConvTranspose-1d", "Log", "MatMul-broadcast", "MaxPool-1d", "Mish")
COVERED = ("Div", "Pow", "Reduce", "Softplus", "Sqrt")


def marks_of(case):
    return [pytest.mark.slow] * case.startswith(SLOW) + [pytest.mark.exhaustive] * case.startswith(COVERED)


def test_every_operation_has_a_case():
    assert set(OPERATIONS) <= set(CASES)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *(pytest.param(case, "uint8", marks=marks_of(case)) for case in CASES),
        *(pytest.param(case, dtype, marks=pytest.mark.slow) for case in OTHER_TYPES for dtype in ("int8", "float16")),
    ],
)
def test_the_simulator_agrees_with_both_references(context, case, dtype):
    sketch = Sketch(dtype)
    comparison, rules = simulate(context, sketch.graph(CASES[case](sketch)))
    has_rule = dtype != "float16" and not case.startswith(UNMODELLED)
    assert ("unmodelled" not in rules) == has_rule
    assert comparison.largest_error <= (0 if has_rule else 1)


# Those that the A733 gives to kernels which no older chip has. They are held to the ideal result.
STREAMED = (
    *("Abs", "Clip", "Elu", "Erf", "Gelu", "HardS", "LeakyRelu", "Log", "Mish", "Neg", "PRelu", "Relu", "Sigmoid"),
    *("Softplus", "Sqrt", "Swish", "Tanh", "Sub", "Mul", "MatMul-broadcast", "GRUCell"),
)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.exhaustive if index % 6 else pytest.mark.slow)
        for index, case in enumerate(CASES)
    ],
)
def test_every_operation_is_right_on_the_a733(context, case):
    sketch = Sketch()
    comparison, rules = simulate(context, sketch.graph(CASES[case](sketch)), "a733")
    assert ("unmodelled" in rules) == (case.startswith(STREAMED) or case in {"MatMul", "Softmax"})
    assert comparison.largest_error <= ("unmodelled" in rules) or case == "Log"  # which has no value at 0


@pytest.mark.parametrize("target", ["a733", "t527"])
def test_the_newest_chips_take_per_channel_weights_on_the_nn_engine(context, target):
    sketch = Sketch("int8")
    comparison, rules = simulate(context, sketch.graph(conv(sketch, (1, 8, 20, 20), (16, 8, 3, 3), axis=0)), target)
    assert (comparison.differing, rules) == (0, ["nn-channel-product"])


@pytest.mark.parametrize(
    "build",
    [
        lambda s: s.node("Conv", s.input(1, 4, 6, 6), s.constant(4, 1, 3, 3, axis=0), group=4),
        lambda s: s.node("MatMul", s.input(2, 3, 8), s.constant(8, 5, axis=1)),
    ],
    ids=["Conv", "MatMul"],
)
def test_per_channel_weights_need_no_bias(context, build):
    sketch = Sketch("int8")
    assert simulate(context, sketch.graph(build(sketch)))[0].differing == 0


@pytest.mark.slow
@pytest.mark.parametrize("case", MANY_AXES)
def test_a_node_may_have_five_or_six_axes(context, case):
    sketch = Sketch()
    comparison, rules = simulate(context, sketch.graph(MANY_AXES[case](sketch)), "imx8mp")
    assert comparison.largest_error <= ("unmodelled" in rules)


def test_a_made_up_vector_that_overflows_float16_is_left_out(context):
    sketch = Sketch("float16")
    large = sketch.node("Mul", sketch.input(40), sketch.constant(40, scale=1.5))
    assert simulate(context, sketch.graph(sketch.node("Tanh", sketch.node("Mul", large, large))))[0].frames < 6


def test_outputs_of_equal_shape_keep_their_order(context):
    sketch = Sketch()
    a, b = sketch.input(40), sketch.input(40)
    first, second = sketch.node("Tanh", a, like=a), sketch.node("Relu", b, like=a)
    assert simulate(context, sketch.graph(second, first))[0].passed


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
        (changed("Conv", {"attributes": {"group": 2}}), "group: "),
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


def test_weights_do_not_pass_through_source_text_and_policy_checks_each_byte(context):
    sketch = Sketch()
    graph = sketch.graph(sketch.node("Gemm", sketch.input(1, 1000), sketch.constant(500, 1000), transB=1))
    x, weights, y = graph.tensors
    spelt = b"/dev/" + weights.data[5:]  # weights may spell anything
    graph = graph.replace(tensors=(x, weights.model_copy(update={"data": spelt}), y))
    program = context.programs(DEFAULTS.target("sim")).compile_program(graph)
    assert len(program.source) < 3000

    def failed(binary):
        report = check(DEFAULTS.policy("compile"), Subject(parse_elf(binary, "b"), graph=graph))
        return [finding.message for result in report.results for finding in result.findings]

    assert failed(program.binary) == []
    altered = flipped(program.binary, program.binary.index(spelt) + 499_999)
    assert failed(altered) == ["the constant 't1' differs from the graph's"]


@pytest.mark.slow
def test_every_shipped_graph_builds(project):
    assert project.scons("graph=all", "-j2").stdout.count("on the simulator, not on hardware") == 5
