"""A real Docker engine, in namespaces of its own and on its own socket. No test speaks to any other."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import docker
import pytest

from npuseal.project import home

PROGRAMS = home() / "engine"  # .ci/engine unpacks them
# When its input closes, the shell stops the engine and ends, and with it everything in its PID namespace.
SCRIPT = """set -e
    mount -t tmpfs none /run; mount -t tmpfs none /opt
    dockerd --config-file daemon.json </dev/null &
    read _ || kill $!; wait"""


@pytest.fixture(scope="module")
def engine():
    """A client of the engine. DOCKER_HOST names it, for this process and those that it starts."""
    if not PROGRAMS.is_dir():
        pytest.skip("dockerd is not unpacked; run .ci/engine")
    if os.getuid() != 0:
        pytest.skip("only root can start dockerd")
    # Not pytest's folder: a socket's path must be short.
    with (
        tempfile.TemporaryDirectory(prefix="npuseal-") as name,
        started(Path(name)) as url,
        contextlib.closing(docker.APIClient(url, "auto")) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("DOCKER_HOST", url)
        yield client


@contextlib.contextmanager
def started(folder):
    url = f"unix://{folder}/socket"
    settings = {
        "hosts": [url],
        "bridge": "none",
        "cgroup-parent": folder.name,  # relative, so containers stay within our own limits
        **{key: str(folder / key) for key in ("data-root", "exec-root", "pidfile", "deprecated-key-path")},
        **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    env = {
        "PATH": f"{PROGRAMS}/usr/sbin:{PROGRAMS}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LD_LIBRARY_PATH": f"{PROGRAMS}/usr/lib/x86_64-linux-gnu:{PROGRAMS}/lib/x86_64-linux-gnu",
    }
    command = ["unshare", "-nmpf", "--kill-child", "--mount-proc", "sh", "-c", SCRIPT]
    try:
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log) as process,
        ):
            deadline = time.monotonic() + 60
            while "API listen on" not in (said := (folder / "log").read_text()):
                assert process.poll() is None, said
                assert time.monotonic() < deadline, said
                time.sleep(0.05)
            yield url
    finally:
        for parent in list(Path("/sys/fs/cgroup").rglob(folder.name)):
            for group, _, _ in os.walk(parent, topdown=False):
                Path(group).rmdir()
