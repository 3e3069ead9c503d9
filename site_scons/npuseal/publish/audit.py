"""Check published files again: an approval names a manifest, and that names every file."""

import logging
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from npuseal import policy
from npuseal.bundle.manifest import Manifest
from npuseal.bundle.members import binaries_of, policy_of
from npuseal.bundle.seal import Bundle, parse_manifest
from npuseal.bundle.verify import subject_of
from npuseal.errors import NpusealError, RefusedError
from npuseal.graph.model import Graph
from npuseal.images.tree import Entry
from npuseal.nbg.contract import check_nbg
from npuseal.project import Project
from npuseal.publish.loading import check_loading
from npuseal.publish.prefix import APPROVAL, RECORD, InstallPrefix, Record, shipped_modes
from npuseal.schema import Model, sha256
from npuseal.trust import Approval, Trust, check_approval

logger = logging.getLogger(__name__)


class Problem(Model):
    kind: Literal["changed", "missing", "extra", "untrusted", "revoked", "refused", "unloadable"]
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

    def extend(self, other: "Findings") -> None:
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

    def require_static_checks(self, project: Project) -> None:
        logger.info("checking the NBG and the binaries in %s", self.folder)
        target, graph, nbg = project.target(self.manifest.target), self.graph, self.files["graph.nb"]
        check_nbg(nbg, "graph.nb", graph, target, self.manifest.origin)
        for kind, name in self.binaries.items():
            rules = project.policy(policy_of(kind, self.manifest.runtime))
            policy.check(rules, subject_of(self.bundle, name, target)).require_pass(name)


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
    problems += [Problem(kind="extra", path=f"{folder}/{n}") for n in found if n not in modes and n not in subfolders]
    return Published(folder, manifest, contents), problems


def current_version(project: Project, prefix: InstallPrefix, graph: str) -> Published:
    """Whole and within policy, so fit to run in a sandbox. Whether it is trusted is for an audit to say."""
    published, problems = read_published(prefix, graph, prefix.versions(graph).current)
    require_none(problems, f"{graph} is not as it was published", "Run `npuseal audit`.")
    assert published is not None  # noqa: S101 - or there would be a problem
    published.require_static_checks(project)
    return published


@dataclass(frozen=True)
class Auditor:
    project: Project
    trust: Trust
    prefix: InstallPrefix

    def everything(self, record: Record) -> Findings:
        prefix = self.prefix
        found = Findings(problems := list(self._extras(prefix.folder, {RECORD, *record.graphs})))
        for graph, versions in record.graphs.items():
            problems += self._extras(prefix.path(graph), {"current", *versions.published})
            link = prefix.tree.find(path := prefix.path(graph, "current"))
            if link is None:
                problems.append(Problem(kind="missing", path=path))
            elif link.target != versions.current:
                problems.append(Problem(kind="changed", path=path, detail=f"expected a link to {versions.current}"))
            for digest in dict.fromkeys((*versions.published, versions.current)):
                found.extend(self.version(record.target, graph, digest, is_current=digest == versions.current))
        return found

    def version(self, target: str, graph: str, digest: str, *, is_current: bool) -> Findings:
        """A version that is not current need only be whole and signed: rollback checks the rest."""
        published, problems = read_published(self.prefix, graph, digest)
        if published is None or APPROVAL not in published.files or "manifest.json" not in published.files:
            return Findings(problems)
        folder = published.folder
        problems += _caught("untrusted", folder, lambda: self._require_approval(published, target, graph, digest))
        if problems or not is_current:
            return Findings(problems)
        found = Findings(_caught("revoked", folder, lambda: self.trust.require_not_revoked(digest, "it")))
        found.problems += _caught("refused", folder, lambda: published.require_static_checks(self.project))
        unreadable = _caught("unloadable", folder, lambda: found.extend(self._loading(published)))
        said = {problem.detail for problem in found.problems}  # a target that does not fit stops both checks
        found.problems += [problem for problem in unreadable if problem.detail not in said]
        return found

    def approval(self, graph: str, digest: str) -> Approval:
        path = self.prefix.path(graph, digest, APPROVAL)
        return check_approval(self.prefix.tree.read_if_file(path) or b"", f"{path} in the image", self.trust)

    def _loading(self, published: Published) -> Findings:
        """What the runner and the library have in common is reported once."""
        manifest, folder = published.manifest, published.folder
        graph, target = manifest.graph, self.project.target(manifest.target)
        sealed = [f"{folder}/{name}" for name in published.files if manifest.role(name) == "sdk-library"]
        problems: dict[str, Problem] = {}
        not_checked: dict[str, NotChecked] = {}
        for name in published.binaries.values():
            logger.info("checking that %s of %s would load", name, graph)
            vtables = subject_of(published.bundle, name, target).abi.vtables
            found = check_loading(self.prefix.tree, f"{folder}/{name}", sealed, vtables, manifest.nbg.version)
            for detail in found.problems:
                problems.setdefault(detail, Problem(kind="unloadable", path=f"{graph}/{name}", detail=detail))
            not_checked |= {detail: NotChecked(graph=graph, detail=detail) for detail in found.not_checked}
        return Findings(list(problems.values()), list(not_checked.values()))

    def _require_approval(self, published: Published, target: str, graph: str, digest: str) -> None:
        approval = check_approval(published.files[APPROVAL], APPROVAL, self.trust)
        if approval.manifest != sha256(published.files["manifest.json"]):
            raise RefusedError("manifest.json is not the one that was approved")
        if (approval.bundle, approval.graph, approval.target) != (digest, graph, target):
            raise RefusedError(f"its approval is for {approval.graph} {approval.bundle} on {approval.target}")

    def _extras(self, folder: str, expected: set[str]) -> Iterator[Problem]:
        names = self.prefix.tree.names(folder) if _is(self.prefix.tree.find(folder), "folder") else []
        return (Problem(kind="extra", path=f"{folder}/{name}") for name in sorted(set(names) - expected))


def _is(entry: Entry | None, kind: str) -> bool:
    return entry is not None and entry.kind == kind


def _caught(
    kind: Literal["untrusted", "revoked", "refused", "unloadable"], path: str, check: Callable[[], None]
) -> list[Problem]:
    try:
        check()
    except NpusealError as error:
        return [Problem(kind=kind, path=path, detail=error.message)]
    return []
