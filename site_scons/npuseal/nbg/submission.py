"""Hold what a driver submitted to the virtual kernel against the program that its NBG prescribes.

The driver chooses every buffer's address. The first pointer to a buffer shows its choice, and all others must agree.
"""

import bisect
import itertools
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npuseal.errors import RefusedError
from npuseal.nbg.layout import Kind
from npuseal.nbg.relocation import WORD, Block, Buffer, Program


@dataclass(frozen=True)
class Submission:
    commands: bytes  # every command buffer, in order
    memory: dict[int, bytes]  # by the NPU's address, as it was when the last was submitted
    sram: dict[Buffer, range]  # the addresses that the kernel offered


def parse_memory(data: bytes) -> dict[int, bytes]:
    """The kernel's record: each node's address, size and bytes."""
    memory, start = {}, 0
    while start + 16 <= len(data):
        address, size = struct.unpack_from("<QQ", data, start)
        memory[address], start = data[start + 16 : start + 16 + size], start + 16 + size
    return memory


def check_submission(program: Program, found: Submission, inputs: Sequence[bytes], outputs: Sequence[bytes]) -> None:
    """`inputs` are the tensors that the runner was given, and `outputs` those that it gave. Raises RefusedError."""
    judge, position = _Judge(program, found), 0
    for kind, states in program.operations:
        if kind in {Kind.START, Kind.END}:  # the driver sets the chip up in its own way
            continue
        if not (match := _pattern(states).search(found.commands, position)):
            raise RefusedError(f"the command buffer lacks {states.name}")
        judge.compare(states, match[0])
        position = match.end()
    judge.check_buffers(inputs, outputs)


def marks(address: int, size: int) -> bytes:
    """What the kernel writes where nothing else was written, in place of the NPU's results."""
    return (
        ((np.arange(address, address + size, dtype=np.uint32) * np.uint32(2654435761)) >> 24).astype(np.uint8).tobytes()
    )


def _pattern(block: Block) -> re.Pattern[bytes]:
    starts = sorted({each.position for each in block.pointers})
    pieces = (block.data[a:b] for a, b in zip([0, *(start + 4 for start in starts)], [*starts, None], strict=True))
    return re.compile(b"....".join(map(re.escape, pieces)), re.DOTALL)


class _Judge:
    def __init__(self, program: Program, found: Submission) -> None:
        self.program, self.found, self.starts = program, found, sorted(found.memory)
        self.addresses: dict[Buffer, int] = {}

    def compare(self, block: Block, found: bytes) -> None:
        """Goes on to the blocks that this one is the first to point to."""
        expected, new = bytearray(block.data), []
        for position, (mask, shift), buffer, offset in block.pointers:
            (word,), (kept,) = (struct.unpack_from("<I", each, position) for each in (found, expected))
            if buffer not in self.addresses:
                self.addresses[buffer] = ((word & mask) << shift) - (offset >> shift << shift) & WORD
                new.append(buffer)
            struct.pack_into("<I", expected, position, kept | (self.addresses[buffer] + offset) >> shift & mask)
        if expected != found:
            at = next(i for i, (a, b) in enumerate(zip(expected, found, strict=True)) if a != b) // 4 * 4
            wanted, got = (int.from_bytes(each[at : at + 4], "little") for each in (expected, found))
            raise RefusedError(f"{block.name}: expected {wanted:#010x} at byte {at}, found {got:#010x}")
        for buffer in new:
            if buffer.kind == "block":
                inner = self.program.blocks[buffer.number]
                self.compare(inner, self.read(buffer, len(inner.data), inner.name))

    def read(self, buffer: Buffer, size: int, name: str) -> bytes:
        address = self.addresses[buffer]
        start = self.starts[bisect.bisect(self.starts, address) - 1] if self.starts else 0
        data = self.found.memory.get(start, b"")[address - start : address - start + size] if start <= address else b""
        if len(data) != size:
            raise RefusedError(f"{name}: the driver gave the NPU no {size:,} bytes at {address:#010x}")
        return data

    def check_buffers(self, inputs: Sequence[bytes], outputs: Sequence[bytes]) -> None:
        needs, spans = self.program.needs, []
        sizes = {Buffer("pool"): needs.pool_bytes}
        sizes |= {Buffer("AXI SRAM"): needs.axi_sram_bytes, Buffer("VIP SRAM"): needs.vip_sram_bytes}
        sizes |= {Buffer("block", number): len(block.data) for number, block in enumerate(self.program.blocks)}
        tensors = {Buffer("input", number): data for number, data in enumerate(inputs)}
        tensors |= {Buffer("output", number): data for number, data in enumerate(outputs)}
        sizes |= {buffer: len(data) for buffer, data in tensors.items()}
        for buffer, address in self.addresses.items():
            size = sizes.get(buffer, 0)
            if buffer in self.found.sram:
                offered = self.found.sram[buffer]
                if not offered.start <= address <= address + size <= offered.stop:
                    raise RefusedError(f"{buffer}: {size:,} bytes at {address:#010x} are not all on the chip")
                continue
            data = self.read(buffer, size, str(buffer))
            if buffer.kind == "input" and data != tensors.get(buffer):
                raise RefusedError(f"{buffer}: the NPU would read it elsewhere than the runner wrote it")
            if buffer.kind == "output" and marks(address, size) != tensors.get(buffer):
                raise RefusedError(f"{buffer}: the NPU would write it elsewhere than the runner reads it")
            spans.append((address, address + size, buffer))
        spans.sort()
        for (_, end, first), (start, _, second) in itertools.pairwise(spans):
            if start < end:
                raise RefusedError(f"{first} and {second} overlap")
