"""16-bit fixed point through the real compiler and simulator."""

import numpy as np
import pytest

from cases import CASES, conv
from npuseal import Encoding, GraphBuilder
from npuseal.errors import InputError, RefusedError
from npuseal.quantise.encodings import encoded, fitting
from npuseal.quantise.legalise import legalise
from sketches import Sketch, simulate

EXACT = (
    "Conv",
    "Conv-depthwise",
    "Gemm",
    "Add",
    "Sub",
    "Mul",
    "Relu",
    "Sigmoid",
    "Tanh",
    "HardSwish",
    "Swish",
    "Concat",
)


@pytest.mark.parametrize("case", EXACT)
def test_a_wide_node_is_exact(context, case):
    sketch = Sketch("int16")
    comparison, rules = simulate(context, sketch.graph(CASES[case](sketch)), "imx8mp")
    assert "unmodelled" not in rules
    assert comparison.differing == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *("Swish", "Relu", "Gelu", "Gelu-tanh", "Mish", "Elu", "Log"),
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("Sigmoid", "Tanh", "Softplus", "Erf", "Exp", "Abs")),
    ],
)
def test_every_wide_code_of_an_activation_is_exact_at_coarse_and_fine_positions(context, case):
    op, _, approximate = case.partition("-")
    attributes = {"approximate": approximate} if approximate else {}
    builder = GraphBuilder("tables")
    for name, position, finer in (("coarse", 10, 0), ("middle", 12, 1), ("fine", 15, 3)):
        builder.input(name, [256, 256], Encoding(dtype="int16", position=position))
        builder.node(op, [name], {f"{name}_y": Encoding(dtype="int16", position=position + finer)}, attributes)
    graph = builder.build(["coarse_y", "middle_y", "fine_y"])
    frames = dict.fromkeys(graph.inputs, np.arange(-(2**15), 2**15, dtype=np.int16).reshape(1, 256, 256))
    comparison, rules = simulate(context, graph, "imx8mp", frames)
    assert "unmodelled" not in rules
    assert comparison.differing == 0


@pytest.mark.slow
def test_a_table_from_8_bits_to_16_is_exact_at_many_scales(context):
    builder, scales = GraphBuilder("scales"), np.geomspace(0.01, 0.03, 150)
    for index, scale in enumerate(scales):
        builder.input(f"x{index}", [1, 256], Encoding(dtype="uint8", scales=[scale], zero_point=128))
        builder.node("HardSwish", [f"x{index}"], {f"y{index}": Encoding(dtype="int16", position=13)})
    graph = builder.build([f"y{index}" for index in range(len(scales))])
    comparison, rules = simulate(context, graph, "imx8mp")
    assert (comparison.differing, set(rules)) == (0, {"tp-activation"})


def test_an_activation_is_never_given_a_position_that_the_vendor_gets_wrong(context):
    builder = GraphBuilder("faint")
    builder.input("x", [1, 256], fine := Encoding(dtype="int16", position=18))
    builder.node("Erf", ["x"], {"y": fine})
    with pytest.raises(RefusedError):
        simulate(context, graph := builder.build(["y"]), "imx8mp")
    narrow = graph.with_tensors([encoded(graph.by_name["x"], fitting(-0.1, 0.1, "uint8"))])
    assert [simulate(context, legalise(each)[0], "imx8mp")[0].differing for each in (graph, narrow)] == [0, 0]


@pytest.mark.parametrize("target", ["sim", *(pytest.param(x, marks=pytest.mark.slow) for x in ("imx8mp", "a311d"))])
def test_a_network_may_change_its_width_both_ways(context, target):
    s = Sketch()
    x = s.node("Conv", s.input(1, 8, 8, 8), s.constant(8, 8, 3, 3))
    s.dtype = "int16"
    x, weights = s.node("Requantize", x), s.constant(8, 8, 1, 1)
    x = s.node("Relu", s.node("Conv", x, weights, s.bias(8, x, weights)))
    s.dtype = "uint8"
    comparison, rules = simulate(
        context, s.graph(s.node("Conv", s.node("Requantize", x), s.constant(4, 8, 1, 1))), target
    )
    assert "unmodelled" not in rules
    assert comparison.differing == 0


def test_a_grouped_linear_layer_is_exact(context):
    s = Sketch("int16")
    comparison, rules = simulate(context, s.graph(conv(s, (1, 96, 1), (32, 24, 1), group=4)), "imx8mp")
    assert (comparison.differing, rules) == (0, ["tp-wide-product"])


def test_what_the_vendor_gets_wrong_in_16_bits_is_refused():
    s = Sketch("int16")
    with pytest.raises(InputError, match="no right kernel for it in int16"):
        s.graph(CASES["PRelu"](s))
    s = Sketch("int16")
    x, s.dtype = s.input(1, 4, 6, 6), "uint8"
    with pytest.raises(InputError, match="expected all uint8, all int8, all int16"):
        s.graph(s.node("Conv", x, s.constant(4, 4, 1, 1)))
