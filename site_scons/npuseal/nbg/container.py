"""The outer structure: where the sections are, and that every byte has exactly one owner."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from npuseal.errors import RefusedError
from npuseal.nbg.layout import V1_14, V1_SLOTS, V2_0, VERSIONS, Type, record_sizes
from npuseal.nbg.model import Region, Section

DAMAGED = "The file is damaged or incomplete. Compile the graph again, or fetch a fresh copy."

V1_HEADER, V2_HEADER = 376, 60
V2_ENTRY = struct.Struct("<IQQ8xII8x")
V2_REQUIRED = (Type.NETWORK, Type.CHECKSUMS, Type.INPUTS, Type.OUTPUTS, Type.LAYERS, Type.OPERATIONS)
MAX_SECTIONS = 256  # real files have about 20

# Patterns search a memoryview in place.
NOT_ZERO = re.compile(rb"[^\x00]")
NOT_ASCII = re.compile(rb"[^\x00-\x7f]")


def fault(what: str, expected: object, found: object) -> RefusedError:
    return RefusedError(f"{what}: expected {expected}, found {found}", DAMAGED)


def expect(what: str, expected: object, found: object) -> None:
    if found != expected:
        raise fault(what, expected, found)


def expect_zeros(what: str, data: memoryview, start: int, end: int) -> None:
    if stray := NOT_ZERO.search(data, start, end):
        raise fault(what, "zeros", f"{data[stray.start()]:#04x} at offset {stray.start()}")


def take(what: str, data: memoryview, offset: int, size: int) -> memoryview:
    if offset + size > len(data):
        raise fault(what, f"a file of at least {offset + size:,} bytes", f"{len(data):,}")
    return data[offset : offset + size]


@dataclass(frozen=True)
class Container:
    """A file whose sections are in bounds, disjoint and made of whole records."""

    data: memoryview
    version: int
    product: int
    sections: dict[int, Section]  # by type, in file order
    regions: tuple[Region, ...]

    def content(self, kind: int) -> memoryview:
        section = self.sections[kind]
        return self.data[section.offset : section.offset + section.size]

    def count(self, kind: int) -> int:
        return self.sections[kind].records if kind in self.sections else 0

    def records(self, kind: int, fields: str) -> Iterator[tuple[Any, ...]]:
        """The leading `fields`, a struct format, of each record. An absent section has no records."""
        if kind not in self.sections:
            return iter(())
        rest = self.sections[kind].record_size - struct.calcsize(f"<{fields}")
        return struct.iter_unpack(f"<{fields}{rest}x", self.content(kind))


def read_container(data: memoryview) -> Container:
    version, product = struct.unpack("<4xII", take("header", data, 0, 12))
    if version not in VERSIONS:
        raise RefusedError(
            f"the layout of version {version:#010x} (product {product:#010x}) is unknown",
            f"Use a compiler that writes one of: {', '.join(f'{known:#010x}' for known in VERSIONS)}.",
        )
    regions, listed = (_v2_directory if version >= V2_0 else _v1_directory)(data, version)
    sections: dict[int, Section] = {}
    for section in listed:
        if section.type in sections:
            raise fault("directory", "each section type once", f"{section.type} twice")
        sections[section.type] = section
        regions += _claim(data, section, regions[-1])
    end = regions[-1].end
    if version >= V2_0:
        expect("bytes after the last section", 0, len(data) - end)
        if missing := [str(kind) for kind in V2_REQUIRED if kind not in sections]:
            raise fault("directory", f"section {', '.join(missing)}", "none")
    elif end < len(data):
        if stray := NOT_ASCII.search(data, end):
            raise fault("trailer", "ASCII", f"{data[stray.start()]:#04x} at offset {stray.start()}")
        regions.append(Region("trailer", end, len(data) - end))
    return Container(data, version, product, sections, tuple(regions))


def _claim(data: memoryview, section: Section, previous: Region) -> Iterator[Region]:
    """The regions from the end of `previous` to the end of `section`."""
    owner = f"section {section.type}"
    take(owner, data, section.offset, section.size)
    if section.offset < previous.end:
        raise fault(f"{owner} overlaps {previous.owner}", f"offset {previous.end} or more", section.offset)
    if 0 in {section.size, section.record_size} or section.size % section.record_size:
        raise fault(owner, f"one or more whole records of {section.record_size} bytes", f"{section.size} bytes")
    if section.offset > previous.end:
        expect_zeros(f"padding before {owner}", data, previous.end, section.offset)
        yield Region("padding", previous.end, section.offset - previous.end)
    yield Region(owner, section.offset, section.size)


def _v1_directory(data: memoryview, version: int) -> tuple[list[Region], list[Section]]:
    directory = take("directory", data, V1_HEADER, 8 * V1_SLOTS[version])
    sizes = record_sizes(version)
    # A slot's number is its type, except that the coefficients began life in slots 5 and 6.
    moved = {5: Type.COEFFICIENT_TABLE.value, 6: Type.COEFFICIENTS.value} if version <= V1_14 else {}
    sections = []
    for slot, (offset, size) in enumerate(struct.iter_unpack("<II", directory), 1):
        kind = moved.get(slot, slot)
        if size:  # the offset of an empty slot is a leftover
            engine = kind in {Type.NN_COMMANDS, Type.TP_COMMANDS}
            record_size = _v1_command_size(data, kind) if engine else sizes.get(kind, 1)
            sections.append(Section(kind, offset, size, record_size))
    sections.sort(key=lambda section: section.offset)
    return [Region("header", 0, V1_HEADER), Region("directory", V1_HEADER, len(directory))], sections


def _v1_command_size(data: memoryview, kind: int) -> int:
    code = data[92] >> (2 if kind == Type.NN_COMMANDS else 5) & 3
    if code > 1:
        raise fault(f"command size code of section {kind}", "0 or 1", code)
    return (128, 192)[code]


def _v2_directory(data: memoryview, version: int) -> tuple[list[Region], list[Section]]:
    size, *subheaders, offset, entry_size, count = struct.unpack("<16xQ3I12x3I", take("header", data, 0, V2_HEADER))
    expect("file size", size, len(data))
    expect("offset, size and number of sub-headers", [48, 12, 1], subheaders)
    expect("offset and entry size of the directory", [V2_HEADER, V2_ENTRY.size], [offset, entry_size])
    if count > MAX_SECTIONS:
        raise fault("directory", f"at most {MAX_SECTIONS} entries", count)
    directory = take("directory", data, offset, entry_size * count)
    sizes = record_sizes(version)
    sections = []
    end = V2_HEADER + len(directory)
    for kind, offset, size, alignment, record_size in V2_ENTRY.iter_unpack(directory):
        expect(f"offset of section {kind}", end + -end % (alignment or 1), offset)
        expect(f"record size of section {kind}", sizes.get(kind, record_size), record_size)
        sections.append(Section(kind, offset, size, record_size))
        end = offset + size
    return [Region("header", 0, V2_HEADER), Region("directory", V2_HEADER, len(directory))], sections
