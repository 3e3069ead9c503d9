"""Where a key is: in a file, in the environment, on a PKCS #11 token or in a cloud's key service."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from securesystemslib.exceptions import UnsupportedLibraryError
from securesystemslib.signer import (  # type: ignore[attr-defined]
    AWSSigner,
    AzureSigner,
    GCPSigner,
    HSMSigner,
    Signer,
    SSlibKey,
    VaultSigner,
)

from npuseal import files
from npuseal.errors import BlockedError, InputError, NpusealError
from npuseal.text import MAX_TEXT_BYTES
from npuseal.trust import keys

AskSecret = Callable[[str], bytes]  # the passphrase or PIN of the key with this name

AZURE_KEY = re.compile(r"(?i)azurekms://(?P<vault>[\w-]+)\.vault\.azure\.net/keys/(?P<key>[\w-]+)(?P<version>/\w+)?/?")
# The extra that each of securesystemslib's schemes needs.
EXTRAS = {
    "hsm": "npuseal[pkcs11]",
    "awskms": "securesystemslib[awskms]",
    "gcpkms": "securesystemslib[gcpkms]",
    "azurekms": "securesystemslib[azurekms]",
    "hv": "securesystemslib[vault]",
}


@contextlib.contextmanager
def signing_with(name: str, ask_secret: AskSecret) -> Iterator[Signer]:
    """A service's failure inside the block becomes one of our errors."""
    if not is_held_elsewhere(name):
        yield keys.parse_private(_content(name), name, lambda: ask_secret(name))
        return
    ask_secret = functools.cache(ask_secret)
    with _explaining(name):
        uri, public = _look_up(name, ask_secret)
        yield Signer.from_priv_key_uri(uri, keys.verifier(public), lambda _: ask_secret(name).decode())


def load_public(name: str, ask_secret: AskSecret | None = None) -> bytes:
    """Some tokens show even a public key only after a login."""
    if not is_held_elsewhere(name):
        return keys.parse_public(_content(name), name)
    with _explaining(name):
        return _look_up(name, ask_secret)[1]


def is_held_elsewhere(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in EXTRAS


def _content(name: str) -> bytes:
    if not name.startswith("env:"):
        return files.read(Path(name), MAX_TEXT_BYTES)
    if not (text := os.environ.get(variable := name.removeprefix("env:"))):
        raise InputError(f"{name}: the variable {variable} is not set", "Set it to the text of the key's file.")
    return os.fsencode(text.replace("\\n", "\n"))  # some CI services store a secret as one line


def _look_up(name: str, ask_secret: AskSecret | None) -> tuple[str, bytes]:
    """The key's full address, and its public half."""
    parts, rest = urlsplit(name), name.partition(":")[2]
    match parts.scheme:
        case "hsm":
            label = parse_qs(parts.query).get("label", [None])[0]
            ask_pin = (lambda _: ask_secret(name).decode()) if ask_secret else None
            uri, key = HSMSigner.import_(int(parts.path) if parts.path else None, label, ask_pin)
        case "awskms":
            uri, key = AWSSigner.import_(rest)
        case "gcpkms":
            uri, key = GCPSigner.import_(rest)
        case "azurekms":
            uri, key = _from_azure(name)
        case _:
            uri, key = VaultSigner.import_(rest)
    public = key.keyval["public"]
    return uri, bytes.fromhex(public) if key.keytype == "ed25519" else keys.parse_public(public.encode(), name)


def _from_azure(name: str) -> tuple[str, SSlibKey]:
    """The library asks only the public cloud, and only for a key's newest version. It must not take another key."""
    if not (parts := AZURE_KEY.fullmatch(name)):
        raise InputError(
            f"{name}: expected azurekms://VAULT.vault.azure.net/keys/NAME, perhaps with /VERSION",
            "Managed HSMs and Azure's national clouds cannot be used.",
        )
    uri, key = AzureSigner.import_(parts["vault"], parts["key"])
    if parts["version"] and not uri.lower().endswith(parts["version"].lower()):
        raise InputError(f"{name}: only a key's newest version can be used, which is {uri}", "Trust that one.")
    return uri, key


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Each service's library has errors of its own, with no common base."""
    try:
        yield
    except UnsupportedLibraryError as error:
        raise BlockedError(f"{name}: {error}", f"pip install '{EXTRAS[name.partition(':')[0]]}'") from None
    except NpusealError:
        raise
    except Exception as error:  # noqa: BLE001
        hint = "Check the key's address, the PIN or credentials, and for a token, PYKCS11LIB."
        raise InputError(f"{name}: {str(error) or type(error).__name__}", hint) from None
