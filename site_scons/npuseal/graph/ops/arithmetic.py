"""Two tensors, element by element."""

import numpy as np

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import Operation


class Broadcasting(Operation):
    takes = "A, B"
    arity = range(2, 3)
    is_elementwise = True

    def shape(self, a: Tensor, b: Tensor) -> Shape:
        try:
            return np.broadcast_shapes(a.shape, b.shape)
        except ValueError:
            hint = "Counted from the last axis, sizes must be equal, or one of them 1."
            raise FieldError("inputs", f"{list(a.shape)} and {list(b.shape)} do not broadcast", hint) from None


class Add(Broadcasting):
    """A + B, with NumPy's broadcasting. No per-channel scales."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(a + b)


class Sub(Broadcasting):
    """A - B, with NumPy's broadcasting. No per-channel scales."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(a - b)


class Mul(Broadcasting):
    """A times B, with NumPy's broadcasting. No per-channel scales."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(a * b)
