"""The regular files of a TAR or a ZIP, one after another."""

import os
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from npuseal.schema import Bytes
from npuseal.sdk.names import Names
from npuseal.sdk.stream import CHUNK, Stream, UnsoundError

BLOCK = tarfile.BLOCKSIZE
MAX_EXTENDED_HEADER = 1 << 20
MAX_ZIP_DIRECTORY = 16 << 20
LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
PAX_RECORD = re.compile(rb"(\d{1,7}) ([^=]+)=")
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError, OverflowError)


class Member(NamedTuple):
    name: str
    chunks: Iterator[Bytes]  # to be used up before the next member is asked for
    packed_size: int
    unread: str = ""  # the compression, if it is one that cannot be read


def tar_members(stream: Stream, names: Names) -> Iterator[Member]:
    """`tarfile` only decodes the headers: it would hold one of any size in memory, and stop quietly at a bad one."""
    while header := _tar_header(stream, names.archive):
        name = header.name.removeprefix("./")
        if header.isreg() and not header.issparse():
            names.add(name)
            yield Member(name, _exactly(stream, header.size, names.archive), header.size)
            stream.read(-header.size % BLOCK)
        elif header.size or not (header.isdir() or header.issym() or header.islnk()):
            kind = "a device or a pipe" if header.isdev() else "neither a plain file, a folder nor a link"
            raise UnsoundError(names.archive, f"{name!r:.200} is {kind}")
        elif header.isdir():
            if header.name not in {".", "./"}:
                names.add(name.removesuffix("/"))
        elif header.issym():
            names.add(name, link=header.linkname)
        else:
            names.check(target := header.linkname.removeprefix("./"))
            names.add(name, link=names.links.get(target))  # a hard link to a symbolic one is another, in a new place
    if any(bytes(chunk).strip(b"\0") for chunk in stream):
        raise UnsoundError(names.archive, "data follows the end of the TAR")


def _tar_header(stream: Stream, path: str) -> tarfile.TarInfo | None:
    fields: dict[str, str] = {}
    while (block := b"".join(_exactly(stream, BLOCK, path))).strip(b"\0"):
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if header.type not in {*LONG_FIELDS, tarfile.XHDTYPE, tarfile.XGLTYPE}:
                header.name, header.linkname = fields.get("path", header.name), fields.get("linkpath", header.linkname)
                header.size = int(fields.get("size", header.size))
                if header.size >= 0:
                    return header
            fields |= _extension(header, stream)
        except (tarfile.HeaderError, ValueError) as error:
            raise UnsoundError(path, f"a TAR header is malformed: {error}") from None
    return None


def _extension(header: tarfile.TarInfo, stream: Stream) -> dict[str, str]:
    """What a GNU or pax header says of the next member's name, link and size."""
    if not 0 <= header.size <= MAX_EXTENDED_HEADER:
        raise ValueError(f"expected a size from 0 to {MAX_EXTENDED_HEADER:,}, found {header.size:,}")
    data = stream.read(header.size + -header.size % BLOCK)[: header.size]
    if header.type in LONG_FIELDS:
        return {LONG_FIELDS[header.type]: data.rstrip(b"\0").decode(errors="surrogateescape")}
    fields, start = {}, 0
    while start < len(data):
        record = PAX_RECORD.match(data, start)
        if not record or not record.end() < (start := start + int(record[1])) <= len(data):
            raise ValueError("a pax record has the wrong length")
        if record[2].startswith(b"GNU.sparse"):
            raise ValueError("it describes a sparse file")
        if record[2] in {b"path", b"linkpath", b"size"}:
            fields[record[2].decode()] = data[record.end() : start - 1].decode(errors="surrogateescape")
    if fields and header.type == tarfile.XGLTYPE:
        raise ValueError("it gives every member one name, link or size")
    return fields


def _exactly(stream: Stream, size: int, path: str) -> Iterator[Bytes]:
    for piece in stream.take(size):
        size -= len(piece)
        yield piece
    if size:
        raise UnsoundError(path, "the TAR is cut short")


class _Bounded:
    """`zipfile` reads the directory in one call, whatever size the file claims for it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.tell, self.seekable = file, file.tell, file.seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_SET and not 0 <= offset < 1 << 43:
            raise zipfile.BadZipFile("an offset lies outside the file")
        return self.file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if size > MAX_ZIP_DIRECTORY:
            raise zipfile.BadZipFile(f"its directory is over the limit of {MAX_ZIP_DIRECTORY:,} bytes")
        return self.file.read(size)


def zip_members(file: IO[bytes], names: Names) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(_Bounded(file))
    except ZIP_ERRORS as error:
        raise UnsoundError(names.archive, f"the ZIP is malformed: {error}") from None
    for entry in archive.infolist():
        name = entry.orig_filename  # `filename` is cut at a NUL
        names.add(name.removesuffix("/"))
        if entry.flag_bits & 0x41:
            raise UnsoundError(names.archive, f"{name!r:.200} is encrypted")
        if stat.S_IFMT(entry.external_attr >> 16) not in {0, stat.S_IFREG, stat.S_IFDIR}:
            raise UnsoundError(names.archive, f"{name!r:.200} is a symbolic link or a special file")
    if sum(entry.compress_size for entry in archive.infolist()) > file.seek(0, os.SEEK_END):
        raise UnsoundError(names.archive, "its members overlap, as in an archive bomb")
    for entry in archive.infolist():
        if entry.compress_type not in {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:  # zipfile puts no bound on the others
            yield Member(entry.orig_filename, iter(()), 0, unread=f"ZIP method {entry.compress_type}")
        elif not entry.is_dir():
            yield Member(entry.orig_filename, _unzip(archive, entry, names.archive), entry.compress_size)


def _unzip(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: str) -> Iterator[bytes]:
    try:
        with archive.open(entry) as member:
            while chunk := member.read(CHUNK):
                yield chunk
    except ZIP_ERRORS as error:
        raise UnsoundError(path, f"the ZIP member {entry.filename!r:.200} is malformed: {error}") from None
