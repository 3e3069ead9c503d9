"""The constant tables that the fixed C++ reads. The newest layout is native/src/table.h's, word for word."""

from dataclasses import dataclass, replace
from typing import get_args

from npuseal.backend.kernel import float_bits
from npuseal.backend.kernels import kernel_named
from npuseal.backend.plan import Plan, PlanTensor, Role, runner_plan, vendor_axis, vendor_order
from npuseal.errors import InputError
from npuseal.graph.model import DType, Graph, Quantisation
from npuseal.schema import Model

GRAPH_MAGIC = b"NPUSGRF"  # then the layout's version, as one character
WEIGHTS_MAGIC = b"NPUSWTS1"
INSTANCES = 64  # kInstances, in table.h
PIN_MAGIC = b"NPUSPIN1"
NONE = 0xFFFFFFFF


@dataclass(frozen=True)
class Layout:
    tensor_fields: tuple[str, ...]
    step_fields: tuple[str, ...]


# Stored binaries are read by these, so none ever changes. For another field or rank, add a version.
LAYOUTS = {
    1: Layout(
        tensor_fields=(
            *("role", "type", "rank", *(f"size {axis}" for axis in range(6)), "bytes"),
            *("scale count", "first scale", "zero point", "channel axis", "weights offset", "quantisation", "position"),
        ),
        step_fields=("input count", "output count", "first word"),
    )
}
LAYOUTS[2] = replace(LAYOUTS[1], step_fields=(*LAYOUTS[1].step_fields, "kernel"))
NEWEST_LAYOUT = max(LAYOUTS)


class TableFacts(Model):
    """What a bundle seals about the tables in its binaries."""

    layout: int
    has_cpu_table: bool


@dataclass(frozen=True)
class Table:
    version: int
    tensors: tuple[tuple[int, ...], ...]
    steps: tuple[tuple[int, ...], ...]
    words: tuple[int, ...]  # the tensors' scales, then each step's tensors and arguments
    inputs: int
    outputs: int

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.version]

    @property
    def magic(self) -> bytes:
        return GRAPH_MAGIC + bytes([ord("0") + self.version])


def table_of(plan: Plan, version: int = NEWEST_LAYOUT) -> Table:
    layout = LAYOUTS[version]
    words: list[int] = []
    tensor_rows, step_rows = [], []
    for tensor in plan.tensors:
        if f"size {len(tensor.shape) - 1}" not in layout.tensor_fields:
            raise InputError(f"{tensor.name!r}: a table of layout {version} cannot hold {len(tensor.shape)} axes")
        fields = _fields(tensor) | {"first scale": len(words)}
        tensor_rows.append(tuple(fields.get(name, 0) for name in layout.tensor_fields))
        words += map(float_bits, tensor.scales)
    for step in plan.steps:
        kernel = kernel_named(step.kernel)
        fields = {"input count": len(step.inputs), "output count": len(step.outputs)}
        fields |= {"first word": len(words), "kernel": kernel.id}
        step_rows.append(tuple(fields[name] for name in layout.step_fields))
        words += [*step.inputs, *step.outputs, *kernel.words(step.arguments)]
    roles = [tensor.role for tensor in plan.tensors]
    return Table(
        version, tuple(tensor_rows), tuple(step_rows), tuple(words), roles.count("input"), roles.count("output")
    )


def runner_table(graph: Graph, version: int = NEWEST_LAYOUT) -> Table:
    """The graph's ends, and for each pair of state a step that reads the output and writes the input."""
    table, ends = table_of(runner_plan(graph), version), graph.inputs + graph.outputs
    words, step_rows = list(table.words), []
    for x, y in graph.state:
        fields = {"input count": 1, "output count": 1, "first word": len(words), "kernel": NONE}
        step_rows.append(tuple(fields[name] for name in table.layout.step_fields))
        words += [ends.index(y), ends.index(x)]
    return replace(table, steps=tuple(step_rows), words=tuple(words))


def _fields(tensor: PlanTensor) -> dict[str, int]:
    rank = len(tensor.shape)
    return {
        "role": get_args(Role).index(tensor.role),
        "type": get_args(DType).index(tensor.dtype),
        "rank": rank,
        **{f"size {axis}": size for axis, size in enumerate(vendor_order(tensor.shape))},
        "bytes": tensor.load(None).nbytes,
        "scale count": len(tensor.scales),
        "zero point": tensor.zero_point & NONE,
        "channel axis": NONE if tensor.axis is None else vendor_axis(tensor.axis, rank),
        "weights offset": NONE if tensor.offset is None else tensor.offset,
        "quantisation": get_args(Quantisation).index(tensor.quantisation),
        "position": (tensor.position or 0) & NONE,
    }
