"""The small interface that every device has: stage files, run one program, fetch what it wrote."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from npuseal.errors import RefusedError
from npuseal.sandbox import Channel, Limits, Outcome
from npuseal.schema import Bytes
from npuseal.targets.target import Origin

COMPILE_ROOT = "/tmp/npuseal-compile"  # noqa: S108 - fixed in native/src/compile.cc


@dataclass(frozen=True)
class Task:
    files: Mapping[str, Bytes]  # staged read-only, by their names in a bundle
    command: Sequence[str]  # one of those files, then its arguments
    limits: Limits
    stdin: bytes = b""
    fetch: bool = False  # bring back what it wrote under COMPILE_ROOT


class Device(Protocol):
    @property
    def origin(self) -> Origin:
        """Of an NBG compiled on it. "device" means real hardware, and nothing that stands in for it."""

    @property
    def description(self) -> str: ...

    @property
    def is_exclusive(self) -> bool:
        """It takes one program at a time."""

    def execute(self, task: Task) -> Outcome: ...

    def start(self, task: Task) -> AbstractContextManager[Channel]:
        """A program that lives until the block ends, whatever the task's wall-time limit."""


def place_of(device: Device) -> Literal["simulator", "device"]:
    """Where a result from this device may be said to have been obtained."""
    return "device" if device.origin == "device" else "simulator"


def nbg_written(outcome: Outcome, attempt: str) -> bytes:
    """The NBG of `bin/compile --ATTEMPT`, which must have left nothing else outside its scratch folder."""
    scratch, expected = f"{COMPILE_ROOT}/{attempt}-scratch/", f"{COMPILE_ROOT}/{attempt}/graph.nb"
    if (found := sorted(path for path in outcome.files if not path.startswith(scratch))) != [expected]:
        raise RefusedError(f"expected it to write {expected} alone, found {found}")
    return outcome.files[expected]
