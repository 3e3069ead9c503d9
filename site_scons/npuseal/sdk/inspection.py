"""Read a package once, from its first byte, and judge it. Nothing of it is run, and nothing earlier is trusted."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from npuseal import files
from npuseal.errors import RefusedError
from npuseal.schema import sha256
from npuseal.sdk.closure import Linker
from npuseal.sdk.components import classify
from npuseal.sdk.contract import Contract, Pin, Source, parse_contract
from npuseal.sdk.evidence import Evidence, verdict_of
from npuseal.sdk.gates import Case, judge, request
from npuseal.sdk.inventory import HEADERS, Component, Inventory, Words
from npuseal.sdk.stream import Stream, UnsoundError
from npuseal.sdk.walk import MAX_RECORDS, Progress, walk
from npuseal.targets.target import Target
from npuseal.text import MAX_TEXT_BYTES

MAX_PROFILE_BYTES = 4096
HEADER_NAMES = tuple(f"/{name}" for names in HEADERS.values() for name in names)
LICENCE = re.compile(r"(licen[cs]e|eula|copying)[^/]{0,40}", re.IGNORECASE)
WHEEL = re.compile(r"([\w.]{1,80})-(\d[\w.+!]{0,40})\.dist-info/METADATA\Z")
IDE = re.compile(r"VivanteIDE[-_]?(\d{1,9}(?:\.\d{1,9}){1,4})")


def quietly(_place: int, _seen: int) -> None:
    """Progress that nobody watches."""


@dataclass
class _Survey:
    """Keeps the little that the gates need of each file."""

    contract: Contract | None
    files: dict[str, Pin] = field(default_factory=dict)
    components: dict[str, Component] = field(default_factory=dict)
    profiles: dict[str, Words] = field(default_factory=dict)
    headers: list[str] = field(default_factory=list)
    licences: list[str] = field(default_factory=list)
    releases: dict[str, str] = field(default_factory=dict)

    def visit(self, path: str, stream: Stream) -> None:
        if wheel := path.endswith("/METADATA") and WHEEL.search(path):
            self.releases[path.rpartition("/")[0]] = f"package {wheel[1]} {wheel[2]}"
        if ide := IDE.search(path):
            self.releases[path[: ide.end()]] = f"IDE {ide[1]}"
        if self._take(path, stream) or (self.contract and path in self.contract.files):
            self.files[path] = stream.finish()
        if max(len(self.files), len(self.releases)) > MAX_RECORDS:
            raise UnsoundError("", f"it holds over {MAX_RECORDS:,} ELF files, profiles, headers and licences")

    def _take(self, path: str, stream: Stream) -> bool:
        if stream.peek(4) == b"\x7fELF":
            locks = [lock for lock in self.contract.code if lock.file == path] if self.contract else []
            self.components[path] = classify(path, stream, locks)
        elif path.endswith(".config") and (words := _profile(stream)):
            self.profiles[path] = words
        elif f"/{path}".endswith(HEADER_NAMES):
            self.headers.append(path)
        elif LICENCE.fullmatch(path.rpartition("/")[2]):
            self.licences.append(path)
        else:
            return False
        return True


def _profile(stream: Stream) -> Words | None:
    data = stream.peek(MAX_PROFILE_BYTES + 1)
    return Words.parse(data) if len(data) <= MAX_PROFILE_BYTES else None


def inspect(
    archive: Path,
    target: Target,
    contract_file: Path | None = None,
    source: Source | None = None,
    progress: Progress = quietly,
) -> Evidence:
    """What `source` leaves out is taken from the contract."""
    text = files.read(contract_file, MAX_TEXT_BYTES) if contract_file else None
    contract = None if text is None else parse_contract(text, str(contract_file))
    given = {key: value for key, value in source or () if value}
    source = (contract.source if contract else Source()).model_copy(update=given)
    survey = _Survey(contract)
    package, walked = walk(archive, survey.visit, progress)
    linker = Linker(survey.components)
    inventory = Inventory(
        package=package,
        archives=walked.archives,
        unread=dict(sorted(walked.unread.items())),
        files=survey.files,
        components=linker.linked(),
        profiles=survey.profiles,
        headers=tuple(sorted(survey.headers)),
        licences=tuple(sorted(survey.licences)),
        releases=survey.releases,
    )
    if contract:
        _check_pins(contract, inventory, str(contract_file))
    case = Case(inventory, linker.graph_path(contract.compiler if contract else ""), target, source, contract)
    gates = judge(case)
    return Evidence(
        verdict=verdict_of(gates),
        target=target.name,
        chip=target.chip,
        minimums=target.host_compiler,
        source=source,
        contract_sha256=None if text is None else sha256(text),
        gates=gates,
        request=request(target) if verdict_of(gates) == "blocked" else None,
        graph_path=case.graph_path,
        profile=case.profile,
        inventory=inventory,
    )


def draft_contract(evidence: Evidence, target: Target) -> Contract:
    """Pins what the gates rest on. It passes them only once a person has described the interface."""
    inventory = evidence.inventory
    case = Case(inventory, evidence.graph_path, target, evidence.source, None)
    return Contract(
        compiler=evidence.graph_path.head if evidence.graph_path else "",
        licence=case.licence or "",
        package=inventory.package,
        source=evidence.source,
        files={path: pin for path in (*case.levels, *case.used) if (pin := inventory.pin(path))},
    )


def _check_pins(contract: Contract, inventory: Inventory, source: str) -> None:
    hint = "This is not the package that the contract was written for. Fetch that one, or review this one afresh."
    pins = [(path, pin, inventory.pin(path)) for path, pin in contract.files.items()]
    for path, expected, found in [("the package", contract.package, inventory.package), *pins]:
        if found != expected:
            finding = f"expected {expected.describe()}, found {found.describe() if found else 'no such file'}"
            raise RefusedError(f"{source}: {path}: {finding}", hint)
    for lock in contract.code:
        if lock.file not in inventory.components:
            raise RefusedError(f"{source}: code: expected an ELF file at {lock.file}, found none", hint)
