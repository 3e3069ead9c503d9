"""Read and change root file systems, without root and without mounting."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from npuseal import files
from npuseal.errors import InputError
from npuseal.images.folder import Folder
from npuseal.images.mounts import Mounted
from npuseal.images.tree import Image

WAITING = "waiting for another command that is using this image"


@contextlib.contextmanager
def open_image(
    path: Path, *, verity: bool = False, partition: int | None = None, mounts: Mapping[str, Path] | None = None
) -> Iterator[Image]:
    """The image, held against other npuseal commands. `mounts` has the images that a device mounts on its folders."""
    others = {point: _with_partition(each) for point, each in (mounts or {}).items()}
    paths = [path, *(each for each, _ in others.values())]
    for each in paths:
        if not each.is_dir() and not each.is_file():
            hint = "`npuseal image new DIR` makes one to try."
            raise InputError(f"{each}: expected a folder or an image file", hint)
    with contextlib.ExitStack() as held:
        # A file is replaced by renaming, so the lock is on the folder that it is in. One order prevents a deadlock.
        for folder in sorted({each.resolve() if each.is_dir() else each.resolve().parent for each in paths}):
            held.enter_context(files.locked(folder, WAITING))
        root, mounted = _open(path, partition, verity=verity), {point: _open(*each) for point, each in others.items()}
        for each, image in zip(paths, (root, *mounted.values()), strict=True):
            if each.is_file():
                held.enter_context(_keeping_map(each, image))
        yield Mounted(root, mounted) if others else root


@contextlib.contextmanager
def _keeping_map(path: Path, image: Image) -> Iterator[None]:
    """If the file is replaced meanwhile, renew its block map."""
    from npuseal.images.bmap import map_beside
    from npuseal.images.imagefile import ImageFile
    from npuseal.images.wrappers import Compressed

    def unpacked() -> ImageFile:
        return ImageFile(image.unwrapped if isinstance(image, Compressed) else path, path)

    before, found = ImageFile(path, path), map_beside(path)
    is_its_own = found and found.image_bytes == unpacked().size
    yield
    # One disk may be open twice, and what was unpacked for the other use is out of date.
    is_current = not isinstance(image, Compressed) or path.samefile(image.file.argument)
    if found and is_its_own and is_current and not path.samefile(before.argument):
        found.renew(unpacked())


def _open(path: Path, partition: int | None, *, verity: bool = False) -> Image:
    from npuseal.images.formats import open_file

    if path.is_file():
        return open_file(path, path, partition, verity=verity)
    if verity or partition:
        raise InputError(
            f"{path} is a folder: {'--verity needs a squashfs image' if verity else 'it has no partitions'}"
        )
    return Folder(path)


def _with_partition(path: Path) -> tuple[Path, int | None]:
    """From FILE, or FILE:N."""
    found = None if path.exists() else re.fullmatch(r"(?s)(.+):([1-9]\d{0,2})", str(path))
    return (Path(found[1]), int(found[2])) if found else (path, None)
