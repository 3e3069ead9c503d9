"""Installed outside the checkout, npuseal starts a project and builds the same bundle."""

import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from projects import Folder

PIP_OPTIONS = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")


def wheel(source):
    source.run(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir=dist", ".")
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message=Start"]):
        source.run("git", *identity, *command)
    return f"git+{source.root.as_uri()}"


def empty_environment(folder):
    """A virtual environment that borrows the running one's dependencies. Returns its `bin`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_npuseal_builds_the_same_bundle(package, tmp_path, built):
    source, scripts = Folder.checkout(tmp_path / "source"), empty_environment(tmp_path / "venv")
    outside = Folder(tmp_path, {"PYTHONPATH": ""})
    outside.run(scripts / "python", "-m", "pip", "install", *PIP_OPTIONS, "--ignore-installed", package(source))
    shutil.rmtree(source.root)
    origin = outside.run(scripts / "python", "-c", "import npuseal; print(npuseal.__file__)").stdout
    assert Path(origin).is_relative_to(tmp_path / "venv")

    outside.run(scripts / "npuseal", "init", "demo")
    demo = Folder(tmp_path / "demo", outside.env)
    demo.run(scripts / "python", "-m", "SCons", "-j2", "graph=erf_mask")
    assert demo.digest() == built.digest()


def test_init_refuses_to_overwrite(project):
    project.write("SConstruct", "# mine\n")
    assert "already has SConstruct" in project.npuseal("init", ".", status=2).stderr
    assert [path.name for path in project.root.iterdir()] == ["SConstruct"]
    assert (project / "SConstruct").read_text() == "# mine\n"
