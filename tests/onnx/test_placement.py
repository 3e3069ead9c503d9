"""`npuseal onnx audit` and the hybrid session. However a model is cut, it must compute what ONNX Runtime computes."""

import json
import os
import shlex
import shutil
import signal

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from bundles import DEFAULTS
from cases import CASES
from models import Net, around, computed_shape, conv, imported, model_of, run
from npuseal import runtime
from npuseal.conformance.original import as_reals
from npuseal.errors import InputError, RefusedError
from npuseal.frontends.models import ModelFile
from npuseal.frontends.onnx.running import session_options
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.oracle import Oracle
from npuseal.onnx import session
from npuseal.onnx.audit import audit
from npuseal.onnx.candidates import CandidateBundle
from npuseal.onnx.placement import Placement
from npuseal.onnx.stages import CpuStage, cut
from npuseal.project import Project
from npuseal.regions import ImportOptions
from processes import runners
from projects import Folder
from sketches import Sketch

X, Z = np.float32(np.random.default_rng(2).uniform(-4, 4, (2, 481)))
ERF = "dist/erf_mask-sim.tar"


def erf(net, x, scale=1 / 128, name=None):
    return net.qdq(net.node("Erf", net.qdq(x)), scale, name=name)


def lone_erf(scale=1 / 128):
    net = Net()
    return net.model(erf(net, net.input("x", [481]), scale, "y"))


def two_erfs():
    net = Net()
    first = erf(net, net.input("x", [481]), name="first")
    return net.model(net.node("Neg", erf(net, net.node("Cos", first, name="cos")), name="y"), first)


def pair(weight=3):
    """Two inputs and two outputs, all of one shape."""
    net = Net()
    x, z = (net.qdq(net.input(name, [481])) for name in "xz")
    weights = net.qdq(np.float32([1] * 480 + [weight]))
    return net.model(net.qdq(net.node("Sub", x, z), name="less"), net.qdq(net.node("Add", z, weights), name="more"))


@pytest.fixture(scope="module")
def approved(built, tmp_path_factory):
    """erf_mask, and `pair` with both its inputs and its outputs in the other order."""
    folder = Folder.create(tmp_path_factory.mktemp("approved"))
    onnx.save(pair(), folder / "pair.onnx")
    folder.npuseal("import", "pair.onnx", "--name", "pair", "--inputs", "z,x", "--outputs", "more,less")
    folder.scons("graph=pair")
    shutil.copy(built.bundle(), folder.bundle())
    folder.npuseal("keygen", "--out", "release")
    folder.npuseal("trust", "add", "release.pub")
    for name in ("erf_mask", "pair"):
        folder.npuseal("approve", folder.bundle(name), "--key", "release.key")
    return folder


@pytest.fixture
def opened(approved, tmp_path):
    def open_model(model, *mode, target="sim", graph="erf_mask", **options):
        onnx.save(model, tmp_path / "m.onnx")
        options = {"bundles": [approved.bundle(graph)], "project": Project(approved.root)} | options
        return session.open(tmp_path / "m.onnx", target, *mode, **options)

    return open_model


@pytest.fixture
def no_runner(monkeypatch):
    monkeypatch.setattr(runtime, "Session", lambda *_: pytest.fail("a runner was built"))


@pytest.fixture
def nothing_built(monkeypatch, no_runner):
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_, **__: pytest.fail("a session was built"))


def frames(model):
    return [(each.bundle, each.frames) for each in model.report()]


@pytest.mark.slow
def test_each_occurrence_runs_in_the_bundle_until_its_runner_is_lost(opened):
    inputs = [{"x": x} for x in (X, Z, -X)]
    with opened(two_erfs(), "hybrid") as model:
        results = [model.run(None, inputs[0])]
        assert frames(model) == [(None, {"cpu": 1}), (ERF, {"simulator": 1})] * 2 + [(None, {"cpu": 1})]
        os.kill(*runners(), signal.SIGKILL)
        results += [model.run(None, each) for each in inputs[1:]]
        assert not runners()
    np.testing.assert_array_equal(results, [run(two_erfs(), each) for each in inputs])
    assert [(each.frames, "runner" in each.failure) for each in model.report() if each.bundle] == [
        ({"simulator": 1, "cpu": 2}, True)
    ] * 2
    assert model.counters[ERF].npu_starts == 1
    with pytest.raises(InputError, match="closed"):
        model.run(None, inputs[0])


def test_strict_keeps_the_order_of_equal_shaped_ends_and_never_falls_back(opened):
    inputs = {"z": Z, "x": X}
    less, more = run(pair(), inputs)
    with opened(pair(), "strict", graph="pair") as model:
        np.testing.assert_array_equal(model.run(None, inputs), [less, more])
        np.testing.assert_array_equal(model.run(["more", "less"], inputs), [more, less])
        os.kill(*runners(), signal.SIGKILL)
        with pytest.raises(RefusedError, match="runner"):
            model.run(None, inputs)
    assert frames(model)[1] == ("dist/pair-sim.tar", {"simulator": 2})


@pytest.mark.parametrize(
    ("model", "graph", "message"),
    [
        (two_erfs(), "erf_mask", "Cos 'cos': npuseal has no such operation"),
        (lone_erf(np.nextafter(np.float32(1 / 128), np.float32(1))), "erf_mask", "Erf .*no bundle matches"),
        (pair(weight=3 + 1 / 32), "pair", "Add .*no bundle matches"),
    ],
)
def test_strict_refuses_before_anything_is_built(opened, nothing_built, model, graph, message):
    with pytest.raises(RefusedError, match=message):
        opened(model, "strict", graph=graph)


def test_audit_only_reports(opened, nothing_built):
    model = opened(two_erfs(), "audit")
    assert (len(model.audit.parts), model.report()) == (2, [])
    with pytest.raises(InputError, match="only reports"):
        model.run(None, {"x": X})


def test_the_npu_is_off_by_default_and_wrong_calls_are_explained(opened, no_runner):
    model = opened(lone_erf())
    np.testing.assert_array_equal(model.run(None, {"x": X}), run(lone_erf(), {"x": X}))
    for names, inputs, message in [(None, {}, "the inputs"), (["q"], {"x": X}, "'q'"), (None, {"x": X[1:]}, "481")]:
        with pytest.raises(InputError, match=message):
            model.run(names, inputs)
    assert frames(model) == [(None, {"cpu": 1})]
    with pytest.raises(InputError, match="unknown mode"):
        opened(lone_erf(), "npu")
    with pytest.raises(InputError, match="found none"):
        opened(lone_erf(), trust="nowhere.json")


@pytest.mark.parametrize("case", ["revoked", "not approved", "no key is trusted", "for sim, not a311d"])
def test_a_bundle_that_does_not_count_is_explained_and_never_tried(opened, approved, project, no_runner, case):
    options = {"target": "a311d"}
    if case == "revoked":
        options = {"trust": shutil.copy(approved / "policy/trust.json", project.root)}
        project.npuseal("revoke", approved.bundle(), "--trust", options["trust"])
    elif case == "not approved":
        options = {"bundles": [shutil.copy(approved.bundle(), project.root)]}
    elif case == "no key is trusted":
        options = {"project": Project(project.root)}
    model = opened(lone_erf(), "hybrid", **options)
    np.testing.assert_array_equal(model.run(None, {"x": X}), run(lone_erf(), {"x": X}))
    assert frames(model) == [(None, {"cpu": 1})]
    (node,) = (each for each in model.audit.nodes if each.op == "Erf")
    assert node.place == "supported"
    assert "matches, but does not count" in node.reason
    assert case in node.reason


def test_the_command_classifies_every_node_and_its_advice_works(approved, project):
    shutil.copytree(approved / "dist", project / "dist")
    project.write("dist/broken-sim.tar", b"no tar")
    net = Net()
    x = net.qdq(net.node("Cos", erf(net, net.input("x", [481]))))
    model = net.model(net.qdq(net.node("Tanh", net.qdq(net.node("Mul", x, net.qdq(np.float32([2])))))))
    onnx.save(model, project / "my model.onnx")
    command = ["onnx", "audit", "my model.onnx", "--target", "sim", "--trust", approved / "policy/trust.json"]
    report = json.loads(project.npuseal(*command, "--json").stdout)
    assert sorted(node["name"] for node in report["nodes"]) == sorted(node.name for node in model.graph.node)
    assert report["counts"] == {"approved": 3, "supported": 7, "cpu": 5, "folded": 1}
    assert [(each["approved"], each["parts"]) for each in report["bundles"]] == [(False, 0), (True, 1), (True, 0)]
    assert report["parts"][0]["sha256"] == approved.digest()
    (advice,) = report["commands"]
    assert advice in project.npuseal(*command, "--bundle", ERF).stdout
    assert "1 Mul, 1 Tanh" in project.npuseal(*shlex.split(advice)[1:]).stdout


def placed(model, *graphs):
    """Matching and cutting alone, so with graphs in the place of approved bundles, and the oracle to run them."""
    candidates = [CandidateBundle(graph.name, graph, approved=graph) for graph in graphs]
    return Placement(ModelFile("", model, OnnxModel(model, "m.onnx")), candidates, ImportOptions())


def assert_computes_the_same(placement, model, inputs):
    values = dict(inputs)
    for stage in cut(placement, session_options()):
        if isinstance(stage, CpuStage):
            stage.run(values)
        else:
            graph = stage.candidate.graph
            reals = {name: as_reals(graph.by_name[name], values[x]) for name, x in stage.inputs.items()}
            results = Oracle(graph)({name: graph.by_name[name].quantise(each) for name, each in reals.items()})
            values |= {codes: results[name] for name, some in stage.outputs.items() for codes in some}
    np.testing.assert_array_equal([values[each.name] for each in model.graph.output], run(model, inputs))


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith(("GRUCell", "ArgMax", "Swish"))])
def test_every_operation_matches_its_onnx_form(case):
    sketch = Sketch()
    graph = sketch.graph(CASES[case](sketch))
    assert len(placed(model_of(graph), graph).parts) == 1


def op(name, *settings, **attributes):
    return lambda net, x: net.node(name, x, *settings, **attributes)


@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        (conv, lambda n, x: conv(n, x, strides=[1, 1], pads=[0] * 4, dilations=[1, 1], kernel_shape=[3, 2]), 1),
        (lambda n, x: conv(n, x, pads=[0, 1, 0, 0]), lambda n, x: conv(n, x, pads=[0, 0, 0, 1]), 0),
        (op("Softmax", axis=3), op("Softmax"), 1),
        (op("Softmax", axis=2), op("Softmax"), 0),
        (op("Transpose", perm=[3, 2, 1, 0]), op("Transpose"), 1),
        (op("Slice", [1], [99], [-1]), op("Slice", [0, -5], [1, 6], [0, 3]), 1),
        (op("Slice", [1], [6], [3]), op("Slice", [0], [5], [3]), 0),
        (op("Flatten"), computed_shape, 1),
        *(
            (lambda n, x, o=o: n.node(o, x, n.qdq(X[:6])), lambda n, x, o=o: n.node(o, n.qdq(X[:6]), x), count)
            for o, count in [("Mul", 1), ("Sub", 0)]
        ),
    ],
)
def test_the_spelling_is_ignored_and_the_meaning_is_not(one, other, count):
    model = around(other)
    if model.graph.node[-3].op_type == "Reshape":
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [None, None]))
    assert len(placed(model, imported(around(one))[0]).parts) == count


def step(net, name, *inputs):
    return net.qdq(net.node(name, *inputs))


def graph_of(build, inputs="x"):
    net = Net()
    return imported(net.model(*build(net, *(net.qdq(net.input(name, [481])) for name in inputs))))[0]


CHAIN = graph_of(lambda n, x: [step(n, "Relu", step(n, "Add", x, x))])
APART = graph_of(lambda n, x, z: [step(n, "Relu", x), step(n, "Sub", z, z)], "xz")
FORK = graph_of(lambda n, x, z: [a := step(n, "Relu", x), step(n, "Add", a, z)], "xz")


def in_a_branch(net, name):
    result = helper.make_tensor_value_info("inner", 1, [481])
    body = helper.make_graph([helper.make_node("Neg", [name], ["inner"])], "body", [], [result])
    return net.node("If", np.array(1, bool), then_branch=body, else_branch=body)


@pytest.mark.parametrize(
    ("leak", "reason"),
    [
        (lambda n, reals, inner: inner, "inner tensor 'sum' is needed elsewhere"),
        (lambda n, reals, inner: n.node("Cos", inner), "inner tensor 'sum' is needed elsewhere"),
        (lambda n, reals, inner: in_a_branch(n, inner), "inner tensor 'sum' is needed elsewhere"),
        (lambda n, reals, inner: n.node("Cos", reals), "needed before it is quantised"),
        (lambda n, reals, inner: reals, "needed before it is quantised"),
    ],
)
def test_a_part_whose_inside_is_needed_is_not_placed(leak, reason):
    net = Net()
    x = net.qdq(net.input("x", [481]))
    inner = net.qdq(net.node("Add", x, x, name="sum"))
    placement = placed(net.model(step(net, "Relu", inner), leak(net, "sum", inner)), CHAIN)
    assert not placement.parts
    assert reason in audit(placement, DEFAULTS.target("sim")).describe()


def test_a_part_that_would_make_a_cycle_is_not_placed():
    net = Net()
    first = step(net, "Relu", net.qdq(net.input("x", [481])))
    report = audit(placed(net.model(step(net, "Add", first, step(net, "Cos", first))), FORK), DEFAULTS.target("wave"))
    assert (report.parts, len(report.commands)) == ([], 2)
    assert "would make a cycle" in report.bundles[0].reason


def test_of_two_parts_that_need_each_other_one_is_placed():
    net = Net()
    a, b = (step(net, "Relu", net.qdq(net.input(name, [481]))) for name in "xz")
    model = net.model(step(net, "Add", a, b), step(net, "Add", b, a))
    placement = placed(model, FORK)
    assert len(placement.parts) == 1
    assert_computes_the_same(placement, model, {"x": X, "z": Z})


def test_a_relu_may_be_parted_from_its_node_as_to_round_before_it_changes_nothing():
    net = Net()
    x = net.qdq(net.input("x", [481]))
    model = net.model(*(step(net, "Relu", net.node(name, x, x)) for name in ("Add", "Max")))
    relu = graph_of(lambda n, x: [step(n, "Relu", x)])
    placement = placed(model, relu)
    assert len(placement.parts) == 2
    assert_computes_the_same(placement, model, {"x": X})
    placement = placed(model, relu, CHAIN)
    assert [part.candidate.graph for part in placement.parts] == [CHAIN, relu]
    assert_computes_the_same(placement, model, {"x": X})


def test_branches_and_onnx_runtimes_own_operations_pass_around_a_part():
    net = Net()
    x = net.input("x", [481])
    gelu = net.node("Gelu", x, domain="com.microsoft")  # ONNX cannot tell its type
    before = net.qdq(net.node("Neg", gelu, name="known"))
    y = step(net, "Relu", step(net, "Add", before, before))
    model = net.model(in_a_branch(net, y), net.node("Add", gelu, y))
    model.graph.value_info.append(helper.make_tensor_value_info("known", 1, [481]))
    placement = placed(model, CHAIN)
    assert len(placement.parts) == 1
    assert_computes_the_same(placement, model, {"x": X})


@given(st.lists(st.tuples(st.sampled_from(["Relu", "Add", "Sub", "Neg"]), *[st.integers(1, 4)] * 2), max_size=24))
def test_any_model_computes_the_same_once_it_is_cut(recipe):
    net = Net()
    values = [net.qdq(net.input(name, [481])) for name in "xz"]
    for name, *ages in recipe:
        operands = [values[-age % len(values)] for age in ages]
        values.append(step(net, name, *operands[: 1 + (name in {"Add", "Sub"})]))
    model = net.model(*values[-3:])
    assert_computes_the_same(placed(model, FORK, CHAIN, APART), model, {"x": X, "z": Z})
