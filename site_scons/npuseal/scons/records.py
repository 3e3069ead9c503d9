"""SCons's own records of a build, kept under build/."""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from SCons import SConsign, dblite


@functools.cache
def keep_records_in(folder: Path) -> None:
    SConsign.File(str(folder / ".sconsign"), SimpleNamespace(open=_open))  # SConsignFile would expand a $


def _open(*arguments: object) -> Any:  # noqa: ANN401
    """If they cannot be written, SCons would end in a traceback. Without them it only builds more."""
    records = dblite.open(*arguments)
    write = records.sync

    def sync() -> None:
        try:
            write()
        except OSError as error:
            records._needs_sync = False  # noqa: SLF001 - or it would try again as Python ends
            sys.stderr.write(f"npuseal: warning: SCons's records cannot be written: {error.strerror}\n")

    records.sync = sync
    return records
