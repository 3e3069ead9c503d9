"""Applications are cross-built against a published folder with nothing but what it says, and run in its image."""

import os
import shutil
import subprocess
import sys

import pytest

from bundles import DEFAULTS
from images import system
from npuseal import Encoding, GraphBuilder, Limits, Task
from npuseal.backend.native.application import library_header
from npuseal.project import home
from projects import REPOSITORY, Folder

FOLDER = "/opt/npuseal/erf_mask/current"
EXAMPLES = REPOSITORY / "examples"


@pytest.fixture(scope="module")
def project(built, tmp_path_factory):
    """With an approved b.tar, which is published in the image `root`."""
    folder = Folder.create(tmp_path_factory.mktemp("applications"))
    shutil.copy(built.bundle(), folder / "b.tar")
    for command in ("keygen --out k", "trust add k.pub", "approve b.tar --key k.key", "image new root"):
        folder.npuseal(*command.split())
    folder.npuseal("publish", "b.tar", "--image", "root")
    return folder


@pytest.fixture
def published(project):
    return project / f"root{FOLDER}"


@pytest.fixture
def gcc(context):
    return context.simulator_files.cross.program("gcc")


@pytest.fixture
def run(context, project):
    def run(path, *arguments, image="root"):
        device = context.device(DEFAULTS.target("sim"), project / image)
        outcome = device.execute(Task({"a": path.read_bytes()}, ["a", FOLDER, *arguments], Limits(wall_seconds=60)))
        return (outcome.stdout + outcome.stderr).decode()

    return run


def tool(*command, **settings):
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


@pytest.fixture
def mask(published, gcc, tmp_path):
    flags = tool(
        system("pkg-config"), "--cflags", "--libs", "npuseal_erf_mask", PKG_CONFIG_PATH=published / "pkgconfig"
    )
    tool(gcc, EXAMPLES / "c/mask.c", *flags.split(), "-o", tmp_path / "mask")
    return tmp_path / "mask"


def test_the_c_example_runs_from_a_published_image(project):
    output = project.run(sys.executable, EXAMPLES / "c/simulate.py", "root", "strict").stdout
    assert "erf(+1) = +0.844" in output
    assert "5 frames on the NPU, 0 on the CPU" in output


def test_pkg_config_gives_every_flag(mask, run):
    assert "5 frames on the NPU" in run(mask, "strict")


def test_the_cmake_package_gives_every_flag_from_wherever_it_is_moved(published, gcc, run, tmp_path):
    moved = shutil.copytree(published, tmp_path / "moved here")
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_C_COMPILER={gcc}", f"-DCMAKE_PREFIX_PATH={moved}"]
    tool(system("cmake"), "-S", EXAMPLES / "c", "-B", tmp_path / "build", *cross)
    tool(system("cmake"), "--build", tmp_path / "build")
    assert "5 frames on the NPU" in run(tmp_path / "build/mask", "strict")


def test_the_rust_example_builds_without_a_warning_and_runs(published, gcc, run, tmp_path):
    if not (sysroot := home() / "rust-aarch64").is_dir():
        pytest.skip("Rust's AArch64 library is not unpacked; run .ci/rust")
    target, manifest = "aarch64-unknown-linux-gnu", EXAMPLES / "rust/Cargo.toml"
    tool(
        *(system("/usr/bin/cargo"), "build", "--quiet", "--frozen", "--manifest-path", manifest, "--target", target),
        CARGO_HOME=tmp_path,
        CARGO_TARGET_DIR=tmp_path,
        RUSTC="/usr/bin/rustc",
        RUSTFLAGS=f"--sysroot={sysroot} -Clinker={gcc}",
        PKG_CONFIG_PATH=published / "pkgconfig",
    )
    assert run(tmp_path / target / "debug/erf-mask") == "96 gives 20 on the NPU\n160 gives 236 on the NPU\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "needed"), [("timvx", "libtim-vx.so"), ("openvx", "libOpenVX.so.1"), ("viplite", "libNBGlinker.so")]
)
def test_an_image_with_no_npu_library_runs_on_the_cpu(context, project, mask, run, runtime, needed):
    bundle = "b.tar"
    if runtime != "timvx":
        project.scons("graph=erf_mask", f"runtime={runtime}")
        project.npuseal("approve", bundle := str(project.bundle()), "--key", "k.key")
    project.npuseal("image", "new", runtime)
    libraries = project / runtime / "lib64"
    for library in (*libraries.glob("libtim-vx*"), *libraries.glob("libOpenVX*"), *libraries.glob("libNBG*")):
        library.unlink()
    compiler = context.simulator_files.cross.program("g++")
    tool(compiler, "-shared", "-fPIC", EXAMPLES / "c/no_npu.cc", "-o", libraries / needed)
    project.npuseal("publish", bundle, "--image", runtime)
    for mode in ("cpu", "hybrid"):
        output = run(mask, mode, image=runtime)
        assert "erf(+1) = +0.844" in output
        assert "0 frames on the NPU, 5 on the CPU" in output
    assert run(mask, "strict", image=runtime).startswith("error 62: ")


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_header_describes_each_tensor_and_its_name_stays_text(context, tmp_path, language):
    name = '*/ "\\\n#error ??/ é%s'
    builder = GraphBuilder("a-b")
    half, codes = Encoding(dtype="float16"), Encoding(dtype="int8", scales=(1e-5,), zero_point=-3)
    builder.input(name, (2, 3), half)
    builder.input("b", (1, 5, 7), codes)
    builder.node("Relu", [name], {"y": half})
    builder.node("Relu", ["b"], {"z": codes})
    (tmp_path / "a.h").write_bytes(library_header(builder.build(["y", "z"])))
    (tmp_path / "a.c").write_bytes(PRINT_INPUTS)
    strict = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-trigraphs", "-x", language]
    tool(context.simulator_files.native.program("gcc"), *strict, tmp_path / "a.c", "-o", tmp_path / "a")
    assert tool(tmp_path / "a") == f"{name}|0 12 4 2 2 3 0 1 0\nb|12 35 1 3 1 5 7 9.99999975e-06 -3\n"


PRINT_INPUTS = rb"""
#include <stdio.h>
#include "a.h"
int main(void) {
  for (const npuseal_tensor *t = npuseal_a_b_inputs; t < npuseal_a_b_inputs + NPUSEAL_A_B_INPUT_COUNT; ++t) {
    printf("%s|%zu %zu %u %u %u %u %u %.9g %d\n", t->name, t->offset, t->bytes, t->type, t->rank, t->shape[0],
           t->shape[1], t->shape[2], t->scale, t->zero_point);
  }
}
"""
