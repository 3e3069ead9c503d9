"""A build refuses what the chip gets wrong, names the node, and says when its vectors prove little."""

import json

import numpy as np
import pytest

import bundles
from cases import conv
from npuseal import Project, runtime
from npuseal.errors import InputError, RefusedError
from npuseal.execution.vendor import WrongResultsError
from npuseal.graph.oracle import Oracle
from npuseal.trust.approval import approval_path, unchecked_claim
from projects import Folder
from sketches import Sketch, simulate
from tflite_files import litert, random_inputs, small_classifier

# In the simulator's process, after every check of npuseal's: as if the vendor's compiler had the fault.
SERVER = "site_scons/npuseal/backend/native/bridge/server.cc"
CREATE = "    tensors_.push_back(graph_->CreateTensor("
PLANT = """
    if (spec.attr_ == CONSTANT && spec.shape_ == ShapeType{3, 3, 5, 7}) {
      if (data[0] == 1) data[100] += 9;
      if (data[0] == 2) spec.quantization_.ZeroPoints()[0]++;
      for (int i = 0; i < 45 && data[0] == 3; ++i) std::swap(data[45 + i], data[90 + i]);
    }
"""


def write(project, name, sketch, *outputs, tolerance=0):
    project.write(f"graphs/{name}/graph.yaml.j2", sketch.text(*outputs, tolerance=tolerance))
    for file, data in sketch.files.items():
        project.write(f"graphs/{name}/{file}", data)


def deep(project, fault):
    """Twelve convolutions. Returns the name of the sixth, whose first weight tells the server which fault to plant."""
    sketch = Sketch()
    x = sketch.input(1, 3, 10, 10)
    for layer, filters in enumerate((4, 4, 4, 4, 5, 7, 4, 4, 4, 4, 4, 4)):
        weights = sketch.constant(filters, sketch.reals[x].shape[1], 3, 3)
        x = sketch.node("Conv", x, weights, sketch.bias(filters, x, weights), pads=[1] * 4)
        if layer == 5:
            sixth, file = x, project / f"graphs/deep/{weights}.npy"
    write(project, "deep", sketch, x, tolerance=1)
    codes = np.load(file)
    codes.flat[0] = fault
    np.save(file, codes)
    return sixth


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    checkout = Folder.checkout(tmp_path_factory.mktemp("faulty") / "npuseal")
    checkout.edit(SERVER, CREATE, PLANT + CREATE)
    return checkout.env


@pytest.mark.slow
@pytest.mark.parametrize("fault", [1, 2, 3], ids=["one weight", "one zero point", "two channels swapped"])
def test_a_fault_in_an_inner_node_is_refused_and_named(project, faulty, fault):
    node = deep(project, fault)
    errors = project.scons("graph=deep", status=1, env=faulty).stderr
    assert f"The first node at fault is Conv {node!r} ([1, 5, 10, 10], [7, 5, 3, 3], [7] to [1, 7, 10, 10])" in errors
    assert not project.bundle("deep").exists()


@pytest.mark.slow
def test_a_trace_finds_the_one_wrong_node_and_none_without_the_fault(project, faulty):
    node = deep(project, 1)
    found = json.loads(project.npuseal("trace", "deep", "--json", status=1, env=faulty).stdout)
    assert (found["first_wrong"], len(found["nodes"])) == (node, 12)
    assert [each["nodes"] for each in found["nodes"] if each["wrong"]] == [[node]]
    np.savez(project / "data.npz", t0=np.full((2, 1, 3, 10, 10), 140, np.uint8))
    printed = project.npuseal("trace", "deep", "--target", "a311d", "--data", "data.npz").stdout
    assert "not on hardware: 2 frames" in printed
    assert printed.endswith("Every node is right.\n")


def test_the_cpu_gives_the_npus_bytes_where_the_ideal_result_does_not(project):
    deep(project, 0)
    assert "the chip's own arithmetic, at every node" in project.scons("graph=deep").stdout
    frames = np.random.default_rng(1).integers(0, 256, (30, 1, 3, 10, 10), np.uint8)
    results = {}
    for mode in ("strict", "cpu"):
        with runtime.open(project.bundle("deep"), mode, project=Project(project.root)) as session:
            results[mode] = b"".join(each.tobytes() for each in session.run_batch({"t0": frames}).values())
            assert session.counters.cpu_frames + session.counters.npu_frames == 30
            with pytest.raises(InputError, match="at least one"):
                session.run_batch({"t0": frames[:0]})
    assert results["cpu"] == results["strict"] != Oracle(session.graph).stream(frames.tobytes())


@pytest.mark.slow
def test_a_fault_beside_a_node_with_no_rule_is_not_hidden_by_its_rounding(project, faulty):
    node = deep(project, 1)
    project.edit("toolchains/targets/sim.toml", "[arithmetic]\nmultiplier_bits = 15\n", "")
    assert f"The first node at fault is Conv {node!r}" in project.scons("graph=deep", status=1, env=faulty).stderr


@pytest.mark.slow
def test_a_network_with_no_rules_is_checked_in_pieces_and_needs_no_tolerance(project):
    sketch = Sketch("float16")
    x = sketch.node("Tanh", sketch.node("Erf", sketch.input(400)))
    write(project, "halves", sketch, sketch.node("Sigmoid", x))
    summary = project.scons("graph=halves").stdout
    assert "for 3 nodes with no rule (Erf 't1', Tanh 't2', Sigmoid 't3'); 2 inner tensors compared too" in summary
    assert "compared with the vendor's own results, which were checked in pieces: 0 of" in summary
    assert "passed" in project.npuseal("run", project.bundle("halves"), "qualify").stdout
    evidence = json.loads(project.npuseal("run", project.bundle("halves"), "stream", "--frames", "3", "--json").stdout)
    assert (evidence["verdict"], evidence["summary"]["stream"][:10]) == ("unjudged", "NOT JUDGED")


def test_a_refusal_of_the_vendors_names_the_node_and_gives_the_reason(project):
    sketch = Sketch()
    x = sketch.node("Relu", sketch.node("Tanh", sketch.input(2, 3, 1, 4, 5)))
    x = sketch.node("Sub", x, sketch.input(2, 1, 3, 1, 5))
    write(project, "wide", sketch, sketch.node("Sigmoid", x))
    errors = project.scons("graph=wide", status=1).stderr
    assert f"The first node at fault is Sub {x!r} ([2, 3, 1, 4, 5], [2, 1, 3, 1, 5] to [2, 3, 3, 4, 5])" in errors
    assert "support" in errors


@pytest.mark.slow
def test_vectors_that_a_constant_runner_would_pass_are_a_finding_that_builder_and_approver_must_accept(project):
    sketch = Sketch()
    x = sketch.node("Clip", sketch.node("Tanh", sketch.input(300)), min=5, max=5.5)
    write(project, "flat", sketch, x)
    assert "constant-outputs: every vector has the same outputs" in project.scons("graph=flat", status=1).stderr
    bundle = project.bundle("flat")
    assert not bundle.exists()
    assert "--accept constant-outputs" in project.scons("graph=flat", "accept=constant-outputs,lost-output").stdout
    verified = json.loads(project.npuseal("verify", bundle, "--json").stdout)
    assert [each["result"] for each in verified["links"]] == ["exact", "exact", "within", "unjudged"]
    assert verified["manifest"]["accepted"] == ["constant-outputs"]
    assert json.loads(project.npuseal("run", bundle, "qualify", "--json").stdout)["verdict"] == "unjudged"
    with pytest.raises(RefusedError, match="constant-outputs, which was not accepted"):
        bundles.verified(bundles.resealed(bundle.read_bytes(), accepted=()))
    project.npuseal("keygen", "--out", "k")
    assert "--accept constant-outputs" in project.npuseal("approve", bundle, "--key", "k.key", status=1).stderr
    signed = project.npuseal("approve", bundle, "--key", "k.key", "--accept", "constant-outputs", "--json")
    assert json.loads(signed.stdout)["accepted"] == ["constant-outputs"]
    assert unchecked_claim(approval_path(bundle).read_bytes(), "a").accepted == ("constant-outputs",)


def test_arithmetic_that_strays_beyond_its_bound_is_refused(context):
    """The vendor fuses these two, and so loses the saturation between them."""
    sketch = Sketch()
    y = sketch.node("Relu", x := conv(sketch, (1, 3, 8, 8), (4, 3, 3, 3)))
    sketch.types[x]["scale"] /= 4
    with pytest.raises(RefusedError, match=r"too coarse for Conv 't3' .* with Relu 't4'"):
        simulate(context, sketch.graph(y))


def test_a_fault_that_taps_cure_is_found_by_halving_the_graph(context, monkeypatch):
    monkeypatch.setattr("npuseal.backend.lowerings._own_memory", lambda _plan, x: x)  # each of these avoids the fault
    monkeypatch.setattr("npuseal.backend.faults.recurs_with_a_cache", lambda _: [])
    sketch = Sketch()
    x = sketch.node("Tanh", sketch.input(1, 8, 4, 4))
    halves = [sketch.node("Slice", x, like=x, starts=[first], ends=[8], axes=[1], steps=[2]) for first in (0, 1)]
    x = sketch.node("Concat", *halves, like=x, axis=1)
    graph = sketch.graph(sketch.node("Sigmoid", sketch.node("Relu", x)))
    with pytest.raises(WrongResultsError, match="once it is joined to those before it, is Concat"):
        simulate(context, graph)


@pytest.mark.slow
def test_per_channel_convolutions_get_a_warning_and_a_way_to_the_nn_engine(project):
    project.write("m.tflite", data := small_classifier(axis=0))
    assert "  1 convolution fell from the NN engine" in project.scons("model=m.tflite").stdout
    assert "warning" not in project.scons("model=m.tflite", "per_channel=nn").stdout
    bundle = Project(project.root).verified(project.bundle("m")).bundle
    assert (bundle.graph.per_channel, bundle.profile.on_shaders(bundle.graph)) == ("nn", [])
    with runtime.open(project.bundle("m"), "strict", project=Project(project.root)) as session:
        inputs = random_inputs(data)
        assert np.abs(session(*inputs.values()).astype(int) - litert(data, inputs)[0]).max() <= 2
