"""The trust file: whose approvals count, how many are needed, and which bundles are withdrawn.

It has format 1, or 2 once it holds a P-256 key or `same_policy`. A key's id is the SHA-256 of its public bytes: 32 for
Ed25519, and the 65 of an uncompressed point for P-256.
"""

import json
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StringConstraints, model_validator

from npuseal.errors import RefusedError
from npuseal.schema import Bytes, Model, Sha256, parse_json
from npuseal.trust.keys import ED25519_BYTES, key_id, verifier

TRUST_FILE = "policy/trust.json"
MAX_SIGNERS = 1000

Note = Annotated[str, StringConstraints(max_length=1000)]


class Key(Model):
    name: Note  # for people; it grants nothing
    ed25519: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")] | None = None
    p256: Annotated[str, StringConstraints(pattern=r"^04[0-9a-f]{128}$")] | None = None

    @classmethod
    def of(cls, name: str, public: bytes) -> "Key":
        return cls(name=name, **{"ed25519" if len(public) == ED25519_BYTES else "p256": public.hex()})

    @model_validator(mode="after")
    def _is_one_key(self) -> "Key":
        if (self.ed25519 is None) == (self.p256 is None):
            raise ValueError("expected either ed25519 or p256")
        verifier(self.public)  # a point may lie off the curve
        return self

    @property
    def public(self) -> bytes:
        return bytes.fromhex(self.ed25519 or self.p256 or "")

    @property
    def kind(self) -> str:
        return "ed25519" if self.ed25519 else "p256"

    @property
    def id(self) -> str:
        return key_id(self.public)


class Revocation(Model):
    bundle: Sha256
    reason: Note = ""


class Trust(Model):
    format: Literal[1, 2] = 1
    threshold: Annotated[int, Field(strict=True, ge=1, le=MAX_SIGNERS)] = 1
    same_policy: StrictBool = False  # an approval counts only under the very policy that it was given under
    keys: tuple[Key, ...] = ()
    revocations: tuple[Revocation, ...] = ()

    @property
    def by_id(self) -> dict[str, Key]:
        """The distinct keys: one that is listed twice is here once."""
        return {key.id: key for key in self.keys}

    def is_revoked(self, digest: str) -> bool:
        return any(each.bundle == digest for each in self.revocations)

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

    def without_key(self, key: Key) -> "Trust":
        return self.model_copy(update={"keys": tuple(each for each in self.keys if each.id != key.id)})

    def with_revocation(self, revocation: Revocation) -> "Trust":
        if self.is_revoked(revocation.bundle):
            return self
        return self.model_copy(update={"revocations": (*self.revocations, revocation)})

    def encode(self) -> bytes:
        """Indented, as changes to it are reviewed. It keeps format 1 for as long as that can hold it."""
        fields = self.model_dump(mode="json", exclude_none=True, exclude=set() if self.same_policy else {"same_policy"})
        fields["format"] = 2 if self.same_policy or any(key.p256 for key in self.keys) else self.format
        return json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n"


def parse_trust(data: Bytes, source: str) -> Trust:
    return parse_json(Trust, data, source)
