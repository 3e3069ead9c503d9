"""Read a graph's folder."""

import functools
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from npuseal import files
from npuseal.errors import InputError, unknown
from npuseal.frontends.yaml.parse import parse_graph
from npuseal.frontends.yaml.render import Reader, Rendered, render
from npuseal.graph.model import Graph
from npuseal.graph.user_vectors import Vectors, all_vectors
from npuseal.project import GRAPH_FILE, Project, files_under
from npuseal.text import printable

Pairs = tuple[tuple[str, str], ...]


def load_graph(project: Project, name: str, parameters: Pairs = (), built_with: Iterable[str] = ()) -> Graph:
    """Each parameter must be known to this graph, or to one of those that it is `built_with`."""
    rendered = _render(project, name, parameters)
    for key, _ in parameters:
        if key not in rendered.parameters:
            known = {each for other in (name, *built_with) for each in _parameters_of(project, other, parameters)}
            if key not in known:
                raise unknown("parameter", key, known)
    return parse_graph(name, rendered, _reader(project.graph_folder(name)))


def load_vectors(project: Project, graph: Graph) -> Vectors:
    folder = project.graph_folder(graph.name) / "vectors"
    paths = [path for path in files_under(folder) if path.suffix.lower() in {".npz", ".npy"}]
    # A .npy file is read so that it is refused: to pass over it would leave its author believing that it ran.
    contents = ((printable(str(path.relative_to(folder))), files.read(path)) for path in paths)
    return all_vectors(graph, project.show(folder), contents)


def _render(project: Project, name: str, parameters: Pairs) -> Rendered:
    folder = project.graph_folder(name)
    return render(_reader(folder), project.show(folder), GRAPH_FILE, dict(parameters))


@functools.cache
def _parameters_of(project: Project, name: str, parameters: Pairs) -> list[str]:
    return list(_render(project, name, parameters).parameters)


def _reader(folder: Path) -> Reader:
    """Only what is inside the folder, and not hidden, is among a build's inputs."""

    def read(name: str) -> bytes:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or "\0" in name or any(part.startswith(".") for part in path.parts):
            raise InputError(f"expected a file inside {folder}, found {name!r}", "Copy or link it there.")
        return files.read(folder / path)

    return read
