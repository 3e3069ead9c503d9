"""Check published files again: an approval names a manifest, and that names every file."""

import contextlib
import logging
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from npuseal.bundle.manifest import Manifest
from npuseal.bundle.members import binaries_of
from npuseal.bundle.seal import Bundle, parse_manifest
from npuseal.bundle.verify import Verified, subject_of, verify_shipped
from npuseal.errors import BlockedError, NpusealError, RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.modes import Runnable
from npuseal.graph.model import Graph
from npuseal.images.tree import Entry, Tree, leftovers
from npuseal.nbg.contract import require_real_chip
from npuseal.policy.driver import VERSION_UNKNOWN
from npuseal.project import Project
from npuseal.publish.driver import has_real_driver, load_on_driver
from npuseal.publish.linking import Linkage
from npuseal.publish.loading import check_loading, linkage_of
from npuseal.publish.prefix import APPROVAL, RECORD, InstallPrefix, Record, earlier_approval, shipped_modes
from npuseal.schema import Model, sha256
from npuseal.trust.approval import Approval, check_approval, require_approved, unchecked_claim
from npuseal.trust.document import Trust
from npuseal.trust.envelope import TooFewSignersError

logger = logging.getLogger(__name__)

RENEW = "Approve the bundle with a trusted key, and publish it again; for an earlier version, with --approval-only."

Kind = Literal["changed", "missing", "extra", "untrusted", "revoked", "refused", "unloadable"]


class Problem(Model):
    kind: Kind
    path: str
    detail: str = ""

    def describe(self) -> str:
        return f"{self.kind}: {self.path}{': ' * bool(self.detail)}{self.detail}"


@dataclass(frozen=True)
class NotChecked:
    """Something that could stop a graph from working, and that the image does not show. It refuses nothing."""

    graph: str
    detail: str

    def describe(self) -> str:
        return f"not checked: {self.graph}: {self.detail}"


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    loaded: dict[str, str] = field(default_factory=dict)  # for a graph, the image's own driver that loaded it rightly
    unchecked_repacks: list[str] = field(default_factory=list)  # graphs that a real driver could not be made to check

    def describe(self) -> list[str]:
        """All but the problems."""
        loaded = (
            f"loaded: {graph}: over a virtual kernel, driver {version} submits what the vendor's NBG prescribes"
            for graph, version in self.loaded.items()
        )
        return [*loaded, *(each.describe() for each in self.not_checked)]

    def extend(self, other: "Findings") -> None:
        self.loaded |= other.loaded
        self.unchecked_repacks += other.unchecked_repacks
        self.problems += other.problems
        self.not_checked += other.not_checked


@dataclass(frozen=True)
class Published:
    """One bundle's folder in an image, with each file as its manifest says."""

    folder: str
    manifest: Manifest
    files: Mapping[str, bytes]

    @cached_property
    def bundle(self) -> Bundle:
        """As much of it as is published."""
        return Bundle(self.folder, posixpath.basename(self.folder), self.manifest, self.files)

    @property
    def graph(self) -> Graph:
        """Without its weights, which ship only inside the NBG."""
        return self.bundle.graph

    @property
    def binaries(self) -> dict[str, str]:
        return {kind: name for kind, name in binaries_of(self.manifest.graph).items() if name in self.files}

    @property
    def libraries(self) -> list[str]:
        """The paths of those that were sealed with it."""
        return [f"{self.folder}/{name}" for name in self.files if self.manifest.role(name) == "sdk-library"]

    def verify(self, project: Project) -> Verified:
        logger.info("checking the NBG and the binaries in %s", self.folder)
        return verify_shipped(self.bundle, project.target(self.manifest.target), project.policy)


def require_none(problems: list[Problem], title: str, hint: str = "") -> None:
    if problems:
        raise RefusedError("\n  ".join([title, *(problem.describe() for problem in problems)]), hint)


def read_published(prefix: InstallPrefix, graph: str, digest: str) -> tuple[Published | None, list[Problem]]:
    logger.info("checking the files of %s %s", graph, digest)
    folder, tree = prefix.path(graph, digest), prefix.tree
    entry = tree.find(folder)
    found = {path.removeprefix(f"{folder}/"): each for path, each in tree.walk(folder)} if _is(entry, "folder") else {}
    if not _is(found.get("manifest.json"), "file"):
        return None, [Problem(kind="missing", path=f"{folder}/manifest.json")]
    try:
        manifest = parse_manifest(tree.read(f"{folder}/manifest.json"), "it")
    except RefusedError as error:
        return None, [Problem(kind="changed", path=f"{folder}/manifest.json", detail=error.message)]
    modes, contents, problems = shipped_modes(manifest), {}, []
    for name, mode in modes.items():
        path = f"{folder}/{name}"
        if name not in found:
            problems.append(Problem(kind="missing", path=path))
        elif found[name] != Entry("file", mode):
            detail = f"expected a file of mode {mode:04o}, found a {found[name].kind} of mode {found[name].mode:04o}"
            problems.append(Problem(kind="changed", path=path, detail=detail))
        else:
            contents[name] = tree.read(path)
            if name in manifest.files and sha256(contents[name]) != manifest.files[name]:
                problems.append(Problem(kind="changed", path=path, detail="its SHA-256 is not the manifest's"))
    subfolders = {name.rpartition("/")[0] for name in modes}
    unlisted = (name for name in found if name not in modes and name not in subfolders)
    extras = [path for name in unlisted if not _is_earlier_approval(tree, path := f"{folder}/{name}", found[name])]
    problems += [Problem(kind="extra", path=path) for path in extras]
    return Published(folder, manifest, contents), problems


def current_version(project: Project, prefix: InstallPrefix, graph: str) -> Published:
    """Whole and within policy, so fit to run in a sandbox. Whether it is trusted is for an audit to say."""
    published, problems = read_published(prefix, graph, prefix.versions(graph).current)
    require_none(problems, f"{graph} is not as it was published", "Run `npuseal audit`.")
    assert published is not None  # noqa: S101 - or there would be a problem
    published.verify(project)
    return published


@dataclass(frozen=True)
class Auditor:
    project: Project
    trust: Trust
    prefix: InstallPrefix
    context: ExecutionContext = field(default_factory=ExecutionContext)  # for the image's driver

    def everything(self, record: Record) -> Findings:
        prefix = self.prefix
        found = Findings(problems := list(self._extras(prefix.folder, {RECORD, *record.graphs})))
        detail = "a killed command left it; run that again"
        problems += [Problem(kind="extra", path=path, detail=detail) for path in leftovers(prefix.tree, prefix.folder)]
        for graph, versions in record.graphs.items():
            problems += self._extras(prefix.path(graph), {"current", *versions.published})
            link = prefix.tree.find(path := prefix.path(graph, "current"))
            if link is None:
                problems.append(Problem(kind="missing", path=path))
            elif link.target != versions.current:
                problems.append(Problem(kind="changed", path=path, detail=f"expected a link to {versions.current}"))
            releases = {a.bundle: a.release for a in prefix.approvals(graph) if not self.trust.is_revoked(a.bundle)}
            if (newest := max(releases.values(), default=0)) > (release := releases.get(versions.current, newest)):
                detail = f"who chose release {release} over release {newest}: the record of that is unsigned"
                found.not_checked.append(NotChecked(graph, detail))
            for digest in dict.fromkeys((*versions.published, versions.current)):
                found.extend(self.version(record.target, graph, digest, is_current=digest == versions.current))
        return found

    def version(self, target: str, graph: str, digest: str, *, is_current: bool) -> Findings:
        """A version that is not current need only be whole, and as its approval says: rollback checks the rest."""
        published, problems = read_published(self.prefix, graph, digest)
        found = Findings(problems)
        if published is None or APPROVAL not in published.files or "manifest.json" not in published.files:
            return found
        folder = published.folder
        with _caught(found, "untrusted", folder):
            try:
                approval = check_approval(published.files[APPROVAL], APPROVAL, self.trust)
            except TooFewSignersError as error:
                if is_current:
                    raise RefusedError(f"{error.message}\n  {RENEW}") from None
                approval = unchecked_claim(published.files[APPROVAL], APPROVAL)
                detail = f"who approved its earlier version {digest}: too few of those keys are trusted today"
                found.not_checked.append(NotChecked(graph, detail))
            _require_fit(approval, published, (digest, graph, target))
        if found.problems or not is_current:
            return found
        with _caught(found, "revoked", folder):
            self.trust.require_not_revoked(digest, "it")
        with _caught(found, "refused", folder):
            verified = published.verify(self.project)
            found.not_checked += [NotChecked(graph, detail) for detail in verified.not_checked]
            require_real_chip(verified.nbg, graph, verified.target)
            if not found.problems:
                require_approved(verified, published.files[APPROVAL], APPROVAL, self.trust)
        with _caught(found, "unloadable", folder):
            found.extend(self._loading(published))
        if not found.problems:  # nothing runs that is not approved
            with _caught(found, "unloadable", f"{graph}/bin/run"):
                found.extend(self._on_driver(published))
        if found.loaded:  # which settles what could not be read from the driver's bytes
            found.not_checked = [each for each in found.not_checked if not each.detail.startswith(VERSION_UNKNOWN)]
        return found

    def _loading(self, published: Published) -> Findings:
        """Each thing that is lacking is reported once, however many files need it."""
        manifest = published.manifest
        graph, target = manifest.graph, self.project.target(manifest.target)
        problems: dict[str, Problem] = {}
        not_checked: dict[str, NotChecked] = {}
        for name in published.binaries.values():
            logger.info("checking that %s of %s would load", name, graph)
            vtables = subject_of(published.bundle, name, target).abi.vtables
            found = check_loading(self._linkage(published, name), published.libraries, vtables, manifest.nbg.version)
            for detail in found.problems:
                lacking = re.sub(r"^\S+ needs ", "", detail)
                problems.setdefault(lacking, Problem(kind="unloadable", path=f"{graph}/{name}", detail=detail))
            not_checked |= {detail: NotChecked(graph=graph, detail=detail) for detail in found.not_checked}
        return Findings(list(problems.values()), list(not_checked.values()))

    def _on_driver(self, published: Published) -> Findings:
        manifest, linkage = published.manifest, self._linkage(published, "bin/run")
        graph, target = manifest.graph, self.project.target(manifest.target)
        try:
            return Findings(
                loaded={graph: load_on_driver(self.context, target, Runnable.of(published.bundle), linkage)}
            )
        except BlockedError as error:
            unseen = NotChecked(graph, f"what the image's own driver makes of the NBG: {error.message}")
            is_risky = manifest.repack and has_real_driver(linkage)
            return Findings(not_checked=[unseen], unchecked_repacks=[graph] if is_risky else [])

    def _linkage(self, published: Published, binary: str) -> Linkage:
        return linkage_of(self.prefix.tree, f"{published.folder}/{binary}", published.libraries)

    def _extras(self, folder: str, expected: set[str]) -> Iterator[Problem]:
        names = self.prefix.tree.names(folder) if _is(self.prefix.tree.find(folder), "folder") else []
        return (Problem(kind="extra", path=f"{folder}/{name}") for name in sorted(set(names) - expected))


def _is(entry: Entry | None, kind: str) -> bool:
    return entry is not None and entry.kind == kind


def _is_earlier_approval(tree: Tree, path: str, entry: Entry) -> bool:
    """It grants nothing, so it need only be an approval that has its own name."""
    if entry != Entry("file", 0o444) or posixpath.basename(path) != earlier_approval(content := tree.read(path)):
        return False
    try:
        return bool(unchecked_claim(content, path))
    except RefusedError:
        return False


def _require_fit(approval: Approval, published: Published, place: tuple[str, str, str]) -> None:
    if approval.manifest != sha256(published.files["manifest.json"]):
        raise RefusedError("manifest.json is not the one that was approved")
    if (approval.bundle, approval.graph, approval.target) != place:
        raise RefusedError(f"its approval is for {approval.graph} {approval.bundle} on {approval.target}")


@contextlib.contextmanager
def _caught(found: Findings, kind: Kind, path: str) -> Iterator[None]:
    try:
        yield
    except NpusealError as error:
        if all(problem.detail != error.message for problem in found.problems):  # a wrong target stops every check
            found.problems.append(Problem(kind=kind, path=path, detail=error.message))
