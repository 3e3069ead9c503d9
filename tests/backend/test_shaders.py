"""The shaders' rules on many values at once, with scales that make ties and with others."""

import numpy as np
import pytest

from sketches import Sketch, simulate

SCALES = (1 / 32, 1 / 16, 0.1, 0.0371, 0.0173, 0.0611)
AXES = ([3], [2], [1], [2, 3], [1, 2], [0])
SIZES = ([16, 20], [32, 40], [13, 23], [5, 6], [64, 80], [8, 30])


def nonnegative(s, x):
    s.reals[x] = abs(s.reals[x]) + 0.3
    return x


def resized(mode, keeps_scale=True):
    def build(s, x, n):
        x = x(1, 6, 8, 10)
        return s.node(
            "Resize", x, like=keeps_scale and x, sizes=SIZES[n], mode="linear", coordinate_transformation_mode=mode
        )

    return build


KINDS = {
    **{op: lambda s, x, n, op=op: s.node(op, nonnegative(s, x(4096))) for op in ("Exp", "Sqrt", "Softplus")},
    **{
        op: lambda s, x, n, op=op: s.node(op, x(50, 80), nonnegative(s, s.input(50, 80 - 79 * (n % 2))))
        for op in ("Min", "Max", "Div")
    },
    **{
        op: lambda s, x, n, op=op: s.node(op, x(2, 12, 16, 20), axes=AXES[n], keepdims=n % 2)
        for op in ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
    },
    "Pow": lambda s, x, n: s.node("Pow", nonnegative(s, x(50, 80)), s.constant(80, scale=0.02)),
    "PRelu": lambda s, x, n: s.node("PRelu", x(1, 16, 16, 16), s.constant(16, 1, 1, scale=1 / 128)),
    "PRelu, last axis": lambda s, x, n: s.node("PRelu", x(1, 16, 16, 16), s.constant(16, scale=SCALES[n] / 3)),
    "LayerNormalization": lambda s, x, n: s.node(
        "LayerNormalization", x(40, size := 7 + 50 * n), s.floats(size), s.floats(size)
    ),
    "one value": lambda s, x, n: s.node(("Relu", "Sigmoid", "Tanh")[n % 3], nonnegative(s, x(1))),
    **{mode: resized(mode) for mode in ("half_pixel", "align_corners", "asymmetric")},
    **{f"{mode}, rescaled": resized(mode, keeps_scale=False) for mode in ("half_pixel", "asymmetric")},
}
ALSO_WIDE = ("Exp", "Sqrt", "Min", "Div", "ReduceSum", "ReduceMax", "one value")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "kinds"),
    [("uint8", KINDS), pytest.param("int8", KINDS, marks=pytest.mark.exhaustive), ("int16", ALSO_WIDE)],
    ids=["uint8", "int8", "int16"],
)
def test_every_code_is_the_simulators(context, dtype, kinds):
    """In one graph, as the vendor takes long to start its shader compiler."""
    s = Sketch(dtype)
    outputs = [
        KINDS[kind](s, lambda *shape, scale=scale: s.input(*shape, scale=scale), n)
        for kind in kinds
        for n, scale in enumerate(SCALES)
    ]
    graph = s.graph(*outputs)
    frames = {
        x.name: s.random.integers(0, 2**x.bits, (2, *x.shape)).astype(x.dtype) for x in graph.select(graph.inputs)
    }
    comparison, rules = simulate(context, graph, "imx8mp", frames)
    assert (comparison.differing, np.isin("unmodelled", rules)) == (0, False)
