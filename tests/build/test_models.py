"""`scons model=`: from a model's file to a sealed bundle."""

import gzip
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import around, conv, small_cnn
from npuseal import Project, import_model, runtime
from npuseal.errors import RefusedError
from npuseal.frontends.models import read_model
from npuseal.frontends.onnx.values import DEQUANTISE, is_used, kind
from tflite_files import litert, random_inputs, small_classifier

UP_TO_DATE = "is up to date"
OPEN_SIZES = {"ppocr_cls": {"x": (1, 3, 48, 192)}, "silero_vad": {"input": (1, 576), "state": (2, 1, 128)}}
# They find no face or voice in noise, so an output hardly moves, and with such samples it counts as lost.
STILL_ON_NOISE = {"mp_face_landmark", "mp_selfie", "silero_vad", "yunet"}


def largest_error(project, bundle, data):
    """Of the sealed runner against LiteRT, on inputs that are not the build's vectors."""
    errors = []
    with runtime.open(bundle, "strict", project=Project(project.root)) as session:
        for seed in range(3):
            inputs = random_inputs(data, seed)
            (expected,), found = litert(data, inputs), session(*inputs.values())
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            errors.append(np.abs(found.astype(int) - expected).max())
    return max(errors)


@pytest.mark.slow
def test_a_tflite_file_is_sealed_as_its_imported_graph_would_be(project):
    project.write("models/My model.v2.TFLITE", data := small_classifier())
    build = ["model=models/My model.v2.TFLITE", "target=imx8mp"]
    assert "Sealed dist/My_model_v2-imx8mp.tar" in project.scons(*build).stdout
    assert largest_error(project, project.bundle("My_model_v2", "imx8mp"), data) <= 1
    assert UP_TO_DATE in project.scons(*build).stdout
    digest = project.digest("My_model_v2", "imx8mp")

    project.write("models/My model.v2.TFLITE", small_classifier("uint8"))
    printed = project.scons(*build, "verbose=2").stderr
    assert "cancel_transposes: " in printed
    assert "= Conv2d(" in printed
    assert project.digest("My_model_v2", "imx8mp") != digest

    project.write("other.bin", data)
    project.npuseal("import", "other.bin", "--name", "My_model_v2")
    project.scons("graph=My_model_v2", "target=imx8mp")
    assert project.digest("My_model_v2", "imx8mp") == digest


def test_a_change_to_an_onnx_models_external_data_builds_again(project):
    onnx.save(around(conv), project / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=100)
    graph = "build/sim/m/constants.bin"
    assert "note: 'x' is float32 in the model" in project.scons("model=m.onnx").stdout
    before = (project / graph).read_bytes()
    project.write("m.data", np.negative(np.fromfile(project / "m.data", np.float32)).tobytes())
    project.scons("model=m.onnx")
    assert (project / graph).read_bytes() != before


def test_a_float_model_needs_samples_and_is_built_again_when_they_change(project):
    model, samples = small_cnn()
    project.write("cnn.onnx", model.SerializeToString())
    assert "calibrate=DATA" in project.scons("model=cnn.onnx", status=2).stderr
    digests = set()
    for gain in (1, 2):
        np.savez(project / "samples.npz", image=samples * gain)
        project.scons("model=cnn.onnx", "calibrate=samples.npz", "method=minmax", "vectors=samples", "tolerance=3")
        assert b"calibration.npz[3]" in project.bundle("cnn").read_bytes()
        digests.add(project.digest("cnn"))
    assert len(digests) == 2
    assert b'"tolerance":3' in project.bundle("cnn").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=missing.tflite"], "missing.tflite"),
        (["model=cut.tflite"], "The file is damaged or cut short"),
        (["model=pointer.tflite"], "git lfs pull"),
        (["model=net.tflite.gz"], "Unpack it with `gzip -d`"),
        (["model=SConstruct"], "expected a TFLite or ONNX model"),
        (["graph=erf_mask", "calibrate=a.npz"], "calibrate= goes with model="),
        (["model=cut.tflite", "param.bins=3"], "A model has no parameters"),
        (["model=erf_mask.onnx", "graph=erf_mask"], "would both be sealed as erf_mask"),
        (["model=cut.tflite", "tolerance=-1"], "expected a whole number"),
    ],
)
def test_a_wrong_model_or_argument_is_explained(project, arguments, message):
    project.write("cut.tflite", small_classifier()[:600])
    project.write("net.tflite.gz", gzip.compress(small_classifier()))
    project.write("pointer.tflite", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert message in project.scons(*arguments, status=2).stderr


def test_the_ends_keep_their_names_and_layout_and_no_inner_transpose_is_left(tmp_path):
    (tmp_path / "m").write_bytes(small_classifier())
    graph = import_model(tmp_path / "m", "m").graph
    assert [(each.name, each.shape) for each in graph.select(graph.inputs + graph.outputs)] == [
        ("serving_default_image:0", (1, 6, 5, 3)),
        ("StatefulPartitionedCall:0", (1, 10)),
    ]
    assert [node.op for node in graph.nodes] == ["Transpose", "Conv", "MaxPool", "Reshape", "Gemm"]
    assert graph.nodes[1].name == "model/conv/Relu;model/conv/BiasAdd;" * 20


if folder := os.environ.get("NPUSEAL_MODEL_CORPUS"):

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "path",
        [
            pytest.param(path, id=path.stem, marks=[pytest.mark.exhaustive] * (path.stem == "gtcrn"))
            for path in sorted([*Path(folder).glob("*.onnx"), *Path(folder).glob("*.tflite")])
        ],
    )
    def test_a_public_model_is_imported(path, tmp_path):
        source = read_model(path, OPEN_SIZES.get(path.stem)).source
        noise = np.random.default_rng(0).random
        read = [x for x in source.inputs if is_used(source.value(x))]
        np.savez(tmp_path / "data.npz", **{x: noise((2, *source.shape(x))) for x in read})
        if path.stem == "movenet":
            with pytest.raises(RefusedError, match="its largest part, of 100 operators"):
                import_model(path, "m")
        else:
            calibrate = None if any(kind(node) == DEQUANTISE for node in source.nodes) else tmp_path / "data.npz"
            accept = ["lost-output"] * (path.stem in STILL_ON_NOISE)
            graph = import_model(path, "m", calibrate=calibrate, method="minmax", accept=accept).graph
            assert graph.outputs[0] == source.outputs[0]

    @pytest.mark.slow
    @pytest.mark.parametrize("name", ["ad01", "micro_speech"])
    def test_a_public_model_is_sealed_and_agrees_with_litert(project, name):
        path = Path(folder, f"{name}.tflite")
        project.scons(f"model={path}", "target=imx8mp")
        assert largest_error(project, project.bundle(name, "imx8mp"), path.read_bytes()) <= 3
