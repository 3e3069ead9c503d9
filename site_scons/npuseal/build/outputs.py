"""Read back what a build left in build/TARGET/GRAPH, or what `tar -xf` made of a bundle."""

from pathlib import Path

from npuseal import files
from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.plan import Plan
from npuseal.bundle import format1
from npuseal.bundle.manifest import NbgFacts, Repack
from npuseal.graph.model import Graph
from npuseal.graph.storage import StoredGraph
from npuseal.schema import Model, parse_json
from npuseal.targets.target import Origin


class NbgRecord(Model):
    """nbg.json, which carries these from the stage that got the NBG to the seal."""

    origin: Origin
    nbg: NbgFacts
    repack: Repack | None = None


def read_graph(folder: Path) -> Graph:
    return _stored(folder).load(files.read(folder / "constants.bin"), str(folder / "graph.json"))


def read_plan(folder: Path) -> Plan | None:
    """None where the NBG was imported."""
    if (path := folder / "plan.json").exists():
        plan = parse_json(Plan, files.read(path), str(path))
        return plan.model_copy(update={"weights": files.read(folder / "plan.bin")})
    stored = _stored(folder)
    return format1.plan(stored, files.read(folder / "constants.bin")) if stored.format == 1 else None


def read_arithmetic(folder: Path) -> Arithmetic | None:
    """None for format 1, and for an imported NBG that is not held to the chip's reference."""
    path = folder / "arithmetic.json"
    return parse_json(Arithmetic, data, str(path)) if path.exists() and (data := files.read(path)) else None


def _stored(folder: Path) -> StoredGraph:
    stored = parse_json(StoredGraph, files.read(folder / "graph.json"), str(folder / "graph.json"))
    return format1.with_unique_names(stored) if stored.format == 1 else stored
