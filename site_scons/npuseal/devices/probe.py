"""Read a device's baseline, and write it as TOML that is ready to be a project's own target file."""

import os
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from npuseal import files
from npuseal.devices.remote import refuse_stand_in
from npuseal.devices.survey import NODE, survey
from npuseal.devices.transport import transport_for
from npuseal.errors import InputError
from npuseal.targets.profile import Profile, Survey, preflight, with_baseline
from npuseal.targets.target import Target
from npuseal.text import format_toml


@dataclass(frozen=True)
class Probe:
    seen: Survey
    profile: Profile  # with the device's baseline
    problems: list[str]  # why a run would still be refused
    toml: str


def probe_device(url: str, target: Target | None = None, out: Path | None = None) -> Probe:
    """Read a device, changing nothing. The TOML, which goes to `out`, is a whole target file if there is a target."""
    if out and os.path.lexists(out):
        raise InputError(f"{out} already exists", "Pins are written to a new file, so that they are reviewed first.")
    transport = transport_for(url)
    wanted = target.device if target else Profile(node=NODE)
    seen = survey(transport, wanted)
    if target:
        refuse_stand_in(url, target, seen)
    profile = with_baseline(wanted, seen)
    problems = [f"{problem.check}: {problem.message}" for problem in preflight(profile, seen, {})]
    problems += [f"{name}: the target requires it, and the device shows none" for name in profile.missing_baseline]
    toml = format_baseline(transport.url, target, profile, seen)
    if out:
        files.write(out, toml.encode())
    return Probe(seen, profile, problems, toml)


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
