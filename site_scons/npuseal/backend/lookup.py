"""The CPU path of a graph whose every output byte depends on the one input byte in its place."""

import numpy as np

from npuseal.graph.model import Graph
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.oracle import Oracle

MAX_ROWS = 4096


def lookup_table(graph: Graph) -> bytes:
    """Rows of 256 answers: one row for every place, or one for each place. Empty if the graph has no table."""
    x, *others = graph.select(graph.inputs)
    constants = [tensor for tensor in graph.tensors if tensor.is_constant]
    is_elementwise = all(OPERATIONS[node.op].is_elementwise for node in graph.nodes) and all(
        tensor.shape == x.shape and tensor.nbytes == tensor.size for tensor in graph.tensors if not tensor.is_constant
    )
    is_uniform = all(tensor.size == 1 for tensor in constants)
    if graph.is_contract or others or len(graph.outputs) > 1 or not is_elementwise:
        return b""
    if not is_uniform and x.size > MAX_ROWS:
        return b""
    shape = (1,) * len(x.shape) if is_uniform else x.shape
    codes = np.arange(256, dtype=np.uint8).view(x.dtype).reshape(256, *(1 for _ in shape))
    (answers,) = Oracle(graph)({x.name: np.broadcast_to(codes, (256, *shape))}).values()
    return answers.reshape(256, -1).T.tobytes()
