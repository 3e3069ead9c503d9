"""Find and decode the constant tables that a generated binary's code reads."""

import re
import struct
from dataclasses import dataclass
from functools import cached_property

from npuseal.backend import table as layout
from npuseal.policy.elf import Elf
from npuseal.policy.report import UndecidedError


@dataclass(frozen=True)
class Tables:
    elf: Elf

    @cached_property
    def weights(self) -> tuple[int, memoryview]:
        """Their address and their bytes."""
        # The first mark is the real one: any other must lie among the weights, and `find` refuses it if not.
        address = self._marks(layout.WEIGHTS_MAGIC, "table of constants")[0]
        (size,) = struct.unpack("<Q", self._bytes(address + 8, 8))
        return address + 16, self._bytes(address + 16, size)

    def find(self, magic: bytes, what: str) -> int:
        start, weights = self.weights
        places = [place for place in self._marks(magic, what) if not start <= place < start + len(weights)]
        if len(places) != 1:
            raise UndecidedError(f"expected one {what} in read-only memory, found {len(places)}")
        return places[0]

    def graph(self) -> tuple[range, layout.Table]:
        address = self.find(layout.GRAPH_MAGIC, "graph table")
        digit, tensors, steps, words, inputs, outputs, _ = struct.unpack("<B6I", self._bytes(address + 7, 25))
        if (version := digit - ord("0")) not in layout.LAYOUTS:
            raise UndecidedError(f"its graph table has layout {version}, which this npuseal does not know")
        fields, end, parts = layout.LAYOUTS[version], address + 32, []
        for count, width in ((tensors, len(fields.tensor_fields)), (steps, len(fields.step_fields)), (words, 1)):
            parts.append(tuple(struct.iter_unpack(f"<{width}I", self._bytes(end, 4 * width * count))))
            end += 4 * width * count
        flat = tuple(word for (word,) in parts[2])
        return range(address, end), layout.Table(version, parts[0], parts[1], flat, inputs, outputs)

    def pin(self) -> tuple[range, int, str]:
        """Its place, and the NBG's size and SHA-256."""
        address = self.find(layout.PIN_MAGIC, "NBG pin")
        size, digest = struct.unpack("<Q32s", self._bytes(address + 8, 40))
        return range(address, address + 48), size, digest.hex()

    def _marks(self, magic: bytes, what: str) -> list[int]:
        marks = [
            segment.address + found.start()
            for segment in self.elf.segments_of("PT_LOAD")
            if not segment.is_writable
            for found in re.finditer(magic, self.elf.data[segment.offset : segment.offset + segment.file_size])
        ]
        if not marks:
            raise UndecidedError(f"it has no {what} in read-only memory, as npuseal's programs do")
        return marks

    def _bytes(self, address: int, size: int) -> memoryview:
        if (data := self.elf.read_only(address, size)) is None:
            raise UndecidedError(f"the table at {address:#x} runs past the read-only memory that holds it")
        return data
