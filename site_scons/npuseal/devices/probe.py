"""Read a device's baseline, and write it as TOML that is ready to be a project's own target file."""

import tomlkit

from npuseal.targets.profile import Profile, Survey
from npuseal.targets.target import Target
from npuseal.text import format_toml


def format_baseline(url: str, target: Target | None, profile: Profile, seen: Survey) -> str:
    fields = {}
    if target:
        fields = target.model_dump(mode="json", exclude_unset=True, exclude={"name", "device"})
        fields["nbg_versions"] = [_hexadecimal(version) for version in target.nbg_versions]
        fields["chip"] = {key: _hexadecimal(value) for key, value in fields["chip"].items()}
    fields["device"] = profile.model_dump(mode="json", exclude_defaults=True)
    source = f"{url}, which is the virtual device and no hardware" if seen.virtual_signs else url
    return f"# The [device] pins were read from {source}. Review them before use.\n{format_toml(fields)}"


def _hexadecimal(value: int | str) -> object:
    """A number as the vendor writes it. A name stays as it is."""
    return value if isinstance(value, str) else tomlkit.value(f"{value:#010x}")
