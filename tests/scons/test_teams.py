"""Builds that share a cache or a launcher, run side by side, or are killed."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bundles import flipped
from npuseal.backend.native.toolchain import Compiler
from npuseal.tools import Tool
from projects import Folder

WORK = ("graph  ", "c++", "compile", "qualify")


def work_done(result):
    return [line.split()[0] for line in result.stdout.splitlines() if line.startswith(WORK)]


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = Folder.create(tmp_path_factory.mktemp("warm"))
    assert "compile" in work_done(folder.scons("graph=erf_mask", "cache=cache", "-j2"))
    return folder / "cache"


def test_a_warm_cache_compiles_nothing_even_with_no_tools(warm, project, built, tmp_path):
    result = project.scons("graph=erf_mask", f"cache={warm}", env={"NPUSEAL_HOME": str(tmp_path / "home")})
    assert (work_done(result), project.digest()) == ([], built.digest())
    assert not (tmp_path / "home").exists()
    assert os.access(project / "build/sim/erf_mask/bin/run", os.X_OK)


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["flip", "empty", "swap"])
def test_an_altered_entry_is_a_miss_and_is_reported_and_mended(warm, project, built, harm):
    entries = sorted(shutil.copytree(warm, project / "cache").glob("*/*"))
    nbg = (built / "build/sim/erf_mask/graph.nb").read_bytes()
    entry = next(path for path in entries if path.read_bytes().endswith(nbg))
    other = next(path for path in entries if path != entry)
    good = entry.read_bytes()
    entry.write_bytes({"flip": flipped(good, 5000), "empty": b"", "swap": other.read_bytes()}[harm])
    result = project.scons("graph=erf_mask", "cache=cache")
    assert f"{entry} was altered" in result.stderr
    assert (work_done(result), project.digest(), entry.read_bytes()) == (["compile"], built.digest(), good)


def test_a_cache_that_cannot_be_written_is_only_a_warning(project, built):
    project.write("cache", "a file")
    assert "found a file" in project.scons("graph=erf_mask", "cache=cache", status=2).stderr
    assert "cannot be written" in project.scons("graph=erf_mask", "cache=cache/inside").stderr
    assert project.digest() == built.digest()


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_ccache_is_used_and_changes_no_byte(project, built, monkeypatch):
    def count(name):
        return int(dict(line.split() for line in project.run("ccache", "--print-stats").stdout.splitlines())[name])

    monkeypatch.setenv("CCACHE_DIR", str(project / "ccache"))
    project.scons("graph=erf_mask", "launcher=ccache")
    assert (project.digest(), count("called_for_link")) == (built.digest(), 3)
    inputs = {"a.cc": b"int twice(int x) { return 2 * x; }"}
    launchers = (None, shutil.which("ccache"), shutil.which("ccache"))
    assert len({Compiler(Tool.GCC_AARCH64, each).build(["-c", "a.cc"], inputs) for each in launchers}) == 1
    assert count("direct_cache_hit") + count("preprocessed_cache_hit") == 1
    assert "found no 'no-such'" in project.scons("graph=erf_mask", "launcher=no-such", status=2).stderr


def test_a_workers_refusal_keeps_its_status(project):
    assert "was not started" in project.scons("graph=erf_mask", "target=wave", "-j2", status=3).stderr


@pytest.mark.slow
def test_two_builds_at_once_take_turns(project, built):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda bins: project.scons("graph=erf_mask", f"param.bins={bins}"), (481, 257)))
    project.scons("graph=erf_mask")
    assert project.digest() == built.digest()


@pytest.mark.slow
def test_after_a_kill_at_any_moment_the_next_build_is_right(project, built, tmp_path):
    """Each victim builds another graph under the same names. Every other one leaves its children running."""
    chance, kills = random.Random(0), 0
    environment = os.environ | project.env | {"TMPDIR": str(tmp_path)}
    while kills < 20:
        flags = chance.choice([[], ["-j2"], ["cache=cache"]])
        command = [sys.executable, "-m", "SCons", "-Q", "graph=erf_mask", f"param.bins={100 + kills}", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=project.root, env=environment, start_new_session=True, **pipes) as victim:
            for _ in range(chance.randint(1, 10)):  # a line begins each stage
                victim.stdout.readline()
            time.sleep(chance.uniform(0, 0.15))
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if kills % 2 else os.kill)(victim.pid, signal.SIGKILL)
        kills += victim.returncode == -signal.SIGKILL
        project.scons("graph=erf_mask", "cache=cache")
        assert project.digest() == built.digest()
