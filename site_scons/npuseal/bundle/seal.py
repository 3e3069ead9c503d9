"""Bind files to a manifest, and open the result without yet judging what is inside."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.chip.profile import Profile
from npuseal.backend.plan import Plan
from npuseal.backend.table import TableFacts
from npuseal.bundle import archive, format1
from npuseal.bundle.manifest import FORMAT, Claims, Manifest
from npuseal.bundle.members import header_of, role_of
from npuseal.conformance.links import Verdict, judge_links
from npuseal.conformance.results import Result, Unjudged
from npuseal.errors import InputError, RefusedError
from npuseal.findings import FINDINGS, OTHER_ARITHMETIC
from npuseal.graph.model import Graph
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.storage import StoredGraph
from npuseal.schema import Bytes, M, canonical, parse_json, sha256
from npuseal.text import load_json

FIRST = ("manifest.json", "SHA256SUMS", "graph.nb", "bin/run", "bin/compile")


@dataclass(frozen=True)
class Bundle:
    """Every byte is accounted for, and every file has the hash that the manifest gives it."""

    source: str
    digest: str
    manifest: Manifest
    members: Mapping[str, Bytes]

    def member(self, name: str) -> Bytes:
        if name not in self.members:
            raise RefusedError(f"{self.source}: {name} is missing", archive.ALTERED)
        return self.members[name]

    def record(self, model: type[M], name: str) -> M:
        return _record(model, self.member(name), f"{self.source}: {name}")

    @cached_property
    def graph(self) -> Graph:
        """Validated. In an image, where constants.bin is not published, its constants have no values."""
        is_unpublished = "constants.bin" in self.manifest.files and "constants.bin" not in self.members
        stored, weights = self._stored, None if is_unpublished else self.member("constants.bin")
        try:
            return stored.load(weights, f"{self.source}: graph.json")
        except InputError as error:
            raise RefusedError(error.message, archive.ALTERED) from None

    @cached_property
    def plan(self) -> Plan | None:
        """What bin/compile was built from, if there is one."""
        if "bin/compile" not in self.members or self.graph.is_contract:
            return None
        if self.manifest.format == 1:
            return format1.plan(self._stored, self.member("constants.bin"))
        return self.record(Plan, "plan.json").model_copy(update={"weights": self.member("plan.bin")})

    @cached_property
    def arithmetic(self) -> Arithmetic | None:
        """None for format 1, and for an imported NBG that is not held to the chip's reference."""
        return self.record(Arithmetic, "arithmetic.json") if "arithmetic.json" in self.members else None

    @property
    def tolerance(self) -> int:
        """The largest error that a run may show. It is 0 where every node has a rule."""
        is_exact = self.arithmetic and not self.arithmetic.unmodelled and OTHER_ARITHMETIC not in self.manifest.accepted
        return 0 if is_exact and self.manifest.format > 2 else self.graph.tolerance

    @cached_property
    def profile(self) -> Profile | None:
        """Only the simulator's compiler gives one."""
        profile = self.record(Profile, "profile.json") if "profile.json" in self.members else None
        return profile if profile and profile.layers else None  # behind ADB or SSH, the simulator lists none

    @cached_property
    def links(self) -> list[Verdict]:
        """The verdict on each link of the proof, from the user's file to the NBG."""
        run, expected = self.manifest.qualification, self.member("vectors/expected.bin")
        return judge_links(self.graph, self.arithmetic, run, expected, has_source=self.manifest.format > 2)

    @property
    def results(self) -> list[Result]:
        other = Unjudged(why=FINDINGS[OTHER_ARITHMETIC].meaning, finding=OTHER_ARITHMETIC)
        return [each for link in self.links for each in link.results] + [other] * (
            other.finding in self.manifest.accepted
        )

    def facts(self) -> dict[str, str]:
        """For people."""
        links: dict[str, str] = {each.link: each.result.describe() for each in self.links}
        links |= self.graph.source.use() if self.graph.source else {}
        if (profile := self.profile) and profile.clock_mhz and self.graph.source and self.graph.source.model:
            time = f"{profile.cycles / profile.clock_mhz / 1000:,.2f} ms a frame at {profile.clock_mhz:,} MHz"
            links["time"] = f"{time}, as the vendor estimates it"
        return self.manifest.facts(links)

    @property
    def tables(self) -> TableFacts:
        return sealed_tables(self.manifest, self.members)

    @cached_property
    def _stored(self) -> StoredGraph:
        stored = self.record(StoredGraph, "graph.json")
        if strangers := sorted({node.op for node in stored.nodes} - set(OPERATIONS)):
            raise InputError(f"{self.source}: this npuseal does not know {', '.join(strangers)}", "Upgrade it.")
        return format1.with_unique_names(stored) if self.manifest.format == 1 else stored


def sealed_tables(manifest: Manifest, members: Mapping[str, Bytes]) -> TableFacts:
    return manifest.tables or format1.tables(members.get(header_of(manifest.graph), b""))


def seal(claims: Claims, files: Mapping[str, Bytes]) -> bytes:
    hashes = {name: sha256(content) for name, content in files.items()}
    manifest = Manifest(**dict(claims), files=hashes, roles={name: role_of(name, claims.graph) for name in files})
    members = {"manifest.json": canonical(manifest), **files}
    members["SHA256SUMS"] = checksums(manifest, members["manifest.json"])
    return b"".join(archive.pack({name: members[name] for name in _in_order(manifest)}))


def open_bundle(data: Bytes, source: str) -> Bundle:
    members = archive.unpack(data, source)
    if next(iter(members), None) != "manifest.json":
        raise RefusedError(f"{source}: its first file is not manifest.json", archive.ALTERED)
    manifest = parse_manifest(members["manifest.json"], f"{source}: manifest.json")
    if list(members) != (expected := _in_order(manifest)):
        missing = [f"{name} is missing" for name in expected if name not in members]
        added = [f"{name} is not in the manifest" for name in members if name not in expected]
        raise RefusedError(f"{source}: {'; '.join(missing + added) or 'its files are out of order'}", archive.ALTERED)
    for name, digest in manifest.files.items():
        if (found := sha256(members[name])) != digest:
            raise RefusedError(f"{source}: {name}: expected SHA-256 {digest}, found {found}", archive.ALTERED)
    if members["SHA256SUMS"] != checksums(manifest, members["manifest.json"]):
        raise RefusedError(f"{source}: SHA256SUMS and manifest.json disagree", archive.ALTERED)
    return Bundle(source, sha256(data), manifest, members)


def parse_manifest(data: Bytes, source: str) -> Manifest:
    try:
        version = load_json(data, source)["format"]
    except (InputError, TypeError, KeyError):
        version = None
    if isinstance(version, int) and version > FORMAT:
        found = f"it has format {version}, and this npuseal reads up to {FORMAT}"
        raise RefusedError(f"{source}: {found}", "Upgrade npuseal.")
    return _record(Manifest, data, source)


def checksums(manifest: Manifest, encoded: Bytes) -> bytes:
    digests = {"manifest.json": sha256(encoded), **manifest.files}
    return "".join(f"{digests[name]}  {name}\n" for name in _in_order(manifest) if name in digests).encode()


def _in_order(manifest: Manifest) -> list[str]:
    names = {*FIRST[:2], *manifest.files}
    return [name for name in FIRST if name in names] + sorted(names.difference(FIRST))


def _record(model: type[M], data: Bytes, source: str) -> M:
    """JSON parsers forgive spacing, order and spelling, so the record must encode to the same bytes again."""
    try:
        record = parse_json(model, data, source)
        if canonical(record, exclude_unset=True) == data:
            return record
    except InputError as error:
        raise RefusedError(error.message, archive.ALTERED) from None
    except ValueError:  # a number that canonical JSON cannot hold
        pass
    raise RefusedError(f"{source} is not canonical JSON", archive.ALTERED)
