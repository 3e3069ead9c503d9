"""Convolution and pooling, over [N, C, W] or [N, C, H, W]. The vendor gets both as two-dimensional."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from npuseal.backend.plan import Argument, Kernel, Plan, vendor_order
from npuseal.graph.definition import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import (
    PAIR,
    RESHAPE,
    Count,
    Flag,
    Operation,
    require_one_type,
    require_shape,
    require_weights,
    reshape,
)

Pad = Annotated[int, Field(strict=True, ge=0, le=0xFFFF)]


def _pool_kernel(kind: str) -> Kernel:
    fixed = ("RoundType = RoundType::FLOOR", "DataLayout = DataLayout::WHCN")
    return Kernel(
        "Pool2d",
        "pool2d.h",
        (f"PoolType = PoolType::{kind}", "const std::array<uint32_t, 4>&", PAIR, PAIR, *fixed),
        f"_{kind}",
    )


def _spatial(x: Tensor) -> Shape:
    if len(x.shape) not in {3, 4}:
        raise FieldError("inputs", f"{x.name!r}: expected [N, C, W] or [N, C, H, W], found {list(x.shape)}")
    return x.shape[2:]


def _pair(values: Sequence[int], filler: int = 1) -> tuple[int, ...]:
    return vendor_order((filler, filler, *values)[-2:])


def _with_height(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _add_2d(plan: Plan, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor, *arguments: Argument) -> None:
    if len(output.shape) == 4:
        plan.add(kernel, inputs, [output], *arguments)
        return
    tall_input, tall_output = (plan.temporary(each, _with_height(each.shape)) for each in (inputs[0], output))
    reshape(plan, inputs[0], tall_input)
    plan.add(kernel, [tall_input, *inputs[1:]], [tall_output], *arguments)
    reshape(plan, tall_output, output)


class Window(Operation):
    strides: tuple[Count, ...] = ()
    pads: tuple[Pad, ...] = ()  # all the beginnings, then all the ends

    def places(self, x: Tensor, kernel: Shape, dilations: Shape = ()) -> Shape:
        """How many windows fit along each spatial axis."""
        rank = len(sizes := _spatial(x))
        given = {"kernel_shape": kernel, "strides": self.strides, "dilations": dilations, "pads": self.pads}
        for name, values in given.items():
            if values and len(values) != (count := rank * (1 + (name == "pads"))):
                raise FieldError(f"attributes.{name}", f"expected {count} numbers, found {list(values)}")
        reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations or (1,) * rank, strict=True)]
        padded = [size + sum(pads) for size, pads in zip(sizes, self._pads(rank), strict=True)]
        if any(window > size for window, size in zip(reach, padded, strict=True)):
            raise FieldError("inputs", f"a window of {reach} does not fit in {padded}, the padded size of {x.name!r}")
        if any(max(pads) >= window for pads, window in zip(self._pads(rank), reach, strict=True)):
            raise FieldError(
                "attributes.pads", f"expected each to be less than the window, {reach}, found {list(self.pads)}"
            )
        return tuple((n - k) // s + 1 for n, k, s in zip(padded, reach, self.strides or (1,) * rank, strict=True))

    def windows(self, x: Array, kernel: Shape, dilations: Shape = (), fill: float = 0) -> Array:
        """A view of shape [N, C, *places, *kernel]."""
        rank = len(kernel)
        strides, dilations = self.strides or (1,) * rank, dilations or (1,) * rank
        padded = np.pad(x, [(0, 0), (0, 0), *self._pads(rank)], constant_values=fill)
        reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        view = sliding_window_view(padded, reach, axis=tuple(range(2, 2 + rank)))
        return view[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]

    def vendor_pads(self, rank: int) -> tuple[int, ...]:
        return tuple(pad for pads in vendor_order([(0, 0), *self._pads(rank)][-2:]) for pad in pads)

    def _pads(self, rank: int) -> list[tuple[int, int]]:
        pads = self.pads or (0,) * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))


class Conv(Window):
    """1-D or 2-D. `group` is 1, or the number of input channels (depthwise). W may be per-channel int8."""

    takes = "X, W and optionally B"
    arity = range(2, 4)
    kernels = (
        Kernel(
            "Conv2d",
            "conv2d.h",
            (
                "std::array<uint32_t, 4>",
                PAIR,
                PAIR,
                "int32_t",
                "DataLayout = DataLayout::WHCN",
                "DataLayout = DataLayout::WHIcOc",
            ),
        ),
        RESHAPE,
    )
    dilations: tuple[Count, ...] = ()
    group: Count = 1
    kernel_shape: tuple[Count, ...] = ()

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        x, weights, *bias = inputs
        rank, channels, filters = len(_spatial(x)), x.shape[1], weights.shape[0]
        if self.group not in {1, channels} or filters % self.group:
            expected = f"1, or {channels} with a multiple of {channels} filters"
            hint = "Write other groups as Slice, Conv and Concat."
            raise FieldError("attributes.group", f"expected {expected}, found {self.group} with {filters}", hint)
        kernel = self.kernel_shape or ((1,) * rank + weights.shape)[-rank:]
        require_shape(weights, (filters, channels // self.group, *kernel))
        for each in bias:
            require_shape(each, (filters,))
        return (x.shape[0], filters, *self.places(x, kernel, self.dilations))

    def check_types(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        require_one_type([inputs[0], output])
        require_weights(inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None, channel_axis=0)

    def cost(self, inputs: Sequence[Tensor], output: Tensor) -> int:
        return output.size * math.prod(inputs[1].shape[1:])

    def evaluate(self, *inputs: Array) -> Array:
        x, weights, *bias = inputs
        windows = self.windows(x, weights.shape[2:], self.dilations)
        places = windows.shape[2 : x.ndim]
        patches = windows.reshape(len(x), self.group, -1, math.prod(places), math.prod(weights.shape[2:]))
        filters = weights.reshape(self.group, len(weights) // self.group, weights.shape[1], -1)
        sums = np.einsum("ngcpk,gfck->ngfp", patches, filters, optimize=True).reshape(len(x), -1, *places)
        return np.asarray(sums + sum(each.reshape(-1, *(1,) * len(places)) for each in bias))

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        x, weights, *bias = inputs
        shape, axis, multiplier = _with_height(weights.shape), weights.axis, 0
        if self.group > 1:  # the vendor keeps depthwise filters along the second axis
            shape, axis, multiplier = (1, shape[0], *shape[2:]), None if axis is None else 1, shape[0] // self.group
        filters = weights.model_copy(update={"shape": shape, "axis": axis})
        arguments = (self.vendor_pads(len(x.shape) - 2), _pair(self.strides), _pair(self.dilations), multiplier)
        _add_2d(plan, self.kernels[0], [x, filters, *bias], output, *arguments)


class Pool(Window):
    kernel_shape: Annotated[tuple[Count, ...], Field(min_length=1)]

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        return (*inputs[0].shape[:2], *self.places(inputs[0], self.kernel_shape))

    def cost(self, inputs: Sequence[Tensor], output: Tensor) -> int:  # noqa: ARG002
        return output.size * math.prod(self.kernel_shape)

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        arguments = (self.vendor_pads(len(self.kernel_shape)), _pair(self.kernel_shape), _pair(self.strides))
        _add_2d(plan, self.kernel, inputs, output, *arguments)

    @property
    def kernel(self) -> Kernel:
        return self.kernels[0]

    @property
    def window_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.kernel_shape), 0))


class MaxPool(Pool):
    """1-D or 2-D, rounding the output's size down."""

    kernels = (_pool_kernel("MAX"), RESHAPE)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(self.windows(inputs[0], self.kernel_shape, fill=-np.inf).max(self.window_axes))


class AveragePool(Pool):
    """1-D or 2-D, rounding the output's size down."""

    kernels = (_pool_kernel("AVG"), _pool_kernel("AVG_ANDROID"), RESHAPE)
    count_include_pad: Flag = 0

    @property
    def kernel(self) -> Kernel:
        return self.kernels[any(self.pads) and not self.count_include_pad]

    def evaluate(self, *inputs: Array) -> Array:
        sums = self.windows(inputs[0], self.kernel_shape).sum(self.window_axes)
        counted = self.windows(np.ones_like(inputs[0]), self.kernel_shape, fill=self.count_include_pad)
        return np.asarray(sums / counted.sum(self.window_axes))


class GlobalAveragePool(Operation):
    """The mean of each channel, over one or two spatial axes."""

    kernels = (_pool_kernel("AVG"), RESHAPE)

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        return inputs[0].shape[:2] + (1,) * len(_spatial(inputs[0]))

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0].mean(tuple(range(2, inputs[0].ndim)), keepdims=True))

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        _add_2d(plan, self.kernels[0], inputs, output, (0, 0, 0, 0), _pair(inputs[0].shape[2:]), (1, 1))
