"""Move the vendor's NBG into an older container, as objcopy would. No command, weight or shader is made here.

Loaders accept wrong repacks without a word, so `repack` returns only a file that relocates as the original does.
"""

import struct
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from npuseal.errors import RefusedError
from npuseal.nbg.container import V1_HEADER, Container, read_container
from npuseal.nbg.layout import (
    COMMANDS,
    CRC,
    FEATURES,
    PAIRS,
    POOL,
    V1_0F,
    V1_1E,
    V1_14,
    V1_20,
    V1_SLOTS,
    Kind,
    Source,
    Type,
    record_sizes,
)
from npuseal.nbg.parser import parse
from npuseal.nbg.relocation import read_program
from npuseal.schema import Bytes
from npuseal.targets.target import Target

CONTAINERS = (V1_0F, V1_14, V1_1E, V1_20)
# How many bytes of the header's features each version has, and which bits of their first word.
KNOWN_FEATURES = {V1_0F: (9, 0b11111), V1_14: (16, 0b1111111), V1_1E: (256, 0xFFFFFFFF)}
JOINED_TABLE, JOINED_DATA = 5, 6  # the slots that hold every kind of block before 0x1001e
JOINED = (Type.COEFFICIENT_TABLE, Type.SHADER_TABLE, Type.DYNAIO_TABLE, Type.LOAD_STATE_TABLE)
# Loaders read the blocks last, and in this order.
ALIGNMENTS = {
    JOINED_DATA: 256,
    Type.COEFFICIENTS: 256,
    Type.SHADER_CODE: 256,
    Type.DYNAIO_DATA: 64,
    Type.LOAD_STATES: 64,
}

# The words of an operation's record, and of a patch's.
KIND, COMMAND, LAYER, STATES, FIRST_PATCH, PATCH_COUNT = range(6)
IS_IN_COMMAND, POSITION, SOURCE, INDEX, OFFSET, IS_SHIFTED = range(6)
NO_LAYER = 0xFFFF
SHIFTED_FIELD = (1 << 26) - 1

Words = NDArray[np.uint32]
Sections = dict[int, Words]  # a row for each record


def container_for(target: Target) -> int:
    """The newest that the board's stock firmware loads, as far as npuseal can write one."""
    accepted = [version for version in CONTAINERS if version in target.nbg_versions] or [V1_20]
    newest = target.firmware.newest_nbg_version if target.firmware else V1_20
    return max((version for version in accepted if version <= newest), default=accepted[0])


def as_the_simulator_reads(data: Bytes) -> bytes:
    """In an old container, a driver wants a shifted field's offset in bytes, and the simulator wants it shifted."""
    file, adapted = read_container(memoryview(data)), bytearray(data)
    if file.version < V1_1E:
        sections = _records(file, adapted)
        for operation, patch in _patches(sections):
            if patch[IS_IN_COMMAND] and patch[IS_SHIFTED] and patch[SOURCE] != Source.COEFFICIENTS:
                word = _in_command(sections, operation, patch)
                word[:] = word & ~np.uint32(SHIFTED_FIELD) | (word & SHIFTED_FIELD) >> 6
    return bytes(adapted)


class _CannotHoldError(Exception):
    """The text completes "it cannot hold"."""


def repack(original: Bytes, version: int, source: str) -> bytes:
    """`original` is the simulator's, and has been parsed."""
    if version == V1_20:
        return bytes(original)
    try:
        repacked = _rewritten(read_container(memoryview(original)), version)
    except _CannotHoldError as error:
        hint = "Choose a newer container with nbg_version=, if the board's driver loads one."
        raise RefusedError(f"{source}: version {version:#010x} cannot hold {error}", hint) from None
    parse(repacked, f"{source}, repacked")
    require_same_program(original, repacked, source)
    return repacked


def require_same_program(original: Bytes, repacked: Bytes, source: str) -> None:
    if difference := next(read_program(original).differences(read_program(repacked)), None):
        raise RefusedError(
            f"{source}: once relocated, the repacked NBG differs from the vendor's in {difference}",
            "It would load, and compute nonsense. With nbg_version=0x10020 nothing is repacked.",
        )


def _rewritten(file: Container, version: int) -> bytes:
    if unknown := [kind for kind in file.sections if kind not in set(Type)]:
        raise _CannotHoldError(f"section {unknown[0]}")
    data = bytearray(file.data)
    header, sections = data[:V1_HEADER], _records(file, data)
    size, bits = KNOWN_FEATURES[version]
    struct.pack_into("<I", header, 4, version)
    struct.pack_into("<I", header, FEATURES, struct.unpack_from("<I", header, FEATURES)[0] & bits)
    header[FEATURES + size : POOL] = bytes(POOL - FEATURES - size)
    if version < V1_1E:
        _move_offsets(sections)
        _join_blocks(sections)
        _shorten_records(sections, version)
    return _laid_out(header, sections, version)


def _move_offsets(sections: Sections) -> None:
    """A new patch carries its offset. An old one finds it in the word that it patches."""
    for operation, patch in _patches(sections):
        if patch[IS_SHIFTED] and patch[OFFSET] > SHIFTED_FIELD:
            raise _CannotHoldError(f"an offset of {patch[OFFSET]:,} bytes in a field of 26 bits")
        if patch[SOURCE] == Source.COMMAND:
            continue
        if patch[IS_IN_COMMAND] and operation[KIND] != Kind.START:  # the start record's say so too, and mean its states
            word = _in_command(sections, operation, patch)
        else:
            start = sections[Type.LOAD_STATE_TABLE][operation[STATES], 0] + patch[POSITION]
            word = sections[Type.LOAD_STATES][start : start + 4].ravel().view("<u4")
        word[:] = (word & ~np.uint32(SHIFTED_FIELD) if patch[IS_SHIFTED] else 0) | patch[OFFSET]
        patch[OFFSET] = 0
    if sections[Type.PATCHES][:, OFFSET].any():
        raise _CannotHoldError("an offset in a start-up operation")


def _join_blocks(sections: Sections) -> None:
    """The four tables become one, so every index into the last three moves."""
    table: list[tuple[int, int]] = []
    data, first = bytearray(), {}
    for kind in JOINED:
        first[kind], content = len(table), sections.pop(PAIRS[kind], np.empty(0)).tobytes()
        for offset, size in sections.pop(kind, ()):
            data += bytes(-len(data) % (256 if kind == Type.SHADER_TABLE else 64))
            table.append((len(data), size))
            data += content[offset : offset + size]
    sections[JOINED_TABLE], sections[JOINED_DATA] = np.array(table, "<u4"), np.frombuffer(data, np.uint8)
    operations = sections[Type.OPERATIONS]
    operations[operations[:, KIND] == Kind.START, LAYER] = NO_LAYER
    operations[:, STATES] += first[Type.LOAD_STATE_TABLE]
    for _, patch in _patches(sections):
        if patch[SOURCE] in {Source.READ_BUFFER, Source.WRITTEN_BUFFER}:
            patch[INDEX] += first[Type.DYNAIO_TABLE]
    if Type.SHADER_OPERATIONS in sections:
        sections[Type.SHADER_OPERATIONS][:, 0] += first[Type.SHADER_TABLE]


def _shorten_records(sections: Sections, version: int) -> None:
    sizes = record_sizes(version)
    sections[Type.OPERATIONS] = sections[Type.OPERATIONS][:, :-1]  # the last word only numbers them
    shorter = {
        Type.OPERATIONS: ("an operation", sizes[Type.OPERATIONS]),
        Type.PATCHES: ("a patch", sizes[Type.PATCHES]),
    }
    if version == V1_0F and Type.TP_COMMANDS in sections:
        shorter[Type.TP_COMMANDS] = "a TP command", 128
    for kind, (what, size) in shorter.items():
        if sections[kind][:, size // 4 :].any():
            raise _CannotHoldError(f"{what} of more than {size} bytes")
        sections[kind] = sections[kind][:, : size // 4]


def _laid_out(header: bytearray, sections: Sections, version: int) -> bytes:
    slots, body = bytearray(8 * V1_SLOTS[version]), bytearray()
    start, tables = len(header) + len(slots), [kind for kind in sections if kind not in ALIGNMENTS]
    for kind in (*tables, *(kind for kind in ALIGNMENTS if kind in sections)):
        body += bytes(-(start + len(body)) % ALIGNMENTS.get(kind, 1))
        struct.pack_into("<II", slots, 8 * (kind - 1), start + len(body), sections[kind].nbytes)
        body += sections[kind].tobytes()
    data = header + slots + body
    if version >= V1_1E:
        struct.pack_into("<I", data, CRC, 0)
        struct.pack_into("<I", data, CRC, zlib.crc32(data))
    return bytes(data)


def _records(file: Container, data: bytearray) -> Sections:
    """Views of `data`, which is a copy of the file. A section of raw bytes has a byte in each row."""
    return {
        kind: np.frombuffer(
            memoryview(data)[each.offset : each.offset + each.size], "<u4" if each.record_size > 1 else "u1"
        ).reshape(each.records, -1)
        for kind, each in file.sections.items()
    }


def _patches(sections: Sections) -> Iterator[tuple[Words, Words]]:
    for operation in sections[Type.OPERATIONS]:
        if operation[KIND] in set(Kind) and operation[PATCH_COUNT]:
            yield from (
                (operation, each) for each in sections[Type.PATCHES][operation[FIRST_PATCH] :][: operation[PATCH_COUNT]]
            )


def _in_command(sections: Sections, operation: Words, patch: Words) -> Words:
    """The word that a patch names, as a view. It is empty if there is no such word."""
    if operation[KIND] not in COMMANDS:
        return patch[:0]
    command: Words = sections[COMMANDS[operation[KIND]]][operation[COMMAND]]
    return command[patch[POSITION] // 4 :][:1]
