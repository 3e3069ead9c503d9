"""A small real program meets each limit and each wall of the sandbox."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from engine import engine  # noqa: F401
from npuseal.backend.native.toolchain import COMMON_FLAGS
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.sandbox import Bubblewrap, Job, Limits, bubblewrap
from npuseal.tools import Tool, require
from projects import REPOSITORY

NOBODY = 65534
MIB = 1 << 20


class UnprivilegedBubblewrap(Bubblewrap):
    """Bubblewrap as an ordinary user starts it, from copies of the tools that such a user can read."""

    def __init__(self, sandbox_init, folder):
        super().__init__(Path(shutil.copy(sandbox_init, folder)))
        self.bwrap = folder / "bwrap"
        self.libraries = folder
        for name in ("bin/bwrap", "lib/libcap.so.2"):
            Path(shutil.copy(require(Tool.QEMU_BUBBLEWRAP) / name, folder)).chmod(0o755)

    def command(self, job):
        with mock.patch.object(bubblewrap, "_is_real_root", return_value=False):
            _, *arguments = super().command(job)
        user = [shutil.which("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        return [*user, shutil.which("env"), f"LD_LIBRARY_PATH={self.libraries}", self.bwrap, *arguments]


@pytest.fixture(scope="module")
def public():
    """A folder that every user can read, unlike pytest's own."""
    with tempfile.TemporaryDirectory(prefix="npuseal-test-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def program(context, public):
    source = REPOSITORY / "tests/programs" / "probe.cc"
    path = public / "probe"
    path.write_bytes(context.simulator_files.native.build([*COMMON_FLAGS, "-static", "probe.cc"], {"probe.cc": source}))
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module", params=["bwrap", *["bwrap-unprivileged"] * (os.getuid() == 0), "docker"])
def sandbox(request, context, public):
    if request.param == "bwrap-unprivileged":
        return UnprivilegedBubblewrap(context.simulator_files.sandbox_init, public)
    if request.param == "docker":
        request.getfixturevalue("engine")
        return ExecutionContext(Settings(sandbox="docker")).sandbox
    return context.sandbox


@pytest.fixture
def probe(sandbox, program):
    def run(*arguments, mounts=None, environment=None, collect=False, **limits):
        command = ["/probe", *map(str, arguments)]
        mounts = {"/probe": program, **(mounts or {})}
        return sandbox.run(Job(command, mounts, Limits(**limits), environment or {}, collect))

    return run


def said(outcome):
    return outcome.stdout.decode().strip()


def fields(status):
    return {name: values for name, *values in map(str.split, status.splitlines())}


def running(marker):
    """The host's view of each probe that has `marker` among its arguments."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_bytes()
            if command.startswith(b"/probe") and bytes(marker) in command:
                found.append(fields((process / "status").read_text()))
    return found


def eventually(condition):
    deadline = time.monotonic() + 5
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


@pytest.mark.parametrize(
    ("limit", "action", "within", "beyond", "symptom"),
    [
        ({"cpu_seconds": 1}, "spin", 100, 5000, "limit.cpu_seconds"),
        ({"memory_mib": 64}, "allocate", 48, 64, "Cannot allocate memory"),
        ({"processes": 8}, "fork", 7, 8, "Resource temporarily unavailable"),
        ({"file_mib": 1}, "grow", MIB, MIB + 1, "limit.file_mib"),
        ({"file_mib": 1}, "hoard", 4, 5, "No space left on device"),
        ({"files": 5}, "create", 5, 6, "No space left on device"),
        ({"descriptors": 16}, "open", 13, 14, "Too many open files"),
        ({"wall_seconds": 2}, "sleep", 0, 30, "limit.wall_seconds"),
    ],
    ids=["cpu", "memory", "processes", "file-size", "total-size", "files", "descriptors", "wall-time"],
)
def test_a_limit_stops_only_what_goes_beyond_it(probe, limit, action, within, beyond, symptom):
    allowed, stopped = probe(action, within, **limit), probe(action, beyond, **limit)
    assert (allowed.status, said(allowed)) == (0, "ok")
    assert stopped.status != 0
    assert symptom in f"{said(stopped)} {stopped.ending}"


@pytest.mark.parametrize(("seconds", "status"), [(0, 0), (30, None)], ids=["exit", "timeout"])
def test_no_process_outlives_the_job(probe, tmp_path, seconds, status):
    outcome = probe("sleep", seconds, tmp_path, wall_seconds=2)
    assert (outcome.status, outcome.stderr) == (status, b"asleep\n")
    assert eventually(lambda: not running(tmp_path))


def test_the_host_does_not_see_it_as_root(probe, tmp_path):
    with ThreadPoolExecutor() as pool:
        pool.submit(probe, "sleep", 1, tmp_path)
        status, *_ = eventually(lambda: running(tmp_path))
    assert status["Uid:"] == [str(os.getuid() or NOBODY)] * 4


def test_a_listener_on_the_host_is_out_of_reach(probe, program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        listener.setblocking(False)
        assert probe("connect", port).status == 128 + signal.SIGSYS
        with pytest.raises(BlockingIOError):
            listener.accept()
        subprocess.run([program, "connect", str(port)], check=True)  # the same program, unconfined
        listener.accept()[0].close()


@pytest.mark.parametrize("kind", ["net", "pid", "mnt", "ipc", "uts", "user"])
def test_it_has_its_own_namespace(sandbox, probe, kind):
    inside = said(probe("link", f"/proc/self/ns/{kind}"))
    assert inside.startswith(f"{kind}:[")
    is_shared = inside == str(Path(f"/proc/self/ns/{kind}").readlink())
    assert is_shared == ((sandbox.name, kind) == ("docker", "user"))  # Docker is for where none can be made


def test_it_can_write_only_in_its_own_tmp(probe, public):
    with tempfile.TemporaryDirectory(dir=public) as name:
        shared = Path(name)
        shared.chmod(0o777)
        for path in ("/new", "/shared/new", "/tmp/../new"):
            assert said(probe("write", path, mounts={"/shared": shared})) == "Read-only file system"
        assert list(shared.iterdir()) == []
    scratch = f"/tmp/{public.name}.out"
    assert probe("write", scratch, collect=True).files == {scratch: b"x"}
    assert not Path(scratch).exists()
    assert said(probe("list", "/tmp")).split() == [".", ".."]


def test_it_sees_no_host_files_devices_or_processes(sandbox, probe, program):
    added = {".dockerenv", "dev", "etc", "lib64", "sys"} if sandbox.name == "docker" else set()
    assert set(said(probe("list", "/")).split()) == {".", "..", "probe", "proc", "tmp", "sandbox_init", *added}
    nothing = {"", "Permission denied", "No such file or directory"}
    for path in ("/dev/zero", "/sys/devices/system/cpu/online", "/etc/resolv.conf", "/etc/hosts"):
        assert said(probe("read", path)) in nothing
    assert said(probe("read", program)) == "No such file or directory"
    assert sum(map(str.isdigit, said(probe("list", "/proc")).split())) == 2  # sandbox_init and the probe


def test_a_link_among_its_mounts_never_leads_to_the_host(probe, program, public):
    with tempfile.TemporaryDirectory(dir=public) as name:
        root = Path(name)
        root.chmod(0o755)
        for folder in ("usr/lib", "etc"):
            (root / folder).mkdir(parents=True)
        (root / "usr/lib/file").write_text("the image's")
        links = {"lib": "usr/lib", "etc/file": "/lib/file", "opt": program.parent, "vendor": "vendor"}
        for link, target in links.items():
            (root / link).symlink_to(target)
        mounts = {f"/{path.name}": path for path in root.iterdir()}
        assert said(probe("read", "/etc/file", mounts=mounts)) == "the image's"
        assert said(probe("list", "/opt", mounts=mounts)) == "No such file or directory"


def test_its_streams_carry_every_byte_up_to_the_file_size_limit(sandbox, program):
    job, data = Job(["/probe", "echo", "-"], {"/probe": program}, Limits(file_mib=1)), os.urandom(MIB)
    outcome = sandbox.run(job, data)
    assert (outcome.status, outcome.stdout, outcome.record["sandbox"].split()[0]) == (0, data, sandbox.name)
    assert "limit.file_mib" in sandbox.run(job, data * 4).ending


def test_a_started_program_answers_until_its_block_ends(sandbox, program, tmp_path):
    with sandbox.start(Job(["/probe", "echo", str(tmp_path)], {"/probe": program}, Limits())) as channel:
        for word in (b"one", b"two"):
            os.write(channel.requests, word)
            assert os.read(channel.replies, 8) == word
        assert running(tmp_path)
    assert eventually(lambda: not running(tmp_path))


def test_it_has_only_the_environment_that_it_was_given(probe, monkeypatch):
    monkeypatch.setenv("VIV_VX_DEBUG_LEVEL", "1")
    settings = said(probe("read", "/proc/self/environ", environment={"GIVEN": "1"})).split("\0")
    assert {setting.partition("=")[0] for setting in settings if setting} == {"GIVEN"}


def test_it_has_no_privileges(probe):
    status = fields(said(probe("read", "/proc/self/status")))
    assert status["Uid:"] == status["Gid:"] == [str(NOBODY)] * 4
    assert [int(status[f"Cap{kind}:"][0], 16) for kind in ("Inh", "Prm", "Eff", "Amb")] == [0] * 4
    assert (status["NoNewPrivs:"], status["Seccomp:"]) == (["1"], ["2"])


def test_without_isolation_a_build_stops_and_says_how_to_get_it(project):
    # The setting belongs to the namespace made here; the host's is untouched.
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --inh-caps=-all "$@"'
    confined = ("unshare", "--map-user=1000", "--map-group=1000", "--keep-caps", "sh", "-c", script, "sh")
    output = project.run(*confined, sys.executable, "-m", "SCons", "-Q", "graph=erf_mask", status=3).output
    assert "there is no isolation here" in output
    assert "ENOSPC" in output
    assert Bubblewrap.advice in output
    assert "sandbox=docker" in output
    assert not project.bundle().exists()
