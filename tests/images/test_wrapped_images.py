"""Disks, archives, EROFS, sparse and compressed files. Other tools than npuseal's make them and read them back."""

import gzip
import lzma
import os
import random
import re
import shutil
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from images import (
    call,
    compressed,
    cpio_from,
    disk_from,
    erofs_from,
    ext4_from,
    image_from,
    pinned,
    squashfs_from,
    system,
    tar_from,
)
from npuseal.errors import InputError, NpusealError, RefusedError
from npuseal.images import open_image, wrappers
from npuseal.images.imagefile import command_of
from npuseal.images.labels import labelled
from npuseal.images.mounts import mounted_over
from npuseal.images.tree import Entry, NewFile, NewLink, Removal

KINDS = ("ext4", "squashfs", "erofs", "tar", "cpio", "tar.zst", "sparse", "wic")
NOISE = random.Random(0).randbytes(70_001)
CHANGES = {
    "/opt/a b/é/runner": NewFile(NOISE, 0o555),
    "/opt/current": NewLink("a b"),
    "/etc/name": NewFile(b"new", 0o444),
    "/old": Removal(),
}


def anything(tree):
    pass


def commit(path, changes=CHANGES, prefix="/", **options):
    with open_image(path, **options) as image:
        image.commit(prefix, changes, anything)


@pytest.fixture
def root(tmp_path):
    for name, content in {"etc/name": "old", "etc/fstab": "", "old/deep/file": "x", "lib/one.so": "library"}.items():
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content * 500)
    os.link(tmp_path / "root/lib/one.so", tmp_path / "root/lib/two.so")
    return tmp_path / "root"


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_is_whole_and_has_the_same_bytes_every_time(root, tmp_path, kind):
    twin = shutil.copy(path := image_from(kind, root, tmp_path / "image", 4), tmp_path / "twin")
    commit(path)
    commit(twin, dict(reversed(CHANGES.items())))
    assert path.read_bytes() == twin.read_bytes()
    with open_image(path) as image:
        assert image.read_if_file("/opt/current/é/runner") == NOISE
        assert (image.read("/etc/name"), image.entry("/etc/name")) == (b"new", Entry("file", 0o444))
        assert image.read("/lib/one.so") == image.read("/lib/two.so") == b"library" * 500
        assert set(image.names("/")) - {"lost+found"} == {"etc", "lib", "opt"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_rejected_change_leaves_the_file_and_its_reader_as_they_were(root, tmp_path, kind):
    def reject(tree):
        raise RefusedError(tree.read("/etc/name").decode())

    before = (path := image_from(kind, root, tmp_path / "image", 4)).read_bytes()
    with open_image(path) as image:
        with pytest.raises(RefusedError, match=r"^new$"):
            image.commit("/", CHANGES, reject)
        assert image.read("/etc/name") == b"old" * 500
    assert path.read_bytes() == before
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("kind", KINDS[2:])
def test_a_file_that_is_cut_short_is_refused(root, tmp_path, kind):
    path = image_from(kind, root, tmp_path / "image", 4)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(NpusealError, match=r"cut short|cannot be unpacked|expected a root"):
        commit(path)


@pytest.mark.parametrize("kind", ["tar", "cpio"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(place=st.integers(0, 2500), patch=st.binary(min_size=1, max_size=4))
def test_a_damaged_archive_is_refused_or_read(root, tmp_path, kind, place, patch):
    data = (path := image_from(kind, root, tmp_path / "image", 4)).read_bytes()
    path.write_bytes(data[:place] + patch + data[place + len(patch) :])
    try:
        with open_image(path) as image:
            contents = [image.read(name) for name, entry in image.walk("/") if entry.kind == "file"]
    except NpusealError:
        return
    assert sum(map(len, contents)) < 2 * len(data)


@pytest.mark.parametrize("table", ["dos", "gpt"])
@pytest.mark.parametrize("kind", ["ext4", "squashfs"])
def test_nothing_outside_the_root_partition_changes(root, tmp_path, table, kind):
    data = ext4_from(root / "old", tmp_path / "data", 2)
    disk = disk_from(tmp_path / "sdcard.img", table, data, inner := image_from(kind, root, tmp_path / "inner", 4), data)
    before, start = disk.read_bytes(), 4 << 20
    commit(disk)
    after, end = disk.read_bytes(), start + ((inner.stat().st_size >> 20) + 1 << 20)
    assert (after[:start], after[end:]) == (before[:start], before[end:])
    inner.write_bytes(after[start:end])
    if kind == "ext4":
        call(system("e2fsck"), "-fn", inner)
    with open_image(inner) as image:
        assert image.read("/etc/name") == b"new"


def test_the_partition_is_named_where_it_cannot_be_found(root, tmp_path):
    system_a, swap = ext4_from(root, tmp_path / "a", 2), tmp_path / "swap"
    swap.write_bytes(b"\x85\x19" * 100)
    disk = disk_from(tmp_path / "disk", "gpt", swap, system_a, system_a)
    with pytest.raises(InputError, match=r"found partitions 2 and 3\n.*--partition"):
        commit(disk)
    with pytest.raises(InputError, match="no partition 4"):
        commit(disk, partition=4)
    with pytest.raises(InputError, match="has no partition 1"):
        commit(system_a, partition=1)
    commit(disk, partition=3)
    for number, expected in ((2, b"old"), (3, b"new")):
        with open_image(disk, partition=number) as image:
            assert (image.read("/etc/name")[:3], image.facts()) == (expected, {"partition": str(number)})
    with pytest.raises(InputError, match="found none\n  1: jffs2"):
        commit(disk_from(disk, "dos", swap))


def test_a_file_system_that_outgrows_its_partition_is_refused(root, tmp_path):
    disk = disk_from(tmp_path / "disk", "dos", squashfs_from(root, tmp_path / "inner"))
    before = disk.read_bytes()
    with pytest.raises(RefusedError, match="is full: partition 1 has 1,048,576 bytes"):
        commit(disk, {"/big": NewFile(random.Random(0).randbytes(1 << 20), 0o444)})
    assert disk.read_bytes() == before


@pytest.mark.parametrize("how", ["gzip", "bz2", "lzma", "zstd", "lz4", "lz4 -l"])
def test_an_archive_keeps_its_compression_and_its_members_bytes(root, tmp_path, how):
    path = tar_from(root, tmp_path / "image", "--owner=7", "--group=9", "--sort=name")
    magic = compressed(path, how).read_bytes()[:3]
    commit(path)
    assert path.read_bytes()[:3] == magic
    if how.startswith(("zstd", "lz4")):
        path.write_bytes(call(pinned(how.split()[0]), "-dc", path).stdout)
    with tarfile.open(path) as archive:
        owners = {member.name: (member.uid, member.gid) for member in archive}
        assert archive.extractfile("./lib/two.so").read() == b"library" * 500
    assert (owners["./lib"], owners["./opt/a b"], "./old/deep" in owners) == ((7, 9), (0, 0), False)


def test_an_initramfs_keeps_the_check_that_a_kernel_knows(root, tmp_path):
    path = cpio_from(root, tmp_path / "initrd")
    path.write_bytes(lzma.compress(path.read_bytes(), check=lzma.CHECK_CRC32))
    commit(path)
    (unpacking := lzma.LZMADecompressor()).decompress(path.read_bytes())
    assert unpacking.check == lzma.CHECK_CRC32


@pytest.mark.parametrize("kind", ["newc", "crc", "odc"])
def test_cpio_unpacks_what_was_published(root, tmp_path, kind):
    commit(path := cpio_from(root, tmp_path / "image", kind))
    (out := tmp_path / "out").mkdir()
    call(*command_of("cpio"), "-i", cwd=out, input=path.read_bytes())
    assert (out / "opt/current/é/runner").read_bytes() == NOISE
    assert (out / "lib/one.so").samefile(out / "lib/two.so")
    assert not (out / "old").exists()


def test_joined_archives_and_signed_images_lose_nothing(root, tmp_path):
    for path in (cpio_from(root, tmp_path / "a"), tar_from(root, tmp_path / "b"), erofs_from(root, tmp_path / "c")):
        path.write_bytes(path.read_bytes() + gzip.compress(b"more"))
        with pytest.raises(RefusedError, match="other data"):
            commit(path)


def test_wrappers_have_limits(root, tmp_path, monkeypatch):
    path = tar_from(root, tmp_path / "image")
    for _ in range(4):
        compressed(path, "gzip")
    with pytest.raises(InputError, match="wrapped more than 3 times"):
        commit(path)
    monkeypatch.setattr(wrappers, "MAX_BYTES", 1000)
    for how, message in (("gzip", "over the limit"), ("zstd", "cannot be unpacked")):
        with pytest.raises(RefusedError, match=message):
            commit(compressed(tar_from(root, path), how))


def test_a_wrapper_that_writes_other_bytes_is_caught(root, tmp_path, monkeypatch):
    path = compressed(tar_from(root, tmp_path / "image"), "gzip")
    monkeypatch.setattr(wrappers.Compressed, "wrap", lambda self, _, outer: shutil.copy(self.path, outer))
    with pytest.raises(RefusedError, match="does not read back"):
        commit(path)


@pytest.mark.parametrize(("head", "name"), [(b"\x31\x18\x10\x06", "UBIFS"), (b"UBI#\1", "UBI"), (b"PK\3\4", "zip")])
def test_another_format_is_named_with_the_way_round(tmp_path, head, name):
    (path := tmp_path / "image").write_bytes(head.ljust(1 << 20, b"\0"))
    with pytest.raises(InputError, match=f"found {name}\nPublish into the folder"):
        commit(path)


def labelled_tar(tmp_path, rules=b"", **others):
    """With a device, other owners and a label on every member, which no folder made without root could have."""
    contents = {"etc/selinux/config": b"SELINUXTYPE=p\n", "etc/selinux/p/contexts/files/file_contexts": rules}
    contents |= {f"etc/selinux/p/contexts/files/file_contexts.{suffix}": text for suffix, text in others.items()}
    folders = (".", "dev", "opt", "etc", "etc/selinux", "etc/selinux/p", "etc/selinux/p/contexts")
    with tarfile.open(path := tmp_path / "labelled.tar", "w") as archive:
        for name in (*folders, f"{folders[-1]}/files", "dev/null", *contents):
            member = tarfile.TarInfo(name)
            member.uid, member.gid, member.mtime, member.mode = 5, 6, 86400, 0o750
            member.pax_headers = {"SCHILY.xattr.security.selinux": "u:r:old_t:s0\0"}
            member.type = tarfile.REGTYPE if name in contents else tarfile.DIRTYPE
            if name == "dev/null":
                member.type, member.devmajor, member.devminor = tarfile.CHRTYPE, 1, 3
            (data := tmp_path / "data").write_bytes(contents.get(name, b""))
            member.size = data.stat().st_size
            with data.open("rb") as stream:
                archive.addfile(member, stream)
    return path


def test_erofs_keeps_owners_devices_times_and_its_identity(tmp_path):
    def described():
        shown = [
            call(*command_of("dump.erofs"), each, path).stdout for each in ("-s", "--path=/dev/null", "--path=/opt")
        ]
        kept = re.findall(rb"UUID.*|created.*|Uid.*|Timestamp.*|char.*|Xattr size: 0", b"".join(shown))
        assert len(kept) == 7
        return kept

    call(
        *command_of("mkfs.erofs"), "-zlz4hc", "--tar=f", path := tmp_path / "image", labelled_tar(tmp_path, bytes(9000))
    )
    before = described()
    commit(path, {"/opt/new/file": NewFile(bytes(99_000), 0o444)})
    assert described() == before
    assert path.stat().st_size < 50_000
    call(system("fsck.erofs"), "--extract", path)


RULES = b"""# a comment
/.*  u:r:default_t:s0
/opt/n/bin/x\\.y  --  u:r:exact_t:s0
/opt(/.*)?  u:r:usr_t:s0
/opt/(.*/)?bin(/.*)?  u:r:bin_t:s0
/opt/.*\\.so  --  u:r:lib_t:s0
"""


@pytest.mark.parametrize("kind", ["tar", "squashfs", "ext4", "erofs"])
@pytest.mark.parametrize("rules", [RULES, b""], ids=["rules", "inherited"])
def test_what_is_new_in_a_labelled_image_gets_its_label(tmp_path, kind, rules):
    path = source = labelled_tar(tmp_path, rules)
    if kind == "squashfs":
        call(pinned("sqfstar"), "-root-mode", "755", path := tmp_path / "image", input=source.read_bytes())
    elif kind == "erofs":
        call(*command_of("mkfs.erofs"), "--tar=f", path := tmp_path / "image", source)
    elif kind == "ext4":
        (folder := tmp_path / "root").mkdir()
        call("tar", "-C", folder, "--no-same-owner", "--exclude=dev/null", "-xf", source)
        path = ext4_from(folder, tmp_path / "image", 4)
        call(system("debugfs"), "-w", "-R", "ea_set /opt security.selinux u:r:old_t:s0", path)
    changes = {f"/opt/n/{name}": NewFile(b"", 0o444) for name in ("bin/run", "bin/x.y", "a.so", "b")}
    with open_image(path) as image:
        image.commit("/", labelled(image, changes | {"/opt/n/c.so": NewLink("a.so")}), anything)
        found = [image.label(name) for name in (*changes, "/opt/n/c.so", "/opt/n")]
    if kind == "erofs":  # its tool does not show them
        assert (found, b"u:r:lib_t:s0\0" in path.read_bytes()) == ([""] * 6, True) if rules else found == [None] * 6
    else:
        assert found == [f"u:r:{t}_t:s0" for t in (("bin", "exact", "lib", *["usr"] * 3) if rules else ["old"] * 6)]


def test_labels_follow_the_substitutions_as_libselinux_does(tmp_path):
    others = {
        "subs": b"/opt/a /etc\n/opt/a /opt/b\n# /opt/c /\n/opt/c /\n",
        "subs_dist": b"/opt/b /opt/bin\n/opt/d /dev\n",
        "homedirs": b"/dev/.*  u:r:home_t:s0\n",
    }
    call("tar", "-C", tmp_path, "--exclude=dev/null", "-xf", path := labelled_tar(tmp_path, RULES, **others))
    names = ["/opt/a/x", "/opt/ab/x", "/opt/b/x", "/opt/c/x", "/opt/d/x", "/opt/e/x"]
    with open_image(path) as image:
        found = labelled(image, {name: NewFile(b"", 0o444) for name in names})
    look_up = system("selabel_lookup"), "-b", "file", "-f", tmp_path / "etc/selinux/p/contexts/files/file_contexts"
    expected = [call(*look_up, "-r", "-k", name).stdout.split()[-1].decode() for name in names]
    assert [found[name].label for name in names] == expected
    assert len(set(expected)) == 4


@pytest.mark.parametrize("features", ["quota", "quota,project"])
def test_ext4_with_quota_stays_clean(root, tmp_path, features):
    call(
        system("mke2fs"), "-q", "-t", "ext4", "-O", f"{features},^orphan_file", "-d", root, path := tmp_path / "i", "8M"
    )
    call(system("e2fsck"), "-fy", path, status=None)
    commit(path)
    call(system("e2fsck"), "-fn", path)


def test_a_change_goes_to_the_mounted_image_that_holds_it(root, tmp_path):
    (root / "etc/fstab").write_text("# /opt\n/dev/a / ext4\n/dev/b /data ext4 rw\n/dev/c /opt ext4 noauto\n")
    system_image, data = squashfs_from(root, tmp_path / "system"), ext4_from(root / "old", tmp_path / "data", 2)
    before, disk = system_image.read_bytes(), disk_from(tmp_path / "disk", "gpt", data)
    with open_image(system_image, mounts={"/data": tmp_path / "disk:1", "/vendor": root / "lib"}) as image:
        image.commit("/data/n", {"/data/n/file": NewFile(b"new", 0o444)}, lambda tree: tree.read("/vendor/one.so"))
        assert (mounted_over(image, "/data/n"), image.read("/data/n/file")) == ([], b"new")
        assert {"data", "vendor", "etc"} <= set(image.names("/"))
        with pytest.raises(InputError, match="no mount point in it"):
            image.commit("/data", {}, anything)
    with open_image(disk, partition=1) as image:
        assert image.read("/n/file") == b"new"
    with open_image(system_image) as image:
        assert [mounted_over(image, prefix) for prefix in ("/data/n", "/opt/n", "/database")] == [["/data"], [], []]
    assert system_image.read_bytes() == before
    with pytest.raises(InputError, match="below the image's root"), open_image(data, mounts={"/": system_image}):
        pass
