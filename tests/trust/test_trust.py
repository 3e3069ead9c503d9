import base64
import copy
import json
import os
import pty
import re
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st
from securesystemslib.dsse import Envelope
from securesystemslib.signer import Signature

from bundles import flipped, resealed, verified
from images import call, system
from npuseal.bundle.evidence import Evidence
from npuseal.bundle.manifest import Qualification
from npuseal.cli import commands
from npuseal.errors import InputError, RefusedError
from npuseal.execution.evidence import write_evidence
from npuseal.schema import sha256
from npuseal.trust import TRUST_FILE, Approval, Trust, check_approval, keys, parse_trust, require_approved
from npuseal.trust.approval import sign
from npuseal.trust.document import Key, Revocation
from npuseal.trust.envelope import PAYLOAD_TYPE, encode_envelope, parse_envelope
from projects import REPOSITORY

CLAIM = Approval(bundle="a" * 64, manifest="b" * 64, graph="g", target="t", policy="c" * 64, release=3)
APPROVAL = "b.tar.approval.json"


def person(name):
    private, public = keys.generate()
    return keys.parse_private(private, name, bytes), Key(name=name, ed25519=keys.parse_public(public, name).hex())


(ANN, ANNS), (BOB, BOBS) = person("ann"), person("bob")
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


def as_windows_saves(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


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


@pytest.fixture(scope="module")
def data(built):
    return built.bundle().read_bytes()


@pytest.fixture(scope="module")
def checked(data):
    return verified(data)


@pytest.mark.parametrize("field", ["bundle", "manifest", "graph", "target", "policy"])
def test_an_approval_of_something_else_is_refused(checked, field):
    approval, trust = Approval.of(checked, 1), ONE.model_copy(update={"same_policy": field == "policy"})
    assert require_approved(checked, sign(approval, ANN), "a", trust).bundle == checked.bundle.digest
    with pytest.raises(RefusedError, match=f"another {field}: expected {getattr(approval, field)}, found 0000"):
        require_approved(checked, sign(replace(approval, **{field: "0" * 64}), ANN), "a", trust)


@pytest.fixture
def cli(project, data, monkeypatch):
    """Runs a command in this process, for speed, in a project with b.tar and the trusted key ann."""
    monkeypatch.chdir(project.root)
    monkeypatch.delenv("NPUSEAL_KEY_PASSPHRASE", raising=False)

    def run(line, status=0, passphrase=None):
        result = CliRunner().invoke(commands, line, env={"NPUSEAL_KEY_PASSPHRASE": passphrase}, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    project.write("b.tar", data)
    run("keygen --out ann")
    run("trust add ann.pub")
    return run


def trusted(project):
    return parse_trust((project / TRUST_FILE).read_bytes(), TRUST_FILE)


def approved(project, checked):
    return require_approved(checked, (project / APPROVAL).read_bytes(), APPROVAL, trusted(project))


def test_two_keys_approve_and_one_revocation_withdraws(cli, project, checked):
    assert "npuseal trust add keys/bob.v2.pub" in cli("keygen --out keys/bob.v2")
    assert "trust 1 more" in cli("trust add ann.pub --threshold 2")
    assert "2 of 2" in cli("trust add keys/bob.v2.pub")
    assert "npuseal publish b.tar" in cli("approve b.tar --key ann.key --release 7")
    once = (project / APPROVAL).read_bytes()
    assert "already approved" in cli("approve b.tar --key ann.key")
    assert (project / APPROVAL).read_bytes() == once
    with pytest.raises(RefusedError, match="found 1"):
        approved(project, checked)
    printed = json.loads(cli("approve b.tar --key keys/bob.v2.key --json"))
    assert (printed["release"], tuple(printed["signers"])) == (7, approved(project, checked).signers)
    cli("revoke b.tar --reason clips")
    assert "already revokes" in cli(f"revoke sha256:{checked.bundle.digest.upper()}")
    with pytest.raises(RefusedError, match="is revoked: clips"):
        approved(project, checked)


def test_a_key_is_private_and_never_overwritten(cli, project):
    key = (project / "ann.key").read_bytes()
    assert (project / "ann.key").stat().st_mode & 0o777 == 0o600
    assert "never overwritten" in cli("keygen --out ann", 2)
    assert (project / "ann.key").read_bytes() == key
    (project / "bob.pub").symlink_to("nowhere")
    assert "never overwritten" in cli("keygen --out bob", 2)
    assert not (project / "bob.key").exists()
    assert "expected a name" in cli("keygen --out keys/", 2)


def test_a_passphrase_guards_the_key(cli, project):
    assert "NPUSEAL_KEY_PASSPHRASE" in cli("keygen --out bob --passphrase", 2)
    assert "at most" in cli("keygen --out bob --passphrase", 2, "x" * 1024)
    cli("keygen --out bob --passphrase", passphrase="sésame")
    assert "NPUSEAL_KEY_PASSPHRASE" in cli("approve b.tar --key bob.key", 2)
    assert "passphrase is wrong" in cli("approve b.tar --key bob.key", 2, "barley")
    assert not (project / APPROVAL).exists()
    cli("approve b.tar --key bob.key", passphrase="sésame")


def test_a_passphrase_is_asked_for_on_a_terminal(project):
    ours, theirs = pty.openpty()
    with ThreadPoolExecutor() as pool, os.fdopen(ours, "wb", 0) as keyboard, os.fdopen(theirs) as terminal:
        options = {"stdin": terminal, "start_new_session": True, "env": {"NPUSEAL_KEY_PASSPHRASE": ""}, "timeout": 60}
        command = pool.submit(project.npuseal, "keygen", "--out", "k", "--passphrase", **options)
        while not command.done():  # each prompt discards what was typed before it
            keyboard.write(b"sesame\n")
            wait([command], 0.1)
    assert "Passphrase for k.key" in command.result().stderr
    keys.parse_private((project / "k.key").read_bytes(), "k.key", lambda: b"sesame")


def test_the_wrong_kind_of_key_is_named(cli, project):
    other = ec.generate_private_key(ec.SECP384R1())
    project.write("ec.key", other.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    project.write("ec.pub", other.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))
    for line, message in {
        "trust add ann.key": "found a private one",
        "trust add ec.pub": "or ECDSA P-256 key, found secp384r1",
        "trust add SConstruct": "expected a public key",
        "approve b.tar --key ann.pub": "found a public one",
        "approve b.tar --key ec.key": "or ECDSA P-256 key, found secp384r1",
        "approve b.tar --key SConstruct": "expected a private key",
    }.items():
        assert message in cli(line, 2)
    assert len(trusted(project).keys) == 1


def test_files_saved_on_windows_work(cli, project, checked):
    cli("approve b.tar --key ann.key")
    for name in ("ann.key", "ann.pub", APPROVAL, TRUST_FILE):
        project.write(name, as_windows_saves((project / name).read_bytes()))
    assert "already trusts" in cli("trust add ann.pub")
    assert "already approved" in cli("approve b.tar --key ann.key")
    assert approved(project, checked).release == 1


def test_concurrent_changes_to_a_linked_trust_file_are_all_kept(project):
    (project / "link.json").symlink_to("shared/trust.json")
    names = [project.write(f"{number}.pub", keys.generate()[1]) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: project.npuseal("trust", "add", name, "--trust", "link.json"), names))
    assert len(parse_trust((project / "shared/trust.json").read_bytes(), "t").keys) == 6


def test_another_approval_is_moved_aside_and_never_lost(cli, project, data):
    def moves(arguments, message):
        earlier = (project / APPROVAL).read_bytes()
        printed = cli(f"approve b.tar --key ann.key {arguments}")
        assert (project / re.search(f"{message}.* is now (.*)", printed)[1]).read_bytes() == earlier

    cli("approve b.tar --key ann.key")
    moves("--release 2", "as release 1")
    project.write("b.tar", resealed(data, {"vectors/inputs.bin": lambda codes: flipped(codes, 0)}))
    moves("", "earlier build")
    project.edit("policy/run.toml", '"dup",', '"dup", "pipe",')
    moves("", "another policy")
    assert len(list(project.root.glob("b.tar.approval.*.json"))) == 3
    assert check_approval((project / APPROVAL).read_bytes(), "a", trusted(project)).release == 2
    project.write(APPROVAL, "{")
    assert "delete it" in cli("approve b.tar --key ann.key", 1)
    assert (project / APPROVAL).read_text() == "{"


def test_only_a_sound_and_qualified_bundle_is_approved(cli, project, data, checked):
    vectors = checked.bundle.manifest.qualification.vectors
    never = Qualification(ran_on=None, reason="no device", vectors=vectors, comparison=None)
    project.write("b.tar", resealed(data, {"vectors/observed.bin": None}, qualification=never))
    assert "never ran: no device" in cli("approve b.tar --key ann.key", 1)
    project.write("b.tar", resealed(data, origin="no-kernel-sdk"))
    assert "origin is no-kernel-sdk" in cli("approve b.tar --key ann.key", 1)
    assert not (project / APPROVAL).exists()


def test_a_bundle_that_no_longer_verifies_is_revoked(cli, project, data):
    failing, broken = resealed(data, origin="no-kernel-sdk"), flipped(data, 9000)
    cli("approve b.tar --key ann.key")
    project.write("failing.tar", failing)
    cli("revoke failing.tar")
    project.write("alone.tar", broken)
    assert "intact copies" in cli("revoke alone.tar")
    project.write("b.tar", broken)
    cli("revoke b.tar")
    assert [each.bundle for each in trusted(project).revocations] == [sha256(each) for each in (failing, broken, data)]


def test_a_mistyped_revocation_is_not_taken_for_done(cli, project):
    assert "expected a trust file" in cli("revoke b.tar --trust typo.json", 2)
    assert "all 64 digits" in cli("revoke 59da84ca", 2)
    assert "expected a bundle" in cli("revoke SConstruct", 2)
    assert trusted(project).revocations == ()


def test_keys_are_listed_and_removed_by_name_id_or_file(cli, project):
    for name in ("bob", "cy"):
        cli(f"keygen --out {name}")
        cli(f"trust add {name}.pub")
    cli("revoke b.tar --reason clips")
    listed = json.loads(cli("trust list --json"))
    assert [key["name"] for key in listed["keys"]] == ["ann", "bob", "cy"]
    assert re.search(r"1 of 3 key(.|\n)*ed25519 bob(.|\n)*revoked .* clips", cli("trust list"))
    assert "Its keys are: ann" in cli("trust remove dan", 2)
    assert "no longer trusts bob" in cli(f"trust remove {listed['keys'][1]['id'][:8].upper()}")
    cli("trust remove cy.pub")
    assert "trust 1 more key" in cli("trust remove ann")
    assert (trusted(project).keys, len(trusted(project).revocations)) == ((), 1)


def p256_files(project, name):
    key = ec.generate_private_key(ec.SECP256R1())
    project.write(f"{name}.key", key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    project.write(f"{name}.pub", key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))


def test_a_p256_key_approves_once_and_moves_the_trust_file_to_format_2(cli, project, checked):
    assert json.loads((project / TRUST_FILE).read_text())["format"] == 1
    p256_files(project, "p")
    cli("trust add p.pub")
    cli("approve b.tar --key p.key")
    assert "already approved" in cli("approve b.tar --key p.key")
    assert (approved(project, checked).signers, trusted(project).format) == ((trusted(project).keys[1].id,), 2)
    with pytest.raises(InputError, match="keys"):
        parse_trust(json.dumps({"keys": [{"name": "", "p256": "04" + "1" * 128}]}).encode(), "t")


@pytest.mark.parametrize("passphrase", ["", "sesame"])
def test_an_openssh_key_approves(cli, project, checked, passphrase):
    call(system("ssh-keygen"), "-q", "-a", "1", "-t", "ed25519", "-N", passphrase, "-f", project / "id_ed25519")
    cli("trust add id_ed25519.pub")
    assert "found a public one" in cli("approve b.tar --key id_ed25519.pub", 2)
    if passphrase:
        assert "passphrase is wrong" in cli("approve b.tar --key id_ed25519", 2, "barley")
    cli("approve b.tar --key id_ed25519", passphrase=passphrase)
    assert approved(project, checked).signers == (trusted(project).keys[1].id,)


def test_a_key_comes_from_the_environment(cli, project, checked, monkeypatch):
    assert "RELEASE_KEY is not set" in cli("approve b.tar --key env:RELEASE_KEY", 2)
    monkeypatch.setenv("RELEASE_KEY", (project / "ann.key").read_text().replace("\n", "\\n"))
    cli("approve b.tar --key env:RELEASE_KEY")
    assert approved(project, checked).signers


def test_a_pkcs11_token_approves(cli, project, checked, monkeypatch):
    (project / "tokens").mkdir()
    settings = project.write("softhsm.conf", f"directories.tokendir = {project / 'tokens'}")
    monkeypatch.setenv("SOFTHSM2_CONF", str(settings))
    monkeypatch.setenv("PYKCS11LIB", "/usr/lib/softhsm/libsofthsm2.so")
    p256_files(project, "p")
    call(system("softhsm2-util"), "--init-token", "--free", "--label", "t", "--pin", "1234", "--so-pin", "5678")
    call(system("softhsm2-util"), "--import", "p.key", "--token", "t", "--label", "k", "--id", "07", "--pin", "1234")
    (project / "p.key").unlink()

    def approve(key, pin, status):
        return project.npuseal(
            "approve", "b.tar", "--key", key, env={"NPUSEAL_KEY_PASSPHRASE": pin}, status=status
        ).stderr

    project.npuseal("trust", "add", "hsm:7?label=t")
    assert "already trusts" in cli("trust add p.pub")
    assert "PinIncorrect" in approve("hsm:7?label=t", "0000", 2)
    assert "No PKCS#11 token found" in approve("hsm:7?label=other", "1234", 2)
    assert not (project / APPROVAL).exists()
    approve("hsm:7?label=t", "1234", 0)
    assert approved(project, checked).signers == (trusted(project).keys[1].id,)


def test_a_cloud_key_says_which_extra_it_needs(cli):
    assert "securesystemslib[awskms]" in cli("approve b.tar --key awskms:alias/release", 3)


def test_a_signer_that_uses_another_key_is_caught():
    impostor = copy.copy(ANN)
    impostor.sign = lambda payload: Signature(ANNS.id, BOB.sign(payload).signature)
    with pytest.raises(RefusedError, match="its own public half refuses"):
        sign(CLAIM, impostor)


@pytest.mark.parametrize("key", ["ann", "p"])
def test_the_manuals_cosign_command_verifies_an_approval(cli, project, data, key):
    p256_files(project, "p")
    write_evidence(project / "b.tar.evidence", run_of(sha256(data)))
    cli(f"approve b.tar --key {key}.key")
    (line,) = re.findall(r"(?m)^cosign (.*)", (REPOSITORY / "docs/approval.md").read_text().replace("\\\n", ""))
    command = [system("cosign"), *line.replace("dist/erf_mask-sim", "b").replace("release.", f"{key}.").split()]
    assert b"Verified OK" in call(*command, env={"HOME": str(project.root)}).stderr
    project.write("b.tar", flipped(data, 9000))
    call(*command, env={"HOME": str(project.root)}, status=1)


def run_of(digest, **fields):
    return Evidence(
        **{"bundle": digest, "time": "t", "mode": "build", "verdict": "pass", "ran_on": None, "device": ""} | fields
    )


def test_an_approval_signs_its_evidence_and_a_second_key_joins_it_after_another_run(cli, project, checked):
    first = write_evidence(project / "b.tar.evidence", run_of(checked.bundle.digest))
    write_evidence(project / "b.tar.evidence", run_of("0" * 64))
    cli("keygen --out bob")
    cli("trust add bob.pub --threshold 2")
    cli("approve b.tar --key ann.key")
    write_evidence(project / "b.tar.evidence", run_of(checked.bundle.digest, mode="soak"))
    cli("approve b.tar --key bob.key")
    assert approved(project, checked).evidence == (sha256(first.read_bytes()),)
    first.unlink()
    assert "on other evidence" in cli("approve b.tar --key bob.key")


def test_a_claim_to_have_run_on_a_device_needs_that_runs_record(cli, project, data, checked):
    claim = checked.bundle.manifest.qualification.model_copy(update={"ran_on": "device"})
    digest = sha256(project.write("b.tar", resealed(data, qualification=claim)).read_bytes())
    write_evidence(
        project / "b.tar.evidence", run_of(digest, ran_on="device", record={"qualify": {"sandbox": "bwrap"}})
    )
    assert "has no record of that run" in cli("approve b.tar --key ann.key", 1)
    assert "not checked  its claim to have run on a device" in cli("verify b.tar")
    cli("report b.tar -o page.html")
    assert "NO RECORD" in (project / "page.html").read_text()
    write_evidence(project / "b.tar.evidence", run_of(digest, ran_on="device", record={"qualify": {"url": "ssh://a"}}))
    assert "on a device" in cli("approve b.tar --key ann.key")
    assert "not checked" not in cli("verify b.tar")
