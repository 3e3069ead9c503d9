"""The seven limits on a sandboxed program, and how such a program ended."""

import signal
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from npuseal.schema import Model

Positive = Annotated[int, Field(ge=1, le=1 << 31)]

ENDINGS = {
    signal.SIGXCPU: "it reached the CPU limit (limit.cpu_seconds)",
    signal.SIGXFSZ: "it reached the file size limit (limit.file_mib)",
    signal.SIGSYS: "it made a system call that the sandbox forbids",
    signal.SIGALRM: "it hung, and its watchdog ended it",
    signal.SIGSEGV: "it crashed (SIGSEGV), as the vendor's code also does when out of memory (limit.memory_mib)",
    signal.SIGABRT: "it aborted (SIGABRT)",
    signal.SIGKILL: "it was killed (SIGKILL)",
}


class Limits(Model):
    cpu_seconds: Positive = 120  # of each process
    memory_mib: Positive = 2048  # of each process's address space
    processes: Positive = 32  # threads included; below 8 the simulator can hang
    file_mib: Positive = 64  # all files together may take four times this
    files: Positive = 32  # folders included
    descriptors: Positive = 64
    wall_seconds: Positive = 240


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if the wall-time limit ended it
    stdout: bytes
    stderr: bytes
    files: dict[str, bytes] = field(default_factory=dict)  # what it left under /tmp, by absolute path
    record: dict[str, Any] = field(default_factory=dict)  # as JSON: the sandbox, or what a live device showed

    @property
    def ending(self) -> str:
        if self.status is None:
            return "it reached the wall-time limit (limit.wall_seconds)"
        known = (text for number, text in ENDINGS.items() if self.status == 128 + number)
        return next(known, f"it exited with status {self.status}")
