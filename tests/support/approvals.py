"""Signers, and what a project holds once it has approved b.tar."""

from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from npuseal.trust import keys
from npuseal.trust.approval import Approval, require_approved
from npuseal.trust.document import TRUST_FILE, Key, parse_trust

CLAIM = Approval(bundle="a" * 64, manifest="b" * 64, graph="g", target="t", policy="c" * 64, release=3)
APPROVAL = "b.tar.approval.json"


def person(name):
    private, public = keys.generate()
    return keys.parse_private(private, name, bytes), Key(name=name, ed25519=keys.parse_public(public, name).hex())


(ANN, ANNS), (BOB, BOBS) = person("ann"), person("bob")


def as_windows_saves(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


def trusted(project):
    return parse_trust((project / TRUST_FILE).read_bytes(), TRUST_FILE)


def approved(project, checked):
    return require_approved(checked, (project / APPROVAL).read_bytes(), APPROVAL, trusted(project))


def p256_files(project, name):
    key = ec.generate_private_key(ec.SECP256R1())
    project.write(f"{name}.key", key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    project.write(f"{name}.pub", key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))
