"""Which approvals and trust files are accepted."""

import base64
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from securesystemslib.dsse import Envelope

from approvals import ANN, ANNS, BOB, BOBS, CLAIM
from npuseal.errors import InputError, RefusedError
from npuseal.schema import sha256
from npuseal.trust import keys
from npuseal.trust.approval import Approval, check_approval, require_approved, sign
from npuseal.trust.document import Key, Revocation, Trust, parse_trust
from npuseal.trust.envelope import PAYLOAD_TYPE, encode_envelope, parse_envelope

ONE, BOTH = Trust(keys=(ANNS,)), Trust(keys=(ANNS, BOBS), threshold=2)
SIGNED = sign(CLAIM, ANN)
PAYLOAD = parse_envelope(SIGNED, "a").payload
[SIGNATURE] = json.loads(SIGNED)["signatures"]


def edited(**fields):
    return json.dumps(json.loads(SIGNED) | fields).encode()


def signed(payload=PAYLOAD, payload_type=PAYLOAD_TYPE):
    envelope = Envelope(payload, payload_type, {})
    envelope.sign(ANN)
    return encode_envelope(envelope)


def test_an_approval_counts_once_enough_trusted_keys_sign():
    both = sign(CLAIM, BOB, SIGNED)
    assert both == sign(CLAIM, ANN, sign(CLAIM, BOB))
    assert check_approval(both, "a", BOTH) == replace(CLAIM, signers=tuple(sorted([ANNS.id, BOBS.id])))
    assert check_approval(both, "a", ONE).signers == (ANNS.id,)


def test_a_signature_is_plain_dsse():
    message = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(PAYLOAD), PAYLOAD)
    keys.Ed25519PublicKey.from_public_bytes(ANNS.public).verify(base64.b64decode(SIGNATURE["sig"]), message)
    assert SIGNATURE["keyid"] == sha256(ANNS.public)


REFUSALS = {
    "unknown key": (sign(CLAIM, BOB), ONE, "unknown key"),
    "no keys": (SIGNED, Trust(), "only 0 key"),
    "threshold": (SIGNED, BOTH, "from 2 trusted key.*found 1"),
    "one key listed twice": (SIGNED, Trust(keys=(ANNS, Key(name="x", ed25519=ANNS.ed25519)), threshold=2), "found 1"),
    "one key under two ids": (edited(signatures=[SIGNATURE, SIGNATURE | {"keyid": BOBS.id}]), BOTH, "bob .* not match"),
    "one signature twice": (edited(signatures=[SIGNATURE, SIGNATURE]), BOTH, "a key twice"),
    "unsigned": (edited(signatures=[]), ONE, "signatures"),
    "short signature": (edited(signatures=[SIGNATURE | {"sig": "AAAA"}]), ONE, "altered"),
    "altered payload": (edited(payload=base64.b64encode(PAYLOAD.replace(b":3", b":4")).decode()), ONE, "altered"),
    "not base64": (edited(payload="?"), ONE, "expected base64"),
    "payload type": (signed(payload_type="text/plain"), ONE, "expected payload type"),
    "another predicate": (signed(PAYLOAD.replace(b"approval:1", b"approval:2")), ONE, "predicateType"),
    "release 0": (signed(PAYLOAD.replace(b":3", b":0")), ONE, "release"),
    "empty": (b"", ONE, "not valid JSON"),
}


@pytest.mark.parametrize(("envelope", "trust", "message"), REFUSALS.values(), ids=REFUSALS)
def test_an_approval_is_refused(envelope, trust, message):
    with pytest.raises(RefusedError, match=message):
        check_approval(envelope, "a", trust)


@pytest.mark.parametrize(
    "text", ['{"threshold": 0}', '{"threshold": true}', '{"format": 3}', '{"revoked": []}', '{"keys": [], "keys": []}']
)
def test_a_bad_trust_file_is_refused(text):
    with pytest.raises(InputError, match=r"^trust\.json: "):
        parse_trust(text.encode(), "trust.json")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text() | st.just("\ud800"), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def damaged(draw, data):
    """Some bytes replaced, or one value at any depth."""
    if draw(st.booleans()):
        start = draw(st.integers(0, len(data)))
        return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 3)) :]
    parent = root = json.loads(data)
    while True:
        key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not isinstance(parent[key], dict | list) or draw(st.booleans()):
            parent[key] = draw(JSON)
            return json.dumps(root).encode()
        parent = parent[key]


@given(damaged(SIGNED))
def test_a_damaged_envelope_is_refused_or_means_the_same(envelope):
    try:
        approval = check_approval(envelope, "a", ONE)
    except RefusedError:
        return
    assert approval == replace(CLAIM, signers=(ANNS.id,))


@given(damaged(BOTH.with_revocation(Revocation(bundle="a" * 64)).encode()))
def test_a_damaged_trust_file_is_refused_or_can_be_written_again(data):
    try:
        trust = parse_trust(data, "t")
    except InputError:
        return
    assert trust.threshold >= 1
    assert parse_trust(trust.encode(), "t") == trust


@pytest.mark.parametrize("field", ["bundle", "manifest", "graph", "target", "policy"])
def test_an_approval_of_something_else_is_refused(checked, field):
    approval, trust = Approval.of(checked, 1), ONE.model_copy(update={"same_policy": field == "policy"})
    assert require_approved(checked, sign(approval, ANN), "a", trust).bundle == checked.bundle.digest
    with pytest.raises(RefusedError, match=f"another {field}: expected {getattr(approval, field)}, found 0000"):
        require_approved(checked, sign(replace(approval, **{field: "0" * 64}), ANN), "a", trust)
