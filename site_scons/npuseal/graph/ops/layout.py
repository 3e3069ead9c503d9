"""Operations that only move values."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import AlongAxis, Count, DataMovement, Integer, checked_axis, require_one_type


class Reshape(DataMovement):
    """To the attribute `shape`, where 0 keeps a size and one -1 takes what is left. It keeps the quantisation."""

    sizes: Annotated[tuple[Annotated[Integer, Field(ge=-1)], ...], Field(alias="shape", min_length=1)]

    @classmethod
    def to(cls, shape: Shape) -> Self:
        return cls.model_validate({"shape": shape})

    def shape(self, x: Tensor) -> Shape:
        return self._resolved(x.shape)

    def check_types(self, output: Tensor, x: Tensor) -> None:
        require_one_type([x, output])
        if output.encoding != x.encoding:
            found = f"expected the quantisation of {x.describe()}, found {output.describe()}"
            raise FieldError("outputs", found, "To change the quantisation, follow it with a Requantize.")

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self._resolved(x.shape))

    def _resolved(self, shape: Shape) -> Shape:
        sizes = [size or (shape[axis] if axis < len(shape) else 0) for axis, size in enumerate(self.sizes)]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
        if min(sizes) < 1 or math.prod(sizes) != math.prod(shape):
            raise FieldError("attributes.shape", f"{list(shape)} cannot be reshaped to {list(self.sizes)}")
        return tuple(sizes)


class Transpose(DataMovement):
    """Permutes the axes; reverses them if there is no `perm`."""

    perm: tuple[Integer, ...] = ()

    def shape(self, x: Tensor) -> Shape:
        rank = len(x.shape)
        if sorted(self.order(rank)) != list(range(rank)):
            raise FieldError("attributes.perm", f"expected each of 0 to {rank - 1} once, found {list(self.perm)}")
        return tuple(x.shape[axis] for axis in self.order(rank))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm or None)

    def order(self, rank: int) -> Shape:
        return self.perm or tuple(reversed(range(rank)))


class Concat(AlongAxis, DataMovement):
    """Joins tensors along one axis."""

    takes = "2 to 32 tensors"
    arity = range(2, 33)

    def required_inputs(self, inputs: Sequence[object]) -> int:
        return len(inputs)

    def shape(self, *inputs: Tensor) -> Shape:
        axis, shapes = checked_axis(self.axis, inputs[0].shape), [tensor.shape for tensor in inputs]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) != 1:
            found = ", ".join(str(list(shape)) for shape in shapes)
            raise FieldError("inputs", f"expected shapes that differ only along axis {axis}, found {found}")
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


class Slice(DataMovement):
    """As ONNX's, with its bounds as attributes and positive steps."""

    starts: tuple[Integer, ...]
    ends: tuple[Integer, ...]
    axes: tuple[Integer, ...] = ()
    steps: tuple[Count, ...] = ()

    def shape(self, x: Tensor) -> Shape:
        shape = tuple(map(len, self.ranges(x.shape)))
        if 0 in shape:
            raise FieldError("attributes.ends", f"this slice of {list(x.shape)} is empty")
        return shape

    def evaluate(self, x: Array) -> Array:
        return x[np.ix_(*self.ranges(x.shape))]

    def before_transpose(self, perm: Shape) -> Self:
        return self.model_copy(update={"axes": tuple(perm[axis] for axis in self.axes or range(len(self.starts)))})

    def ranges(self, shape: Shape) -> list[range]:
        axes = [checked_axis(axis, shape, "axes") for axis in self.axes or range(len(self.starts))]
        steps = self.steps or (1,) * len(axes)
        if len({len(self.starts), len(self.ends), len(steps), len(axes), len(set(axes))}) != 1:
            raise FieldError("attributes", "expected starts, ends, axes and steps of one length, with no axis twice")
        cuts = dict(zip(axes, map(slice, self.starts, self.ends, steps), strict=True))
        return [range(size)[cuts.get(axis, slice(None))] for axis, size in enumerate(shape)]


class Split(AlongAxis, DataMovement):
    """Cuts a tensor along one axis into pieces of the sizes in `split`. It has an output for each."""

    axis: Integer = 0
    split: Annotated[tuple[Annotated[Integer, Field(ge=1)], ...], Field(min_length=2, max_length=32)]

    def shape(self, x: Tensor) -> list[Shape]:
        axis = checked_axis(self.axis, x.shape)
        if sum(self.split) != x.shape[axis]:
            found = f"expected sizes that add up to {x.shape[axis]}, found {list(self.split)}"
            raise FieldError("attributes.split", found)
        return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in self.split]

    def evaluate(self, x: Array) -> list[Array]:
        return np.split(x, np.cumsum(self.split[:-1]), self.axis)
