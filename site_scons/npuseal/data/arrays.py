"""NumPy's file formats, read without pickle and without trusting their headers."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from npuseal.errors import InputError
from npuseal.graph.model import MAX_TENSOR_BYTES, Array, Arrays, Shape

# Version 3 differs from 2 only in the encoding of fields' names, which an array of numbers does not have.
HEADER_READERS = {1: np.lib.format.read_array_header_1_0, **dict.fromkeys((2, 3), np.lib.format.read_array_header_2_0)}


def parse_npy(data: bytes, source: str) -> Array:
    """A C-ordered, little-endian array, however it was saved."""
    shape, is_fortran, dtype, start = _header(data, source)
    _require_size(source, shape, dtype, len(data) - start)
    array = np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if is_fortran else "C")
    return np.ascontiguousarray(array, dtype.newbyteorder("<"))


def read_npy(head: bytes, rest: BinaryIO, source: str, row_size: int, rows: int) -> Iterator[Array]:
    """So many rows at a time, if they have `row_size` values each; or else the whole array. `head` holds the header."""
    shape, is_fortran, dtype, start = _header(head, source)
    if is_fortran or math.prod(shape[1:]) != row_size or min(shape, default=0) < 1:
        yield parse_npy(head + rest.read(MAX_TENSOR_BYTES), source)
        return
    pending, step, total = head[start:], rows * row_size * dtype.itemsize, 0
    while data := pending + rest.read(max(step - len(pending), -len(pending) % (step // rows))):
        pending, total = b"", total + len(data)
        if len(data) % (row_size * dtype.itemsize):
            break
        yield np.frombuffer(data, dtype).reshape(-1, *shape[1:]).astype(dtype.newbyteorder("<"))
    _require_size(source, shape, dtype, total)


def _header(data: bytes, source: str) -> tuple[Shape, bool, np.dtype[Any], int]:
    """The shape, whether it is in Fortran's order, the type, and where the values start."""
    stream = io.BytesIO(data)
    try:
        shape, is_fortran, dtype = HEADER_READERS[np.lib.format.read_magic(stream)[0]](stream)
    except (ValueError, KeyError, TypeError, SyntaxError, tokenize.TokenError):
        found = "a Git LFS pointer" if data.startswith(b"version https://") else repr(data[:12])
        raise InputError(f"{source}: expected a .npy file, found {found}", "Write it with numpy.save.") from None
    if dtype.kind not in "iuf":
        raise InputError(f"{source}: expected an array of numbers, found {dtype}")
    return shape, is_fortran, dtype, stream.tell()


def _require_size(source: str, shape: Shape, dtype: np.dtype[Any], found: int) -> None:
    if 0 in shape:
        raise InputError(f"{source}: expected values, found an empty {dtype}{list(shape)}")
    if math.prod(shape) * dtype.itemsize != found or min(shape, default=1) < 1:
        raise InputError(f"{source}: its header says {dtype}{list(shape)}, but {found:,} bytes of data follow")


def format_npz(arrays: Arrays) -> bytes:
    """Not numpy.savez, which takes the arrays' names as its own keywords."""
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return stream.getvalue()


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """No more than it claims to hold. Python keeps to that only for NumPy's two methods, and only if given a size."""
    if member.compress_type not in {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise ValueError(f"{member.filename!r} is compressed otherwise than NumPy does it")
    with archive.open(member) as stream:
        return stream.read(member.file_size)


def parse_npz(data: bytes, source: str) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TENSOR_BYTES:
                raise InputError(f"{source}: unpacks to more than the limit of {MAX_TENSOR_BYTES:,} bytes")
            return {
                each.filename.removesuffix(".npy"): parse_npy(_unpacked(archive, each), f"{source}: {each.filename}")
                for each in archive.infolist()
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"{source}: expected a .npz file: {error}", "Write it with numpy.savez.") from None
