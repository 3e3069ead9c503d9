"""What the definition of an operation gives, and the rules that several of them share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from npuseal.graph.definition import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.plan import Kernel, Plan
from npuseal.schema import Model

ACTIVATION_TYPES = ("uint8", "int8", "float16")


class Operation(Model):
    """The fields are the node's attributes, and the docstring is its row in docs/operations.md."""

    takes: ClassVar[str] = "X"
    arity: ClassVar[range] = range(1, 2)
    kernels: ClassVar[tuple[Kernel, ...]]

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        return inputs[0].shape

    def check_types(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        require_one_type([*inputs, output])

    @abstractmethod
    def evaluate(self, *inputs: Array) -> Array:
        """The oracle: real numbers in, real numbers out, in float64."""

    def cost(self, inputs: Sequence[Tensor], output: Tensor) -> int:
        """Roughly how many multiplications one frame takes."""
        return max(inputs[0].size, output.size)

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        plan.add(self.kernels[0], inputs, [output])


def require_one_type(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.axis is not None:
            hint = "Give it one scale. For some chips the vendor compiles this without a word, to wrong values."
            raise FieldError("inputs", f"{tensor.name!r} has per-channel scales, which cannot be used here", hint)
        if tensor.dtype not in ACTIVATION_TYPES or tensor.dtype != tensors[0].dtype:
            found = ", ".join(f"{each.name!r} {each.dtype}" for each in tensors)
            raise FieldError("inputs", f"expected all uint8, all int8 or all float16, found {found}")
