"""What images that are one file share: running their tools, and replacing the file in one step."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import stat
import struct
import subprocess
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from npuseal import files
from npuseal.errors import BlockedError, InputError, RefusedError
from npuseal.tools.packages import Tool, require

TIME = 1_700_000_000  # of everything new; e2fsprogs takes 0 to mean now
TIMEOUT_SECONDS = 1800
CHUNK = 1 << 20
REBUILD = "Build or copy the image again."
FROM_DEBIAN = {"cpio", "dump.erofs", "faked-sysv", "fsck.erofs", "img2simg", "mkfs.erofs", "simg2img"}
# Nothing of the user's, such as SOURCE_DATE_EPOCH or e2fsck.conf, may change a tool's result.
ENVIRONMENT = {
    "LC_ALL": "C",
    "TZ": "UTC",
    "E2FSCK_CONFIG": os.devnull,
    **dict.fromkeys(("E2FSPROGS_FAKE_TIME", "E2FSCK_TIME"), str(TIME)),
}

FIEMAP, IS_UNWRITTEN = 0xC020660B, 0x800
FIEMAP_HEAD, FIEMAP_EXTENT = struct.Struct("=QQIII4x"), struct.Struct("=Q8xQ16xI12x")

Completed = subprocess.CompletedProcess[bytes]


class ImageFile:
    """An image held open, so that a reader sees one state of it even while a publisher replaces it."""

    def __init__(self, path: Path, shown: Path) -> None:
        self.shown = shown  # a working copy goes by the name of its image
        try:
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise InputError(f"{shown}: cannot be read: {error.strerror}") from None
        weakref.finalize(self, os.close, self.descriptor)
        if not stat.S_ISREG((status := os.fstat(self.descriptor)).st_mode):
            raise InputError(f"{shown}: expected an image file, found a folder, device or pipe")
        self.size = status.st_size
        self.argument = f"/dev/fd/{self.descriptor}"  # also hides a ? or - in the name from the tools

    def read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self.descriptor, size, offset)
        except OSError as error:
            raise InputError(f"{self.shown}: cannot be read: {error.strerror}") from None

    def copy(self, stream: IO[bytes], extent: range | None = None) -> None:
        """To the end of a new file; by default, all of it. Holes stay holes, and zeros stay zeros.

        The difference matters: a flashing tool skips a hole, and leaves there whatever the device held.
        """
        extent = range(self.size) if extent is None else extent
        shift = stream.tell() - extent.start
        for each in self.allocated(extent):
            stream.seek(each.start + shift)
            stream.writelines(self.read(at, min(CHUNK, each.stop - at)) for at in each[::CHUNK])
        stream.truncate(stream.seek(extent.stop + shift))

    def allocated(self, within: range | None = None) -> Iterator[range]:
        """All but the holes. Some of these may overlap."""
        within = range(self.size) if within is None else within
        for each in (*self._written(within), *self._reserved(within)):
            yield range(max(each.start, within.start), min(each.stop, within.stop))

    def _written(self, within: range) -> Iterator[range]:
        stop = within.start
        try:
            while (start := os.lseek(self.descriptor, stop, os.SEEK_DATA)) < within.stop:
                yield range(start, stop := os.lseek(self.descriptor, start, os.SEEK_HOLE))
        except OSError as error:
            if error.errno != errno.ENXIO:  # only a hole is left
                raise

    def _reserved(self, within: range) -> Iterator[range]:
        """mke2fs clears its tables with fallocate, which `lseek` takes for holes. Not every file system can tell."""
        at = within.start
        while at < within.stop:
            request = FIEMAP_HEAD.pack(at, within.stop - at, 0, 0, 1) + bytes(FIEMAP_EXTENT.size)
            try:
                reply = fcntl.ioctl(self.descriptor, FIEMAP, request)
            except OSError:
                return
            start, length, flags = FIEMAP_EXTENT.unpack_from(reply, FIEMAP_HEAD.size)
            if not length:
                return
            at = start + length
            if flags & IS_UNWRITTEN:
                yield range(start, at)

    def has_data_after(self, offset: int) -> bool:
        extents = self.allocated(range(offset, self.size))
        return any(self.read(at, min(CHUNK, each.stop - at)).strip(b"\0") for each in extents for at in each[::CHUNK])

    def require_size(self, size: int) -> None:
        if self.size < size:
            raise RefusedError(f"{self.shown} is cut short: expected {size:,} bytes, found {self.size:,}", REBUILD)


def command_of(tool: str, *, is_faked: bool = False) -> list[str | Path]:
    """Debian's programs need a newer glibc than the machine may have, so they come with a loader of their own."""
    if tool not in FROM_DEBIAN:
        folder = require(Tool.IMAGE_TOOLS)
        return [folder / ("sbin" if (folder / "sbin" / tool).exists() else "bin") / tool]
    folder = require(Tool.FORMAT_TOOLS)
    glibc, debian = folder / "x86_64-conda-linux-gnu/sysroot/lib64", folder / "debian/usr/lib/x86_64-linux-gnu"
    libraries = ":".join(map(str, (glibc, folder / "lib", debian, debian / "android")))
    preload: list[str | Path] = ["--preload", debian / "libfakeroot/libfakeroot-sysv.so"] if is_faked else []
    return [glibc / "ld-linux-x86-64.so.2", *preload, "--library-path", libraries, folder / "debian/usr/bin" / tool]


def run(
    tool: str,
    *arguments: str | Path,
    image: ImageFile | None = None,
    folder: Path | None = None,
    stdin: bytes = b"",
    stdout: IO[bytes] | Path | int = subprocess.PIPE,
    fakeroot: str = "",
    limit: int = 0,
) -> Completed:
    """`fakeroot` is the key of a session to run it in, and `limit` the size of the largest file that it may write."""
    limiter = [*command_of("prlimit"), f"--fsize={limit}"] if limit else []
    command = [*limiter, *command_of(tool, is_faked=bool(fakeroot)), *arguments]
    try:
        with stdout.open("wb") if isinstance(stdout, Path) else contextlib.nullcontext(stdout) as output:
            return subprocess.run(
                command,
                env=ENVIRONMENT | ({"FAKEROOTKEY": fakeroot, "FAKEROOTDONTTRYCHOWN": "1"} if fakeroot else {}),
                cwd=folder,
                input=stdin,
                stdout=output,
                stderr=subprocess.PIPE,
                pass_fds=[image.descriptor] if image else [],
                timeout=TIMEOUT_SECONDS,
                check=False,
            )
    except subprocess.TimeoutExpired:
        about = f" on {image.shown}" if image else ""
        raise BlockedError(f"{tool} did not finish{about} in {TIMEOUT_SECONDS} s", "Is the image damaged?") from None
    except OSError as error:
        raise BlockedError(f"{tool} cannot be run: {error.strerror}", "Run npuseal doctor.") from None


def said(result: Completed, output: bytes | None = None) -> str:
    """The start of a tool's complaint. It may quote the image, so control characters stay off the terminal."""
    lines = (result.stderr if output is None else output).decode(errors="replace").split("\n")
    text = "; ".join([line.strip() for line in lines if line.strip()][:4])[:600]
    status = signal.strsignal(-result.returncode) if result.returncode < 0 else f"exit status {result.returncode}"
    return "".join(letter if letter.isprintable() else "?" for letter in text) or str(status)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name in an empty folder; what is made there becomes `path` only if the block succeeds."""
    real = Path(os.path.realpath(path))
    folder = real.with_name(f".{real.name}.tmp")  # a fixed name, so that what a killed run left is cleared
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700, parents=True)
        yield (copy := folder / "image")
        if real.exists():
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(copy, real.stat().st_uid, real.stat().st_gid)
            shutil.copymode(real, copy)
        files.sync(copy)
        copy.replace(real)
        files.sync(real.parent)
    except OSError as error:
        hint = f"{real.parent} must be writable and have room for a working copy of the image."
        raise InputError(f"{path}: cannot be written: {error.strerror}", hint) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
