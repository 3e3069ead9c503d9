"""Read a package once, from its first byte, and judge it. Nothing of it is run, and nothing earlier is trusted."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from npuseal import files
from npuseal.errors import RefusedError
from npuseal.schema import sha256
from npuseal.sdk.closure import Linker
from npuseal.sdk.components import classify
from npuseal.sdk.evidence import Evidence, verdict_of
from npuseal.sdk.gates import Case, judge, request
from npuseal.sdk.inventory import HEADERS, Component, Inventory, Words
from npuseal.sdk.review import Checksum, PackageReview, PackageSource, parse_review
from npuseal.sdk.stream import Stream, UnsoundError
from npuseal.sdk.walk import MAX_RECORDS, Progress, walk
from npuseal.targets.target import Target
from npuseal.text import MAX_TEXT_BYTES

logger = logging.getLogger(__name__)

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

    review: PackageReview | None
    files: dict[str, Checksum] = field(default_factory=dict)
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
        if self._take(path, stream) or (self.review and path in self.review.files):
            self.files[path] = stream.finish()
        if max(len(self.files), len(self.releases)) > MAX_RECORDS:
            raise UnsoundError("", f"it holds over {MAX_RECORDS:,} ELF files, profiles, headers and licences")

    def _take(self, path: str, stream: Stream) -> bool:
        if stream.peek(4) == b"\x7fELF":
            locks = [lock for lock in self.review.code if lock.file == path] if self.review else []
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
    review_file: Path | None = None,
    source: PackageSource | None = None,
    progress: Progress = quietly,
) -> Evidence:
    """What `source` leaves out is taken from the review."""
    text = files.read(review_file, MAX_TEXT_BYTES) if review_file else None
    review = None if text is None else parse_review(text, str(review_file))
    given = {key: value for key, value in source or () if value}
    source = (review.source if review else PackageSource()).model_copy(update=given)
    logger.info("reading %s", archive)
    survey = _Survey(review)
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
    if review:
        _require_checksums(review, inventory, str(review_file))
    case = Case(inventory, linker.graph_path(review.compiler if review else ""), target, source, review)
    logger.info("judging %d ELF files for %s by the static gates", len(inventory.components), target.name)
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


def draft_review(evidence: Evidence, target: Target) -> PackageReview:
    """Lists what the gates rest on. It passes them only once a person has described the interface."""
    inventory = evidence.inventory
    case = Case(inventory, evidence.graph_path, target, evidence.source, None)
    return PackageReview(
        compiler=evidence.graph_path.head if evidence.graph_path else "",
        licence=case.licence or "",
        package=inventory.package,
        source=evidence.source,
        files={path: checksum for path in (*case.levels, *case.used) if (checksum := inventory.checksum(path))},
    )


def _require_checksums(review: PackageReview, inventory: Inventory, source: str) -> None:
    hint = "This is not the package that the contract was written for. Fetch that one, or review this one afresh."
    checksums = [(path, checksum, inventory.checksum(path)) for path, checksum in review.files.items()]
    for path, expected, found in [("the package", review.package, inventory.package), *checksums]:
        if found != expected:
            finding = f"expected {expected.describe()}, found {found.describe() if found else 'no such file'}"
            raise RefusedError(f"{source}: {path}: {finding}", hint)
    for lock in review.code:
        if lock.file not in inventory.components:
            raise RefusedError(f"{source}: code: expected an ELF file at {lock.file}, found none", hint)
