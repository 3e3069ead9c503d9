"""Image files, made as a device's own build would make them."""

import bz2
import gzip
import lzma
import os
import shutil
import subprocess

import pytest

from npuseal.images.imagefile import command_of
from npuseal.tools.packages import Tool, require


def call(*command, status=0, **options):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, timeout=120, check=False, **options)
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def pinned(name):
    return command_of(name)[0]


def system(name):
    """One of the machine's own programs. The test is skipped without it."""
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or pytest.skip(f"needs {name}")


def ext4_from(folder, path, mib, *options):
    environment = {"MKE2FS_CONFIG": str(require(Tool.IMAGE_TOOLS) / "etc/mke2fs.conf")}
    call(pinned("mke2fs"), "-q", "-F", "-t", "ext4", *options, "-d", folder, path, f"{mib}M", env=environment)
    return path


def squashfs_from(folder, path, *options):
    call(pinned("mksquashfs"), folder, path, "-noappend", "-quiet", "-no-progress", *options, env={})
    return path


def tar_from(folder, path, *options):
    call("tar", "-C", folder, *options, "-cf", path, ".")
    return path


def cpio_from(folder, path, kind="newc"):
    names = call("find", ".", "-print0", cwd=folder).stdout
    path.write_bytes(call(*command_of("cpio"), "-o0", "-H", kind, cwd=folder, input=names).stdout)
    return path


def erofs_from(folder, path, *options):
    """By the machine's own mkfs.erofs, which is another release than the pinned one."""
    call(system("mkfs.erofs"), "--quiet", *options, path, folder)
    return path


def sparse_from(raw, path):
    call(*command_of("img2simg"), "-s", raw, path)
    return path


def compressed(path, how):
    """In place. `how` is a module, or a tool and its options."""
    if how in {"gzip", "bz2", "lzma"}:
        path.write_bytes({"gzip": gzip, "bz2": bz2, "lzma": lzma}[how].compress(path.read_bytes()))
    else:
        path.write_bytes(call(pinned(how.split()[0]), *how.split()[1:], "-c", path).stdout)
    return path


def disk_from(path, table, *contents):
    """With a partition for each file, a MiB larger than it, and a boot loader's bytes before and after them."""
    sizes = [(each.stat().st_size >> 20) + 1 for each in contents]
    path.write_bytes(b"")
    os.truncate(path, sum(sizes) + 2 << 20)
    script = f"label: {table}\n" + "".join(f"{1 + sum(sizes[:n])}MiB,{size}MiB\n" for n, size in enumerate(sizes))
    call(system("sfdisk"), "--quiet", path, input=script.encode())
    with path.open("r+b") as disk:
        for at in (40_000, (sum(sizes) + 1 << 20) + 5):
            disk.seek(at)
            disk.write(b"boot loader")
        for number, each in enumerate(contents):
            disk.seek(1 + sum(sizes[:number]) << 20)
            disk.write(each.read_bytes())
    return path


def image_from(kind, folder, path, mib):
    """`mib` is the size of an ext4 inside it."""
    raw, boot = path.with_name("raw"), path.with_name("boot")
    boot.write_bytes(b"kernel" * 1000)
    return {
        "ext4": lambda: ext4_from(folder, path, mib),
        "squashfs": lambda: squashfs_from(folder, path),
        "erofs": lambda: erofs_from(folder, path, "-zlz4"),
        "tar": lambda: tar_from(folder, path),
        "cpio": lambda: cpio_from(folder, path),
        "tar.zst": lambda: compressed(tar_from(folder, path), "zstd -1"),
        "sparse": lambda: sparse_from(ext4_from(folder, raw, mib), path),
        "wic": lambda: disk_from(path, "gpt", boot, ext4_from(folder, raw, mib)),
    }[kind]()
