"""Do a system's TIM-VX and driver suit a runner and its NBG? Both are read from their bytes, and never run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from npuseal.policy.code.listing import Instruction, disassemble
from npuseal.policy.elf import Elf
from npuseal.policy.vtables import release_of, vtables_of

# What the driver prints as it refuses an NBG that is too new. The comparison that leads there holds the limit.
REFUSAL = re.compile(re.escape(b"%s[%d]: binary version: 0x%x, current version: 0x%x"))
VERSION_UNKNOWN = "whether the driver loads NBG version"
FUNCTION_REACH = 4096  # how many bytes from the message that comparison may be
LOOK_BACK = 16  # instructions
OPPOSITE = {"hi": "ls", "ls": "hi", "hs": "lo", "lo": "hs"}


@dataclass(frozen=True)
class Compatibility:
    problems: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()

    def __add__(self, other: "Compatibility") -> "Compatibility":
        return Compatibility(self.problems + other.problems, self.not_checked + other.not_checked)


def check_compatibility(
    tim_vx: Elf | None, driver: Elf | None, vtables: Mapping[str, int] | None, nbg_version: int | None
) -> Compatibility:
    """Hold libtim-vx against the runner's `vtables`, and the driver's libOpenVX against the NBG's version.

    Give None for a library that was not found: it is reported as not checked. Give None for `vtables` if the
    runner needs no TIM-VX, and for `nbg_version` if there is no NBG yet.
    """
    found = Compatibility() if vtables is None else _check_tim_vx(tim_vx, vtables)
    return found if nbg_version is None else found + _check_driver(driver, nbg_version)


def _check_tim_vx(tim_vx: Elf | None, expected: Mapping[str, int]) -> Compatibility:
    if not (found := vtables_of(tim_vx) if tim_vx else None):
        reason = "it exports none that can be read" if tim_vx else "no TIM-VX was found"
        return Compatibility(not_checked=(f"whether TIM-VX has the runner's vtables: {reason}",))
    moved = [
        f"{method} is at {offset}, not {expected.get(method)}"
        for method, offset in found.items()
        if offset != expected.get(method)
    ]
    if not moved:
        return Compatibility()
    problem = (
        f"libtim-vx.so has the vtables of {release_of(found)}, and the runner calls those of {release_of(expected)} "
        f"({'; '.join(moved)}). Build with sdk=DIR, which seals a TIM-VX in the bundle, "
        "or with runtime=openvx, which needs none"
    )
    return Compatibility(problems=(problem,))


def _check_driver(driver: Elf | None, version: int) -> Compatibility:
    if (newest := newest_nbg_version(driver) if driver else None) is None:
        absent = "no libOpenVX or VIPLite was found among the libraries that the runner loads"
        reason = "the version check in its library could not be read" if driver else absent
        return Compatibility(not_checked=(f"{VERSION_UNKNOWN} {version:#010x}: {reason}",))
    if version <= newest:
        return Compatibility()
    problem = (
        f"the driver loads NBG versions up to {newest:#010x}, and this NBG is {version:#010x}. "
        "Build it again with an older nbg_version=, or install a newer driver"
    )
    return Compatibility(problems=(problem,))


def newest_nbg_version(elf: Elf) -> int | None:
    """The newest NBG version that an AArch64 libOpenVX loads, or None unless its code says so in one way."""
    if elf.machine != "AArch64":
        return None
    segments = elf.segments_of("PT_LOAD")
    contents = [(each, bytes(elf.data[each.offset : each.offset + each.file_size])) for each in segments]
    messages = {each.address + found.start() for each, data in contents for found in REFUSAL.finditer(data)}
    limits = set()
    for segment, data in contents:
        for message in messages if segment.is_executable and segment.address % 4 == 0 else ():
            for offset in _references(data, segment.address, message):
                start = max(offset - FUNCTION_REACH, 0)
                code = list(disassemble(data[start : offset + FUNCTION_REACH], segment.address + start))
                limits |= set(_limits(code, (offset - start) // 4)) or {None}
    return limits.pop() if len(limits) == 1 else None


def _references(code: bytes, base: int, address: int) -> Iterator[int]:
    """The offset of each `add` that completes `address` after an `adrp`. Decoding megabytes would take seconds."""
    words = np.frombuffer(code, "<u4", len(code) // 4)
    for index in np.flatnonzero(words >> 10 == (0x91000000 >> 10 | address & 0xFFF)).tolist():
        start = 4 * max(index - LOOK_BACK, 0)
        *before, add = disassemble(code[start : 4 * index + 4], base + start)
        page = [add.operands[1], f"#{address & ~0xFFF:#x}" if address > 0xFFF else "#0"]
        if any(each.mnemonic == "adrp" and each.operands == page for each in before):
            yield 4 * index


def _limits(code: list[Instruction], refusal: int) -> Iterator[int | None]:
    """The limit that each branch into the block of `code[refusal]` enforces."""
    start = _block_start(code, refusal)
    block = range(code[start].address, code[refusal].address + 1)
    for index, each in enumerate(code):
        condition = each.mnemonic.removeprefix("b.")
        if each.target is not None and each.target in block:
            yield _limit(code, index, condition)
        elif index == start - 1 and each.mnemonic.startswith("b."):
            yield _limit(code, index, OPPOSITE.get(condition, ""))


def _block_start(code: list[Instruction], end: int) -> int:
    """The index after the last branch, call or return before `end`."""
    ends = (i for i in reversed(range(end)) if code[i].target is not None or code[i].is_return or code[i].is_indirect)
    return next(ends, -1) + 1


def _limit(code: list[Instruction], branch: int, refuses_if: str) -> int | None:
    """The largest value that gets past an unsigned comparison with a constant."""
    constants: dict[str, int] = {}  # by register number
    limit = None
    for each in code[_block_start(code, branch) : branch]:
        numbers = [operand[1:] for operand in each.operands]
        if each.mnemonic == "cmp" and len(numbers) == 2:
            left, right = map(constants.get, numbers)
            bound, steps = (right, {"hi": 0, "hs": 1}) if left is None else (left, {"lo": 0, "ls": 1})
            limit = bound - steps[refuses_if] if bound is not None and refuses_if in steps else None
        elif each.mnemonic in {"cmp", "cmn", "ccmp", "ccmn", "tst", "adds", "subs", "ands"}:
            limit = None
        elif move := re.fullmatch(r"mov(k?) [wx](\d+), #(\w+)(?:, lsl #(\d+))?", str(each)):
            keeps, register, value, shift = move[1], move[2], int(move[3], 0), int(move[4] or 0)
            if not keeps or register in constants:
                constants[register] = (constants[register] & ~(0xFFFF << shift) if keeps else 0) | value << shift
        elif not each.mnemonic.startswith("st"):
            for number in numbers[: 2 if each.mnemonic == "ldp" else 1]:
                constants.pop(number, None)
    return limit
