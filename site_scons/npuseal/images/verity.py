"""dm-verity's hash trees, as `veritysetup format` lays them out. npuseal's own follow the data in the same file."""

import hashlib
import itertools
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from npuseal.errors import RefusedError
from npuseal.images.imagefile import CHUNK, REBUILD, ImageFile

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


def is_tree_of(file: ImageFile, tree: range, data: range, sizes: Collection[int]) -> bool:
    """Whether one part of a disk protects the start of another, which may have any of these `sizes`."""
    head = file.read(tree.start, SUPERBLOCK.size).ljust(SUPERBLOCK.size, b"\0")
    magic, _, kind, _, name, block, _, count, length, salt = SUPERBLOCK.unpack(head)
    algorithm = name.rstrip(b"\0").decode(errors="replace")
    if magic == MAGIC and algorithm in hashlib.algorithms_guaranteed and "shake" not in algorithm:
        first, salt = file.read(data.start, min(block, CHUNK)), salt[:length]
        digest = hashlib.new(algorithm, salt + first if kind else first + salt).digest()
        return digest in file.read(tree.start, min(len(tree), 16 * min(count, len(data) // 512) + CHUNK))
    shapes = itertools.product(sizes, (512, 1024, 2048, BLOCK), (512, 1024, 2048, BLOCK), (32, 64))
    starts = (tree, tree[BLOCK:]) if magic == MAGIC else (tree,)
    return any(
        _has_shape(file, start, -(-size // block), hash_block, digest_bytes)
        for size, block, hash_block, digest_bytes in shapes
        for start in starts
    )


def _has_shape(file: ImageFile, tree: range, count: int, block: int, digest_bytes: int) -> bool:
    """Without a superblock the salt is not known. But each level ends in a digest, and is filled up with zeros."""
    sizes = []
    while count > 1:
        sizes.append(count * digest_bytes)
        count = -(-sizes[-1] // block)
    at = tree.start
    for size in reversed(sizes):
        last, padding = file.read(at + size - digest_bytes, digest_bytes), file.read(at + size, -size % block)
        at += size + -size % block
        if at > tree.stop or len(set(last)) < 12 or any(padding):
            return False
    return any(size % block for size in sizes) or (
        bool(sizes) and not any(file.read(at, min(block, tree.stop - at))) and at < tree.stop
    )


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
