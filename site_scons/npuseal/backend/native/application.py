"""What an application is built with: the library's header, its pkg-config file and its CMake package."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from npuseal.backend.lookup import gets_table
from npuseal.backend.native.render import render
from npuseal.backend.table import INSTANCES
from npuseal.bundle.members import library_name, packages_of
from npuseal.graph.model import MAX_RANK, Graph, Shape, Tensor
from npuseal.graph.state import stream_view

HERE = Path(__file__).parent
INTERFACE_VERSION = 2  # the first had no handles


class _Port(NamedTuple):
    tensor: Tensor
    offset: int
    shape: Shape  # padded to the C array's length
    scale: float


def library_header(graph: Graph) -> bytes:
    view = stream_view(graph)
    frames = {"input": view.inputs, "output": view.outputs}
    if graph.state:
        frames |= {"whole_input": graph.inputs, "whole_output": graph.outputs}
    return render(
        HERE / "templates/library.h.j2",
        name=graph.name,
        prefix=library_name(graph.name),
        types=(HERE / "src/npuseal_types.h").read_text(),
        frames={kind: [*_ports(graph.select(names))] for kind, names in frames.items()},
        state=[(graph.inputs.index(x), graph.outputs.index(y)) for x, y in graph.state],
        preprocess=graph.source and graph.source.preprocess,
        has_table=gets_table(graph),
        max_handles=INSTANCES,
    )


def library_packages(graph: str, device_folder: str) -> dict[str, bytes]:
    """By their names in a bundle. They find the header and the library from their own place.

    `device_folder` is where an application looks for the published folder when it runs, unless it is told another.
    """
    values = {"name": graph, "prefix": library_name(graph), "version": INTERFACE_VERSION}
    return {
        member: render(HERE / f"templates/library{Path(member).suffix}.j2", device_folder=device_folder, **values)
        for member in packages_of(graph).values()
    }


def _ports(tensors: Sequence[Tensor]) -> Iterator[_Port]:
    offset = 0
    for tensor in tensors:
        yield _Port(tensor, offset, (*tensor.shape, *[0] * MAX_RANK)[:MAX_RANK], tensor.scale)
        offset += tensor.nbytes
