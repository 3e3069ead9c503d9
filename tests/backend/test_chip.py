"""The chip's reference against the simulator, and what is read from a compile."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles import DEFAULTS, resealed, verified
from cases import CASES, conv
from networks import Chain
from npuseal import Encoding, GraphBuilder, import_model
from npuseal.backend.chip import sums
from npuseal.backend.chip.arithmetic import Arithmetic, Unit, choose_arithmetic
from npuseal.backend.chip.profile import parse_profile
from npuseal.backend.chip.reference import Reference
from npuseal.backend.lowerings import lower
from npuseal.conformance import coverage
from npuseal.conformance.probes import profile_of
from npuseal.errors import RefusedError
from npuseal.execution.vendor import compile_once
from npuseal.graph.oracle import Oracle
from npuseal.graph.passes import run_passes
from npuseal.graph.validate import validate
from npuseal.nbg import parse
from npuseal.quantise.per_channel import with_one_scale
from sketches import Sketch, prober, simulate

TARGETS = ("sim", "stm32mp25", "imx8mp", "a311d", "s905d3")


def noise(graph, count, seed=0):
    random = np.random.default_rng(seed)
    return {
        x.name: random.integers(0, 256, (count, *x.shape), np.uint8).view(x.dtype) for x in graph.select(graph.inputs)
    }


def modelled(graph, rule="nn-product", target="sim"):
    """Without a compile: `rule` for each node with weights, and the ideal result for the others."""
    rules = [rule if node.op in {"Conv", "Gemm"} else "unmodelled" for node in graph.nodes]
    units = [Unit(nodes=(node.name,), rule=each) for node, each in zip(graph.nodes, rules, strict=True)]
    return Reference(graph, Arithmetic(chip=DEFAULTS.target(target).arithmetic, units=units))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("NPUSEAL_CHAINS", "10"))))
def test_random_chains_and_residual_blocks_match_exactly(context, seed):
    graph = Chain(("uint8", "int8")[seed % 2], seed, has_shaders=seed % 3 == 0).graph()
    comparison, rules = simulate(context, graph.replace(tolerance=3), TARGETS[seed % 5], noise(graph, 3))
    assert comparison.differing == 0 or "unmodelled" in rules
    assert "unmodelled" not in rules or seed >= 10


def test_a_large_matrix_gives_the_same_sums_in_pieces(monkeypatch):
    sketch = Sketch()
    graph = sketch.graph(CASES["Gemm-untransposed"](sketch))
    whole = modelled(graph).batch(noise(graph, 3))
    monkeypatch.setattr(sums, "PIECE", 70)
    np.testing.assert_equal(modelled(graph).batch(noise(graph, 3)), whole)


def near_ties(x_zero, multiplier):
    """A Gemm whose every sum lies next to a tie. The vendor gives it to the TP engine if the zero point is 0."""
    builder, units = GraphBuilder("ties"), 200
    weights = np.zeros((units, 64), np.uint8)
    weights[:, 0] = 1
    builder.input("x", [1, 64], Encoding(dtype="uint8", scales=[1], zero_point=x_zero))
    builder.constant("w", weights, Encoding(dtype="uint8", scales=[multiplier]))
    ties = np.rint((np.arange(units) - 99.5) / multiplier).astype(np.int32) + x_zero - 128
    builder.constant("b", ties, Encoding(dtype="int32", scales=[multiplier]))
    builder.node("Gemm", ["x", "w", "b"], {"y": Encoding(dtype="uint8", scales=[1], zero_point=121)}, {"transB": 1})
    return builder.build(["y"])


@pytest.mark.parametrize(
    ("target", "x_zero", "multiplier", "rule"),
    [
        *((target, 3, 3.1415e-5, "nn-product") for target in TARGETS),
        ("imx8mp", 0, 3.1415e-5, "tp-product"),
        ("sim", 0, (0x9A4C + 0.5) * 2.0**-30, "tp-product"),  # the multiplier itself is a tie
    ],
)
def test_sums_next_to_a_tie_round_as_on_the_chip(context, target, x_zero, multiplier, rule):
    graph = near_ties(x_zero, multiplier)
    frames = {"x": np.arange(108, 148, dtype=np.uint8)[:, None, None].repeat(64, 2)}
    comparison, rules = simulate(context, graph, target, frames)
    assert (comparison.differing, rules) == (0, [rule])
    if (target, rule) != ("imx8mp", "nn-product"):  # its multiplier has all of float32's bits
        packed = graph.pack(["x"], frames)
        assert modelled(graph, rule, target).stream(packed) != Oracle(graph).stream(packed)


@pytest.mark.parametrize(
    ("target", "rule"), [("imx8mp", "nn-product"), ("a733", "nn-product"), ("a733", "nn-channel-product")]
)
def test_a_multiplier_is_the_chips_to_its_last_bit(context, target, rule):
    """With sums of many millions next to a tie, the order in which three scales are combined shows."""
    builder, random, is_per_channel = GraphBuilder("multipliers"), np.random.default_rng(0), "channel" in rule
    builder.input("x", [1, 1, 16, 16], Encoding(dtype="int8", scales=[x_scale := np.float32(0.0217)]))
    for layer in range(8):
        scales, y_scale = np.float32(random.uniform(1e-4, 3e-4, 8 if is_per_channel else 1)), random.uniform(0.5, 0.9)
        ties = np.rint((random.integers(60, 120, 8) + 0.5) * y_scale / x_scale / scales).astype(np.int32)
        axis = 0 if is_per_channel else None
        builder.constant(f"w{layer}", np.ones((8, 1, 1, 1), np.int8), Encoding(dtype="int8", scales=scales, axis=axis))
        builder.constant(f"b{layer}", ties, Encoding(dtype="int32", scales=scales * x_scale, axis=axis))
        builder.node("Conv", ["x", f"w{layer}", f"b{layer}"], {f"y{layer}": Encoding(dtype="int8", scales=[y_scale])})
    frames = {"x": np.arange(-128, 128, dtype=np.int8).reshape(1, 1, 1, 16, 16)}
    comparison, rules = simulate(context, builder.build([f"y{layer}" for layer in range(8)]), target, frames)
    assert (comparison.differing, set(rules)) == (0, {rule})


def test_the_profile_has_the_graphs_names_and_shows_what_was_fused(context):
    sketch = Sketch("int8")
    x = sketch.node("Relu", first := conv(sketch, (1, 3, 8, 8), (4, 3, 3, 3), strides=[2, 2]))
    graph = sketch.graph(last := sketch.node("Tanh", x))
    compiled = prober(context, "imx8mp").compile(graph)
    assert [(layer.nodes, layer.engine) for layer in compiled.profile.layers] == [
        ((), "shader"),
        ((first, x), "tp"),
        ((first, x), "nn"),
        ((last,), "tp"),
        ((), "shader"),
    ]
    assert min(layer.cycles for layer in compiled.profile.layers) > 0
    assert [step.unit.rule for step in compiled.reference.steps] == ["nn-product", "tp-activation"]
    for chip, profile in ((None, compiled.profile), (DEFAULTS.target("sim").arithmetic, None)):
        assert choose_arithmetic(graph, chip, profile).unmodelled == (first, x, last)


# For each, the vendor cannot give a Concat's input its place in the result, and copies it there.
COPIED_PARTS = {
    "a converted input": ("int8", lambda s, x: (x, s.node("Tanh", x, like=x))),
    "a constant": ("uint8", lambda s, x: (s.node("Tanh", x, like=x), s.constant(1, 4, 2, 6, like=x))),
}


@pytest.mark.parametrize("case", COPIED_PARTS)
def test_a_copy_into_a_concat_leaves_every_node_its_engine(context, case):
    dtype, parts = COPIED_PARTS[case]
    sketch = Sketch(dtype)
    both = sketch.node("Concat", *parts(sketch, x := sketch.input(1, 4, 2, 6)), like=x, axis=1)
    comparison, rules = simulate(context, sketch.graph(sketch.node("Conv", both, sketch.constant(3, 8, 1, 1))))
    assert (comparison.differing, rules[0], rules[-1]) == (0, "tp-activation", "nn-product")


BLOCK = (
    "layer_id:{0} layer_name:L\n"
    "operation_id:0 operation_name:VXNNE_OPERATOR_X operation_target:VXNNE_OPERATION_TARGET_NN\n"
    "uid:-1\nReadBW: 1\nWriteBW: 2\nCycleCount: {1}\n"
)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 10**9))), st.text())
def test_tiles_add_up_and_nothing_else_in_a_log_counts(tiles, chatter):
    sketch = Sketch()
    plan = lower(sketch.graph(CASES["Erf"](sketch)))
    log = "".join(f"{chatter}\n{BLOCK.format(*tile)}" for tile in tiles)
    profile = parse_profile(log, b'[{"uid": {"id": 1}, "profile_node_ids": [{"node_id": 7}]}]', plan, [7], 0)
    assert profile.cycles == sum(cycles for _, cycles in tiles)
    is_one_layer = len({layer for layer, _ in tiles}) == 1
    assert all(layer.nodes == (("t1",) if is_one_layer else ()) for layer in profile.layers)


def test_a_batch_gives_what_its_frames_do():
    graph = run_passes(Chain("int8", 4, has_shaders=False).graph())
    reference, frames = modelled(graph), noise(graph, 300)
    (batch,) = reference.batch(frames).values()
    for index in (0, 299):
        (single,) = reference({name: each[index] for name, each in frames.items()}).values()
        np.testing.assert_array_equal(single, batch[index])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"tp-lookup"', b'"tp-later"', "does not know the rule 'tp-later'"),
        (b'"tp-lookup"', b'"nn-add"', "does not fit the nodes"),
        (b'["y"]', b'["z"]', "a rule for each node"),
        (b'"tp-lookup"', b'"unmodelled"', "the manifest does not describe arithmetic.json"),
    ],
)
def test_sealed_arithmetic_must_fit_its_graph(built, old, new, message):
    with pytest.raises(RefusedError, match=message):
        verified(resealed(built.bundle().read_bytes(), {"arithmetic.json": lambda text: text.replace(old, new)}))


def test_a_sealed_profile_must_fit_its_graph(built):
    with pytest.raises(RefusedError, match="names nodes that its graph does not have"):
        verified(resealed(built.bundle().read_bytes(), {"profile.json": lambda text: text.replace(b'"y"', b'"z"')}))


def test_quiet_vectors_are_chosen_where_loud_ones_saturate():
    sketch = Sketch()
    y = sketch.node("Gemm", sketch.input(1, 500), sketch.constant(2, 500), transB=1)
    sketch.types[y]["scale"] /= 2000
    sketch.types[y]["zero_point"] = 128
    graph = sketch.graph(y)
    reference, loud = modelled(graph), noise(graph, 6)
    assert coverage.variety(graph.by_name[y], reference.batch(loud)[y]) == 0
    chosen = coverage.choose_vectors(reference, loud)
    assert chosen
    frames = {"t0": np.stack([*loud["t0"], *(frame["t0"] for frame in chosen.values())])}
    assert coverage.variety(graph.by_name[y], reference.batch(frames)[y]) >= len(chosen)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("group", [1, 8])
def test_bands_keep_a_small_channel_that_one_scale_would_lose(dtype, group):
    builder, random = GraphBuilder("bands"), np.random.default_rng(0)
    scales, zero = np.float32(3.0 ** -np.arange(8)), 128 * (dtype == "uint8")
    builder.input("x", [1, 8, 6, 6], Encoding(dtype=dtype, scales=[1], zero_point=zero))
    weights = random.integers(-127, 128, (8, 8 // group, 3, 3), np.int8)
    builder.constant("w", weights, Encoding(dtype="int8", scales=scales.tolist(), axis=0))
    builder.node("Conv", ["x", "w"], {"y": Encoding(dtype=dtype, scales=[0.5], zero_point=zero)}, {"group": group})
    graph = run_passes(builder.build(["y"]))
    validate(banded := with_one_scale(graph))
    assert {tensor.axis for tensor in banded.tensors} == {None}
    frame = {name: each[0] for name, each in noise(graph, 1).items()}
    before, after = (Oracle(each)(frame)["y"].astype(int) for each in (graph, banded))
    assert before[:, 7].std() > 10
    assert np.abs(after - before)[:, 7].max() <= 2


if folder := os.environ.get("NPUSEAL_MODEL_CORPUS"):

    @pytest.mark.slow
    @pytest.mark.parametrize(("name", "target"), [("mnv1_025_128", "stm32mp25"), ("ad01", "imx8mp")])
    def test_a_public_model_matches_exactly(context, name, target):
        graph = import_model(Path(folder, f"{name}.tflite"), name).graph
        comparison, rules = simulate(context, graph, target)
        assert (comparison.differing, "unmodelled" in rules) == (0, False)


@pytest.mark.parametrize("target", ["imx8mp", "stm32mp25"])
def test_the_layers_that_the_vendor_appends_for_a_real_chip_are_no_nodes(context, target):
    graph, probe = run_passes(Chain("int8", 1, has_shaders=False).graph()), prober(context, target)
    nbg = parse(compile_once(probe.compiler, "export", probe.task(graph, lower(graph), is_export=True)), "n")
    profile = profile_of(probe.compiler.outcomes["export"], lower(graph), nbg)
    assert len(profile.layers) < len(nbg.layers)
    assert choose_arithmetic(graph, probe.target.arithmetic, profile).unmodelled == ()
