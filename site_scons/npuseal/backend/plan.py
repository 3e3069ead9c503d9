"""A graph in TIM-VX's terms: the tensors to create and the kernels to construct, in order.

Axes run the other way there. `vendor_order` and `vendor_axis` are the only places that know.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from npuseal.graph.model import WEIGHT_ALIGNMENT, Graph, Shape, Tensor
from npuseal.schema import Bytes

T = TypeVar("T")
Role = Literal["input", "output", "constant", "transient"]
Argument = int | float | tuple[int, ...] | list[int]  # a tuple is a std::array, and a list a std::vector


def vendor_order(values: Sequence[T]) -> tuple[T, ...]:
    return tuple(reversed(values))


def vendor_axis(axis: int, rank: int) -> int:
    return rank - 1 - axis % rank


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


@dataclass(frozen=True)
class Kernel:
    """A constructor of tim::vx::ops. A parameter written `TYPE = VALUE` is fixed; the table gives the others."""

    cpp_class: str
    header: str
    parameters: tuple[str, ...] = ()
    variant: str = ""

    @property
    def name(self) -> str:
        return self.cpp_class + self.variant


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    arguments: tuple[int, ...]  # as 32-bit words


class Plan:
    def __init__(self, graph: Graph) -> None:
        self.tensors: list[tuple[Role, Tensor]] = []
        self.steps: list[Step] = []
        self.weights: Bytes = graph.weights  # and after them, any that the vendor needs laid out differently
        self._graph = graph
        self._indexes: dict[tuple[str, Shape, int | None], int] = {}
        # An NBG's inputs and outputs are in the order of their creation, however they are bound.
        for tensor in graph.select(graph.inputs):
            self._index(tensor, "input")
        for tensor in graph.select(graph.outputs):
            self._index(tensor, "output")

    def add(self, kernel: Kernel, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *arguments: Argument) -> None:
        words: list[int] = []
        for argument in arguments:
            if isinstance(argument, list):
                words.append(len(argument))
            values = argument if isinstance(argument, list | tuple) else [argument]
            words += [float_bits(value) if isinstance(value, float) else value & 0xFFFFFFFF for value in values]
        indexes = [tuple(self._index(tensor) for tensor in some) for some in (inputs, outputs)]
        self.steps.append(Step(kernel, indexes[0], indexes[1], tuple(words)))

    def temporary(self, like: Tensor, shape: Shape) -> Tensor:
        """A tensor between two kernels of one node. No user's name holds a control character."""
        tensor = like.model_copy(update={"name": f"\0{len(self.tensors)}", "shape": shape, "offset": None})
        self._index(tensor)
        return tensor

    def transposed(self, matrix: Tensor) -> Tensor:
        offset = len(self.weights) + -len(self.weights) % WEIGHT_ALIGNMENT
        self.weights = bytes(self.weights).ljust(offset, b"\0") + self._graph.constant(matrix).T.tobytes()
        axis = None if matrix.axis is None else 1 - matrix.axis
        return matrix.model_copy(update={"shape": matrix.shape[::-1], "axis": axis, "offset": offset})

    def _index(self, tensor: Tensor, role: Role | None = None) -> int:
        key = (tensor.name, tensor.shape, tensor.offset)  # a constant may be viewed in several ways
        if key not in self._indexes:
            self._indexes[key] = len(self.tensors)
            self.tensors.append((role or ("constant" if tensor.is_constant else "transient"), tensor))
        return self._indexes[key]
