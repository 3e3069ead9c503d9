"""A plain tar with exactly one encoding for a given list of files, so that no byte can hide in it."""

import re
import tarfile
from collections.abc import Iterator, Mapping

from npuseal.errors import InputError, RefusedError, require_uncompressed
from npuseal.schema import Bytes

BLOCK = 512
END = bytes(2 * BLOCK)
MAX_MEMBERS = 1000
MEMBER_NAME = re.compile(r"(?=.{1,100}$)\w[\w.+-]*(/\w[\w.+-]*)?", re.ASCII)
ALTERED = "The file was changed after it was sealed. Build it again, or get a fresh copy."


def mode_of(name: str) -> int:
    return 0o555 if name.startswith(("bin/", "lib/")) else 0o444


def pack(members: Mapping[str, Bytes]) -> Iterator[Bytes]:
    for name, content in members.items():
        yield from (_header(name, len(content)), content, bytes(-len(content) % BLOCK))
    yield END


def unpack(data: Bytes, source: str) -> dict[str, memoryview]:
    """Views into `data`, in its order. Each header is encoded again, and must come out the same."""
    view = memoryview(data)
    require_uncompressed(view, source, "a bundle")
    if bytes(view[:14]) != b"manifest.json\0" and bytes(view[257:262]) != b"ustar":
        raise InputError(
            f"{source}: expected a bundle, found a file that is no tar", "`scons` writes bundles to dist/."
        )
    members: dict[str, memoryview] = {}
    offset = 0
    while (header := bytes(view[offset : offset + BLOCK])) != END[:BLOCK]:
        name = header[:100].rstrip(b"\0").decode(errors="replace")
        size = int(digits[0], 8) if (digits := re.match(rb"[0-7]{11}", header[124:])) else 0
        start, end = offset + BLOCK, offset + BLOCK + size
        if end + -size % BLOCK > len(view):
            raise RefusedError(f"{source}: it is cut short, at {len(view):,} bytes", ALTERED)
        if not MEMBER_NAME.fullmatch(name) or header != _header(name, size):
            raise RefusedError(f"{source}: the tar header at byte {offset:,} is not as npuseal writes it", ALTERED)
        if name in members or len(members) == MAX_MEMBERS:
            raise RefusedError(f"{source}: it holds {name} twice, or over {MAX_MEMBERS} files", ALTERED)
        members[name], offset = view[start:end], end + -size % BLOCK
        if any(view[end:offset]):
            raise RefusedError(f"{source}: the padding after {name} is not zero", ALTERED)
    if view[offset:] != END:
        found = f"expected {len(END):,} zero bytes after the last file, found {len(view) - offset:,} bytes"
        raise RefusedError(f"{source}: {found} that differ from that", ALTERED)
    return members


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mode = size, mode_of(name)
    header = bytearray(member.tobuf(tarfile.USTAR_FORMAT))
    # Python's releases differ in how they write the unused device numbers.
    header[329:345] = bytes(16)
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header)
