"""Where graphs are published, as a user names it, and what the user should know of that place."""

import posixpath
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from npuseal.errors import InputError
from npuseal.images import open_image
from npuseal.images.mounts import mounted_over
from npuseal.images.tree import Image
from npuseal.publish import DEFAULT_PREFIX


@dataclass(frozen=True)
class Place:
    image: Path
    prefix: str = DEFAULT_PREFIX
    partition: int | None = None
    mounts: Mapping[str, Path] = field(default_factory=dict)

    def open(self, *, verity: bool = False) -> AbstractContextManager[Image]:
        return open_image(self.image, verity=verity, partition=self.partition, mounts=self.mounts)

    def facts(self, image: Image) -> dict[str, str]:
        prefix = image.resolve(self.prefix)
        warnings = [
            f"/etc/fstab mounts something on {point}, which will hide {prefix}. Choose another --prefix, "
            f"or publish into what is mounted there, with --mount {point}=FILE."
            for point in mounted_over(image, prefix)
        ]
        if image.label(posixpath.dirname(prefix)) is not None and image.label(prefix) is None:
            warnings.append(f"the image has SELinux labels, and {prefix} has none")
        return image.facts() | ({"warning": "\n".join(warnings)} if warnings else {})


def parse_mounts(texts: Iterable[str], folder: Path = Path()) -> dict[str, Path]:
    """From /FOLDER=FILE, where FILE is relative to `folder`."""
    mounts: dict[str, Path] = {}
    for text in texts:
        point, _, file = text.partition("=")
        if not (point.startswith("/") and file) or point in mounts:
            raise InputError(f"--mount: expected /FOLDER=FILE, once for each folder, found {text!r}")
        mounts[point] = folder / Path(file).expanduser()
    return mounts
