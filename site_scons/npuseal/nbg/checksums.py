"""The file's CRC and, in v2, those of its sections, all from one pass over the bytes."""

import struct
import zlib
from collections.abc import Iterator

from npuseal.nbg.container import Container, fault
from npuseal.nbg.layout import V2_0, Type

CHECKSUMMED = (Type.NN_COMMANDS, Type.TP_COMMANDS, Type.COEFFICIENTS, Type.SHADER_CODE, Type.LOAD_STATES)

# CRC-32 writes polynomials with the lowest power in the highest bit.
POLYNOMIAL, X_TO_THE_8 = 0xEDB88320, 1 << 23


def stored_crc(file: Container) -> int:
    return int(struct.unpack_from("<I", file.data, _crc_offset(file))[0])


def mismatches(file: Container) -> Iterator[tuple[str, int, int]]:
    """What each wrong checksum covers, with its stored and its actual value."""
    stored = _stored_section_crcs(file)
    actual = {kind: zlib.crc32(file.content(kind)) for kind in stored}
    crc = _crc_of_contents(file, actual) if file.version == V2_0 else _crc_of_file(file, actual)
    yield from ((f"section {kind}", stored[kind], actual[kind]) for kind in stored if stored[kind] != actual[kind])
    if crc != stored_crc(file):
        yield "the file", stored_crc(file), crc


def _crc_offset(file: Container) -> int:
    return 12 if file.version >= V2_0 else 108


def _stored_section_crcs(file: Container) -> dict[int, int]:
    if file.version < V2_0:
        return {}
    what = f"section {Type.CHECKSUMS}"
    stored: dict[int, int] = {}
    for kind, crc in file.records(Type.CHECKSUMS, "II"):
        if kind in stored or kind not in file.sections:
            raise fault(what, "one CRC per section present", f"a spare one for {kind}")
        stored[kind] = crc
    for kind in CHECKSUMMED:
        if kind in file.sections and kind not in stored:
            raise fault(what, f"a CRC for section {kind}", "none")
    return stored


def _crc_of_file(file: Container, known: dict[int, int]) -> int:
    """Every byte, with the CRC's own four as zeros. Sections with a `known` CRC are not read again."""
    crc = zlib.crc32(bytes(4), zlib.crc32(file.data[: _crc_offset(file)]))
    position = _crc_offset(file) + 4
    for kind, section in file.sections.items():
        if kind in known:
            crc = _join(zlib.crc32(file.data[position : section.offset], crc), known[kind], section.size)
            position = section.offset + section.size
    return zlib.crc32(file.data[position:], crc)


def _crc_of_contents(file: Container, known: dict[int, int]) -> int:
    """The sections alone, with their stored CRCs as zeros. This leaves the header unprotected."""
    crc = 0
    for kind, section in file.sections.items():
        if kind == Type.CHECKSUMS:
            crc = zlib.crc32(b"".join(listed + bytes(4) for (listed,) in file.records(kind, "4s")), crc)
        elif kind in known:
            crc = _join(crc, known[kind], section.size)
        else:
            crc = zlib.crc32(file.content(kind), crc)
    return crc


def _join(head: int, tail: int, tail_size: int) -> int:
    """The CRC of two parts from the CRC of each: zlib's crc32_combine, which Python does not expose.

    Each byte appended multiplies the head's CRC by x^8, so raise that to `tail_size` by squaring.
    """
    power = X_TO_THE_8
    for bit in range(tail_size.bit_length()):
        if tail_size >> bit & 1:
            head = _multiply(head, power)
        power = _multiply(power, power)
    return head ^ tail


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (POLYNOMIAL if b & 1 else 0)
    return product
