"""One graph for one target. Each stage reads earlier stages' files in build/TARGET/GRAPH, and writes its own."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from npuseal import __version__, files, policy
from npuseal.build.built import read_built_graph
from npuseal.build.layout import Layout
from npuseal.build.load import load_graph
from npuseal.build.options import Options
from npuseal.build.vendor import Logged, compile_twice
from npuseal.build.workshop import Workshop
from npuseal.bundle.manifest import Claims, NbgFacts, Qualification
from npuseal.bundle.provenance import Tools, records
from npuseal.bundle.seal import open_bundle, seal
from npuseal.bundle.verify import BINARIES, verify
from npuseal.devices.device import Task
from npuseal.elf import parse_elf
from npuseal.errors import BlockedError, RefusedError
from npuseal.graph.model import Graph
from npuseal.graph.oracle import Oracle, compare
from npuseal.graph.vectors import STANDARD, standard_vectors
from npuseal.native.programs import Program
from npuseal.nbg.contract import check_nbg
from npuseal.project import Project
from npuseal.schema import Bytes, Model, canonical, parse_json, sha256
from npuseal.target import Origin, Target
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
        inputs = standard_vectors(graph)
        self.write("graph.json", canonical(graph))
        self.write("constants.bin", graph.weights)
        self.write("vectors/names.json", canonical(STANDARD))
        self.write("vectors/inputs.bin", inputs)
        self.write("vectors/expected.bin", Oracle(graph).stream(inputs))

    def build_compile(self) -> None:
        self.write_program("compile", self.workshop.programs(self.target).compile_program(self.graph))

    def check_compile(self) -> None:
        self.check_binary("compile")

    def make_nbg(self) -> None:
        device = self.workshop.device(self.target)
        if device.origin not in self.target.origins:
            raise BlockedError(f"the target {self.target.name} does not accept an NBG from {device.description}")
        logged = Logged(device, self.path("logs"))
        data = compile_twice(logged, self.checked_binary("compile"), self.workshop.limits(self.graph))
        nbg = check_nbg(data, f"the NBG from {device.description}", self.graph, self.target)
        self.write("graph.nb", data)
        self.write("nbg.json", canonical(NbgRecord(origin=device.origin, nbg=NbgFacts.of(nbg, sha256(data)))))

    def build_run(self) -> None:
        self.write_program("run", self.workshop.programs(self.target).runner(self.graph, self.read("graph.nb")))

    def check_run(self) -> None:
        self.check_binary("run", self.read("graph.nb"))

    def qualify(self) -> None:
        graph, expected = self.graph, self.read("vectors/expected.bin")
        names = load_json(self.read("vectors/names.json"), "vectors/names.json")
        logged = Logged(self.workshop.device(self.target), self.path("logs"))
        staged = {"bin/run": self.checked_binary("run"), "graph.nb": self.read("graph.nb")}
        limits = self.workshop.limits(graph, len(names))
        task = Task(staged, ["bin/run", "qualify"], limits, self.read("vectors/inputs.bin"))
        outcome = logged.execute("qualify", task)
        if len(outcome.stdout) != len(expected):
            reason = f"expected {len(expected):,} bytes of results, found {len(outcome.stdout):,}"
            raise logged.failure("qualify", task, outcome, reason)
        comparison = compare(graph, expected, outcome.stdout)
        if first := comparison.first:
            raise RefusedError(
                f"{graph.name} on {logged.device.description} disagrees with the oracle: {comparison.describe()}",
                f"That frame is the vector {names[first.frame]!r}. The graph's tolerance is {graph.tolerance}; "
                "raise it only if the product can bear that error.",
            )
        self.write("vectors/observed.bin", outcome.stdout)
        record = Qualification(ran_on="simulator", vectors=names, comparison=comparison)
        self.write("qualification.json", canonical(record))

    def seal(self) -> str:
        """Returns a summary for the user."""
        made = parse_json(NbgRecord, self.read("nbg.json"), "nbg.json")
        claims = Claims(
            graph=self.layout.graph,
            target=self.layout.target,
            origin=made.origin,
            linked_against="interface",
            qualification=parse_json(Qualification, self.read("qualification.json"), "qualification.json"),
            nbg=made.nbg,
        )
        sealed = {name: self.read(name) for name in self.layout.sealed}
        tools = Tools.of(__version__, (package for tool in BUILD_TOOLS for package in tool.packages()))
        data = seal(claims, sealed | records(claims, {name: sha256(each) for name, each in sealed.items()}, tools))
        shown = self.project.show(self.layout.bundle)
        bundle = verify(open_bundle(data, shown), self.target, self.project.policy).bundle
        files.write(self.layout.bundle, data)
        facts = {
            "sha256": bundle.digest,
            **bundle.manifest.facts(),
            "next": f"npuseal approve {shown} --key NAME.key, then npuseal publish",
        }
        return format_facts(f"Sealed {shown}", facts)

    def check_binary(self, name: str, nbg: bytes | None = None) -> None:
        source = self.project.show(self.path(BINARIES[name]))
        subject = policy.Subject(parse_elf(self.read(BINARIES[name]), source), self.target, self.graph, nbg)
        report = policy.check(self.project.policy(name), subject)
        report.require_pass(source)
        self.write(f"policy/{name}.json", canonical(report))

    def checked_binary(self, name: str) -> bytes:
        """Only the very bytes that policy passed are ever run."""
        binary, report = self.read(BINARIES[name]), f"policy/{name}.json"
        if parse_json(policy.Report, self.read(report), report).binary_sha256 != sha256(binary):
            raise RefusedError(f"{self.path(BINARIES[name])} changed after policy checked it", "Run `scons -c`.")
        return binary

    @cached_property
    def workshop(self) -> Workshop:
        return Workshop(self.options)

    @cached_property
    def target(self) -> Target:
        return self.project.target(self.layout.target)

    @cached_property
    def graph(self) -> Graph:
        return read_built_graph(self.layout.folder)

    def path(self, name: str) -> Path:
        return self.layout.folder / name

    def read(self, name: str) -> bytes:
        return files.read(self.path(name))

    def write(self, name: str, data: Bytes) -> None:
        files.write(self.path(name), data)

    def write_program(self, name: str, program: Program) -> None:
        self.write(f"src/{name}.cc", program.source)
        files.write(self.path(BINARIES[name]), program.binary, 0o755)
