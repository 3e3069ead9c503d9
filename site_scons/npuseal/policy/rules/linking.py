"""What a binary needs from the system that it runs on."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from npuseal.policy.report import Finding, UndecidedError
from npuseal.policy.rule import Rule, Subject, matches


class Machine(Rule):
    id = "machine"
    proves = "It is for the target's CPU."
    cannot_see = "Instructions that this particular core lacks."
    fix = "Build it with the target's cross compiler."

    def check(self, subject: Subject) -> Iterator[Finding]:
        if subject.elf.machine != (expected := subject.require_target().abi.machine):
            yield Finding(message=f"expected {expected}, found {subject.elf.machine}")


class SymbolVersions(Rule):
    id = "symbol-versions"
    proves = "It needs no symbol version above the target's ceiling."
    cannot_see = "Whether the ceiling is true of the device. Publishing resolves each symbol against the image."
    fix = "Build against an older sysroot, or raise abi.symbol_versions in the target if the device has them."

    def check(self, subject: Subject) -> Iterator[Finding]:
        ceilings = subject.require_target().abi.symbol_versions
        for version in sorted({name for names in subject.elf.version_needs.values() for name in names}):
            family, _, number = version.partition("_")
            if family in ceilings and _numbers(number) > _numbers(ceilings[family]):
                offenders = sorted(symbol.name for symbol in subject.elf.symbols if symbol.version == version)
                ceiling = f"{family}_{ceilings[family]}"
                yield Finding(message=f"{version} is above {ceiling}: {', '.join(offenders) or 'no one symbol'}")


def _numbers(version: str) -> list[int]:
    """A name such as PRIVATE or ABI_DT_RELR is above every ceiling."""
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", version):
        return [1 << 32]
    return [int(part) for part in re.sub(r"(\.0)+$", "", version).split(".")]  # 4.7.0 is 4.7


class NeededLibraries(Rule):
    id = "needed-libraries"
    proves = "It names only the allowed libraries and loader."
    cannot_see = "What those libraries need, or load, in turn."
    fix = "Link with --as-needed, and without that library."

    allowed: tuple[str, ...]

    def check(self, subject: Subject) -> Iterator[Finding]:
        for library in filter(None, [*subject.elf.needed, subject.elf.interpreter]):
            if not matches(library, self.allowed):
                yield Finding(message=f"it needs {library}, which is not allowed")


class AllowedImports(Rule):
    id = "allowed-imports"
    proves = "It imports only the allowed symbols."
    cannot_see = "What the imported functions do."
    fix = "Remove the call, or allow the symbol in a policy of your own."

    allowed: tuple[str, ...]

    def check(self, subject: Subject) -> Iterator[Finding]:
        for name in subject.imported_names():
            if not matches(name, self.allowed):
                yield Finding(message=f"it imports {name}, which is not allowed")


class ForbiddenLibraries(Rule):
    id = "forbidden-libraries"
    proves = "It names none of the forbidden libraries."
    cannot_see = "What its other libraries need. Check each of them too."
    fix = "Link without that library."

    forbidden: tuple[str, ...]

    def check(self, subject: Subject) -> Iterator[Finding]:
        for library in subject.elf.needed:
            if matches(PurePosixPath(library).name, self.forbidden):
                yield Finding(message=f"it needs {library}")


class ForbiddenImports(Rule):
    id = "forbidden-imports"
    proves = "It neither imports nor exports a forbidden symbol. One that imports an `opaque` symbol is undecided."
    cannot_see = "A hidden copy of the same code, linked in statically."
    fix = "Remove the call."

    forbidden: tuple[str, ...]
    opaque: tuple[str, ...] = ()  # ways to reach a function without importing it

    def check(self, subject: Subject) -> Iterator[Finding]:
        imports = subject.imported_names()
        exports = sorted({symbol.name for symbol in subject.elf.symbols if symbol.is_defined})
        breaches = [
            Finding(message=f"it {verb} {name}")
            for verb, names in (("imports", imports), ("exports", exports))
            for name in names
            if matches(name, self.forbidden)
        ]
        if not breaches and (opaque := [name for name in imports if matches(name, self.opaque)]):
            raise UndecidedError(f"it imports {', '.join(opaque)}, and so can reach code that it does not name")
        yield from breaches
