"""An EROFS image. It is unpacked and packed again under fakeroot, which keeps its owners and devices."""

import contextlib
import os
import posixpath
import re
import signal
import struct
import subprocess
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from npuseal.errors import BlockedError, InputError, RefusedError
from npuseal.images.archive import LABEL_KEYS, tar_of
from npuseal.images.imagefile import REBUILD, ImageFile, command_of, replacing, run, said
from npuseal.images.tree import Changes, Entry, Image, NewFolder, Removal, Tree, require_written, with_folders
from npuseal.startup import end_with_parent

SUPERBLOCK = struct.Struct("<12xB11xQ4xI8x16s16s")  # log2 of the block size, time, blocks, UUID, label
LISTED = re.compile(rb"(?m)^ *(\d+) {4}(\d)  (.*)$")
REGULAR, DIRECTORY, SYMLINK = b"1", b"2", b"7"


class Erofs(Image):
    def __init__(self, path: Path, *, shown: Path | None = None) -> None:
        self.path, self._shown = path, shown or path
        self._open()

    def _open(self) -> None:
        self._file = file = ImageFile(self.path, self._shown)
        file.require_size(1024 + SUPERBLOCK.size)
        shift, time, blocks, identity, label = SUPERBLOCK.unpack(file.read(1024, SUPERBLOCK.size))
        self.end = blocks << shift
        file.require_size(self.end)
        self._options = [f"-b{1 << shift}", f"-T{time}", "--mkfs-time", f"-U{uuid.UUID(bytes=identity)}"]
        self._options += ["-L", os.fsdecode(label.rstrip(b"\0"))] if any(label) else []
        self._answers: dict[tuple[str, ...], bytes] = {}

    def entry(self, path: str) -> Entry | None:
        if (found := self._inode(path)) is None:
            return None
        inode, kind = found
        mode = int(self._field(inode, rb"Access: ([0-7]+)"), 8)
        if kind == SYMLINK:
            return Entry("link", mode, os.fsdecode(self._dump("--cat", inode)))
        return Entry("file" if kind == REGULAR else "folder" if kind == DIRECTORY else "other", mode)

    def names(self, folder: str) -> list[str]:
        return [name for name in self._list(folder) if name not in {".", ".."}]

    def read(self, file: str) -> bytes:
        if (found := self._inode(file)) is None:
            raise InputError(f"{self._shown}: expected a file at {file}, found nothing")
        return self._dump("--cat", found[0])

    def label(self, path: str) -> str | None:
        """dump.erofs shows only that there are attributes."""
        found = self._inode(path)
        return "" if found and int(self._field(found[0], rb"Xattr size: (\d+)")) else None

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:  # noqa: ARG002
        file, changes = self._file, with_folders(self, changes)
        if file.has_data_after(self.end):
            found = f"found other data after byte {self.end}, which repacking would lose"
            raise RefusedError(f"{self._shown}: {found}", "Publish into the image before it is signed or added to.")
        with replacing(self.path) as copy, _fakeroot() as key:

            def call(tool: str, *arguments: str) -> None:
                if (result := run(tool, *arguments, image=file, folder=copy.parent, fakeroot=key)).returncode:
                    hint = "Is the image damaged, or the disk full?"
                    raise InputError(f"{self._shown}: cannot be written: {said(result)}", hint)

            # fakeroot knows a file by its inode, so the new ones are unpacked in its sight too, and then only moved.
            new = {path.lstrip("/"): each for path, each in changes.items() if not isinstance(each, Removal)}
            copy.with_name("new.tar").write_bytes(tar_of(new, [LABEL_KEYS[0]]))
            call("mkfs.erofs", "--quiet", "--tar=f", "new.erofs", "new.tar")
            for folder, source in (("root", file.argument), ("new", "new.erofs")):
                call("fsck.erofs", f"--extract={folder}", "--preserve", "--xattrs", source)
            _move_in(copy.parent, changes)
            call("mkfs.erofs", "--quiet", "--preserve-mtime", *self._options, *self._compression(), copy.name, "root")
            changed = Erofs(copy, shown=self._shown)
            call("fsck.erofs", "--extract", copy.name)
            require_written(changed, changes)
            accept(changed)
        self._open()

    def _compression(self) -> list[str]:
        if re.search(rb"compressed files: +0\n.*uncompressed", self._dump("-S")):
            return []
        named = re.search(rb"compr_algs: +(\w+)", self._dump("-s"))
        return ["-z" + (named[1].decode() if named and named[1] != b"lz4" else "lz4hc")]

    def _inode(self, path: str) -> tuple[str, bytes] | None:
        """The option that names it, and its kind. No name from the image ever becomes a part of a command."""
        folder, name = posixpath.split(path)
        return self._list(folder).get(name) if name else ("--path=/", DIRECTORY)

    def _list(self, folder: str) -> dict[str, tuple[str, bytes]]:
        if (found := self._inode(folder)) is None or found[1] != DIRECTORY:
            return {}
        if folder.count("/") > 256:
            raise RefusedError(f"{self._shown} is damaged: its folders form a loop", REBUILD)
        rows = LISTED.findall(self._dump("--ls", found[0]))
        return {os.fsdecode(name): (f"--nid={int(nid)}", kind) for nid, kind, name in rows if b"/" not in name}

    def _field(self, inode: str, pattern: bytes) -> bytes:
        return next(iter(re.findall(pattern, self._dump(inode))[-1:]), b"0")

    def _dump(self, *options: str) -> bytes:
        if options not in self._answers:
            result = run("dump.erofs", *options, self._file.argument, image=self._file)
            if result.returncode or b"<E>" in result.stderr:
                raise RefusedError(f"{self._shown} is damaged: {said(result)}", REBUILD)
            self._answers[options] = result.stdout
        return self._answers[options]


def _move_in(scratch: Path, changes: Changes) -> None:
    """From new/ to root/. What goes is moved aside, since a freed inode would pass its fake owner on."""
    for number, (path, change) in enumerate(changes.items()):
        if isinstance(changes.get(posixpath.dirname(path)), NewFolder):
            continue
        place = scratch / f"root{path}"
        before = place.parent.lstat()
        if os.path.lexists(place):
            place.rename(scratch / str(number))
        if not isinstance(change, Removal):
            (scratch / f"new{path}").rename(place)
        os.utime(place.parent, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextlib.contextmanager
def _fakeroot() -> Iterator[str]:
    """Yields the key of a new session, which ends with this process at the latest."""
    command, follow = [*command_of("faked-sysv"), "--foreground"], partial(end_with_parent, signal.SIGTERM)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={}, text=True, preexec_fn=follow) as daemon:  # noqa: PLW1509
        try:
            if not (key := (daemon.stdout.readline() if daemon.stdout else "").partition(":")[0]):
                raise BlockedError("fakeroot did not start", "It needs System V message queues.")
            yield key
        finally:
            daemon.terminate()
