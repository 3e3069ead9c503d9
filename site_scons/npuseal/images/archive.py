"""A root file system in a tar or cpio archive. The members that stay are copied byte for byte."""

import io
import os
import posixpath
import tarfile
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from dissect.util import cpio

from npuseal.errors import InputError, RefusedError
from npuseal.images.folder import write_changes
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
    require_written,
    with_folders,
)

MAX_MEMBERS = 2_000_000
CPIO_FORMATS = {b"070701": "newc", b"070702": "crc", b"070707": "odc"}
LABEL_KEYS = ("SCHILY.xattr.security.selinux", "RHT.security.selinux")  # tar --xattrs, and tar --selinux


class Archive(Image):
    def __init__(self, path: Path, *, shown: Path | None = None) -> None:
        self.path, self._shown = path, shown or path
        self._open()

    @abstractmethod
    def _reader(self, stream: IO[bytes]) -> tarfile.TarFile: ...

    @abstractmethod
    def _holder(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        """Among hard links, the one that has the content."""

    @abstractmethod
    def _is_end(self, rest: bytes) -> bool:
        """Whether this is the mark that ends an archive, and nothing more."""

    @abstractmethod
    def _append(self, stream: IO[bytes], changes: Changes, scratch: Path) -> None:
        """Write new members, and that mark."""

    def _open(self) -> None:
        self._file = ImageFile(self.path, self._shown)
        try:
            self._tar = self._reader(io.BufferedReader(io.FileIO(self._file.argument)))
            self._all = list(islice(self._tar, MAX_MEMBERS + 1))
        except Exception as error:  # noqa: BLE001 - the cpio reader lets struct's and int's errors through
            raise RefusedError(f"{self._shown} is damaged or cut short: {error}", REBUILD) from None
        if len(self._all) > MAX_MEMBERS:
            raise RefusedError(f"{self._shown}: it has over the limit of {MAX_MEMBERS:,} members")
        self._end = self._tar.offset
        if not self._is_end(self._file.read(self._end, 1 << 24)):
            found = f"it is cut short, or has other data after byte {self._end:,}"
            raise RefusedError(f"{self._shown}: {found}", "If it joins several archives, publish into one first.")
        self._members = {_path(member.name): member for member in self._all}  # a later one replaces an earlier
        self._names: dict[str, set[str]] = defaultdict(set)
        for path in self._members:
            for folder, name in _steps(path):
                self._names[folder].add(name)

    def entry(self, path: str) -> Entry | None:
        if (member := self._members.get(path)) is None:
            return Entry("folder", 0o755) if path == "/" or path in self._names else None
        mode = member.mode & 0o7777
        if member.issym():
            return Entry("link", mode, member.linkname)
        return Entry("folder" if member.isdir() else "file" if member.isreg() or member.islnk() else "other", mode)

    def names(self, folder: str) -> list[str]:
        return sorted(self._names.get(folder, ()))

    def read(self, file: str) -> bytes:
        holder = self._holder(self._members[file]) if file in self._members else None
        if holder is None or not holder.isreg() or (stream := self._tar.extractfile(holder)) is None:
            raise RefusedError(f"{self._shown} is damaged: it has no content for {file}", REBUILD)
        return stream.read()

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:  # noqa: ARG002
        changes = with_folders(self, changes)
        removed = [path for path, each in changes.items() if isinstance(each, Removal)]
        gone = {*changes, *(inner for folder in removed for inner, _ in self.walk(folder))}
        with replacing(self.path) as copy:
            with copy.open("wb") as stream:
                kept = 0
                for member, end in zip(self._all, [*(each.offset for each in self._all[1:]), self._end], strict=True):
                    if _path(member.name) in gone:
                        self._file.copy(stream, range(kept, member.offset))
                        kept = end
                self._file.copy(stream, range(kept, self._end))
                new = {path: each for path, each in changes.items() if not isinstance(each, Removal)}
                self._append(stream, new, copy.with_name("new"))
            require_written(changed := type(self)(copy, shown=self._shown), changes)
            accept(changed)
        self._open()

    def _name(self, path: str) -> str:
        """In the style of the other members."""
        return f".{path}" if self._all[-1].name.startswith("./") else path.lstrip("/")


class Tar(Archive):
    def label(self, path: str) -> str | None:
        headers = self._members[path].pax_headers if path in self._members else {}
        return next((headers[key].rstrip("\0") for key in LABEL_KEYS if key in headers), None)

    def _reader(self, stream: IO[bytes]) -> tarfile.TarFile:
        return tarfile.TarFile(fileobj=stream, encoding="utf-8")

    def _holder(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        return self._members.get(_path(member.linkname), member) if member.islnk() else member

    def _is_end(self, rest: bytes) -> bool:
        return len(rest) >= tarfile.BLOCKSIZE and not rest.strip(b"\0")

    def _append(self, stream: IO[bytes], changes: Changes, scratch: Path) -> None:  # noqa: ARG002
        keys = [key for key in LABEL_KEYS if any(key in member.pax_headers for member in self._all)]
        stream.write(tar_of({self._name(path): change for path, change in changes.items()}, keys))


class Cpio(Archive):
    def _reader(self, stream: IO[bytes]) -> tarfile.TarFile:
        reader: tarfile.TarFile = cpio.CpioFile(fileobj=stream, encoding="utf-8")
        return reader

    def _holder(self, member: cpio.CpioInfo) -> tarfile.TarInfo:
        def inode(each: cpio.CpioInfo) -> tuple[int, int, int]:
            return each.ino, each.devmajor, each.devminor

        links = (each for each in self._all if inode(each) == inode(member)) if member.nlink > 1 else ()
        holder: tarfile.TarInfo = next((each for each in links if each.size), member)
        return holder

    def _is_end(self, rest: bytes) -> bool:
        return len(mark := rest.rstrip(b"\0")) <= 120 and mark.endswith(b"TRAILER!!!")

    def _append(self, stream: IO[bytes], changes: Changes, scratch: Path) -> None:
        scratch.mkdir()
        write_changes(lambda path: scratch / path.lstrip("/"), changes)
        for path in changes:
            os.utime(scratch / path.lstrip("/"), (TIME, TIME), follow_symlinks=False)
        names = b"".join(os.fsencode(path.lstrip("/")) + b"\0" for path in changes)
        options = ("--create", f"--format={CPIO_FORMATS[self._file.read(0, 6)]}", "--owner=+0:+0", "--reproducible")
        if (result := run("cpio", *options, "--null", "--quiet", folder=scratch, stdin=names)).returncode:
            raise InputError(f"{self._shown}: cannot be written: {said(result)}", "Is the disk full?")
        stream.write(result.stdout)


def tar_of(members: Changes, label_keys: list[str]) -> bytes:
    """By their names in the archive. They belong to root."""

    def blocks(name: str, change: Change) -> bytes:
        member, content = tarfile.TarInfo(name), change.content if isinstance(change, NewFile) else b""
        member.mtime, member.size, member.uname, member.gname = TIME, len(content), "root", "root"
        if isinstance(change, NewFile):
            member.mode = change.mode
        elif isinstance(change, NewLink):
            member.type, member.mode, member.linkname = tarfile.SYMTYPE, 0o777, change.target
        else:
            member.type, member.mode = tarfile.DIRTYPE, 0o755
        # As an attribute, a label ends in a zero.
        member.pax_headers = {key: change.label + "\0" * ("xattr" in key) for key in label_keys if change.label}
        return member.tobuf(encoding="utf-8") + content + bytes(-len(content) % tarfile.BLOCKSIZE)

    return b"".join(blocks(name, change) for name, change in members.items()) + bytes(2 * tarfile.BLOCKSIZE)


def _path(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _steps(path: str) -> Iterator[tuple[str, str]]:
    while path != "/":
        path, name = posixpath.split(path)
        yield path, name
