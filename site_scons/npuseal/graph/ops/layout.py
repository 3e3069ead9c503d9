"""Operations that only move values."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from npuseal.backend.plan import Kernel, Plan, vendor_axis, vendor_order
from npuseal.graph.definition import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import RESHAPE, Count, Integer, Operation, checked_axis, require_one_type, reshape


class Reshape(Operation):
    """To the attribute `shape`, where 0 keeps a size and one -1 takes what is left. It keeps the quantisation."""

    kernels = (RESHAPE,)
    sizes: Annotated[tuple[Annotated[Integer, Field(ge=-1)], ...], Field(alias="shape", min_length=1)]

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        return self._resolved(inputs[0].shape)

    def check_types(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        require_one_type([*inputs, output])
        if (output.scales, output.zero_point) != (inputs[0].scales, inputs[0].zero_point):
            found = f"expected the quantisation of {inputs[0].describe()}, found {output.describe()}"
            raise FieldError("outputs", found, "To change the quantisation, follow it with a Clip that has no bounds.")

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].reshape(self._resolved(inputs[0].shape))

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        reshape(plan, inputs[0], output)

    def _resolved(self, shape: Shape) -> Shape:
        sizes = [size or (shape[axis] if axis < len(shape) else 0) for axis, size in enumerate(self.sizes)]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
        if min(sizes) < 1 or math.prod(sizes) != math.prod(shape):
            raise FieldError("attributes.shape", f"{list(shape)} cannot be reshaped to {list(self.sizes)}")
        return tuple(sizes)


class Transpose(Operation):
    """Permutes the axes; reverses them if there is no `perm`."""

    kernels = (Kernel("Transpose", "transpose.h", ("const std::vector<uint32_t>&",)),)
    perm: tuple[Integer, ...] = ()

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        rank = len(inputs[0].shape)
        if sorted(self._order(rank)) != list(range(rank)):
            raise FieldError("attributes.perm", f"expected each of 0 to {rank - 1} once, found {list(self.perm)}")
        return tuple(inputs[0].shape[axis] for axis in self._order(rank))

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.perm or None)

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        rank = len(output.shape)
        plan.add(
            self.kernels[0], inputs, [output], [vendor_axis(axis, rank) for axis in vendor_order(self._order(rank))]
        )

    def _order(self, rank: int) -> Shape:
        return self.perm or tuple(reversed(range(rank)))


class Concat(Operation):
    """Joins tensors along one axis."""

    takes = "2 to 32 tensors"
    arity = range(2, 33)
    kernels = (Kernel("Concat", "concat.h", ("uint32_t", "int")),)
    axis: Integer

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        axis, shapes = checked_axis(self.axis, inputs[0].shape), [tensor.shape for tensor in inputs]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) != 1:
            found = ", ".join(str(list(shape)) for shape in shapes)
            raise FieldError("inputs", f"expected shapes that differ only along axis {axis}, found {found}")
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        plan.add(self.kernels[0], inputs, [output], vendor_axis(self.axis, len(output.shape)), len(inputs))


class Slice(Operation):
    """As ONNX's, with its bounds as attributes and positive steps."""

    kernels = (Kernel("StridedSlice", "stridedslice.h", ("std::vector<int32_t>",) * 3 + ("int32_t = 0",) * 3),)
    starts: tuple[Integer, ...]
    ends: tuple[Integer, ...]
    axes: tuple[Integer, ...] = ()
    steps: tuple[Count, ...] = ()

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        shape = tuple(map(len, self._ranges(inputs[0].shape)))
        if 0 in shape:
            raise FieldError("attributes.ends", f"this slice of {list(inputs[0].shape)} is empty")
        return shape

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0][np.ix_(*self._ranges(inputs[0].shape))]

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        ranges = vendor_order(self._ranges(inputs[0].shape))
        bounds = [r.start for r in ranges], [r.stop for r in ranges], [r.step for r in ranges]
        plan.add(self.kernels[0], inputs, [output], *bounds)

    def _ranges(self, shape: Shape) -> list[range]:
        axes = [checked_axis(axis, shape, "axes") for axis in self.axes or range(len(self.starts))]
        steps = self.steps or (1,) * len(axes)
        if len({len(self.starts), len(self.ends), len(steps), len(axes), len(set(axes))}) != 1:
            raise FieldError("attributes", "expected starts, ends, axes and steps of one length, with no axis twice")
        cuts = dict(zip(axes, map(slice, self.starts, self.ends, steps), strict=True))
        return [range(size)[cuts.get(axis, slice(None))] for axis, size in enumerate(shape)]
