"""runtime=openvx: the runner and the library on the driver's plain C interface, with no TIM-VX anywhere."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

from bundles import DEFAULTS, resealed, verified
from graphs import UNPINNED, graph_from
from nbg_files import TensorSpec, build_nbg
from npuseal import runtime
from npuseal.bundle.seal import open_bundle
from npuseal.errors import RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.graph.oracle import Oracle
from npuseal.graph.passes import run_passes
from npuseal.policy.elf import parse_elf
from npuseal.schema import sha256
from npuseal.targets.target import parse_target
from projects import REPOSITORY, Folder
from sdks import standin_sdk
from sketches import Sketch, prober
from standins import standin, standin_root  # noqa: F401

OPENVX = ExecutionContext(Settings(runtime="openvx"))
BUNDLE, LIBRARY = "dist/erf_mask-sim.tar", "lib/libnpuseal_erf_mask.so"


@pytest.fixture(scope="module")
def plain(built, tmp_path_factory):
    """The usual project, built again with the other runtime."""
    folder = Folder(shutil.copytree(built.root, tmp_path_factory.mktemp("openvx") / "p"))
    output = folder.scons("graph=erf_mask", "runtime=openvx").stdout
    assert "it runs without TIM-VX" in output
    assert "bin/compile" not in output
    return folder


@pytest.fixture
def copy(plain, tmp_path):
    return Folder(shutil.copytree(plain.root, tmp_path / "p"))


def publish(project, bundle, *absent, target="sim"):
    commands = (
        "keygen --out k",
        "trust add k.pub",
        f"approve {bundle} --key k.key",
        f"image new root --target {target}",
    )
    for command in commands:
        project.npuseal(*command.split())
    for name in ("libtim-vx.so", *absent):
        (project / "root/lib64" / name).unlink()
    return project.npuseal("publish", bundle, "--image", "root", status=None)


def test_it_seals_the_same_nbg_and_results_under_its_own_policies(built, plain):
    old, new = (verified(each.bundle().read_bytes()) for each in (built, plain))
    assert (old.bundle.manifest.runtime, new.bundle.manifest.runtime) == ("timvx", "openvx")
    assert [report.policy for report in new.reports.values()] == ["compile", "run-openvx", "library-openvx"]
    for name in ("graph.nb", "bin/compile", "vectors/observed.bin"):
        assert old.bundle.member(name) == new.bundle.member(name)
    for name in ("bin/run", LIBRARY):
        assert {"libOpenVX.so.1", "libtim-vx.so"} & set(parse_elf(new.bundle.member(name), name).needed) == {
            "libOpenVX.so.1"
        }
    assert "policy run-openvx" in plain.npuseal("policy", "build/sim/erf_mask/bin/run").stdout


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_probe_gives_the_same_bytes_with_either_runtime(context, dtype):
    """Several ends of unlike shapes, one with a stride of over 16 bits."""
    sketch = Sketch(dtype)
    graph = run_passes(
        sketch.graph(*(sketch.node("Erf", sketch.input(*shape)) for shape in [(2, 5, 129, 103), (3, 7)]))
    )
    random = np.random.default_rng(0)
    inputs = {t.name: t.quantise(random.uniform(-3, 3, (2, *t.shape))) for t in graph.select(graph.inputs)}
    nbg, asked = prober(context).compile(graph).nbg, []
    direct = replace(prober(OPENVX), policy_named=lambda name: asked.append(name) or DEFAULTS.policy(name))
    results = [graph.pack(graph.outputs, each.run(graph, nbg, inputs)) for each in (prober(context), direct)]
    assert results[0] == results[1]
    assert len(set(results[0])) > 100
    assert asked == ["run-openvx"]


@pytest.mark.parametrize("mode", ["stream", "soak", "bench"])
def test_every_mode_runs(copy, mode):
    evidence = json.loads(copy.npuseal("run", BUNDLE, mode, "--frames", "20", "--json").stdout)
    assert (evidence["verdict"], evidence["ran_on"]) == ("pass", "simulator")


def test_it_runs_in_python(plain):
    x = np.arange(481).astype(np.uint8)
    with runtime.open(plain.bundle(), "strict", project=DEFAULTS) as erf:
        assert erf(x).tobytes() == Oracle(erf.graph).stream(x.tobytes())


def test_it_runs_on_a_live_device_that_has_no_tim_vx(copy, standin):  # noqa: F811
    (standin.root / "lib64/libtim-vx.so").unlink()
    copy.edit("toolchains/targets/sim.toml", "[chip]", "needs_sdk = true\n[chip]")
    result = standin.folder(copy).npuseal("run", BUNDLE, "qualify", "--device", standin.urls["adb"], "--json")
    assert (json.loads(result.stdout)["verdict"], json.loads(result.stdout)["ran_on"]) == ("pass", "simulator")


def test_a_probe_records_the_name_of_the_devices_driver(project, standin):  # noqa: F811
    (standin.root / "lib64/libOpenVX.so.1").unlink()
    standin.folder(project).npuseal("device", "probe", standin.urls["ssh"], "--target", "standin", "--out", "t.toml")
    assert parse_target("t", (project / "t.toml").read_bytes(), "t.toml").abi.openvx == "libOpenVX.so"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "other"), [("libOpenVX.so.1", "libOpenVX.so"), ("libOpenVX.so", "libOpenVX.so.1")])
def test_it_is_published_and_runs_with_only_the_library_that_the_target_names(copy, name, other):
    copy.edit("toolchains/targets/sim.toml", "[chip]", f'[abi]\nopenvx = "{name}"\n[chip]')
    copy.scons("graph=erf_mask", "runtime=openvx")
    assert publish(copy, BUNDLE, other).returncode == 0
    copy.npuseal("audit", "root")
    copy.npuseal("run", "erf_mask", "stream", "--frames", "3", "--image", "root")
    example = copy.run(sys.executable, REPOSITORY / "examples/c/simulate.py", "root", "strict")
    assert "5 frames on the NPU, 0 on the CPU" in example.stdout
    (copy / "root/lib64" / name).rename(copy / "root/lib64" / other)
    assert f"needs {name}, which is missing" in copy.npuseal("audit", "root", status=1).output


@pytest.mark.slow
@pytest.mark.parametrize("has_sdk", [False, True])
def test_the_wave_gets_no_tim_vx(project, context, has_sdk):
    ends = {"inputs": 32, "outputs": 128}
    nbg = build_nbg(**{end: [TensorSpec((481,), "uint8", scale=1 / n, zero_point=128)] for end, n in ends.items()})
    project.write("wave.nb", nbg)
    project.write("graphs/mask/graph.yaml.j2", f'{UNPINNED}pins: {{wave: "{sha256(nbg)}"}}')
    sdk = [f"sdk={standin_sdk(context, project / 'sdk')}"] if has_sdk else []
    assert "sdk=DIR" not in project.scons("graph=mask", "target=wave", "nbg=wave.nb", "runtime=openvx", *sdk).stdout
    result = publish(project, "dist/mask-wave.tar", "libOpenVX.so", target="wave")
    assert result.returncode == 0, result.output
    assert not list((project / "root").rglob("libtim-vx*"))


@pytest.mark.parametrize(("claim", "rule"), [("openvx", "forbidden-libraries"), ("timvx", "needed-libraries")])
def test_a_bundle_that_claims_the_other_runtime_is_refused(built, plain, claim, rule):
    data = (built if claim == "openvx" else plain).bundle().read_bytes()
    with pytest.raises(RefusedError, match=rule):
        verified(resealed(data, runtime=claim))


def test_a_library_of_the_other_runtime_is_refused(built, plain):
    theirs = open_bundle(built.bundle().read_bytes(), "b.tar")
    files = {name: bytes(theirs.member(name)) for name in (LIBRARY, "policy/library.json")}
    with pytest.raises(RefusedError, match="does not pass the library-openvx policy"):
        verified(resealed(plain.bundle().read_bytes(), files))


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("run", 'forbidden-imports.add.forbidden = ["getrusage"]'),
        ("run", "call-sites.add.exactly.getrusage = 0"),
        ("library", 'forbidden-strings.add.forbidden = ["graph.nb"]'),
    ],
)
def test_a_projects_own_policy_holds_for_this_runtime_too(plain, project, kind, rule):
    project.write(f"policy/{kind}.toml", f'extends = "{kind}"\n[rules]\n{rule}')
    assert (
        f"{kind}-openvx policy\n  {rule.partition('.')[0]}"
        in project.npuseal("verify", plain.bundle(), status=1).stderr
    )


def test_an_nbg_that_the_driver_refuses_is_an_error(built):
    nbg = (built / "build/sim/erf_mask/graph.nb").read_bytes()
    with pytest.raises(RefusedError, match="the driver refused the NBG"):
        prober(OPENVX, "a311d").run(graph_from(), nbg, {"x": np.zeros((1, 481), np.uint8)})


def test_an_unknown_runtime_is_refused(project):
    assert "openvx" in project.scons("graph=erf_mask", "runtime=opencl", status=2).stderr
