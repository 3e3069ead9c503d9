"""What the shader cores compute for functions, quotients, norms and resizing. `shader` says how they round."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from npuseal.backend.chip.shader import F32, LOG2_E, scale_of, unsigned, zero_of
from npuseal.backend.chip.sums import stored
from npuseal.graph.model import Array, Tensor
from npuseal.graph.ops.resampling import Resize

Weights = Literal["float32", "float16", "truncated"]  # how a resizing shader holds the shares of four neighbours


def _exp2(x: Array) -> Array:
    return np.asarray(np.exp2(x, dtype=np.float64), F32)


def _log2(x: Array) -> Array:
    """It is rounded towards zero."""
    nearest = np.asarray(exact := np.log2(x, dtype=np.float64), F32)
    return np.where(abs(nearest) > abs(exact), np.nextafter(nearest, F32(0)), nearest)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Exp": lambda x: _exp2(x * LOG2_E),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + _exp2(x * -LOG2_E)),
    "Softplus": lambda x: _log2(_exp2(x * LOG2_E) + 1) * (1 / LOG2_E),
    "Sqrt": np.sqrt,
    "Tanh": lambda x: 2 * (1 / (1 + _exp2(x * (-2 * LOG2_E)))) - 1,
}


@np.errstate(all="ignore")
def function(op: str, codes: Array, x: Tensor, y: Tensor) -> Array:
    return _codes(FUNCTIONS[op](_reals(codes, x)), y)


@np.errstate(all="ignore")
def power(a_codes: Array, b_codes: Array, a: Tensor, b: Tensor, y: Tensor) -> Array:
    """A negative base gives a negative result just if the exponent's whole part is odd."""
    base, exponent = _reals(a_codes, a), _reals(b_codes, b)
    sign = np.where(base < 0, 1 - 2 * (np.trunc(exponent) % 2), np.sign(base))
    return _codes(sign * _exp2(exponent * _log2(np.abs(base))), y)


@np.errstate(all="ignore")
def divide(a_codes: Array, b_codes: Array, a: Tensor, b: Tensor, y: Tensor) -> Array:
    return _codes(_steps(a_codes, a) * (scale_of(a) / scale_of(b)) / _steps(b_codes, b), y)


def prelu(codes: Array, slope_codes: Array, x: Tensor, slope: Tensor, y: Tensor) -> Array:
    scaled = _steps(codes, x) * (scale_of(x) / scale_of(y))
    return stored(np.where(scaled < 0, _steps(slope_codes, slope) * scale_of(slope) * scaled, scaled) + zero_of(y), y)


def rescaled(codes: Array, x: Tensor, y: Tensor) -> Array:
    return _codes(_steps(codes, x) * scale_of(x), y)


@np.errstate(all="ignore")
def layer_normalisation(rows: Array, scale: Array, bias: Array, epsilon: float, x: Tensor, y: Tensor) -> Array:
    """It works on the codes themselves, whose sums are exact."""
    values, share = unsigned(rows, x), F32(1) / F32(rows.shape[-1])
    mean, energy = (each.sum(-1, np.float64, keepdims=True).astype(F32) * share for each in (values, values * values))
    variance = energy - mean * mean + F32(epsilon) / (scale_of(x) * scale_of(x))
    return _codes(scale * np.asarray(1 / np.sqrt(variance, dtype=np.float64), F32) * (values - mean) + bias, y)


def resize(codes: Array, operation: Resize, x: Tensor, y: Tensor, weights: Weights) -> Array:
    mode, sides, shares = operation.coordinate_transformation_mode, [], []
    for old, new in zip(x.shape[2:], operation.sizes, strict=True):
        step = F32(old - 1) / F32(new - 1) if mode == "align_corners" and new > 1 else F32(old) / F32(new)
        half = F32(0.5 * (mode == "half_pixel"))
        places = (np.arange(new, dtype=F32) + half) * step - half
        sides.append([np.clip(np.floor(places) + after, 0, old - 1).astype(np.intp) for after in (0, 1)])
        shares.append(places - (np.trunc if weights == "truncated" else np.floor)(places))
    down, right = shares[0][:, None], shares[1]
    corners = [unsigned(codes, x)[..., rows[:, None], columns] for rows in sides[0] for columns in sides[1]]
    if weights == "float32":
        top, bottom = ((b - a) * right + (a - zero_of(x)) for a, b in (corners[:2], corners[2:]))
        return stored(((bottom - top) * down + top) * (scale_of(x) / scale_of(y)) + zero_of(y), y)
    parts = np.stack([a * b for a in (1 - down, down) for b in (1 - right, right)])
    parts = parts.astype(np.float16) if weights == "float16" else (parts.view(np.uint32) & 0xFFFFE000).view(F32)
    return stored(np.sum([each * part for each, part in zip(corners, parts.astype(np.float64), strict=True)], 0), y)


def _steps(codes: Array, x: Tensor) -> Array:
    return np.asarray(unsigned(codes, x) - zero_of(x))


def _reals(codes: Array, x: Tensor) -> Array:
    return np.asarray(unsigned(codes, x) * scale_of(x) - zero_of(x) * scale_of(x))


def _codes(reals: Array, y: Tensor) -> Array:
    """What is no number becomes 0."""
    return stored(np.nan_to_num(reals * (F32(1) / scale_of(y)) + zero_of(y)), y)
