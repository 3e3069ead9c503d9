"""An SCons cache whose entries prove themselves. SCons's own restores an altered file without a word."""

import hashlib
import sys
from pathlib import Path
from typing import Any

from SCons import Action
from SCons.CacheDir import CacheDir

from npuseal import files
from npuseal.errors import InputError

MAGIC = b"npuseal cache 1\n"
EXECUTABLE, PLAIN = b"x", b"-"


class CheckedCache(CacheDir):  # type: ignore[misc]
    """An entry is MAGIC, a SHA-256, a mode and the file. The hash covers the entry's name, so none can be moved."""

    def __init__(self, path: str) -> None:
        super().__init__(None)  # SCons's own set-up would fail in a folder that can only be read
        self.path = path

    def retrieve(self, node: Any) -> bool:  # noqa: ANN401
        if not (self.is_enabled() and Action.execute_actions and (entry := self._entry(node)).exists()):
            return False
        try:
            data = memoryview(files.read(entry))
        except InputError as error:
            return _warn(error.message)
        body = data[len(MAGIC) + 32 :]
        if data[: len(MAGIC) + 32] != _header(entry, body):
            return _warn(f"the cache entry {entry} was altered, so {node} is built again")
        files.write(Path(node.abspath), body[1:], 0o755 if body[:1] == EXECUTABLE else 0o644)
        sys.stdout.write(f"cached  {node}\n")
        return True

    def push(self, node: Any) -> None:  # noqa: ANN401
        if node.nocache or self.is_readonly() or not self.is_enabled():
            return
        path, entry = Path(node.abspath), self._entry(node)
        body = (EXECUTABLE if path.stat().st_mode & 0o100 else PLAIN) + files.read(path)
        try:
            files.write(entry, [_header(entry, body), body])
        except InputError as error:
            _warn(error.message)

    def get_cachedir_csig(self, _node: object) -> None:
        """SCons would hash the entry in place of the file."""

    def _entry(self, node: Any) -> Path:  # noqa: ANN401
        """By the step's own signature, which is of the very bytes that it read."""
        name = hashlib.sha256(node.attributes.cache_key().encode()).hexdigest()
        return Path(self.path, name[:2], name)


def _header(entry: Path, body: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(entry.name.encode())
    digest.update(body)
    return MAGIC + digest.digest()


def _warn(message: str) -> bool:
    sys.stderr.write(f"npuseal: warning: {message}\n")
    return False
