"""Stream through archives inside archives, refusing what is unsound. Every other file goes to a visitor.

Unsound are: a name that is absolute, odd or given twice; in a ZIP, encryption, links and a wrong CRC; in a TAR, special
or sparse files, data after the end and links that escape; and in an image, a wrong digest or a missing blob.
"""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from npuseal.errors import InputError
from npuseal.schema import Bytes
from npuseal.sdk.image import Blob, OciImage
from npuseal.sdk.inventory import Archive
from npuseal.sdk.members import BLOCK, Member, tar_members, zip_members
from npuseal.sdk.names import Names
from npuseal.sdk.review import Checksum, inside
from npuseal.sdk.stream import CHUNK, DECOMPRESSORS, Stream, UnsoundError, decompress

MAX_DEPTH = 12  # each archive and each compression is a level
MAX_RATIO = 200  # for each compressed stream, and for the package as a whole
GRACE_BYTES = 64 << 20  # below this, any ratio is harmless
MAX_WORK_BYTES = 256 << 30
MEMBER_COST = 4096  # so that a flood of empty files is a bomb too
MAX_RECORDS = 20_000  # of each kind
MAX_DOCUMENT_BYTES = 1 << 20
MAX_DOCUMENTS_BYTES = 16 << 20  # of one archive
EMPTY_TAR_BYTES = 10240
FORMATS = re.compile(
    rb"(?P<tar>.{257}ustar(\x0000|  \x00))|(?P<zip>PK\x03\x04|PK\x05\x06)"
    rb"|(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<lz4>\x04\x22\x4d\x18)|(?P<lzip>LZIP\x01)"
    rb"|(?P<rar>Rar!\x1a\x07)|(?P<sevenzip>7z\xbc\xaf\x27\x1c)",
    re.DOTALL,
)
IMAGE_MEMBER = re.compile(r"blobs/sha256/[^/]+|[^/]+/layer\.tar|[^/]+")

Visitor = Callable[[str, Stream], None]
Progress = Callable[[int, int], None]  # the place in the package's file, and the bytes seen at all levels


class Seen(NamedTuple):
    checksum: Checksum
    plain_sha256: str | None
    absolute_link: str | None = None


@dataclass
class Walk:
    file: IO[bytes]
    visit: Visitor
    progress: Progress
    archives: dict[str, Archive] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # the format of each
    consumed: int = 0
    work: int = 0

    def package(self) -> Checksum:
        seen = self.enter("", Stream(self._own_chunks()), depth=0)
        _refuse_link("", seen)
        return seen.checksum

    def enter(self, path: str, stream: Stream, depth: int) -> Seen:
        found = FORMATS.match(stream.peek(BLOCK))
        kind = found.lastgroup if found else None
        if kind is None:
            self.visit(path, stream)
            checksum = stream.finish()
            return Seen(checksum, checksum.sha256)
        if depth >= MAX_DEPTH:
            raise UnsoundError(path, f"it is nested over {MAX_DEPTH} levels deep")
        if max(len(self.archives), len(self.unread)) >= MAX_RECORDS:
            raise UnsoundError("", f"it holds over {MAX_RECORDS:,} archives")
        if kind in DECOMPRESSORS:
            chunks = self._metered(path, decompress(kind, stream, path), lambda: stream.size)
            plain, checksum = self.enter(path, Stream(chunks), depth + 1), stream.finish()
            if inner := self.archives.get(path):
                self.archives[path] = Archive(format=f"{inner.format}+{kind}", **checksum.model_dump())
            return Seen(checksum, plain.checksum.sha256, plain.absolute_link)
        if kind == "tar":
            return self._tar(path, stream, depth)
        if kind == "zip":
            return self._zip(path, stream, depth)
        self.unread[path] = kind.replace("sevenzip", "7z")
        return Seen(stream.finish(), None)

    def _tar(self, path: str, stream: Stream, depth: int) -> Seen:
        names = Names(path)
        kind = self._members(tar_members(stream, names), names, depth) or "tar"
        return self._record(path, kind, stream.finish(), names.check_links())

    def _zip(self, path: str, stream: Stream, depth: int) -> Seen:
        """A ZIP's directory is at its end, so one that is not the package's own file is spooled."""
        names = Names(path)
        with tempfile.TemporaryFile() as spool:
            if depth:
                spool.writelines(stream)
            checksum = stream.finish()
            kind = self._members(zip_members(spool if depth else self.file, names), names, depth)
        is_wheel = any(name.endswith(".dist-info/WHEEL") for name in names.seen)
        return self._record(path, kind or ("wheel" if is_wheel else "zip"), checksum)

    def _record(self, path: str, kind: str, checksum: Checksum, absolute_link: str | None = None) -> Seen:
        self.archives[path] = Archive(format=kind, **checksum.model_dump())
        return Seen(checksum, checksum.sha256, absolute_link)

    def _members(self, members: Iterable[Member], names: Names, depth: int) -> str | None:
        """Returns the kind of image that they make up, if any."""
        blobs: dict[str, Blob] = {}
        linked: dict[str, Seen] = {}
        room = MAX_DOCUMENTS_BYTES
        for member in members:
            path = inside(names.archive, member.name)
            self._charge(path, MEMBER_COST)
            if member.unread:
                self.unread[path] = member.unread
                continue
            stream = Stream(self._metered(path, member.chunks, functools.partial(int, member.packed_size)))
            of_image = IMAGE_MEMBER.fullmatch(member.name) and len(blobs) < MAX_RECORDS
            is_json = of_image and stream.peek(BLOCK).lstrip().startswith((b"{", b"["))
            text = stream.peek(MAX_DOCUMENT_BYTES)[:room] if is_json else b""
            room -= len(text)
            seen = self.enter(path, stream, depth + 1)
            if of_image:
                blobs[member.name] = Blob(seen.checksum, seen.plain_sha256, text)
            if seen.absolute_link:
                linked[member.name] = seen
        image = OciImage(names.archive, blobs, names.resolve)
        layers = image.layers() if image.kind else set()
        for name in sorted(linked.keys() - layers):
            _refuse_link(inside(names.archive, name), linked[name])
        for name in layers:
            path = inside(names.archive, name)
            if path not in self.archives and not blobs[name].text and blobs[name].checksum.size > EMPTY_TAR_BYTES:
                self.unread.setdefault(path, "an unknown format")
        return image.kind

    def _own_chunks(self) -> Iterator[bytes]:
        while chunk := self.file.read(CHUNK):
            self.consumed += len(chunk)
            self._charge("", len(chunk))
            yield chunk

    def _metered(self, path: str, chunks: Iterable[Bytes], packed_size: Callable[[], int]) -> Iterator[Bytes]:
        size = 0
        for chunk in chunks:
            size += len(chunk)
            if size > GRACE_BYTES + MAX_RATIO * packed_size():
                raise UnsoundError(path, f"an archive bomb: it unpacks to over {MAX_RATIO} times its size")
            self._charge(path, len(chunk))
            yield chunk

    def _charge(self, path: str, size: int) -> None:
        self.work += size
        if self.work > min(MAX_WORK_BYTES, 2 * GRACE_BYTES + MAX_RATIO * self.consumed):
            raise UnsoundError(path, f"an archive bomb: {self.consumed:,} bytes have unpacked to {self.work:,}")
        self.progress(self.file.tell(), self.work)


def _refuse_link(path: str, seen: Seen) -> None:
    if seen.absolute_link:
        raise UnsoundError(path, f"the link {seen.absolute_link!r:.200} is absolute, and this is no image's layer")


def walk(archive: Path, visit: Visitor, progress: Progress) -> tuple[Checksum, Walk]:
    if not archive.is_file():
        raise InputError(f"{archive}: expected a file, found {'none' if not archive.exists() else 'something else'}")
    with archive.open("rb") as file:
        before = os.fstat(file.fileno())
        state = Walk(file, visit, progress)
        checksum = state.package()
        if os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:  # a ZIP is read twice
            raise InputError(f"{archive}: it changed while it was read", "Wait until it is whole.")
    if "" not in state.archives and "" not in state.unread:
        raise InputError(f"{archive}: expected a ZIP, a wheel, a TAR or a saved image, found none of them")
    return checksum, state
