"""Bytes that are read once, in bounded pieces, and hashed on the way."""

import bz2
import hashlib
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator

from npuseal.errors import RefusedError
from npuseal.schema import Bytes
from npuseal.sdk.review import Checksum

CHUNK = 1 << 18
MAX_XZ_MEMORY = 80 << 20  # `xz -9` needs 65 MiB


class UnsoundError(RefusedError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(
            f"archive integrity: {path or 'the package'}: {problem}",
            "Nothing in the package was run. Do not unpack it; fetch it again, or ask the vendor for a sound one.",
        )


class Stream:
    def __init__(self, chunks: Iterable[Bytes]) -> None:
        self._chunks, self._held, self._hash = iter(chunks), memoryview(b""), hashlib.sha256()
        self.size = 0  # so far

    def __iter__(self) -> Iterator[memoryview]:
        return self.take(1 << 63)

    def take(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, or as many as there are."""
        while size and (self._held or self._pull()):
            piece, self._held = self._held[:size], self._held[size:]
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        return b"".join(self.take(size))

    def peek(self, size: int) -> bytes:
        while len(self._held) < size and self._pull():
            pass
        return bytes(self._held[:size])

    def finish(self) -> Checksum:
        for _ in self:
            pass
        return Checksum(size=self.size, sha256=self._hash.hexdigest())

    def _pull(self) -> bool:
        if (chunk := next(self._chunks, None)) is None:
            return False
        self._hash.update(chunk)
        self.size += len(chunk)
        self._held = memoryview(bytes(self._held) + chunk if self._held else chunk)
        return True


class _Gzip:
    """zlib, with the interface that bz2 and lzma share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=31)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: Bytes, max_length: int) -> bytes:
        plain = self._zlib.decompress(self._zlib.unconsumed_tail or data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = not self._zlib.unconsumed_tail and len(plain) < max_length
        return plain


DECOMPRESSORS: dict[str, Callable[[], _Gzip | bz2.BZ2Decompressor | lzma.LZMADecompressor]] = {
    "gzip": _Gzip,
    "bzip2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=MAX_XZ_MEMORY),
}


def decompress(kind: str, packed: Stream, path: str) -> Iterator[bytes]:
    """Unlike the standard readers, this limits xz's memory and lets no trailing data pass."""
    chunks, rest = iter(packed), b""
    while True:
        while not (rest := rest.lstrip(b"\0")):  # padding, between streams or after them
            if (following := next(chunks, None)) is None:
                return
            rest = bytes(following)
        engine = DECOMPRESSORS[kind]()
        while not engine.eof:
            data = (rest or next(chunks, None)) if engine.needs_input else b""
            if data is None:
                raise UnsoundError(path, f"its {kind} data is cut short")
            try:
                plain, rest = engine.decompress(data, CHUNK), b""
            except (zlib.error, lzma.LZMAError, OSError) as error:
                raise UnsoundError(path, f"its {kind} data cannot be read: {error}") from None
            yield plain
        rest = engine.unused_data
