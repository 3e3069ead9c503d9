"""npuseal as a tool in a user's own SConstruct."""

import sys

import numpy as np
import pytest

from graphs import ERF_MASK, npy
from npuseal.project import Project
from npuseal.tools import Tool, require
from projects import stages_run
from tflite_files import small_classifier

START = "from npuseal.scons import generate\nenv = Environment(tools=['default', generate])\n"


@pytest.fixture
def host_compiler():
    return require(Tool.GCC_X86_64) / "bin/x86_64-conda-linux-gnu-gcc"


def test_own_targets_and_variables_work_beside_the_command_line(project, built, host_compiler):
    project.write("hello.c", "#include <stdio.h>\nint main(void) { puts(WORD); }\n")
    project.write(
        "SConstruct",
        f"""from npuseal.scons import configure
env = Environment(CC="{host_compiler}", CPPDEFINES={{"WORD": '\\\\"%s\\\\"' % ARGUMENTS.get("word")}})
env.Program("hello", "hello.c")
configure(ARGLIST, own=["word"])
""",
    )
    assert stages_run(project.scons("hello", "word=hi")) == []
    assert project.run("./hello").stdout == "hi\n"
    project.scons("graph=erf_mask", "word=hi")
    assert project.digest() == built.digest()
    assert "unknown argument 'wrod'" in project.scons("hello", "wrod=hi", status=2).stderr


def test_one_sconstruct_builds_several_parameter_sets_and_their_reports(project):
    sets = "[env.NpuBundle(graph='erf_mask', target='imx8mp', params={'bins': bins}) for bins in (129, 257)]"
    project.write("SConstruct", f"{START}masks = {sets}\nAlias('masks', masks)\nenv.NpuReport('page.html', masks[0])\n")
    project.scons("masks")
    for bins in (129, 257):
        graph = Project(project.root).verified(project.bundle(f"erf_mask-bins_{bins}", "imx8mp")).bundle.graph
        assert graph.by_name["x"].shape == (bins,)
    assert stages_run(project.scons("masks")) == []
    assert stages_run(project.scons("page.html")) == []
    assert project.digest("erf_mask-bins_129", "imx8mp") in (project / "page.html").read_text()


def test_a_model_that_a_rule_makes_is_a_source_and_the_bundle_is_one_too(project):
    project.write("trained.bin", small_classifier())
    project.write(
        "SConstruct",
        f"""{START}model = env.Command("out/net.tflite", "trained.bin", Copy("$TARGET", "$SOURCE"))
env.Install("release", env.NpuBundle(model=model, name="keywords"))
""",
    )
    project.scons("release")
    assert (project / "release/keywords-sim.tar").read_bytes() == project.bundle("keywords").read_bytes()
    project.write("trained.bin", b"no model")
    assert "out/net.tflite" in project.scons("release", status=2).stderr


def test_a_graph_may_lie_beside_an_sconscript_in_a_variant_folder(project):
    project.write("audio/mask/graph.yaml.j2", ERF_MASK)
    project.write("audio/SConscript", "Import('env')\nDefault(env.NpuBundle(graph=Dir('mask')))\n")
    project.write("SConstruct", f"{START}SConscript('audio/SConscript', exports='env', variant_dir='out')\n")
    assert "Sealed dist/mask-sim.tar" in project.scons().stdout


GAIN = """
inputs: {x: {dtype: uint8, shape: [4], scale: 0.1, zero_point: 128}}
constants: {w: {file: w.npy, scale: 0.1, zero_point: 128}}
nodes: [{op: Add, inputs: [x, w], outputs: {y: {dtype: uint8, scale: 0.2, zero_point: 128}}}]
outputs: [y]
"""


@pytest.mark.slow
@pytest.mark.parametrize(("graph", "duplicate"), [("Dir('graphs/gain')", True), ("'gain'", False)])
def test_what_a_rule_makes_in_a_variant_folder_replaces_an_old_source(project, graph, duplicate):
    project.write("graphs/gain/graph.yaml.j2", GAIN)
    project.write("graphs/gain/w.npy", npy(np.zeros(4, np.uint8)))
    project.write("page.html", "old")
    project.write(
        "SConscript",
        f"""Import("env")
Default(env.NpuReport("page.html", env.NpuBundle(graph={graph})))
env.Command("graphs/gain/w.npy", "#trained.npy", Copy("$TARGET", "$SOURCE"))
""",
    )
    project.write("SConstruct", f"{START}SConscript('SConscript', 'env', variant_dir='out', duplicate={duplicate})\n")
    for code in (130, 140):
        project.write("trained.npy", npy(np.full(4, code, np.uint8)))
        project.scons()
        assert set(Project(project.root).verified(project.bundle("gain")).bundle.graph.by_name["w"].codes) == {code}
        assert project.digest("gain") in (project / "out/page.html").read_text()
    assert stages_run(project.scons()) == []


def test_a_model_that_is_made_in_a_variant_folder_may_be_named_as_text(project):
    project.write("audio/net.tflite", b"an old one")
    project.write("trained.bin", b"no model")
    rules = """env.Command("net.tflite", "#trained.bin", Copy("$TARGET", "$SOURCE"))
Default(env.NpuBundle(model="net.tflite"))"""
    project.write("audio/SConscript", f"Import('env')\n{rules}\n")
    project.write("SConstruct", f"{START}SConscript('audio/SConscript', exports='env', variant_dir='out')\n")
    assert "out/net.tflite: expected a TFLite model" in project.scons(status=2).stderr


@pytest.mark.slow
def test_cleaning_everything_removes_a_models_bundle_too(project):
    project.write("net.tflite", small_classifier())
    project.write("dist/theirs-sim.tar", b"not built here")
    project.scons("model=net.tflite")
    project.scons("-c", "graph=erf_mask")
    project.scons("-c", "target=imx8mp")
    assert project.bundle("net").exists()
    project.scons("-c")
    assert [path.name for path in (project / "dist").glob("*.tar")] == ["theirs-sim.tar"]
    assert not (project / "build/sim/net").exists()


@pytest.mark.slow
def test_publishing_waits_for_the_image_and_needs_an_approval(rebuilt):
    rebuilt.write(
        "SConstruct",
        f"""{START}env["ENV"] = __import__("os").environ
image = env.Command(Dir("rootfs"), [], "{sys.executable} -m npuseal image new rootfs")
env.NpuPublish("ship", env.NpuBundle(graph="erf_mask"), image=image)
""",
    )
    rebuilt.npuseal("keygen", "--out", "release")
    rebuilt.npuseal("trust", "add", "release.pub")
    assert "approv" in rebuilt.scons("ship", status=1).stderr
    rebuilt.npuseal("approve", rebuilt.bundle(), "--key", "release.key")
    rebuilt.scons("ship")
    assert rebuilt.digest() in rebuilt.npuseal("audit", "rootfs").stdout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("env.NpuBundle()", "expected either graph= or model="),
        ("env.NpuBundle(graph='erf_mask', target=['sim', 'imx8mp'])", "expected one target"),
        ("env.NpuBundle(graph='erf_mask', tagret='sim')", "unknown argument 'tagret'"),
        ("env.NpuBundle(graph='erf_mask', param={'bins': 3})", "Did you mean params?"),
        ("env.NpuBundle(graph='erf_mask', params='bins=3')", "expected a dictionary"),
        ("env.NpuReport('page.html', ['a.tar', 'b.tar'])", "expected one file, found ['a.tar', 'b.tar']"),
        ("env.NpuBundle(graph='erf_msak')", "erf_mask"),
        ("env.NpuBundle(graph='erf_mask', name='../up')", "a graph's name"),
        ("[env.NpuBundle(graph='erf_mask', tolerance=n) for n in (0, 1)]", "asked for twice"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(project, call, message):
    project.write("SConstruct", f"{START}{call}\n")
    assert message in project.scons(status=2).stderr
