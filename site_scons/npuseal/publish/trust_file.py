"""Change the trust file: trust a key, or revoke a bundle."""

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
from npuseal.schema import sha256, validate
from npuseal.text import MAX_TEXT_BYTES, printable
from npuseal.trust import TRUST_FILE, Trust, approval_path, keys, parse_trust
from npuseal.trust.approval import unchecked_claim
from npuseal.trust.document import Key, Revocation

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AddedKey:
    path: Path  # of the trust file
    trust: Trust  # as it is now
    key: Key
    is_new: bool


@dataclass(frozen=True)
class Revoked:
    path: Path  # of the trust file
    digests: dict[str, str]  # each under a label
    is_new: bool
    warning: str


def add_key(project: Project, public_key: Path, path: Path | None = None, threshold: int | None = None) -> AddedKey:
    """Trust a public key, in the project's trust file unless `path` names another. The file is created if need be."""
    path = path or project.root / TRUST_FILE
    public = keys.parse_public(files.read(public_key, MAX_TEXT_BYTES), str(public_key))
    key = Key(name=printable(public_key.stem)[:200], ed25519=public.hex())

    def change(trust: Trust) -> Trust:
        return trust.with_key(key).model_copy(update={"threshold": threshold or trust.threshold})

    old, new = _update(path, change)
    return AddedKey(path, new, new.by_id[key.id], is_new=key.id not in old.by_id)


def revoke(project: Project, bundle: str, path: Path | None = None, reason: str = "") -> Revoked:
    """Revoke a bundle, given as its path or its SHA-256, in the project's trust file unless `path` names another."""
    path = path or project.root / TRUST_FILE
    digests, warning = _digests(bundle)
    if not path.exists():  # a new file would leave the real one, and the bundle, as they were
        raise InputError(
            f"{project.show(path)}: expected a trust file, found none",
            "Name the one that you publish with: --trust FILE. `npuseal trust add` creates one.",
        )

    def change(trust: Trust) -> Trust:
        for digest in digests.values():
            entry = validate(Revocation, {"bundle": digest, "reason": printable(reason)}, "--reason")
            trust = trust.with_revocation(entry)
        return trust

    old, new = _update(path, change)
    return Revoked(path, digests, is_new=old != new, warning=warning)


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
