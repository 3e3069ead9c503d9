"""What the shader cores compute, bit for bit, on uint8 and int8 tensors. It is the same on every chip.

The shaders work in float32. Each operation rounds to the nearest even number, and no multiply is fused with an add.
The order of operations decides results near a tie, so every expression here keeps the driver's order.

The vendor turns int8 into uint8 first. That changes how a float32 rounds, so codes and zero points are unsigned here.
Sums of whole numbers are kept in float32 as well: the rules hold while each partial sum is below 2**24.
"""

import functools
import itertools
import math
from decimal import Context, Decimal

import numpy as np

from npuseal.backend.chip.sums import offset, stored
from npuseal.graph.model import Array, Tensor
from npuseal.graph.ops.windows import AveragePool, GlobalAveragePool

F32 = np.float32
LOG2_E = F32(1.4426950408889634)
MAX_IMAGE_WIDTH = 0xFFFF  # the shaders see a tensor as an image


def convolution(sums: Array, bias: Array, x: Tensor, weights: Tensor, y: Tensor) -> Array:
    """Conv or Gemm with per-channel weights. `sums` is of (x - zero) * w, with the output channel last."""
    scales = scale_of(x) * np.array(weights.scales, F32) / scale_of(y)
    return stored((sums + bias).astype(F32) * scales + zero_of(y), y)


def large_convolution(sums: Array, x: Tensor, weights: Tensor, y: Tensor) -> Array:
    """Conv with one scale. `sums` includes the bias. The driver rounds this factor only once."""
    return stored(sums.astype(F32) * F32(x.scale * weights.scale / y.scale) + zero_of(y), y)


def matmul(sums: Array, a: Tensor, b: Tensor, y: Tensor) -> Array:
    """MatMul of two variables. `sums` is of (a - zero) * (b - zero).

    The shader's sum starts at the row's length times both zero points. Beyond 2**24 it goes wrong by several codes.
    """
    return stored(sums.astype(F32) * (scale_of(a) * scale_of(b) / scale_of(y)) + zero_of(y), y)


def average(sums: Array, counts: Array | int, x: Tensor, y: Tensor, pool: AveragePool | GlobalAveragePool) -> Array:
    """The vendor's pooling layer. `sums` is of x - zero, over `counts` values each. The window picks the shader."""
    pool = pool if isinstance(pool, AveragePool) else AveragePool(kernel_shape=x.shape[2:])
    size = math.prod(pool.kernel_shape)
    if np.min(counts) < size:  # padding is left out: a table has a factor for each window, and ties go up
        factors = scale_of(x) / scale_of(y) / np.asarray(counts, F32)
        return stored(np.floor(sums.astype(F32) * factors + (zero_of(y) + F32(0.5))), y)

    x_scale, y_scale, x_zero = x.scale, y.scale, int(zero_of(x))  # the driver has more than float32 for these
    totals = (sums + size * x_zero).astype(F32)  # of the codes themselves
    if pool.kernel_shape == x.shape[2:] and math.prod(y.shape[2:]) == 1 and size <= MAX_IMAGE_WIDTH:
        reals = totals * scale_of(x) - F32(size * x_zero * x_scale)
        return stored(reals * F32(1 / (size * y_scale)) + zero_of(y), y)

    factor = F32(x_scale / (size * y_scale))
    if pool.kernel_shape == pool.strides and pool.strides in {(8, 8), (16, 16), (32, 32)} and not any(pool.pads[:2]):
        return stored(totals * factor + (zero_of(y) - F32(x_zero * x_scale / y_scale)), y)
    return stored(sums.astype(F32) * factor + zero_of(y), y)


def mean(sums: Array, count: int, x: Tensor, y: Tensor, *, is_sum: bool = False) -> Array:
    """The vendor's mean layer, which takes over some averages of a whole channel. `sums` is of x - zero."""
    share, zeros = F32(1) / F32(1 if is_sum else count), count * int(zero_of(x))
    shift = zero_of(y) - F32(zeros) * scale_of(x) * share / scale_of(y)
    return stored((sums + zeros).astype(F32) * (scale_of(x) * share / scale_of(y)) + shift, y)


def average_by_convolution(sums: Array, count: int, x: Tensor, y: Tensor, *, is_depthwise: bool) -> Array:
    """An average that the vendor made a convolution with weights of 255. `sums` is of x - zero."""
    step = F32(1) / F32(count) / F32(255)
    factor = scale_of(x) * step / scale_of(y) if is_depthwise else F32(x.scale * float(step) / y.scale)
    return stored((sums * 255).astype(F32) * factor + zero_of(y), y)


def maximum(codes: Array, x: Tensor, y: Tensor) -> Array:
    """MaxPool's change of scale. `codes` has the largest of each window."""
    ratio = scale_of(x) / scale_of(y)
    return stored(unsigned(codes, x) * ratio + (zero_of(y) - ratio * zero_of(x)), y)


def copy(codes: Array, x: Tensor, y: Tensor) -> Array:
    """A copy that changes the encoding. It multiplies in integers, by a factor that is cut to 16 bits."""
    fraction, exponent = math.frexp(scale_of(x) * (F32(1) / scale_of(y)))
    factor = math.ldexp(int(fraction * 2**16), exponent - 16)
    return stored((codes.astype(np.float64) - x.zero_point) * factor + zero_of(y), y)


def add(a_codes: Array, b_codes: Array, a: Tensor, b: Tensor, y: Tensor) -> Array:
    return _sum(_term(a_codes, a, y), _term(b_codes, b, y), a, b, y)


def subtract(a_codes: Array, b_codes: Array, a: Tensor, b: Tensor, y: Tensor) -> Array:
    return _sum(_term(a_codes, a, y), -_term(b_codes, b, y), a, b, y)


def multiply(a_codes: Array, b_codes: Array, a: Tensor, b: Tensor, y: Tensor) -> Array:
    """The product of the two zero points is left out of the integer product, and comes back in the offset."""
    factor = scale_of(a) * scale_of(b) * (F32(1) / scale_of(y))
    if a.bits == 16:  # the product is rounded to 24 bits, with ties upwards
        mantissas, exponents = np.frexp(a_codes.astype(np.float64) * b_codes)
        return stored(np.ldexp(np.floor(np.ldexp(mantissas, 24) + 0.5), exponents - 24) * factor, y)
    products = (unsigned(a_codes, a) - zero_of(a)) * (unsigned(b_codes, b) - zero_of(b)) - zero_of(a) * zero_of(b)
    return stored(products * factor + (factor * zero_of(a) * zero_of(b) + zero_of(y)), y)


def softmax(codes: Array, axis: int, x: Tensor, y: Tensor) -> Array:
    """`axis` is one of `x`'s, whether or not `codes` has an axis of frames before them."""
    axis = axis % len(x.shape) - len(x.shape)
    rows = np.moveaxis(codes, axis, -1).astype(np.intp)
    powers = _powers_of_two(scale_of(x) * LOG2_E)[rows.max(-1, keepdims=True) - rows]
    length, steps = x.shape[axis], F32(1) / scale_of(y)
    is_innermost = math.prod(x.shape[axis:]) == length
    if is_innermost and length == 2:  # this length and the next have shaders of their own
        results = powers * (steps / _running_sum(powers))
    elif is_innermost and length == 1024:  # 32 threads add 32 values each
        parts = _running_sum(_sums_of_four(powers.reshape(*powers.shape[:-1], 32, 32)))[..., 0]
        results = powers * (steps / _running_sum(_sums_of_four(parts)))
    else:
        results = powers * (F32(1) / _running_sum(_sums_of_four(powers) if is_innermost else powers)) * steps
    return np.moveaxis(stored(results + zero_of(y), y), -1, axis)


def _term(codes: Array, x: Tensor, y: Tensor) -> Array:
    return np.asarray((unsigned(codes, x) - zero_of(x)) * (scale_of(x) * (F32(1) / scale_of(y))))


def _sum(first: Array, second: Array, a: Tensor, b: Tensor, y: Tensor) -> Array:
    """The zero point is added to the first term, but the driver swaps the terms if `a` is broadcast in depth."""
    if _is_broadcast_in_depth(a, b):
        first, second = second, first
    return stored(first + zero_of(y) + second, y)


def _is_broadcast_in_depth(a: Tensor, b: Tensor) -> bool:
    """The vendor merges neighbouring axes that broadcast alike. Depth is then the third axis from the innermost."""
    pairs = [pair for pair in itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1) if max(pair) > 1]
    axes: list[bool] = []
    for (is_broadcast, _), merged in itertools.groupby(pairs, lambda pair: (pair[0] == 1, pair[1] == 1)):
        axes += [is_broadcast] * (2 if math.prod(map(max, merged)) > MAX_IMAGE_WIDTH else 1)
    return axes[2:3] == [True]


@functools.lru_cache
def _powers_of_two(step: np.float32) -> Array:
    """2 ** (-n * step) for each difference n of two codes. In decimal, as a C library's last bit varies."""
    context = Context(prec=20)
    exponents = -np.arange(256, dtype=F32) * step
    return np.array([float(context.power(2, Decimal(each))) for each in exponents.tolist()]).astype(F32)


def _sums_of_four(values: Array) -> Array:
    """The dot product instruction adds four neighbours in float64, and rounds once."""
    padded = np.pad(values.astype(np.float64), [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % 4)])
    return np.asarray(padded[..., 0::4] + padded[..., 1::4] + padded[..., 2::4] + padded[..., 3::4], F32)


def _running_sum(values: Array) -> Array:
    """From left to right, which `np.sum` does not promise."""
    return np.cumsum(values, axis=-1, dtype=F32)[..., -1:]


def scale_of(tensor: Tensor) -> np.float32:
    return F32(tensor.scale)


def zero_of(tensor: Tensor) -> np.float32:
    return F32(tensor.zero_point + offset(tensor))


def unsigned(codes: Array, tensor: Tensor) -> Array:
    return codes.astype(F32) + F32(offset(tensor))
