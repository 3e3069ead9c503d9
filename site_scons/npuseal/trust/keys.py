"""Ed25519 keys as PEM. A key's id is always derived from its bytes, so one key cannot count as two."""

from collections.abc import Callable

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from securesystemslib.signer import CryptoSigner, SSlibKey  # type: ignore[attr-defined]

from npuseal.errors import InputError
from npuseal.schema import Bytes, sha256
from npuseal.text import decode_text

MAKE_ONE = "`npuseal keygen --out NAME` makes NAME.key, to approve with, and NAME.pub, to trust."


def key_id(public: bytes) -> str:
    return sha256(public)


def verifier(public: bytes) -> SSlibKey:
    return SSlibKey(key_id(public), "ed25519", "ed25519", {"public": public.hex()})


def generate(passphrase: bytes | None = None) -> tuple[bytes, bytes]:
    """The private key's file, and the public key's."""
    key = Ed25519PrivateKey.generate()
    encryption = pem.NoEncryption() if passphrase is None else pem.BestAvailableEncryption(passphrase)
    return (
        key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption),
        key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo),
    )


def parse_public(data: Bytes, source: str) -> bytes:
    """The key's 32 bytes."""
    text = decode_text(data, source).encode()
    if b"PRIVATE KEY" in text:
        raise InputError(f"{source}: expected a public key, found a private one", "Keep it secret; name the .pub file.")
    try:
        key = pem.load_pem_public_key(text)
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{source}: expected a public key in PEM, found none that can be read", MAKE_ONE) from None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{source}: expected an Ed25519 key, found {type(key).__name__}", MAKE_ONE)
    return key.public_bytes_raw()


def parse_private(data: Bytes, source: str, ask_passphrase: Callable[[], bytes]) -> CryptoSigner:
    """Asks for a passphrase only if the key has one."""
    text = decode_text(data, source).encode()
    if b"PUBLIC KEY" in text and b"PRIVATE KEY" not in text:
        raise InputError(f"{source}: expected a private key, found a public one", "Name the .key file.")
    passphrase = ask_passphrase() if b"ENCRYPTED PRIVATE KEY" in text else None
    try:
        key = pem.load_pem_private_key(text, passphrase)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if passphrase:
            raise InputError(f"{source}: the passphrase is wrong, or the file is damaged", "Try again.") from None
        raise InputError(f"{source}: expected a private key in PEM, found none that can be read", MAKE_ONE) from None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{source}: expected an Ed25519 key, found {type(key).__name__}", MAKE_ONE)
    return CryptoSigner(key, verifier(key.public_key().public_bytes_raw()))
