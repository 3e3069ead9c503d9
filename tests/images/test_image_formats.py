import os
import random
import resource
import shutil
import time

import pytest

from images import call, ext4_from, pinned, squashfs_from, system
from npuseal.errors import BlockedError, InputError, NpusealError, RefusedError
from npuseal.images import ext4, imagefile, squashfs
from npuseal.images.ext4 import Ext4
from npuseal.images.squashfs import Squashfs, create_squashfs
from npuseal.images.tree import Entry, NewFile, NewLink

NOISE = random.Random(0).randbytes(700_000)
CHANGES = {
    "/opt/a b/runner": NewFile(NOISE, 0o555),
    '/opt/a b/"empty"': NewFile(b"", 0o444),
    "/opt/a b/<2>": NewFile(memoryview(b"x" + bytes(9000)), 0o444),
    "/opt/current": NewLink("a b"),
    "/opt/long": NewLink("x/" * 50),
    "/etc/name": NewFile(b"new", 0o444),
    "/etc/link": NewLink("other"),
}
ODD_NAMES = [" a  b ", 'q"r', "it's", "back\\x41", "#hash", "*", "<2>", "-f", "\udcff\t", "é"]


def anything(tree):
    pass


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def debugfs(path, request):
    return call(pinned("debugfs"), "-w", "-R", request, path).stdout.decode()


def refuses(image, message, changes=CHANGES, accept=anything):
    before = image.path.read_bytes()
    with pytest.raises(NpusealError, match=message):
        image.commit("/", changes, accept)
    assert image.path.read_bytes() == before
    assert not list(image.path.parent.glob(".*.tmp"))


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "root/etc").mkdir(parents=True)
    (folder / "name").write_text("old")
    (folder / "link").symlink_to("/etc/name")
    (folder / "noise").write_bytes(b"ab" * 9000 + NOISE[:20_000])
    return folder.parent


@pytest.fixture(params=["ext4", "squashfs"])
def make(request, root, tmp_path):
    path = tmp_path / "image?x"
    if request.param == "ext4":
        return lambda: Ext4(ext4_from(root, tmp_path / "new", 8).rename(path))
    return lambda: Squashfs(squashfs_from(root, path))


def test_commit_is_read_back_and_reproducible(make, tmp_path, monkeypatch):
    image = make()
    twin = type(image)(shutil.copy(image.path, tmp_path / "twin"))
    reader, seen = type(image)(image.path), []
    image.commit("/", CHANGES, lambda tree: seen.append(tree.read("/etc/name")))
    assert seen == [b"new"]
    assert reader.read("/etc/name") == b"old"
    assert image.read_if_file("/opt/current/runner") == NOISE
    assert image.entry("/opt/a b") == Entry("folder", 0o755)
    assert sorted(image.names("/opt")) == ["a b", "current", "long"]
    assert image.entry("/missing") is None
    assert image.entry("/").kind == "folder"
    time.sleep(1.1)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "5")
    twin.commit("/", dict(reversed(CHANGES.items())), anything)
    assert twin.path.read_bytes() == image.path.read_bytes()


def test_commit_follows_a_link_keeps_the_mode_and_clears_leftovers(make, tmp_path):
    image = make()
    image.path.chmod(0o440)
    (link := tmp_path / "latest").symlink_to(image.path.name)
    (leftover := tmp_path / f".{image.path.name}.tmp").mkdir()
    (leftover / "image").write_text("half")
    type(image)(link).commit("/", CHANGES, anything)
    assert link.is_symlink()
    assert not leftover.exists()
    assert image.path.stat().st_mode & 0o777 == 0o440
    assert type(image)(image.path).read("/etc/name") == b"new"


def test_odd_names_survive(make, root):
    for name in ODD_NAMES:
        (root / name).write_bytes(os.fsencode(name))
        (root / "etc" / name).symlink_to(f"to {name}.")
    (image := make()).commit("/", CHANGES, anything)
    for name in ODD_NAMES:
        assert image.read(f"/{name}") == os.fsencode(name)
        assert image.entry(f"/etc/{name}").target == f"to {name}."


def test_line_breaks_are_read_exactly_and_never_become_commands(make, root, tmp_path):
    target = f"x\nmade f 644 0 0 touch {tmp_path}/ran\n#\n# START OF DATA - DO NOT MODIFY\n#\n"
    (root / "long").symlink_to(target)
    (root / "short").symlink_to('"\nfake D 0 755 0 0')
    (root / "a\nb").write_text("two lines")
    image = make()
    assert set(image.names("/")) - {"lost+found"} == {"etc", "long", "short", "a\nb"}
    assert (image.entry("/long").target, image.entry("/short").target) == (target, '"\nfake D 0 755 0 0')
    assert image.read("/a\nb") == b"two lines"
    if isinstance(image, Squashfs):
        refuses(image, "cannot keep '/a.nb'")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"/etc": NewLink("x")}, "expected a file, a link or nothing"),
        ({"/etc/name/x": NewLink("x")}, "expected a folder"),
        ({"/a\nrm etc": NewLink("x")}, "line"),
        ({"/a": NewLink("x\nrm etc")}, "line"),
    ],
)
def test_impossible_changes(make, changes, message):
    refuses(make(), message, changes)


def test_a_rejected_copy_is_dropped(make):
    def reject(tree):
        raise RefusedError("not this one")

    refuses(image := make(), "not this one", accept=reject)
    assert image.read("/etc/name") == b"old"


def test_a_disk_without_room(make):
    (image := make()).names("/")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        refuses(image, "cannot be written")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_unreadable_images(make, tmp_path):
    image = make()
    for size, message in ((5000, "cut short"), (10, "expected")):
        os.truncate(image.path, size)
        with pytest.raises(NpusealError, match=message):
            type(image)(image.path)
    for path, message in ((tmp_path, "expected an image file"), (tmp_path / "none", "cannot be read")):
        with pytest.raises(InputError, match=message):
            type(image)(path)


def test_a_tool_that_takes_too_long(make, monkeypatch):
    monkeypatch.setattr(imagefile, "TIMEOUT_SECONDS", 0)
    with pytest.raises(BlockedError, match="did not finish"):
        make().names("/")


def test_ext4_stays_sparse_and_new_entries_belong_to_root(root, tmp_path):
    Ext4(path := ext4_from(root, tmp_path / "image", 256)).commit("/", CHANGES, anything)
    assert path.stat().st_blocks * 512 < 32 << 20
    assert all("/0/0/" in line for line in debugfs(path, 'ls -p "/opt/a b"').splitlines() if line)


@pytest.mark.parametrize("features", ["orphan_file,metadata_csum_seed", "inline_data", "^64bit,^metadata_csum"])
def test_ext4_from_a_newer_e2fsprogs(root, tmp_path, features):
    command = (system("mke2fs"), "-q", "-t", "ext4", "-O", features, "-d", root, path := tmp_path / "image", "8M")
    if call(*command, status=None).returncode:
        pytest.skip("needs e2fsprogs 1.47")
    (image := Ext4(path)).commit("/", CHANGES, anything)
    image.commit("/", CHANGES, anything)
    call(system("e2fsck"), "-fn", path)
    assert features.split(",")[0].encode() in call(system("dumpe2fs"), "-h", path).stdout or "^" in features
    debugfs(path, "sif /etc/noise links_count 7")
    refuses(Ext4(path), "fails e2fsck")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("sif /etc/noise links_count 7", "fails e2fsck -fn: Inode"),
        ("feature FEATURE_C20", "unsupported feature(.|\n)*1.46"),
        ("feature needs_recovery", "awaits replay"),
    ],
)
def test_ext4_unfit_for_a_change(root, tmp_path, damage, message):
    debugfs(path := ext4_from(root, tmp_path / "image", 8), damage)
    with pytest.raises(RefusedError, match=message):
        Ext4(path).commit("/", CHANGES, anything)


@pytest.mark.parametrize("damage", ["zap_block -f /etc -p 65 0", "ln /etc /etc/loop", "feature FEATURE_I30"])
def test_ext4_unfit_for_reading(root, tmp_path, damage):
    debugfs(path := ext4_from(root, tmp_path / "image", 8), damage)
    with pytest.raises(RefusedError, match="damaged"):
        list(Ext4(path).walk("/"))


def test_ext4_full(root, tmp_path):
    image = Ext4(ext4_from(root, tmp_path / "image", 4, "-N", "32"))
    refuses(image, "is full", {"/big": NewFile(NOISE * 8, 0o444)})
    refuses(image, "is full", {f"/{number}": NewFile(b"", 0o444) for number in range(40)})


@pytest.mark.parametrize(
    ("fault", "message"), [("sif /etc/noise links_count 7", "would fail e2fsck"), ("rm /opt/long", "read back")]
)
def test_ext4_silent_faults(root, tmp_path, monkeypatch, fault, message):
    edit = ext4._edit  # noqa: SLF001
    monkeypatch.setattr(ext4, "_edit", lambda path, commands: edit(path, [*commands, fault]))
    refuses(Ext4(ext4_from(root, tmp_path / "image", 8)), message)


@pytest.mark.parametrize("options", ["--hash-offset=4194304", "--hash-offset=5242880 --no-superblock"])
def test_ext4_with_a_hash_tree(root, tmp_path, options):
    os.truncate(path := ext4_from(root, tmp_path / "image", 4), 6 << 20)
    call(system("veritysetup"), "format", path, path, "--data-blocks=1024", *options.split())
    refuses(Ext4(path), "hash tree")


@pytest.mark.parametrize("compressor", ["gzip", "lzo", "lz4", "xz", "zstd"])
def test_squashfs_keeps_everything(root, tmp_path, compressor):
    os.link(root / "etc/name", root / "etc/second")
    os.link(root / "etc/name", root / "third")
    definitions = [
        "dev D 77 1750 3 4",
        "dev/null C 5 666 0 6 1 3",
        "dev/disk B 5 660 0 6 259 70000",
        "dev/pipe I 6 600 7 8 f",
        "dev/socket I 6 600 7 8 s",
        "etc/noise M 99 4755 1000 70000",
        "etc/noise x security.capability=0x0100000200200000000000000000000000000000",
        "dev x security.selinux=system_u:object_r:device_t:s0",
    ]
    options = [word for definition in definitions for word in ("-p", definition)]
    path = squashfs_from(root, tmp_path / "image", "-comp", compressor, "-b", "16K", "-root-uid", "9", *options)

    def described():
        listing = call(pinned("unsquashfs"), "-lln", "-full", path).stdout.splitlines()
        pseudo = call(pinned("unsquashfs"), "-pf", "-", path).stdout.split(b"# START")[0].splitlines()
        kept = [line.split()[:2] + line.split()[3:] for line in listing if b"/etc/name" not in line]
        return kept, [line for line in pseudo if b" x " in line], path.read_bytes()[8:16], pseudo

    before = described()
    (image := Squashfs(path)).commit("/", {"/etc/name": NewFile(b"new", 0o444)}, anything)
    after = described()
    assert len(before[1]) == 2
    assert after[:2] == before[:2]
    assert after[2] == before[2]
    assert b"third L etc/second" in after[3]
    assert (image.read("/third"), image.read("/etc/name")) == (b"old", b"new")
    assert f"Compression {compressor}".encode() in call(pinned("unsquashfs"), "-s", path).stdout


def test_squashfs_refuses_what_it_would_change(root, tmp_path):
    (root / "spaced").symlink_to(" x")
    refuses(Squashfs(squashfs_from(root, tmp_path / "image")), "cannot keep '/spaced'")


def test_squashfs_refuses_to_lose_a_signature(root, tmp_path):
    path = squashfs_from(root, tmp_path / "image")
    path.write_bytes(path.read_bytes() + b"signature")
    refuses(Squashfs(path), "other data")


def test_squashfs_damaged(root, tmp_path):
    flip(path := squashfs_from(root, tmp_path / "image"), 300)
    with pytest.raises(RefusedError, match="damaged"):
        Squashfs(path).names("/")


def test_squashfs_xattr_name_that_looks_like_a_definition(root, tmp_path):
    path = squashfs_from(root, tmp_path / "image", "-xattrs-add", "user.a\nfake D 0 755 0 0\nb=c")
    with pytest.raises(RefusedError, match="cannot be read"):
        Squashfs(path).names("/")


def test_create_squashfs(root, tmp_path, monkeypatch):
    create_squashfs(root, first := tmp_path / "first")
    os.utime(root / "etc/name", (1, 1))
    create_squashfs(root, second := tmp_path / "new/second")
    assert first.read_bytes() == second.read_bytes()
    assert all(b" 0/0 " in line for line in call(pinned("unsquashfs"), "-lln", first).stdout.splitlines())
    (empty := tmp_path / "empty").mkdir()
    create_squashfs(empty, second)
    Squashfs(second).commit("/", {"/a": NewLink("b")}, anything)
    with pytest.raises(InputError, match="expected a folder"):
        create_squashfs(tmp_path / "none", second)
    pack = squashfs._pack  # noqa: SLF001
    monkeypatch.setattr(squashfs, "_pack", lambda *words: (pack(*words), (root / "etc/name").write_text("late")))
    with pytest.raises(RefusedError, match="read back"):
        create_squashfs(root, second)


def veritysetup(path, facts, status=0):
    offset = f"--hash-offset={facts['verity_hash_offset']}"
    result = call(system("veritysetup"), "verify", path, path, facts["verity_root_hash"], offset, status=None)
    assert bool(result.returncode) == bool(status), result.stderr


@pytest.mark.parametrize("size", [0, 20_000, 700_000])  # no, one and two levels of hashes
def test_verity_is_added_and_kept(root, tmp_path, size):
    (root / "etc/noise").write_bytes(NOISE[:size])
    image = Squashfs(path := squashfs_from(root, tmp_path / "image", "-nopad"), verity=True)
    assert (image.lacks_verity, image.facts()) == (True, {})
    image.commit("/", {}, anything)
    assert not image.lacks_verity
    veritysetup(path, image.facts())
    before = path.read_bytes()
    image.commit("/", {}, anything)
    assert path.read_bytes() == before
    (image := Squashfs(path)).commit("/", CHANGES, anything)
    veritysetup(path, image.facts())


@pytest.mark.parametrize(("where", "message"), [(-5000, "not match"), (4100, "not match"), (72, "superblock")])
def test_verity_catches_a_flipped_byte(root, tmp_path, where, message):
    (image := Squashfs(path := squashfs_from(root, tmp_path / "image"), verity=True)).commit("/", {}, anything)
    facts = image.facts()
    flip(path, int(facts["verity_hash_offset"]) + where)
    with pytest.raises(RefusedError, match=message):
        Squashfs(path).facts()
    refuses(Squashfs(path), message)
    veritysetup(path, facts, status=1)


def test_verity_made_by_veritysetup(root, tmp_path):
    os.truncate(path := squashfs_from(root, tmp_path / "image"), 65536)
    output = call(system("veritysetup"), "format", path, path, "--hash-offset=65536").stdout.decode()
    assert Squashfs(path).facts()["verity_root_hash"] in output


def test_rauc_carries_the_image_unchanged(root, tmp_path):
    (content := tmp_path / "content").mkdir()
    image = Squashfs(squashfs_from(root, content / "rootfs.img"), verity=True)
    image.commit("/", CHANGES, anything)
    manifest = "[update]\ncompatible=test\n[bundle]\nformat=verity\n[image.rootfs]\nfilename=rootfs.img\n"
    (content / "manifest.raucm").write_text(manifest)
    key = ("-newkey", "rsa:2048", "-nodes", "-keyout", "key.pem", "-out", "cert.pem", "-subj", "/CN=test")
    call(system("openssl"), "req", "-x509", *key, cwd=tmp_path)
    options = {"cwd": tmp_path, "env": {"PATH": f"{os.environ['PATH']}:{pinned('mksquashfs').parent}"}}
    call(system("rauc"), "bundle", "--cert=cert.pem", "--key=key.pem", "content", "update.raucb", **options)
    call(system("rauc"), "extract", "--keyring=cert.pem", "update.raucb", "out", **options)
    assert (tmp_path / "out/rootfs.img").read_bytes() == image.path.read_bytes()
    veritysetup(tmp_path / "out/rootfs.img", image.facts())
