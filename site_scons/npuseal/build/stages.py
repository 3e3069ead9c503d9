"""One graph for one target. Each stage reads earlier stages' files in build/TARGET/GRAPH, and writes its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from npuseal import __version__, files, policy
from npuseal.backend.native.programs import Program, ProgramBuilder, library_header
from npuseal.build.built import read_built_graph
from npuseal.build.compiler import choose_compiler
from npuseal.build.layout import RUNS, VECTORS, Layout, sealed
from npuseal.build.options import Options
from npuseal.bundle.manifest import Claims, NbgFacts, Qualification
from npuseal.bundle.members import binaries_of, header_of
from npuseal.bundle.provenance import Tools, records
from npuseal.bundle.seal import open_bundle, seal
from npuseal.bundle.verify import verify
from npuseal.devices.device import place_of
from npuseal.errors import InputError, RefusedError, unknown
from npuseal.execution import vendor
from npuseal.execution.context import ExecutionContext
from npuseal.execution.evidence import record_build
from npuseal.execution.settings import VIRTUAL
from npuseal.frontends.yaml.load import load_graph, load_vectors
from npuseal.graph.model import Graph
from npuseal.nbg.contract import check_import, check_nbg
from npuseal.policy.elf import parse_elf
from npuseal.project import Project
from npuseal.schema import Bytes, Model, canonical, parse_json, sha256
from npuseal.targets.target import Origin, Target
from npuseal.text import format_facts, load_json
from npuseal.tools import BUILD_TOOLS


class NbgRecord(Model):
    origin: Origin
    nbg: NbgFacts


@dataclass(frozen=True)
class Stages:
    project: Project
    options: Options
    layout: Layout

    def define(self) -> None:
        graph = load_graph(self.project, self.layout.graph, self.options.parameters, self.options.graphs)
        vectors = load_vectors(self.project, graph)
        self.write("graph.json", canonical(graph))
        self.write("constants.bin", graph.weights)
        self.write("vectors/names.json", canonical(vectors.names))
        self.write("vectors/inputs.bin", vectors.inputs)
        self.write("vectors/expected.bin", vectors.expected)

    def build_compile(self) -> None:
        if self.graph.is_contract:
            raise InputError(
                f"{self.graph.name} is a bare contract: it has no nodes to compile",
                f"Give its NBG: scons graph={self.graph.name} target={self.layout.target} nbg=FILE",
            )
        self.write_program("compile", self.programs.compile_program(self.graph))

    def check_compile(self) -> None:
        self.check_binary("compile")

    def make_nbg(self) -> None:
        self.context.require_runnable(self.target, has_sdk=bool(self.libraries))
        device = choose_compiler(self.context, self.target, self.options.compiler)
        logged, limits = vendor.LoggingDevice(device, self.path("logs")), self.context.limits(self.graph)
        data = vendor.compile_twice(logged, self.checked_binary("compile"), limits, self.libraries)
        self.write_nbg(data, f"the NBG from {device.description}", device.origin)
        self.write(RUNS["compile"], canonical(logged.records))

    def import_nbg(self) -> None:
        assert self.options.nbg is not None  # noqa: S101 - or this stage is not declared
        data, source, targets = (
            files.read(self.options.nbg),
            self.project.show(self.options.nbg),
            self.project.targets(),
        )
        for name in sorted(self.graph.pins.keys() - targets.keys()):  # a misspelt pin would hold nothing
            mistake = unknown("target", name, targets)
            raise InputError(f"graphs/{self.graph.name}: pins: {mistake.message}", mistake.hint)
        check_import(sha256(data), source, self.graph, self.target)
        self.write_nbg(data, source, "imported")
        self.write(RUNS["compile"], canonical({}))

    def build_run(self) -> None:
        self.write_program("run", self.programs.runner(self.graph, self.read("graph.nb")))

    def check_run(self) -> None:
        self.check_binary("run", self.read("graph.nb"))

    def build_library(self) -> None:
        self.write_program("library", self.programs.library(self.graph, self.read("graph.nb")))
        self.write(header_of(self.graph.name), library_header(self.graph))

    def check_library(self) -> None:
        self.check_binary("library", self.read("graph.nb"))

    def qualify(self) -> None:
        self.write(RUNS["qualify"], canonical({}))
        observed, record = self.run_vectors(load_json(self.read("vectors/names.json"), "vectors/names.json"))
        self.write("vectors/observed.bin", observed)
        self.write("qualification.json", canonical(record))

    def seal(self) -> str:
        """Returns a summary for the user."""
        shown = self.project.show(self.layout.bundle)
        claims = Claims(
            graph=self.layout.graph,
            target=self.layout.target,
            origin=self.made.origin,
            linked_against="sdk" if self.libraries else "interface",
            qualification=parse_json(Qualification, self.read("qualification.json"), "qualification.json"),
            nbg=self.made.nbg,
        )
        members = {**{name: self.read(name) for name in sealed(self.layout.graph, self.options)}, **self.libraries}
        if not claims.qualification.ran_on:
            del members["vectors/observed.bin"]
        tools = Tools.of(__version__, (package for tool in BUILD_TOOLS for package in tool.packages()))
        data = seal(claims, members | records(claims, {name: sha256(each) for name, each in members.items()}, tools))
        bundle = verify(open_bundle(data, shown), self.target, self.project.policy, is_own=True).bundle
        runs = {run: record for name in RUNS.values() for run, record in load_json(self.read(name), name).items()}
        record_build(self.layout.bundle, bundle, runs)
        files.write(self.layout.bundle, data)
        facts = {"sha256": bundle.digest, **bundle.manifest.facts(), "next": self.advice(claims, shown)}
        return format_facts(f"Sealed {shown}{claims.qualification.warning}", facts)

    def advice(self, claims: Claims, bundle: str) -> str:
        if self.target.needs_sdk and not self.libraries:
            return "build it with sdk=DIR: this bundle cannot be run or approved"
        if not claims.qualification.vectors:
            return f"add vectors to graphs/{claims.graph}/vectors and build again: until then it cannot be approved"
        if self.target.needs_device_evidence or not claims.qualification.ran_on:
            url = "URL" if self.options.device == VIRTUAL else self.options.device
            return f"npuseal run {bundle} qualify --device {url}, then npuseal approve"
        return f"npuseal approve {bundle} --key NAME.key, then npuseal publish"

    def run_vectors(self, names: tuple[str, ...]) -> tuple[bytes, Qualification]:
        """What cannot be run is recorded as such. What can be run must pass."""
        is_simulated = self.options.device == VIRTUAL
        if reason := vendor.obstacle(self.graph, self.target, self.made.nbg.version, names, is_simulated=is_simulated):
            return b"", Qualification(ran_on=None, reason=reason, vectors=names)
        self.context.require_runnable(self.target, has_sdk=bool(self.libraries))
        logged = vendor.LoggingDevice(self.context.device(self.target), self.path("logs"))
        members = {name: self.read(name) for name in ("graph.nb", *VECTORS)}
        members |= {"bin/run": self.checked_binary("run"), **self.libraries}
        limits = self.context.limits(self.graph, len(names))
        try:
            outcome, comparison = vendor.qualify(logged, self.graph, members, names, limits)
        except vendor.UnknownChipError as error:
            if self.made.origin != "imported":  # the simulator compiled it, so it could have run it
                raise RefusedError(error.message) from None
            return b"", Qualification(ran_on=None, reason=error.message, vectors=names)
        self.write(RUNS["qualify"], canonical(logged.records))
        return outcome.stdout, Qualification(ran_on=place_of(logged.device), vectors=names, comparison=comparison)

    def check_binary(self, name: str, nbg: bytes | None = None) -> None:
        source = self.project.show(self.path(self.binaries[name]))
        subject = policy.Subject(parse_elf(self.read(self.binaries[name]), source), self.target, self.graph, nbg)
        report = policy.check(self.project.policy(name), subject)
        report.require_pass(source)
        self.write(f"policy/{name}.json", canonical(report))

    def checked_binary(self, name: str) -> bytes:
        """Only the very bytes that policy passed are ever run."""
        binary, report = self.read(self.binaries[name]), f"policy/{name}.json"
        if parse_json(policy.Report, self.read(report), report).binary_sha256 != sha256(binary):
            raise RefusedError(f"{self.path(self.binaries[name])} changed after policy checked it", "Run `scons -c`.")
        return binary

    @cached_property
    def context(self) -> ExecutionContext:
        return ExecutionContext(self.options, self.project.device_records)

    @cached_property
    def programs(self) -> ProgramBuilder:
        return self.context.programs(self.target)

    @property
    def binaries(self) -> dict[str, str]:
        return binaries_of(self.layout.graph)

    @property
    def libraries(self) -> Mapping[str, bytes]:
        return self.programs.sdk.shipped if self.options.sdk else {}

    @cached_property
    def target(self) -> Target:
        return self.project.target(self.layout.target)

    @cached_property
    def graph(self) -> Graph:
        return read_built_graph(self.layout.folder)

    @cached_property
    def made(self) -> NbgRecord:
        return parse_json(NbgRecord, self.read("nbg.json"), "nbg.json")

    def path(self, name: str) -> Path:
        return self.layout.folder / name

    def read(self, name: str) -> bytes:
        return files.read(self.path(name))

    def write(self, name: str, data: Bytes) -> None:
        files.write(self.path(name), data)

    def write_nbg(self, data: bytes, source: str, origin: Origin) -> None:
        nbg = check_nbg(data, source, self.graph, self.target)
        self.write("graph.nb", data)
        self.write("nbg.json", canonical(NbgRecord(origin=origin, nbg=NbgFacts.of(nbg, sha256(data)))))

    def write_program(self, name: str, program: Program) -> None:
        self.write(f"src/{name}.cc", program.source)
        files.write(self.path(self.binaries[name]), program.binary, 0o755)
