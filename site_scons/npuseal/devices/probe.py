"""Read a device's baseline, and write it as TOML that is ready to be a project's own target file."""

import os
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from npuseal import files
from npuseal.bundle.libraries import TIM_VX
from npuseal.devices.libraries import Libraries
from npuseal.devices.remote import refuse_stand_in
from npuseal.devices.survey import NODE, survey
from npuseal.devices.transport import transport_for
from npuseal.errors import InputError
from npuseal.nbg.repack import CONTAINERS, container_for
from npuseal.policy.driver import check_compatibility, newest_nbg_version
from npuseal.policy.vtables import release_of, vtables_of
from npuseal.targets.profile import Profile, Survey, preflight, with_baseline
from npuseal.targets.runtimes import DRIVER_LIBRARIES, DRIVERS
from npuseal.targets.target import Abi, Firmware, Target
from npuseal.text import format_toml

VIPCORE = Profile(node="/dev/vipcore", module="vipcore")


@dataclass(frozen=True)
class Probe:
    seen: Survey
    profile: Profile  # with the device's baseline
    problems: list[str]  # why a run would still be refused
    not_checked: tuple[str, ...]
    tim_vx: str | None  # the releases that have its vtables
    newest_nbg_version: int | None
    toml: str


def probe_device(url: str, target: Target | None = None, out: Path | None = None) -> Probe:
    """Read a device, changing nothing. The TOML, which goes to `out`, is a whole target file if there is a target."""
    if out and os.path.lexists(out):
        raise InputError(f"{out} already exists", "Pins are written to a new file, so that they are reviewed first.")
    transport = transport_for(url)
    wanted = target.device if target else Profile(node=NODE)
    seen = survey(transport, wanted, [] if target else [VIPCORE.node or ""])
    if not (target or seen.node) and VIPCORE.node in seen.present:
        seen = survey(transport, wanted := VIPCORE)
    if target:
        refuse_stand_in(url, target, seen)
    profile = with_baseline(wanted, seen)
    problems = [f"{problem.check}: {problem.message}" for problem in preflight(profile, seen, {})]
    problems += [f"{name}: the target requires it, and the device shows none" for name in profile.missing_baseline]

    libraries = Libraries(transport, wanted, seen)
    tim_vx, driver = libraries.find(TIM_VX), libraries.find(*DRIVER_LIBRARIES)

    layout, newest = vtables_of(tim_vx) if tim_vx else None, newest_nbg_version(driver) if driver else None
    if target and newest:  # so that builds are repacked for this device's driver, and not for the usual one
        firmware = Firmware(driver=seen.library_version or "the one that was probed", newest_nbg_version=newest)
        target = target.model_copy(update={"firmware": firmware})
    vtables = None if target and target.runtime != "timvx" else (target.abi if target else Abi()).vtables
    is_repacked = target is None or "simulator" in target.origins
    version = CONTAINERS[0] if target is None else container_for(target) if is_repacked else max(target.nbg_versions)
    suited = check_compatibility(tim_vx, driver, vtables, version)
    problems += [f"libraries: {message}" for message in suited.problems]
    for each in DRIVERS:
        names = [name for name in each.libraries if any(path.endswith(f"/{name}") for path in seen.libraries)]
        if target and names and target.abi.library_of(each) not in names:
            target = target.model_copy(update={"abi": target.abi.model_copy(update={each.source: names[0]})})

    toml = format_baseline(transport.url, target, profile, seen)
    if out:
        files.write(out, toml.encode())
    return Probe(seen, profile, problems, suited.not_checked, release_of(layout) if layout else None, newest, toml)


def format_baseline(url: str, target: Target | None, profile: Profile, seen: Survey) -> str:
    fields = {}
    if target:
        fields = target.model_dump(mode="json", exclude_unset=True, exclude={"name", "device"})
        fields["nbg_versions"] = [_hexadecimal(version) for version in target.nbg_versions]
        fields["chip"] = {key: _hexadecimal(value) for key, value in fields["chip"].items()}
        if target.firmware:
            fields["firmware"]["newest_nbg_version"] = _hexadecimal(target.firmware.newest_nbg_version)
    fields["device"] = profile.model_dump(mode="json", exclude_defaults=True)
    source = f"{url}, which is the virtual device and no hardware" if seen.virtual_signs else url
    return f"# The [device] pins were read from {source}. Review them before use.\n{format_toml(fields)}"


def _hexadecimal(value: int | str) -> object:
    """A number as the vendor writes it. A name stays as it is."""
    return value if isinstance(value, str) else tomlkit.value(f"{value:#010x}")
