"""Read a graph's folder."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path, PurePosixPath

from npuseal import files
from npuseal.conformance.user_vectors import Vectors, all_vectors
from npuseal.errors import InputError, unknown
from npuseal.frontends.yaml.budget import within_budget
from npuseal.frontends.yaml.parse import parse_graph
from npuseal.frontends.yaml.render import Reader, Rendered, render
from npuseal.graph.model import Graph
from npuseal.project import GRAPH_FILE, Project, files_under
from npuseal.text import printable, require_name

Pairs = tuple[tuple[str, str], ...]
NOWHERE: Mapping[Path, Path] = {}


def load_graph(
    project: Project,
    name: str,
    parameters: Pairs = (),
    built_with: Iterable[str] = (),
    folder: Path | None = None,
    elsewhere: Mapping[Path, Path] = NOWHERE,
) -> Graph:
    """Each parameter must be known to this graph, or to one of those that it is `built_with`.

    `elsewhere` says where some of the folder's files really are.
    """
    folder = folder or project.graph_folder(name)
    require_name(name, f"{project.show(folder)}: a graph's name", "Rename the folder.")
    rendered = _render(project, folder, parameters, elsewhere)
    for key, _ in parameters:
        if key not in rendered.parameters:
            others = (project.graph_folder(other) for other in built_with if other != folder.name)
            known = {
                *rendered.parameters,
                *(each for other in others for each in _parameters_of(project, other, parameters)),
            }
            if key not in known:
                raise unknown("parameter", key, known)
    return parse_graph(name, rendered, _reader(folder, elsewhere))


def load_vectors(
    project: Project, graph: Graph, folder: Path | None = None, elsewhere: Mapping[Path, Path] = NOWHERE
) -> Vectors:
    folder = (folder or project.graph_folder(graph.name)) / "vectors"
    there = {*files_under(folder), *(path for path in elsewhere if path.is_relative_to(folder))}
    paths = [path for path in sorted(there) if path.suffix.lower() in {".npz", ".npy"}]
    # A .npy file is read so that it is refused: to pass over it would leave its author believing that it ran.
    contents = ((printable(str(path.relative_to(folder))), files.read(elsewhere.get(path, path))) for path in paths)
    return all_vectors(graph, project.show(folder), contents)


def _render(project: Project, folder: Path, parameters: Pairs, elsewhere: Mapping[Path, Path] = NOWHERE) -> Rendered:
    shown, read = project.show(folder), _reader(folder, elsewhere)
    return within_budget(partial(render, read, shown, GRAPH_FILE, dict(parameters)), f"{shown}/{GRAPH_FILE}")


@cache
def _parameters_of(project: Project, folder: Path, parameters: Pairs) -> list[str]:
    return list(_render(project, folder, parameters).parameters)


def _reader(folder: Path, elsewhere: Mapping[Path, Path]) -> Reader:
    """Only what is inside the folder, and not hidden, is among a build's inputs."""

    def read(name: str) -> bytes:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or "\0" in name or any(part.startswith(".") for part in path.parts):
            raise InputError(f"expected a file inside {folder}, found {name!r}", "Copy or link it there.")
        return files.read(elsewhere.get(folder / path, folder / path))

    return read
