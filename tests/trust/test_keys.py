"""Every kind of key, and every place that one is kept."""

import copy
import json
import os
import pty
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from securesystemslib.signer import Signature

from approvals import ANN, ANNS, APPROVAL, BOB, CLAIM, approved, p256_files, trusted
from images import call, system
from npuseal.errors import InputError, RefusedError
from npuseal.publish import signers
from npuseal.trust import keys
from npuseal.trust.approval import sign
from npuseal.trust.document import TRUST_FILE, parse_trust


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


@pytest.fixture
def token(project, monkeypatch):
    (project / "tokens").mkdir()
    settings = project.write("softhsm.conf", f"directories.tokendir = {project / 'tokens'}")
    monkeypatch.setenv("SOFTHSM2_CONF", str(settings))
    monkeypatch.setenv("PYKCS11LIB", "/usr/lib/softhsm/libsofthsm2.so")
    call(system("softhsm2-util"), "--init-token", "--free", "--label", "t", "--pin", "1234", "--so-pin", "5678")


@pytest.mark.usefixtures("token")
def test_a_pkcs11_token_approves(cli, project, checked):
    p256_files(project, "p")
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


@pytest.mark.usefixtures("token", "cli")
def test_a_token_that_hides_its_public_key_is_logged_into(project, checked):
    script = (
        "import os, pkcs11; from pkcs11.util.ec import encode_named_curve_parameters as curve\n"
        "with pkcs11.lib(os.environ['PYKCS11LIB']).get_token(token_label='t').open(rw=True, user_pin='1234') as s:\n"
        "    s.create_domain_parameters(3, {pkcs11.Attribute.EC_PARAMS: curve('secp256r1')}, local=True)"
        ".generate_keypair(id=b'\\x09', store=True, public_template={pkcs11.Attribute.PRIVATE: True})"
    )
    project.run(sys.executable, "-c", script)
    assert "a passphrase is needed" in project.npuseal("trust", "add", "hsm:9", status=2).stderr
    for command in ("trust add hsm:9", "approve b.tar --key hsm:9"):
        project.npuseal(*command.split(), env={"NPUSEAL_KEY_PASSPHRASE": "1234"})
    assert approved(project, checked).signers == (trusted(project).keys[1].id,)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("v.vault.azure.cn/keys/k", "national clouds"),
        ("v.managedhsm.azure.net/keys/k/2", "Managed HSMs"),
        ("v.vault.azure.net/keys/k/1", "only a key's newest version can be used, which is .*/k/2"),
    ],
)
def test_azure_is_never_asked_for_another_key_than_the_one_that_was_named(monkeypatch, address, message):
    newest = "azurekms://v.vault.azure.net/keys/k/2"
    monkeypatch.setattr(signers.AzureSigner, "import_", lambda *_: (newest, ANN.public_key))
    assert signers.load_public(newest) == signers.load_public(newest.removesuffix("/2"))
    with pytest.raises(InputError, match=message):
        signers.load_public(f"azurekms://{address}")


def test_a_cloud_key_says_which_extra_it_needs(cli):
    assert "securesystemslib[awskms]" in cli("approve b.tar --key awskms:alias/release", 3)


def test_a_signer_that_uses_another_key_is_caught():
    impostor = copy.copy(ANN)
    impostor.sign = lambda payload: Signature(ANNS.id, BOB.sign(payload).signature)
    with pytest.raises(RefusedError, match="its own public half refuses"):
        sign(CLAIM, impostor)
