"""What images that are one file share: running their tools, and replacing the file in one step."""

import contextlib
import os
import posixpath
import shutil
import signal
import stat
import subprocess
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from npuseal import files
from npuseal.errors import BlockedError, InputError, RefusedError
from npuseal.images.tree import Changes, Tree
from npuseal.tools.packages import Tool, require

TIME = 1_700_000_000  # of everything new; e2fsprogs takes 0 to mean now
TIMEOUT_SECONDS = 1800
REBUILD = "Build or copy the image again."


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

    def require_size(self, size: int) -> None:
        if self.size < size:
            raise RefusedError(f"{self.shown} is cut short: expected {size:,} bytes, found {self.size:,}", REBUILD)


def run(
    tool: str,
    *arguments: str | Path,
    image: ImageFile | None = None,
    folder: Path | None = None,
    stdout: IO[bytes] | int = subprocess.PIPE,
) -> subprocess.CompletedProcess[bytes]:
    program = require(Tool.IMAGE_TOOLS) / "bin" / tool
    try:
        return subprocess.run(
            [program, *arguments],
            # Nothing of the user's, such as SOURCE_DATE_EPOCH or e2fsck.conf, may change the result.
            env={"LC_ALL": "C", "TZ": "UTC", "E2FSPROGS_FAKE_TIME": str(TIME), "E2FSCK_CONFIG": os.devnull},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            pass_fds=[image.descriptor] if image else [],
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        about = f" on {image.shown}" if image else ""
        raise BlockedError(f"{tool} did not finish{about} in {TIMEOUT_SECONDS} s", "Is the image damaged?") from None
    except OSError as error:
        raise BlockedError(f"{program} cannot be run: {error.strerror}", "Run npuseal doctor.") from None


def said(result: subprocess.CompletedProcess[bytes], output: bytes | None = None) -> str:
    """The start of a tool's complaint. It may quote the image, so control characters stay off the terminal."""
    lines = (result.stderr if output is None else output).decode(errors="replace").split("\n")
    text = "; ".join([line.strip() for line in lines if line.strip()][:4])[:600]
    status = signal.strsignal(-result.returncode) if result.returncode < 0 else f"exit status {result.returncode}"
    return "".join(letter if letter.isprintable() else "?" for letter in text) or str(status)


def new_folders(tree: Tree, changes: Changes) -> list[str]:
    """The folders that the changes need and the tree lacks, parents first."""
    missing = set()
    for path in changes:
        if (entry := tree.find(path)) and entry.kind not in {"file", "link"}:
            raise RefusedError(f"{path} in the image: expected a file, a link or nothing, found: {entry.kind}")
        folder = path
        while (folder := posixpath.dirname(folder)) != "/":
            if (entry := tree.find(folder)) is None:
                missing.add(folder)
            elif entry.kind != "folder":
                raise RefusedError(f"{folder} in the image: expected a folder, found: {entry.kind}")
    return sorted(missing)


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
