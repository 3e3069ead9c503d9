"""The shader cores' rules stay within one code of the ideal result, and round as the simulator was seen to."""

import numpy as np
import pytest

from npuseal.backend.chip import shader
from npuseal.graph.model import Tensor
from npuseal.graph.ops.windows import AveragePool, GlobalAveragePool

DTYPES = pytest.mark.parametrize("dtype", ["uint8", "int8"])
SEEDS = range(10)


def tensor(scale, zero_point=0, shape=(1,), dtype="uint8"):
    return Tensor(name="t", shape=shape, dtype=dtype, scales=[float(scale)], zero_point=zero_point)


class Random:
    def __init__(self, dtype, seed):
        self.dtype, self.generator = dtype, np.random.default_rng(seed)

    def codes(self, *shape):
        return self.generator.integers(0, 256, shape, np.uint8).view(self.dtype)

    def tensor(self, *shape, scale=0.1):
        return tensor(scale * self.generator.uniform(0.2, 2), self.codes(1).item(), shape, self.dtype)


def assert_near(codes, reals, y):
    assert (codes.dtype, codes.shape) == (y.dtype, reals.shape)
    assert np.abs(codes.astype(int) - y.quantise(reals)).max() <= 1


@DTYPES
def test_products_are_near_the_ideal(dtype):
    for seed in SEEDS:
        random = Random(dtype, seed)
        x, b, y = random.tensor(), random.tensor(), random.tensor(scale=1)
        scales = random.generator.uniform(0.01, 0.2, 4).tolist()
        weights = Tensor(name="w", shape=(4, 1), dtype="int8", scales=scales, axis=0)
        sums, bias = random.generator.integers(-9000, 9000, (200, 4)).astype(float), np.int32([-900, 0, 7, 500])
        assert_near(shader.convolution(sums, bias, x, weights, y), (sums + bias) * x.scales[0] * scales, y)
        assert_near(shader.matmul(sums, x, b, y), sums * x.scales[0] * b.scales[0], y)


@DTYPES
@pytest.mark.parametrize(("side", "count"), [(8, 64), (16, 64), (17, 40), (3, 9)])
def test_averages_are_near_the_ideal(dtype, side, count):
    pool = AveragePool(kernel_shape=(8, 8), strides=(8, 8)) if side > 3 else GlobalAveragePool()
    for seed in SEEDS:
        random = Random(dtype, seed)
        x, y = random.tensor(1, 200, side, side), random.tensor(1, 200, *[max(side // 8, 1)] * 2)
        sums = (random.codes(200, count).astype(float) - x.zero_point).sum(-1)
        reals = sums * x.scales[0] / count
        assert_near(shader.average(sums, count, x, y, pool), reals, y)
        assert_near(shader.mean(sums, count, x, y), reals, y)
        for is_depthwise in (False, True):
            assert_near(shader.average_by_convolution(sums, count, x, y, is_depthwise=is_depthwise), reals, y)


@DTYPES
@pytest.mark.parametrize("rule", [shader.maximum, shader.copy])
def test_a_change_of_scale_is_near_the_ideal_and_none_changes_nothing(dtype, rule):
    for seed in SEEDS:
        random = Random(dtype, seed)
        x, y, codes = random.tensor(), random.tensor(), random.codes(500)
        assert_near(rule(codes, x, y), x.dequantise(codes), y)
        assert np.array_equal(rule(codes, x, x), codes)


@DTYPES
@pytest.mark.parametrize(
    ("rule", "ideal"), [(shader.add, np.add), (shader.subtract, np.subtract), (shader.multiply, np.multiply)]
)
@pytest.mark.parametrize("shape", [(6, 20, 30), (1, 20, 1)])
def test_elementwise_rules_are_near_the_ideal(dtype, rule, ideal, shape):
    for seed in SEEDS:
        random = Random(dtype, seed)
        a, b, y = random.tensor(*shape), random.tensor(6, 20, 30), random.tensor(scale=0.4)
        first, second = random.codes(*a.shape), random.codes(*b.shape)
        assert_near(rule(first, second, a, b, y), ideal(a.dequantise(first), b.dequantise(second)), y)


@DTYPES
@pytest.mark.parametrize(("shape", "axis"), [((9, 2), 1), ((9, 10), -1), ((2, 1024), 1), ((5, 4, 3), 0), ((7, 1), 0)])
def test_softmax_is_near_the_ideal(dtype, shape, axis):
    for seed in SEEDS[:3]:
        random = Random(dtype, seed)
        x, y = random.tensor(*shape), tensor(1 / 256, int(np.iinfo(dtype).min), shape, dtype)
        codes = random.codes(2, *shape)
        powers = np.exp(x.dequantise(codes))
        reals = powers / powers.sum(axis % len(shape) + 1, keepdims=True)
        assert_near(shader.softmax(codes, axis, x, y), reals, y)


# In each case below, the simulator gave this code and the ideal result is its neighbour.


def test_products_round_as_on_the_simulator():
    x, weights, y = tensor(0.1905881, 101), tensor(0.0454173, dtype="int8"), tensor(0.069247976, 80)
    assert shader.convolution(np.array([289.0]), np.int32([163]), x, weights, y) == 136
    a, b, y = tensor(0.015625, 127), tensor(0.015450912, 124), tensor(0.001448523, 66)
    assert shader.matmul(np.array([57.0]), a, b, y) == 76


@pytest.mark.parametrize(
    ("total", "count", "x", "y", "window", "code"),
    [
        (615, 125, tensor(0.16868481, 126, (1, 1, 25, 5)), tensor(0.013494785, 116), (25, 5), 178),
        (-153, 6, tensor(0.10576275, 126, (1, 1, 12, 12)), tensor(0.10576275, 126), (3, 3), 101),
        (306, 16, tensor(0.18163231, 126, (1, 1, 16, 16)), tensor(0.13622424, 150), (4, 4), 176),
    ],
    ids=["whole channel", "padding left out", "any other window"],
)
def test_averages_round_as_on_the_simulator(total, count, x, y, window, code):
    assert shader.average(np.array([float(total)]), count, x, y, AveragePool(kernel_shape=window)) == code


def test_other_pools_round_as_on_the_simulator():
    assert shader.mean(np.array([-3135.0]), 256, tensor(0.070447855, 142), tensor(0.0060541127, 153)) == 10
    assert shader.maximum(np.uint8([186]), tensor(0.087304465, 107), tensor(0.17460893, 105)) == 144
    x, y = tensor(0.1772475, 135), tensor(0.1063485, 94)
    assert shader.average_by_convolution(np.array([33.0]), 10, x, y, is_depthwise=True) == 100


@pytest.mark.parametrize(
    ("rule", "codes", "tensors", "code"),
    [
        (shader.add, (113, 229), [(0.06671332, 121), (0.04002799, 124), (0.13342664, 115)], 142),
        (shader.subtract, (158, 145), [(0.125, 159), (0.375, 157), (0.41666666, 98)], 108),
        (shader.multiply, (135, 24), [(0.1621959, 130), (0.09731755, 162), (0.9470705, 158)], 146),
    ],
)
def test_elementwise_rules_round_as_on_the_simulator(rule, codes, tensors, code):
    assert rule(*(np.uint8([each]) for each in codes), *(tensor(*each) for each in tensors)) == code


def test_a_copy_rounds_as_on_the_simulator():
    x, y = tensor(0.11405069, -2, dtype="int8"), tensor(0.13686082, -61, dtype="int8")
    assert shader.copy(np.int8([-35]), x, y) == -88


def test_softmax_rounds_as_on_the_simulator():
    x, y = tensor(0.19935846, 22, (4,)), tensor(0.0017887563, 0, (4,))
    assert shader.softmax(np.uint8([21, 23, 23, 22]), 0, x, y).tolist() == [107, 160, 160, 131]
