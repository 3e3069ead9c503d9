"""What a device gets: an image that dm-verity still accepts, and every block that bmaptool must write."""

import os
import random
import shutil

import pytest

from images import call, compressed, disk_from, erofs_from, ext4_from, squashfs_from, system
from npuseal.errors import RefusedError
from npuseal.images import open_image
from npuseal.images.tree import NewFile

MIB = 1 << 20
CHANGES = {"/opt/new": NewFile(random.Random(0).randbytes(70_000), 0o444)}
MAKERS = {"ext4": lambda root, path: ext4_from(root, path, 4), "squashfs": squashfs_from, "erofs": erofs_from}


def commit(path, **options):
    with open_image(path, **options) as image:
        image.commit("/", CHANGES, lambda _: None)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/etc").mkdir(parents=True)
    (tmp_path / "root/etc/fstab").write_bytes(random.Random(1).randbytes(700_000))
    return tmp_path / "root"


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(
    "options", ["", "--hash=sha1 --format=0", "--no-superblock", "--no-superblock --hash=sha512 --data-block-size=1024"]
)
def test_a_partition_whose_hash_tree_lies_in_another_is_refused(root, tmp_path, kind, options):
    protected, plain, tree = MAKERS[kind](root, tmp_path / "a"), ext4_from(root, tmp_path / "b", 6), tmp_path / "tree"
    call(system("veritysetup"), "format", protected, tree, *options.split())
    (noise := tmp_path / "noise").write_bytes(random.Random(2).randbytes(MIB - 1))
    before = (disk := disk_from(tmp_path / "disk", "gpt", protected, tree, plain, noise)).read_bytes()
    with pytest.raises(RefusedError, match="partition 2 holds a dm-verity hash tree of partition 1"):
        commit(disk, partition=1)
    assert disk.read_bytes() == before
    commit(disk, partition=3)
    assert disk.read_bytes() != before


def flashed(image, size):
    """What bmaptool leaves on a device that was full of other bytes. It finds the map, and checks its sums."""
    call(system("bmaptool"), "copy", image, copy := image.with_name("copy"))
    with copy.open("rb") as stream:
        data, at = bytearray(b"\xff" * size), 0
        while at < size and (start := next_data(stream, at)) is not None:
            at = os.lseek(stream.fileno(), start, os.SEEK_HOLE)
            data[start:at] = os.pread(stream.fileno(), at - start, start)
    return data


def next_data(stream, at):
    try:
        return os.lseek(stream.fileno(), at, os.SEEK_DATA)
    except OSError:
        return None


@pytest.mark.parametrize("how", ["", "gzip"])
def test_zeros_in_another_partition_are_still_flashed(root, tmp_path, how):
    (environment := tmp_path / "environment").write_bytes(bytes(3 * MIB))
    disk = disk_from(tmp_path / "sd.wic", "gpt", environment, ext4_from(root, tmp_path / "a", 4))
    os.truncate(disk, size := 32 * MIB)
    call(system("bmaptool"), "create", disk, "-o", tmp_path / "sd.wic.bmap")
    if how:
        disk = compressed(disk, how).rename(tmp_path / "sd.wic.gz")
    commit(disk)
    device = flashed(disk, size)
    assert (device[MIB : 4 * MIB], device[-MIB:]) == (bytes(3 * MIB), b"\xff" * MIB)
    (partition := tmp_path / "partition").write_bytes(device[5 * MIB : 9 * MIB])
    call(system("e2fsck"), "-fn", partition)
    with open_image(partition) as image:
        assert image.read("/opt/new") == CHANGES["/opt/new"].content


def test_a_map_that_is_made_afterwards_lists_all_that_it_did_before(root, tmp_path):
    image = ext4_from(root, tmp_path / "a.ext4", 16)
    with image.open("r+b") as stream:
        os.posix_fallocate(stream.fileno(), 12 * MIB, MIB)  # as mke2fs clears its tables
    commit(image)
    call(system("bmaptool"), "create", image, "-o", tmp_path / "a.ext4.bmap")
    assert flashed(image, 16 * MIB)[12 * MIB : 13 * MIB] == bytes(MIB)


def test_the_map_of_another_image_is_left_alone(root, tmp_path):
    call(system("bmaptool"), "create", ext4_from(root, tmp_path / "a.img", 8), "-o", other := tmp_path / "a.bmap")
    before = shutil.copy(other, tmp_path / "before")
    commit(ext4_from(root, tmp_path / "a.ext4", 4))
    assert other.read_bytes() == before.read_bytes()
