"""Two tensors, element by element."""

import numpy as np

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import Operation, finite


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


class Div(Broadcasting):
    """A / B, with NumPy's broadcasting. Where B is 0 the result is not defined, and no check compares it."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return finite(a / b)

    def is_defined(self, a: Array, b: Array) -> Array:
        return np.broadcast_to(b != 0, np.broadcast_shapes(a.shape, b.shape))


class Pow(Broadcasting):
    """A to the power B, with NumPy's broadcasting. It is defined where A is positive, or is 0 and B is positive."""

    has_int16 = False

    def evaluate(self, a: Array, b: Array) -> Array:
        return finite(np.power(a, b))

    def is_defined(self, a: Array, b: Array) -> Array:
        return np.asarray((a > 0) | ((a == 0) & (b > 0)))


class Min(Broadcasting):
    """The lesser of A and B, with NumPy's broadcasting."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(np.minimum(a, b))


class Max(Broadcasting):
    """The greater of A and B, with NumPy's broadcasting."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(np.maximum(a, b))


class PRelu(Broadcasting):
    """X, or X times the slope where X is negative. The slope is a constant that varies along one axis."""

    commutes_with_scale = True
    has_int16 = False
    takes = "X, slope"

    def shape(self, x: Tensor, slope: Tensor) -> Shape:
        if not slope.is_constant or super().shape(x, slope) != x.shape or max(slope.shape) != slope.size:
            expected = f"a constant that varies along one axis of {list(x.shape)}"
            raise FieldError("inputs", f"{slope.name!r}: expected {expected}, found {slope.describe()}")
        return x.shape

    def evaluate(self, x: Array, slope: Array) -> Array:
        return np.where(x < 0, x * slope, x)
