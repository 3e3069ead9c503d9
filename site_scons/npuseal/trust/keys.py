"""Ed25519 and ECDSA P-256 keys. A key's id is always derived from its bytes, so one key cannot count as two."""

from collections.abc import Callable
from typing import cast

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from securesystemslib.signer import CryptoSigner, SSlibKey  # type: ignore[attr-defined]

from npuseal.errors import InputError
from npuseal.schema import Bytes, sha256
from npuseal.text import decode_text

MAKE_ONE = "`npuseal keygen --out NAME` makes NAME.key, to approve with, and NAME.pub, to trust."
ED25519_BYTES = 32  # a P-256 key has 65


def key_id(public: bytes) -> str:
    return sha256(public)


def verifier(public: bytes) -> SSlibKey:
    """Raises ValueError if the bytes are no key."""
    if len(public) == ED25519_BYTES:
        return SSlibKey(key_id(public), "ed25519", "ed25519", {"public": public.hex()})
    return SSlibKey.from_crypto(ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public), key_id(public))


def generate(passphrase: bytes | None = None) -> tuple[bytes, bytes]:
    """The private key's file, and the public key's."""
    key = Ed25519PrivateKey.generate()
    encryption = pem.NoEncryption() if passphrase is None else pem.BestAvailableEncryption(passphrase)
    return (
        key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption),
        key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo),
    )


def parse_public(data: Bytes, source: str) -> bytes:
    """From PEM, or from a line of OpenSSH's."""
    text = decode_text(data, source).strip().encode()
    if b"PRIVATE KEY" in text:
        raise InputError(f"{source}: expected a public key, found a private one", "Keep it secret; name the .pub file.")
    try:
        return _bytes_of((pem.load_pem_public_key if b"-----" in text else pem.load_ssh_public_key)(text), source)
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{source}: expected a public key, found none that can be read", MAKE_ONE) from None


def parse_private(data: Bytes, source: str, ask_passphrase: Callable[[], bytes]) -> CryptoSigner:
    """From PEM or OpenSSH's format. Asks for a passphrase only if the key has one."""
    text, passphrase = decode_text(data, source).encode(), None
    if b"PRIVATE KEY" not in text and (b"PUBLIC KEY" in text or text.startswith((b"ssh-", b"ecdsa-"))):
        raise InputError(f"{source}: expected a private key, found a public one", "Name the private key's file.")
    load = pem.load_ssh_private_key if b"OPENSSH" in text else pem.load_pem_private_key
    try:
        try:
            key = load(text, None)
        except TypeError:  # it is encrypted
            key = load(text, passphrase := ask_passphrase())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if passphrase:
            raise InputError(f"{source}: the passphrase is wrong, or the file is damaged", "Try again.") from None
        raise InputError(f"{source}: expected a private key, found none that can be read", MAKE_ONE) from None
    public = verifier(_bytes_of(key.public_key(), source))
    return CryptoSigner(cast("Ed25519PrivateKey | ec.EllipticCurvePrivateKey", key), public)


def _bytes_of(key: object, source: str) -> bytes:
    if isinstance(key, Ed25519PublicKey):
        return key.public_bytes_raw()
    if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1):
        return key.public_bytes(pem.Encoding.X962, pem.PublicFormat.UncompressedPoint)
    found = key.curve.name if isinstance(key, ec.EllipticCurvePublicKey) else type(key).__name__
    raise InputError(f"{source}: expected an Ed25519 or ECDSA P-256 key, found {found}", MAKE_ONE)
