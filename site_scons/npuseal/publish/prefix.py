"""What is published under one prefix of an image, and the record of it."""

import contextlib
import posixpath
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from npuseal.bundle.archive import mode_of
from npuseal.bundle.manifest import Manifest
from npuseal.errors import InputError, RefusedError, unknown
from npuseal.images.tree import NewFile, Tree
from npuseal.publish import DEFAULT_PREFIX
from npuseal.schema import Model, Name, Sha256, canonical, parse_json, sha256
from npuseal.trust.approval import Approval, unchecked_claim

RECORD = "image.json"  # no graph's name has a dot
APPROVAL = "approval.json"
# What an application needs, and what lets a device test itself. The compile binary must never reach a product.
SHIPPED_ROLES = ("nbg", "graph", "arithmetic", "runner", "library", "header", "package", "sdk-library", "vectors")


class Versions(Model):
    published: tuple[Sha256, ...]
    history: Annotated[tuple[Sha256, ...], Field(min_length=1)]  # those that rollback can return to, then the current

    @property
    def current(self) -> str:
        return self.history[-1]


class Record(Model):
    format: Literal[1] = 1
    target: Name
    graphs: dict[Name, Versions] = Field(default={})


def earlier_approval(envelope: bytes) -> str:
    """The name that an approval is kept under once a newer one has taken its place."""
    return f"approval.{sha256(envelope)[:16]}.json"


def shipped_modes(manifest: Manifest) -> dict[str, int]:
    """Every file of a published folder."""
    names = [name for name in manifest.for_running(manifest.files) if manifest.role(name) in SHIPPED_ROLES]
    return {name: mode_of(name) for name in ("manifest.json", APPROVAL, *names)}


@dataclass(frozen=True)
class InstallPrefix:
    tree: Tree
    folder: str  # resolved

    @classmethod
    def at(cls, tree: Tree, prefix: str = DEFAULT_PREFIX) -> "InstallPrefix":
        if not prefix.startswith("/") or not prefix.isprintable() or tree.resolve(prefix) == "/":
            raise InputError(f"--prefix: expected an absolute folder below the root, found {prefix!r}")
        return cls(tree, tree.resolve(prefix))

    def path(self, *names: str) -> str:
        return posixpath.join(self.folder, *names)

    def record(self) -> Record | None:
        if (data := self.tree.read_if_file(self.path(RECORD))) is None:
            return None
        try:
            return parse_json(Record, data, f"{self.path(RECORD)} in the image")
        except InputError as error:
            raise RefusedError(error.message, "It is damaged, or from a later npuseal.") from None

    def require_record(self) -> Record:
        if (record := self.record()) is None or not record.graphs:
            raise RefusedError(
                f"nothing is published under {self.folder} in this image", "Is it under another --prefix?"
            )
        return record

    def versions(self, graph: str) -> Versions:
        if graph not in (graphs := self.require_record().graphs):
            raise unknown("published graph", graph, graphs)
        return graphs[graph]

    def approvals(self, graph: str) -> list[Approval]:
        """What the approval in each of a graph's folders says. The record is unsigned, so it is not asked for them."""
        entry, found = self.tree.find(self.path(graph)), []
        for name in self.tree.names(self.path(graph)) if entry and entry.kind == "folder" else ():
            with contextlib.suppress(RefusedError):  # an audit names it
                found.append(unchecked_claim(self.tree.read_if_file(self.path(graph, name, APPROVAL)) or b"", name))
        return found

    def record_change(self, record: Record) -> dict[str, NewFile]:
        return {self.path(RECORD): NewFile(canonical(record), 0o444)}
