"""What a binary's machine code can do."""

import posixpath
import re
from collections.abc import Iterator

import capstone
import numpy as np

from npuseal.policy.code.calls import CALLBACK
from npuseal.policy.code.listing import disassemble, evidence
from npuseal.policy.report import Finding, UndecidedError
from npuseal.policy.rule import LaterList, Rule, Subject

MAX_FINDINGS = 100
PR_SET_PDEATHSIG, SIGKILL = 1, 9
CHANGING_FLAGS = 0o100 | 0o1000  # O_CREAT, O_TRUNC
WRITING_FLAGS = CHANGING_FLAGS | 0o3  # O_WRONLY, O_RDWR
# By the argument that is the path.
WRITERS = {"mkdir": 0, "chdir": 0, "creat": 0, "unlink": 0, "rmdir": 0, "fopen": 0, "fopen64": 0, "truncate": 0}
READERS = {"readlink": 0, "access": 0, "stat": 0, "lstat": 0, "__xstat": 1, "__lxstat": 1}
OPENERS = {"open": 0, "open64": 0, "__open_2": 0, "openat": 1}  # the flags come next


class NoSystemCalls(Rule):
    id = "no-system-calls"
    proves = "No executable byte is an `svc`, `hvc` or `smc`; on x86-64, no instruction is a `syscall` or `int 0x80`."
    cannot_see = "System calls made by its libraries. On x86-64, one hidden inside another instruction."
    fix = "Call the C library instead, and link it dynamically."

    def check(self, subject: Subject) -> Iterator[Finding]:
        elf = subject.elf
        if elf.machine not in {"AArch64", "x86-64"}:
            raise UndecidedError(f"{elf.machine} code cannot be read")
        scan = _arm_system_calls if elf.machine == "AArch64" else _x86_system_calls
        for segment in elf.segments_of("PT_LOAD"):
            if segment.is_executable:
                skip = -segment.address % 4 if elf.machine == "AArch64" else 0
                code = bytes(elf.data[segment.offset + skip : segment.offset + segment.file_size])
                for _, (address, text) in zip(range(MAX_FINDINGS), scan(code, segment.address + skip), strict=False):
                    yield evidence(elf, "it calls the kernel directly", address, text)


def _arm_system_calls(code: bytes, address: int) -> Iterator[tuple[int, str]]:
    words = np.frombuffer(code, "<u4", len(code) // 4)
    for index in map(int, np.flatnonzero((words & 0xFFE0001C == 0xD4000000) & (words & 3 != 0))):
        yield address + 4 * index, str(next(disassemble(code[4 * index : 4 * index + 4], 0)))


def _x86_system_calls(code: bytes, address: int) -> Iterator[tuple[int, str]]:
    """Instructions vary in length, but a decoder that starts well before a place has fallen into step by then."""
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.skipdata = True
    for candidate in re.finditer(b"\x0f\x05|\x0f\x34|\xcd\x80", code):
        start = max(0, candidate.start() - 256)
        for place, size, mnemonic, operands in decoder.disasm_lite(code[start : candidate.end() + 15], address + start):
            if place + size == address + candidate.end() and mnemonic in {"syscall", "sysenter", "int"}:
                yield place, f"{mnemonic} {operands}".strip()


class IndirectBranches(Rule):
    id = "indirect-branches"
    proves = (
        "Every indirect branch is a call to a named import, a known method of a TIM-VX object in a static slot, "
        "a destructor, or the loader's start-up machinery; or one of at most `callbacks` calls through a variable "
        "that only an outside caller fills. Any other is undecided."
    )
    cannot_see = (
        "Memory corruption: it assumes that indexes stay in bounds, that stores through unknown pointers miss the "
        "slots, and that functions keep the calling convention."
    )
    fix = "Keep TIM-VX objects in static slots, call them as native/src/vx.cc does, and compile with -O2."

    callbacks: int = 0

    def check(self, subject: Subject) -> Iterator[Finding]:
        subject.require_complete_calls()
        if len(calls := subject.code.calls_to(CALLBACK)) > self.callbacks:
            message = f"expected at most {self.callbacks} calls of a callback, found {len(calls)}"
            yield from (subject.code.finding(message, call.instruction) for call in calls)


class CallSites(Rule):
    id = "call-sites"
    proves = "Each listed TIM-VX method or import has exactly the listed number of call sites, reachable or not."
    cannot_see = "How often each site runs, and what the vendor's library calls inside itself."
    fix = "Remove the extra call, or restore the missing one."

    exactly: dict[str, int]

    def check(self, subject: Subject) -> Iterator[Finding]:
        code, vtables = subject.code, subject.abi.vtables
        if strangers := [name for name in self.exactly if "::" in name and name not in vtables]:
            raise UndecidedError(f"the target's abi.vtables does not say where {', '.join(strangers)} is")
        sites = {name: code.calls_to(name) for name in self.exactly}
        if not any(len(sites[name]) > expected for name, expected in self.exactly.items()):
            subject.require_complete_calls()
        for name, expected in self.exactly.items():
            if len(sites[name]) != expected:
                message = f"expected {expected} call sites of {name}, found {len(sites[name])}"
                yield from [code.finding(message, call.instruction) for call in sites[name]] or [
                    Finding(message=message)
                ]


class Watchdog(Rule):
    id = "watchdog"
    proves = "Reachable code calls `alarm` with a constant number of seconds above 0."
    cannot_see = "That the alarm is set around every call into the driver."
    fix = "Call alarm(SECONDS) before calling the driver."

    def check(self, subject: Subject) -> Iterator[Finding]:
        seconds = [call.numbers(0) for call in subject.code.calls_to("alarm") if call.is_live]
        if not any(each and 0 not in each for each in seconds):
            if None in seconds:
                raise UndecidedError("it calls alarm, with a time that is not constant")
            yield Finding(message="no reachable code sets an alarm")


class ParentDeathSignal(Rule):
    id = "parent-death-signal"
    proves = "Reachable code calls `prctl(PR_SET_PDEATHSIG, SIGKILL)`, and `prctl` is used for nothing else."
    cannot_see = "That the call comes first."
    fix = "Call prctl(PR_SET_PDEATHSIG, SIGKILL) at the start."

    def check(self, subject: Subject) -> Iterator[Finding]:
        calls = subject.code.calls_to("prctl")
        if not any(call.is_live for call in calls):
            yield Finding(message="no reachable code calls prctl")
        for call in calls:
            if call.numbers(0) != frozenset({PR_SET_PDEATHSIG}) or call.numbers(1) != frozenset({SIGKILL}):
                yield subject.code.finding("this is not prctl(PR_SET_PDEATHSIG, SIGKILL)", call.instruction)


class Arguments(Rule):
    id = "arguments"
    proves = "Every `strcmp` is against a constant, and those constants are exactly the listed arguments."
    cannot_see = "An argument that is examined byte by byte, or with another function."
    fix = "Compare each argument with strcmp, and accept only the listed ones."

    exactly: tuple[str, ...]

    def check(self, subject: Subject) -> Iterator[Finding]:
        code, found = subject.code, set()
        for call in code.calls_to("strcmp"):
            if (texts := code.strings(call, 1) or code.strings(call, 0)) is None:
                raise UndecidedError(code.finding("neither side of this strcmp is constant", call.instruction))
            found.update(texts)
            for text in texts:
                if text not in self.exactly:
                    yield code.finding(f"it accepts the argument {text!r}", call.instruction)
        for text in self.exactly:
            if text not in found:
                yield Finding(message=f"it does not look for the argument {text!r}")


class Paths(Rule):
    id = "paths"
    proves = (
        "Every path that it makes, enters or opens for writing is a constant under `root`. What it reads is under "
        "`root` or listed in `reads`; `computed_reads` also allows reading a path that is not constant. It may "
        "open those in `probes` for writing too, but not make or truncate them."
    )
    cannot_see = "Files that the vendor's library opens, symbolic links, and functions that `allowed-imports` refuses."
    fix = "Use constant paths under the fixed temporary root."

    root: str | None = None
    reads: tuple[str, ...] = ()
    computed_reads: bool = False
    probes: LaterList = ()

    def check(self, subject: Subject) -> Iterator[Finding]:
        code, functions = subject.code, WRITERS | READERS | OPENERS
        for call in code.calls_to(*functions):
            flags = call.numbers(functions[call.name] + 1) if call.name in OPENERS else None
            only_reads = call.name in READERS or bool(flags and not any(each & WRITING_FLAGS for each in flags))
            only_opens = bool(flags and not any(each & CHANGING_FLAGS for each in flags))
            paths = code.strings(call, functions[call.name])
            if paths is None and not (only_reads and self.computed_reads):
                yield code.finding(f"{call.name} is given a path that is not constant", call.instruction)
            for path in paths or ():
                is_inside = self.root is not None and f"{posixpath.normpath(path)}/".startswith(f"{self.root}/")
                is_listed = (only_reads and path in self.reads) or (only_opens and path in self.probes)
                if not is_inside and not is_listed:
                    yield code.finding(f"{call.name} is given {path!r}", call.instruction)
