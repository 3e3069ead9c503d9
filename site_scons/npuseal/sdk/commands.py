"""Inspect, compile and verify from paths, as `npuseal sdk` does."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from npuseal import files
from npuseal.errors import InputError, RefusedError
from npuseal.execution.settings import Settings
from npuseal.project import DEFAULTS, Project
from npuseal.schema import canonical
from npuseal.sdk import inspection
from npuseal.sdk.evidence import Evidence, differences, parse_evidence
from npuseal.sdk.review import PackageSource, format_review
from npuseal.sdk.walk import Progress
from npuseal.targets.target import Target

if TYPE_CHECKING:
    from npuseal.execution.context import ExecutionContext

logger = logging.getLogger(__name__)

# Shows one reading of a package, given the package and a word for what is being done.
Watch = Callable[[Path, str], AbstractContextManager[Progress]]


def inspect_package(
    archive: Path,
    target: Target,
    *,
    review_file: Path | None,
    source: PackageSource,
    draft: Path | None,
    out: Path | None,
    watch: Watch,
) -> Evidence:
    """The seven static gates. A first review is written to `draft`, and the evidence to `out`."""
    if draft:
        files.require_new(draft)
    if out and out.resolve() in {path.resolve() for path in (archive, review_file, draft) if path}:
        raise InputError(f"{out}: the evidence would replace the package or the contract", "Choose another name.")
    with watch(archive, "inspecting") as progress:
        evidence = inspection.inspect(archive, target, review_file, source, progress)
    if draft:
        files.write(draft, format_review(inspection.draft_review(evidence, target)).encode())
    if out:
        files.write(out, canonical(evidence))
    return evidence


def compile_package(
    project: Project, archive: Path, target: Target, *, review_file: Path, out: Path, sandbox: str, watch: Watch
) -> Evidence:
    """The static gates again and, if they pass, the eighth, which runs the package. The evidence goes to `out`."""
    from npuseal.execution.context import ExecutionContext

    context = ExecutionContext(Settings(sandbox=sandbox))
    context.require_sandbox_for(target)
    files.require_new(out)
    with watch(archive, "inspecting") as progress:
        evidence = inspection.inspect(archive, target, review_file, progress=progress)
    if evidence.verdict != "blocked":
        evidence = _eighth_gate(project, archive, evidence, target, context, watch)
    files.write(out, canonical(evidence))
    return evidence


def verify_evidence(
    project: Project, record: Path, archive: Path, *, review_file: Path | None, watch: Watch
) -> tuple[Evidence, Evidence]:
    """The recorded evidence and that of a new inspection. If they differ, it raises `RefusedError`."""
    recorded = parse_evidence(files.read(record), str(record))
    if recorded.contract_sha256 and not review_file:
        raise InputError(f"{record} was made under the contract {recorded.contract_sha256}", "Give it as --contract.")
    with watch(archive, "verifying") as progress:
        fresh = inspection.inspect(archive, project.target(recorded.target), review_file, recorded.source, progress)
    logger.info("comparing the inspection with %s", record)
    if fields := differences(recorded, fresh):
        raise RefusedError(
            f"{record}: a new inspection of {archive} differs in: {', '.join(fields)}",
            "The evidence was changed, or is of another package, contract or target. Inspect the package again.",
        )
    return recorded, fresh


def _eighth_gate(
    project: Project, archive: Path, evidence: Evidence, target: Target, context: "ExecutionContext", watch: Watch
) -> Evidence:
    from npuseal import policy
    from npuseal.frontends.yaml.load import load_graph
    from npuseal.policy.elf import parse_elf
    from npuseal.sdk import route

    with watch(archive, "unpacking") as progress:
        route.unpack(archive, evidence, target, progress)
    shipped = Project(DEFAULTS)  # a project's own fixed_conv is not the fixed one
    graph = load_graph(shipped, "fixed_conv")
    program = context.programs(target).compile_program(graph).binary
    subject = policy.Subject(parse_elf(program, "bin/compile"), target, graph)
    policy.check(project.policy("compile"), subject).require_pass("bin/compile")
    limits = context.limits(graph)
    return route.compile_once(evidence, target, graph, program, limits, context.simulator_files, context.sandbox)
