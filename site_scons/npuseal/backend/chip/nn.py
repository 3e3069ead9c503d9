"""The NN engine. It can only convolve, so the driver writes a sum or a mean as a convolution with 8-bit weights."""

import math

import numpy as np

from npuseal.graph.model import Array, Tensor

F32 = np.float32


def requantise(sums: Array, x_scale: float, weight_scale: float, y: Tensor, multiplier_bits: int) -> Array:
    """The driver works the multiplier out in float32."""
    return _multiplied(sums, F32(x_scale) * F32(weight_scale) / F32(y.scale), y, multiplier_bits)


def requantise_channels(sums: Array, x: Tensor, weights: Tensor, y: Tensor, multiplier_bits: int) -> Array:
    """These multipliers it works out in float64, and rounds once."""
    scales = np.array(weights.scales, F32).astype(np.float64) * F32(x.scale) / F32(y.scale)
    return _multiplied(sums, scales.astype(F32), y, multiplier_bits)


def _multiplied(sums: Array, scale: np.float32 | Array, y: Tensor, multiplier_bits: int) -> Array:
    """The exact sums are multiplied by a float32 whose mantissa is cut short, and then rounded once, ties to even."""
    mantissa, exponent = np.frexp(np.float64(scale))
    multiplier = np.ldexp(np.floor(mantissa * 2 ** (multiplier_bits + 1)), exponent - multiplier_bits - 1)
    codes, limits = np.multiply(sums, multiplier, dtype=np.float64), np.iinfo(y.dtype)
    np.rint(codes, out=codes)
    codes += y.zero_point
    return np.asarray(np.clip(codes, limits.min, limits.max, out=codes), y.dtype)


def add(a_codes: Array, b_codes: Array, a: Tensor, b: Tensor, y: Tensor, sign: int, multiplier_bits: int) -> Array:
    """B is read as if it had A's encoding. Its weight makes up for the scale, and the bias for the zero point."""
    a_scale, b_scale = F32(a.scale), F32(b.scale)
    ratio = b_scale / a_scale * F32(sign)
    low = min(ratio, F32(0))
    step = (max(ratio, F32(1)) - low) / F32(255)
    zero = np.rint(-low / step)
    a_weight, b_weight = (float(np.rint(weight / step + zero) - zero) for weight in (F32(1), ratio))
    bias = float(np.rint(F32(a.zero_point - b.zero_point) * b_scale * F32(sign) / (a_scale * step)))
    first, second = (codes.astype(np.float64) - a.zero_point for codes in (a_codes, b_codes))
    return requantise(first * a_weight + second * b_weight + bias, a.scale, float(step), y, multiplier_bits)


def add_bound(a: Tensor, b: Tensor, y: Tensor) -> int:
    """Each weight is up to half a step off, and meets a code that is up to 255 from the zero point."""
    return 1 + math.ceil((a.scale + b.scale) / y.scale)


def average(sums: Array, count: int, x: Tensor, y: Tensor, multiplier_bits: int) -> Array:
    """Every weight is 255."""
    return requantise(sums * 255.0, x.scale, float(F32(1) / F32(count) / F32(255)), y, multiplier_bits)
