"""A board's NBG is for its real chip, and every route is held to that chip's reference."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

from boards import exported
from cases import CASES
from npuseal import runtime
from npuseal.backend.chip.profile import Profile
from npuseal.build.build import Build
from npuseal.build.compiling import compile_graph
from npuseal.build.options import Options
from npuseal.errors import RefusedError
from npuseal.graph.passes import run_passes
from npuseal.nbg.repack import repack
from npuseal.project import Project
from projects import Folder, stages_run
from sketches import Sketch, prober
from tflite_files import TfliteNet, litert


def write_conv(project, bias=0):
    """It is one code off in many places if `bias` is 40."""
    sketch = Sketch()
    y = CASES["Conv"](sketch)
    project.write("graphs/conv/graph.yaml.j2", sketch.text(y))
    for name, content in sketch.files.items():
        project.write(f"graphs/conv/{name}", content)
    np.save(project / "graphs/conv/t2.npy", np.load(project / "graphs/conv/t2.npy") + bias)
    return run_passes(sketch.graph(y))


@pytest.fixture(scope="module")
def boards(tmp_path_factory):
    project = Folder.create(tmp_path_factory.mktemp("boards"))
    write_conv(project)
    project.summaries = project.scons("graph=conv", "target=stm32mp25,a311d,s905d3,imx8mp", "-j2").stdout
    return project


@pytest.mark.parametrize(
    ("target", "product", "version", "ran", "called", "mhz"),
    [
        ("stm32mp25", 0x15, 0x1001E, "twin", "timvx", 800),
        ("a311d", 0x88, 0x1000F, "twin", "openvx", 800),
        ("s905d3", 0x99, 0x1000F, "twin", "openvx", 800),
        ("imx8mp", 0x9F, 0x10014, "original", "timvx", 1000),
    ],
)
def test_each_board_gets_an_nbg_for_its_real_chip_that_runs_on_the_host(
    boards, target, product, version, ran, called, mhz
):
    verified = Project(boards.root).verified(boards.bundle("conv", target))
    bundle, nbg = verified.bundle, verified.nbg
    assert (nbg.product, nbg.version, nbg.is_simulation_mode) == (product, version, False)
    assert (bundle.manifest.qualification.nbg, bundle.manifest.runtime, bundle.profile.clock_mhz) == (ran, called, mhz)
    summary = re.search(rf"(?s)Sealed dist/conv-{target}.tar.*?next", boards.summaries)[0]
    assert ("a twin" in summary) == (ran == "twin")
    with runtime.open(boards.bundle("conv", target), "strict", project=Project(boards.root)) as npu:
        x = np.arange(324, dtype=np.uint8).reshape(1, 3, 9, 12)
        np.testing.assert_array_equal(
            npu(x), runtime.open(boards.bundle("conv", target), project=Project(boards.root))(x)
        )


def test_the_nbg_asks_for_no_more_sram_than_the_driver_offers_and_names_no_address_of_the_simulators(boards):
    original = (boards / "build/a311d/conv/original.nb").read_bytes()
    assert (0xFFF00).to_bytes(4, "little") in original
    sketch = Sketch()
    shader = exported(run_passes(sketch.graph(CASES["Softmax"](sketch))), "stm32mp25")
    assert bytes.fromhex("4e0e0108 00004000") not in shader  # a state that moves the SRAM to 0x400000


def test_another_container_is_chosen_without_compiling_again(project):
    project.scons("graph=erf_mask", "target=a311d")
    result = project.scons("graph=erf_mask", "target=a311d", "nbg_version=0x10020")
    assert "compile" not in stages_run(result)
    assert "version 0x00010020, but the board's usual driver is Khadas's 6.4.8" in result.stdout
    assert "repacked " not in result.stdout
    refusal = project.scons("graph=erf_mask", "target=a311d", "nbg_version=0x1000e", status=2).output
    assert "expected 0x1000f or 0x10014 or 0x1001e or 0x10020, found 0x1000e" in refusal
    assert "never repacked" in project.scons("graph=erf_mask", "nbg_version=0x10020", "nbg=x.nb", status=2).output
    assert "never repacked" in project.scons("graph=erf_mask", "nbg_version=0x10020", "device=adb://x", status=2).output


def test_a_twin_with_other_layers_is_refused(boards, monkeypatch, tmp_path):
    def first_difference(self, other, compare=Profile.first_difference):
        moved = other.layers[-1].model_copy(update={"engine": "shader"})
        return compare(self, other.model_copy(update={"layers": (*other.layers[:-1], moved)}))

    monkeypatch.setattr(Profile, "first_difference", first_difference)
    with pytest.raises(RefusedError, match=r"on the nn engine for \['t3'\], and its twin .* on the shader engine"):
        compile_graph(Build(Project(boards.root), Options(), "a311d", "conv"))


def test_the_simulator_is_ended_when_it_reports_an_mmu_exception(context):
    sketch = Sketch()
    graph = run_passes(sketch.graph(sketch.node("Conv", sketch.input(1, 32, 8, 8), sketch.constant(32, 32, 1, 1))))
    with pytest.raises(RefusedError, match=r"it aborted(.|\n)*MMU exception is detected"):
        prober(context, "a311d").run(graph, exported(graph), {"t0": np.ones((1, 1, 32, 8, 8), np.uint8)})


@pytest.mark.slow
def test_a_bundle_in_simulation_mode_verifies_and_never_reaches_a_board(project):
    target = project.write(
        "toolchains/targets/imx8mp.toml", 'extends = "imx8mp"\nmode = "simulation"\nsimulator_runs_export = false'
    )
    project.scons("graph=erf_mask", "target=imx8mp")
    bundle = project.bundle(target="imx8mp")
    for command in (
        "keygen --out k",
        "trust add k.pub",
        f"approve {bundle} --key k.key",
        "image new root --target imx8mp",
    ):
        project.npuseal(*command.split())
    project.npuseal("publish", bundle, "--image", "root")
    target.unlink()
    project.npuseal("verify", bundle)
    for command in (("approve", bundle, "--key", "k.key"), ("publish", bundle, "--image", "root"), ("audit", "root")):
        assert "was compiled in simulation mode" in project.npuseal(*command, status=1).output


def test_an_imported_nbg_is_held_to_the_chips_reference_in_an_old_container_too(project):
    project.write("x.nb", repack(exported(write_conv(project), "imx8mp"), 0x1000F, "x"))
    arguments = "graph=conv", "target=imx8mp", "nbg=x.nb"
    assert "the chip's own arithmetic, at every node" in project.scons(*arguments).stdout
    write_conv(project, bias=40)
    refusal = project.scons(*arguments, status=1).output
    assert "by at most 1 code" in refusal
    assert "accept=other-arithmetic" in refusal
    assert "accepted      other-arithmetic" in project.scons(*arguments, "accept=other-arithmetic").stdout


def test_an_imported_nbg_that_the_simulator_cannot_run_is_not_qualified(project):
    project.write("x.nb", exported(write_conv(project), "stm32mp25"))
    summary = project.scons("graph=conv", "target=stm32mp25", "nbg=x.nb").stdout
    assert "NOT QUALIFIED: the simulator cannot run what was compiled for the real chip" in summary
    assert "there is no twin" in project.npuseal("run", project.bundle("conv", "stm32mp25"), "qualify", status=3).stderr


# mobilenet_v1_1.0_224_quant.tflite, and LiteRT's grace_hopper.bmp, of 517 by 606 pixels.
if folder := os.environ.get("NPUSEAL_BOARD_CORPUS"):

    def resized_as_in_cpp(picture):
        """By LiteRT's bilinear kernel, and then cut to whole numbers."""
        net, values = TfliteNet("float32"), np.asarray(picture, np.float32)[None]
        y = net.op("RESIZE_BILINEAR", [net.input(values.shape, name="x"), [224, 224]], net.tensor((1, 224, 224, 3)))
        (resized,) = litert(net.file(y), {"x": values}, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
        return resized[0].astype(np.uint8)

    def resized_by_pillow(picture):
        return np.asarray(picture.resize((224, 224)))

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("target", "printed"),
        [
            ("imx8mp", {resized_as_in_cpp: [196, 27, 5, 3, 2], resized_by_pillow: [222, 8, 3, 2, 2]}),
            ("a311d", {resized_by_pillow: [221, 8, 4, 2, 2]}),
        ],
    )
    def test_the_bundle_gives_what_real_boards_printed(project, target, printed):
        from PIL import Image

        model, picture = Path(folder, "mobilenet_v1_1.0_224_quant.tflite"), Image.open(Path(folder, "grace_hopper.bmp"))
        project.scons(f"model={model}", f"target={target}", timeout=1800)
        for mode in ("cpu", "strict"):
            with runtime.open(project.bundle("mobilenet_v1_1_0_224_quant", target), mode) as network:
                for resize, codes in printed.items():
                    assert sorted(network(resize(picture)[None]).ravel(), reverse=True)[:5] == codes
