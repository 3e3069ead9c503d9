"""A Relu6 whose range does not do its work."""

import numpy as np
import pytest

from npuseal.conformance.vectors import standard_vectors
from npuseal.graph.oracle import Oracle
from npuseal.graph.passes import run_passes
from sketches import Sketch, prober, simulate


def capped(dtype, ceiling, pads=0):
    s = Sketch(dtype)
    x = s.node("Conv", s.input(1, 4, 8, 8), s.constant(8, 4, 3, 3))
    s.types[x]["zero_point"], s.reals[x] = int(np.iinfo(dtype).min), s.reals[x].clip(0)
    if ceiling == "Clip":
        x = s.node("Clip", x, like=x, min=0, max=1.5)
    else:
        x = s.node("Min", x, s._constant(s.random.uniform(0.5, 3, ceiling), s.types[x]), like=x)  # noqa: SLF001
    weights = s.constant(4, 8, 1 + 2 * pads, 1 + 2 * pads)
    return s.graph(s.node("Conv", x, weights, s.bias(4, x, weights), pads=[pads] * 4))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("ceiling", "pads", "becomes"),
    [("Clip", 1, "Relu"), ((1,), 0, "Relu"), ((1, 8, 1, 1), 0, "Conv"), ((1, 8, 1, 1), 1, "Min"), ((6,), 0, "Min")],
)
def test_a_ceiling_is_rewritten_only_where_every_code_stays(dtype, ceiling, pads, becomes):
    graph = capped(dtype, ceiling, pads)
    rewritten, frames = run_passes(graph), standard_vectors(graph)
    assert [node.op for node in rewritten.nodes] == ["Conv", becomes, "Conv"]
    assert Oracle(rewritten).stream(frames) == Oracle(graph).stream(frames)
    assert run_passes(rewritten) is rewritten


@pytest.mark.parametrize(("ceiling", "layers"), [("Clip", 2), ((1, 8, 1, 1), 3)])
def test_it_leaves_the_nn_engine_alone_at_work(context, ceiling, layers):
    profile, _ = prober(context, "imx8mp").estimate(run_passes(graph := capped("uint8", ceiling)))
    assert [layer.engine for layer in profile.layers] == ["nn"] * layers
    assert simulate(context, graph, "imx8mp")[0].differing == 0
