"""Every error that npuseal raises, grouped by what the caller can do about it."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class NpusealError(Exception):
    """The base of every error that npuseal raises: what is wrong, and apart from it, what to do next.

    Attributes:
        message: What is wrong.
        hint: What to do next. It may be empty.
        exit_status: What a command exits with: 1, 2 or 3, by the subclass.
        verdict: What `--json` calls it: `refused`, `error` or `blocked`.

    """

    exit_status: int
    verdict: str

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}".rstrip()


class RefusedError(NpusealError):
    """A check ran, and what it looked at must not be used."""

    exit_status = 1
    verdict = "refused"


class InputError(NpusealError):
    """Wrong usage or unreadable input: correct it and ask again."""

    exit_status = 2
    verdict = "error"


class BlockedError(NpusealError):
    """Nothing is wrong with the request, but something that it needs is not to be had here."""

    exit_status = 3
    verdict = "blocked"


FAILURES = (NpusealError, OSError, MemoryError)  # those that a user is told of, with no traceback


def to_npuseal_error(failure: Exception) -> NpusealError:
    if isinstance(failure, MemoryError):
        hint = "A build needs about 250 bytes for each value of its largest tensor. Use a smaller input, or a lower -j."
        return BlockedError(f"this machine has too little memory. {failure}".strip(), hint)
    return failure if isinstance(failure, NpusealError) else InputError(str(failure))


def require_extra(extra: str, what: str, *modules: str) -> None:
    if missing := " and ".join(name for name in modules if find_spec(name) is None):
        found = f"{what} need the Python package {missing}, which npuseal does not install by default"
        raise BlockedError(found, f"Install the extra: pip install 'npuseal[{extra}]'")


def require_uncompressed(data: bytes | memoryview, source: str, expected: str) -> None:
    for magic, tool in {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}.items():
        if data[: len(magic)] == magic:
            found = f"expected {expected}, found a file that is compressed with {tool}"
            raise InputError(f"{source}: {found}", f"Unpack it with `{tool} -d`.")


def unknown(kind: str, name: str, valid: Iterable[str]) -> InputError:
    choices = sorted(valid)
    guess = "".join(f"Did you mean {match}? " for match in get_close_matches(name, choices, n=1))
    return InputError(f"unknown {kind} {name!r}", f"{guess}Choose from: {', '.join(choices) or '(none)'}.")
