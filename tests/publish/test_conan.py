"""Conan both ways: a board's TIM-VX from a package, and an approved bundle as one."""

import shutil
import sys

import pytest

from bundles import flipped
from npuseal.project import Project
from npuseal.tools.packages import PROFILE
from sdks import standin_sdk
from stored import unpacked

RECIPE = """from conan import ConanFile
from conan.tools.files import copy

class Board(ConanFile):
    name, version, settings, exports_sources = "board-tim-vx", "1.2.22", ("os", "arch"), ("include/*", "lib/*")

    def package(self):
        copy(self, "*", self.source_folder, self.package_folder)
"""


@pytest.fixture
def user(rebuilt, tmp_path):
    """A built project, and a Conan home of the user's own that has no remote."""
    rebuilt.env = rebuilt.env | {"CONAN_HOME": str(tmp_path / "conan")}
    conan(rebuilt, "remote", "remove", "*")
    rebuilt.write("aarch64", rebuilt.npuseal("conan", "profile").stdout)
    return rebuilt


def conan(folder, *arguments, **options):
    return folder.run(sys.executable, "-m", "conans.conan", *arguments, **options)


def create(folder, recipe, **options):
    return conan(folder, "create", recipe, "--profile:host=./aarch64", f"--profile:build={PROFILE}", **options)


@pytest.mark.slow
def test_a_boards_tim_vx_comes_from_a_package(user, context):
    argument = "sdk=conan:board-tim-vx/1.2.22"
    assert "Conan cannot install board-tim-vx/1.2.22" in user.scons("graph=erf_mask", argument, status=3).stderr
    library = (standin_sdk(context, user / "board") / "lib/libtim-vx.so").read_bytes()
    user.write("board/conanfile.py", RECIPE)
    create(user, "board")
    shutil.rmtree(user / "board")
    user.scons("graph=erf_mask", argument)
    assert Project(user.root).verified(user.bundle()).bundle.members["lib/libtim-vx.so"] == library


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_an_approved_bundle_is_a_package_that_cmake_cross_links(user):
    user.npuseal("keygen", "--out", "release")
    user.npuseal("trust", "add", "release.pub")
    export = ("conan", "export", user.bundle(), "--out", "recipe")
    assert "approv" in user.npuseal(*export, status=1).stderr
    assert not (user / "recipe").exists()
    user.npuseal("approve", user.bundle(), "--key", "release.key", "--release", "7")
    assert "npuseal_erf_mask-sim/7.0" in user.npuseal(*export).stdout
    assert "already exists" in user.npuseal(*export, status=2).stderr
    create(user, "recipe")
    (program,) = (user / "recipe/test_package/build").glob("*/application")
    assert program.read_bytes()[18:20] == b"\xb7\0"  # AArch64
    assert b"libnpuseal_erf_mask.so" in program.read_bytes()

    user.write("recipe/files/graph.nb", flipped((user / "recipe/files/graph.nb").read_bytes(), 5000))
    assert "sha256" in create(user, "recipe", status=1).stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_bundle_from_before_there_were_handles_is_a_package_too(user, tmp_path):
    unpacked("1", tmp_path / "old").npuseal("conan", "export", "dist/table-sim.tar", "--out", user / "recipe")
    create(user, "recipe")
    (program,) = (user / "recipe/test_package/build").glob("*/application")
    assert b"npuseal_table_open" in program.read_bytes()
