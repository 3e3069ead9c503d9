"""The `no-kernel-sdk` route: the eighth gate, and the compiler of a package that has passed it."""

import logging
from pathlib import Path

from npuseal import files
from npuseal.devices.device import Device, Task, nbg_written
from npuseal.devices.simulator import SimulatorFiles
from npuseal.devices.virtual import PROFILE, NoKernelSdk
from npuseal.errors import BlockedError, NpusealError, RefusedError
from npuseal.graph.model import Graph
from npuseal.nbg.contract import check_nbg
from npuseal.nbg.parser import MAGIC
from npuseal.project import home
from npuseal.sandbox import Limits, Outcome, Sandbox
from npuseal.schema import Bytes, canonical, sha256
from npuseal.sdk.components import MAX_ELF_BYTES, classify, reads_profile
from npuseal.sdk.evidence import Attempt, Evidence, Ledger, Output, parse_evidence, verdict_of
from npuseal.sdk.gates import COMPILE_GATE, Gate, request
from npuseal.sdk.inspection import quietly
from npuseal.sdk.inventory import PROFILE_VARIABLE, Words
from npuseal.sdk.review import Checksum
from npuseal.sdk.stream import Stream
from npuseal.sdk.walk import Progress, walk
from npuseal.targets.target import Target
from npuseal.tools import built_once

logger = logging.getLogger(__name__)

MAX_OUTPUT_BYTES = 1 << 16
AGAIN = "Run `npuseal sdk compile` on the package, for this target and on this machine."


def qualified_compiler(evidence: Path, target: Target, simulator_files: SimulatorFiles, sandbox: Sandbox) -> Device:
    """The compiler that this evidence is of, if all eight gates passed for this chip and its files are unchanged."""
    record = parse_evidence(files.read(evidence), str(evidence))
    if (record.chip, record.minimums) != (target.chip, target.host_compiler):
        found = f"it was made for {record.target}, with another chip or other minimum versions"
        raise RefusedError(f"{evidence}: expected evidence for the target {target.name}, but {found}", AGAIN)
    if waiting := [gate.name for gate in record.gates if gate.status != "pass"]:
        hint = f"Ask the vendor for this: {record.request}" if record.request else AGAIN
        raise BlockedError(f"{evidence}: the package has not passed: {', '.join(waiting)}", hint)
    return _compiler(record, target, simulator_files, sandbox)


def unpack(archive: Path, evidence: Evidence, target: Target, progress: Progress = quietly) -> None:
    """Only the closure and the profile, and under names of the loader's choosing, not the archive's."""
    members = _members(evidence, target)
    folder = _folder(evidence, target)

    def visit(path: str, stream: Stream) -> None:
        if names := [name for name, wanted in members.items() if wanted == path]:
            data = stream.read(MAX_ELF_BYTES)
            if stream.finish() == evidence.inventory.files[path]:
                for name in names:
                    files.write(folder / name, data)

    logger.info("unpacking %d files into %s", len(members), folder)
    if walk(archive, visit, progress)[0] != evidence.inventory.package:
        raise RefusedError(f"{archive} changed after it was inspected", AGAIN)
    for path in (folder, folder / "lib"):
        path.chmod(0o755)  # the sandbox reads them as another user


def compile_once(
    evidence: Evidence,
    target: Target,
    graph: Graph,
    program: Bytes,
    limits: Limits,
    simulator_files: SimulatorFiles,
    sandbox: Sandbox,
) -> Evidence:
    """The eighth gate, for a package that has been unpacked. A failure is recorded, and never tried again."""
    compiler = _compiler(evidence, target, simulator_files, sandbox)
    logger.info("compiling %s with the package, once", graph.name)
    outcome = compiler.execute(Task({"bin/compile": program}, ["bin/compile", "--a1"], limits, fetch=True))
    gates = (*evidence.gates[:-1], judge_compile(outcome, graph, target))
    attempt = Attempt(
        graph_sha256=sha256(canonical(graph)),
        program_sha256=sha256(program),
        sandbox=sandbox.name,
        environment=compiler.settings(limits.memory_mib),
        limits=limits,
        status=outcome.status,
        stdout=_output(outcome.stdout),
        stderr=_output(outcome.stderr),
        files={path: _checksum(data) for path, data in outcome.files.items()},
    )
    ledger = Ledger(
        compiler_calls=1,
        container_runs=int(sandbox.name == "docker"),
        nbgs_generated=sum(data.startswith(MAGIC) for data in outcome.files.values()),
    )
    verdict = verdict_of(gates)
    wanted = request(target) if verdict == "blocked" else None
    return evidence.model_copy(
        update={"verdict": verdict, "gates": gates, "ledger": ledger, "attempt": attempt, "request": wanted}
    )


def judge_compile(outcome: Outcome, graph: Graph, target: Target) -> Gate:
    """Exit status 0 alone proves nothing."""

    def failed(finding: str) -> Gate:
        return Gate(name=COMPILE_GATE, status="fail", findings=(finding,))

    if outcome.status != 0:
        said = outcome.stderr.decode(errors="replace").strip().partition("\n")[0][:300]
        return failed(f"{outcome.ending}: {said}" if said else outcome.ending)
    try:
        nbg = check_nbg(nbg_written(outcome, "a1"), "the NBG", graph, target)
    except NpusealError as error:
        return failed(error.message)
    made = f"an NBG of version {nbg.version:#010x} for product {nbg.product:#010x}; it has not been run"
    return Gate(name=COMPILE_GATE, status="pass", findings=(made,))


def _members(evidence: Evidence, target: Target) -> dict[str, str]:
    """Paths in the package, by their names in the sandbox. Nothing gets past this without the static gates."""
    if NoKernelSdk.origin not in target.origins:
        raise BlockedError(f"the target {target.name} does not accept the origin {NoKernelSdk.origin}")
    if evidence.verdict == "blocked" or not evidence.graph_path or not evidence.profile:
        raise BlockedError("the package is not statically qualified, so none of it is run")
    head = evidence.inventory.components.get(evidence.graph_path.head)
    if not head or (head.role, head.machine) != ("tim-vx", "x86-64"):
        raise BlockedError(
            "the package is statically qualified, but npuseal compiles only through an x86-64 libtim-vx.so",
            f"Ask the vendor for this: {request(target)}",
        )
    libraries = evidence.graph_path.libraries | {"libtim-vx.so": evidence.graph_path.head}
    return {PROFILE: evidence.profile} | {f"lib/{name}": path for name, path in libraries.items()}


def _hashes(evidence: Evidence, target: Target) -> dict[str, str]:
    return {name: evidence.inventory.files[path].sha256 for name, path in _members(evidence, target).items()}


def _folder(evidence: Evidence, target: Target) -> Path:
    return home() / "compilers" / sha256(canonical(_hashes(evidence, target)))[:20]


def _compiler(evidence: Evidence, target: Target, simulator_files: SimulatorFiles, sandbox: Sandbox) -> NoKernelSdk:
    folder, hashes = _folder(evidence, target), _hashes(evidence, target)
    if not folder.is_dir():
        raise BlockedError("the package's libraries are not unpacked here", AGAIN)
    hint = f"Delete {folder}. {AGAIN}"
    if odd := {str(path.relative_to(folder)) for path in folder.rglob("*")} ^ {*hashes, "lib"}:
        raise RefusedError(f"{folder}: these are missing or were added: {', '.join(sorted(odd))}", hint)
    # Evidence is not signed, so the two facts that keep the simulator out are taken from the files themselves.
    has_reader, profile = False, b""
    for name, expected in hashes.items():
        data = files.read(folder / name, MAX_ELF_BYTES)
        if (found := sha256(data)) != expected:
            raise RefusedError(f"{folder / name}: expected SHA-256 {expected}, found {found}", hint)
        if name == PROFILE:
            profile = words.encode() if (words := Words.parse(data)) and words.match(target.chip) else b""
        elif not has_reader and PROFILE_VARIABLE.encode() in data:
            has_reader = reads_profile(classify(name, [data]))
    if not (has_reader and profile):
        finding = f"the graph path does not read {PROFILE_VARIABLE}, or the profile is not {target.chip.name}'s"
        raise RefusedError(f"{folder}: whatever the evidence says, {finding}", hint)
    plain = built_once("profile", [sha256(profile)], lambda place: files.write(place / PROFILE, profile))
    return NoKernelSdk(target, simulator_files, sandbox, folder, plain)


def _checksum(data: bytes) -> Checksum:
    return Checksum(size=len(data), sha256=sha256(data))


def _output(data: bytes) -> Output:
    return Output(text=data[:MAX_OUTPUT_BYTES].decode(errors="replace"), **_checksum(data).model_dump())
