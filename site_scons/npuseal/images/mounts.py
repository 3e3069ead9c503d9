"""Several images as the one tree that a device sees once it has mounted them."""

import copy
import posixpath
from collections.abc import Callable, Mapping
from typing import cast

from npuseal.errors import InputError
from npuseal.images.tree import Changes, Entry, Image, Tree, is_within


class Mounted(Image):
    """A change goes to the image that holds its prefix."""

    def __init__(self, root: Image, others: Mapping[str, Image]) -> None:
        self.images = {"/": root}
        for point in sorted(others):
            folder = self.resolve(point)
            if not point.startswith("/") or folder in self.images or not self.is_folder(posixpath.dirname(folder)):
                hint = "The root file system is --image. To publish into another, mount it and put --prefix under it."
                raise InputError(
                    f"--mount: expected a place for a folder below the image's root, found {point!r}", hint
                )
            self.images[folder] = others[point]

    @property
    def lacks_verity(self) -> bool:
        return self.images["/"].lacks_verity

    def entry(self, path: str) -> Entry | None:
        image, inner = self._locate(path)
        return image.entry(inner)

    def names(self, folder: str) -> list[str]:
        image, inner = self._locate(folder)
        points = (name for parent, name in map(posixpath.split, self.images) if name and parent == folder)
        return sorted({*image.names(inner), *points})

    def read(self, file: str) -> bytes:
        image, inner = self._locate(file)
        return image.read(inner)

    def label(self, path: str) -> str | None:
        image, inner = self._locate(path)
        return image.label(inner)

    def facts(self) -> dict[str, str]:
        return self.images["/"].facts()

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:
        if points := [point for point in self.images if is_within(point, prefix)]:
            raise InputError(f"--prefix: expected a folder with no mount point in it, found {points[0]}")
        image, inner = self._locate(prefix)

        def accept_whole(changed: Tree) -> None:
            whole = copy.copy(self)
            whole.images = {
                point: cast("Image", changed) if each is image else each for point, each in self.images.items()
            }
            accept(whole)

        image.commit(inner, {self._locate(path)[1]: change for path, change in changes.items()}, accept_whole)

    def _locate(self, path: str) -> tuple[Image, str]:
        point = max((each for each in self.images if is_within(path, each)), key=len)
        return self.images[point], "/" + path.removeprefix(point).lstrip("/")


def mounted_over(tree: Tree, prefix: str) -> list[str]:
    """The mount points in /etc/fstab that would hide the prefix, or a part of it, and that `tree` does not show."""
    lines = (tree.read_if_file("/etc/fstab") or b"").decode(errors="replace").splitlines()
    rows = [words for line in lines if len(words := line.partition("#")[0].split()) > 1 and words[1].startswith("/")]
    points = (
        tree.resolve(row[1].replace("\\040", " ")) for row in rows if "noauto" not in "".join(row[3:4]).split(",")
    )
    shown = tree.images if isinstance(tree, Mounted) else {"/"}
    deepest = max((each for each in shown if is_within(prefix, each)), key=len)
    return [p for p in points if len(p) > len(deepest) and (is_within(prefix, p) or is_within(p, prefix))]
