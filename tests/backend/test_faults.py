"""Each of the vendor's faults is real, and the way round it works."""

import contextlib

import pytest

from cases import CASES, MANY_AXES, moved
from npuseal.backend import faults
from npuseal.errors import RefusedError
from npuseal.graph import passes
from sketches import Sketch, simulate


def reshaped_into_concat(s):
    return s.node(
        "Concat",
        past := s.input(1, 2, 1, 40),
        s.node("Reshape", s.input(1, 3, 40), like=past, shape=[1, 3, 1, 40]),
        like=past,
        axis=1,
    )


def delay_line(s):
    both = reshaped_into_concat(s)
    return s.node("Slice", both, like=both, starts=[3], ends=[5], axes=[1]), s.node(
        "Transpose", both, like=both, perm=[0, 3, 1, 2]
    )


def padded_residual(s):
    x = s.input(1, 4, 6, 6)
    padded = s.node(
        "Pad", s.node("MaxPool", x, like=x, kernel_shape=[2, 2], strides=[2, 2]), like=x, pads=[0] * 5 + [4, 0, 0]
    )
    return s.node("Add", padded, s.node("Conv", x, s.constant(8, 4, 2, 2), strides=[2, 2]))


def shuffled_halves(s):
    x = s.input(6, 2, 20)
    both = s.node("Reshape", s.node("Transpose", x, like=x, perm=[1, 0, 2]), like=x, shape=[2, 1, 6, 4, 5])
    kept, other = (s.node("Slice", both, like=x, starts=[half], ends=[half + 1]) for half in (0, 1))
    return kept, s.node("Conv", s.node("Reshape", other, like=x, shape=[1, 6, 4, 5]), s.constant(6, 6, 1, 1))


def reshaped_piece(s):
    whole = s.node("Tanh", s.input(1, 16, 1, 33))
    first, second = s.split(whole, axis=1, split=[8, 8])
    return first, s.node("Add", s.node("Reshape", second, like=whole, shape=[1, 8, 33]), s.input(1, 8, 33))


def reshaped_slice(s):
    whole = s.node("Tanh", s.input(1, 16, 1, 33))
    half = s.node("Slice", whole, like=whole, starts=[8], ends=[16], axes=[1])
    return s.node("Add", s.node("Reshape", half, like=whole, shape=[1, 8, 33]), s.input(1, 8, 33))


def saturated_then_scaled(s):
    x = s.node("Conv", s.input(1, 4, 6, 6), s.constant(4, 4, 3, 3))
    s.types[x]["zero_point"], s.reals[x] = 0, s.reals[x].clip(0)
    return s.node("Add", s.node("Mul", x, s.constant(1, 4, 1, 1)), s.constant(1, 4, 1, 1))


def detectors_head(s):
    x = s.input(1, 8, 4, 4)
    boxes = s.node("Conv", x, s.constant(16, 8, 1, 1))
    both = s.node("Concat", boxes, s.node("Conv", x, s.constant(1, 8, 1, 1), like=boxes), axis=1, like=boxes)
    return s.node("Tanh", s.node("Reshape", both, shape=[1, 17, 16], like=boxes))


def turned_product(s):
    x = s.input(2, 32, 96)
    return s.node("MatMul", s.node("Transpose", x, perm=[0, 2, 1], like=x), s.input(2, 32, 96, scale=0.0545))


def padded_pool(s):
    s.dtype = "int8"
    padded = s.node("Pad", x := s.input(1, 2, 4, 4), like=x, pads=[0, 0, 1, 1] * 2, constant_value=-4)
    return s.node("MaxPool", padded, like=x, kernel_shape=[3, 3], strides=[2, 2])


def residual(s):
    x = s.node("Conv", s.input(1, 4, 12, 14), s.constant(8, 4, 1, 1))
    y = s.node("Add", s.node("Conv", x, s.constant(8, 8, 3, 3), pads=[1] * 4), x)
    return s.node("Conv", y, s.constant(8, 8, 1, 1))


def recurrent_cache(s):
    past = s.input(3, 1, 16, scale=1 / 128)
    state = s.node("Tanh", s.node("Add", s.input(1, 16), s.input(1, 16, scale=0.02)), like=past)
    kept = s.node("Slice", past, like=past, starts=[0], ends=[2], axes=[0])
    return s.node("Concat", kept, s.node("Reshape", state, like=past, shape=[1, 1, 16]), axis=0, like=past)


def widened_relu(s):
    x = s.node("Conv", s.input(1, 8, 8, 8), s.constant(8, 8, 3, 3))
    x, s.dtype = s.node("Relu", x, like=x), "int16"
    return s.node("Conv", s.node("Requantize", x), s.constant(4, 8, 1, 1))


SHOWN_BY = {
    "widens": [widened_relu],
    "add_zero_biases": [lambda s: s.node("Conv", s.input(1, 4, 6, 6), s.constant(4, 1, 3, 3, axis=0), group=4)],
    "fold_axes": [MANY_AXES["Pad-1x3x1x1x4"]],
    "folding_switches": [saturated_then_scaled],
    "recurs_with_a_cache": [recurrent_cache],
    "reduction_switches": [CASES["ReduceSum"]],
    "skips_columns": [CASES["Slice"], lambda s: moved(s, "Slice", starts=[0], ends=[5], axes=[3], steps=[3])],
    "adds_loosely": [residual],
    "is_too_wide": [lambda s: s.node("Conv", s.input(1, 1, 66_000), s.constant(1, 1, 3))],
    "dilates_too_far": [CASES["Conv-depthwise-far"]],
    "gathers_last_axis": [CASES["Gather-last"]],
    "pads_channels": [padded_residual],
    "is_view": [shuffled_halves, reshaped_into_concat, delay_line],
    "is_joined": [detectors_head],
    "feeds_matmul": [turned_product],
    "pads_with_a_value": [padded_pool],
    "is_piece": [reshaped_piece, reshaped_slice],
}
SLOWEST = {"feeds_matmul", "add_zero_biases"}
ONLY_IN_WHOLE_MODELS = {"pads_channels", "is_piece"}

TARGETS = {"dilates_too_far": "sim", "reduction_switches": "a733", "skips_columns": "a733", "adds_loosely": "t527"}


def is_right(context, name, build):
    sketch = Sketch()
    with contextlib.suppress(RefusedError):
        return simulate(context, sketch.graph(build(sketch)), TARGETS.get(name, "imx8mp"))[0].differing == 0
    return False


@pytest.mark.parametrize("name", faults.FAULTS)
def test_the_way_round_gives_the_right_values_or_refuses(context, name):
    assert all(is_right(context, name, build) == (name != "is_too_wide") for build in SHOWN_BY[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name in SLOWEST))
        for name in sorted(faults.FAULTS.keys() - ONLY_IN_WHOLE_MODELS)
    ],
)
def test_without_it_the_vendor_goes_wrong(context, monkeypatch, name):
    monkeypatch.setattr(faults, name, lambda *_: {}, raising=False)
    monkeypatch.setattr(passes, "PASSES", [each for each in passes.PASSES if each.__name__ != name])
    assert not is_right(context, name, SHOWN_BY[name][0])
