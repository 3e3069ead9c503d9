"""A model that does not fit whole: the command for its largest part, and the rest on the CPU."""

import json
import shlex

import numpy as np
import onnx
import pytest
from ai_edge_litert.schema_py_generated import TensorType

from models import Net, run
from npuseal import import_model
from npuseal.errors import RefusedError
from npuseal.graph.oracle import Oracle
from npuseal.onnx import session
from npuseal.project import Project
from tflite_files import TfliteNet, litert, random_inputs

INT32 = TensorType.INT32


def keypoints():
    """Bytes in; a layer, whose best place picks one of its own rows; and that row added to them all."""
    net = TfliteNet()

    def plain(*shape, dtype="int32"):
        return net.tensor(shape, None, dtype=dtype)

    x = net.op("CAST", [net.input((6, 8), None, dtype="uint8", name="image:0")], plain(6, 8, dtype="float32"))
    x, weights = net.op("QUANTIZE", [x], net.tensor((6, 8), 1, -128)), net.weights((4, 8))
    maps = net.op("FULLY_CONNECTED", [x, weights, net.bias(4, x, weights)], net.tensor((6, 4), 4, name="it's; a map"))
    best = net.op(
        "ARG_MAX", [net.op("RESHAPE", [maps, [1, 24]], net.tensor((1, 24), 4)), 1], plain(1), outputType=INT32
    )
    row = net.op("RESHAPE", [net.op("FLOOR_DIV", [best, 4], plain(1)), [1, 1]], plain(1, 1))
    picked = net.op("GATHER_ND", [maps, row], net.tensor((1, 4), 4))
    return net.file(net.op("ADD", [maps, picked], net.tensor((6, 4), 8)), row)


def around_a_cosine():
    """A float model of no fixed size, with a Split in its largest part, and a way round the node that is not taken."""
    net = Net()
    x = net.node("Conv", net.input("x", [1, 2, "h", "w"]), net.weights(4, 2, 3, 3), net.weights(4))
    net.nodes.append(onnx.helper.make_node("Split", [net.node("Relu", x), net.constant([2, 2])], ["a", "b"], axis=1))
    model = net.model(net.node("Add", "a", net.node("Cos", "b"), name="y"), "a")
    return model, np.float32(net.random.uniform(-1, 1, (8, 1, 2, 6, 5)))


def seal_what_is_offered(project, refusal, name):
    program, *words = shlex.split(refusal.splitlines()[-1])
    assert program == "npuseal"
    project.npuseal(*words)
    project.scons(f"graph={name}")
    project.npuseal("keygen", "--out", "release")
    project.npuseal("trust", "add", "release.pub")
    project.npuseal("approve", project.bundle(name), "--key", "release.key")


@pytest.mark.slow
def test_a_tflite_models_largest_part_is_sealed_and_the_rest_runs_on_the_cpu(project):
    path = project.write("my pose.tflite", data := keypoints())
    seal_what_is_offered(project, project.npuseal("import", path.name, "--name", "m", status=1).stderr, "m_part")
    with session.open(path, "sim", "hybrid", project=Project(project.root)) as model:
        (sums, row), wanted = model.run(None, random_inputs(data)), litert(data, random_inputs(data))
        assert [stage.frames for stage in model.report()] == [{"simulator": 1}, {"cpu": 1}]
    np.testing.assert_allclose(sums, wanted[0].astype(int), atol=1)
    np.testing.assert_array_equal(row, wanted[1], strict=True)


@pytest.mark.slow
def test_a_float_model_is_audited_and_run_with_the_samples_that_its_part_was_calibrated_on(project):
    model, samples = around_a_cosine()
    onnx.save(model, project / "m.onnx")
    np.savez(project / "data.npz", x=samples)
    options = ["--calibrate", "data.npz", "--method", "percentile"]
    seal_what_is_offered(
        project, project.npuseal("import", "m.onnx", "--name", "m", *options, status=1).stderr, "m_part"
    )
    report = json.loads(project.npuseal("onnx", "audit", "m.onnx", "--target", "sim", "--json", *options).stdout)
    places = {node["op"]: node["place"] for node in report["nodes"]}
    assert [places[op] for op in ("Conv", "Split", "Cos", "Add")] == ["approved", "approved", "cpu", "supported"]
    assert "1 Add" in project.npuseal(*shlex.split(*report["commands"])[1:]).stdout
    settings = {"calibrate": project / "data.npz", "method": "percentile", "project": Project(project.root)}
    with session.open(project / "m.onnx", "sim", "hybrid", **settings) as hybrid:
        np.testing.assert_allclose(hybrid.run(None, {"x": samples[0]}), run(model, {"x": samples[0]}), atol=0.05)
        assert {"simulator": 1} in [stage.frames for stage in hybrid.report()]


def test_a_model_with_no_part_is_offered_none(tmp_path):
    net = Net()
    onnx.save(net.model(net.qdq(net.node("Cos", net.qdq(net.input("x", [4]))))), tmp_path / "m.onnx")
    with pytest.raises(RefusedError, match="no part of it can be imported"):
        import_model(tmp_path / "m.onnx", "m")


def test_a_session_names_the_operators_that_nothing_can_run(project):
    net = TfliteNet()
    path = project.write("m.tflite", net.file(net.op("Homemade", [net.input([4])], net.tensor([4]))))
    with pytest.raises(RefusedError, match=r"cannot run Homemade \(it is a custom operator\)"):
        session.open(path, "sim", "hybrid", project=Project(project.root))


def test_a_classifier_that_ends_in_an_index_fits_whole(project):
    net = TfliteNet()
    data = net.file(net.op("ARG_MAX", [net.input((3, 9)), -1], net.tensor([3], None, dtype="int32"), outputType=INT32))
    found = Oracle(import_model(project.write("m.tflite", data), "m").graph)(random_inputs(data))
    np.testing.assert_array_equal([*found.values()], litert(data, random_inputs(data)), strict=True)


def test_indices_are_computed_as_litert_computes_them(project):
    net = TfliteNet()

    def op(kind, inputs, *shape, dtype="int32", **options):
        return net.op(kind, inputs, net.tensor(shape, None, dtype=dtype), **options)

    reals, codes, divisors = net.input([4, 6], dtype="float32"), net.input([4, 6]), [3, -3, 2, -2, 1, 5]
    whole, least = op("CAST", [reals], 4, 6), op("ARG_MIN", [codes, 0], 6, outputType=INT32)
    data = net.file(
        *(op(kind, [whole, divisors], 4, 6) for kind in ("FLOOR_DIV", "FLOOR_MOD", "ADD", "SUB", "MUL", "MAXIMUM")),
        *(op(kind, [reals], 4, 6, dtype="float32") for kind in ("FLOOR", "CEIL", "ROUND")),
        op("FLOOR_DIV", [reals, net.tensor([6], dtype="float32", data=divisors)], 4, 6, dtype="float32"),
        op("GATHER_ND", [whole, op("PACK", [least, [5, 4, 3, 2, 1, 0]], 6, 2, axis=1, valuesCount=2)], 6),
        op("CONCATENATION", [least, least], 12, axis=0),
        net.op("GATHER", [codes, least], net.tensor([4, 6]), axis=1),
    )
    with session.open(project.write("m.tflite", data), "sim", project=Project(project.root)) as model:
        for found, wanted in zip(model.run(None, random_inputs(data)), litert(data, random_inputs(data)), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
