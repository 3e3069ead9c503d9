"""The block map beside an image. `bmaptool copy` writes only the blocks that it lists, and checks them against it."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.images.imagefile import CHUNK, ImageFile

RANGE = re.compile(rb"<Range[^>]*>\s*(\d+)(?:\s*-\s*(\d+))?\s*<")
SIZES = re.compile(rb"(?s)<ImageSize>\s*(\d+)\s*<.*?<BlockSize>\s*([1-9]\d*)\s*<")
UNSUMMED = "0" * 64  # the map's own checksum is taken with this in its place


@dataclass(frozen=True)
class BlockMap:
    path: Path
    image_bytes: int
    block_bytes: int
    extents: list[range]  # in bytes

    def renew(self, image: ImageFile) -> None:
        """What it listed stays listed: unpacking or copying an image forgets which of its zeros matter."""
        block, count = self.block_bytes, -(-image.size // self.block_bytes)
        extents = (*self.extents, *image.allocated())
        runs = _joined(range(each.start // block, min(-(-each.stop // block), count)) for each in extents)
        fields = {"ImageSize": image.size, "BlockSize": block, "BlocksCount": count}
        fields |= {"MappedBlocksCount": sum(map(len, runs))}
        lines = ['<?xml version="1.0" ?>', '<bmap version="2.0">']
        for name, value in (*fields.items(), ("ChecksumType", "sha256"), ("BmapFileChecksum", UNSUMMED)):
            lines.append(f"    <{name}> {value} </{name}>")
        lines.append("    <BlockMap>")
        for run in runs:
            digest, stop = hashlib.sha256(), run.stop * block
            for at in range(run.start * block, stop, CHUNK):
                digest.update(image.read(at, min(CHUNK, stop - at)))
            lines.append(f'        <Range chksum="{digest.hexdigest()}"> {run[0]}-{run[-1]} </Range>')
        text = "\n".join([*lines, "    </BlockMap>", "</bmap>", ""])
        files.write(self.path.resolve(), text.replace(UNSUMMED, hashlib.sha256(text.encode()).hexdigest(), 1).encode())


def map_beside(image: Path) -> BlockMap | None:
    """The one that bmaptool would find: it tries the image's name with fewer and fewer suffixes."""
    path = image.with_name(f"{image.name}.bmap")
    if not path.is_file():
        return map_beside(image.with_suffix("")) if image.suffix else None
    if not (sizes := SIZES.search(text := files.read(path))):
        return None
    size, block = map(int, sizes.groups())
    extents = [range(int(first) * block, (int(last or first) + 1) * block) for first, last in RANGE.findall(text)]
    return BlockMap(path, size, block, extents)


def _joined(runs: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for run in sorted(filter(None, runs), key=lambda each: each.start):
        if joined and run.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, run.stop))
        else:
            joined.append(run)
    return joined
