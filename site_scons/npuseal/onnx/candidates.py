"""The bundles that a model's parts may go to, and why any of them does not count."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.bundle.seal import open_bundle
from npuseal.bundle.verify import Verified
from npuseal.errors import InputError, NpusealError, RefusedError
from npuseal.graph.model import Graph
from npuseal.project import Project
from npuseal.publish.install import load_approved, load_trust


@dataclass(frozen=True, eq=False)
class CandidateBundle:
    name: str
    graph: Graph | None  # None if it cannot be read
    approved: Verified | None = None  # the only bytes that may run
    problem: str = ""


def load_candidates(
    project: Project, target: str, paths: Sequence[Path] | None, trust: Path | None
) -> list[CandidateBundle]:
    """By default, the project's bundles for the target. A file that was named must exist."""
    if missing := [path for path in (*(paths or ()), trust) if path and not path.exists()]:
        raise InputError(f"{missing[0]}: expected a file, found none")
    if paths is None:
        paths = sorted(project.root.glob(f"dist/*-{target}.tar"))
    try:
        trusted = load_trust(project, trust)
    except RefusedError as error:
        return [_refused(project, path, error) for path in dict.fromkeys(paths)]

    def candidate(path: Path) -> CandidateBundle:
        try:
            verified = load_approved(project, path, trusted).verified
        except NpusealError as error:
            return _refused(project, path, error)
        name, graph = project.show(path), verified.bundle.graph
        if verified.target.name != target:
            problem = f"it is for {verified.target.name}, not {target}. Build it with target={target}."
            return CandidateBundle(name, graph, problem=problem)
        return CandidateBundle(name, graph, verified)

    return [candidate(path) for path in dict.fromkeys(paths)]


def _refused(project: Project, path: Path, error: NpusealError) -> CandidateBundle:
    """Its graph is read only to say where it would have fitted."""
    graph = None
    with contextlib.suppress(NpusealError):
        graph = open_bundle(files.read(path), str(path)).graph
    return CandidateBundle(project.show(path), graph, problem=". ".join(filter(None, (error.message, error.hint))))
