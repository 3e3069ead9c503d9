"""How a binary was built."""

import re
import struct
from collections.abc import Iterator

from npuseal.policy.code.listing import MAX_CODE_BYTES, disassemble
from npuseal.policy.elf import Elf
from npuseal.policy.report import Finding, NotApplicableError, UndecidedError
from npuseal.policy.rule import Rule, Subject

DF_TEXTREL, DF_BIND_NOW, DF_1_NOW = 0x4, 0x8, 0x1
AARCH64_FEATURES = 0xC0000000
FEATURE_BITS = {"bti": 1, "pac": 2}
# An address on the stack is copied to an ordinary register, or is indexed by one.
STACK_ADDRESS = re.compile(r"^(add|sub|mov)s? (?!sp|x29)\w+, .*\b(sp|x29)\b|\[(sp|x29), [wx]")
START_BYTES = 64  # of `_start`, which hands the kernel's stack to the C library
# FORTIFY replaces every call to these. It replaces the others only where a buffer's size is known and may be exceeded.
ALWAYS_FORTIFIED = re.compile(r"v?(f|d|as|w|fw)?printf|v?syslog|longjmp")
OWN_RUN_PATHS = ("$ORIGIN", "$ORIGIN/../lib")  # a bundle's lib/, from its library and from its runner


class Pie(Rule):
    id = "pie"
    proves = "It is position independent, so its addresses can be randomised."
    cannot_see = "Whether the device's kernel randomises them."
    fix = "Compile with -fPIE and link with -pie."

    def check(self, subject: Subject) -> Iterator[Finding]:
        if subject.elf.type != "ET_DYN":
            yield Finding(message="it is linked at a fixed address", address=subject.elf.entry)


class Nx(Rule):
    id = "nx"
    proves = "It asks for a stack that cannot be executed."
    cannot_see = "A library that asks for an executable stack when it is loaded."
    fix = "Link with -z noexecstack."

    def check(self, subject: Subject) -> Iterator[Finding]:
        stacks = subject.elf.segments_of("PT_GNU_STACK")
        if not stacks:
            yield Finding(message="there is no PT_GNU_STACK header, so the stack may be executable")
        elif any(stack.is_executable for stack in stacks):
            yield Finding(message="PT_GNU_STACK asks for an executable stack")


class Relro(Rule):
    id = "relro"
    proves = "Every import is bound at start, and its address then lies in read-only memory (full RELRO)."
    cannot_see = "Function pointers in ordinary data. A static program is undecided."
    fix = "Link with -z relro -z now."

    def check(self, subject: Subject) -> Iterator[Finding]:
        elf = subject.elf
        if not (protected := elf.segments_of("PT_GNU_RELRO")):
            yield Finding(message="there is no PT_GNU_RELRO header")
        elif not elf.tags:
            raise UndecidedError("it is linked statically, and nothing records where its function table is")
        elif not binds_now(elf):
            yield Finding(message="imports are bound lazily, so their table stays writable (partial RELRO)")
        elif "PLTGOT" in elf.tags and not protected[-1].holds(elf.tags["PLTGOT"]):
            yield Finding(message="the import table is outside PT_GNU_RELRO", address=elf.tags["PLTGOT"])


def binds_now(elf: Elf) -> bool:
    tags = elf.tags
    return "BIND_NOW" in tags or bool(tags.get("FLAGS", 0) & DF_BIND_NOW or tags.get("FLAGS_1", 0) & DF_1_NOW)


class StackProtector(Rule):
    id = "stack-protector"
    proves = "It imports `__stack_chk_fail` or `__stack_chk_guard`, so some function checks a stack canary."
    cannot_see = (
        "Which functions do. A static program is undecided. It does not apply to AArch64 code that never takes an "
        "address on the stack."
    )
    fix = (
        "If the stack protector is off, turn it on (-fstack-protector-strong). If it is on, no function has a buffer "
        "for it to guard: waive this rule."
    )

    def check(self, subject: Subject) -> Iterator[Finding]:
        names = {*subject.imported_names(), *(symbol.name for symbol in subject.elf.symbols)}
        if not names & {"__stack_chk_fail", "__stack_chk_guard"}:
            if not _may_have_stack_buffers(subject.elf):
                raise NotApplicableError("no function has a buffer on the stack for a canary to guard")
            yield Finding(message="it uses neither __stack_chk_fail nor __stack_chk_guard")


def _may_have_stack_buffers(elf: Elf) -> bool:
    segments = [segment for segment in elf.segments_of("PT_LOAD") if segment.is_executable]
    if elf.machine != "AArch64" or sum(segment.file_size for segment in segments) > MAX_CODE_BYTES:
        return True
    start = range(elf.entry, elf.entry + START_BYTES) if elf.interpreter else ()
    return any(
        each.address not in start and STACK_ADDRESS.search(str(each))
        for s in segments
        for each in disassemble(bytes(elf.data[s.offset : s.offset + s.file_size]), s.address)
    )


class Fortify(Rule):
    id = "fortify"
    proves = "It calls at least one of glibc's `__NAME_chk` functions, if it calls any function that has one."
    cannot_see = "The level, and files compiled without it. Calls that the compiler proved safe look unfortified."
    fix = "Compile with -O2 -D_FORTIFY_SOURCE=2."

    functions: tuple[str, ...]

    def check(self, subject: Subject) -> Iterator[Finding]:
        imports = set(subject.imported_names())
        if imports.isdisjoint(f"__{name}_chk" for name in self.functions):
            if not (plain := sorted(imports.intersection(self.functions))):
                raise NotApplicableError("it calls nothing that can be fortified")
            yield Finding(message=f"it calls only the unchecked forms of {', '.join(plain)}")

    def fix_for(self, subject: Subject) -> str:
        if any(ALWAYS_FORTIFIED.fullmatch(symbol.name) for symbol in subject.elf.imports):
            return self.fix
        return (
            "FORTIFY leaves such calls alone where a buffer's size is unknown, or they are safe. If it is on, it "
            "found nothing to protect: waive this rule. If it is off, turn it on."
        )


class NoRpath(Rule):
    id = "no-rpath"
    proves = "It has no RPATH or RUNPATH. A graph's runner and library may name the `lib/` of their own bundle."
    cannot_see = "LD_LIBRARY_PATH and the device's loader configuration."
    fix = "Link without -rpath."

    def check(self, subject: Subject) -> Iterator[Finding]:
        for path in subject.elf.search_paths:
            if subject.graph is None or path not in OWN_RUN_PATHS:
                yield Finding(message=f"it looks for libraries in {path!r}")


class NoWritableCode(Rule):
    id = "no-writable-code"
    proves = "No segment is both writable and executable."
    cannot_see = "`mprotect` and `mmap` at run time; the import rules cover those."
    fix = "Link without -N, and give no section both the w and the x flag."

    def check(self, subject: Subject) -> Iterator[Finding]:
        for segment in subject.elf.segments_of("PT_LOAD"):
            if segment.is_writable and segment.is_executable:
                yield Finding(message="this segment is writable and executable", address=segment.address)


class NoTextRelocations(Rule):
    id = "no-text-relocations"
    proves = "The loader changes no code and no read-only data."
    cannot_see = "Relocations in the packed RELR form, unless the TEXTREL flag declares them."
    fix = "Compile with -fPIC, and keep absolute addresses out of assembly."

    def check(self, subject: Subject) -> Iterator[Finding]:
        elf = subject.elf
        fixed = [segment for segment in elf.segments_of("PT_LOAD") if not segment.is_writable]
        places = [r.address for r in elf.relocations if r.type and any(each.holds(r.address) for each in fixed)]
        if places or "TEXTREL" in elf.tags or elf.tags.get("FLAGS", 0) & DF_TEXTREL:
            yield Finding(message="the loader must patch a read-only segment", address=min(places, default=None))


class BranchProtection(Rule):
    id = "branch-protection"
    proves = "Where the target asks: it is marked for BTI, and for PAC it is marked or signs return addresses."
    cannot_see = "Whether the CPU enforces either, and which functions sign."
    fix = "Compile everything, start-up files included, with -mbranch-protection=standard."

    def check(self, subject: Subject) -> Iterator[Finding]:
        if not (wanted := subject.require_target().abi.branch_protection):
            raise NotApplicableError("the target asks for neither BTI nor PAC")
        elf, features = subject.elf, 0
        for segment in elf.segments_of("PT_GNU_PROPERTY"):
            note = bytes(elf.data[segment.offset : segment.offset + segment.file_size])
            if (start := note.find(struct.pack("<II", AARCH64_FEATURES, 4))) >= 0:
                features = int.from_bytes(note[start + 8 : start + 12], "little")
        for kind in wanted:
            if not features & FEATURE_BITS[kind] and not (kind == "pac" and _signs_returns(elf)):
                yield Finding(message=f"the target asks for {kind.upper()}, and it was built without")


def _signs_returns(elf: Elf) -> bool:
    """One unmarked start-up file clears the mark, though PAC works function by function."""
    paciasp = bytes.fromhex("3f2303d5")
    code = (s for s in elf.segments_of("PT_LOAD") if s.is_executable)
    return any(paciasp in bytes(elf.data[s.offset : s.offset + s.file_size]) for s in code)
