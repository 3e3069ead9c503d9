"""DSSE envelopes. securesystemslib signs and verifies; the parsing and the counting, where it is lax, are here."""

import base64
import contextlib
import json
from typing import Annotated

from pydantic import BeforeValidator, Field
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import UnverifiedSignatureError
from securesystemslib.signer import Signature  # type: ignore[attr-defined]

from npuseal.errors import InputError, RefusedError
from npuseal.schema import Bytes, Model, Sha256, parse_json
from npuseal.trust.document import MAX_SIGNERS, Trust
from npuseal.trust.keys import verifier

PAYLOAD_TYPE = "application/vnd.in-toto+json"
DAMAGED = "Get a fresh copy of the approval, or delete it and run `npuseal approve` again."


class TooFewSignersError(RefusedError):
    """No signature is wrong, but too few are by keys that are trusted today."""


def _decode(text: object) -> bytes:
    if isinstance(text, str):
        with contextlib.suppress(ValueError):
            return base64.b64decode(text, altchars=b"-_", validate=True)  # DSSE allows either alphabet
    raise ValueError(f"expected base64, found {text!r:.40}")


Base64 = Annotated[bytes, BeforeValidator(_decode)]


class _Signature(Model):
    keyid: Sha256
    sig: Base64


class _Envelope(Model):
    payload: Base64
    payload_type: str = Field(alias="payloadType")
    signatures: Annotated[tuple[_Signature, ...], Field(min_length=1, max_length=MAX_SIGNERS)]


def parse_envelope(data: Bytes, source: str) -> Envelope:
    try:
        found = parse_json(_Envelope, data, source)
    except InputError as error:
        raise RefusedError(error.message, DAMAGED) from None
    if found.payload_type != PAYLOAD_TYPE:
        raise RefusedError(f"{source}: expected payload type {PAYLOAD_TYPE}, found {found.payload_type!r:.80}", DAMAGED)
    signatures = {each.keyid: Signature(each.keyid, each.sig.hex()) for each in found.signatures}
    if len(signatures) != len(found.signatures):
        raise RefusedError(f"{source}: expected one signature for each key, found a key twice", DAMAGED)
    return Envelope(found.payload, PAYLOAD_TYPE, signatures)


def encode_envelope(envelope: Envelope) -> bytes:
    """The same bytes in whichever order the keys signed."""
    fields = envelope.to_dict()
    fields["signatures"].sort(key=lambda signature: signature["keyid"])
    return json.dumps(fields, indent=2).encode() + b"\n"


def require_signers(envelope: Envelope, source: str, trust: Trust) -> tuple[str, ...]:
    """The ids of the trusted keys that signed, if they are enough."""
    trusted, signers, problems, hint = trust.by_id, [], [], ""
    for claimed, signature in sorted(envelope.signatures.items()):
        if (key := trusted.get(claimed)) is None:
            problems.append(f"  it names the unknown key {claimed[:16]}, which is not in the trust file")
            hint = hint or "Approve it with a trusted key, or trust that one with `npuseal trust add NAME.pub`."
            continue
        try:
            verifier(key.public).verify_signature(signature, envelope.pae())
            signers.append(claimed)
        except UnverifiedSignatureError:
            problems.append(f"  the signature of {key.name} ({claimed[:16]}) does not match: the approval was altered")
            hint = DAMAGED
    if len(signers) < trust.threshold:
        is_altered = hint == DAMAGED
        if len(trusted) < trust.threshold:
            problems.append(f"  the trust file has a threshold of {trust.threshold}, and only {len(trusted)} key(s)")
            hint = "Trust more keys with `npuseal trust add NAME.pub`."
        found = f"{source}: expected signatures from {trust.threshold} trusted key(s), found {len(signers)}"
        hint = hint or "Run `npuseal approve` with another trusted key, which adds its signature."
        raise (RefusedError if is_altered else TooFewSignersError)("\n".join([found, *problems]), hint)
    return tuple(signers)
