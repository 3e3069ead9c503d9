"""What every kind of sandbox is asked to do. Each starts sandbox_init.cc, which starts the program."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from npuseal.errors import BlockedError
from npuseal.sandbox.limits import Limits, Outcome

logger = logging.getLogger(__name__)

INIT_PATH = "/sandbox_init"  # inside the sandbox
INIT_FAILED = 125


@dataclass(frozen=True)
class Job:
    command: Sequence[str]  # an absolute path, then its arguments
    mounts: Mapping[str, Path]  # read-only, by their place inside; any user must be able to read them
    limits: Limits
    environment: Mapping[str, str] = field(default_factory=dict)
    collect: bool = False  # hand back the files that it leaves under /tmp

    def init_arguments(self) -> list[str]:
        limits = self.limits
        numbers = (
            *(limits.cpu_seconds, limits.memory_mib << 20, limits.processes),
            *(limits.file_mib << 20, limits.files, limits.descriptors),
        )
        settings = map("=".join, self.environment.items())
        return ["collect" if self.collect else "pass", *map(str, numbers), *settings, *self.command]


class Channel(NamedTuple):
    """File descriptors for a running program's standard input and output. They may be one socket."""

    requests: int
    replies: int


class Sandbox(ABC):
    name: str
    advice: str  # how to get this kind of isolation

    @abstractmethod
    def _run(self, job: Job, stdin: bytes) -> Outcome:
        """Its record is {"sandbox": the name, then what else identifies this one}."""

    @abstractmethod
    def start(self, job: Job) -> AbstractContextManager[Channel]:
        """The program lives until the block ends."""

    def run(self, job: Job, stdin: bytes = b"") -> Outcome:
        outcome = self._run(job, stdin)
        logger.info("the job under %s ended: %s", self.name, outcome.ending)
        if outcome.status in {1, INIT_FAILED} and outcome.stderr.startswith((b"bwrap:", b"sandbox_init:")):
            reason = outcome.stderr.decode(errors="replace").strip()
            raise BlockedError(f"there is no isolation here, and vendor code never runs without: {reason}", self.advice)
        if not job.collect or outcome.status is None:
            return outcome
        files, data, start = {}, outcome.stdout, 0
        while (end := data.find(b"\0", start)) >= 0:
            size, name = data[start:end].decode(errors="backslashreplace").split(" ", 1)
            start = end + 1 + int(size)
            files[name] = data[end + 1 : start]
        return replace(outcome, stdout=files.pop("stdout", b""), files=files)
