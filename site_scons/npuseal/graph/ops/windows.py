"""Convolution and pooling, over [N, C, W] or [N, C, H, W]."""

import math
from typing import Annotated

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import Count, Flag, Operation, Weighted, require_one_type, require_shape, require_weights

Padding = Annotated[int, Field(strict=True, ge=0, le=0xFFFF)]


def _spatial(x: Tensor) -> Shape:
    if len(x.shape) not in {3, 4}:
        raise FieldError("inputs", f"{x.name!r}: expected [N, C, W] or [N, C, H, W], found {list(x.shape)}")
    return x.shape[2:]


def _require_groups(group: int, channels: int, filters: int) -> None:
    if channels % group or filters % group:
        raise FieldError("attributes.group", f"expected a divisor of {channels} and of {filters}, found {group}")


class Window(Operation):
    strides: tuple[Count, ...] = ()
    pads: tuple[Padding, ...] = ()  # all the beginnings, then all the ends

    def output_sizes(self, x: Tensor, kernel: Shape, dilations: Shape = ()) -> Shape:
        """How many windows fit along each spatial axis."""
        rank = len(sizes := _spatial(x))
        given = {"kernel_shape": kernel, "strides": self.strides, "dilations": dilations, "pads": self.pads}
        for name, values in given.items():
            if values and len(values) != (count := rank * (1 + (name == "pads"))):
                raise FieldError(f"attributes.{name}", f"expected {count} numbers, found {list(values)}")
        reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations or (1,) * rank, strict=True)]
        padded = [size + sum(pads) for size, pads in zip(sizes, self.padding(rank), strict=True)]
        if any(window > size for window, size in zip(reach, padded, strict=True)):
            raise FieldError("inputs", f"a window of {reach} does not fit in {padded}, the padded size of {x.name!r}")
        if any(max(pads) >= window for pads, window in zip(self.padding(rank), reach, strict=True)):
            raise FieldError(
                "attributes.pads", f"expected each to be less than the window, {reach}, found {list(self.pads)}"
            )
        return tuple((n - k) // s + 1 for n, k, s in zip(padded, reach, self.strides or (1,) * rank, strict=True))

    def windows(self, x: Array, kernel: Shape, dilations: Shape = (), fill: float = 0) -> Array:
        """A view of shape [N, C, *output_sizes, *kernel]."""
        rank = len(kernel)
        strides, dilations = self.strides or (1,) * rank, dilations or (1,) * rank
        padded = np.pad(x, [(0, 0), (0, 0), *self.padding(rank)], constant_values=fill) if any(self.pads) else x
        reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        view = sliding_window_view(padded, reach, axis=tuple(range(2, 2 + rank)))
        return view[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]

    def padding(self, rank: int) -> list[tuple[int, int]]:
        """Before and after, for each spatial axis."""
        pads = self.pads or (0,) * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))


class Conv(Window, Weighted):
    """1-D or 2-D. W may be per-channel int8. Groups of several channels cost as much as one group would."""

    takes = "X, W and optionally B"
    dilations: tuple[Count, ...] = ()
    group: Count = 1
    kernel_shape: tuple[Count, ...] = ()

    def shape(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Shape:
        rank, channels, filters = len(_spatial(x)), x.shape[1], weights.shape[0]
        _require_groups(self.group, channels, filters)
        kernel = self.kernel_shape or ((1,) * rank + weights.shape)[-rank:]
        require_shape(weights, (filters, channels // self.group, *kernel))
        require_shape(bias, (filters,))
        return (x.shape[0], filters, *self.output_sizes(x, kernel, self.dilations))

    def check_types(self, output: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
        require_one_type([x, output])
        require_weights(x, weights, bias, channel_axis=0)

    def cost(self, output: Tensor, _x: Tensor, weights: Tensor, _bias: Tensor | None = None) -> int:
        return output.size * math.prod(weights.shape[1:])

    def evaluate(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        kernel, rank = weights.shape[2:], x.ndim - 2
        windows = self.windows(x, kernel, self.dilations)
        sizes = windows.shape[2 : x.ndim]
        if weights.shape[1] == 1 < self.group:  # depthwise: too little work for a matrix product to pay
            taps = weights.reshape(self.group, -1, *(1,) * rank, *kernel)
            sums = np.zeros((len(x), *taps.shape[:2], *sizes), np.result_type(x, weights))
            for tap in np.ndindex(*kernel):
                sums += windows[:, :, None][..., *tap] * taps[..., *tap]
        else:
            sums = weights.reshape(self.group, len(weights) // self.group, -1) @ self.columns(x, kernel)
        sums = sums.reshape(len(x), -1, *sizes)
        return sums if bias is None else np.asarray(sums + bias.reshape(-1, *(1,) * rank))

    def columns(self, x: Array, kernel: Shape) -> Array:
        """[N, groups, the values that one filter meets, the windows]."""
        windows = self.windows(x, kernel, self.dilations)
        columns = np.moveaxis(windows, range(2, x.ndim), range(-len(kernel), 0))
        return columns.reshape(len(x), self.group, -1, math.prod(windows.shape[2 : x.ndim]))


class ConvTranspose(Window, Weighted):
    """1-D or 2-D. W is [C, M / group, ...]; with one group it may be per-channel int8 along M."""

    takes = "X, W and optionally B"
    dilations: tuple[Count, ...] = ()
    group: Count = 1
    kernel_shape: tuple[Count, ...] = ()
    output_padding: tuple[Padding, ...] = ()

    def shape(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Shape:
        rank, channels = len(_spatial(x)), x.shape[1]
        given = {"strides": self.strides, "dilations": self.dilations, "output_padding": self.output_padding}
        for name, values in (given | {"pads": self.pads[::2], "kernel_shape": self.kernel_shape}).items():
            if (values and len(values) != rank) or len(self.pads) % 2:
                raise FieldError(f"attributes.{name}", f"expected numbers for {rank} axes")
        _require_groups(self.group, channels, self.group)
        kernel = self.kernel_shape or ((1,) * rank + weights.shape)[-rank:]
        require_shape(weights, (channels, (*weights.shape, 1)[1], *kernel))
        require_shape(bias, (weights.shape[1] * self.group,))
        if min(sizes := tuple(map(len, self.kept(x.shape[2:], kernel)))) < 1:
            raise FieldError("attributes.pads", f"{list(self.pads)} leave nothing of the result")
        return (x.shape[0], weights.shape[1] * self.group, *sizes)

    def check_types(self, output: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
        require_one_type([x, output])
        require_weights(x, weights, bias, channel_axis=1 if self.group == 1 else None)

    def cost(self, output: Tensor, x: Tensor, weights: Tensor, _bias: Tensor | None = None) -> int:
        return max(output.size, x.size * math.prod(weights.shape[1:]))

    def kept(self, sizes: Shape, kernel: Shape) -> list[range]:
        """Along each axis, the indices of the whole result that the output has."""
        rank = len(sizes)
        strides, dilations = (each or (1,) * rank for each in (self.strides, self.dilations))
        axes = zip(
            sizes, kernel, strides, dilations, self.output_padding or (0,) * rank, self.padding(rank), strict=True
        )
        return [range(pads[0], (n - 1) * s + (k - 1) * d + 1 + more - pads[1]) for n, k, s, d, more, pads in axes]

    def evaluate(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        sizes, kernel, rank = x.shape[2:], weights.shape[2:], x.ndim - 2
        kept = self.kept(sizes, kernel)
        whole = [each.stop + after for each, (_, after) in zip(kept, self.padding(rank), strict=True)]
        result = np.zeros((len(x), self.group * weights.shape[1], *whole))
        inputs, filters = x.reshape(len(x), self.group, -1, math.prod(sizes)), np.split(weights, self.group)
        for tap in np.ndindex(*kernel):
            spread = np.einsum("ngcp,gcf->ngfp", inputs, np.stack(filters)[(..., *tap)])
            steps = zip(tap, sizes, self.strides or (1,) * rank, self.dilations or (1,) * rank, strict=True)
            indices = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in steps)
            result[:, :, *indices] += spread.reshape(len(x), -1, *sizes)
        result = result[:, :, *(slice(each.start, each.stop) for each in kept)]
        return result if bias is None else result + bias.reshape(-1, *(1,) * rank)


class Pool(Window):
    commutes_with_scale = keeps_range = True
    kernel_shape: Annotated[tuple[Count, ...], Field(min_length=1)]

    def shape(self, x: Tensor) -> Shape:
        return (*x.shape[:2], *self.output_sizes(x, self.kernel_shape))

    def cost(self, output: Tensor, _: Tensor) -> int:
        return output.size * math.prod(self.kernel_shape)

    @property
    def window_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.kernel_shape), 0))


class MaxPool(Pool):
    """1-D or 2-D, rounding the output's size down."""

    is_data_movement = True
    is_fusable = True

    def evaluate(self, x: Array) -> Array:
        return np.asarray(self.windows(x, self.kernel_shape, fill=-np.inf).max(self.window_axes))


class AveragePool(Pool):
    """1-D or 2-D, rounding the output's size down."""

    count_include_pad: Flag = 0

    def evaluate(self, x: Array) -> Array:
        sums = self.windows(x, self.kernel_shape).sum(self.window_axes)
        counted = self.windows(np.ones_like(x), self.kernel_shape, fill=self.count_include_pad)
        return np.asarray(sums / counted.sum(self.window_axes))


class GlobalAveragePool(Operation):
    """The mean of each channel, over one or two spatial axes."""

    commutes_with_scale = keeps_range = True

    def shape(self, x: Tensor) -> Shape:
        return x.shape[:2] + (1,) * len(_spatial(x))

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.mean(tuple(range(2, x.ndim)), keepdims=True))
