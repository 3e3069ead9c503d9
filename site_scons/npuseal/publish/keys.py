"""Make the files of a key to approve bundles with."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.errors import InputError
from npuseal.publish.signers import AskSecret
from npuseal.trust import keys


@dataclass(frozen=True)
class KeyFiles:
    id: str
    private: Path
    public: Path


def create_key(out: str, ask_passphrase: AskSecret | None = None) -> KeyFiles:
    """Write `out`.key and `out`.pub. Without `ask_passphrase`, the private key is not encrypted."""
    name = out.removesuffix(".key")
    if name.rpartition("/")[2] in {"", ".", ".."}:
        raise InputError(f"--out: expected a name for the key, found {out!r}", "For example: --out release")
    private, public = Path(f"{name}.key"), Path(f"{name}.pub")
    secret, shared = keys.generate(ask_passphrase(str(private)) if ask_passphrase else None)
    _create_all({private: (secret, 0o600), public: (shared, 0o644)})
    return KeyFiles(keys.key_id(keys.parse_public(shared, str(public))), private, public)


def _create_all(contents: Mapping[Path, tuple[bytes, int]]) -> None:
    """Every file or none, and never in the place of another."""
    with contextlib.ExitStack() as undo:
        for path, (data, mode) in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except FileExistsError:
                raise InputError(f"{path} exists, and a key is never overwritten", "Choose another --out.") from None
            undo.callback(path.unlink)
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(data)
            files.sync(path)
            files.sync(path.parent)
        undo.pop_all()
