"""The sandbox for machines that forbid user namespaces. The engine does what sandbox_init would need one for."""

import contextlib
import posixpath
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from npuseal.sandbox.engine import ADVICE, Container, Engine
from npuseal.sandbox.image import CLOSED
from npuseal.sandbox.job import INIT_PATH, Channel, Job, Sandbox
from npuseal.sandbox.limits import Outcome

NOBODY = 65534
MAX_LINKS = 40
ENGINE_FILES = ("hostname", "hosts", "mtab", "resolv.conf")  # in /etc


class Docker(Sandbox):
    name = "docker"
    advice = ADVICE

    def __init__(self, sandbox_init: Path, engine: Engine) -> None:
        self.sandbox_init, self.engine = sandbox_init, engine

    @contextlib.contextmanager
    def start(self, job: Job) -> Iterator[Channel]:
        with self.engine.start(self._container(job), subprocess.PIPE, subprocess.PIPE, subprocess.DEVNULL) as running:
            assert running.supervisor.stdin and running.supervisor.stdout  # noqa: PT018, S101
            yield Channel(running.supervisor.stdin.fileno(), running.supervisor.stdout.fileno())

    def _run(self, job: Job, stdin: bytes) -> Outcome:
        size = job.limits.file_mib << 20
        limits = (None if job.collect else size, size)  # what sandbox_init collects was limited as it was written
        container = replace(self._container(job), seconds=job.limits.wall_seconds, output_limits=limits)
        return self.engine.run(container, stdin)

    def _container(self, job: Job) -> Container:
        limits = job.limits
        scratch = f"size={4 * limits.file_mib}m,nr_inodes={limits.files + 1},mode=700,uid={NOBODY},gid={NOBODY}"
        return Container(
            command=[INIT_PATH, "contained", *job.init_arguments()],
            user=f"{NOBODY}:{NOBODY}",
            processes=limits.processes + 1,  # sandbox_init counts too
            mounts={**_binds(job.mounts), INIT_PATH: self.sandbox_init},
            tmpfs={"/tmp": scratch, **{f"/{name}": "dev,mode=700" for name in CLOSED}},  # noqa: S108
        )


def _binds(mounts: Mapping[str, Path]) -> dict[str, Path]:
    """The engine makes no links, and keeps files of its own in /etc, so that folder is mounted piece by piece."""
    places = [place for place in mounts if place != "/etc"]
    if (etc := _source("/etc", mounts)) and etc.is_dir():
        places += [f"/etc/{path.name}" for path in etc.iterdir() if path.name not in ENGINE_FILES]
    return {place: source for place in places if (source := _source(place, mounts))}


def _source(place: str, mounts: Mapping[str, Path], links: int = 0) -> Path | None:
    """What the program should find there. A link leads to another of its mounts, never to this machine's files."""
    inside, path, names = "/", None, list(PurePosixPath(place).parts[1:])
    while names:
        parent, inside = inside, posixpath.join(inside, name := names.pop(0))
        path = mounts.get(inside) or (path and path / name)
        if path and path.is_symlink():
            target = posixpath.normpath(posixpath.join(parent, path.readlink(), *names))
            return _source(target, mounts, links + 1) if links < MAX_LINKS else None
    return path if path and (path.is_file() or path.is_dir()) else None
