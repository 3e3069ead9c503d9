"""The eighth gate and the `no-kernel-sdk` route.

No no-kernel SDK is known, so the vendor's real libraries stand in, for the one chip that they compile for when they
are told of none. A spy library on their graph path reads VIV_GPU_FILE and says what it sees. The Wave never meets them.
"""

import shutil
from dataclasses import replace

import pytest

from binaries import NATIVE
from bundles import DEFAULTS
from npuseal.devices.simulator import SYSTEM
from npuseal.errors import BlockedError, RefusedError
from npuseal.execution.vendor import LoggingDevice, compile_task, compile_twice
from npuseal.frontends.yaml.load import load_graph
from npuseal.nbg.contract import check_nbg
from npuseal.project import Project
from npuseal.sandbox import Outcome
from npuseal.schema import canonical, sha256
from npuseal.sdk import closure, route
from npuseal.sdk.evidence import differences, parse_evidence
from npuseal.sdk.inspection import inspect
from npuseal.tools import Tool, require
from projects import Folder
from vendor_packages import WAVE, driver, findings, good_files, package, papers, reviewed, statuses, tar, tim_vx

TARGET = """
origins = ["no-kernel-sdk"]
nbg_versions = [0x00010020]
host_compiler = {sdk = "6.4.6", ovxlib = "1.1.88"}
[chip]
name = "VIP9000NANODI_PID0X10000020"
model = 0x8000
revision = 0x8202
product_id = 0x05080009
eco_id = 0x08000000
customer_id = 0x10000020
"""
SPY = b"""
#include <stdio.h>
#include <stdlib.h>
extern char **environ;
__attribute__((constructor)) static void look(void) {
  char line[80] = "";
  FILE *profile = fopen(getenv("VIV_GPU_FILE"), "r");
  if (profile && fgets(line, sizeof line, profile)) fprintf(stderr, "profile: %s", line);
  for (char **each = environ; *each; ++each) fprintf(stderr, "%s\\n", *each);
}
"""
NBG_FILE = "/tmp/npuseal-compile/a1/graph.nb"
COMPILE = ("sdk", "compile", "--contract", "contract.toml", "--out", "evidence.json")


@pytest.fixture(scope="module", autouse=True)
def store(tmp_path_factory):
    """A home of its own for unpacked compilers, with the tools of the usual one."""
    home, usual = tmp_path_factory.mktemp("home"), route.home()
    for tool in (Tool.GCC_AARCH64, Tool.GCC_X86_64, Tool.QEMU_BUBBLEWRAP, Tool.TIM_VX_SDK):
        require(tool)
    for name in ("built", "conan", "receipts"):
        (usual / name).mkdir(exist_ok=True)
        (home / name).symlink_to(usual / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUSEAL_HOME", str(home))
        yield home / "compilers"


def spied_libraries():
    """The spy takes the name of a library that has no soname, and loads that one under another."""
    files = {f"lib/{path.name}": path.read_bytes() for path in (require(Tool.TIM_VX_SDK) / "lib").iterdir()}
    inputs = {"a.c": SPY, "libproxy.so": files["lib/libvdtproxy.so"]}
    spy = NATIVE.build(["-shared", "-fPIC", "a.c", "-Wl,--no-as-needed", "-L.", "-lproxy"], inputs, driver="gcc")
    return files | {"lib/libvdtproxy.so": spy, "lib/libproxy.so": inputs["libproxy.so"]}


@pytest.fixture(scope="module")
def qualified(tmp_path_factory, store):
    folder = Folder.create(tmp_path_factory.mktemp("qualified"))
    folder.write("toolchains/targets/trial.toml", TARGET)
    folder.target = Project(folder.root).target("trial")
    reviewed(folder.write("package.tar", tar(spied_libraries() | papers(folder.target.chip))), folder.target)
    folder.npuseal(*COMPILE, "package.tar", "--target", "trial")
    folder.evidence = parse_evidence((folder / "evidence.json").read_bytes(), "")
    (folder.unpacked,) = [path.parents[1] for path in store.glob("*/lib/libproxy.so")]
    return folder


def compiler(path, target, context):
    return route.qualified_compiler(path, target, context.simulator_files, context.sandbox)


def test_the_compile_is_recorded_and_counted(qualified):
    evidence, attempt = qualified.evidence, qualified.evidence.attempt
    assert (evidence.verdict, attempt.status) == ("qualified", 0)
    assert {key: count for key, count in evidence.ledger if count} == {"compiler_calls": 1, "nbgs_generated": 1}
    assert attempt.files[NBG_FILE].size > 1000
    assert "profile: chipModel = 0x8000;" in attempt.stderr.text
    assert "VIV_GPU_FILE=" in attempt.stderr.text
    assert "VSIMULATOR_CONFIG" not in attempt.stderr.text
    assert "already exists" in qualified.npuseal(*COMPILE, "package.tar", "--target", "trial", status=2).stderr
    assert (
        differences(evidence, inspect(qualified / "package.tar", qualified.target, qualified / "contract.toml")) == []
    )


def test_the_sandbox_holds_the_closure_and_nothing_else_of_any_vendors(qualified, context):
    pinned = {path.name for path in (require(Tool.TIM_VX_SDK) / "lib").iterdir()}
    mounts = compiler(qualified / "evidence.json", qualified.target, context).vendor_mounts()
    assert mounts.pop("/compiler") == qualified.unpacked
    assert not pinned & {path.name for mount in mounts.values() for path in mount.rglob("*")}
    unpacked = {path.name for path in qualified.unpacked.rglob("*") if path.is_file()}
    assert unpacked == pinned - {"libCLC.so"} | {"libproxy.so", "chip.config"}
    assert all(map(closure.SYSTEM.fullmatch, SYSTEM))


def test_the_route_compiles_and_status_0_alone_is_not_enough(qualified, context, tmp_path):
    target, graph = qualified.target, load_graph(DEFAULTS, "fixed_conv")
    device, program = compiler(qualified / "evidence.json", target, context), context.programs(target)
    nbg = compile_twice(
        LoggingDevice(device, tmp_path), compile_task(program.compile_program(graph).binary, context.limits(graph))
    )
    assert (device.origin, check_nbg(nbg, "", graph, target).product) == ("no-kernel-sdk", 0x10000020)
    assert sha256(nbg) == qualified.evidence.attempt.files[NBG_FILE].sha256

    good = Outcome(0, b"", b"", {NBG_FILE: nbg})
    assert route.judge_compile(good, graph, target).status == "pass"
    for outcome, judged_for, finding in [
        (good, WAVE, "expected product 0x1000000e"),
        (replace(good, status=None), target, "wall-time"),
        (replace(good, files={}), target, "alone"),
        (replace(good, files=good.files | {"/tmp/more": b""}), target, "alone"),
        (replace(good, files={NBG_FILE: nbg[:-100]}), target, "the NBG"),
    ]:
        gate = route.judge_compile(outcome, graph, judged_for)
        assert (gate.status, finding in gate.findings[0]) == ("fail", True)


def test_evidence_is_for_one_chip_and_for_unchanged_files(qualified, context, tmp_path, monkeypatch):
    evidence, target = qualified / "evidence.json", qualified.target
    with pytest.raises(RefusedError, match="another chip"):
        compiler(evidence, WAVE, context)
    with pytest.raises(BlockedError, match="does not accept"):
        compiler(evidence, target.model_copy(update={"origins": ("device",)}), context)
    monkeypatch.setenv("NPUSEAL_HOME", str(tmp_path))
    with pytest.raises(BlockedError, match="not unpacked here"):
        compiler(evidence, target, context)
    copy = shutil.copytree(qualified.unpacked, tmp_path / "compilers" / qualified.unpacked.name)
    (copy / "lib/libc.so.6").touch()
    with pytest.raises(RefusedError, match=r"added: lib/libc\.so\.6"):
        compiler(evidence, target, context)
    (copy / "lib/libc.so.6").rename(copy / "lib/libGAL.so")
    with pytest.raises(RefusedError, match=r"libGAL\.so: expected SHA-256"):
        compiler(evidence, target, context)


def test_evidence_edited_to_name_the_wave_gives_no_compiler(qualified, context, tmp_path):
    forged = qualified.evidence.model_copy(update={"chip": WAVE.chip, "minimums": WAVE.host_compiler})
    (tmp_path / "forged.json").write_bytes(canonical(forged))
    with pytest.raises(RefusedError, match="whatever the evidence says"):
        compiler(tmp_path / "forged.json", WAVE, context)


def test_a_package_that_only_looks_right_fails_the_eighth_gate(project, context):
    archive = package(project.root, good_files())
    project.write("static.json", canonical(inspect(archive, WAVE, reviewed(archive))))
    project.npuseal(*COMPILE, "package.zip", "--target", "wave", status=3)
    evidence = parse_evidence((project / "evidence.json").read_bytes(), "")
    assert list(statuses(evidence).values()) == [*["pass"] * 7, "fail"]
    assert "undefined symbol" in findings(evidence)
    assert {key: count for key, count in evidence.ledger if count} == {"compiler_calls": 1}
    for name in ("static.json", "evidence.json"):
        with pytest.raises(BlockedError, match="has not passed: fixed Conv compile"):
            compiler(project / name, WAVE, context)


def test_a_graph_path_that_reads_the_simulators_variable_never_reaches_the_route(qualified, project, context, store):
    before = set(store.iterdir())
    reviewed(archive := package(project.root, good_files() | {"lib/libGAL.so": driver(reads="VSIMULATOR_CONFIG")}))
    project.npuseal(*COMPILE, "package.zip", "--target", "wave", status=3)
    evidence = parse_evidence((project / "evidence.json").read_bytes(), "")
    assert (statuses(evidence)["NBG consumer"], evidence.attempt, evidence.ledger.compiler_calls) == ("fail", None, 0)
    with pytest.raises(BlockedError, match="not statically qualified"):
        route.unpack(archive, evidence, WAVE)
    assert set(store.iterdir()) == before

    claims = {key: getattr(qualified.evidence, key) for key in ("verdict", "gates", "attempt")}
    route.unpack(archive, forged := evidence.model_copy(update=claims), WAVE)
    with pytest.raises(RefusedError, match="whatever the evidence says"):
        compiler(project.write("forged.json", canonical(forged)), WAVE, context)


def test_without_tim_vx_a_package_is_statically_qualified_and_no_more(tmp_path):
    files = {"lib/libtim-vx.so": tim_vx(defines="vsi_nn_GenerateNBG"), "include/vsi_nn_pub.h": b"\n"}
    archive = package(tmp_path, good_files() | files)
    evidence = inspect(archive, WAVE, reviewed(archive))
    assert evidence.verdict == "statically qualified"
    with pytest.raises(BlockedError, match="only through an x86-64"):
        route.unpack(archive, evidence, WAVE)


def test_a_package_that_changes_after_its_inspection_is_refused(tmp_path):
    archive = package(tmp_path, good_files())
    evidence = inspect(archive, WAVE, reviewed(archive))
    package(tmp_path, good_files() | {"more": b"x"})
    with pytest.raises(RefusedError, match="changed after"):
        route.unpack(archive, evidence, WAVE)


def test_a_build_compiles_through_it_and_seals_that_origin(qualified):
    summary = qualified.scons("graph=erf_mask", "target=trial", "compiler=evidence.json").stdout
    assert "by a qualified host SDK" in summary
    assert "NOT QUALIFIED" in summary
    assert "not from no-kernel-sdk" in qualified.scons("graph=erf_mask", "compiler=evidence.json", status=3).stderr
