"""The trust file: whose approvals count, how many are needed, and which bundles are withdrawn."""

import json
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from npuseal.errors import RefusedError
from npuseal.schema import Bytes, Model, Sha256, parse_json
from npuseal.trust.keys import key_id

TRUST_FILE = "policy/trust.json"
MAX_SIGNERS = 1000

Note = Annotated[str, StringConstraints(max_length=1000)]


class Key(Model):
    name: Note  # for people; it grants nothing
    ed25519: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]

    @property
    def public(self) -> bytes:
        return bytes.fromhex(self.ed25519)

    @property
    def id(self) -> str:
        return key_id(self.public)


class Revocation(Model):
    bundle: Sha256
    reason: Note = ""


class Trust(Model):
    format: Literal[1] = 1
    threshold: Annotated[int, Field(strict=True, ge=1, le=MAX_SIGNERS)] = 1
    keys: tuple[Key, ...] = ()
    revocations: tuple[Revocation, ...] = ()

    @property
    def by_id(self) -> dict[str, Key]:
        """The distinct keys: one that is listed twice is here once."""
        return {key.id: key for key in self.keys}

    def require_not_revoked(self, digest: str, source: str) -> None:
        for revocation in self.revocations:
            if revocation.bundle == digest:
                reason = f": {revocation.reason}" if revocation.reason else ""
                raise RefusedError(
                    f"{source}: the bundle {digest} is revoked{reason}",
                    "Use another bundle. If this was a mistake, delete its entry from the trust file.",
                )

    def with_key(self, key: Key) -> "Trust":
        return self if key.id in self.by_id else self.model_copy(update={"keys": (*self.keys, key)})

    def with_revocation(self, revocation: Revocation) -> "Trust":
        if any(each.bundle == revocation.bundle for each in self.revocations):
            return self
        return self.model_copy(update={"revocations": (*self.revocations, revocation)})

    def encode(self) -> bytes:
        """Indented, as changes to it are reviewed."""
        return json.dumps(self.model_dump(mode="json"), indent=2, ensure_ascii=False).encode() + b"\n"


def parse_trust(data: Bytes, source: str) -> Trust:
    return parse_json(Trust, data, source)
