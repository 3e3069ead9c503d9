"""The class of each file in a folder, from a list or from the subfolders."""

import re
from collections.abc import Sequence
from pathlib import Path

from npuseal import files
from npuseal.errors import InputError
from npuseal.text import decode_text

LISTS = {"labels.txt", "labels.csv"}
ROW = re.compile(r'"?(?:\./)?(.+?)"?[,;\s]+"?([0-9]{1,9})"?')
CONTENT = "the model's classes in order, one on a line; or lines of a file's name and its class's number"


def listing_in(folder: Path) -> Path | None:
    return next((each for each in sorted(folder.iterdir()) if each.name.lower() in LISTS), None)


def labels_of(folder: Path, paths: Sequence[Path], classes: int) -> list[int] | None:
    """None if nothing says. The model has so many `classes`."""
    listing = listing_in(folder)
    hint = f"{listing.name} must hold {CONTENT}." if listing else f"Add labels.txt: {CONTENT}."
    lines = [x.strip() for x in decode_text(files.read(listing), str(listing)).splitlines()] if listing else []
    rows = {found[1].replace("\\", "/"): int(found[2]) for found in map(ROW.fullmatch, lines) if found}
    inner = [path.relative_to(folder) for path in paths]
    listed = {path: rows.get(path.as_posix(), rows.get(path.name)) for path in inner}
    if any(each is not None for each in listed.values()):
        for path in (path for path, label in listed.items() if label is None):
            raise InputError(f"{listing}: expected a line for each file, found none for {path}", hint)
        return [label or 0 for label in listed.values()]
    if not (names := sorted({path.parts[0] for path in inner if path.parent.name})):
        return None
    for path in (path for path in inner if not path.parent.name):
        raise InputError(f"{folder}: expected each file in its class's subfolder, found {path} outside", "Move it.")
    if lines:
        numbers = {name: number for number, name in enumerate(filter(None, lines))}
        for name in (name for name in names if name not in numbers):
            raise InputError(f"{listing}: expected a line for each subfolder, found none for {name!r}", hint)
    elif all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        numbers = {name: int(name) for name in names}
    elif len(names) == classes:
        numbers = {name: number for number, name in enumerate(names)}
    elif len(names) == 1:
        return None
    else:
        raise InputError(f"{folder}: expected a subfolder for each of {classes:,} classes, found {len(names):,}", hint)
    return [numbers[path.parts[0]] for path in inner]
