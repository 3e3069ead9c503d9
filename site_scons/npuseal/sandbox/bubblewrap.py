"""The default sandbox. It needs user namespaces, and no privileges."""

import contextlib
import logging
import os
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from npuseal.sandbox.job import INIT_PATH, Channel, Job, Sandbox
from npuseal.sandbox.limits import Outcome
from npuseal.tools import Tool, require

logger = logging.getLogger(__name__)


class Bubblewrap(Sandbox):
    name = "bwrap"
    advice = (
        "bubblewrap needs unprivileged user namespaces. Allow them with "
        "`sudo sysctl user.max_user_namespaces=15000`; on Ubuntu 23.10 and later also "
        "`kernel.apparmor_restrict_unprivileged_userns=0`, and on older Debian "
        "`kernel.unprivileged_userns_clone=1`. A container must be started with `--privileged`. "
        "Where they must stay forbidden, use Docker: `scons sandbox=docker`, or `--sandbox docker`."
    )

    def __init__(self, sandbox_init: Path) -> None:
        self.sandbox_init = sandbox_init

    def command(self, job: Job) -> list[str]:
        if _is_real_root():  # sandbox_init leaves root once the mounts are made
            user = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            user = ["--unshare-user", "--uid", "65534", "--gid", "65534"]
        mounts = [
            ("--symlink", str(path.readlink()), place) if path.is_symlink() else ("--ro-bind", str(path), place)
            for place, path in {**job.mounts, INIT_PATH: self.sandbox_init}.items()
        ]
        command = [
            str(require(Tool.QEMU_BUBBLEWRAP) / "bin" / "bwrap"),
            *("--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
            *("--hostname", "npuseal"),
            *("--cap-drop", "ALL", *user),
            *("--as-pid-1", "--die-with-parent", "--new-session", "--clearenv"),
            *(word for mount in mounts for word in mount),
            *("--proc", "/proc"),  # the simulator crashes without it
            *("--dir", "/tmp"),  # noqa: S108
            *("--remount-ro", "/"),
            *(INIT_PATH, "bare", *job.init_arguments()),
        ]
        logger.debug("%s", shlex.join(command))
        return command

    @contextlib.contextmanager
    def start(self, job: Job) -> Iterator[Channel]:
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # The sandbox dies with the thread that started it, and the caller's thread may end first.
        with (
            ThreadPoolExecutor(1) as starter,
            starter.submit(lambda: subprocess.Popen(self.command(job), env={}, **streams)).result() as process,
        ):
            assert process.stdin and process.stdout  # noqa: PT018, S101
            try:
                yield Channel(process.stdin.fileno(), process.stdout.fileno())
            finally:
                process.kill()

    def _run(self, job: Job, stdin: bytes) -> Outcome:
        # Files, not pipes: the file size limit then bounds the program's output too.
        with (
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as err,
            subprocess.Popen(self.command(job), stdin=subprocess.PIPE, stdout=out, stderr=err, env={}) as process,
        ):
            # A wait with a timeout polls, and would add up to 50 ms to every run.
            deadline = time.monotonic() + job.limits.wall_seconds
            alarm = threading.Timer(job.limits.wall_seconds, process.kill)
            alarm.start()
            try:
                process.communicate(stdin)
            finally:
                alarm.cancel()
                process.kill()
            status = None if time.monotonic() >= deadline else process.returncode
            out.seek(0)
            err.seek(0)
            return Outcome(status, out.read(), err.read(), record={"sandbox": self.name})


def _is_real_root() -> bool:
    """Root of a container with its own user namespace is an ordinary user to the kernel."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]
