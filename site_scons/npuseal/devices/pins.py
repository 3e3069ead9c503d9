"""A probe's pins as TOML, ready to be a project's own target file."""

import re
from collections.abc import Iterator
from typing import Any

from npuseal.targets.profile import Profile, Survey
from npuseal.targets.target import Target

HEXADECIMAL = ("nbg_versions", "chip")


def pins_file(url: str, target: Target | None, profile: Profile, seen: Survey) -> str:
    fields = target.model_dump(mode="json", exclude_unset=True, exclude={"name", "device"}) if target else {}
    fields["device"] = profile.model_dump(mode="json", exclude_defaults=True)
    source = f"{url}, which is the virtual device and no hardware" if seen.virtual_signs else url
    return "\n".join([f"# The [device] pins were read from {source}. Review them before use.", *_table(fields), ""])


def _table(fields: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[str]:
    if path:
        yield f"\n[{'.'.join(map(_key, path))}]"
    for key, value in fields.items():
        if not isinstance(value, dict):
            yield f"{_key(key)} = {_value(value, hexadecimal=(*path, key)[0] in HEXADECIMAL)}"
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _table(value, (*path, key))


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _string(key)


def _value(value: object, *, hexadecimal: bool) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_value(item, hexadecimal=hexadecimal) for item in value)}]"
    if isinstance(value, str):
        return _string(value)
    return f"{value:#010x}" if hexadecimal else str(value).lower()


def _string(text: str) -> str:
    """A device's text must neither end the string nor drive the terminal."""
    escapes = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}
    return '"{}"'.format("".join(escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text))
