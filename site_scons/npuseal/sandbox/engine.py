"""Offline containers on this machine's Docker engine. Each is in the hands of a container_supervisor.py."""

import contextlib
import json
import logging
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from npuseal.errors import BlockedError, InputError
from npuseal.sandbox.image import make_image
from npuseal.sandbox.limits import Outcome

logger = logging.getLogger(__name__)

DEFAULT_URL = "unix:///var/run/docker.sock"
ADVICE = (
    "sandbox=docker needs a running Docker engine on this machine, and the right to use its socket, which the group "
    "`docker` usually has. DOCKER_HOST=unix://PATH names another socket. The default, sandbox=bwrap, needs no engine."
)
SUPERVISOR = Path(__file__).with_name("container_supervisor.py")
COMPILER_PROCESSES = 64

Stream = IO[bytes] | int


@dataclass(frozen=True)
class Container:
    command: Sequence[str]
    user: str
    processes: int
    mounts: Mapping[str, Path]  # by their place inside; all but `workspace` are read-only
    workspace: str | None = None
    tmpfs: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    seconds: int | None = None  # counted from its start, so a slow engine takes none of them
    output_limits: tuple[int | None, int | None] = (None, None)  # bytes of standard output and standard error


@dataclass(frozen=True)
class Running:
    supervisor: subprocess.Popen[bytes]
    image: str
    messages: IO[str]


class Engine:
    def __init__(self) -> None:
        self.url = os.environ.get("DOCKER_HOST") or DEFAULT_URL
        if not self.url.startswith("unix://"):
            hint = "The containers mount this machine's files, so the engine must be here."
            raise InputError(f"DOCKER_HOST: expected unix://PATH, found {self.url!r}", hint)

    def compile(
        self, command: Sequence[str], folder: Path, needs: Sequence[Path], environment: Mapping[str, str], seconds: int
    ) -> tuple[int | None, bytes]:
        """Each file keeps its path, so the command is the very one that would run outside."""
        mounts = {str(path): path for path in (folder, *needs)}
        user = f"{os.getuid()}:{os.getgid()}"
        outcome = self.run(Container(command, user, COMPILER_PROCESSES, mounts, str(folder), {}, environment, seconds))
        return outcome.status, outcome.stderr

    def run(self, container: Container, stdin: bytes = b"") -> Outcome:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            given.write(stdin)
            given.seek(0)
            with self.start(container, given, out, err) as running:
                status = self._receive(running.messages)["status"]
            out.seek(0)
            err.seek(0)
            return Outcome(status, out.read(), err.read(), record={"sandbox": f"docker {running.image}"})

    @contextlib.contextmanager
    def start(self, container: Container, stdin: Stream, stdout: Stream, stderr: Stream) -> Iterator[Running]:
        """When the block has ended, the container is gone."""
        logger.debug("in a container: %s", shlex.join(container.command))
        order = json.dumps(self._order(container)).encode() + b"\n"
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", str(SUPERVISOR), str(theirs.fileno())]
            supervisor = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, pass_fds=[theirs.fileno()]
            )
        with supervisor, ours, ours.makefile() as messages:
            try:
                with contextlib.suppress(OSError):  # the missing answer says it
                    ours.sendall(order)
                yield Running(supervisor, self._receive(messages)["image"], messages)
            finally:
                with contextlib.suppress(OSError):
                    ours.shutdown(socket.SHUT_WR)
                    messages.read()

    def _receive(self, messages: IO[str]) -> dict[str, Any]:
        message: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            message = json.loads(messages.readline())
        if "error" in message:
            raise BlockedError(f"the Docker engine at {self.url} cannot be used: {message['error']}", ADVICE)
        if not message:
            raise BlockedError("a container was interrupted, or its supervisor was killed")
        return message

    def _order(self, container: Container) -> dict[str, Any]:
        """`config` and `host` are arguments of the SDK's create_container and create_host_config."""
        mounts = [
            {"Type": "bind", "Source": str(path.resolve()), "Target": place, "ReadOnly": place != container.workspace}
            for place, path in container.mounts.items()
        ]
        config = {
            "command": container.command,
            "user": container.user,
            "environment": container.environment,
            "working_dir": container.workspace,
            "hostname": "npuseal",
            "labels": ["npuseal"],
            "network_disabled": True,  # or it is given the host's resolv.conf
            "use_config_proxy": False,
        }
        host = {
            "network_mode": "none",
            "ipc_mode": "none",
            "read_only": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "pids_limit": container.processes,
            "init": False,
            "log_config": {"type": "none"},
            "mounts": mounts,
            "tmpfs": container.tmpfs,
        }
        bounds = {"seconds": container.seconds, "output_limits": container.output_limits}
        return {"url": self.url, "image": asdict(make_image()), "config": config, "host": host, **bounds}
