"""Get a build's NBG: compile it for the real chip and repack it, or take one that was made elsewhere."""

from dataclasses import dataclass, replace
from typing import cast

from npuseal import files
from npuseal.backend.chip.arithmetic import Arithmetic, choose_arithmetic
from npuseal.backend.chip.profile import Profile
from npuseal.build.build import Build
from npuseal.build.outputs import NbgRecord
from npuseal.bundle.manifest import NbgFacts, Repack
from npuseal.bundle.members import ORIGINAL
from npuseal.conformance.probes import profile_of
from npuseal.devices.device import Task
from npuseal.errors import InputError, RefusedError, unknown
from npuseal.execution import vendor
from npuseal.findings import OTHER_ARITHMETIC
from npuseal.nbg import Nbg, parse
from npuseal.nbg.contract import check_import, check_nbg, require_real_chip
from npuseal.nbg.relocation import read_program
from npuseal.nbg.repack import CONTAINERS, container_for, repack
from npuseal.progress import progress
from npuseal.schema import canonical, sha256
from npuseal.targets.target import Origin


@dataclass(frozen=True)
class Compiled:
    nbg: bytes
    arithmetic: Arithmetic
    profile: Profile | None = None
    twin: bytes = b""


def compile_graph(build: Build) -> Compiled:
    _container(build)  # a wrong one is refused before the wait
    build.context.require_runnable(build.target, has_sdk=bool(build.libraries))  # before a device is touched
    graph, target, prober = build.graph, build.target, build.prober
    is_export, limits = prober.is_virtual and target.mode == "export", build.context.limits(graph)
    task = vendor.compile_task(
        build.checked_binary("compile"), limits, build.libraries, target.faults, graph.nodes, is_export=is_export
    )
    with prober.naming_the_node(graph):
        data = vendor.compile_twice(prober.compiler, task)
    nbg = _checked(build, data, f"the NBG from {prober.compiler.device.description}")
    if not prober.is_virtual:
        return Compiled(data, prober.expected_arithmetic(graph))
    require_real_chip(nbg, "the simulator's compile", target)
    profile = _profile(build, "a1", nbg)
    twin = _twin(build, task, profile) if target.needs_twin else b""
    return Compiled(data, choose_arithmetic(graph, target.arithmetic, profile), profile, twin)


def write_shipped(build: Build) -> None:
    original, origin = build.read("compiled.nb"), cast("Origin", build.read("origin.txt").decode())
    source, nbg = f"the NBG of {build.graph_name}", parse(original, "compiled.nb")
    if origin != "simulator" or nbg.is_simulation_mode or _container(build) == nbg.version:
        _write(build, original, source, origin)
    else:
        facts = Repack(original_version=nbg.version, program=read_program(original).digest)
        _write(build, repack(original, _container(build), source), source, origin, facts)
        build.write({ORIGINAL: original})


def write_imported(build: Build) -> None:
    assert build.options.nbg is not None  # noqa: S101 - or this stage is not declared
    graph, target, targets = build.graph, build.target, build.project.targets()
    data, source = files.read(build.options.nbg), build.project.show(build.options.nbg)
    for name in sorted(graph.pins.keys() - targets.keys()):  # a misspelt pin would hold nothing
        mistake = unknown("target", name, targets)
        raise InputError(f"graphs/{build.graph_name}: pins: {mistake.message}", mistake.hint)
    check_import(sha256(data), source, graph, target)
    _write(build, data, source, "imported")
    has_rules = target.arithmetic and "simulator" in target.origins and not graph.is_contract
    is_exact = has_rules and OTHER_ARITHMETIC not in build.options.accept
    build.write({"arithmetic.json": canonical(build.prober.expected_arithmetic(graph)) if is_exact else b""})


def _container(build: Build) -> int:
    target, wanted = build.target, build.options.nbg_version
    offered = [version for version in CONTAINERS if version in target.nbg_versions]
    if wanted is not None and wanted not in offered:
        versions = " or ".join(f"{version:#x}" for version in offered) or "none"
        raise InputError(f"nbg_version=: for the target {target.name}, expected {versions}, found {wanted:#x}")
    return wanted or container_for(target)


def _twin(build: Build, task: Task, profile: Profile) -> bytes:
    """The same program, compiled in simulation mode. It says something of the real NBG only if it is built alike."""
    progress.info("the vendor's compiler is making a twin that the simulator can run")
    data = vendor.compile_once(build.prober.compiler, "twin", replace(task, is_export=False))
    if difference := profile.first_difference(_profile(build, "twin", _checked(build, data, "the twin"))):
        raise RefusedError(
            f"{build.graph_name}: the NBG for {build.target_name} has {difference[0]}, and its twin {difference[1]}",
            "The simulator can run only the twin, so nothing would show that this layer is right. Rewrite that node.",
        )
    return data


def _profile(build: Build, run: str, nbg: Nbg) -> Profile:
    assert build.plan is not None  # noqa: S101 - or nothing is compiled
    profile = profile_of(build.prober.compiler.outcomes[run], build.plan, nbg)
    return profile.model_copy(update={"clock_mhz": build.target.clock_mhz or profile.clock_mhz})


def _checked(build: Build, data: bytes, source: str) -> Nbg:
    return check_nbg(data, source, build.graph, build.target, is_shipped=False)


def _write(build: Build, data: bytes, source: str, origin: Origin, repacked: Repack | None = None) -> None:
    facts = NbgFacts.of(check_nbg(data, source, build.graph, build.target, origin), sha256(data))
    record = NbgRecord(origin=origin, nbg=facts, repack=repacked)
    build.write({"graph.nb": data, ORIGINAL: b"", "nbg.json": canonical(record)})
