"""NumPy's file formats, read without pickle and without trusting their headers."""

import io
import math
import tokenize
import zipfile
import zlib

import numpy as np

from npuseal.errors import InputError
from npuseal.graph.model import MAX_TENSOR_BYTES, Array, Arrays

HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


def parse_npy(data: bytes, source: str) -> Array:
    """A C-ordered, little-endian array, however it was saved."""
    stream = io.BytesIO(data)
    try:
        shape, is_fortran, dtype = HEADER_READERS[np.lib.format.read_magic(stream)[0]](stream)
    except (ValueError, KeyError, TypeError, SyntaxError, tokenize.TokenError):
        found = "a Git LFS pointer" if data.startswith(b"version https://") else repr(data[:12])
        raise InputError(f"{source}: expected a .npy file, found {found}", "Write it with numpy.save.") from None
    if dtype.kind not in "iuf":
        raise InputError(f"{source}: expected an array of numbers, found {dtype}")
    expected, found_bytes = math.prod(shape) * dtype.itemsize, len(data) - stream.tell()
    if expected != found_bytes or min(shape, default=1) < 1:
        raise InputError(f"{source}: its header says {dtype}{list(shape)}, but {found_bytes:,} bytes of data follow")
    array = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if is_fortran else "C")
    return np.ascontiguousarray(array, dtype.newbyteorder("<"))


def format_npz(arrays: Arrays) -> bytes:
    """Not numpy.savez, which takes the arrays' names as its own keywords."""
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return stream.getvalue()


def parse_npz(data: bytes, source: str) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TENSOR_BYTES:
                raise InputError(f"{source}: unpacks to more than the limit of {MAX_TENSOR_BYTES:,} bytes")
            return {
                name.removesuffix(".npy"): parse_npy(archive.read(name), f"{source}: {name}")
                for name in archive.namelist()
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"{source}: expected a .npz file: {error}", "Write it with numpy.savez.") from None
