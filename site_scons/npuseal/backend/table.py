"""The constant tables that the fixed C++ reads, word for word as native/src/table.h lays them out."""

from dataclasses import dataclass
from typing import get_args

from npuseal.backend.plan import Plan, Role, Step, float_bits, vendor_axis, vendor_order
from npuseal.graph.model import MAX_RANK, DType, Graph, Quantisation, Tensor

GRAPH_MAGIC = b"NPUSGRF1"
WEIGHTS_MAGIC = b"NPUSWTS1"
PIN_MAGIC = b"NPUSPIN1"

HEADER_FIELDS = ("tensors", "steps", "words", "inputs", "outputs", "watchdog")
TENSOR_FIELDS = (
    *("role", "type", "rank"),
    *(f"size {axis}" for axis in range(MAX_RANK)),
    *("bytes", "scale count", "first scale", "zero point", "channel axis", "weights offset"),
    *("quantisation", "position"),
)
STEP_FIELDS = ("input count", "output count", "first word")
NONE = 0xFFFFFFFF


@dataclass(frozen=True)
class Table:
    tensors: tuple[tuple[int, ...], ...]
    steps: tuple[tuple[int, ...], ...]
    words: tuple[int, ...]  # the tensors' scales, then each step's tensors and arguments
    inputs: int
    outputs: int


def compile_table(plan: Plan) -> Table:
    return _table(plan.tensors, plan.steps)


def runner_table(graph: Graph) -> Table:
    """A runner knows the graph's inputs and outputs, and nothing that lies between them."""
    return _table(Plan(graph).tensors, [])


def _table(tensors: list[tuple[Role, Tensor]], steps: list[Step]) -> Table:
    words: list[int] = []
    tensor_rows, step_rows = [], []
    for role, tensor in tensors:
        rank = len(tensor.shape)
        tensor_rows.append(
            (
                *(get_args(Role).index(role), get_args(DType).index(tensor.dtype), rank),
                *vendor_order(tensor.shape),
                *[0] * (MAX_RANK - rank),
                *(tensor.nbytes, len(tensor.scales), len(words), tensor.zero_point & NONE),
                NONE if tensor.axis is None else vendor_axis(tensor.axis, rank),
                NONE if tensor.offset is None else tensor.offset,
                *(get_args(Quantisation).index(tensor.quantisation), (tensor.position or 0) & NONE),
            )
        )
        words += map(float_bits, tensor.scales)
    for step in steps:
        step_rows.append((len(step.inputs), len(step.outputs), len(words)))
        words += [*step.inputs, *step.outputs, *step.arguments]
    roles = [role for role, _ in tensors]
    return Table(tuple(tensor_rows), tuple(step_rows), tuple(words), roles.count("input"), roles.count("output"))
