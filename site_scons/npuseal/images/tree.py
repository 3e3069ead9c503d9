"""A root file system, in whatever form. Paths are absolute inside it, and never lead to the host."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from npuseal.errors import RefusedError
from npuseal.schema import Bytes

MAX_LINKS = 40


@dataclass(frozen=True)
class Entry:
    kind: Literal["file", "folder", "link", "other"]
    mode: int  # the permission bits
    target: str = ""  # of a link


@dataclass(frozen=True, kw_only=True)
class Change:
    label: str = ""  # SELinux's, for what is new


@dataclass(frozen=True)
class NewFile(Change):
    content: Bytes
    mode: int


@dataclass(frozen=True)
class NewLink(Change):
    target: str


@dataclass(frozen=True)
class NewFolder(Change):
    """Its mode is 0755."""


@dataclass(frozen=True)
class Removal(Change):
    """Of a folder, with all that is in it."""


# By resolved path. A file or link replaces the file or link that is there. Missing folders are made.
Changes = Mapping[str, Change]


class Tree(ABC):
    """The three abstract methods follow no link, and are only given paths whose folders are real folders."""

    @abstractmethod
    def entry(self, path: str) -> Entry | None: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]: ...

    @abstractmethod
    def read(self, file: str) -> bytes: ...

    def label(self, path: str) -> str | None:  # noqa: ARG002
        """SELinux's. It is empty if there may be one that cannot be read."""
        return None

    def resolve(self, path: str) -> str:
        """The path without links, as the device will see it. It need not exist."""
        done, ahead, links = "/", path.split("/"), 0
        while ahead:
            name = ahead.pop(0)
            candidate = posixpath.normpath(posixpath.join(done, name))
            entry = self.entry(candidate) if self.is_folder(done) else None
            if entry and entry.kind == "link":
                if (links := links + 1) > MAX_LINKS:
                    raise RefusedError(f"{path} in the image leads through more than {MAX_LINKS} links")
                done, ahead = "/" if entry.target.startswith("/") else done, entry.target.split("/") + ahead
            else:
                done = candidate
        return done

    def find(self, path: str) -> Entry | None:
        """What is at a resolved path, if anything."""
        return self.entry(path) if self.is_folder(posixpath.dirname(path)) else None

    def read_if_file(self, path: str) -> bytes | None:
        entry = self.find(resolved := self.resolve(path))
        return self.read(resolved) if entry and entry.kind == "file" else None

    def walk(self, folder: str) -> Iterator[tuple[str, Entry]]:
        """Everything under a resolved folder, without following links."""
        waiting = [folder]
        while waiting:
            parent = waiting.pop()
            for path in (posixpath.join(parent, name) for name in sorted(self.names(parent))):
                if entry := self.entry(path):
                    yield path, entry
                    waiting += [path] if entry.kind == "folder" else []

    def is_folder(self, path: str) -> bool:
        return path == "/" or ((entry := self.find(path)) is not None and entry.kind == "folder")


class Image(Tree):
    end = 0  # where it ends in its file, if it is a file system

    @property
    def lacks_verity(self) -> bool:
        """Whether a hash tree was asked for, and there is none yet."""
        return False

    @abstractmethod
    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:
        """Make all the changes, which lie under the resolved `prefix`, or none of them, even if killed.

        They are made on a copy. That is read back and given to `accept`, which may raise, before it replaces
        the image in one step.
        """

    def facts(self) -> dict[str, str]:
        """What else a user should know of this image, such as its dm-verity root hash."""
        return {}


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def staging_of(folder: str) -> str:
    """Where a folder's next state is built, in an image that is itself a folder."""
    parent, name = posixpath.split(folder)
    return posixpath.join(parent, f".{name}.npuseal-tmp")


def leftovers(tree: Tree, prefix: str) -> list[str]:
    """What killed commands have left beside a prefix. It may hold versions that were pruned."""
    folders = (prefix[:end] for end in range(1, len(prefix) + 1) if f"{prefix}/"[end] == "/")
    return [path for path in map(staging_of, folders) if tree.is_folder(path)]


def with_folders(tree: Tree, changes: Changes) -> dict[str, Change]:
    """With the folders that they need and the tree lacks, parents first."""
    complete = dict(changes)
    for path, change in changes.items():
        if (entry := tree.find(path)) and entry.kind not in {"file", "link"} and not isinstance(change, Removal):
            raise RefusedError(f"{path} in the image: expected a file, a link or nothing, found: {entry.kind}")
        folder = path
        while (folder := posixpath.dirname(folder)) != "/":
            if (entry := tree.find(folder)) is None:
                complete.setdefault(folder, NewFolder())
            elif entry.kind != "folder":
                raise RefusedError(f"{folder} in the image: expected a folder, found: {entry.kind}")
    return dict(sorted(complete.items()))


def require_written(tree: Tree, changes: Changes) -> None:
    """Image tools exit 0 after failing, so every change is read back."""
    for path, change in changes.items():
        entry = tree.find(path)
        if isinstance(change, NewFile):
            is_right = entry == Entry("file", change.mode) and tree.read(path) == change.content
        elif isinstance(change, NewLink):
            is_right = entry is not None and (entry.kind, entry.target) == ("link", change.target)
        else:
            is_right = entry == (None if isinstance(change, Removal) else Entry("folder", 0o755))
        if not is_right or (change.label and tree.label(path) not in {change.label, ""}):
            raise RefusedError(f"{path} does not read back as it was written", "Is the image or the disk full?")
