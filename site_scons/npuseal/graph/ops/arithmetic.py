"""Two tensors, element by element."""

from collections.abc import Sequence

import numpy as np

from npuseal.backend.plan import Kernel
from npuseal.graph.definition import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import Operation


class Broadcasting(Operation):
    takes = "A, B"
    arity = range(2, 3)
    is_elementwise = True

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        try:
            return np.broadcast_shapes(*(tensor.shape for tensor in inputs))
        except ValueError:
            shapes = " and ".join(str(list(tensor.shape)) for tensor in inputs)
            hint = "Counted from the last axis, sizes must be equal, or one of them 1."
            raise FieldError("inputs", f"{shapes} do not broadcast", hint) from None


class Add(Broadcasting):
    """A + B, with NumPy's broadcasting. No per-channel scales."""

    kernels = (Kernel("Add", "elementwise.h"),)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] + inputs[1])


class Sub(Broadcasting):
    """A - B, with NumPy's broadcasting. No per-channel scales."""

    kernels = (Kernel("Sub", "elementwise.h"),)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] - inputs[1])


class Mul(Broadcasting):
    """A times B, with NumPy's broadcasting. No per-channel scales."""

    kernels = (Kernel("Multiply", "elementwise.h", ("float = 1.0f",)),)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] * inputs[1])
