"""An image's own driver judges what is published into it."""

import json
import re
import shutil

import pytest

from boards import FIRMWARE, own_driver, real_driver, root_with
from bundles import resealed
from cases import CASES
from npuseal.errors import RefusedError
from npuseal.project import Project
from npuseal.publish.commands import publish
from npuseal.publish.place import Place
from projects import Folder
from sketches import Sketch

BUNDLE = "dist/conv-a311d.tar"
WHICH = r"\n  which +a twin"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop, sketch = Folder.create(tmp_path_factory.mktemp("shop")), Sketch()
    shop.write("graphs/conv/graph.yaml.j2", sketch.text(CASES["Conv"](sketch)))
    for name, content in sketch.files.items():
        shop.write(f"graphs/conv/{name}", content)
    shop.scons("graph=conv", "target=a311d")
    shop.npuseal("keygen", "--out", "k")
    shop.npuseal("trust", "add", "k.pub")
    assert re.search(WHICH, shop.npuseal("approve", BUNDLE, "--key", "k.key").stdout)
    return shop


@pytest.mark.parametrize("release", [None, *(["6.4.3", "6.4.6", "6.4.8", "6.4.11"] if FIRMWARE else [])])
def test_a_driver_that_submits_the_vendors_program_has_loaded_it(shop, tmp_path, release):
    root = root_with(real_driver(release) if release else own_driver(), tmp_path / "root")
    assert (
        f"loaded: conv: over a virtual kernel, driver {release or '6.4.8'}:"
        in shop.npuseal("publish", BUNDLE, "--image", root).stdout
    )
    audit = json.loads(shop.npuseal("audit", root, "--json").stdout)
    assert (list(audit["loaded"]), audit["not_checked"]) == (["conv"], [])
    assert [path.name for path in root.rglob("*.nb")] == ["graph.nb"]
    assert "has a board's real driver" in shop.npuseal("run", "--image", root, "conv", "qualify", status=3).stderr
    assert not (shop / "dist/images.evidence").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("CRASHES", "the runner fails on the image's driver, 6.4.8:1234: it crashed"),
        ("REFUSES", "exited with status 1; cannot load it"),
        ("DROPS_OFFSETS", "reads this NBG wrongly: the command of operation 1: expected 0x"),
        ("FLIPS_A_WEIGHT", "the weights for the command of operation 5: expected"),
        ("SKIPS_AN_OPERATION", "the command buffer lacks the load states of operation 5"),
        ("FREES_WEIGHTS", "the driver gave the NPU no 320 bytes at"),
        ("CUTS_THE_INPUT", "input 0: the NPU would read it elsewhere"),
        ("READS_ELSEWHERE", "output 0: the NPU would write it elsewhere"),
        ("LEAVES_SRAM", "the AXI SRAM: .* are not all on the chip"),
    ],
)
def test_a_driver_that_does_anything_else_refuses_it(shop, tmp_path, fault, message):
    root = root_with(own_driver(fault), tmp_path / "root")
    with pytest.raises(RefusedError, match=message):
        publish(Project(shop.root), [shop / BUNDLE], Place(root))
    assert not (root / "opt/npuseal/conv").exists()


def test_an_audit_finds_a_driver_that_was_changed_since(shop, tmp_path):
    root = root_with(own_driver(), tmp_path / "root")
    publish(Project(shop.root), [shop / BUNDLE], Place(root))
    (root / "lib64/libOpenVX.so").write_bytes(own_driver("DROPS_OFFSETS")["libOpenVX.so"])
    assert "unloadable: conv/bin/run: the image's driver" in shop.npuseal("audit", root, status=1).stdout


def test_a_driver_that_cannot_judge_a_repacked_nbg_must_be_accepted(shop, tmp_path):
    root = root_with(own_driver(patch=99), tmp_path / "root")
    refusal = shop.npuseal("publish", BUNDLE, "--image", root, status=1).stderr
    assert "the kernel interface of driver 6.4.99:1234 is not known" in refusal
    assert "--accept unchecked-driver" in refusal
    assert (
        "Did you mean unchecked-driver"
        in shop.npuseal("publish", BUNDLE, "--image", root, "--accept", "unchecked", status=2).stderr
    )
    shop.npuseal("publish", BUNDLE, "--image", root, "--accept", "unchecked-driver")
    assert "not checked: conv: what the image's own driver makes of the NBG" in shop.npuseal("audit", root).stdout


def test_a_published_graph_runs_on_the_host_with_its_bundles_twin(shop, tmp_path):
    project = Folder(shutil.copytree(shop.root, tmp_path / "copy"))
    project.npuseal("image", "new", "root", "--target", "a311d")
    assert "the runner loads no real driver" in project.npuseal("publish", BUNDLE, "--image", "root").stdout
    assert re.search(f" 0 of .*{WHICH}", project.npuseal("run", "--image", "root", "conv", "qualify").stdout)
    assert re.search(f" 1 frame, .*{WHICH}", project.npuseal("run", BUNDLE, "stream", "--frames", "1").stdout)
    (project / BUNDLE).unlink()
    assert "an image holds none" in project.npuseal("run", "--image", "root", "conv", "qualify", status=3).stderr


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda twin: {"original.nb": twin}, "differs from the vendor's"),
        (lambda _: {"original.nb": None}, "missing, or have no place in a bundle: original.nb"),
        (lambda _: {"twin.nb": None}, "missing, or have no place in a bundle: twin.nb"),
        (lambda twin: {"twin.nb": twin[:-64]}, "twin.nb: section"),
    ],
)
def test_the_nbgs_that_stay_on_the_host_are_verified_too(shop, tmp_path, files, message):
    changes = files((shop / "build/a311d/conv/twin.nb").read_bytes())
    (tmp_path / "b.tar").write_bytes(resealed((shop / BUNDLE).read_bytes(), changes))
    with pytest.raises(RefusedError, match=message):
        Project(shop.root).verified(tmp_path / "b.tar")


def test_the_shipped_nbg_must_have_the_sealed_program(shop, tmp_path):
    repack = Project(shop.root).verified(shop / BUNDLE).bundle.manifest.repack.model_copy(update={"program": "0" * 64})
    (tmp_path / "b.tar").write_bytes(resealed((shop / BUNDLE).read_bytes(), repack=repack))
    with pytest.raises(RefusedError, match="does not give the NPU what the vendor's NBG did"):
        Project(shop.root).verified(tmp_path / "b.tar")
