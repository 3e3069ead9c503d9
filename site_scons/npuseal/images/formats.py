"""Know an image's format by its content, and open it through whatever it is wrapped in."""

from functools import partial
from pathlib import Path

from npuseal.errors import InputError
from npuseal.images.archive import CPIO_FORMATS, Cpio, Tar
from npuseal.images.disk import open_partition, partitions_of
from npuseal.images.erofs import Erofs
from npuseal.images.ext4 import Ext4
from npuseal.images.imagefile import ImageFile, run
from npuseal.images.squashfs import Squashfs
from npuseal.images.tree import Image
from npuseal.images.wrappers import COMPRESSIONS, SPARSE_MAGIC, Compressed, Sparse, UnknownFormatError

MAX_WRAPPERS = 3  # a partition of a sparse disk that is compressed
# Those that blkid may not name.
STRANGERS = {
    b"\x85\x19": "jffs2",
    b"UBI#": "UBI",
    b"QFI\xfb": "qcow2",
    b"PK\x03\x04": "zip",
    b"\x89LZO": "lzop",
    b"ANDROID!": "an Android boot image",
    b"\x27\x05\x19\x56": "a U-Boot image",
    b"\xd0\x0d\xfe\xed": "a FIT image",
}
WAY_ROUND = (
    "Publish into the folder or the tar archive that it is made from, then make it again. "
    "npuseal takes ext4, squashfs, EROFS, tar and cpio, also compressed, sparse or in a partition."
)


def open_file(path: Path, shown: Path, partition: int | None, *, verity: bool, depth: int = 0) -> Image:
    """`shown` is what messages call it."""
    if depth > MAX_WRAPPERS:
        raise InputError(f"{shown}: it is wrapped more than {MAX_WRAPPERS} times", "Unpack it first.")
    file = ImageFile(path, shown)
    head, inner = file.read(0, 1082), partial(open_file, verity=verity, depth=depth + 1)
    if head.startswith((SPARSE_MAGIC, *COMPRESSIONS)):
        wrapper = Sparse if head.startswith(SPARSE_MAGIC) else Compressed
        return wrapper(path, shown, partial(inner, partition=partition))
    if (kind := _file_system(head)) is None and (table := partitions_of(file)):
        return open_partition(path, shown, partial(inner, partition=None), table, partition)
    if kind is None:
        raise UnknownFormatError(f"{shown}: expected a root file system, found {_name(file, head)}", WAY_ROUND)
    if partition:
        raise InputError(f"{shown}: it is one file system, and has no partition {partition}", "Leave that out.")
    if kind is Squashfs:
        return Squashfs(path, verity=verity, shown=shown)
    if verity:
        raise UnknownFormatError(f"{shown}: --verity needs a squashfs image")
    return kind(path, shown=shown)


def _file_system(head: bytes) -> type[Squashfs | Ext4 | Erofs | Cpio | Tar] | None:
    if head.startswith(b"hsqs"):
        return Squashfs
    if head.startswith(tuple(CPIO_FORMATS)):
        return Cpio
    if head[257:262] == b"ustar":
        return Tar
    if head[1024:1028] == b"\xe2\xe1\xf5\xe0":
        return Erofs
    return Ext4 if head[1080:] == b"\x53\xef" else None


def _name(file: ImageFile, head: bytes) -> str:
    named = run("blkid", "--probe", "--match-tag=TYPE", "--output=value", file.argument, image=file).stdout.decode()
    known = (name for magic, name in STRANGERS.items() if head.startswith(magic))
    return named.strip().replace("ubifs", "UBIFS").replace("ubi", "UBI") or next(known, "no format that it knows")
