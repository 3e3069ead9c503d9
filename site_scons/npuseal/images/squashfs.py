"""A squashfs image, unpacked into a pseudo file and packed from one, which keeps owners and devices without root."""

import functools
import hashlib
import mmap
import os
import posixpath
import re
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from npuseal.errors import InputError, RefusedError
from npuseal.images import verity as hash_tree
from npuseal.images.imagefile import REBUILD, TIME, ImageFile, replacing, run, said
from npuseal.images.tree import (
    Change,
    Changes,
    Entry,
    Image,
    NewFile,
    NewLink,
    Removal,
    Tree,
    is_within,
    require_written,
    with_folders,
)
from npuseal.schema import Bytes

# Magic, time, block size, compressor, major version, bytes used.
SUPERBLOCK = struct.Struct("<4s4xII4xH6xH10xQ")
COMPRESSORS = {1: "gzip", 3: "lzo", 4: "xz", 5: "lz4", 6: "zstd"}
DATA_MARK = b"#\n# START OF DATA - DO NOT MODIFY\n#\n"
# Only these kinds of definition are ever passed on: others make mksquashfs run a command or read the host.
NAME = rb"((?:\\.|[^\\ \n])+)"
DEFINITION = re.compile(NAME + rb" (?:L " + NAME + rb"|([DRSBCI]) (\d+ ([0-7]+) \d+ \d+) ?)", re.DOTALL)
DETAIL = re.compile(rb"(\d+) (\d+) [01]|-?\d+ \d+|[sf]|")
XATTR = re.compile(NAME + rb" x ((?-s:.*))\n", re.DOTALL)
LABEL = re.compile(rb"security\.selinux=(?:0t)?(.*?)(?:\\000)?")
LISTED = re.compile(rb"\S{10} \d+/\d+ +(-?\d+)(?:, *\d+)? \d+-\d\d-\d\d \d\d:\d\d \.")


@dataclass(eq=False)
class Inode:
    """An inode. Hard links share one."""

    kind: bytes
    status: bytes  # time, mode, owner and group
    detail: bytes = b""  # a link's target, a device's numbers, or the kind of a pipe or socket
    content: Bytes = b""
    xattrs: list[bytes] = field(default_factory=list)

    @property
    def entry(self) -> Entry:
        mode = int(self.status.split()[1], 8)
        if self.kind == b"S":
            return Entry("link", mode, os.fsdecode(self.detail))
        return Entry("file" if self.kind == b"R" else "folder" if self.kind == b"D" else "other", mode)


class Squashfs(Image):
    def __init__(self, path: Path, *, verity: bool = False, shown: Path | None = None) -> None:
        self.path, self._wants_verity, self._shown = path, verity, shown or path
        self._open()

    def _open(self) -> None:
        self._file = file = ImageFile(self.path, self._shown)
        header = file.read(0, SUPERBLOCK.size).ljust(SUPERBLOCK.size, b"\0")
        magic, time, block, compressor, version, used = SUPERBLOCK.unpack(header)
        if (magic, version) != (b"hsqs", 4) or compressor not in COMPRESSORS:
            raise InputError(
                f"{self._shown}: expected squashfs 4 with one of {', '.join(COMPRESSORS.values())}, "
                f"found magic {magic!r}, version {version} and compressor {compressor}",
                REBUILD,
            )
        file.require_size(used)
        self.end = used
        self._options = ("-comp", COMPRESSORS[compressor], "-b", str(block), "-mkfs-time", str(time))
        # Where something other than padding follows the file system.
        starts = [used, *range(used + -used % hash_tree.BLOCK, file.size, hash_tree.BLOCK)]
        self._tail = next((at for at in starts if any(file.read(at, -at % hash_tree.BLOCK or hash_tree.BLOCK))), None)
        has_verity = self._tail is not None and file.read(self._tail, len(hash_tree.MAGIC)) == hash_tree.MAGIC
        self._hash_offset = self._tail if has_verity else None
        self._nodes = functools.cache(functools.partial(_unpack, file))
        self._names: dict[str, list[str]] = {}

    @property
    def lacks_verity(self) -> bool:
        return self._wants_verity and self._hash_offset is None

    def label(self, path: str) -> str | None:
        node = self._nodes().get(path)
        return next(
            (os.fsdecode(found[1]) for found in map(LABEL.fullmatch, node.xattrs if node else ()) if found), None
        )

    def entry(self, path: str) -> Entry | None:
        return node.entry if (node := self._nodes().get(path)) else None

    def names(self, folder: str) -> list[str]:
        if not self._names:
            for parent, name in map(posixpath.split, self._nodes()):
                self._names.setdefault(parent, []).extend([name] if name else [])
        return list(self._names.get(folder, []))

    def read(self, file: str) -> bytes:
        if (node := self._nodes().get(file)) is None:
            raise InputError(f"{self._shown}: expected a file at {file}, found nothing")
        return bytes(node.content)

    def facts(self) -> dict[str, str]:
        if (offset := self._hash_offset) is None:
            return {}
        return {"verity_root_hash": hash_tree.root_hash(self._file, offset), "verity_hash_offset": str(offset)}

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:  # noqa: ARG002
        if self._tail != self._hash_offset:
            raise RefusedError(
                f"{self._shown}: expected padding or a dm-verity superblock after the file system, "
                f"found other data at byte {self._tail}, which repacking would lose",
                "Publish into the image before it is signed or added to.",
            )
        with_verity = bool(self.facts()) or self._wants_verity  # a new tree must not bless altered data
        changes, nodes = with_folders(self, changes), dict(self._nodes())
        for path, change in changes.items():
            if isinstance(change, Removal):
                nodes = {each: node for each, node in nodes.items() if not is_within(each, path)}
            else:
                nodes[path] = _inode_of(change)
        with replacing(self.path) as copy:
            _write_pseudo(pseudo := copy.with_name("pseudo"), nodes, self._shown)
            _pack("-", copy, self._shown, "-pf", pseudo, *self._options)
            pseudo.unlink()
            if with_verity:
                hash_tree.append(copy)
            changed = Squashfs(copy, shown=self._shown)
            require_written(changed, changes)
            expected, found = _summary(nodes), _summary(changed._nodes())
            for path in sorted(expected.keys() | found.keys()):
                if expected.get(path) != found.get(path):
                    raise _cannot_keep(self._shown, path, f"expected {expected.get(path)}, found {found.get(path)}")
            changed.facts()
            accept(changed)
        self._open()
        self._nodes = changed._nodes


def create_squashfs(root_folder: Path, path: Path) -> None:
    """A new image of a folder, in which all belongs to root. Only names, modes and contents decide its bytes."""
    if not root_folder.is_dir():
        raise InputError(f"{root_folder}: expected a folder to make {path} from")
    with replacing(path) as copy:
        # Not -repro-time, which leaves earlier times as they are.
        options = ("-all-root", "-no-xattrs", "-mkfs-time", str(TIME), "-inode-time", str(TIME), "-comp", "gzip")
        _pack(root_folder.resolve(), copy, path, *options)
        for name, node in _unpack(ImageFile(copy, path)).items():
            if node.kind == b"R" and node.content != (root_folder / name[1:]).read_bytes():
                raise RefusedError(f"{name} does not read back from {path} as it is in {root_folder}", "Try again.")


def _inode_of(change: Change) -> Inode:
    xattrs = [b"security.selinux=0t%b\\000" % os.fsencode(change.label)] if change.label else []
    if isinstance(change, NewFile):
        return Inode(b"R", _status(change.mode), content=change.content, xattrs=xattrs)
    if isinstance(change, NewLink):
        return Inode(b"S", _status(0o777), os.fsencode(change.target), xattrs=xattrs)
    return Inode(b"D", _status(0o755), xattrs=xattrs)


def _status(mode: int) -> bytes:
    return f"{TIME} {mode:o} 0 0".encode()


def _pack(source: str | Path, copy: Path, shown: Path, *options: str | Path) -> None:
    result = run("mksquashfs", source, copy, "-noappend", "-exit-on-error", "-quiet", "-no-progress", *options)
    if result.returncode:
        raise InputError(f"{shown}: cannot be written: {said(result)}", "Is the disk full?")


def _unpack(file: ImageFile) -> dict[str, Inode]:
    """Everything in the image. The contents stay in a nameless temporary file."""
    hint = f"{REBUILD} Reading it takes room for its unpacked files in the temporary folder (TMPDIR)."
    listing = run("unsquashfs", "-lln", "-d", ".", file.argument, image=file)
    try:
        with tempfile.TemporaryFile() as stream:
            dump = run("unsquashfs", "-strict-errors", "-pf", "-", file.argument, image=file, stdout=stream)
            if failed := next((result for result in (listing, dump) if result.returncode), None):
                raise RefusedError(f"{file.shown} is damaged or cannot be unpacked: {said(failed)}", hint)
            return _parse(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), listing.stdout)
    except OSError as error:
        raise InputError(f"{file.shown} cannot be unpacked: {error.strerror}", hint) from None
    except ValueError as error:
        raise RefusedError(f"{file.shown} is damaged, or has a name that cannot be read: {error}", REBUILD) from None


def _parse(pseudo: mmap.mmap, listing: bytes) -> dict[str, Inode]:
    """A pseudo file does not escape link targets, so it is read in step with the listing, which has their lengths."""
    nodes: dict[str, Inode] = {}
    extents: list[tuple[Inode, int, int]] = []
    at = listed_at = 0
    while listed_at < len(listing):
        match, listed = DEFINITION.match(pseudo, at), LISTED.match(listing, listed_at)
        if not match or not listed or (match[2] and _path(match[2]) not in nodes):
            raise ValueError(f"expected a definition, found {pseudo[at : at + 80]!r}")
        end = match.end() + int(listed[1]) if match[3] == b"S" else pseudo.find(b"\n", match.end())
        detail, at = pseudo[match.end() : end], end + 1
        node = nodes[_path(match[2])] if match[2] else Inode(match[3], match[4], detail)
        nodes[path := _path(match[1])] = node
        line = os.fsencode(path.rstrip("/")) + (b" -> " + node.detail if node.kind == b"S" else b"") + b"\n"
        numbers = DETAIL.fullmatch(b"" if node.kind == b"S" else detail)
        if not numbers or not listing.startswith(line, listed.end()):
            raise ValueError(f"its two listings disagree about {path!r}")
        listed_at = listed.end() + len(line)
        if match[3] == b"R":
            extents.append((node, int(numbers[2]), int(numbers[1])))
        elif match[3] in {b"B", b"C"}:  # unsquashfs splits the number in the old way, which is wrong past minor 255
            high, low = map(int, detail.split())
            node.detail = b"%d %d" % (high & 0xFFF, low | high >> 4 & 0xFFF00)
        while (xattr := XATTR.match(pseudo, at)) and xattr[1] == match[1]:
            node.xattrs, at = sorted({*node.xattrs, xattr[2]}), xattr.end()
    if pseudo[at : at + len(DATA_MARK)] != DATA_MARK:
        raise ValueError(f"expected the files' data, found {pseudo[at : at + 80]!r}")
    data = memoryview(pseudo)[at + len(DATA_MARK) :]
    for node, offset, size in extents:
        node.detail, node.content = b"", data[offset : offset + size]
        if len(node.content) != size:
            raise ValueError("the files' data is cut short")
    return nodes


def _path(name: bytes) -> str:
    return "/" + os.fsdecode(re.sub(rb"(?s)\\(.)", rb"\1", name)).lstrip("/")


def _write_pseudo(pseudo: Path, nodes: dict[str, Inode], shown: Path) -> None:
    first: dict[Inode, bytes] = {}
    offset = 0
    with pseudo.open("wb") as stream:
        for path, node in sorted(nodes.items()):
            name = re.sub(rb'[\s"\\]', rb"\\\g<0>", os.fsencode(path))  # its leading / keeps #name from being a comment
            if node in first:
                lines = [b"L " + first[node]]
            else:
                first[node] = name
                detail = b"%d %d 1" % (len(node.content), offset) if node.kind == b"R" else node.detail
                offset += len(node.content)
                lines = [b" ".join(filter(None, [node.kind, node.status, detail])), *(b"x " + x for x in node.xattrs)]
            for line in (name + b" " + line for line in lines):
                if b"\n" in line or b"\0" in line or line.endswith(b"\\"):
                    raise _cannot_keep(shown, path, "its name or target has a line break or a final backslash")
                stream.write(line + b"\n")
        stream.writelines([DATA_MARK, *(node.content for node in first)])


def _summary(nodes: dict[str, Inode]) -> dict[str, tuple[object, ...]]:
    first: dict[Inode, str] = {}  # tells which paths are hard links to each other
    return {
        path: (n.kind, n.status, n.detail, n.xattrs, first.setdefault(n, path), hashlib.sha256(n.content).hexdigest())
        for path, n in sorted(nodes.items())
    }


def _cannot_keep(shown: Path, path: str, reason: str) -> RefusedError:
    return RefusedError(
        f"{shown}: repacking cannot keep {path!r}: {reason}",
        "The image is as it was. Publish into the folder that it is built from instead.",
    )
