"""Exact sums of products of codes. Every array has a leading axis of frames, and holds whole numbers as floats."""

from collections.abc import Callable

import numpy as np

from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import Operation
from npuseal.graph.ops.matrices import Gemm
from npuseal.graph.ops.windows import AveragePool, Conv, GlobalAveragePool

PIECE = 1 << 21  # weights


def offset(tensor: Tensor) -> int:
    """The vendor computes int8 as uint8, with every code so much higher."""
    return 128 * (tensor.dtype == "int8")


def stored(values: Array, y: Tensor) -> Array:
    """The codes nearest to `values`, which have the `offset`."""
    limits = np.iinfo(y.dtype)
    return np.asarray(np.clip(np.rint(values) - offset(y), limits.min, limits.max), y.dtype)


def centred(codes: Array, tensor: Tensor, dtype: type = np.float64) -> Array:
    return np.subtract(codes, tensor.zero_point, dtype=dtype)


def weighted(operation: Operation, x: Tensor, weights: Tensor) -> Callable[[Array], Array]:
    """For a Conv, Gemm or MatMul with constant weights. The output's channel is the last axis of the result."""
    is_turned = not isinstance(operation, Conv) and not (isinstance(operation, Gemm) and operation.transB)
    rows = weights.codes.T if is_turned else weights.codes
    if weights.size > PIECE and not isinstance(operation, Conv):  # as floats, it would outweigh its bundle
        pieces = np.array_split(rows, min(len(rows), weights.size // PIECE + 1))
        return lambda codes: np.concatenate([centred(codes, x) @ centred(each, weights).T for each in pieces], -1)
    filters = centred(rows, weights)
    # float32 is faster, and exact while no partial sum can reach 2**24.
    dtype = np.float32 if 2**x.bits * np.abs(filters).reshape(len(filters), -1).sum(1).max() < 2**24 else np.float64
    filters = filters.astype(dtype)
    if not isinstance(operation, Conv):
        return lambda codes: centred(codes, x, dtype) @ filters.T

    def convolve(codes: Array) -> Array:
        sums = operation.evaluate(centred(codes, x, dtype).reshape(-1, *x.shape[1:]), filters)
        return np.moveaxis(sums.reshape(len(codes), -1, *sums.shape[1:]), 2, -1)

    return convolve


def pooled(operation: Operation, codes: Array, x: Tensor) -> tuple[Array, Array]:
    """For an AveragePool or GlobalAveragePool: each window's sum, and how many values its mean is of."""
    pool = AveragePool(kernel_shape=x.shape[2:]) if isinstance(operation, GlobalAveragePool) else operation
    assert isinstance(pool, AveragePool)  # noqa: S101
    images: Array = centred(codes, x).reshape(-1, *x.shape[1:])
    sums = pool.windows(images, pool.kernel_shape).sum(pool.window_axes)
    ones: Shape = (1, 1, *x.shape[2:])
    counts = pool.windows(np.ones(ones), pool.kernel_shape, fill=pool.count_include_pad).sum(pool.window_axes)
    return sums.reshape(len(codes), -1, *sums.shape[1:]), counts
