"""`npuseal evaluate`, against LiteRT, ONNX Runtime and the sealed runner."""

import contextlib
import json
import lzma
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from models import Net, model_of, run, small_cnn
from npuseal import Project, runtime
from npuseal.bundle.evidence import Evidence
from npuseal.bundle.seal import open_bundle
from npuseal.cli import commands
from npuseal.conformance.evaluate import labelled_output
from npuseal.data.samples import ArrayFile, Input, Samples
from npuseal.errors import InputError
from npuseal.execution.evidence import write_evidence
from npuseal.graph.model import Graph, Tensor
from projects import Folder
from stored import FORMATS, unpacked
from tflite_files import TfliteNet, litert

RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(-128, 128, (20, 4, 4, 4)).astype(np.int8)
ROWS = np.float32(RANDOM.normal(0, 1, (40, 16)))
STEPS = {"before": 1 / 32, "coarse": 1 / 2, "after": 1 / 32, "y": 1 / 32}
ARGUMENTS = ("evaluate", "b.tar", "--model", "m", "--data", "d.npz")


def cube(dtype="int8", name="x", kind="FULLY_CONNECTED"):
    """Its inner tensors have the same shape in NHWC as in NCHW."""
    net = TfliteNet(dtype)
    y = net.input((1, 4, 4, 4), name=name)
    for label in ("first", "second"):
        filters = net.constant((4, 3, 3, 4), 1 / np.array([100, 400, 1000, 3000]), 0)
        options = {"padding": "SAME", "strideH": 1, "strideW": 1}
        result = net.tensor((1, 4, 4, 4), 1 / 8, -128, name=label)
        y = net.op("CONV_2D", [y, filters, net.bias(4, y, filters)], result, fusedActivationFunction="RELU", **options)
    weights = net.weights((10, 64))
    return net.file(net.op(kind, [y, weights, net.bias(10, y, weights)], net.tensor((1, 10), 1 / 2, name="logits")))


def chain(*, is_quantised):
    """From x and offset to out. Quantised, the node `coarse` has a step 16 times the others'."""
    net = Net()

    def held(x, scale=1 / 32):
        return net.qdq(x, scale) if is_quantised else x

    x = held(net.node("Add", held(net.input("x", [1, 16])), held(net.input("offset", [1, 16])), name="sum"), 1 / 24)
    for name, step in STEPS.items():
        x = net.node("Gemm", x, held(net.weights(16, 16), 1 / 128), transB=1, name=name)
        x = held(x, step)
    net.nodes[-1].output[0] = "out"
    return net.model("out")


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    folder = Folder.create(tmp_path_factory.mktemp("sealed"))
    folder.write("cube.tflite", cube())
    folder.scons("model=cube.tflite", "per_channel=nn", "target=imx8mp")
    folder.write("chain.onnx", chain(is_quantised=True).SerializeToString())
    folder.scons("model=chain.onnx", "target=imx8mp")
    return folder


@pytest.fixture
def cubes(sealed, project):
    shutil.copy(sealed.bundle("cube", "imx8mp"), project / "b.tar")
    project.write("m", cube())
    return project


@pytest.fixture
def chains(sealed, project):
    shutil.copy(sealed.bundle("chain", "imx8mp"), project / "b.tar")
    project.write("m", chain(is_quantised=False).SerializeToString())
    return project


def npuseal(project, *arguments, status=0):
    with contextlib.chdir(project.root):
        result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def evaluate(project, status=0, **arrays):
    np.savez(project / "d.npz", **arrays)
    return json.loads(npuseal(project, *ARGUMENTS, "--json", status=status).stdout, parse_constant=pytest.fail)


def on_the_simulator(project, *inputs):
    with runtime.open(project / "b.tar", "strict", project=Project(project.root)) as session:
        return np.vstack([session(*(each[None] for each in frame)) for frame in zip(*inputs, strict=True)])


def rounded(reals, step):
    return np.clip(np.rint(reals / step), -128, 127) * step


def snr(wanted, found):
    return 10 * np.log10(np.sum(wanted**2) / np.sum((wanted - found) ** 2))


@pytest.mark.slow
def test_the_figures_are_those_of_litert_against_the_sealed_runner(cubes):
    wanted = np.vstack([litert(cube(), {"x": each[None]})[0] for each in CODES]) + 3.0
    chip = on_the_simulator(cubes, CODES) + 3.0
    labels = np.where(np.arange(20) < 15, wanted.argmax(1), wanted.argmin(1))
    found = evaluate(cubes, x=CODES, labels=labels)
    (output,) = found["outputs"]
    assert output["snr_db"] == pytest.approx(snr(wanted, chip), abs=1)
    assert output["top1_agreement"] == np.mean(wanted.argmax(1) == chip.argmax(1))
    right = {"output": "logits", "model": 0.75, "bundle": np.mean(chip.argmax(1) == labels)}
    assert found["accuracy"].items() >= (right | {"model_interval": [0.5313, 0.8881]}).items()
    assert [each["nodes"][0] for each in found["layers"]] == ["first", "second", "logits"]
    assert all((each["own_snr_db"] or 99) > 35 for each in found["layers"])  # a wrong layout would give about 0
    assert found["uncompared"] == sum(len(each["nodes"]) - 1 for each in found["layers"]) > 0  # the bands


def test_floats_and_a_batch_axis_give_what_codes_give(cubes):
    reals, wanted = (CODES + 3.0) / 16, evaluate(cubes, x=CODES)
    for x in (CODES[:, None], reals, np.float32(reals)[:, None]):
        found = evaluate(cubes, x=x)
        assert (found["outputs"], found["layers"]) == (wanted["outputs"], wanted["layers"])
        assert (found["inputs"][0]["clipped"], found["inputs"][0]["snr_db"]) == (0, None)
    reals[:2], reals[2:5] = 9, -8
    assert evaluate(cubes, x=reals)["inputs"][0]["clipped"] == 0.25


def test_the_node_that_adds_the_error_is_blamed_and_not_those_after_it(chains):
    found = evaluate(chains, x=ROWS, offset=ROWS[::-1] / 4)
    own, so_far = ({each["nodes"][0]: each[key] for each in found["layers"]} for key in ("own_snr_db", "snr_db"))
    x = ROWS + ROWS[::-1] / 4
    for name, stored in zip(STEPS, chain(is_quantised=False).graph.initializer, strict=True):
        weights = numpy_helper.to_array(stored)
        x, alone = x @ weights.T, rounded(x @ rounded(weights, 1 / 128).T, STEPS[name])
        assert own[name] == pytest.approx(snr(x, alone), abs=0.5)
    assert so_far["y"] < 20 < so_far["before"]
    assert "coarse" in npuseal(chains, *ARGUMENTS).stdout.partition("SNR so far")[2].splitlines()[1]

    model, inputs = chain(is_quantised=False), (ROWS, ROWS[::-1] / 4)
    wanted = np.vstack([run(model, {"x": x[None], "offset": b[None]})[0] for x, b in zip(*inputs, strict=True)])
    chip = on_the_simulator(chains, *(np.uint8(np.clip(np.rint(each * 32) + 128, 0, 255)) for each in inputs))
    assert found["outputs"][0]["snr_db"] == pytest.approx(snr(wanted, (chip - 128.0) / 32), abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_a_calibrated_bundle_is_compared_with_its_float_original(project, kind):
    model, samples = small_cnn()
    project.write("m", model.SerializeToString() if kind == "onnx" else cube("float32", "image"))
    samples = samples if kind == "onnx" else np.float32(CODES / 16)
    np.savez(project / "d.npz", image=samples)
    project.scons("model=m", "calibrate=d.npz")
    shutil.copy(project.bundle("m"), project / "b.tar")
    found = evaluate(project, image=samples)
    # The chip fuses the first Conv with its MaxPool, and never stores what lies between them.
    # Between the cube's two, the channels were evened out, so its original has no such tensor.
    assert (len(found["layers"]), found["uncompared"]) == ((5, 1) if kind == "onnx" else (2, 1))
    assert all(25 < each["snr_db"] < 60 and 30 < each["own_snr_db"] < 60 for each in found["layers"])


def test_silence_gives_no_infinity(chains):
    found = evaluate(chains, x=ROWS * 0, offset=ROWS * 0)
    assert found["outputs"][0]["snr_db"] is None


def test_an_old_bundle_is_evaluated_by_its_ideal_result_and_its_evidence_still_opens(project):
    project.write("b.tar", data := lzma.decompress((FORMATS / "1/bundle.tar.xz").read_bytes()))
    shutil.copytree(FORMATS / "1/bundle.tar.evidence", project / "b.tar.evidence")
    graph = open_bundle(data, "b.tar").graph
    project.write("m", model_of(graph).SerializeToString())
    found = evaluate(project, **{x.name: RANDOM.normal(0, 1, (3, *x.shape)) for x in graph.select(graph.inputs)})
    assert found["reference"] == "ideal"
    assert all((each["snr_db"] or 99) > 50 for each in found["outputs"])
    npuseal(project, "report", "b.tar", "-o", "page.html")


def test_a_bare_contract_is_blocked(tmp_path):
    project = unpacked("1", tmp_path / "old")
    shutil.copy(project.bundle("contract"), project / "b.tar")
    assert "bare contract" in evaluate(project, status=3, x=ROWS)["message"]


def test_its_evidence_is_no_run_and_no_ground_for_approval(cubes):
    evidence = json.loads((cubes / evaluate(cubes, x=CODES)["evidence"]).read_text())
    assert (evidence["verdict"], evidence["ran_on"], evidence["comparison"]) == ("measured", None, None)
    assert "nothing ran on the simulator or on hardware" in evidence["summary"]["note"]
    cubes.edit("toolchains/targets/imx8mp.toml", "[chip]", "needs_device_evidence = true\n[chip]")
    npuseal(cubes, "keygen", "--out", "k")
    assert "expected evidence from a device" in npuseal(cubes, "approve", "b.tar", "--key", "k.key", status=1).stderr


def test_evidence_too_large_to_read_is_not_written(tmp_path):
    facts = {"bundle": "0" * 64, "time": "t", "mode": "evaluate", "verdict": "measured", "ran_on": None}
    with pytest.raises(InputError, match="over the limit"):
        write_evidence(tmp_path, Evidence(**facts, device="x" * 2**24))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.exhaustive
def test_memory_grows_only_by_the_data(cubes):
    peaks = []
    for copies in (1, 1, 50):  # the first loads modules
        tracemalloc.start()
        evaluate(cubes, x=np.tile(CODES, (copies, 1, 1, 1)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 16 * 50 * CODES.nbytes  # less than two of its tensors would take in float64


def test_only_a_long_evaluation_says_how_far_it_is(cubes):
    np.savez(cubes / "d.npz", x=CODES)
    assert cubes.npuseal(*ARGUMENTS).stderr == ""
    impatient = "from npuseal import cli, progress; progress.FIRST_SECONDS = 0; cli.main()"
    result = cubes.run(sys.executable, "-c", impatient, *ARGUMENTS, "--json")
    assert "evaluation of b.tar: 0 s so far" in result.stderr
    assert json.loads(result.stdout)["samples"] == 20


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": CODES}, "expected the arrays ['x'], found ['image']"),
        ({"x": CODES, "label": np.zeros(20, int)}, "expected the arrays ['x']"),
        ({"x": CODES.view(np.uint8)}, "of floats or int8 codes, found uint8"),
        ({"x": CODES[0]}, "expected [samples, 4, 4, 4]"),
        ({"x": CODES[:0]}, "d.npz: x.npy"),
        ({"x": CODES * np.nan}, "expected finite numbers"),
        ({"x": CODES * 1e300}, "that float32 can hold"),
        ({"x": CODES, "labels": np.zeros(19, int)}, "expected 20 integers"),
        ({"x": CODES, "labels": np.zeros(20)}, "expected 20 integers"),
        ({"x": CODES, "labels": np.arange(20)}, "from 0 to 9, found 0 to 19"),
    ],
)
def test_data_that_does_not_fit_is_explained(cubes, arrays, message):
    assert message in evaluate(cubes, status=2, **arrays)["message"]
    assert not (cubes / "b.tar.evidence").exists()


def test_inputs_need_equally_many_samples(chains):
    assert "equally many samples" in evaluate(chains, status=2, x=ROWS, offset=ROWS[:3])["message"]


def test_labels_need_class_scores_unless_an_input_has_that_name(tmp_path):
    np.savez(tmp_path / "d.npz", x=ROWS, labels=ROWS)
    wanted = dict.fromkeys(("x", "labels"), Input(ROWS.shape[1:], "float32"))
    assert ArrayFile(tmp_path / "d.npz").samples(wanted).labels is None
    y = Tensor(name="y", shape=(2, 8), dtype="float16")
    graph = Graph(name="g", tensors=(y,), nodes=(), inputs=(), outputs=("y",))
    with pytest.raises(InputError, match="one list of class scores"):
        labelled_output(graph, Samples(["a"], {}.get, np.zeros(1, int)), "d.npz")


def other(build, dtype="float32", name="logits"):
    """A model with the cube's input."""
    net = Net()
    x = net.node("Cast", net.input("x", [1, 4, 4, 4], dtype), to=1)
    scores = net.node("MatMul", net.node("Flatten", x), net.weights(64, 10))
    return net.model(net.node("Identity", build(net, scores), name=name)).SerializeToString()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (cube(name="image"), "expected the bundle's input 'x' [1, 4, 4, 4], found the inputs 'image' [1, 4, 4, 4]"),
        (other(lambda net, y: y, name="scores"), "expected the bundle's output 'logits' [1, 10], found the outputs"),
        (other(lambda net, y: net.node("Transpose", y)), "found the outputs 'logits' [10, 1]"),
        (other(lambda net, y: net.node("Compress", y, [True], axis=1)), "expected the bundle's output"),
        (other(lambda net, y: y, "int32"), "expected floats, or codes with a scale"),
        (other(lambda net, y: net.node("Add", y, net.input("more", [1]))), "also needs the inputs ['more']"),
        (other(lambda net, y: net.node("Log", y)), "it gives NaN or infinity"),
        (other(lambda net, y: net.node("Unheard", y, domain="custom")), "found the outputs 'logits' ['?']"),
        (cube(kind="MINE"), "npuseal cannot run its MINE"),
        (b"no model", "expected a TFLite or ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_does_not_fit_is_explained(cubes, model, message):
    cubes.write("m", model)
    assert message in evaluate(cubes, status=2, x=CODES)["message"]
