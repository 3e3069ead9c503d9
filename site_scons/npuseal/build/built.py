"""Read back what a build left in build/TARGET/GRAPH."""

from pathlib import Path

from npuseal import files
from npuseal.graph.model import Graph
from npuseal.schema import parse_json


def read_built_graph(folder: Path) -> Graph:
    graph = parse_json(Graph, files.read(folder / "graph.json"), str(folder / "graph.json"))
    return graph.model_copy(update={"weights": files.read(folder / "constants.bin")})
