"""Where programs are built and run. This module is light, as even a build with nothing to do reads it."""

from dataclasses import dataclass
from pathlib import Path

from npuseal.errors import InputError, unknown
from npuseal.targets.runtimes import RUNTIMES, RuntimeName

VIRTUAL = "virtual"
SANDBOXES = ("bwrap", "docker")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The choices that an `ExecutionContext` follows.

    Attributes:
        device: `virtual`, `adb://SERIAL` or `ssh://HOST`.
        sandbox: What isolates vendor code on this machine: `bwrap` or `docker`.
        sdk: The folder of the device's own TIM-VX, to link against and seal.
        runtime: What new runners and libraries call: `timvx`, `openvx` or `viplite`. By default, the target's.
        cluster: The address of a Dask scheduler, whose workers then stand in for the virtual device.
        launcher: The full path of a program that starts the C++ compiler, such as ccache.
        limits: Names and values of the sandbox limits that are not to follow the graph's size.

    Raises:
        InputError: The device, the sandbox or the runtime is none of those.

    """

    device: str = VIRTUAL
    sandbox: str = SANDBOXES[0]
    sdk: Path | None = None
    runtime: RuntimeName | None = None
    cluster: str | None = None
    launcher: str | None = None
    limits: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.sandbox not in SANDBOXES:
            raise unknown("sandbox", self.sandbox, SANDBOXES)
        if self.runtime is not None and self.runtime not in RUNTIMES:
            raise unknown("runtime", self.runtime, RUNTIMES)
        if self.device != VIRTUAL and not self.device.lower().startswith(("adb://", "ssh://")):
            raise InputError(f"device: expected virtual, adb://SERIAL or ssh://HOST, found {self.device!r}")
