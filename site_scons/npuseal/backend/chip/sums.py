"""Exact sums of products of codes. Every array has a leading axis of frames, and holds whole numbers as floats."""

import itertools
import math
from collections.abc import Callable
from types import EllipsisType

import numpy as np

from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import Operation
from npuseal.graph.ops.matrices import Gemm
from npuseal.graph.ops.windows import AveragePool, Conv, GlobalAveragePool


def centred(codes: Array, tensor: Tensor, dtype: type = np.float64) -> Array:
    return np.subtract(codes, tensor.zero_point, dtype=dtype)


def weighted(operation: Operation, x: Tensor, weights: Tensor) -> Callable[[Array], Array]:
    """For a Conv, Gemm or MatMul with constant weights. The output's channel is the last axis of the result."""
    filters = centred(weights.codes, weights)
    if not isinstance(operation, Conv) and not (isinstance(operation, Gemm) and operation.transB):
        filters = filters.T
    # float32 is faster, and exact while no partial sum can reach 2**24.
    dtype = np.float32 if 255 * np.abs(filters).reshape(len(filters), -1).sum(1).max() < 2**24 else np.float64
    filters = filters.astype(dtype)
    if not isinstance(operation, Conv):
        return lambda codes: centred(codes, x, dtype) @ filters.T

    def convolve(codes: Array) -> Array:
        sums = _convolved(operation, centred(codes, x, dtype).reshape(-1, *x.shape[1:]), filters)
        return np.moveaxis(sums.reshape(len(codes), -1, *sums.shape[1:]), 2, -1)

    return convolve


def _convolved(conv: Conv, images: Array, filters: Array) -> Array:
    kernel, rank = filters.shape[2:], images.ndim - 2
    windows = conv.windows(images, kernel, conv.dilations)
    places = windows.shape[2 : 2 + rank]
    if filters.shape[1] == 1 < conv.group:  # depthwise: too little work for a matrix product to pay
        taps = filters.reshape(conv.group, -1, *(1,) * rank, *kernel)
        sums = np.zeros((len(images), *taps.shape[:2], *places), images.dtype)
        for tap in itertools.product(*map(range, kernel)):
            place: tuple[EllipsisType | int, ...] = (..., *tap)
            sums += windows[:, :, None][place] * taps[place]
    else:
        columns = np.moveaxis(windows, range(2, 2 + rank), range(-rank, 0))
        columns = columns.reshape(len(images), conv.group, -1, math.prod(places))
        sums = filters.reshape(conv.group, len(filters) // conv.group, -1) @ columns
    return sums.reshape(len(images), -1, *places)


def pooled(operation: Operation, codes: Array, x: Tensor) -> tuple[Array, Array]:
    """For an AveragePool or GlobalAveragePool: each window's sum, and how many values its mean is of."""
    pool = AveragePool(kernel_shape=x.shape[2:]) if isinstance(operation, GlobalAveragePool) else operation
    assert isinstance(pool, AveragePool)  # noqa: S101
    images: Array = centred(codes, x).reshape(-1, *x.shape[1:])
    sums = pool.windows(images, pool.kernel_shape).sum(pool.window_axes)
    ones: Shape = (1, 1, *x.shape[2:])
    counts = pool.windows(np.ones(ones), pool.kernel_shape, fill=pool.count_include_pad).sum(pool.window_axes)
    return sums.reshape(len(codes), -1, *sums.shape[1:]), counts
