"""A root file system in a folder, such as Yocto's or Buildroot's staging tree."""

import ctypes
import errno
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from npuseal import files
from npuseal.errors import BlockedError, InputError
from npuseal.images.tree import (
    Changes,
    Entry,
    Image,
    NewFile,
    NewFolder,
    NewLink,
    Removal,
    Tree,
    leftovers,
    require_written,
    staging_of,
)

AT_FDCWD, RENAME_EXCHANGE = -100, 2
KINDS: dict[int, Literal["file", "folder", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
}


class Folder(Image):
    def __init__(self, root: Path, stand_in: tuple[str, Path] | None = None) -> None:
        """`stand_in` shows another folder of the host at one path inside."""
        self.root, self._stand_in = root, stand_in

    def host(self, path: str) -> Path:
        if self._stand_in and f"{path}/".startswith(f"{self._stand_in[0]}/"):
            return self._stand_in[1] / path.removeprefix(self._stand_in[0]).lstrip("/")
        return self.root / path.lstrip("/")

    def entry(self, path: str) -> Entry | None:
        try:
            mode = self.host(path).lstat().st_mode
        except (FileNotFoundError, ValueError):
            return None
        target = str(self.host(path).readlink()) if stat.S_ISLNK(mode) else ""
        return Entry(KINDS.get(stat.S_IFMT(mode), "other"), stat.S_IMODE(mode), target)

    def names(self, folder: str) -> list[str]:
        return [path.name for path in self.host(folder).iterdir()]

    def read(self, file: str) -> bytes:
        return files.read(self.host(file))

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:
        """The new prefix is built beside the old from hard links, and the two are exchanged in one system call."""
        top = prefix
        while self.find(os.path.dirname(top)) is None:  # noqa: PTH120
            top = os.path.dirname(top)  # noqa: PTH120
        old, new = self.host(top), self.host(staging_of(top))
        staged, left = Folder(self.root, (top, new)), leftovers(self, prefix)
        changes = {path: change for path, change in changes.items() if path not in left}
        try:
            for path in left:
                shutil.rmtree(self.host(path))
            if old.exists():
                shutil.copytree(old, new, symlinks=True, copy_function=os.link)
            write_changes(staged.host, changes)
            for folder, _, _ in os.walk(new):
                files.sync(Path(folder))
            require_written(staged, changes)
            accept(staged)
            _exchange(new, old) if old.exists() else new.rename(old)
            files.sync(old.parent)
        except OSError as error:
            raise InputError(f"{old}: cannot be written: {error.strerror or error}", "Nothing was changed.") from None
        finally:
            shutil.rmtree(new, ignore_errors=True)


def write_changes(host: Callable[[str], Path], changes: Changes) -> None:
    """`host` gives the place of each path."""
    for path, change in changes.items():
        place = host(path)
        _make_folders(place if isinstance(change, NewFolder) else place.parent)
        if isinstance(change, NewFile):
            files.write(place, change.content, change.mode)
        elif isinstance(change, NewLink):
            place.unlink(missing_ok=True)
            place.symlink_to(change.target)
        elif isinstance(change, Removal):
            shutil.rmtree(place)


def _make_folders(folder: Path) -> None:
    for each in (*reversed(folder.parents), folder):
        if not each.exists():
            each.mkdir()
            each.chmod(0o755)


def _exchange(one: Path, other: Path) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(AT_FDCWD, os.fsencode(one), AT_FDCWD, os.fsencode(other), RENAME_EXCHANGE) == 0:
        return
    if (number := ctypes.get_errno()) in {errno.EINVAL, errno.ENOSYS, errno.EXDEV, errno.EBUSY}:
        raise BlockedError(
            f"{other} cannot be replaced in one step on this file system ({os.strerror(number)})",
            "Publish every bundle in one command into a tree that has none yet, or use a local file system.",
        )
    raise OSError(number, os.strerror(number))
