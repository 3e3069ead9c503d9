"""Read and change root file systems, without root and without mounting."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from npuseal import files
from npuseal.errors import InputError
from npuseal.images.folder import Folder
from npuseal.images.tree import Image

WAITING = "waiting for another command that is using this image"


@contextlib.contextmanager
def open_image(path: Path, *, verity: bool = False) -> Iterator[Image]:
    """The image, held against other npuseal commands."""
    from npuseal.images.ext4 import Ext4
    from npuseal.images.squashfs import Squashfs

    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path}: expected a folder or an image file", "`npuseal image new DIR` makes one to try.")
    # A file is replaced by renaming, so the lock is on the folder that it is in.
    with files.locked(path if path.is_dir() else path.resolve().parent, WAITING):
        head = b""
        if path.is_file():
            with path.open("rb") as stream:
                head = stream.read(1082)
        if head[:4] == b"hsqs":
            yield Squashfs(path, verity=verity)
        elif verity:
            raise InputError(f"{path}: --verity needs a squashfs image")
        elif path.is_dir():
            yield Folder(path)
        elif head[1080:] == b"\x53\xef":
            yield Ext4(path)
        else:
            hint = "Give the root partition itself, not a whole disk, and neither compressed nor sparse."
            raise InputError(f"{path}: expected an ext4 or squashfs image, found neither's signature", hint)
