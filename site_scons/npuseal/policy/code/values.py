"""What is known of each register, and what one instruction does to that. A register left out is unknown."""

import re
from dataclasses import dataclass

from npuseal.policy.code.listing import R_RELATIVE, Instruction, Listing

MAX_NUMBERS, MAX_ADDRESSES = 2, 8  # a loop is followed once more for each
MAX_LOADS = 3  # object, vtable, method
WRITES_NO_REGISTER = ("cmp", "cmn", "tst", "ccm", "cb", "tbz", "tbnz", "prf")
PLAIN_STORES = {"str", "strb", "strh", "stur", "sturb", "sturh", "stp"}
REGISTERS = {f"{size}{number}": number for size in "xw" for number in range(31)}
IMMEDIATE = re.compile(r"#-?(0x[0-9a-f]+|\d+)")
WIDTHS = {"b": 1, "h": 2, "w": 4, "s": 4, "x": 8, "d": 8, "q": 16}


@dataclass(frozen=True)
class Number:
    choices: frozenset[int]


@dataclass(frozen=True)
class Address:
    choices: frozenset[int]
    indexed: bool = False  # plus an unknown index


@dataclass(frozen=True)
class Imported:
    name: str


@dataclass(frozen=True)
class This:
    """The first argument of a function that is called from outside."""


@dataclass(frozen=True)
class Sum:
    base: "Value"
    offset: int


@dataclass(frozen=True)
class Load:
    address: "Value"
    depth: int = 1


Value = Number | Address | Imported | This | Sum | Load
Registers = dict[int, Value]
ZERO = Number(frozenset({0}))


def join(first: Value | None, second: Value | None) -> Value | None:
    """What holds if it may be either."""
    match first, second:
        case _ if first is second or first == second:
            return first
        case Number(some), Number(others) if len(some | others) <= MAX_NUMBERS:
            return Number(some | others)
        case Address(some, either), Address(others, other) if len(some | others) <= MAX_ADDRESSES:
            return Address(some | others, either or other)
        case Load(one, depth), Load(another, same) if depth == same and (address := join(one, another)):
            return Load(address, depth)
        case Sum(one, offset), Sum(another, same) if offset == same and (base := join(one, another)):
            return Sum(base, offset)
    return None


def add(value: Value | None, offset: int) -> Value | None:
    match value:
        case Number(choices):
            return Number(frozenset(each + offset for each in choices))
        case Address(choices, indexed):
            return Address(frozenset(each + offset for each in choices), indexed)
        case Sum(base, before):
            return add(base, before + offset)
        case Load() | This() if offset:
            return Sum(value, offset)
    return None if offset else value


def number_of(operand: str) -> int | None:
    return REGISTERS.get(operand)


def read(registers: Registers, operand: str) -> Value | None:
    if operand in {"xzr", "wzr"}:
        return ZERO
    if operand.startswith("#") and IMMEDIATE.fullmatch(operand):
        return Number(frozenset({int(operand[1:], 0)}))
    value = registers.get(register) if (register := number_of(operand)) is not None else None
    if operand.startswith("w"):
        return Number(frozenset(each & 0xFFFFFFFF for each in value.choices)) if isinstance(value, Number) else None
    return value


def accessed(instruction: Instruction, registers: Registers) -> Value | None:
    """The address that a load or store uses."""
    memory = next((operand for operand in instruction.operands if operand.startswith("[")), None)
    if memory is None:
        return None
    base, *rest = memory.strip("[]!").split(", ")
    return _plus(registers, base, rest) if rest else read(registers, base)


def width_of(instruction: Instruction) -> int:
    if instruction.mnemonic not in {*PLAIN_STORES, "ldr", "ldur", "ldp"}:
        return 64
    one = WIDTHS.get(instruction.mnemonic[-1] if instruction.mnemonic[-1] in "bh" else instruction.operands[0][0], 64)
    return 2 * one if instruction.mnemonic[-1] == "p" else one


def step(listing: Listing, instruction: Instruction, before: Registers) -> Registers:
    """The registers after the instruction, which for a call means after it has returned."""
    mnemonic, operands = instruction.mnemonic, instruction.operands
    if instruction.is_call or mnemonic in {"svc", "hvc", "smc"}:
        return {register: value for register, value in before.items() if 19 <= register <= 29}
    if mnemonic.startswith(WRITES_NO_REGISTER) or instruction.target is not None:
        return before
    written: dict[str, Value | None] = {}
    place = next((index for index, operand in enumerate(operands) if operand.startswith("[")), None)
    if place is not None:
        written = _memory_effects(listing, instruction, place, before)
    elif mnemonic.startswith(("pac", "aut", "xpac", "hint")) and number_of([*operands, ""][0]) is None:
        written = dict.fromkeys(("x16", "x17", "x30"))
    elif operands:
        written = {operands[0]: _computed(instruction, before)}
    after = dict(before)
    for operand, value in written.items():
        if (register := number_of(operand)) is not None:
            after.pop(register, None)
            if value := read({register: value}, operand) if value else None:
                after[register] = value
    return after


def _plus(registers: Registers, base: str, rest: list[str]) -> Value | None:
    """Base plus an immediate, which may be shifted, or plus a register, which is taken as an unknown index."""
    start, other = read(registers, base), read(registers, rest[0])
    if rest[0].startswith("#") and isinstance(other, Number):
        return add(start, min(other.choices) << (12 if rest[1:] == ["lsl #12"] else 0))
    addresses = [each for each in (start, other if len(rest) == 1 else None) if isinstance(each, Address)]
    return Address(addresses[0].choices, indexed=True) if len(addresses) == 1 else None


def _computed(instruction: Instruction, registers: Registers) -> Value | None:
    match instruction.mnemonic, instruction.operands[1:]:
        case "mov", [source]:
            return read(registers, source)
        case "adr" | "adrp", [page]:
            return Address(frozenset({int(page.lstrip("#"), 0)}))
        case "add", [base, *rest]:
            return _plus(registers, base, rest)
        case "csel", [one, other, _]:
            return join(read(registers, one), read(registers, other))
        case "movk", [bits, *shift] if isinstance(old := read(registers, instruction.operands[0]), Number):
            at = int(shift[0].removeprefix("lsl #")) if shift else 0
            return Number(frozenset(each & ~(0xFFFF << at) | int(bits[1:], 0) << at for each in old.choices))
    return None


def _memory_effects(
    listing: Listing, instruction: Instruction, place: int, before: Registers
) -> dict[str, Value | None]:
    mnemonic, operands = instruction.mnemonic, instruction.operands
    written: dict[str, Value | None] = {}
    if operands[place].endswith("!") or place + 1 < len(operands):
        written[operands[place].strip("[]!").split(", ")[0]] = None
    if mnemonic in {"ldr", "ldur", "ldp"}:
        address, width = accessed(instruction, before), WIDTHS.get(operands[0][0], 0)
        written |= {name: _load(listing, add(address, width * i), width) for i, name in enumerate(operands[:place])}
    elif mnemonic not in PLAIN_STORES:
        written |= dict.fromkeys(operands[:place])
    return written


def _load(listing: Listing, address: Value | None, width: int) -> Value | None:
    if isinstance(address, Address) and not address.indexed and len(address.choices) == 1:
        elf, place = listing.elf, min(address.choices)
        relocation = listing.relocations.get(place)
        if relocation and width == 8 and any(each.holds(place, 8) for each in elf.segments_of("PT_GNU_RELRO")[-1:]):
            if relocation.type == R_RELATIVE:
                return Address(frozenset({relocation.addend}))
            if relocation.symbol and not relocation.addend and not elf.symbols[relocation.symbol].is_defined:
                return Imported(elf.symbols[relocation.symbol].name)
        if (constant := elf.read_only(place, width)) is not None:
            return Number(frozenset({int.from_bytes(constant, "little")}))
    base = address.base if isinstance(address, Sum) else address
    depth = base.depth + 1 if isinstance(base, Load) else 1
    return Load(address, depth) if address and isinstance(base, Address | This | Load) and depth <= MAX_LOADS else None
