"""Reading within a limit, and writing so that a crash leaves the old file or the new one."""

import contextlib
import fcntl
import os
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from npuseal.errors import InputError

MAX_FILE_BYTES = 2 << 30


def read(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a whole regular file.

    Args:
        path: The file.
        limit: The most bytes that it may hold.

    Returns:
        Its bytes.

    Raises:
        InputError: It cannot be read, is over the limit, or is a folder, device, pipe or socket.

    """
    with opened(path) as stream:
        if (size := os.fstat(stream.fileno()).st_size) > limit:
            raise InputError(f"{path}: {size:,} bytes is over the limit of {limit:,}")
        return stream.read()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file, to read it in pieces.

    Args:
        path: The file.

    Yields:
        Its stream of bytes.

    Raises:
        InputError: It cannot be read, or is a folder, device, pipe or socket.

    """
    try:
        if not stat.S_ISREG(mode := path.stat().st_mode):
            found = "a folder" if stat.S_ISDIR(mode) else "a device, pipe or socket"
            raise InputError(f"{path}: expected a file, found {found}")
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def write(path: Path, data: bytes | memoryview | Iterable[bytes | memoryview], mode: int = 0o644) -> None:
    """Write a file so that a crash leaves the old one or the new one.

    Args:
        path: The file. Missing folders are made.
        data: Its bytes, whole or in pieces.
        mode: Its permissions, whatever the umask is.

    Raises:
        InputError: It cannot be written.

    """
    with replacing(path) as temporary:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            stream.writelines([data] if isinstance(data, bytes | memoryview) else data)
        temporary.chmod(mode)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary name, whose file becomes `path` only if the block succeeds.

    Args:
        path: The file to create or replace. Missing folders are made.

    Yields:
        A name beside `path`, at which the block must make the file.

    Raises:
        InputError: The block or the renaming raised `OSError`.

    """
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Give a temporary name, whose folder becomes `path` only if the block succeeds.

    Args:
        path: The folder to create. Missing folders above it are made.

    Yields:
        A name at which the block must make the folder.

    Raises:
        InputError: Something already has the name.

    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # One level down, what a kill leaves behind is not taken for one of its neighbours.
    with tempfile.TemporaryDirectory(prefix=".new-", dir=path.parent) as scratch:
        yield (draft := Path(scratch, path.name))
        require_new(path)
        draft.rename(path)
    sync(path.parent)


def require_new(path: Path) -> None:
    """Check that a name is free.

    Args:
        path: The name.

    Raises:
        InputError: A file, folder or link has it.

    """
    if os.path.lexists(path):
        raise InputError(f"{path} already exists", "Choose another name, or remove it.")


def sync(path: Path) -> None:
    """Wait until a file or folder is on the disk.

    Args:
        path: The file or folder.

    Raises:
        OSError: It cannot be opened or synced.

    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, waiting: str = "") -> Iterator[int]:
    """Hold a file or folder against other processes and threads that lock it.

    Args:
        path: The folder, or the file, which is created if need be.
        waiting: A line for standard error, should another hold the lock.

    Yields:
        The lock's descriptor. A child process that inherits it holds the lock too.

    Raises:
        OSError: It cannot be opened.

    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.stderr.write(f"npuseal: {waiting}\n" if waiting else "")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)
