"""Image files, made as a device's own build would make them."""

import os
import shutil
import subprocess

import pytest

from npuseal.tools.packages import Tool, require


def call(*command, status=0, **options):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, timeout=120, check=False, **options)
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def pinned(name):
    return require(Tool.IMAGE_TOOLS) / "bin" / name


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
