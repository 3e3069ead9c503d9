"""The Wave, with no Wave here: what is built, what is blocked, and what may be approved."""

import shutil
from dataclasses import replace

import pytest

from bundles import DEFAULTS, verified
from graphs import UNPINNED
from nbg_files import TensorSpec, build_nbg
from npuseal.backend.native.sdk import load_sdk
from npuseal.bundle.evidence import Evidence, require_evidence
from npuseal.bundle.libraries import check_library
from npuseal.conformance.comparison import compare
from npuseal.errors import InputError, RefusedError
from npuseal.schema import sha256
from npuseal.tools import Tool, require
from projects import Folder
from sdks import standin_sdk

WAVE = DEFAULTS.target("wave")
PORTS = {
    "inputs": [TensorSpec((481,), "uint8", scale=1 / 32, zero_point=128)],
    "outputs": [TensorSpec((481,), "uint8", scale=1 / 128, zero_point=128)],
}
NBG = build_nbg(**PORTS)  # the right container and contract; nothing ever runs it
IMPORT = ("graph=mask", "target=wave", "nbg=wave.nb")
MASK = "graphs/mask/graph.yaml.j2"


@pytest.fixture(scope="module")
def sdk(context, tmp_path_factory):
    return standin_sdk(context, tmp_path_factory.mktemp("sdk"))


@pytest.fixture(scope="module")
def imported(sdk, tmp_path_factory):
    folder = Folder.create(tmp_path_factory.mktemp("wave"))
    folder.write("wave.nb", NBG)
    folder.write(MASK, UNPINNED)
    output = folder.scons(*IMPORT, f"sdk={sdk}").stdout
    assert "NOT QUALIFIED" in output
    assert "against the sealed SDK" in output
    return folder


@pytest.mark.parametrize("flags", [(), ("device=virtual",)])
def test_with_no_device_it_is_blocked_after_policy(project, flags):
    result = project.npuseal("build", "graph=erf_mask", "target=wave", *flags, status=3)
    assert all(way in result.stderr for way in ("device=", "qualified SDK", "nbg="))
    assert (project / "build/wave/erf_mask/policy/compile.json").exists()
    assert not (project / "build/wave/erf_mask/logs").exists()
    assert not (project / "dist").exists()


def test_no_target_file_can_let_the_simulator_in(project):
    project.edit("toolchains/targets/wave.toml", '["device",', '["simulator",')
    assert "never accepts the simulator" in project.scons("graph=erf_mask", "target=wave", status=2).stderr


def test_a_device_is_not_touched_without_an_sdk(project):
    assert "sdk=DIR" in project.scons("graph=erf_mask", "target=wave", "device=adb://none", status=3).stderr
    assert not (project / "dist").exists()


@pytest.mark.parametrize(
    ("graph", "nbg", "message"),
    [
        ("erf_mask", NBG, "expected SHA-256 96447d6a"),
        ("mask", build_nbg(**PORTS, version=0x10020), "expected NBG version 0x00020000"),
        ("mask", build_nbg(**PORTS, product=0x10000020), "expected product 0x1000000e"),
        ("mask", build_nbg(), "does not match the graph"),
    ],
    ids=["pin", "version", "product", "contract"],
)
def test_an_import_must_be_the_waves(project, graph, nbg, message):
    project.write("wave.nb", nbg)
    project.write(MASK, UNPINNED)
    assert message in project.scons(f"graph={graph}", *IMPORT[1:], status=1).stderr


def test_an_import_is_approved_once_the_approver_pins_it(imported, tmp_path):
    project, bundle = Folder(shutil.copytree(imported.root, tmp_path / "p")), "dist/mask-wave.tar"
    project.npuseal("keygen", "--out", "k")
    assert "was not started" in project.npuseal("run", bundle, "qualify", status=3).stderr
    assert "does not pin its NBG" in project.npuseal("approve", bundle, "--key", "k.key", status=1).stderr
    project.write(MASK, f'{UNPINNED}pins: {{wave: "{sha256(NBG)}"}}')
    assert "not run; its NBG is the one" in project.npuseal("approve", bundle, "--key", "k.key").stdout


def test_only_a_qualification_on_hardware_is_device_evidence(imported):
    checked = verified(imported.bundle("mask", "wave").read_bytes())
    expected = checked.bundle.member("vectors/expected.bin")
    good = Evidence(
        bundle=checked.bundle.digest,
        time="now",
        mode="qualify",
        verdict="pass",
        ran_on="device",
        device="a Wave",
        comparison=compare(checked.bundle.graph, expected, expected),
    )
    assert require_evidence(checked, [good]).startswith("on a Wave")
    for change in ({"bundle": "0" * 64}, {"ran_on": "simulator"}, {"verdict": "failed"}, {"mode": "bench"}):
        with pytest.raises(RefusedError, match="expected evidence from a device"):
            require_evidence(checked, [good.model_copy(update=change)])
    with pytest.raises(RefusedError, match="gave wrong values"):
        require_evidence(checked, [good.model_copy(update={"verdict": "wrong"}), good])

    def claiming(**claims):
        return replace(
            checked, bundle=replace(checked.bundle, manifest=checked.bundle.manifest.model_copy(update=claims))
        )

    stricter = replace(checked, target=WAVE.model_copy(update={"proven_operations": ("Add",)}))
    for subject, message in (
        (stricter, "Erf is not proven on wave"),
        (claiming(origin="no-kernel-sdk"), "asks for it"),
        (claiming(linked_against="interface"), "its own TIM-VX"),
    ):
        with pytest.raises(RefusedError, match=message):
            require_evidence(subject, [], sha256(NBG))


def library(context, name, *needs):
    """A really linked AArch64 library that needs these others."""
    inputs = {"empty.cc": b"", **{need: library(context, need) for need in needs}}
    arguments = ["-shared", "-nostdlib", f"-Wl,-soname,{name},--no-as-needed", *inputs]
    return context.simulator_files.cross.build(arguments, inputs)


def test_what_the_sdk_needs_from_its_own_folder_ships_with_it(context, tmp_path):
    lib = standin_sdk(context, tmp_path) / "lib"
    (lib / "libtim-vx.so").write_bytes(library(context, "libtim-vx.so", "libovx.so", "libGAL.so", "libc.so.6"))
    for name in ("libovx.so", "libc.so.6", "libunused.so"):
        (lib / name).write_bytes(library(context, name))
    assert list(load_sdk(tmp_path, WAVE).shipped) == ["lib/libtim-vx.so", "lib/libovx.so"]

    (lib / "libovx.so").write_bytes(library(context, "libovx.so", "libCLC.so"))
    (lib / "libCLC.so").write_bytes(library(context, "libCLC.so"))
    with pytest.raises(RefusedError, match=r"forbids libCLC\.so"):
        load_sdk(tmp_path, WAVE)
    for wrong, message in (
        (require(Tool.TIM_VX_SDK) / "lib/libOpenVX.so.1", r"libovx\.so: .* found one for x86-64"),
        (context.simulator_files.interface.library, "found npuseal's bridge"),
    ):
        shutil.copyfile(wrong, lib / "libovx.so")
        with pytest.raises(RefusedError, match=message):
            load_sdk(tmp_path, WAVE)
    with pytest.raises(InputError, match="found no headers"):
        load_sdk(tmp_path / "include", WAVE)


@pytest.mark.slow
def test_the_sdk_is_an_input_and_is_published_beside_the_runner(project, context):
    lib = standin_sdk(context, project / "sdk") / "lib/libtim-vx.so"
    project.scons("graph=erf_mask", "sdk=sdk")
    lib.write_bytes(lib.read_bytes() + b"\0")
    project.scons("graph=erf_mask", "sdk=sdk")
    for command in ("keygen --out k", "trust add k.pub", "approve dist/erf_mask-sim.tar --key k.key", "image new root"):
        project.npuseal(*command.split())
    (project / "root/lib64/libtim-vx.so").unlink()
    project.npuseal("publish", project.bundle(), "--image", "root")
    assert (project / "root/opt/npuseal/erf_mask/current/lib/libtim-vx.so").read_bytes() == lib.read_bytes()

    # With no environment variable, both find the sealed TIM-VX before the image's own.
    (project / "root/lib64/libtim-vx.so").write_bytes(b"not a library")
    assert "LD_LIBRARY_PATH" not in project.npuseal("audit", "root").stdout
    host, root = context.simulator_files.host, project / "root"
    qemu = [host / "lib/ld-linux-x86-64.so.2", "--library-path", host / "lib", host / "bin/qemu-execve-aarch64"]
    for name in ("bin/run", "lib/libnpuseal_erf_mask.so"):
        binary = root / "opt/npuseal/erf_mask/current" / name
        listed = project.run(*qemu, "-L", root, root / "lib/ld-linux-aarch64.so.1", "--list", binary).stdout
        assert f"libtim-vx.so => {binary.parent}/" in listed


def test_a_forbidden_library_is_refused_under_a_versioned_name_too(context):
    with pytest.raises(RefusedError, match=r"forbids libCLC\.so\.1"):
        check_library("libCLC.so.1", library(context, "libCLC.so.1"), "lib", WAVE)
