"""What a live device must look like before a program is started on it, and that it looks the same afterwards."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, StringConstraints

from npuseal.schema import Bytes, Model, Name, Sha256

DevicePath = Annotated[str, StringConstraints(pattern=r"^/[^\x00-\x1f\x7f]+$", max_length=255)]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Setting = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=1024)]
Number = Annotated[int, Field(ge=0, strict=True)]
# The values that a probe records and later runs must find again. Users know them as a device's "pins".
BaselineField = Literal["serial", "kernel", "minor", "parameters", "libraries"]

DRIVER_LIBRARY = "libGAL.so"  # the one that talks to the kernel
VERSION_MARKER = re.compile(rb"\$VERSION\$(\d+\.\d+\.\d+[\d.:p]*)\$")
BASELINE_ADVICE = "If the change was meant, run `npuseal device probe` again and review the new pins."


class Profile(Model):
    node: DevicePath | None = None  # a character device that the user can read and write
    major: Number | None = None
    minor: Number | None = None
    module: Name = "galcore"
    exclusive: bool = False  # no other process may hold the node
    needs_kernel_log: bool = False
    absent: tuple[DevicePath, ...] = ()  # files that must not exist; nor may a staged file have one of their names
    environment: dict[Variable, Setting] = Field(default={})  # a program inherits nothing but VIVANTE_SDK_DIR
    required: tuple[BaselineField, ...] = ()  # nothing runs until these have values
    serial: str | None = None
    kernel: str | None = None
    parameters: dict[str, str] | None = None  # all of the module's
    libraries: dict[DevicePath, Sha256] = Field(default={})

    def forbids(self, name: str) -> bool:
        """Whether a library of this name may not be brought to the device."""
        return _plain_name(name) in map(_plain_name, self.absent)

    @property
    def library_path(self) -> list[str]:
        return [folder for folder in self.environment.get("LD_LIBRARY_PATH", "").split(":") if folder]

    @property
    def missing_baseline(self) -> list[BaselineField]:
        return [name for name in self.required if getattr(self, name) in (None, "", {})]


class DeviceNode(Model):
    mode: str  # as `ls -l` shows it
    major: int | None
    minor: int | None
    accessible: bool


class Survey(Model):
    """What a device showed at one moment."""

    machine: str
    kernel: str
    user: int
    serial: str | None = None
    boot_id: str | None = None
    tainted: str | None = None
    simulator_files: tuple[str, ...] = ()
    node: DeviceNode | None = None
    holders: tuple[str, ...] = ()
    hidden_processes: int = 0  # their open files cannot be listed
    parameters: dict[str, str] = Field(default={})
    driver_version: str | None = None
    library_version: str | None = None
    sdk_dir: str | None = None  # holds include/CL/cl_viv_vx_ext.h, which the driver's shader compiler reads
    libraries: dict[str, str] = Field(default={})
    present: tuple[str, ...] = ()  # of the paths that were asked about
    alerts: tuple[str, ...] | None = None  # None if the kernel's log cannot be read
    free_kib: int | None = None  # under /tmp
    temperature: dict[str, float] = Field(default={})

    @property
    def virtual_signs(self) -> list[str]:
        """Why this is no hardware. An x86 machine can only run an AArch64 program in an emulator."""
        is_x86 = re.fullmatch(r"x86_64|amd64|i.86", self.machine)
        return [*(f"it has {path}" for path in self.simulator_files), *([f"it is {self.machine}"] if is_x86 else [])]

    @property
    def origin(self) -> Literal["simulator", "device"]:
        return "simulator" if self.virtual_signs else "device"


class Problem(NamedTuple):
    check: str
    message: str
    hint: str = ""


def with_baseline(profile: Profile, seen: Survey) -> Profile:
    """The profile with this device's values. What it demands of a node is kept, even if this one differs."""
    baseline = {"serial": seen.serial, "kernel": seen.kernel, "parameters": seen.parameters or None}
    numbers = {"major": seen.node.major, "minor": seen.node.minor} if seen.node else {}
    demands = profile.model_dump(exclude_defaults=True)
    return Profile.model_validate(numbers | demands | baseline | {"libraries": seen.libraries})


def preflight(profile: Profile, seen: Survey, staged: Mapping[str, Bytes]) -> Iterator[Problem]:
    if seen.machine not in {"aarch64", "arm64"} and not seen.virtual_signs:
        yield Problem("machine", f"expected aarch64, found {seen.machine}")
    if profile.node:
        yield from _node_problems(profile, seen)
    for check, expected, found in _baseline_checks(profile, seen):
        if expected != found:
            yield Problem(check, _differ(expected, found), BASELINE_ADVICE)
    yield from _unwanted(profile, seen, staged)
    driver, library = seen.driver_version, _staged_version(staged) or seen.library_version
    if driver and library and _release(driver) != _release(library):
        message = f"the kernel's driver is {driver}, but {DRIVER_LIBRARY} is {library}"
        yield Problem("version", message, "Use libraries of the driver's own release; with others no tensor is made.")
    if profile.needs_kernel_log and seen.alerts is None:
        yield Problem("kernel log", "dmesg failed, so a new alert would go unseen", "Log in as root.")


def changes(profile: Profile, before: Survey, after: Survey) -> Iterator[Problem]:
    steady = ("serial", "kernel", "boot_id", "tainted", "node", "parameters", "libraries", "simulator_files")
    old, new = before.model_dump(), after.model_dump()
    for key in (*steady, *(["holders"] if profile.exclusive else [])):
        if old[key] != new[key]:
            yield Problem(key, f"was {old[key]!r:.200}, is {new[key]!r:.200}")
    for path in profile.absent:
        if path in after.present:
            yield Problem("absent", f"{path} has appeared")
    if before.alerts is not None and after.alerts is None:
        yield Problem("kernel log", "it can no longer be read")
    # The log is a ring, so an old alert may be gone.
    for line in Counter(after.alerts or ()) - Counter(before.alerts or ()):
        yield Problem("kernel alert", line)


def _node_problems(profile: Profile, seen: Survey) -> Iterator[Problem]:
    path, node = profile.node, seen.node
    if node is None:
        hint = f"Is the {profile.module} driver loaded? A board with /dev/vipcore or /dev/adla0 has another runtime."
        yield Problem("node", f"{path} does not exist", hint)
        return
    if not node.mode.startswith("c"):
        yield Problem("node", f"{path}: expected a character device, found {node.mode}")
        return
    for name, expected, found in (("major", profile.major, node.major), ("minor", profile.minor, node.minor)):
        if expected not in {None, found}:
            yield Problem(name, f"{path}: {_differ(expected, found)}")
    if not node.accessible:
        message = f"{path} exists, but user {seen.user} cannot read and write it ({node.mode})"
        yield Problem("permission", message, 'Log in as a user who can. The vendor reports this as "no such file".')
    if profile.exclusive and seen.holders:
        yield Problem("holders", f"{path} is held by {', '.join(seen.holders)}", "npuseal stops no other program.")
    if profile.exclusive and seen.hidden_processes:
        message = f"user {seen.user} cannot see whether {seen.hidden_processes} other processes hold {path}"
        yield Problem("holders", message, "Log in as root.")


def _unwanted(profile: Profile, seen: Survey, staged: Iterable[str]) -> Iterator[Problem]:
    for path in profile.absent:
        if path in seen.present:
            yield Problem("absent", f"{path} must not exist, and does")
    for name in staged:
        if profile.forbids(name):
            yield Problem("absent", f"{name} must not be staged", "Take it out of the SDK's folder.")


def _plain_name(path: str) -> str:
    """libCLC.so.1 is a copy of libCLC.so."""
    return re.sub(r"\.so[.\d]*$", ".so", PurePosixPath(path).name)


def _baseline_checks(profile: Profile, seen: Survey) -> Iterator[tuple[str, str | None, str | None]]:
    if profile.serial is not None:
        yield "serial", profile.serial, seen.serial
    if profile.kernel is not None:
        yield "kernel", profile.kernel, seen.kernel
    if profile.parameters is not None:
        for name in sorted(profile.parameters | seen.parameters):
            yield f"parameter {name}", profile.parameters.get(name), seen.parameters.get(name)
    for path, digest in profile.libraries.items():
        yield f"library {path}", digest, seen.libraries.get(path)


def _differ(expected: object, found: object) -> str:
    return "expected {}, found {}".format(*("none" if value is None else repr(value) for value in (expected, found)))


def _staged_version(staged: Mapping[str, Bytes]) -> str | None:
    marker = VERSION_MARKER.search(staged.get(f"lib/{DRIVER_LIBRARY}", b""))
    return marker[1].decode() if marker else None


def _release(version: str) -> list[str]:
    """A driver says 6.4.19.5.946407 where its library says 6.4.19:946407."""
    return re.findall(r"\d+", version)[:3]
