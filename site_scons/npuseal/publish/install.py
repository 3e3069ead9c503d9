"""Publish, roll back and prune. Each is one commit to the image, audited on the copy before it takes effect."""

import contextlib
import logging
import posixpath
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from npuseal import files
from npuseal.bundle.verify import Verified
from npuseal.errors import InputError, RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.findings import UNCHECKED_DRIVER
from npuseal.images.labels import labelled
from npuseal.images.tree import Change, Changes, Image, NewFile, NewLink, Removal, Tree, leftovers
from npuseal.nbg.contract import require_real_chip
from npuseal.project import Project
from npuseal.publish import DEFAULT_PREFIX
from npuseal.publish.audit import Auditor, Findings, require_none
from npuseal.publish.prefix import APPROVAL, InstallPrefix, Record, Versions, earlier_approval, shipped_modes
from npuseal.trust.approval import MAX_RELEASE, Approval, approval_path, require_approved, unchecked_claim
from npuseal.trust.document import TRUST_FILE, Trust, parse_trust
from npuseal.trust.envelope import parse_envelope

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Approved:
    """The only thing that can be published: checked bytes, and the approval that was checked against them."""

    verified: Verified
    envelope: bytes
    approval: Approval


def load_trust(project: Project, path: Path | None) -> Trust:
    path = path or project.root / TRUST_FILE
    if not path.exists():
        raise RefusedError(
            f"no key is trusted, as there is no {project.show(path)}", "Run `npuseal trust add NAME.pub`."
        )
    logger.info("reading the trusted keys in %s", project.show(path))
    return parse_trust(files.read(path), project.show(path))


def load_approved(project: Project, path: Path, trust: Trust) -> Approved:
    verified, beside = project.verified(path), approval_path(path)
    require_real_chip(verified.nbg, str(path), verified.target)
    if not beside.exists():
        raise RefusedError(
            f"{path} is not approved: there is no {beside}", f"Run `npuseal approve {path} --key NAME.key`."
        )
    logger.info("checking the approval %s", beside)
    envelope = files.read(beside)
    return Approved(verified, envelope, require_approved(verified, envelope, str(beside), trust))


@dataclass(frozen=True)
class Publisher:
    project: Project
    trust: Trust
    image: Image
    prefix_folder: str = DEFAULT_PREFIX
    context: ExecutionContext = field(default_factory=ExecutionContext)

    @property
    def prefix(self) -> InstallPrefix:
        return InstallPrefix.at(self.image, self.prefix_folder)

    def publish(
        self,
        bundles: Sequence[Approved],
        target: str | None = None,
        *,
        allow_older: bool = False,
        accept: Collection[str] = (),
    ) -> tuple[list[str], Findings]:
        """Returns the graphs that changed, and what their audit found."""
        prefix = self.prefix
        counts = Counter({each.approval.bundle: each.approval.graph for each in bundles}.values())
        if twice := [graph for graph, number in counts.items() if number > 1]:
            hint = "Only one can be current. Publish that one, or build each under a name of its own."
            raise InputError(f"two of these bundles are for one graph, {twice[0]}", hint)
        record = self._record_for(bundles, target)
        graphs, changed = dict(record.graphs), list[str]()
        changes: dict[str, Change] = {}
        for each in {each.approval.graph: each for each in bundles}.values():
            name, digest = each.approval.graph, each.approval.bundle
            before = graphs.get(name)
            published, history = (before.published, before.history) if before else ((), ())
            own = self._renewal(each) if digest in published else self._files(each)
            if history[-1:] != (digest,):
                graphs[name] = Versions(published=tuple(sorted({*published, digest})), history=(*history, digest))
                own[prefix.path(name, "current")] = NewLink(digest)
            if own and not allow_older:
                unrevoked = [a.bundle for a in prefix.approvals(name) if not self.trust.is_revoked(a.bundle)]
                for other in dict.fromkeys([*history[-1:], *unrevoked]):
                    self._refuse_if_older(each.approval, other)
            changes, changed = changes | own, changed + [name] * bool(own)
        wanted = {each.approval.graph: each.approval.bundle for each in bundles}
        return changed, self._commit(
            Record(target=record.target, graphs=graphs), changes, wanted, needs_driver=UNCHECKED_DRIVER not in accept
        )

    def renew(self, bundles: Sequence[Approved], *, allow_older: bool = False) -> list[str]:
        """Give published versions their newer approvals, and leave `current` alone. Returns the graphs that changed."""
        changes: dict[str, Change] = {}
        changed: list[str] = []
        for each in bundles:
            name, digest = each.approval.graph, each.approval.bundle
            if digest not in self.prefix.versions(name).published:
                raise RefusedError(f"{each.verified.bundle.source} is not in this image", "Leave out --approval-only.")
            if (own := self._renewal(each)) and not allow_older:
                self._refuse_if_older(each.approval, digest)
            changes, changed = changes | own, changed + [name] * bool(own)
        self._commit(self.prefix.require_record(), changes, {})
        return changed

    def prune(self, graphs: Sequence[str] = (), keep: int = 0) -> tuple[dict[str, list[str]], Findings]:
        """Keep each graph's current version, and the `keep` that rollback would reach first. Returns those removed."""
        prefix, record, removed = self.prefix, self.prefix.require_record(), {}
        versions = dict(record.graphs)
        for name in graphs or record.graphs:
            old = prefix.versions(name)
            kept = list(dict.fromkeys(reversed(old.history)))[: keep + 1]
            history = tuple(digest for digest, _ in groupby(each for each in old.history if each in kept))
            if gone := [digest for digest in old.published if digest not in kept]:
                removed[name], versions[name] = gone, Versions(published=tuple(sorted(kept)), history=history)
        folders = (prefix.path(name, digest) for name, digests in removed.items() for digest in digests)
        changes = {
            folder: Removal() for folder in folders if (entry := self.image.find(folder)) and entry.kind == "folder"
        }
        # The current version must pass its audit, or this would take away the way back from it.
        current = {name: versions[name].current for name in removed}
        return removed, self._commit(Record(target=record.target, graphs=versions), changes, current)

    def rollback(self, graph: str, *, as_recorded: bool = False) -> tuple[str, Findings]:
        """Returns the digest that is current again, and what its audit found."""
        record = self.prefix.require_record()
        if len(history := self.prefix.versions(graph).history) < 2:
            raise RefusedError(f"{graph} has no earlier version in this image")
        if not as_recorded:
            self._require_next_older(graph, history[-1], history[-2])
        versions = Versions(published=record.graphs[graph].published, history=history[:-1])
        logger.info("rolling %s back to %s", graph, versions.current)
        link = {self.prefix.path(graph, "current"): NewLink(versions.current)}
        found = self._commit(
            Record(target=record.target, graphs=record.graphs | {graph: versions}), link, {graph: versions.current}
        )
        return versions.current, found

    def _require_next_older(self, graph: str, current: str, earlier: str) -> None:
        """The record is unsigned, so the signed release numbers must bear out its order."""
        releases = {each.bundle: each.release for each in self.prefix.approvals(graph)}
        if (link := self.image.find(path := self.prefix.path(graph, "current"))) is None or link.target != current:
            raise RefusedError(f"{path} was changed by hand", "Run `npuseal audit`.")
        old, new = releases.get(earlier, 0), releases.get(current, MAX_RELEASE)
        skipped = [n for digest, n in releases.items() if 0 < old < n < new and not self.trust.is_revoked(digest)]
        if skipped or old > new:
            found = f"passes over release {max(skipped)}" if skipped else f"is newer than release {new}"
            hint = "Revoke what is not to be used. Or, if you trust the image's unsigned record, give --as-recorded."
            raise RefusedError(f"the image's record goes back to release {old} of {graph}, which {found}", hint)

    def _record_for(self, bundles: Sequence[Approved], target: str | None) -> Record:
        prefix = self.prefix
        record = prefix.record()
        parts = prefix.folder.split("/")
        for folder in ("/".join(parts[:end]) for end in range(2, len(parts) + 1)):
            if (entry := self.image.find(folder)) and entry.kind != "folder":
                raise RefusedError(f"{folder} in the image is not a folder", "Choose another --prefix.")
        if record is None and self.image.find(prefix.folder) and self.image.names(prefix.folder):
            raise RefusedError(
                f"{prefix.folder} in the image holds files that npuseal did not publish", "Choose another --prefix."
            )
        known = record or InstallPrefix.at(self.image).record()
        if known and target not in {None, known.target}:
            raise RefusedError(f"the image is recorded as {known.target}, not {target}")
        target = known.target if known else target or bundles[0].approval.target
        installed = (a for graph in self.image.names(prefix.folder) for a in prefix.approvals(graph)) if record else ()
        if other := next((each for each in installed if each.target != target), None):
            found = f"the image is recorded as {target}, and its {other.graph} was approved for {other.target}"
            raise RefusedError(found, "Run `npuseal audit`.")
        for each in bundles:
            if each.approval.target != target:
                found = f"{each.verified.bundle.source} is for {each.approval.target}, and the image is for {target}"
                raise RefusedError(found, f"Build it with target={target}.")
        return record or Record(target=target)

    def _refuse_if_older(self, new: Approval, digest: str) -> None:
        """The number counts whoever signed it: that key may have been replaced since."""
        hint, path = "Give --allow-older if that is what you mean.", self.prefix.path(new.graph, digest, APPROVAL)
        try:
            release = unchecked_claim(self.image.read_if_file(path) or b"", f"{path} in the image").release
        except RefusedError as error:
            raise RefusedError(f"the current release of {new.graph} is not known: {error.message}", hint) from None
        if new.release < release:
            raise RefusedError(f"{new.graph} is at release {release} in the image, and this is {new.release}", hint)

    def _renewal(self, approved: Approved) -> dict[str, Change]:
        """For a version that is there. The approval that it had is kept beside the new one."""
        folder = self.prefix.path(approved.approval.graph, approved.approval.bundle)
        if (entry := self.image.find(path := f"{folder}/{APPROVAL}")) is None or entry.kind != "file":
            return {}  # the audit will say so
        changes: dict[str, Change] = {path: NewFile(approved.envelope, 0o444)}
        with contextlib.suppress(RefusedError):  # a damaged one is no history
            if parse_envelope(old := self.image.read(path), path) == parse_envelope(approved.envelope, path):
                return {}
            changes[f"{folder}/{earlier_approval(old)}"] = NewFile(old, 0o444)
        return changes

    def _files(self, approved: Approved) -> dict[str, Change]:
        bundle, graph = approved.verified.bundle, approved.approval.graph
        folder = self.prefix.path(graph, bundle.digest)
        parent = self.image.find(posixpath.dirname(folder))
        if self.image.find(folder) or (parent and parent.kind != "folder"):
            raise RefusedError(
                f"something that npuseal did not publish is in the way of {folder}", "Run `npuseal audit`."
            )
        contents = {**bundle.members, APPROVAL: approved.envelope}
        return {
            f"{folder}/{name}": NewFile(contents[name], mode) for name, mode in shipped_modes(bundle.manifest).items()
        }

    def _commit(
        self, record: Record, changes: Changes, current: Mapping[str, str], *, needs_driver: bool = False
    ) -> Findings:
        prefix, found = self.prefix, Findings()

        def accept(tree: Tree) -> None:
            auditor = Auditor(self.project, self.trust, InstallPrefix(tree, prefix.folder), self.context)
            failing = []
            for graph, digest in current.items():
                found.extend(version := auditor.version(record.target, graph, digest, is_current=True))
                failing += [graph] if version.problems else []
                if (link := tree.find(path := prefix.path(graph, "current"))) is None or link.target != digest:
                    raise RefusedError(f"{path} was changed by hand", "Run `npuseal audit`.")
            require_none(found.problems, f"{', '.join(failing)} would not work in this image", "Nothing was changed.")
            if needs_driver and (unchecked := ", ".join(found.unchecked_repacks)):
                raise RefusedError(
                    "\n  ".join(
                        [f"the image's driver could not check the repacked NBG of {unchecked}", *found.describe()]
                    ),
                    "A driver may load a repacked NBG and read it wrongly. Nothing was changed. Try it on the board "
                    f"with `npuseal run BUNDLE qualify --device URL`, then publish with --accept {UNCHECKED_DRIVER}.",
                )

        for graph in current:  # or a write could follow a link out of the image
            if (entry := self.image.find(prefix.path(graph))) and entry.kind != "folder":
                raise RefusedError(f"{prefix.path(graph)} in the image is not a folder", "Run `npuseal audit`.")
        changes = {**changes, **dict.fromkeys(leftovers(self.image, prefix.folder), Removal())}
        if changes or record != (prefix.record() or record):
            logger.info("making %d changes under %s, and reading them back", len(changes), prefix.folder)
            self.image.commit(prefix.folder, labelled(self.image, {**changes, **prefix.record_change(record)}), accept)
        elif self.image.lacks_verity:
            self.image.commit(prefix.folder, {}, accept)
        else:
            accept(self.image)
        return found
