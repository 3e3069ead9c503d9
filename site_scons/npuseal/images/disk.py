"""One partition of a disk with an MBR or a GPT. No byte outside it is ever changed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from npuseal.errors import InputError, RefusedError
from npuseal.images import verity
from npuseal.images.imagefile import ImageFile, run
from npuseal.images.tree import Changes, Image, Tree
from npuseal.images.wrappers import Opener, UnknownFormatError, Wrapper

SECTOR = 512  # partx counts in these, whatever the disk's own are
EXTENDED = {"0x5", "0xf", "0x85"}  # an MBR's types for a partition that only holds others
ROOT_SIGNS = ("/lib/ld-linux-aarch64.so.1", "/sbin/init", "/etc/fstab", "/system/bin/linker64")


class Partition(Wrapper):
    def __init__(self, path: Path, shown: Path, open_inner: Opener, number: int, extent: range) -> None:
        super().__init__(path, shown, open_inner)
        self.number, self.extent = number, extent

    def like(self, path: Path) -> Self:
        return type(self)(path, self.shown, self.open_inner, self.number, self.extent)

    def facts(self) -> dict[str, str]:
        return {"partition": str(self.number), **super().facts()}

    def commit(self, prefix: str, changes: Changes, accept: Callable[[Tree], None]) -> None:
        sizes = {len(self.extent), self.inner.end or len(self.extent)}
        for number, extent in partitions_of(self.file).items():
            if number != self.number and verity.is_tree_of(self.file, extent, self.extent, sizes):
                found = f"partition {number} holds a dm-verity hash tree of partition {self.number}"
                raise RefusedError(
                    f"{self.shown}: {found}, and after a change the device would not boot",
                    "Publish into the file system before the disk is made from it.",
                )
        super().commit(prefix, changes, accept)

    def unwrap(self, inner: Path) -> None:
        self.file.require_size(self.extent.stop)
        with inner.open("wb") as stream:
            self.file.copy(stream, self.extent)

    def wrap(self, inner: Path, outer: Path) -> None:
        changed, extent = ImageFile(inner, self.shown), self.extent
        if changed.size > len(extent):
            found = f"partition {self.number} has {len(extent):,} bytes, and needs {changed.size:,}"
            raise RefusedError(f"{self.shown} is full: {found}", "Build the disk with a larger partition.")
        with outer.open("wb") as stream:
            self.file.copy(stream, range(extent.start))
            changed.copy(stream)
            stream.seek(extent.stop)
            self.file.copy(stream, range(extent.stop, self.file.size))


def partitions_of(file: ImageFile) -> dict[int, range]:
    """The bytes of each, by its number. Empty if the file is no disk."""
    listed = run("partx", "--raw", "--noheadings", "--output=NR,START,SECTORS,TYPE", file.argument, image=file)
    rows = (line.split() for line in listed.stdout.decode().splitlines())
    return {
        int(number): range(int(start) * SECTOR, (int(start) + int(sectors)) * SECTOR)
        for number, start, sectors, *kind in rows
        if EXTENDED.isdisjoint(kind)
    }


def open_partition(
    path: Path, shown: Path, open_inner: Opener, table: Mapping[int, range], number: int | None
) -> Image:
    """Without `number`, the one that holds a root file system."""
    partitions = {each: Partition(path, shown, open_inner, each, extent) for each, extent in table.items()}
    if number in partitions:
        return partitions[number]
    if number is not None:
        raise InputError(f"{shown} has no partition {number}", f"It has {', '.join(map(str, table))}.")
    roots, others = [], []
    for each in partitions.values():
        try:
            roots += [each] if any(each.find(each.resolve(sign)) for sign in ROOT_SIGNS) else []
        except UnknownFormatError as error:
            others.append(f"\n  {each.number}: {error.message.rpartition(', found ')[2]}")
    if len(roots) == 1:
        return roots[0]
    found = f"partitions {' and '.join(str(each.number) for each in roots)}" if roots else "none"
    hint = f"Name one of {', '.join(map(str, table))} with --partition N, or after --mount, as FILE:N."
    raise InputError(f"{shown}: expected one root file system, found {found}{'' if roots else ''.join(others)}", hint)
