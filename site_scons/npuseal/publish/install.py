"""Publish and roll back. Each is one commit to the image, audited on the copy before it takes effect."""

import logging
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.bundle.verify import Verified
from npuseal.errors import InputError, RefusedError
from npuseal.images.tree import Image, NewFile, NewLink, Tree
from npuseal.project import Project
from npuseal.publish import DEFAULT_PREFIX
from npuseal.publish.audit import Auditor, Findings, NotChecked, require_none
from npuseal.publish.prefix import APPROVAL, InstallPrefix, Record, Versions, shipped_modes
from npuseal.trust import TRUST_FILE, Approval, Trust, approval_path, parse_trust, require_approved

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

    @property
    def prefix(self) -> InstallPrefix:
        return InstallPrefix.at(self.image, self.prefix_folder)

    def publish(
        self, bundles: Sequence[Approved], target: str | None = None, *, allow_older: bool = False
    ) -> tuple[list[str], list[NotChecked]]:
        """Returns the graphs that changed, and what could not be checked."""
        prefix = self.prefix
        if len({each.approval.graph for each in bundles}) != len({each.approval.bundle for each in bundles}):
            raise InputError("two of these bundles are for one graph", "Only one can be current; publish that one.")
        record = self._record_for(bundles, target)
        graphs = dict(record.graphs)
        changes: dict[str, NewFile | NewLink] = {}
        for each in bundles:
            name, digest = each.approval.graph, each.approval.bundle
            before = graphs.get(name)
            if before and before.current == digest:
                continue
            if before and not allow_older:
                self._refuse_if_older(each.approval, before.current)
            published, history = (before.published, before.history) if before else ((), ())
            if digest not in published:
                changes |= self._files(each)
            graphs[name] = Versions(published=tuple(sorted({*published, digest})), history=(*history, digest))
            changes[prefix.path(name, "current")] = NewLink(digest)
        wanted = {each.approval.graph: each.approval.bundle for each in bundles}
        not_checked = self._commit(Record(target=record.target, graphs=graphs), changes, wanted)
        return [name for name in wanted if graphs[name] != record.graphs.get(name)], not_checked

    def rollback(self, graph: str) -> tuple[str, list[NotChecked]]:
        """Returns the digest that is current again, and what could not be checked."""
        record = self.prefix.require_record()
        if len(history := self.prefix.versions(graph).history) < 2:
            raise RefusedError(f"{graph} has no earlier version in this image")
        versions = Versions(published=record.graphs[graph].published, history=history[:-1])
        logger.info("rolling %s back to %s", graph, versions.current)
        link = {self.prefix.path(graph, "current"): NewLink(versions.current)}
        not_checked = self._commit(
            Record(target=record.target, graphs=record.graphs | {graph: versions}), link, {graph: versions.current}
        )
        return versions.current, not_checked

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
        for each in bundles:
            if each.approval.target != target:
                found = f"{each.verified.bundle.source} is for {each.approval.target}, and the image is for {target}"
                raise RefusedError(found, f"Build it with target={target}.")
        return record or Record(target=target)

    def _refuse_if_older(self, new: Approval, current: str) -> None:
        hint = "Give --allow-older if that is what you mean."
        try:
            release = Auditor(self.project, self.trust, self.prefix).approval(new.graph, current).release
        except RefusedError as error:
            raise RefusedError(f"the current release of {new.graph} is not known: {error.message}", hint) from None
        if new.release < release:
            raise RefusedError(f"{new.graph} is at release {release} in the image, and this is {new.release}", hint)

    def _files(self, approved: Approved) -> dict[str, NewFile]:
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
        self, record: Record, changes: Mapping[str, NewFile | NewLink], current: Mapping[str, str]
    ) -> list[NotChecked]:
        prefix, found = self.prefix, Findings()

        def accept(tree: Tree) -> None:
            auditor = Auditor(self.project, self.trust, InstallPrefix(tree, prefix.folder))
            failing = []
            for graph, digest in current.items():
                found.extend(version := auditor.version(record.target, graph, digest, is_current=True))
                failing += [graph] if version.problems else []
                if (link := tree.find(path := prefix.path(graph, "current"))) is None or link.target != digest:
                    raise RefusedError(f"{path} was changed by hand", "Run `npuseal audit`.")
            require_none(found.problems, f"{', '.join(failing)} would not work in this image", "Nothing was changed.")

        for graph in current:  # or a write could follow a link out of the image
            if (entry := self.image.find(prefix.path(graph))) and entry.kind != "folder":
                raise RefusedError(f"{prefix.path(graph)} in the image is not a folder", "Run `npuseal audit`.")
        if changes:
            logger.info(
                "writing %d files and links under %s, and reading them back",
                len(changes),
                prefix.folder,
            )
            self.image.commit(prefix.folder, {**changes, **prefix.record_change(record)}, accept)
        elif self.image.lacks_verity:
            self.image.commit(prefix.folder, {}, accept)
        else:
            accept(self.image)
        return found.not_checked
