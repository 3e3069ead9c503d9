"""`sandbox=docker` on a real engine. test_sandbox.py holds it to the same walls and limits as bubblewrap."""

# ruff: noqa: F811 - `engine` is a fixture

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import docker
import numpy as np
import pytest

from engine import engine  # noqa: F401
from npuseal import runtime
from npuseal.backend.native import toolchain
from npuseal.build.compiler import choose_compiler
from npuseal.errors import BlockedError, InputError, RefusedError
from npuseal.execution import doctor
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.project import Project
from npuseal.sandbox import Docker, Job, Limits, image
from projects import REPOSITORY

BUILD = (sys.executable, "-m", "SCons", "-Q", "graph=erf_mask", "sandbox=docker")
# The setting belongs to the namespace made here; the host's is untouched.
NO_USER_NAMESPACES = ("unshare", "-Ur", "sh", "-c", 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"', "sh")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("engine")]


@pytest.fixture
def contained():
    return ExecutionContext(Settings(sandbox="docker"))


@pytest.fixture(scope="module")
def image_id(tmp_path_factory):
    """Worked out anew, with no engine."""
    image._build(folder := tmp_path_factory.mktemp("image"))  # noqa: SLF001
    return json.loads((folder / "names.json").read_text())["tag"].replace("npuseal", "sha256")


def left(engine, seconds=0):
    deadline = time.monotonic() + seconds
    while (containers := engine.containers(all=True)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return containers


@contextlib.contextmanager
def building(project, *arguments):
    env = os.environ | project.env
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*BUILD, *arguments], cwd=project.root, env=env, process_group=0, **streams) as build:
        try:
            yield build
        finally:
            build.kill()


def freeze(engine, build, program):
    """Pause the first container that runs `program`, so that it cannot end by itself."""
    while build.poll() is None:
        for container in engine.containers():
            if program in container["Command"]:
                with contextlib.suppress(docker.errors.APIError):  # it has just ended
                    return engine.pause(container)
        time.sleep(0.02)
    return pytest.fail(build.stdout.read())


def test_without_user_namespaces_it_builds_the_bundle_that_bubblewrap_does(engine, project, built, image_id):
    project.run(*NO_USER_NAMESPACES, "unshare", "-U", "true", status=1)
    project.run(*NO_USER_NAMESPACES, *BUILD, "-j2")
    assert project.digest() == built.digest()
    [recorded] = (project / "dist").glob("*.evidence/*.json")
    assert f"docker {image_id}" in recorded.read_text()
    assert not left(engine)
    command = (sys.executable, "-m", "npuseal", "run", project.bundle(), "qualify", "--json", "--sandbox", "docker")
    evidence = json.loads(project.run(*NO_USER_NAMESPACES, *command).stdout)
    assert (evidence["verdict"], evidence["record"]) == ("pass", {"sandbox": f"docker {image_id}"})


def test_a_session_lives_in_one_container(engine, built):
    with runtime.open(built.bundle(), "strict", sandbox="docker", project=Project(built.root)) as erf:
        [tensor] = erf.graph.select(erf.graph.inputs)
        erf(np.zeros(tensor.shape, tensor.dtype))
        [container] = left(engine)
        assert (erf.counters.npu_frames, container["HostConfig"]["NetworkMode"]) == (1, "none")
    assert not left(engine)
    with pytest.raises(InputError, match="unknown sandbox 'podman'"):
        runtime.open(built.bundle(), sandbox="podman")


def test_doctor_tries_it_and_a_lost_image_comes_back_with_its_id(engine, image_id):
    with contextlib.suppress(docker.errors.NotFound):
        engine.remove_image(image_id)
    assert f"QEMU starts under docker {image_id}" in doctor.check_sandbox("docker")
    assert engine.images(quiet=True) == [image_id]


def test_the_compiler_sees_only_what_it_was_given(context, contained, tmp_path):
    (header := tmp_path / "host.h").write_text("int x;")
    inputs = {"a.cc": f'#include "{header}"'.encode()}
    assert context.simulator_files.cross.build(["-c", "a.cc"], inputs)
    with pytest.raises(RefusedError, match=r"host\.h: No such file"):
        contained.simulator_files.cross.build(["-c", "a.cc"], inputs)


def test_no_container_outlives_a_compiler_that_hangs(engine, contained, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "never")
    monkeypatch.setattr(toolchain, "TIMEOUT_SECONDS", 1)
    with pytest.raises(RefusedError, match="did not finish in 1 seconds"):
        contained.simulator_files.cross.build(["-c", "a.cc"], {"a.cc": b'#include "pipes/never"', "pipes": tmp_path})
    assert not left(engine)


def test_no_container_outlives_the_wall_time_limit(engine, project):
    with building(project, "limit.wall_seconds=2") as build:
        freeze(engine, build, "/sandbox_init")
        assert "wall-time limit" in build.communicate(timeout=60)[0]
    assert not left(engine)


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
def test_no_container_outlives_ctrl_c(engine, project, jobs):
    with building(project, jobs) as build:
        freeze(engine, build, "g++")
        os.killpg(build.pid, signal.SIGINT)
        assert "Traceback" not in build.communicate(timeout=60)[0]
    assert build.returncode
    assert not left(engine)


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["alone", "with-its-group"])
def test_no_container_outlives_a_killed_build(engine, project, kill):
    with building(project, "-j2") as build:
        freeze(engine, build, "g++")
        kill(build.pid, signal.SIGKILL)
    assert not left(engine, 30)


def test_no_container_outlives_a_failure_to_start_it(engine, contained, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BlockedError, match="cannot be used"):
        contained.sandbox.run(Job(["/x"], {"/a": tmp_path, "/a/no-such-place": tmp_path / "file"}, Limits()))
    assert not left(engine)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda made: {"user": "1:1"}, "as nobody"),
        (lambda made: {"tmpfs": made.tmpfs | {"/tmp": "size=1m"}}, "limiting /tmp"),
        (lambda made: {"tmpfs": {"/tmp": made.tmpfs["/tmp"]}}, "closing /dev and /sys"),
    ],
    ids=["user", "scratch", "devices"],
)
def test_sandbox_init_notices_an_option_that_did_not_take_effect(contained, change, complaint):
    class Careless(Docker):
        def _container(self, job):
            return replace(made := super()._container(job), **change(made))

    with pytest.raises(BlockedError, match=complaint):
        Careless(contained.simulator_files.sandbox_init, contained.engine).run(Job(["/x"], {}, Limits()))


def test_without_an_engine_or_the_right_to_it_a_build_is_blocked(project, tmp_path):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/s"}
    output = project.run(*BUILD, env=env, status=3).output
    assert f"{tmp_path}/s cannot be used: No such file or directory" in output
    assert Docker.advice in output
    with socket.socket(socket.AF_UNIX) as closed:
        closed.bind(f"{tmp_path}/s")
        (tmp_path / "s").chmod(0)
        output = project.run("setpriv", "--bounding-set=-all", "--inh-caps=-all", *BUILD, env=env, status=3).output
    assert "cannot be used: Permission denied" in output


def test_an_engine_elsewhere_is_never_asked(contained, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(InputError, match="expected unix://PATH"):
            contained.simulator_files.cross.build(["--version"], {})


def test_the_wave_refuses_it(project, tmp_path):
    refusal, wave = "target wave is never compiled with Docker", Project(REPOSITORY).target("wave")
    for evidence in (None, tmp_path / "evidence.json"):
        with pytest.raises(BlockedError, match=refusal):
            choose_compiler(ExecutionContext(Settings(sandbox="docker")), wave, evidence)
    arguments = ("sdk.zip", "--target", "wave", "--contract", "c.toml", "--out", "e.json", "--sandbox", "docker")
    assert refusal in project.npuseal("sdk", "compile", *arguments, status=3).output
