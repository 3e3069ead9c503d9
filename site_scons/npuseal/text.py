"""Text, TOML and JSON as users really save them."""

import json
import re
import tomllib
from typing import Any

from npuseal.errors import InputError

MAX_TEXT_BYTES = 16 << 20
MAX_LABEL_WIDTH = 48
# Graphs and targets give their names to files and folders.
NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"


def decode_text(data: bytes | memoryview, source: str) -> str:
    """Text as editors save it: with or without a byte order mark, with any line ending."""
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{source}: {len(data):,} bytes is over the limit of {MAX_TEXT_BYTES:,} for text")
    raw = bytes(data)
    try:
        text = raw.decode("utf-16" if raw[:2] in {b"\xff\xfe", b"\xfe\xff"} else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        found = f"expected UTF-8 text, found byte {raw[error.start]:#04x}"
        raise InputError(f"{source}:{line}: {found}", "Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def require_name(name: str, what: str, hint: str = "") -> None:
    if not re.fullmatch(NAME, name):
        found = f"expected a letter or digit, then up to 63 letters, digits, _ and -, found {name!r}"
        raise InputError(f"{what}: {found}", hint)


def printable(text: str) -> str:
    """Text from a file, with nothing left in it that a terminal would act on."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shorten(text: str, length: int) -> str:
    """The middle goes, since generated names differ at their ends."""
    text, half = printable(text), (length - 1) // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"


def format_facts(title: str, facts: dict[str, str]) -> str:
    """A fact of several lines has its label on each. A long label, such as a tensor's name, widens no other line."""
    width = max((len(label) for label in facts if len(label) <= MAX_LABEL_WIDTH), default=0)
    lines = [f"  {label:{width}}  {line}" for label, text in facts.items() for line in text.split("\n")]
    return printable("\n".join([title, *lines]))


def load_toml(data: bytes | memoryview, source: str) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(data, source))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid TOML: {error}") from None


def format_toml(fields: dict[str, Any]) -> str:
    """TOML that is safe to show, whoever wrote its keys and strings."""
    import tomlkit

    # tomlkit escapes what TOML demands, which leaves in characters that a terminal acts on, such as U+009B.
    return "".join(c if c.isprintable() or c == "\n" else f"\\U{ord(c):08x}" for c in tomlkit.dumps(fields))


def load_json(data: bytes | memoryview, source: str) -> Any:  # noqa: ANN401
    try:
        return json.loads(decode_text(data, source), object_pairs_hook=_without_duplicates, parse_int=_number)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid JSON: {error}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f"the key {key!r} appears twice")
        value[key] = item
    return value


def _number(digits: str) -> int | float:
    """Canonical JSON writes a float such as 1e20 in digits alone."""
    return int(digits) if abs(float(digits)) < 2**53 else float(digits)
