"""`npuseal profile`."""

import json
import lzma
import tarfile

import pytest

from bundles import resealed
from stored import FORMATS
from tflite_files import TfliteNet

NAME = "model/conv/Relu;model/conv/BiasAdd;" * 20


@pytest.mark.exhaustive
def test_a_models_layers_are_listed_under_its_own_names(project):
    net = TfliteNet()
    x, filters, y = net.input((1, 6, 5, 3)), net.weights((4, 3, 3, 3), 0), net.tensor((1, 6, 5, 4), name=NAME)
    net.op("CONV_2D", [x, filters, net.bias(4, x, filters)], y, padding="SAME", strideH=1, strideW=1)
    project.write("m.tflite", net.file(net.op("LOGISTIC", [y], net.tensor(y.shape, 1 / 256, -128))))
    project.scons("model=m.tflite")
    found = json.loads(project.npuseal("profile", bundle := project.bundle("m"), "--json").stdout)
    layers = found["layers"]
    assert found["source"] == "vendor-estimate"
    assert found["cycles"] == sum(each["cycles"] for each in layers) > 0
    assert sum(each["share"] for each in layers) == pytest.approx(1)
    for engine in ("nn", "tp", "shader"):
        assert found["engines"][engine]["cycles"] == sum(each["cycles"] for each in layers if each["engine"] == engine)
    with tarfile.open(bundle) as archive:
        assert found["nbg_bytes"] == archive.getmember("graph.nb").size
    engines = {each["engine"] for each in layers if each["nodes"] == [NAME] and each["ops"] == ["Conv"]}
    assert "shader" in engines

    lines = (text := project.npuseal("profile", bundle).stdout).splitlines()
    assert all(words in text for words in ("not measurements", "unreliable", "(added by the vendor)", "conv/Relu"))
    assert any(line.split()[:3] == ["warning", "1", "convolution"] for line in lines)
    assert max(map(len, lines[: len(layers) + 2])) <= 120


def test_a_hostile_name_stays_on_its_line(project):
    project.edit("graphs/erf_mask/graph.yaml.j2", "- op: Erf", '- op: Erf\n    name: "a\\nb\\e[2J"')
    project.scons("graph=erf_mask")
    assert "a\\nb\\x1b[2J\n" in project.npuseal("profile", project.bundle()).stdout


@pytest.mark.parametrize(
    ("origin", "words"),
    [(None, "format 1"), ("imported", "was imported"), ("device", "only the simulator's compiler")],
)
def test_a_bundle_without_a_profile_is_blocked(built, project, origin, words):
    old = lzma.decompress((FORMATS / "1/bundle.tar.xz").read_bytes())
    new = built.bundle().read_bytes()
    project.write("b.tar", resealed(new, {"profile.json": None}, origin=origin) if origin else old)
    found = json.loads(project.npuseal("profile", "b.tar", "--json", status=3).stdout)
    assert words in found["message"]
    assert "Build" in found["hint"]


def test_a_profile_of_another_graph_is_refused(built, project):
    change = {"profile.json": lambda data: data.replace(b'"nodes":["', b'"nodes":["other')}
    project.write("b.tar", resealed(built.bundle().read_bytes(), change))
    assert "names nodes that its graph does not have" in project.npuseal("profile", "b.tar", status=1).stderr
