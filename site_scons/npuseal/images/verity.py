"""A dm-verity hash tree after the data in the same file, as `veritysetup format --hash-offset` lays it out."""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path

from npuseal.errors import RefusedError
from npuseal.images.imagefile import REBUILD, ImageFile

BLOCK = 4096
MAGIC = b"verity\0\0"
# Magic, version, hash type, UUID, algorithm, data and hash block sizes, data blocks, salt length, salt.
SUPERBLOCK = struct.Struct("<8sII16s32sIIQH6x256s")


def append(path: Path) -> None:
    with path.open("r+b") as stream:
        size = path.stat().st_size
        stream.truncate(size := size + -size % BLOCK)  # veritysetup would ignore a partial last block
        salt = hashlib.file_digest(stream, "sha256").digest()
        _, tree = _hash(ImageFile(path, path), size, salt)
        superblock = SUPERBLOCK.pack(MAGIC, 1, 1, salt[:16], b"sha256", BLOCK, BLOCK, size // BLOCK, len(salt), salt)
        stream.writelines([superblock.ljust(BLOCK, b"\0"), tree])


def root_hash(file: ImageFile, offset: int) -> str:
    """Computed from the data before `offset`, with which the tree stored there must agree."""
    file.require_size(offset + BLOCK)
    _, version, kind, _, name, *sizes, length, salt = SUPERBLOCK.unpack(file.read(offset, SUPERBLOCK.size))
    found = (version, kind, name.rstrip(b"\0"), *sizes)
    if found != (expected := (1, 1, b"sha256", BLOCK, BLOCK, offset // BLOCK)):
        raise RefusedError(
            f"{file.shown}: expected a dm-verity superblock with version, format, hash, block sizes and block count "
            f"{expected}, found {found}",
            "Start from the image without its hash tree, and let npuseal add one.",
        )
    root, tree = _hash(file, offset, salt[:length])
    if file.read(offset + BLOCK, len(tree)) != tree:
        raise RefusedError(f"{file.shown}: the dm-verity hash tree does not match the data", REBUILD)
    return root.hex()


def _hash(file: ImageFile, size: int, salt: bytes) -> tuple[bytes, bytes]:
    """The root hash, and the levels with the top one first."""

    def digests(blocks: Iterator[bytes]) -> bytes:
        return b"".join(hashlib.sha256(salt + block).digest() for block in blocks)

    tree, level = b"", digests(file.read(at, BLOCK) for at in range(0, size, BLOCK))
    while len(level) > hashlib.sha256().digest_size:
        level += bytes(-len(level) % BLOCK)
        tree = level + tree
        level = digests(level[at : at + BLOCK] for at in range(0, len(level), BLOCK))
    return level, tree
