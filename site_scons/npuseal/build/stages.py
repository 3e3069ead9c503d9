"""The stages of a build, in order: what each reads, what it writes, what else it depends on, and what it does.

A stage imports what it needs when it runs, so that a build with nothing to do starts fast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npuseal import __version__, files
from npuseal.build import sources as on
from npuseal.build.build import Build
from npuseal.bundle.members import ORIGINAL, TWIN
from npuseal.errors import InputError, RefusedError
from npuseal.execution.settings import VIRTUAL
from npuseal.targets.runtimes import RUNTIMES
from npuseal.text import format_facts, load_json, printable
from npuseal.tools import BUILD_TOOLS

if TYPE_CHECKING:
    from npuseal.bundle.manifest import Claims

GRAPH = ("graph.json", "constants.bin")
COMPUTED = ("computed.sha256", "constants.bin")  # changes only with what the graph computes: not with its tolerance
GIVEN = ("given/names.json", "given/inputs.bin", "given/expected.bin")  # before the chip's arithmetic is known
SAMPLES = "given/samples.bin"
VECTORS = ("vectors/inputs.bin", "vectors/expected.bin", "vectors/observed.bin")
PLAN = ("plan.json", "plan.bin")
COMPILER = ("bin/compile", "policy/compile.json")
NBG = ("graph.nb", ORIGINAL, "nbg.json")
CHIP = ("arithmetic.json", "profile.json")
RUNNER = ("bin/run", "policy/run.json")
APPLICATION = ("{library}", "{header}", "{pkg-config}", "{cmake}")
LIBRARY = (*APPLICATION, "policy/library.json")
OPTIONAL = (ORIGINAL, TWIN, *CHIP, "vectors/observed.bin")  # a stage that has none of one leaves it empty
SEALED = ("graph.nb", ORIGINAL, TWIN, *GRAPH, *VECTORS, *PLAN, *CHIP, *COMPILER, *RUNNER, *LIBRARY)
COMPILE_RUNS, QUALIFY_RUNS = "runs/compile.json", "runs/qualify.json"  # where vendor code ran; never sealed

CROSS_COMPILER = (on.target, on.sdk, on.cross_compiler)
DEVICE = (on.target, on.sdk, on.tools, on.device)
RUNNING_CODE = (*CROSS_COMPILER, on.runtime)
POLICY = (on.target, on.policies, on.runtime)

Work = Callable[[Build], str | None]  # returns what to tell the user
Condition = Callable[[Build], bool]


@dataclass(frozen=True)
class Stage:
    work: Work
    label: str
    reads: tuple[str, ...]  # of these, the files that some stage of the build writes
    after: tuple[str, ...]  # it waits for these too, but a change in them does not make it run again
    writes: tuple[str, ...]
    depends: tuple[on.Depends, ...]
    when: Condition
    is_shared: Condition  # through the cache


STAGES: list[Stage] = []


def _always(_: Build) -> bool:
    return True


def _never(_: Build) -> bool:
    return False


def _compiles(build: Build) -> bool:
    return not build.options.nbg


def _is_simulated(build: Build) -> bool:
    """What a live device did is never taken from elsewhere."""
    return build.options.device == VIRTUAL


def stage(
    label: str,
    *,
    reads: Sequence[str] = (),
    after: Sequence[str] = (),
    writes: Sequence[str],
    depends: Sequence[on.Depends] = (),
    when: Condition = _always,
    is_shared: Condition = _always,
) -> Callable[[Work], Work]:
    def declare(work: Work) -> Work:
        STAGES.append(Stage(work, label, tuple(reads), tuple(after), tuple(writes), tuple(depends), when, is_shared))
        return work

    return declare


def stages_of(build: Build) -> list[Stage]:
    return [each for each in STAGES if each.when(build)]


def written(build: Build, names: Sequence[str]) -> list[str]:
    """Those of `names` that this build has. With an imported NBG, there is no plan and no compiler."""
    made = {name for each in stages_of(build) for name in each.writes}
    return [build.member(name) for name in names if name in made]


@stage("graph", writes=(*GRAPH, COMPUTED[0], *GIVEN, SAMPLES), depends=[on.source])
def define(build: Build) -> str | None:
    from npuseal.build.source import read_source
    from npuseal.graph.storage import graph_files
    from npuseal.schema import canonical, sha256

    graph, vectors = (read := read_source(build)).graph, read.vectors
    computed = graph_files(graph.replace(tolerance=0, pins={}, warnings=(), source=None))["graph.json"]
    build.write({**graph_files(graph), COMPUTED[0]: sha256(computed).encode(), SAMPLES: read.samples})
    build.write(dict(zip(GIVEN, (canonical(vectors.names), vectors.inputs, vectors.expected), strict=True)))
    return printable("\n".join(f"note: {note}" for note in read.notes))


@stage("plan", reads=COMPUTED, writes=PLAN, when=_compiles)
def lower_graph(build: Build) -> None:
    from npuseal.backend.equivalence import check_plan
    from npuseal.backend.lowerings import lower

    if build.graph.is_contract:
        raise InputError(
            f"{build.graph_name} is a bare contract: it has no nodes to compile",
            f"Give its NBG: scons graph={build.graph_name} target={build.target_name} nbg=FILE",
        )
    check_plan(plan := lower(build.graph, build.target), build.graph, "the plan")
    build.write(plan.files())


@stage(
    "c++",
    reads=(*COMPUTED, *PLAN),
    writes=("bin/compile", "src/compile.cc", "abi/compile.json"),
    depends=CROSS_COMPILER,
    when=_compiles,
)
def build_compiler(build: Build) -> None:
    build.write_program("compile", build.programs.compile_program(build.graph, build.plan))


# No check is taken from the cache: what is run and sealed here is checked here.
@stage(
    "policy",
    reads=(*GRAPH, *PLAN, "bin/compile"),
    writes=["policy/compile.json"],
    depends=POLICY,
    when=_compiles,
    is_shared=_never,
)
def check_compiler(build: Build) -> None:
    _check_binary(build, "compile", None)


@stage(
    "compile",
    reads=(*COMPUTED, *PLAN, "bin/compile"),
    after=["policy/compile.json"],
    writes=("compiled.nb", "origin.txt", TWIN, *CHIP, COMPILE_RUNS),
    depends=(*DEVICE, on.host_compiler, on.accepted),
    when=_compiles,
    is_shared=_is_simulated,
)
def compile_nbg(build: Build) -> None:
    from npuseal.build.compiling import compile_graph
    from npuseal.schema import canonical

    compiled, compiler = compile_graph(build), build.prober.compiler
    build.write({"compiled.nb": compiled.nbg, "origin.txt": compiler.device.origin.encode(), TWIN: compiled.twin})
    build.write({"profile.json": canonical(compiled.profile) if compiled.profile else b""})
    build.write({"arithmetic.json": canonical(compiled.arithmetic), COMPILE_RUNS: canonical(compiler.records)})


@stage(
    "repack",
    reads=(*COMPUTED, "compiled.nb", "origin.txt"),
    writes=NBG,
    depends=(on.target, on.container),
    when=_compiles,
    is_shared=_never,
)
def repack_nbg(build: Build) -> None:
    from npuseal.build.compiling import write_shipped

    write_shipped(build)


@stage(
    "import",
    reads=GRAPH,
    writes=(*NBG, CHIP[0], COMPILE_RUNS),
    depends=(*DEVICE, on.imported_nbg, on.accepted),
    when=lambda build: not _compiles(build),
)
def import_nbg(build: Build) -> None:
    from npuseal.build.compiling import write_imported

    write_imported(build)
    build.write({COMPILE_RUNS: b"{}"})


@stage("c++", reads=(COMPUTED[0], "graph.nb"), writes=("bin/run", "src/run.cc", "abi/run.json"), depends=RUNNING_CODE)
def build_runner(build: Build) -> None:
    build.write_program("run", build.programs.runner(build.graph, build.read("graph.nb")))


@stage(
    "policy", reads=(*GRAPH, *PLAN, "graph.nb", "bin/run"), writes=["policy/run.json"], depends=POLICY, is_shared=_never
)
def check_runner(build: Build) -> None:
    _check_binary(build, "run", build.read("graph.nb"))


@stage(
    "c++",
    reads=(*GRAPH, *CHIP, "graph.nb"),
    writes=(*APPLICATION, "src/library.cc", "abi/library.json"),
    depends=RUNNING_CODE,
)
def build_library(build: Build) -> None:
    from npuseal.backend.native.application import library_header, library_packages
    from npuseal.publish import DEFAULT_PREFIX

    build.write_program("library", build.programs.library(build.graph, build.read("graph.nb"), build.arithmetic))
    build.write({"{header}": library_header(build.graph)})
    build.write(library_packages(build.graph_name, f"{DEFAULT_PREFIX}/{build.graph_name}/current"))


@stage(
    "policy",
    reads=(*GRAPH, *PLAN, *CHIP, "graph.nb", "{library}"),
    writes=["policy/library.json"],
    depends=POLICY,
    is_shared=_never,
)
def check_library(build: Build) -> None:
    _check_binary(build, "library", build.read("graph.nb"))


@stage(
    "qualify",
    reads=(*GRAPH, *GIVEN, SAMPLES, *NBG, TWIN, *CHIP, "bin/run"),
    after=["policy/run.json"],
    writes=("qualification.json", *VECTORS, QUALIFY_RUNS),
    depends=(*DEVICE, on.host_compiler, on.accepted),
    is_shared=_is_simulated,
)
def qualify(build: Build) -> None:
    from npuseal.build.qualify import run_vectors
    from npuseal.conformance.user_vectors import Vectors
    from npuseal.schema import canonical

    names, inputs, expected = map(build.read, GIVEN)
    ran = run_vectors(build, Vectors(tuple(load_json(names, GIVEN[0])), inputs, expected), build.read(SAMPLES))
    build.write(dict(zip(VECTORS, (ran.vectors.inputs, ran.vectors.expected, ran.observed), strict=True)))
    build.write({"qualification.json": canonical(ran.qualification), QUALIFY_RUNS: canonical(ran.records)})


# Never from the cache either, so whatever came from there is verified here.
@stage(
    "seal",
    reads=(*SEALED, "nbg.json", "qualification.json", COMPILE_RUNS, QUALIFY_RUNS),
    writes=["{bundle}"],
    depends=(*POLICY, on.sdk, on.tools, on.accepted),
    is_shared=_never,
)
def seal_bundle(build: Build) -> str:
    from npuseal.bundle.evidence import is_live
    from npuseal.bundle.provenance import Tools, records
    from npuseal.bundle.seal import open_bundle, seal
    from npuseal.bundle.verify import verify
    from npuseal.execution.evidence import record_build
    from npuseal.schema import sha256

    shown, claims = build.project.show(build.bundle), _claims(build)
    members = {**{name: build.read(name) for name in written(build, SEALED)}, **build.libraries}
    members = {name: content for name, content in members.items() if content or name not in OPTIONAL}
    tools = Tools.of(__version__, (package for tool in BUILD_TOOLS for package in tool.packages()))
    data = seal(claims, members | records(claims, {name: sha256(each) for name, each in members.items()}, tools))
    bundle = verify(open_bundle(data, shown), build.target, build.project.policy, is_own=True).bundle
    runs = [load_json(build.read(name), name) for name in (COMPILE_RUNS, QUALIFY_RUNS)]
    for claim, run in ((claims.origin, runs[0].get("a1")), (claims.qualification.ran_on, runs[1].get("qualify"))):
        if claim == "device" and not is_live(run):
            found = f"{build.folder}: it says that a device was used, and has no record of that"
            raise RefusedError(found, "Run `scons -c`.")
    record_build(build.bundle, bundle, runs[0] | runs[1])
    files.write(build.bundle, data)
    facts = {"sha256": bundle.digest, **bundle.facts(), "next": _advice(build, claims, shown)}
    return format_facts(f"Sealed {shown}{claims.qualification.warning}", facts)


def _check_binary(build: Build, name: str, nbg: bytes | None) -> None:
    from npuseal import policy
    from npuseal.policy.elf import parse_elf
    from npuseal.schema import canonical

    source = build.project.show(build.path(build.binaries[name]))
    elf = parse_elf(build.read(build.binaries[name]), source)
    arithmetic = build.arithmetic if name == "library" else None
    subject = policy.Subject(elf, build.target, build.graph, nbg, sealed_plan=build.plan, sealed_arithmetic=arithmetic)
    report = policy.check(build.project.policy(RUNTIMES[build.runtime].policy(name)), subject)
    report.require_pass(source)
    build.write({f"policy/{name}.json": canonical(report)})


def _claims(build: Build) -> "Claims":
    from npuseal.backend.lookup import gets_table
    from npuseal.backend.table import NEWEST_LAYOUT, TableFacts
    from npuseal.build.outputs import NbgRecord
    from npuseal.build.warnings import warnings
    from npuseal.bundle.manifest import Claims
    from npuseal.conformance.links import Qualification, judge_links
    from npuseal.conformance.results import require_accepted
    from npuseal.findings import OTHER_ARITHMETIC

    made, qualification = build.record(NbgRecord, "nbg.json"), build.record(Qualification, "qualification.json")
    graph, given = build.graph, build.options.accept
    links = judge_links(graph, build.arithmetic, qualification, build.read("vectors/expected.bin"))
    results = [result for link in links for result in link.results]
    accepted = {*given, *(graph.source.accepted if graph.source else ())}
    findings = require_accepted(f"{build.graph_name} cannot be sealed as it is", results, accepted)
    return Claims(
        graph=build.graph_name,
        target=build.target_name,
        origin=made.origin,
        linked_against="sdk" if build.libraries else "interface",
        runtime=build.runtime,
        qualification=qualification,
        nbg=made.nbg,
        repack=made.repack,
        accepted=tuple(sorted({*findings, *{OTHER_ARITHMETIC}.intersection(given)})),
        tables=TableFacts(layout=NEWEST_LAYOUT, has_cpu_table=gets_table(build.graph)),
        warnings=tuple(warnings(build, made, qualification)),
    )


def _advice(build: Build, claims: "Claims", bundle: str) -> str:
    if build.target.needs_sdk and claims.needs_tim_vx:
        return "build it with sdk=DIR or runtime=openvx: this bundle cannot be run or approved"
    if not claims.qualification.vectors:
        return f"add vectors to graphs/{claims.graph}/vectors and build again: until then it cannot be approved"
    if build.target.needs_device_evidence or not claims.qualification.ran_on:
        url = "URL" if _is_simulated(build) else build.options.device
        return f"npuseal run {bundle} qualify --device {url}, then npuseal approve"
    accept = f" --accept {','.join(claims.accepted)}" * bool(claims.accepted)
    return f"npuseal approve {bundle} --key NAME.key{accept}, then npuseal publish"
