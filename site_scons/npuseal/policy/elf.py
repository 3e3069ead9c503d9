"""An ELF file as the dynamic loader sees it. Section headers can lie or be absent, so they only name functions.

pyelftools reads the headers. The big tables are unpacked here, as it takes seconds over a large library.
"""

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.enums import ENUM_D_TAG_COMMON
from elftools.elf.structs import ELFStructs

from npuseal.errors import InputError
from npuseal.schema import Bytes

MAX_TABLE_ENTRIES = 4_000_000
MAX_NAME_BYTES = 1 << 16
TAGS = {number: name.removeprefix("DT_") for name, number in ENUM_D_TAG_COMMON.items() if isinstance(number, int)}
TAGS[32] = "PREINIT_ARRAY"  # shares its number with a marker

MACHINES = {"EM_AARCH64": "AArch64", "EM_X86_64": "x86-64", "EM_386": "x86", "EM_ARM": "32-bit Arm"}


class Segment(NamedTuple):
    type: str
    flags: int
    offset: int
    address: int
    file_size: int
    memory_size: int

    @property
    def is_executable(self) -> bool:
        return bool(self.flags & 1)

    @property
    def is_writable(self) -> bool:
        return bool(self.flags & 2)

    def holds(self, address: int, size: int = 1) -> bool:
        return self.address <= address and address + size <= self.address + self.memory_size


class Symbol(NamedTuple):
    name: str
    address: int
    is_defined: bool
    is_weak: bool
    is_function: bool
    version: str = ""


class Relocation(NamedTuple):
    address: int
    type: int
    symbol: int
    addend: int


@dataclass(frozen=True)
class Elf:
    data: memoryview
    machine: str
    type: str
    entry: int
    segments: list[Segment]
    tags: dict[str, int]
    interpreter: str
    needed: list[str]
    soname: str
    search_paths: list[str]  # RPATH and RUNPATH
    runpaths: list[str]  # RUNPATH alone
    symbols: list[Symbol]  # the dynamic ones, by index
    version_needs: dict[str, list[str]]  # by library
    version_definitions: list[str]
    relocations: list[Relocation]
    functions: dict[int, str]  # names by address, if it is not stripped

    @property
    def is_static(self) -> bool:
        return not self.needed and not self.interpreter

    @property
    def imports(self) -> list[Symbol]:
        return [symbol for symbol in self.symbols if symbol.name and not symbol.is_defined]

    def segments_of(self, kind: str) -> list[Segment]:
        return [segment for segment in self.segments if segment.type == kind]

    def read_only(self, address: int, size: int) -> memoryview | None:
        """These bytes, if the program can never see others there."""
        for segment in self.segments_of("PT_LOAD"):
            start = address - segment.address
            if not segment.is_writable and 0 <= start <= segment.file_size - size:
                return self.data[segment.offset + start : segment.offset + start + size]
        return None


def parse_elf(data: Bytes, source: str) -> Elf:
    view = memoryview(data)
    if bytes(view[:4]) != b"\x7fELF":
        found = f"one that begins with {bytes(view[:8])!r}" if view else "an empty one"
        raise InputError(f"{source}: expected an ELF file, found {found}", "Give a linked program or shared library.")
    try:
        return _Reader(view).elf()
    except (ELFError, ConstructError, struct.error, ValueError, OverflowError) as error:
        raise InputError(f"{source}: truncated or malformed ELF file: {error}", "Copy or build it again.") from None


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        bits, order = self.slice(4, 2, "the header")
        if bits not in {1, 2} or order not in {1, 2}:
            raise ValueError(f"expected class and byte order 1 or 2, found {bits} and {order}")
        self.is_64, self.order = bits == 2, "<" if order == 1 else ">"
        self.structs: Any = ELFStructs(little_endian=order == 1, elfclass=32 * bits)
        self.structs.create_basic_structs()
        self.header = header = self.record(self.structs.Elf_Ehdr, 0, "the header")
        if header.e_type not in {"ET_EXEC", "ET_DYN"}:
            raise ValueError(f"expected a linked program or shared library, found {header.e_type}")
        self.structs.create_advanced_structs(header.e_type, header.e_machine, header.e_ident.EI_OSABI)
        self.segments = [self.segment(index) for index in range(header.e_phnum)]
        self.loads = [segment for segment in self.segments if segment.type == "PT_LOAD"]
        self.check_loads()
        self.entries = list(self.dynamic_entries())
        self.tags = dict(self.entries)
        self.strings = bytes(
            self.loaded(self.tags["STRTAB"], self.tags.get("STRSZ", 0)) if "STRTAB" in self.tags else b""
        )
        self.name_budget = 16 * len(data)  # many symbols may point into one long string

    def elf(self) -> Elf:
        relocations = list(self.relocations())
        needs, definitions = self.version_needs(), self.version_definitions()
        versions = {index: name for index, (_, name) in needs.items()} | definitions
        by_library: dict[str, list[str]] = {}
        for library, name in needs.values():
            by_library.setdefault(library, []).append(name)
        interpreters = [self.data[s.offset : s.offset + s.file_size] for s in self.segments if s.type == "PT_INTERP"]
        return Elf(
            data=self.data,
            machine=self.machine(),
            type=self.header.e_type,
            entry=self.header.e_entry,
            segments=self.segments,
            tags=self.tags,
            interpreter=bytes(interpreters[0]).partition(b"\0")[0].decode(errors="replace") if interpreters else "",
            needed=self.named("NEEDED", "AUXILIARY", "FILTER", "AUDIT", "DEPAUDIT"),
            soname="".join(self.named("SONAME")),
            search_paths=self.named("RPATH", "RUNPATH"),
            runpaths=self.named("RUNPATH"),
            symbols=self.dynamic_symbols(relocations, versions),
            version_needs=by_library,
            version_definitions=list(definitions.values()),
            relocations=relocations,
            functions=self.function_names(),
        )

    def machine(self) -> str:
        """One number in the header covers both byte orders and both sizes of pointer, which never link together."""
        name = MACHINES.get(self.header.e_machine, str(self.header.e_machine))
        if not self.is_64 and name in {"AArch64", "x86-64"}:
            name = f"32-bit {name}"
        return name if self.order == "<" else f"big-endian {name}"

    def slice(self, offset: int, size: int, what: str) -> memoryview:
        if offset + size > len(self.data):
            raise ValueError(f"{what} ends at byte {offset + size:,}, but the file has {len(self.data):,}")
        return self.data[offset : offset + size]

    def record(self, layout: Any, offset: int, what: str) -> Any:  # noqa: ANN401
        return layout.parse(bytes(self.slice(offset, layout.sizeof(), what)))

    def loaded(self, address: int, size: int) -> memoryview:
        for segment in self.loads:
            if 0 <= address - segment.address <= segment.file_size - size:
                return self.slice(segment.offset + address - segment.address, size, "a table")
        raise ValueError(f"no segment holds the {size:,} bytes at address {address:#x}")

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(self.order + layout, self.loaded(address, struct.calcsize(self.order + layout)))

    def rows(self, layout_64: str, layout_32: str, table: memoryview) -> Iterator[tuple[int, ...]]:
        layout = struct.Struct(self.order + (layout_64 if self.is_64 else layout_32))
        if len(table) > MAX_TABLE_ENTRIES * layout.size:
            raise ValueError(f"a table is over the limit of {MAX_TABLE_ENTRIES:,} entries")
        return layout.iter_unpack(table)

    def name(self, offset: int, strings: bytes | None = None) -> str:
        strings = self.strings if strings is None else strings
        end = strings.find(b"\0", offset, offset + MAX_NAME_BYTES)
        self.name_budget -= end - offset
        if end < 0 or self.name_budget < 0:
            raise ValueError(f"the name at {offset} is outside its string table, or too long")
        return strings[offset:end].decode(errors="backslashreplace")

    def named(self, *tags: str) -> list[str]:
        return [self.name(value) for tag, value in self.entries if tag in tags]

    def segment(self, index: int) -> Segment:
        if self.header.e_phentsize != self.structs.Elf_Phdr.sizeof() or index >= 256:
            raise ValueError("the program headers have the wrong size, or there are over 256")
        row = self.record(self.structs.Elf_Phdr, self.header.e_phoff + index * self.header.e_phentsize, "a header")
        if row.p_filesz:
            self.slice(row.p_offset, row.p_filesz, f"segment {index}")
        return Segment(str(row.p_type), row.p_flags, row.p_offset, row.p_vaddr, row.p_filesz, row.p_memsz)

    def check_loads(self) -> None:
        """Each address must have one meaning, or we would read other bytes than the loader maps."""
        if not self.loads or any(segment.file_size > segment.memory_size for segment in self.loads):
            raise ValueError("it has no segment to load, or one that is larger in the file than in memory")
        for before, segment in itertools.pairwise(self.loads):
            if segment.address < before.address + before.memory_size:
                raise ValueError(f"the segment at {segment.address:#x} overlaps the one before it")
        if sum(segment.type == "PT_DYNAMIC" for segment in self.segments) > 1:
            raise ValueError("it has more than one dynamic segment")

    def dynamic_entries(self) -> Iterator[tuple[str, int]]:
        for segment in self.segments:
            if segment.type == "PT_DYNAMIC":
                for tag, value in self.rows("qQ", "iI", self.loaded(segment.address, segment.file_size)):
                    if tag == 0:
                        return
                    yield TAGS.get(tag, hex(tag)), value
                raise ValueError("the dynamic segment has no end")

    def relocations(self) -> Iterator[Relocation]:
        bits = 32 if self.is_64 else 8
        plt_has_addends = self.tags.get("PLTREL") == 7
        for start, size, has_addends in (
            ("RELA", "RELASZ", True),
            ("REL", "RELSZ", False),
            ("JMPREL", "PLTRELSZ", plt_has_addends),
        ):
            if start in self.tags and self.tags.get(size):
                layouts = ("QQq", "IIi") if has_addends else ("QQ", "II")
                for address, info, *addend in self.rows(*layouts, self.loaded(self.tags[start], self.tags[size])):
                    yield Relocation(address, info & (1 << bits) - 1, info >> bits, sum(addend))

    def symbol_count(self) -> int:
        if "GNU_HASH" not in self.tags:
            return self.unpack("II", self.tags["HASH"])[1] if "HASH" in self.tags else 0
        bucket_count, first, bloom_words, _ = self.unpack("4I", self.tags["GNU_HASH"])
        buckets = self.tags["GNU_HASH"] + 16 + bloom_words * (8 if self.is_64 else 4)
        last = max((row[0] for row in self.rows("I", "I", self.loaded(buckets, 4 * bucket_count))), default=0)
        if last < first:
            return first
        while not self.unpack("I", buckets + 4 * (bucket_count + last - first))[0] & 1:
            last += 1
        return last + 1

    def symbol_rows(self, table: memoryview, strings: bytes) -> Iterator[Symbol]:
        for row in self.rows("IBBHQQ", "IIIBBH", table):
            info, section, address = (row[1], row[3], row[4]) if self.is_64 else (row[3], row[5], row[1])
            yield Symbol(self.name(row[0], strings), address, section != 0, info >> 4 == 2, info & 15 in {2, 10})

    def dynamic_symbols(self, relocations: list[Relocation], versions: dict[int, str]) -> list[Symbol]:
        # The loader binds whatever a relocation names, whether or not the hash table counts it.
        count = max([self.symbol_count(), *(each.symbol + 1 for each in relocations if each.symbol)])
        if not count:
            return []
        if "SYMTAB" not in self.tags:
            raise ValueError("it refers to symbols, and has no symbol table")
        symbols = self.symbol_rows(self.loaded(self.tags["SYMTAB"], count * (24 if self.is_64 else 16)), self.strings)
        if "VERSYM" not in self.tags:
            return list(symbols)
        indexes = self.unpack(f"{count}H", self.tags["VERSYM"])
        return [Symbol(*symbol[:5], versions.get(i & 0x7FFF, "")) for symbol, i in zip(symbols, indexes, strict=True)]

    def chain(self, layout: str, address: int | None) -> Iterator[tuple[int, tuple[int, ...]]]:
        """A linked list whose records end in the distance to the next."""
        while address is not None:
            self.name_budget -= 16
            if self.name_budget < 0:
                raise ValueError("the version tables are larger than the file")
            row = self.unpack(layout, address)
            yield address, row
            address = address + row[-1] if row[-1] else None

    def version_needs(self) -> dict[int, tuple[str, str]]:
        return {
            index & 0x7FFF: (self.name(library), self.name(name))
            for address, (_, _, library, first, _) in self.chain("HHIII", self.tags.get("VERNEED"))
            for _, (_, _, index, name, _) in self.chain("IHHII", address + first)
        }

    def version_definitions(self) -> dict[int, str]:
        return {
            index: self.name(self.unpack("I", address + first)[0])
            for address, (_, flags, index, _, _, first, _) in self.chain("HHHHIII", self.tags.get("VERDEF"))
            if not flags & 1  # the library's own name
        }

    def function_names(self) -> dict[int, str]:
        header, layout = self.header, self.structs.Elf_Shdr
        table = self.slice(header.e_shoff, header.e_shnum * layout.sizeof(), "the section table")
        sections = list(self.rows("IIQQQQIIQQ", "10I", table))
        for _, kind, _, _, offset, size, link, *_ in sections:
            if kind == 2 and link < len(sections):  # SHT_SYMTAB
                strings = bytes(self.slice(sections[link][4], sections[link][5], "the names"))
                symbols = self.symbol_rows(self.slice(offset, size, "the symbol table"), strings)
                return {each.address: each.name for each in symbols if each.is_function and each.is_defined}
        return {}
