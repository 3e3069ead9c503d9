"""An ext4 image, read and changed with debugfs."""

import os
import posixpath
import re
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from npuseal.errors import InputError, RefusedError
from npuseal.images.imagefile import REBUILD, ImageFile, replacing, run, said
from npuseal.images.tree import (
    Change,
    Changes,
    Entry,
    Image,
    NewFile,
    NewFolder,
    NewLink,
    Tree,
    require_written,
    with_folders,
)

ORPHAN_FILE, NEEDS_RECOVERY, IS_64BIT, QUOTA = 0x1000, 0x4, 0x80, 0x100
UNCHANGED = "The image is as it was."
# All that e2fsck -fn prints if only the counts of the quota are wrong.
QUOTA_REPORT = re.compile(
    rb"$|e2fsck \d|Pass \d|\[QUOTA WARNING] Usage|Update quota info|.*: (\*+ WARNING|\d+/\d+ files)"
)
FAST_LINK_BYTES = 60  # a shorter target is kept in the inode
# `ls -l` writes \xNN for a backslash and for all that is not printable ASCII. Unused entries have inode 0.
LISTED = re.compile(rb" *(\d+) +([0-7]+) \(\d+\) +-?\d+ +-?\d+ +(\d+) +\d+-\w+-\d+ \d\d:\d\d (.+)")


class Inode(NamedTuple):
    number: int
    mode: int
    size: int


class Ext4(Image):
    def __init__(self, path: Path, *, shown: Path | None = None) -> None:
        self.path, self._shown = path, shown or path
        self._open()

    def _open(self) -> None:
        self._file = ImageFile(self.path, self._shown)
        self._folders: dict[str, dict[str, Inode]] = {}
        self._targets: dict[Inode, str] = {}
        superblock = self._file.read(1024, 1024)
        if len(superblock) < 1024 or superblock[0x38:0x3A] != b"\x53\xef":
            raise InputError(f"{self._shown}: expected an ext4 image, found no ext4 superblock", REBUILD)
        words = struct.unpack("<256I", superblock)
        blocks, shift, compatible, incompatible = words[1], words[6], words[23], words[24]
        blocks |= words[84] << 32 if incompatible & IS_64BIT else 0
        self.end = blocks * 1024 << min(shift, 6)
        self._file.require_size(self.end)
        self._orphan_file = words[160] if compatible & ORPHAN_FILE else None
        self._has_quota = bool(words[25] & QUOTA)
        if incompatible & NEEDS_RECOVERY:  # the journal would be replayed over whatever is read or written now
            raise RefusedError(
                f"{self._shown}: expected a cleanly unmounted image, found a journal that awaits replay",
                "Unmount it, or run e2fsck -f on it.",
            )

    def entry(self, path: str) -> Entry | None:
        if (inode := self._inode(path)) is None:
            return None
        mode = stat.S_IMODE(inode.mode)
        if stat.S_ISLNK(inode.mode):
            return Entry("link", mode, self._target(inode))
        return Entry("file" if stat.S_ISREG(inode.mode) else "folder" if stat.S_ISDIR(inode.mode) else "other", mode)

    def names(self, folder: str) -> list[str]:
        return [name for name in self._list(folder) if name not in {".", ".."}]

    def read(self, file: str) -> bytes:
        if (inode := self._inode(file)) is None:
            raise InputError(f"{self._shown}: expected a file at {file}, found nothing")
        return self._content(inode)

    def label(self, path: str) -> str | None:
        if (inode := self._inode(path)) is None:
            return None
        request = f"ea_get -f /dev/stdout <{inode.number}> security.selinux"
        return os.fsdecode(_debugfs("-R", request, self._file.argument, image=self._file)[0].rstrip(b"\0")) or None

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:  # noqa: ARG002
        if self._file.has_data_after(self.end):  # a tree need not have a superblock, so nothing tells it from rubbish
            raise RefusedError(
                f"{self._shown}: found other data after the file system, which ends at byte {self.end}. "
                "If that is a dm-verity hash tree or a signature, a change would break it",
                "Publish before it is added. If it is only left over, as on a card that was read back, clear it.",
            )
        if self._has_quota and self._orphan_file:
            found = "it has both quota and orphan_file, and e2fsprogs 1.46 cannot count the quota of such an image"
            raise RefusedError(f"{self._shown}: {found}", "Run tune2fs -O ^orphan_file on it, or build it without.")
        changes = with_folders(self, changes)
        with replacing(self.path) as copy:
            self._check(copy.parent, "fails e2fsck -fn", "Repair it with e2fsck -f, or build it again.")
            self._copy_to(copy)
            self._write(copy, changes)
            if self._has_quota:
                _recount_quota(copy, self._shown)
            changed = Ext4(copy, shown=self._shown)
            changed._check(copy.parent, "would fail e2fsck -fn after the change", UNCHANGED)
            require_written(changed, changes)
            accept(changed)
        self._open()

    def _inode(self, path: str) -> Inode | None:
        folder, name = posixpath.split(path)
        return self._list(folder).get(name or ".")

    def _list(self, folder: str) -> dict[str, Inode]:
        """Requests go by inode number, so no name from the image ever becomes part of one."""
        if folder not in self._folders:
            if (inode := Inode(2, 0, 0) if folder == "/" else self._inode(folder)) is None:
                return {}
            found = {}
            for line in self._ask(f"ls -l <{inode.number}>").split(b"\n"):
                if not line.strip() or line.split()[0] == b"0":
                    continue
                match = LISTED.fullmatch(line)
                name = re.sub(rb"\\x(..)", lambda code: bytes([int(code[1], 16)]), match[4]) if match else b""
                if not match or b"/" in name:
                    raise RefusedError(f"{self._shown} is damaged: {folder!r} holds the entry {line!r}", REBUILD)
                found[os.fsdecode(name)] = Inode(int(match[1]), int(match[2], 8), int(match[3]))
            if (parent := self._list(posixpath.dirname(folder)).get(".") if folder != "/" else found.get(".")) is None:
                raise RefusedError(f"{self._shown} is damaged: {folder!r} cannot be listed", REBUILD)
            if found.get("..") != parent:  # also ends a loop of folders
                raise RefusedError(f"{self._shown} is damaged: {folder!r} belongs to another folder", REBUILD)
            self._folders[folder] = found
        return self._folders[folder]

    def _target(self, inode: Inode) -> str:
        if inode not in self._targets:
            if inode.size < FAST_LINK_BYTES:  # the output ends with the target, unescaped, in quotes
                target = self._ask(f"stat <{inode.number}>")[-inode.size - 2 : -2]
            else:
                target = self._content(inode)
            self._targets[inode] = os.fsdecode(target)
        return self._targets[inode]

    def _content(self, inode: Inode) -> bytes:
        return self._ask(f"cat <{inode.number}>")[: inode.size]  # inline data comes padded

    def _ask(self, request: str) -> bytes:
        output, complaint = _debugfs("-R", request, self._file.argument, image=self._file)
        if complaint:
            raise RefusedError(
                f"{self._shown} is damaged, or has a feature that e2fsprogs 1.46 lacks: {complaint}",
                "Check it with e2fsck -f, or build it again.",
            )
        return output

    def _write(self, copy: Path, changes: Changes) -> None:
        commands = []
        for number, (path, change) in enumerate(changes.items()):
            commands += self._commands(path, change, copy.with_name(str(number)))
            if change.label:
                copy.with_name(f"{number}.label").write_bytes(os.fsencode(change.label) + b"\0")
                commands += [f"ea_set -f {number}.label {_quote(path)} security.selinux"]
        if complaint := _edit(copy, commands):
            if "Could not allocate" in complaint or "No free space" in complaint:
                size = sum(len(change.content) for change in changes.values() if isinstance(change, NewFile))
                raise RefusedError(
                    f"{self._shown} is full: it has no room for {len(changes)} entries of {size:,} bytes in all",
                    "Enlarge it with resize2fs, or build it with more free space and inodes.",
                )
            raise InputError(f"{self._shown}: cannot be written: {complaint}", "Is the disk full?")

    def _commands(self, path: str, change: Change, scratch: Path) -> list[str]:
        if isinstance(change, NewFolder):
            return [f"mkdir {_quote(path)}"]
        clearing = [f"rm {_quote(path)}"] if self.find(path) else []  # debugfs replaces nothing
        if isinstance(change, NewLink):
            return [*clearing, f"symlink {_quote(path)} {_quote(change.target)}"]
        if isinstance(change, NewFile):
            scratch.write_bytes(change.content)
            folder, name = posixpath.split(path)
            return [
                *(*clearing, f"cd {_quote(folder)}", f"write {scratch.name} {_quote(name)}"),
                "cd /",  # or debugfs would look for /name in that folder
                f"sif {_quote(path)} mode 0{stat.S_IFREG | change.mode:o}",
                f"sif {_quote(path)} size {len(change.content)}",  # inline_data drops final zeros
            ]
        inside = [f"{'rmdir' if entry.kind == 'folder' else 'rm'} {_quote(each)}" for each, entry in self.walk(path)]
        return [*reversed(inside), f"rmdir {_quote(path)}"]

    def _check(self, folder: Path, problem: str, hint: str) -> None:
        file = self._file
        if self._orphan_file:
            # e2fsck 1.46 refuses this feature of 1.47, though debugfs leaves it intact. So it gets a throwaway copy,
            # in which the orphan file is an ordinary one.
            self._copy_to(stand_in := folder / "checked")
            _edit(stand_in, ["feature -FEATURE_C12", f"ln <{self._orphan_file}> /lost+found/orphan_file"])
            file = ImageFile(stand_in, self._shown)
            stand_in.unlink()
        result = run("e2fsck", "-fn", file.argument, image=file)
        if b"unsupported feature" in result.stderr:
            hint = "npuseal's e2fsprogs is 1.46. Build the image without that feature (mke2fs -O ^FEATURE)."
        if result.returncode:
            output = re.sub(rb"(?m)^(Pass \d|e2fsck \d).*", b"", result.stderr + result.stdout)
            complaint = said(result, output.replace(file.argument.encode(), b"it"))
            raise RefusedError(f"{self._shown} {problem}: {complaint}", hint)

    def _copy_to(self, path: Path) -> None:
        with path.open("wb") as stream:
            self._file.copy(stream)


def _recount_quota(copy: Path, shown: Path) -> None:
    """Debugfs does not count what it writes. e2fsck may put that right, if it finds nothing else to change."""
    found = run("e2fsck", "-fn", copy)
    if any(not QUOTA_REPORT.match(line) for line in (found.stdout + found.stderr).split(b"\n")):
        raise RefusedError(f"{shown} would fail e2fsck -fn after the change: {said(found, found.stdout)}", UNCHANGED)
    run("e2fsck", "-fy", copy)


def _quote(word: str) -> str:
    # debugfs would take the rest of a broken or overlong line for another command.
    if re.search(r"[\0\r\n]", word) or len(os.fsencode(word)) > 2000:
        raise InputError(f"{word!r}: expected a name of one line and at most 2,000 bytes, to write it to an ext4 image")
    return '"' + word.replace('"', '""') + '"'


def _edit(path: Path, commands: list[str]) -> str:
    path.with_name("commands").write_bytes(os.fsencode("".join(f"{command}\n" for command in commands)))
    return _debugfs("-w", "-f", "commands", path.name, folder=path.parent)[1]


def _debugfs(*arguments: str, image: ImageFile | None = None, folder: Path | None = None) -> tuple[bytes, str]:
    """Its output and its complaint. It exits 0 after errors, so anything after its banner counts as one."""
    result = run("debugfs", *arguments, image=image, folder=folder)
    errors = re.sub(rb"\Adebugfs \d.*\n|/dev/fd/\d+: ", b"", result.stderr)
    return result.stdout, said(result, errors) if errors or result.returncode else ""
