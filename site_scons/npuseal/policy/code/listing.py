"""Every instruction of the executable segments, and where control can go from each."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import capstone

from npuseal.policy.elf import Elf
from npuseal.policy.report import Finding, UndecidedError

MAX_CODE_BYTES = 512 << 10
R_ABS64, R_GLOB_DAT, R_JUMP_SLOT, R_RELATIVE, R_IRELATIVE = 257, 1025, 1026, 1027, 1032
OPERAND = re.compile(r"\[[^]]*\]!?|\{[^}]*\}\S*|[^,\s][^,]*")
NEVER_RETURNS = re.compile(r"abort|_?exit|__stack_chk_fail|_ZSt\d+__throw_.*")
CONDITIONAL = ("b.", "bc.", "cbz", "cbnz", "tbz", "tbnz")
TRAPS = {"brk", "udf", "hlt", ".byte"}  # capstone writes .byte for what it cannot decode


class Instruction(NamedTuple):
    address: int
    mnemonic: str
    operands: list[str]
    target: int | None  # where a direct branch or call goes

    def __str__(self) -> str:
        return f"{self.mnemonic} {', '.join(self.operands)}".strip()

    @property
    def is_call(self) -> bool:
        return self.mnemonic.startswith("bl")

    @property
    def is_return(self) -> bool:
        return self.mnemonic.startswith("ret") and not self.operands

    @property
    def is_indirect(self) -> bool:
        return self.mnemonic.startswith(("br", "blr", "ret", "eret")) and self.mnemonic != "brk" and not self.is_return


def disassemble(code: bytes, address: int) -> Iterator[Instruction]:
    decoder = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    decoder.skipdata = True
    for place, _, mnemonic, operands in decoder.disasm_lite(code, address):
        parts, is_direct = OPERAND.findall(operands), mnemonic in {"b", "bl"} or mnemonic.startswith(CONDITIONAL)
        yield Instruction(place, mnemonic, parts, int(parts[-1].lstrip("#"), 0) if is_direct else None)


def evidence(elf: Elf, message: str, address: int, instruction: object) -> Finding:
    names = elf.functions or {each.address: each.name for each in elf.symbols if each.is_defined and each.is_function}
    starts = sorted(names)
    function = names[starts[index - 1]] if (index := bisect.bisect_right(starts, address)) else None
    return Finding(message=message, address=address, function=function, instruction=str(instruction))


class Listing:
    def __init__(self, elf: Elf) -> None:
        segments = [segment for segment in elf.segments_of("PT_LOAD") if segment.is_executable]
        if elf.machine != "AArch64" or elf.type != "ET_DYN" or elf.is_static:
            raise UndecidedError("only dynamically linked, position-independent AArch64 code can be followed")
        if any(segment.offset == 0 or segment.is_writable or segment.address % 4 for segment in segments):
            raise UndecidedError("its code shares a segment with data; link it with -z separate-code")
        if not 0 < sum(segment.file_size for segment in segments) <= MAX_CODE_BYTES:
            raise UndecidedError(f"it has no code, or more than the {MAX_CODE_BYTES:,} bytes that can be followed")
        self.elf = elf
        self.relocations = {relocation.address: relocation for relocation in elf.relocations if relocation.type}
        known = {R_ABS64, R_GLOB_DAT, R_JUMP_SLOT, R_RELATIVE, R_IRELATIVE}
        if elf.tags.keys() & {"REL", "RELR"} or any(
            each.type and (each.type not in known or each.address % 8 or self.relocations[each.address] != each)
            for each in elf.relocations
        ):
            raise UndecidedError("it has packed, overlapping or unusual relocations")
        self.instructions = {
            instruction.address: instruction
            for s in segments
            for instruction in disassemble(bytes(elf.data[s.offset : s.offset + s.file_size]), s.address)
        }
        self.stubs = {address: name for address in self.instructions if (name := self._stub_at(address))}
        self._returning = self._find_returning()

    def successors(self, instruction: Instruction) -> list[int]:
        """Within the function. A jump to an import's stub is a call, not an edge."""
        target = instruction.target
        if instruction.is_call:
            return [instruction.address + 4] if target is None or target in self._returning else []
        if instruction.is_return or instruction.is_indirect or instruction.mnemonic in TRAPS:
            return []
        onward = [] if instruction.mnemonic == "b" else [instruction.address + 4]
        return onward if target is None or target in self.stubs else [*onward, target]

    def entry_points(self) -> set[int]:
        """All code that the loader or another library can learn the address of."""
        elf = self.elf
        places = {elf.entry, elf.tags.get("INIT"), elf.tags.get("FINI")}
        places |= {symbol.address for symbol in elf.symbols if symbol.is_defined}
        places |= {each.addend + (elf.symbols[each.symbol].address if each.symbol else 0) for each in elf.relocations}
        return {place for place in places if place is not None and place in self.instructions}

    def _stub_at(self, address: int) -> str | None:
        """The import that a PLT entry here jumps to."""
        start = address + 4 if self.instructions[address].mnemonic == "bti" else address
        if start not in self.instructions or self.instructions[start].mnemonic != "adrp":
            return None
        text = "; ".join(str(self.instructions.get(start + 4 * step)) for step in range(4))
        stub = re.fullmatch(r"adrp x16, #(\w+); ldr x17, \[x16(?:, #(\w+))?\]; add x16, x16, #\w+; br x17", text)
        relocation = self.relocations.get(int(stub[1], 0) + int(stub[2] or "0", 0)) if stub else None
        if relocation is None or not relocation.symbol or relocation.addend:
            return None
        symbol = self.elf.symbols[relocation.symbol]
        return None if symbol.is_defined else symbol.name

    def _find_returning(self) -> set[int]:
        """The addresses from which the function can return. What follows a call to any other is not reached."""
        waiting: dict[int, list[Instruction]] = defaultdict(list)
        found = [address for address, name in self.stubs.items() if not NEVER_RETURNS.fullmatch(name)]
        for each in self.instructions.values():
            if each.is_return or (each.is_indirect and not each.is_call):
                found.append(each.address)
            elif each.mnemonic not in TRAPS and each.address not in self.stubs:
                for needed in (None if each.mnemonic == "b" else each.address + 4, each.target):
                    if needed is not None:
                        waiting[needed].append(each)
        returning = set(found)
        while found:
            for each in waiting[found.pop()]:
                is_ready = each.mnemonic != "bl" or {each.address + 4, each.target} <= returning
                if is_ready and each.address not in returning:
                    returning.add(each.address)
                    found.append(each.address)
        return returning
