"""The CPU path of a graph whose every output byte depends on the one input byte in its place."""

import numpy as np

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.chip.reference import Reference
from npuseal.graph.model import Graph
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.oracle import Oracle

MAX_ROWS = 4096


def table_rows(graph: Graph) -> int:
    """One for every place, or one for each place; none if the graph is not of that kind."""
    x, *others = graph.select(graph.inputs)
    is_elementwise = all(OPERATIONS[node.op].is_elementwise for node in graph.nodes) and all(
        tensor.shape == x.shape and tensor.nbytes == tensor.size for tensor in graph.tensors if not tensor.is_constant
    )
    if graph.is_contract or others or len(graph.outputs) > 1 or not is_elementwise:
        return 0
    return 1 if all(tensor.size == 1 for tensor in graph.constants) else x.size


def gets_table(graph: Graph) -> bool:
    """Whether a build gives it one. A stored bundle says for itself whether it has one."""
    return 0 < table_rows(graph) <= MAX_ROWS


def lookup_table(graph: Graph, arithmetic: Arithmetic | None = None) -> bytes:
    """Rows of 256 answers."""
    if not (rows := table_rows(graph)):
        return b""
    (x,) = graph.select(graph.inputs)
    shape = (1,) * len(x.shape) if rows == 1 else x.shape
    codes = np.arange(256, dtype=np.uint8).view(x.dtype).reshape(256, *(1 for _ in shape))
    frames = {x.name: np.broadcast_to(codes, (256, *shape))}
    (answers,) = (Reference(graph, arithmetic).batch if arithmetic else Oracle(graph))(frames).values()
    return answers.reshape(256, -1).T.tobytes()
