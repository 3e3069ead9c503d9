"""When to call it a hang: several times what the slowest device, the simulator, was seen to take."""

from typing import NamedTuple

from npuseal.graph.model import Graph
from npuseal.graph.ops import operation_of

# A guess at a contract's multiplications for each input value: about what ResNet-18 takes.
UNSEEN_WORK = 12_000


class Timeouts(NamedTuple):
    compile_seconds: int
    frame_seconds: int


def is_large(graph: Graph) -> bool:
    """Whether a frame takes the simulator about a second, or more."""
    return work_of(graph) > 10_000_000


def work_of(graph: Graph) -> int:
    """Roughly, the multiplications in one frame."""
    if graph.is_contract:
        return UNSEEN_WORK * sum(tensor.size for tensor in graph.select(graph.inputs))
    return sum(operation_of(n).cost(graph.by_name[n.outputs[0]], *graph.operands(n)) for n in graph.nodes)


def timeouts(graph: Graph) -> Timeouts:
    frame = 30 + len(graph.nodes) + work_of(graph) // 1_000_000
    return Timeouts(frame + 90 + 30 * len(graph.nodes), frame)
