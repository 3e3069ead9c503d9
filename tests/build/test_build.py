import hashlib
import re
import sys

import pytest

from bundles import DEFAULTS
from npuseal.build.options import parse_options
from npuseal.execution.evidence import read_evidence
from projects import Folder

GRAPH = "graphs/erf_mask/graph.yaml.j2"
SIM = "toolchains/targets/sim.toml"
CHECKS = {"compile.json", "run.json", "library.json", "erf_mask-sim.tar"}
# From a native x86-64 TIM-VX program that shares no code with npuseal.
REFERENCE_NBG = "59da84ca43ed1f3168c5c63f14d341f6882c7ca636aa998cc18acc615dd87bc8"


def ran(result):
    """The names of the files that stages made."""
    return {line.rpartition("/")[2] for line in result.stdout.splitlines() if re.match(r"[a-z+]+ +(build|dist)/", line)}


def test_the_nbg_is_the_reference_one(built):
    assert hashlib.sha256((built / "build/sim/erf_mask/graph.nb").read_bytes()).hexdigest() == REFERENCE_NBG


def test_a_parameter_rebuilds_and_the_summary_says_what_was_seen(rebuilt, built):
    summary = rebuilt.scons("graph=erf_mask", "param.bins=257", "-j2").stdout
    assert "on the simulator, not on hardware: 6 vectors, 0 of 1,542 bytes differ" in summary
    assert rebuilt.digest() in summary
    assert rebuilt.digest() != built.digest()


def test_a_second_build_does_nothing_and_imports_nothing_heavy(rebuilt):
    result = rebuilt.scons("graph=erf_mask", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == "scons: `dist/erf_mask-sim.tar' is up to date.\n"
    assert set(re.findall(r"\| +(npuseal|conan|numpy|pydantic|docker)$", result.stderr, re.MULTILINE)) == {"npuseal"}


def test_the_sandbox_is_named_beside_the_bundle(built):
    evidence = read_evidence(built / "dist/erf_mask-sim.tar.evidence")[0]
    assert (evidence.bundle, evidence.summary) == (built.digest(), dict.fromkeys(("a1", "a2", "qualify"), "bwrap"))


@pytest.mark.slow
def test_another_checkout_under_other_settings_gives_the_same_digest_and_notices_changes(built, tmp_path):
    checkout = Folder.checkout(tmp_path / "a checkout")
    settings = {"TZ": "Asia/Tokyo", "LC_ALL": "C", "PYTHONHASHSEED": "7", "CXXFLAGS": "-O0"}
    checkout.scons("graph=erf_mask", env=settings, umask=0o077)
    assert checkout.digest() == built.digest()

    def after(name, old, new):
        checkout.edit(name, old, new)
        return ran(checkout.scons("graph=erf_mask"))

    assert after(GRAPH, "# A quantised", "# The quantised") == {"graph.json"}
    assert after("policy/run.toml", '"dup",', '"dup", "pipe",') == CHECKS
    programs = {"compile", "run", "libnpuseal_erf_mask.so"}
    assert after("site_scons/npuseal/backend/native/templates/run.cc.j2", "// graph.nb has", "// It has") == programs
    assert len(after("site_scons/npuseal/conformance/vectors.py", "SEED = 0x", "SEED = 1 + 0x")) == 12
    assert checkout.digest() != built.digest()


def test_an_unknown_simulator_name_is_caught(project):
    project.edit(SIM, "GCNANOULTRA31_VIP2_PID0X15", "gcnanoultra31_vip2_pid0x15")
    errors = project.scons("graph=erf_mask", status=1).stderr
    assert "expected product 0x00000015 for the target sim, found 0x10000020" in errors
    assert not (project / "dist").exists()


def test_a_binary_that_fails_policy_is_never_run(project):
    project.write("policy/compile.toml", 'extends = "compile"\nrules.forbidden-imports.add.forbidden = ["mkdir"]')
    assert "it imports mkdir" in project.scons("graph=erf_mask", status=1).stderr
    assert not (project / "build/sim/erf_mask/logs").exists()


def test_a_failed_compile_keeps_the_log_and_the_earlier_bundle(rebuilt, built):
    errors = rebuilt.scons("graph=erf_mask", "param.bins=9", "limit.files=3", status=1).stderr
    assert "`bin/compile --a1` failed on the vendor's simulator" in errors
    assert "dist/erf_mask-sim.tar is from an earlier build" in errors
    assert (rebuilt / "build/sim/erf_mask/logs/a1.log").read_text().splitlines()[-1] in errors
    assert rebuilt.digest() == built.digest()


def test_headers_that_differ_from_the_target_stop_the_build(project):
    project.edit(SIM, "[chip]", '[abi.vtables]\n"Graph::Run" = 64\n[chip]')
    assert '"Graph::Run" = 72' in project.scons("graph=erf_mask", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "listed"),
    [
        ([], "Graphs: "),
        (["graph=erf"], "erf_mask"),
        (["graph=erf_mask", "target=simm"], "Did you mean sim?"),
        (["graph=erf_mask", "taget=sim"], "Did you mean target?"),
        (["graph=erf_mask", "param.bin=3"], "Choose from: bins"),
        (["graph=erf_mask", "limit.cpu=3"], "cpu_seconds"),
        (["graph=erf_mask", "limit.files=-1"], "positive whole number"),
        (["graph=erf_mask", "sdk=nowhere"], "sdk=: expected a folder"),
        (["graph=erf_mask", "nbg=a", "compiler=b"], "each give the NBG"),
        (["graph=erf_mask", "launcher=env", "sandbox=docker"], "which no container has"),
        (["graph=erf_mask", "device=usb"], "expected virtual, adb"),
        (["graph=erf_mask", "sandbox=none"], "unknown sandbox"),
        (["graph=erf_mask", "graph=other"], "given twice"),
    ],
)
def test_wrong_usage_lists_what_is_valid(project, arguments, listed):
    assert listed in project.npuseal("build", *arguments, status=2).stderr


def test_help_and_clean(rebuilt):
    assert "param.KEY=VALUE" in rebuilt.scons("-h").stdout
    kept = rebuilt.write("dist/notes.txt", "mine")
    rebuilt.scons("-c")
    assert set((rebuilt / "dist").iterdir()) == {kept, rebuilt / "dist/erf_mask-sim.tar.evidence"}
    assert not (rebuilt / "build/sim/erf_mask").exists()


def test_models_whose_names_lose_letters_keep_apart(tmp_path):
    def named(stem):
        (tmp_path / f"{stem}.onnx").touch()
        return parse_options([("model", f"{stem}.onnx")], DEFAULTS, tmp_path).model_name

    stems = ["检测", "分类", "сеть_v1", "модель_v1", "x" * 64 + "a", "x" * 64 + "b", "-", "--"]
    assert len({re.fullmatch(r"[\w-]{1,64}", named(stem), re.ASCII)[0] for stem in stems}) == len(stems)
    assert (named("my model.v2"), named("caf\u00e9")) == ("my_model_v2", named("cafe\u0301"))


def test_a_build_that_runs_out_of_memory_says_so(project):
    arguments = ["prlimit", "--as=2000000000", sys.executable, "-m", "SCons", "graph=erf_mask", "param.bins=60000000"]
    said = project.run(*arguments, status=None).stderr
    assert "this machine has too little memory" in said
    assert "Traceback" not in said
    assert "limit of 67,108,864 values" in project.scons("graph=erf_mask", "param.bins=900000000", status=2).stderr
