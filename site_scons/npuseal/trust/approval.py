"""An approval: a signed in-toto statement that one bundle, checked under some policy, is a release.

It is the canonical JSON payload of a DSSE v1 envelope, in the lowest format that will do. Its `policy` is the SHA-256
of the canonical JSON that maps compile, library and run to the `policy_sha256` that `npuseal verify --json` prints.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final, Literal

from pydantic import Field
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import Signer  # type: ignore[attr-defined]

from npuseal.errors import InputError, RefusedError
from npuseal.schema import Bytes, Model, Name, Sha256, canonical, parse_json, sha256
from npuseal.trust.document import Trust
from npuseal.trust.envelope import PAYLOAD_TYPE, encode_envelope, parse_envelope, require_signers

if TYPE_CHECKING:
    from npuseal.bundle.verify import Verified

STATEMENT: Final = "https://in-toto.io/Statement/v1"
PREDICATE: Final = "urn:npuseal:approval:1"
MAX_RELEASE = 2**53 - 1  # the largest whole number that every JSON reader keeps exact


@dataclass(frozen=True)
class Approval:
    bundle: str
    manifest: str  # an image holds the manifest but not the bundle, so both are bound
    graph: str
    target: str
    policy: str
    release: int
    signers: tuple[str, ...] = ()  # the ids of the trusted keys whose signatures were checked
    evidence: tuple[str, ...] = ()  # the hashes of the files of evidence that the approver read
    accepted: tuple[str, ...] = ()  # the ids of the findings that the approver accepted

    @classmethod
    def of(cls, verified: "Verified", release: int, evidence: tuple[str, ...] = ()) -> "Approval":
        bundle = verified.bundle
        return cls(
            bundle=bundle.digest,
            manifest=sha256(bundle.member("manifest.json")),
            graph=bundle.manifest.graph,
            target=bundle.manifest.target,
            policy=sha256(canonical({name: policy.digest for name, policy in verified.policies.items()})),
            release=release,
            evidence=evidence,
        )


class _Digest(Model):
    sha256: Sha256


class _Bundle(Model):
    name: Literal["bundle"]
    digest: _Digest


class _Manifest(Model):
    name: Literal["manifest.json"]
    digest: _Digest


class _Predicate(Model):
    # 2 adds the evidence, and 3 what was accepted. The type's name stays, as users' cosign commands give it.
    format: Literal[1, 2, 3] = 1
    graph: Name
    target: Name
    policy: Sha256
    release: Annotated[int, Field(strict=True, ge=1, le=MAX_RELEASE)]
    evidence: tuple[Sha256, ...] = ()
    accepted: tuple[Name, ...] = ()


class _Statement(Model):
    type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    predicate_type: Literal["urn:npuseal:approval:1"] = Field(alias="predicateType")
    subject: tuple[_Bundle, _Manifest]
    predicate: _Predicate


def approval_path(bundle: Path) -> Path:
    return Path(f"{bundle}.approval.json")


def sign(approval: Approval, signer: Signer, earlier: Bytes | None = None) -> bytes:
    """An envelope, which keeps the signatures of `earlier` if they are on the very same statement."""
    subjects = {"bundle": approval.bundle, "manifest.json": approval.manifest}
    predicate = {name: getattr(approval, name) for name in ("graph", "target", "policy", "release")}
    predicate |= {"format": 2, "evidence": approval.evidence} if approval.evidence else {}
    predicate |= {"format": 3, "accepted": approval.accepted} if approval.accepted else {}
    statement = {
        "_type": STATEMENT,
        "predicateType": PREDICATE,
        "subject": [{"name": name, "digest": {"sha256": digest}} for name, digest in subjects.items()],
        "predicate": predicate,
    }
    envelope = Envelope(canonical(statement), PAYLOAD_TYPE, {})
    if earlier is not None and (signed := parse_envelope(earlier, "the earlier approval")).payload == envelope.payload:
        envelope = signed
    if not _has_signed(envelope, signer):  # ECDSA gives other bytes each time
        envelope.sign(signer)
    if not _has_signed(envelope, signer):
        raise RefusedError("the key gave a signature that its own public half refuses")
    return encode_envelope(envelope)


def _has_signed(envelope: Envelope, signer: Signer) -> bool:
    try:
        return bool(envelope.verify([signer.public_key], 1))
    except VerificationError:
        return False


def unchecked_claim(envelope: Bytes, source: str) -> Approval:
    """What an envelope says, whoever signed it. It has no signers, and grants nothing."""
    return _read(parse_envelope(envelope, source).payload, source)


def check_approval(envelope: Bytes, source: str, trust: Trust) -> Approval:
    """What enough trusted keys have signed. Revocations are not looked at."""
    parsed = parse_envelope(envelope, source)
    signers = require_signers(parsed, source, trust)
    return replace(_read(parsed.payload, source), signers=signers)


def require_approved(verified: "Verified", envelope: Bytes, source: str, trust: Trust) -> Approval:
    bundle = verified.bundle
    # First, as no new approval would help.
    trust.require_not_revoked(bundle.digest, bundle.source)
    approval = check_approval(envelope, source, trust)
    expected = Approval.of(verified, approval.release)
    again = f"run `npuseal approve {bundle.source} --key NAME.key`."
    misplaced = f"Put this bundle's own approval beside it, or {again}"
    for field, problem, hint in (
        ("graph", "it approves another graph", misplaced),
        ("target", "it approves another target", misplaced),
        ("bundle", "it approves another bundle", f"If the bundle was rebuilt since, {again}"),
        ("manifest", "it approves another manifest", misplaced),
        ("policy", "it was approved under another policy", f"The trust file demands the same one. Use it, or {again}"),
    ):
        if field == "policy" and not trust.same_policy:
            continue
        if (wanted := getattr(expected, field)) != (found := getattr(approval, field)):
            raise RefusedError(f"{source}: {problem}: expected {wanted}, found {found}", hint)
    if unsigned := [each for each in bundle.manifest.accepted if each not in approval.accepted]:
        raise RefusedError(f"{source}: it does not accept the bundle's finding {unsigned[0]}", again.capitalize())
    return approval


def _read(payload: bytes, source: str) -> Approval:
    try:
        statement = parse_json(_Statement, payload, f"{source}: payload")
    except InputError as error:
        hint = "It is no approval that this npuseal reads. Upgrade npuseal, or delete the file and approve again."
        raise RefusedError(error.message, hint) from None
    bundle, manifest = statement.subject
    claims = statement.predicate.model_dump(exclude={"format"})
    return Approval(bundle=bundle.digest.sha256, manifest=manifest.digest.sha256, **claims)
