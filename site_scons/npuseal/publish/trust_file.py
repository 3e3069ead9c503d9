"""Change the trust file: trust a key or stop trusting it, or revoke a bundle."""

import contextlib
import logging
import os
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.errors import InputError, RefusedError
from npuseal.project import Project
from npuseal.publish.signers import AskSecret, is_held_elsewhere, load_public
from npuseal.schema import sha256, validate
from npuseal.text import MAX_TEXT_BYTES, printable
from npuseal.trust import keys
from npuseal.trust.approval import approval_path, unchecked_claim
from npuseal.trust.document import TRUST_FILE, Key, Revocation, Trust, parse_trust

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChangedKey:
    path: Path  # of the trust file
    trust: Trust  # as it is now
    key: Key
    is_new: bool  # whether the file has changed by that key


@dataclass(frozen=True)
class Revoked:
    path: Path  # of the trust file
    digests: dict[str, str]  # each under a label
    is_new: bool
    warning: str


def add_key(
    project: Project,
    public_key: str,
    path: Path | None = None,
    threshold: int | None = None,
    ask_secret: AskSecret | None = None,
) -> ChangedKey:
    """Trust a public key, in the project's trust file unless `path` names another. The file is created if need be."""
    path = path or project.root / TRUST_FILE
    name = public_key if is_held_elsewhere(public_key) else Path(public_key).stem
    key = Key.of(printable(name)[:200], load_public(public_key, ask_secret))

    def change(trust: Trust) -> Trust:
        return trust.with_key(key).model_copy(update={"threshold": threshold or trust.threshold})

    old, new = _update(path, change)
    return ChangedKey(path, new, new.by_id[key.id], is_new=key.id not in old.by_id)


def remove_key(project: Project, which: str, path: Path | None = None, threshold: int | None = None) -> ChangedKey:
    """`which` is a key's name, 8 or more digits of its id, or its public file."""
    path = _existing(project, path)

    def find(trust: Trust) -> Key:
        start = keys.key_id(load_public(which)) if Path(which).is_file() else which.lower()
        found = [
            key for key in trust.by_id.values() if key.name == which or (len(start) >= 8 and key.id.startswith(start))
        ]
        if len(found) != 1:
            known = ", ".join(f"{key.name} ({key.id[:16]})" for key in trust.by_id.values()) or "none"
            problem = f"expected one key for {which!r}, found {len(found)}"
            raise InputError(f"{project.show(path)}: {problem}", f"Give a name or an id. Its keys are: {known}.")
        return found[0]

    def change(trust: Trust) -> Trust:
        return trust.without_key(find(trust)).model_copy(update={"threshold": threshold or trust.threshold})

    old, new = _update(path, change)
    return ChangedKey(path, new, find(old), is_new=True)


def read_trust(project: Project, path: Path | None = None) -> Trust:
    path = _existing(project, path)
    return parse_trust(files.read(path, MAX_TEXT_BYTES), project.show(path))


def revoke(project: Project, bundle: str, path: Path | None = None, reason: str = "") -> Revoked:
    """Revoke a bundle, given as its path or its SHA-256, in the project's trust file unless `path` names another."""
    (digests, warning), path = _digests(bundle), _existing(project, path)

    def change(trust: Trust) -> Trust:
        for digest in digests.values():
            entry = validate(Revocation, {"bundle": digest, "reason": printable(reason)}, "--reason")
            trust = trust.with_revocation(entry)
        return trust

    old, new = _update(path, change)
    return Revoked(path, digests, is_new=old != new, warning=warning)


def _existing(project: Project, path: Path | None) -> Path:
    """A new file would leave the real one as it was."""
    if not (path := path or project.root / TRUST_FILE).exists():
        raise InputError(
            f"{project.show(path)}: expected a trust file, found none",
            "Name the one that you publish with: --trust FILE. `npuseal trust add` creates one.",
        )
    return path


def _digests(argument: str) -> tuple[dict[str, str], str]:
    """What to revoke, and a warning if it may not be enough. Nothing is verified: a bad bundle is the one to revoke."""
    from npuseal.bundle.seal import open_bundle

    if match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", argument.lower()):
        return {"sha256": match[1]}, ""
    if not (path := Path(argument)).exists():
        raise InputError(f"{argument}: expected a bundle, or all 64 digits of its SHA-256, found neither")
    data, beside = files.read(path), approval_path(path)
    digests = {"sha256": sha256(data)}
    try:
        open_bundle(data, argument)
    except (RefusedError, InputError) as error:
        # Damage changed the file's digest. The one that matters is the one that was approved.
        if beside.exists():
            with contextlib.suppress(RefusedError):
                approved = unchecked_claim(files.read(beside, MAX_TEXT_BYTES), str(beside)).bundle
                return digests | {"as approved": approved}, ""
        if isinstance(error, InputError):
            raise
        return digests, f"{error.message}\nRevoke intact copies by their own digest."
    return digests, ""


def _update(path: Path, change: Callable[[Trust], Trust]) -> tuple[Trust, Trust]:
    """The trust file before and after."""
    real = Path(os.path.realpath(path))  # a link to a shared trust file stays a link
    real.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(real.parent):  # the folder, since the file is replaced
        exists = real.exists()
        old = parse_trust(files.read(path, MAX_TEXT_BYTES), str(path)) if exists else Trust()
        if (new := change(old)) != old:
            logger.info("writing %s", path)
            files.write(real, new.encode(), stat.S_IMODE(real.stat().st_mode) if exists else 0o644)
    return old, new
