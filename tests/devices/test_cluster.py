"""A real Dask scheduler and two workers, on the loopback of a network namespace of their own."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from npuseal.devices.cluster import checked, require_authenticated
from npuseal.errors import RefusedError
from npuseal.sandbox import Outcome
from npuseal.schema import sha256
from projects import REPOSITORY, Folder

ADDRESS = "tcp://127.0.0.1:8786"
DASK = shlex.join([sys.executable, "-m", "dask"])
WAIT = "import distributed, sys; distributed.Client(sys.argv[1], timeout=120).wait_for_workers(2, timeout=120)"


@dataclass
class Cluster:
    folder: Path
    pid: int
    address: str

    def run(self, project, *command, **options):
        enter = ("nsenter", "--target", self.pid, "--user", "--net", "--preserve-credentials")
        return project.run(*enter, *command, **options)

    def scons(self, project, *arguments, **options):
        command = (sys.executable, "-m", "SCons", "-Q", f"cluster={self.address}", *arguments)
        return self.run(project, *command, **options)

    def inputs(self):
        return {path: path.stat().st_mtime_ns for path in self.folder.glob("*/**/npuseal/*")}


@contextlib.contextmanager
def started(folder, second="", address=ADDRESS):
    """`second` is more for the second worker's command line."""
    worker = (
        f"setpriv --ambient-caps=-all {DASK} worker {address} --host 127.0.0.1 --nthreads 1 --no-nanny --no-dashboard"
    )
    script = f"""set -e
        ip link set lo up
        {DASK} scheduler --host 127.0.0.1 --no-dashboard >&2 &
        {worker} --local-directory one >&2 &
        {worker} --local-directory two {second} >&2 &
        {shlex.join([sys.executable, "-c", WAIT, address])}
        echo ready; read _"""
    # The workers' sandbox needs a user who is not root.
    command = [
        "unshare",
        "-Unmpf",
        "--map-user=1000",
        "--map-group=1000",
        "--keep-caps",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        script,
    ]
    options = {"env": os.environ | {"PYTHONPATH": str(REPOSITORY / "site_scons")}, "cwd": folder}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log, **options, **pipes) as process:
        assert process.stdout.readline() == b"ready\n", (folder / "log").read_text()
        yield Cluster(folder, process.pid, address)


def workers_of(project):
    records = json.loads((project / "build/sim/erf_mask/runs/compile.json").read_text())
    return [records[name]["worker"] for name in ("a1", "a2")]


@pytest.mark.slow
def test_two_workers_give_the_local_digest_and_get_each_input_once(project, built, tmp_path):
    with started(tmp_path) as cluster:
        cluster.scons(project, "graph=erf_mask")
        assert project.digest() == built.digest()
        assert len(set(workers_of(project))) == 2

        sent, again = cluster.inputs(), Folder.create(tmp_path / "again")
        cluster.scons(again, "graph=erf_mask")
        assert sent.items() <= cluster.inputs().items()

        for path in sent:
            path.write_bytes(b"other bytes")
        refused = cluster.scons(Folder.create(tmp_path / "third"), "graph=erf_mask", status=1)
        assert "a worker's copy of an input was altered" in refused.stderr

        newer = Folder.checkout(tmp_path / "newer")
        newer.write("site_scons/npuseal/more.py", "")
        assert "a worker has another npuseal" in cluster.scons(newer, "graph=erf_mask", status=3).stderr
        wrong = cluster.run(
            project, sys.executable, "-m", "SCons", "graph=erf_mask", "param.bins=9", "cluster=localhost:9", status=3
        )
        assert "cluster=localhost:9" in wrong.stderr


@pytest.mark.slow
def test_the_manuals_variables_turn_on_tls(project, built, tmp_path, monkeypatch):
    certificate = "req -x509 -newkey ed25519 -noenc -subj /CN=cluster -keyout this-machine.pem -out ca.pem"
    Folder(tmp_path).run("sh", "-c", f"openssl {certificate} && cat ca.pem >>this-machine.pem")
    for name, value in re.findall(r"export (DASK\w+)=(\S+)", (REPOSITORY / "docs/building.md").read_text()):
        monkeypatch.setenv(name, str(tmp_path / value) if value.endswith(".pem") else value)
    with started(tmp_path, address=ADDRESS.replace("tcp", "tls")) as cluster:
        cluster.scons(project, "graph=erf_mask")
    assert project.digest() == built.digest()
    assert all(worker.startswith("tls://") for worker in workers_of(project))


@pytest.mark.slow
def test_a_lost_worker_ends_the_job_and_nothing_is_tried_again(project, tmp_path):
    dying = (
        "from npuseal.devices.virtual import VirtualDevice\nimport os\nVirtualDevice.execute = lambda *_: os._exit(1)\n"
    )
    (tmp_path / "dying.py").write_text(dying)
    with started(tmp_path, "--preload dying.py") as cluster:
        assert "was lost" in cluster.scons(project, "graph=erf_mask", status=3).stderr
    assert len(list(project.root.glob("build/sim/erf_mask/logs/a?.json"))) == 1
    assert not project.bundle().exists()


def test_a_result_must_have_the_hash_that_came_with_it():
    digests = {"stdout": sha256(b"frames"), "stderr": sha256(b"")}
    assert checked((Outcome(0, b"", b""), digests, {sha256(b"frames"): b"frames"}), "w").stdout == b"frames"
    with pytest.raises(RefusedError, match="the worker w returned a stdout that does not have the hash"):
        checked((Outcome(0, b"", b""), digests, {sha256(b"frames"): b"framez"}), "w")


@pytest.mark.parametrize(
    "address", ["tcp://192.0.2.1:8786", "farm:8786", "tcp://127.0.0.1.example:1", "ws://localhost:1"]
)
def test_only_tls_may_leave_this_machine(address):
    for safe in ("tls://farm:8786", "localhost:8786", "tcp://[::1]:8786", ADDRESS):
        require_authenticated(safe)
    with pytest.raises(RefusedError, match="expected tls:// or a loopback address"):
        require_authenticated(address)


@pytest.mark.slow
def test_a_worker_that_never_answers_meets_a_deadline(project, tmp_path):
    hang = tmp_path / "hang.py"
    hang.write_text("import time, npuseal.devices.cluster as c\nc.identity = lambda: time.sleep(600)\n")
    project.write(
        "SConstruct",
        "import npuseal.devices.cluster as c\nc.SPARE_SECONDS = 1\n" + (project / "SConstruct").read_text(),
    )
    with started(tmp_path, f"--preload {hang}") as cluster:
        assert (
            "gave no answer in 6 s" in cluster.scons(project, "graph=erf_mask", "limit.wall_seconds=5", status=3).stderr
        )
