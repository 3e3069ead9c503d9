"""Operations that sum up the values along some axes."""

from abc import abstractmethod
from typing import Literal

import numpy as np

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import Flag, Integer, Operation, Real, checked_axis, finite, require_one_type, require_shape


class Reduction(Operation):
    axes: tuple[Integer, ...] = ()  # all of them, if there are none
    keepdims: Flag = 1

    @abstractmethod
    def reduce(self, x: Array, axes: Shape) -> Array: ...

    def shape(self, x: Tensor) -> Shape:
        return self._left(x.shape)

    def evaluate(self, x: Array) -> Array:
        return finite(self.reduce(x, self.reduced(x.shape))).reshape(self._left(x.shape))

    def reduced(self, shape: Shape) -> Shape:
        return tuple(sorted({checked_axis(axis, shape, "axes") for axis in self.axes or range(len(shape))}))

    def _left(self, shape: Shape) -> Shape:
        axes = self.reduced(shape)
        return tuple(1 if a in axes else size for a, size in enumerate(shape) if self.keepdims or a not in axes) or (1,)


class ReduceMean(Reduction):
    """The mean along `axes`, or along all of them."""

    keeps_range = True

    def reduce(self, x: Array, axes: Shape) -> Array:
        return np.asarray(x.mean(axes))


class ReduceSum(Reduction):
    """The sum along `axes`, or along all of them."""

    def reduce(self, x: Array, axes: Shape) -> Array:
        return np.asarray(x.sum(axes))


class ReduceMax(Reduction):
    """The greatest value along `axes`, or along all of them."""

    keeps_range = True

    def reduce(self, x: Array, axes: Shape) -> Array:
        return np.asarray(x.max(axes))


class ReduceMin(Reduction):
    """The least value along `axes`, or along all of them."""

    keeps_range = True

    def reduce(self, x: Array, axes: Shape) -> Array:
        return np.asarray(x.min(axes))


class ArgMax(Operation):
    """The place of the first greatest value along one axis. The output is int32, with no scale."""

    has_int16 = False
    axis: Integer = 0
    keepdims: Flag = 1
    select_last_index: Literal[0] = 0

    def shape(self, x: Tensor) -> Shape:
        return ReduceMax(axes=(self.axis,), keepdims=self.keepdims).shape(x)

    def check_types(self, output: Tensor, x: Tensor) -> None:
        require_one_type([x])
        if (output.dtype, output.scales) != ("int32", ()):
            raise FieldError("outputs", f"expected int32 with no scale, found {output.describe()}")

    def distance(self, _y: Tensor, _ideal: Array, found: Array, x: Array, /) -> Array:
        """Class numbers are not near each other: one that has the best score is right, and any other is wrong."""
        indices = found.reshape(ReduceMax(axes=(self.axis,)).evaluate(x).shape).astype(np.intp)
        scores = np.take_along_axis(x, indices % x.shape[self.axis], self.axis)
        is_best = (scores == x.max(self.axis, keepdims=True)) & (indices == indices % x.shape[self.axis])
        return np.where(is_best, 0, np.inf).reshape(found.shape)

    def evaluate(self, x: Array) -> Array:
        return np.atleast_1d(x.argmax(self.axis, keepdims=bool(self.keepdims))).astype(np.float64)


class LayerNormalization(Operation):
    """Over the axes from `axis` on. Scale and B are float32 constants, with those axes' shape."""

    takes = "X, Scale and optionally B"
    arity = range(2, 4)
    first_bias = 1
    axis: Integer = -1
    epsilon: Real = float(np.float32(1e-5))

    def shape(self, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Shape:
        for each in (scale, bias):
            require_shape(each, x.shape[checked_axis(self.axis, x.shape) :])
        return x.shape

    def check_types(self, output: Tensor, x: Tensor, *constants: Tensor | None) -> None:
        require_one_type([x, output])
        for each in filter(None, constants):
            if not each.is_constant or each.dtype != "float32":
                raise FieldError("inputs", f"{each.name!r}: expected a float32 constant, found {each.describe()}")

    def evaluate(self, x: Array, scale: Array, bias: Array | None = None) -> Array:
        axes = tuple(range(self.axis % x.ndim, x.ndim))
        normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + self.epsilon)
        return finite(normal * scale + (0 if bias is None else bias))
