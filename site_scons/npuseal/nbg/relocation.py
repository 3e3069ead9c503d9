"""What an NBG gives the NPU once a driver has loaded it, whatever its container.

A driver copies the file's blocks of bytes into memory, and writes an address into each word that a *patch* names.
Versions differ in where they keep the blocks, and in how a patch says what is to be written. A `Program` has none of
that: two files with equal programs put the same bytes in memory, wherever the driver places them.

Each version's rules were read from a loader of that version. This module shares none of them with the repacker.
"""

import hashlib
import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from npuseal.errors import RefusedError
from npuseal.nbg.container import Container, read_container
from npuseal.nbg.layout import COMMANDS, FEATURES, POOL, V1_1E, V2_0, Kind, Source, Type
from npuseal.schema import Bytes

WORD = 0xFFFFFFFF
TP_COMMAND_BYTES = 128  # what the engine reads; newer containers pad it with zeros
CHIP_FEATURES = 0b1111  # the other bits describe the container


class Form(NamedTuple):
    """How a word holds an address."""

    mask: int
    shift: int


WHOLE, ALIGNED, SHIFTED = Form(WORD, 0), Form(WORD & ~63, 0), Form(WORD >> 6, 6)


class Buffer(NamedTuple):
    """Memory that starts at an address of the driver's choice."""

    kind: str  # block, input, output, pool, AXI SRAM or VIP SRAM
    number: int = 0

    def __str__(self) -> str:
        return f"{self.kind} {self.number}" if self.kind in {"block", "input", "output"} else f"the {self.kind}"


class Pointer(NamedTuple):
    position: int  # of the word, in its block
    form: Form
    buffer: Buffer
    offset: int


class Block(NamedTuple):
    name: str  # for messages
    data: bytes  # with zeros where addresses go
    pointers: tuple[Pointer, ...] = ()


class Needs(NamedTuple):
    """What the header asks of the chip and the driver."""

    product: int
    features: int
    cores: int
    pool_bytes: int
    pool_alignment: int
    axi_sram_bytes: int
    vip_sram_bytes: int
    tensors: bytes


@dataclass(frozen=True)
class Program:
    needs: Needs
    operations: tuple[tuple[Kind, Block], ...]  # each with its load states, which go into the command buffer
    blocks: tuple[Block, ...]  # commands, shader code, weights and buffers, in the order of their first use

    @property
    def digest(self) -> str:
        """Bundles seal it, so what is hashed must never change."""
        digest = hashlib.sha256(repr(tuple(self.needs)).encode())
        for kind, block in (*self.operations, *((0, block) for block in self.blocks)):
            pointers = [(each.position, *each.form, *each.buffer, each.offset) for each in block.pointers]
            digest.update(repr((int(kind), len(block.data), pointers)).encode() + block.data)
        return digest.hexdigest()

    def differences(self, other: "Program") -> Iterator[str]:
        for name, own, found in zip(Needs._fields, self.needs, other.needs, strict=True):
            if own != found:
                yield f"the header's {name.replace('_', ' ')}"
        mine, theirs = ([*(states for _, states in each.operations), *each.blocks] for each in (self, other))
        for block, counterpart in zip_longest(mine, theirs, fillvalue=Block("the number of blocks", b"")):
            if block.pointers != counterpart.pointers:
                yield f"the addresses in {block.name}"
            elif block != counterpart:
                yield block.name


class _Patch(NamedTuple):
    is_in_command: int  # or else in the load states
    position: int
    source: int
    number: int
    base: int
    is_transformed: int


def read_program(data: Bytes) -> Program:
    """For a file that `parse` has accepted. Raises RefusedError for what these rules do not cover."""
    return _Reader(read_container(memoryview(data))).program()


class _Reader:
    def __init__(self, file: Container) -> None:
        if file.version >= V2_0:
            raise _unknown(f"version {file.version:#010x}")
        self.file, self.is_old = file, file.version < V1_1E
        self.patches = [_Patch(*each) for each in file.records(Type.PATCHES, "6I")]
        self.numbers: dict[Hashable, int] = {}
        self.blocks: list[Block] = []

    def program(self) -> Program:
        file = self.file
        features, cores = struct.unpack_from("<I4xB", file.data, FEATURES)
        pool, alignment, _, _, axi_sram, _, vip_sram = struct.unpack_from("<7I", file.data, POOL)
        tensors = b"".join(file.content(kind) for kind in (Type.INPUTS, Type.OUTPUTS) if kind in file.sections)
        needs = Needs(file.product, features & CHIP_FEATURES, cores, pool, alignment, axi_sram, vip_sram, tensors)
        operations = [self.operation(index, *each) for index, each in enumerate(file.records(Type.OPERATIONS, "6I"))]
        return Program(needs, tuple(operations), tuple(self.blocks))

    def operation(
        self, index: int, code: int, command: int, _layer: int, states: int, first: int, count: int
    ) -> tuple[Kind, Block]:
        if code not in set(Kind):
            raise _unknown(f"operations of kind {code}")
        kind, patches, name = Kind(code), self.patches[first : first + count], f"operation {index}"
        own = None
        if kind in COMMANDS:
            inside, patches = [p for p in patches if p.is_in_command], [p for p in patches if not p.is_in_command]
            block = self.patched(f"the command of {name}", self.command(kind, command), inside, None)
            own = self.buffer((kind, command), block)
        elif kind == Kind.SHADER:
            (entry,) = self.record(Type.SHADER_OPERATIONS, command, "I")
            own = self.stored(Type.SHADER_TABLE, Type.SHADER_CODE, entry, f"the shader of {name}")
        data = self.entry(Type.LOAD_STATE_TABLE, Type.LOAD_STATES, states)
        return kind, self.patched(f"the load states of {name}", data, patches, own)

    def command(self, kind: Kind, index: int) -> bytes:
        section = COMMANDS[kind]
        (data,) = self.record(section, index, f"{self.file.sections[section].record_size}s")
        return bytes(data[:TP_COMMAND_BYTES] if kind == Kind.TP and not any(data[TP_COMMAND_BYTES:]) else data)

    def patched(self, name: str, original: bytes, patches: list[_Patch], own: Buffer | None) -> Block:
        data, pointers = bytearray(original), []
        for patch in patches:
            if patch.position + 4 > len(data) or patch.is_transformed > 1 or patch.is_in_command > 1:
                raise _unknown(f"the patch {tuple(patch)} in {name}")
            (word,) = struct.unpack_from("<I", data, patch.position)
            form = (ALIGNED if patch.source == Source.COMMAND else SHIFTED) if patch.is_transformed else WHOLE
            kept, offset = _old_rule(patch, form, word) if self.is_old else (word & ~form.mask, patch.base)
            struct.pack_into("<I", data, patch.position, kept)
            pointers.append(Pointer(patch.position, form, self.source(patch, own, name), offset))
        return Block(name, bytes(data), tuple(pointers))

    def source(self, patch: _Patch, own: Buffer | None, user: str) -> Buffer:
        match patch.source:
            case Source.COMMAND if own:
                return own
            case Source.INPUT | Source.OUTPUT:
                return Buffer(Source(patch.source).name.lower(), patch.number)
            case Source.POOL:
                return Buffer("pool")
            case Source.AXI_SRAM | Source.VIP_SRAM:
                return Buffer(Source(patch.source).name.replace("_", " "))
            case Source.COEFFICIENTS:
                return self.stored(Type.COEFFICIENT_TABLE, Type.COEFFICIENTS, patch.number, f"the weights for {user}")
            case Source.READ_BUFFER | Source.WRITTEN_BUFFER:
                return self.stored(Type.DYNAIO_TABLE, Type.DYNAIO_DATA, patch.number, f"a buffer for {user}")
        raise _unknown(f"patches of source {patch.source}")

    def stored(self, table: Type, section: Type, index: int, name: str) -> Buffer:
        return self.buffer((self.is_old or table, index), Block(name, self.entry(table, section, index)))

    def buffer(self, key: Hashable, block: Block) -> Buffer:
        if key not in self.numbers:
            self.numbers[key] = len(self.blocks)
            self.blocks.append(block)
        return Buffer("block", self.numbers[key])

    def entry(self, table: Type, section: Type, index: int) -> bytes:
        if self.is_old:  # one table serves every kind of block
            table, section = Type.COEFFICIENT_TABLE, Type.COEFFICIENTS
        offset, size = self.record(table, index, "II")
        return bytes(self.file.content(section)[offset : offset + size])

    def record(self, section: Type, index: int, fields: str) -> tuple[Any, ...]:
        if index >= self.file.count(section):
            raise RefusedError(f"section {section} has no record {index}")
        return struct.unpack_from(
            f"<{fields}", self.file.content(section), index * self.file.sections[section].record_size
        )


def _old_rule(patch: _Patch, form: Form, word: int) -> tuple[int, int]:
    """The bits that stay, and the offset. Before 0x1001e the word holds the offset, in bytes even if it is shifted."""
    if patch.source == Source.COMMAND:
        return word & ~form.mask, 0
    if patch.source == Source.COEFFICIENTS:  # but for this one
        return word & ~form.mask, (((word & form.mask) << form.shift) - patch.base) & WORD
    if patch.source == Source.POOL:  # even from a shifted field, the whole word is taken
        return 0, (word - patch.base) & WORD
    return word & ~form.mask, ((word & form.mask) - patch.base) & WORD


def _unknown(what: str) -> RefusedError:
    return RefusedError(f"npuseal does not know how a driver relocates {what}")
