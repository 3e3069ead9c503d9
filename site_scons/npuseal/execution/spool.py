"""Frames in a nameless temporary file, so that a stream's length costs no memory."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from npuseal.schema import Bytes

CHUNK_BYTES = 1 << 20


def frames_in_chunk(frame_bytes: int) -> int:
    return max(CHUNK_BYTES // frame_bytes, 1)


class Spool:
    def __init__(self, chunks: Iterable[Bytes] = ()) -> None:
        self._file, self.size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for chunk in chunks:
            self.append(chunk)

    def append(self, chunk: Bytes) -> None:
        self.size += self._file.write(chunk)
        self._file.flush()

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        return (os.pread(self._file.fileno(), size, start) for start in range(0, self.size, size))

    def whole(self) -> memoryview:
        """For what cannot be done in chunks. The system can page it out."""
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b"")
