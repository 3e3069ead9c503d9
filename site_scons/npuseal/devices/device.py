"""The small interface that every device has: stage files, run one program, fetch what it wrote."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from npuseal.errors import RefusedError
from npuseal.sandbox import Channel, Limits, Outcome
from npuseal.schema import Bytes
from npuseal.targets.target import Origin

COMPILE_ROOT = "/tmp/npuseal-compile"  # noqa: S108 - fixed in native/src/compile.cc


@dataclass(frozen=True)
class Task:
    """One AArch64 program for a device to run.

    Attributes:
        files: What to stage, read-only, by relative names such as `bin/run`.
        command: One of those names, then the program's arguments.
        limits: What the program may use.
        stdin: Its standard input.
        fetch: Whether to bring back the files that it writes under /tmp/npuseal-compile.
        profile: Whether the simulator's compiler is to tell what it chose and why. Other devices ignore it.
        is_export: Whether the simulator's compiler is to compile for the real chip. Other devices always do.
        simulated_nbg: What the simulator is to load when the program hands it its NBG. Other devices ignore it.
        environment: Variables to set, on any device.

    """

    files: Mapping[str, Bytes]
    command: Sequence[str]
    limits: Limits
    stdin: bytes = b""
    fetch: bool = False
    profile: bool = False
    is_export: bool = False
    simulated_nbg: bytes = b""
    environment: Mapping[str, str] = field(default_factory=dict)


class Device(Protocol):
    """The virtual device or a live one. `ExecutionContext.device` gives it."""

    @property
    def origin(self) -> Origin:
        """The origin of an NBG compiled on it. `device` means real hardware, and nothing that stands in for it."""

    @property
    def description(self) -> str:
        """What messages call it."""

    @property
    def is_exclusive(self) -> bool:
        """Whether it takes only one program at a time."""

    def execute(self, task: Task) -> Outcome:
        """Run a program to its end, once.

        Args:
            task: The program.

        Returns:
            How it ended. A status other than 0 raises nothing.

        Raises:
            InputError: A file's name is not a plain relative one, on a live device.
            RefusedError: A live device is not as its target requires, or changed during the run.
            BlockedError: There is no isolation here, or the device cannot be reached.

        """

    def start(self, task: Task) -> AbstractContextManager[Channel]:
        """Start a program that lives until the block ends, whatever the task's wall-time limit.

        Args:
            task: The program. Its `stdin` is not used.

        Returns:
            A context manager that gives the descriptors `requests` and `replies`: its standard input and output.

        Raises:
            InputError: A file's name is not a plain relative one, on a live device.
            RefusedError: A live device is not as its target requires, or changed during the run.
            BlockedError: There is no isolation here, or the device cannot be reached.

        """


def place_of(device: Device) -> Literal["simulator", "device"]:
    """Where a result from this device may be said to have been obtained."""
    return "device" if device.origin == "device" else "simulator"


def nbg_written(outcome: Outcome, attempt: str) -> bytes:
    """The NBG of `bin/compile --ATTEMPT`, which must have left nothing else outside its scratch folder."""
    scratch, expected = f"{COMPILE_ROOT}/{attempt}-scratch/", f"{COMPILE_ROOT}/{attempt}/graph.nb"
    if (found := sorted(path for path in outcome.files if not path.startswith(scratch))) != [expected]:
        raise RefusedError(f"expected it to write {expected} alone, found {found}")
    return outcome.files[expected]
