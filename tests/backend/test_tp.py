"""The TP engine's rules: how near they are to the ideal result, and where the simulator showed that they differ."""

import numpy as np
import pytest

from npuseal.backend.chip import tp
from npuseal.graph.model import Tensor
from npuseal.graph.ops.activations import Clip, Erf, LeakyRelu, Relu, Requantize, Sigmoid, Tanh


def tensor(scale, zero_point, dtype="uint8"):
    """`zero_point` is uint8's, and moves with the codes."""
    lowest = np.iinfo(dtype).min
    return Tensor(name="t", shape=(256,), dtype=dtype, scales=[float(scale)], zero_point=int(zero_point) + lowest)


def copy(_, x, y):
    return tp.copy(x, y)


def distance(rule, operation, x, y):
    ideal = y.quantise(operation.evaluate(x.dequantise(np.arange(256))))
    return abs(rule(operation, x, y).astype(int) - ideal)


def encodings():
    random = np.random.default_rng(0)
    for _ in range(60):
        yield tuple(tensor(2 ** random.uniform(-8, -1), random.integers(256)) for _ in "xy")


WITHIN_ONE_CODE = [
    (copy, Requantize()),
    (tp.activation, Relu()),
    (tp.activation, LeakyRelu(alpha=0.1)),
    (tp.activation, Sigmoid()),
    (tp.activation, Tanh()),
    (tp.lookup, Erf()),
]


@pytest.mark.parametrize(("rule", "operation"), WITHIN_ONE_CODE)
def test_a_rule_is_within_one_code_of_the_ideal(rule, operation):
    assert max(distance(rule, operation, x, y).max() for x, y in encodings()) <= 1


@pytest.mark.parametrize(
    ("rule", "low", "high"), [(tp.activation, 0.0, 6.0), (tp.activation, -1.0, 1.0), (tp.lookup, -0.3, 4.1)]
)
def test_a_table_rounds_off_a_corner_by_at_most_a_thirty_second_of_its_value(rule, low, high):
    for x, y in encodings():
        assert distance(rule, Clip(min=low, max=high), x, y).max() <= 1 + max(-low, high) / 32 / y.scales[0]


def test_a_copy_in_one_encoding_changes_no_code():
    for x, _ in encodings():
        assert tp.copy(x, x).tolist() == list(range(256))


@pytest.mark.parametrize(("rule", "operation"), WITHIN_ONE_CODE)
def test_int8_is_uint8_moved_by_128(rule, operation):
    signed = rule(operation, tensor(0.03, 100, "int8"), tensor(0.01, 77, "int8"))
    assert signed.dtype == np.int8
    assert np.array_equal(signed.astype(int) + 128, rule(operation, tensor(0.03, 100), tensor(0.01, 77)))


@pytest.mark.parametrize(
    ("rule", "operation", "x", "y", "code", "seen"),
    [
        (copy, Requantize(), (0.06347132, 0), (0.42810753, 128), 145, 150),
        (copy, Requantize(), (1 / 128, 128), (1 / 16, 21), 4, 6),  # a tie goes to the even code, zero point included
        (tp.activation, Relu(), (0.045494363, 91), (0.058587775, 0), 223, 102),
        (tp.activation, LeakyRelu(alpha=0.3688189685344696), (1 / 256, 218), (1 / 256, 128), 16, 54),
        (tp.activation, Clip(min=-1.0, max=1.0), (0.01322471, 102), (0.02644942, 0), 105, 1),
        (tp.activation, Sigmoid(), (0.00863325, 0), (0.004745341, 0), 186, 175),
        (tp.activation, Tanh(), (0.017906906, 0), (1 / 128, 128), 58, 228),
        (tp.activation, Tanh(), (0.114096895, 179), (0.015533741, 250), 175, 222),  # decided by tanhf's last bit
        (tp.lookup, Erf(), (0.0224154, 52), (0.008891036, 9), 109, 113),
        (tp.lookup, Clip(min=0.0, max=2.6420207023620605), (0.023267921, 0), (0.034787044, 161), 113, 236),
    ],
)
def test_a_rule_differs_from_the_ideal_where_the_simulator_does(rule, operation, x, y, code, seen):
    assert rule(operation, tensor(*x), tensor(*y))[code] == seen
    assert distance(rule, operation, tensor(*x), tensor(*y))[code] == 1
