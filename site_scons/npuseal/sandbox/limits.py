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
    """What a sandboxed program may use.

    Attributes:
        cpu_seconds: The CPU time of each process.
        memory_mib: The address space of each process.
        processes: Processes and threads. Below 8, the simulator can hang.
        file_mib: The size of one file. All files together may take four times this.
        files: Files and folders that it creates.
        descriptors: Files open at once.
        wall_seconds: The time from its start to its end.

    Raises:
        ValueError: A limit is unknown, or is not between 1 and 2**31.

    """

    cpu_seconds: Positive = 120
    memory_mib: Positive = 2048
    processes: Positive = 32
    file_mib: Positive = 64
    files: Positive = 32
    descriptors: Positive = 64
    wall_seconds: Positive = 240


@dataclass(frozen=True)
class Outcome:
    """How a program ended, and what it wrote.

    Attributes:
        status: Its exit status, or 128 plus its signal, or None if the wall-time limit ended it.
        stdout: Its standard output.
        stderr: Its standard error.
        files: What it left under /tmp, by absolute path, if that was asked for.
        record: The sandbox that ran it, or what a live device showed, as JSON.

    """

    status: int | None
    stdout: bytes
    stderr: bytes
    files: dict[str, bytes] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)

    @property
    def ending(self) -> str:
        """The status in words, with the limit that it reached, if any."""
        if self.status is None:
            return "it reached the wall-time limit (limit.wall_seconds)"
        known = (text for number, text in ENDINGS.items() if self.status == 128 + number)
        return next(known, f"it exited with status {self.status}")
