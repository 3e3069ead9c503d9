"""Files that hold another image: compressed ones, and Android's sparse ones. disk.py adds partitions."""

import bz2
import gzip
import lzma
import os
import shutil
import struct
import tempfile
import weakref
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import IO, Self, cast

from npuseal.errors import InputError, RefusedError
from npuseal.images.imagefile import CHUNK, REBUILD, Completed, ImageFile, replacing, run, said
from npuseal.images.tree import Changes, Entry, Image, Tree

MAX_BYTES = 128 << 30  # unwrapped
SPARSE_MAGIC = b"\x3a\xff\x26\xed"
GZIP, BZIP2, XZ = b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0"
# The tool and its options, where Python has no module. A kernel reads only lz4's legacy format.
COMPRESSIONS = {
    **dict.fromkeys((GZIP, BZIP2, XZ), ()),
    b"\x28\xb5\x2f\xfd": ("zstd", "-10"),
    b"\x04\x22\x4d\x18": ("lz4", "-9"),
    b"\x02\x21\x4c\x18": ("lz4", "-9", "-l"),
}

Opener = Callable[[Path, Path], Image]  # takes a file, and what messages call it


class UnknownFormatError(InputError):
    """The file is not of a format that can be used."""


class Wrapper(Image):
    """The inner image is unwrapped into the temporary folder, changed there, and wrapped again."""

    def __init__(self, path: Path, shown: Path, open_inner: Opener) -> None:
        self.path, self.shown, self.open_inner = path, shown, open_inner
        self.file = ImageFile(path, shown)

    @abstractmethod
    def unwrap(self, inner: Path) -> None: ...

    @abstractmethod
    def wrap(self, inner: Path, outer: Path) -> None: ...

    def like(self, path: Path) -> Self:
        return type(self)(path, self.shown, self.open_inner)

    @cached_property
    def unwrapped(self) -> Path:
        weakref.finalize(self, shutil.rmtree, folder := tempfile.mkdtemp(prefix="npuseal-"), ignore_errors=True)
        try:
            self.unwrap(inner := Path(folder, "image"))
        except OSError as error:
            hint = "That takes room in the temporary folder (TMPDIR)."
            raise InputError(f"{self.shown} cannot be unpacked: {error.strerror or error}", hint) from None
        return inner

    @cached_property
    def inner(self) -> Image:
        return self.open_inner(self.unwrapped, self.shown)

    @property
    def lacks_verity(self) -> bool:
        return self.inner.lacks_verity

    def entry(self, path: str) -> Entry | None:
        return self.inner.entry(path)

    def names(self, folder: str) -> list[str]:
        return self.inner.names(folder)

    def read(self, file: str) -> bytes:
        return self.inner.read(file)

    def label(self, path: str) -> str | None:
        return self.inner.label(path)

    def facts(self) -> dict[str, str]:
        return self.inner.facts()

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:
        try:
            with replacing(self.path) as copy:
                self.inner.commit(prefix, changes, accept)
                self.wrap(self.unwrapped, copy)
                self._read_back(copy)
        except BaseException:
            for name in ("inner", "unwrapped"):  # they may be ahead of the file
                vars(self).pop(name, None)
            raise
        self.file = ImageFile(self.path, self.shown)

    def _read_back(self, copy: Path) -> None:
        again = self.like(copy)  # its unwrapped file lasts as long as it does
        if not _are_equal(self.unwrapped, again.unwrapped):
            raise RefusedError(f"{self.shown} does not read back as it was written", "Is the disk full?")


class Compressed(Wrapper):
    def unwrap(self, inner: Path) -> None:
        if options := COMPRESSIONS[self._magic]:
            result = run(
                options[0], "-dqfc", "--sparse", self.file.argument, image=self.file, stdout=inner, limit=MAX_BYTES
            )
            if result.returncode:
                raise RefusedError(f"{self.shown} cannot be unpacked: {said(result)}", REBUILD)
            return
        try:
            with Path(self.file.argument).open("rb") as raw, self._codec(raw, "rb") as source, inner.open("wb") as out:
                for chunk in _chunks(source):
                    out.write(chunk) if chunk.strip(b"\0") else out.seek(len(chunk), os.SEEK_CUR)
                    if out.tell() > MAX_BYTES:
                        break
                size = out.truncate()
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
            raise RefusedError(f"{self.shown} is damaged or cut short: {error}", REBUILD) from None
        if size > MAX_BYTES:
            raise RefusedError(f"{self.shown}: it unpacks to over the limit of {MAX_BYTES:,} bytes")

    def wrap(self, inner: Path, outer: Path) -> None:
        if options := COMPRESSIONS[self._magic]:
            _require_written(self.shown, run(options[0], *options[1:], "-qc", inner, stdout=outer))
            return
        with inner.open("rb") as source, outer.open("wb") as raw, self._codec(raw, "wb") as out:
            shutil.copyfileobj(source, out, CHUNK)

    @property
    def _magic(self) -> bytes:
        return next(filter(self.file.read(0, 8).startswith, COMPRESSIONS))

    def _codec(self, raw: IO[bytes], mode: str) -> IO[bytes]:
        if self._magic == XZ:  # a kernel knows only some of xz's checks, so the old one is kept
            return lzma.LZMAFile(raw, mode, check=self.file.read(7, 1)[0] if mode == "wb" else -1)
        codec = gzip.GzipFile("", mode, 6, raw, mtime=0) if self._magic == GZIP else bz2.BZ2File(raw, mode)  # type: ignore[call-overload]
        return cast("IO[bytes]", codec)


class Sparse(Wrapper):
    """Blocks that the old file left undefined are written as zeros: the reverse would not be safe."""

    def unwrap(self, inner: Path) -> None:
        result = run("simg2img", self.file.argument, inner, image=self.file, limit=MAX_BYTES)
        if result.returncode:
            raise RefusedError(f"{self.shown} cannot be unpacked: {said(result)}", REBUILD)

    def wrap(self, inner: Path, outer: Path) -> None:
        (block,) = struct.unpack("<I", self.file.read(12, 4))
        _require_written(self.shown, run("img2simg", inner, outer, str(block)))


def _require_written(shown: Path, result: Completed) -> None:
    if result.returncode:
        raise InputError(f"{shown}: cannot be written: {said(result)}", "Is the disk full?")


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK), b"")


def _are_equal(one: Path, other: Path) -> bool:
    """But for zeros at the end, with which a partition is filled up."""
    with one.open("rb") as first, other.open("rb") as second:
        pairs = zip_longest(_chunks(first), _chunks(second), fillvalue=b"")
        return all(a == b or a.ljust(CHUNK, b"\0") == b.ljust(CHUNK, b"\0") for a, b in pairs)
