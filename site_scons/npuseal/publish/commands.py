"""Publish, audit, roll back and prune from paths, as the commands and `scons publish` do."""

import logging
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from npuseal import files
from npuseal.errors import InputError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import SANDBOXES, Settings
from npuseal.images.folder import Folder
from npuseal.project import Project
from npuseal.publish.audit import Auditor, Findings
from npuseal.publish.install import Approved, Publisher, load_approved, load_trust
from npuseal.publish.place import Place
from npuseal.publish.prefix import InstallPrefix, Record
from npuseal.text import format_facts, printable
from npuseal.trust.approval import Approval

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """What a command found in an image, besides what it did there."""

    facts: dict[str, str]
    found: Findings

    def describe_as(self, title: str, lines: Mapping[str, str]) -> str:
        return "\n  ".join([format_facts(title, {**lines, **self.facts}), *map(printable, self.found.describe())])

    def as_json(self) -> dict[str, object]:
        own = {name: value for name, value in vars(self).items() if name != "found"}
        return own | {"loaded": self.found.loaded, "not_checked": [asdict(each) for each in self.found.not_checked]}


@dataclass(frozen=True)
class Publication(Result):
    image: str
    current: dict[str, str]  # each graph's folder
    changed: list[str]

    def describe(self) -> str:
        lines = {
            graph: path + ("" if graph in self.changed else " (already there)") for graph, path in self.current.items()
        }
        title = f"Published into {self.image}, and read back" if self.changed else f"Nothing new for {self.image}"
        return self.describe_as(title, lines)


@dataclass(frozen=True)
class Audit(Result):
    record: Record


@dataclass(frozen=True)
class Rollback(Result):
    digest: str  # of the version that is current again


@dataclass(frozen=True)
class Pruning(Result):
    removed: dict[str, list[str]]  # the digests, by graph


def publish(
    project: Project,
    bundles: Sequence[Path],
    place: Place,
    *,
    trust_file: Path | None = None,
    target: str | None = None,
    allow_older: bool = False,
    approval_only: bool = False,
    verity: bool = False,
    base: Path | None = None,
    accept: Collection[str] = (),
    sandbox: str = SANDBOXES[0],
) -> Publication:
    """With `base`, the image is a new squashfs of that folder."""
    from npuseal.images.squashfs import create_squashfs

    if target:
        project.target_file(target)
    path, trust = place.image, load_trust(project, trust_file)
    approved = [load_approved(project, bundle, trust) for bundle in bundles]

    def publish_into(file: Path) -> Publication:
        with replace(place, image=file).open(verity=verity) as image:
            logger.info("publishing into %s", path)
            publisher = Publisher(project, trust, image, place.prefix, ExecutionContext(Settings(sandbox=sandbox)))
            if approval_only:
                changed, found = publisher.renew(approved, allow_older=allow_older), Findings()
            else:
                changed, found = publisher.publish(approved, target, allow_older=allow_older, accept=accept)
            graphs, prefix = (each.approval.graph for each in approved), publisher.prefix
            current = {graph: prefix.path(graph, prefix.versions(graph).current) for graph in graphs}
            facts = _approval_facts(approved) | place.facts(image)
            return Publication(facts, found, str(path), current, changed)

    if base is None:
        if not path.exists():
            hint = "npuseal adds to an image that you have. Only a squashfs can be new: `npuseal publish --base DIR`."
            raise InputError(f"{path} does not exist", hint)
        return publish_into(path)
    if not base.is_dir() or path.exists():
        raise InputError(f"--base needs {base} to be a folder, and {path} not to exist yet")
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        logger.info("packing %s into a new squashfs", base)
        create_squashfs(base, draft := Path(scratch, path.name))
        publication = publish_into(draft)
        path.hardlink_to(draft)  # unlike a rename, this fails if another has made it meanwhile
        files.sync(path.parent)
    return publication


def _approval_facts(approved: Sequence[Approved]) -> dict[str, str]:
    lines = []
    for each in approved:
        graph, newer = each.approval.graph, ", ".join(each.verified.newer_rules)
        if each.approval.policy != Approval.of(each.verified, 1).policy:
            lines.append(f"{graph} was approved under another policy, and passes this project's too")
        lines += [f"{graph} passes rules that it was not sealed under: {newer}"] if newer else []
    return {"policy note": "\n".join(lines)} if lines else {}


def audit(project: Project, place: Place, trust_file: Path | None = None, sandbox: str = SANDBOXES[0]) -> Audit:
    """Check everything that is published in an image. What is wrong with it is returned, not raised."""
    with place.open() as image:
        logger.info("auditing %s in %s", place.prefix, place.image)
        prefix = InstallPrefix.at(image, place.prefix)
        record, facts = prefix.require_record(), place.facts(image)
        auditor = Auditor(project, load_trust(project, trust_file), prefix, ExecutionContext(Settings(sandbox=sandbox)))
        return Audit(facts, auditor.everything(record), record)


def rollback(
    project: Project, graph: str, place: Place, trust_file: Path | None = None, *, as_recorded: bool = False
) -> Rollback:
    """Make a graph's previous version current again, if it still passes an audit."""
    with place.open() as image:
        digest, found = Publisher(project, load_trust(project, trust_file), image, place.prefix).rollback(
            graph, as_recorded=as_recorded
        )
        return Rollback(place.facts(image), found, digest)


def prune(project: Project, graphs: Sequence[str], place: Place, keep: int, trust_file: Path | None = None) -> Pruning:
    """Remove old versions of these graphs, or of all."""
    with place.open() as image:
        removed, found = Publisher(project, load_trust(project, trust_file), image, place.prefix).prune(graphs, keep)
        return Pruning(place.facts(image), found, removed)


def new_image(project: Project, folder: Path, target: str) -> None:
    """Write the virtual device's root file system, recorded as being for `target`."""
    system = ExecutionContext().simulator_files.root_for(project.target(target).abi)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists", "Choose a new or an empty folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".npuseal-", dir=folder.absolute().parent) as scratch:
        image = Folder(shutil.copytree(system, Path(scratch, "root")))
        prefix = InstallPrefix.at(image)
        image.commit(prefix.folder, prefix.record_change(Record(target=target)), lambda _: None)
        image.root.rename(folder.absolute())
