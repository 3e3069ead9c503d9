"""What the tensor processor (the TP engine) computes for operations on one code.

It subtracts the input's zero point, may pass the result through a piecewise-linear table, multiplies by one scale,
adds the output's zero point and rounds to a code. Every step rounds to a float of 16 significant bits, so a result
within about 1/256 of a code of a tie can fall on the other side of it.

A function of one code returns an output code for each input code, in ascending order. All simulated chips agree.
"""

from collections.abc import Callable

import numpy as np

from npuseal.backend.chip.sums import offset, stored
from npuseal.graph.model import Array, Tensor
from npuseal.graph.ops import activations
from npuseal.graph.ops.base import Operation

SIGNIFICANT_BITS = 16
SMALLEST_ENTRY, LARGEST_ENTRY = 2.0**-14, 2.0**16 - 1  # a table's entries have 5 bits of exponent
LN2_HEAD, LN2_TAIL = np.float32(0.69313812256), np.float32(9.0580006145e-6)
EXPM1_SERIES = np.array([-2.0109921195e-7, 4.0082177293e-6, -7.936507609e-5, 1 / 630, -1 / 30, 1], np.float32)

Function = Callable[[Array], Array]


def copy(x: Tensor, y: Tensor) -> Array:
    """Return the codes of a copy from the encoding of `x` to that of `y`, which uses no table.

    MaxPool is such a copy of each window's largest code.
    """
    return _output(_steps(x), _scale(x) / _scale(y), y)


def activation(operation: Operation, x: Tensor, y: Tensor) -> Array:
    """Return the codes of a function that the driver tabulates itself (`ActivationLayer`, `LeakyReluLayer`)."""

    def ideal(reals: Array) -> Array:
        return np.asarray(operation.evaluate(reals.astype(np.float64)))

    function = DRIVER_FUNCTIONS.get(type(operation), ideal)
    if isinstance(operation, activations.Relu | activations.LeakyRelu | activations.Abs) and x.position is None:
        # Scaling commutes with these, so the table is in steps of the input and both scales come after it.
        return _output(_interpolate(function, _steps(x)), _scale(x) / _scale(y), y)
    return _tabulated(function, x, y, odd=isinstance(operation, activations.Tanh))


def lookup(operation: Operation, x: Tensor, y: Tensor) -> Array:
    """Return the codes of a function that TIM-VX samples for the driver (`LUT`), which is interpolated twice.

    The driver interpolates between the samples to fill its table. Both passes round off a corner, such as Clip's.
    """
    positive = (np.arange(16, 496, dtype=np.uint16) << 6).view(np.float16)  # every normal float16 of 5 significant bits
    points = _float32(np.concatenate([-positive[::-1], [0], positive]))
    samples = _float32(_sampled(operation, points))

    def function(reals: Array) -> Array:
        above = np.clip(np.searchsorted(points, reals), 1, len(points) - 1)
        low, high = points[above - 1], points[above]
        width = high - low
        return np.asarray((high - reals) / width * samples[above - 1] + (reals - low) / width * samples[above])

    codes = _tabulated(function, x, y)
    if isinstance(operation, activations.Log):  # an entry that is no number is read as the largest
        codes[_steps(x) * x.scale <= -SMALLEST_ENTRY] = np.iinfo(y.dtype).max
    return codes


def fully_connected(sums: Array, x: Tensor, weights: Tensor, y: Tensor) -> Array:
    """Return the codes of exact sums, bias included. Here only the multiplier has 16 bits, and the rest is float32."""
    multiplier = _float32(_round(np.array(_scale(x) * _scale(weights) / _scale(y), np.float64)))
    return stored(_float32(sums) * multiplier + np.float32(y.zero_point + offset(y)), y)


def running_sums(codes: Array, filters: Array, bias: Array) -> Array:
    """Return the float32 sums of a fully connected layer in 16 bits, which begin with the bias, cut to 24 bits.

    `filters` is [groups, outputs, values].
    """
    mantissas, exponents = np.frexp(bias)
    rows = _float32(codes).reshape(-1, len(filters), 1, filters.shape[2])
    terms = rows * filters
    terms[..., 0] += _float32(np.ldexp(np.trunc(np.ldexp(mantissas, 24)), exponents - 24))
    return np.asarray(np.cumsum(terms, -1, out=terms)[..., -1], np.float64)


@np.errstate(all="ignore")
def _sampled(operation: Operation, x: Array) -> Array:
    """What TIM-VX makes of float32 values, where that is not the ideal result rounded once."""
    match operation:
        case activations.Erf():
            return _erf_series(x)
        case activations.Gelu(approximate="none"):
            return np.asarray(x / 2 * (1 + _erf_series(x / np.float32(np.sqrt(2)))))
        case activations.Gelu():
            inner = np.float32(np.sqrt(2 / np.pi)) * (x + np.float32(0.044715) * x * x * x)
            return np.asarray(x * _float32((1 + np.tanh(inner, dtype=np.float64)) / 2))
        case activations.Mish():
            softplus = _float32(np.log(_one_plus_exp(x), dtype=np.float64))
            return np.asarray(x * np.tanh(softplus, dtype=np.float64))
        case activations.Elu(alpha=alpha):
            return np.where(x < 0, _float32(np.exp(x, dtype=np.float64)) * np.float32(alpha) - np.float32(alpha), x)
    return np.asarray(operation.evaluate(x))


def _erf_series(x: Array) -> Array:
    """TIM-VX's error function: a Maclaurin series in float32, up to the first term of 1e-5 or less, and ±1 from ±3."""
    inner = np.where(abs(x) < 3, x, np.float32(0))
    total, term, power, factorial, n = np.zeros_like(x), inner, inner, np.float32(1), 0
    while (wanted := abs(term) > 1e-5).any():
        total += term * wanted
        n += 1
        factorial *= np.float32(-n)
        power = power * (inner * inner) * wanted
        term = np.float32(1) / factorial * power / np.float32(2 * n + 1)
    return np.where(abs(x) < 3, total * np.float32(2 / np.sqrt(np.pi)), np.sign(x))


def _one_plus_exp(x: Array) -> Array:
    """Each step rounds to float32. NumPy's own float32 exponential depends on the processor."""
    return np.asarray(1 + _float32(np.exp(np.minimum(x, 80), dtype=np.float64)))


def _tanh(x: Array) -> Array:
    """The simulator's C library's tanhf. Its last bit is often not the ideal one, and now and then decides a code."""
    large = abs(x) >= 1
    t = _expm1(_float32(np.where(large, 2, -2) * np.minimum(abs(x), 22)))
    return np.asarray(np.copysign(np.where(large, 1 - 2 / (t + 2), t / (t + 2)), x))


def _expm1(x: Array) -> Array:
    """exp(x) - 1 with the roundings of fdlibm's method: x = k ln 2 + r, and a rational function gives exp(r)."""
    k = np.trunc(x * np.float32(1 / np.log(2)) + np.copysign(np.float32(0.5), x))
    head, tail = x - k * LN2_HEAD, k * LN2_TAIL
    r = head - tail
    lost, half_square = head - r - tail, r * r / 2
    series = np.polyval(EXPM1_SERIES, half_square)
    t = 3 - series * r / 2
    ratio = half_square * ((series - t) / (6 - r * t))
    reduced = r - (r * (ratio - lost) - lost - half_square)
    power = np.ldexp(np.float32(1), k.astype(int))
    return np.asarray(np.where(k < -1, (1 + reduced) * power - 1, (1 - 1 / power + reduced) * power))


# How the driver computes a function of float32, where that is not its ideal value rounded once.
DRIVER_FUNCTIONS: dict[type[Operation], Function] = {
    activations.Sigmoid: lambda x: 1 / _one_plus_exp(-x),
    activations.Tanh: _tanh,
    activations.HardSwish: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    activations.Swish: lambda x: x / _one_plus_exp(-x),
}


def _tabulated(function: Function, x: Tensor, y: Tensor, *, odd: bool = False) -> Array:
    """Return the codes from a table of real numbers: the input's scale is in it, and the output's comes after it."""
    reals = _interpolate(lambda knots: function(knots * _scale(x)), _steps(x), odd=odd)
    return _output(reals, np.float32(1) / _scale(y), y)


def _interpolate(function: Function, steps: Array, *, odd: bool = False) -> Array:
    """Return what the engine reads at `steps` from a table of `function`, which takes float32.

    A float's leading bits index the table, so there are 16 knots from each power of two to the next. The table of an
    `odd` function has no negative half, and 32. The engine weighs the two entries around a step separately.
    """

    def entries(knots: Array) -> Array:  # the driver rounds their ties away from zero
        values = _float32(function(_float32(knots))).astype(np.float64)
        rounded = _round(np.minimum(abs(values), LARGEST_ENTRY), lambda value: np.floor(value + 0.5))
        return np.where(abs(values) < SMALLEST_ENTRY, 0, np.copysign(rounded, values))

    width = np.ldexp(np.copysign(1, steps), np.frexp(steps)[1] - (6 if odd else 5))
    fraction = steps / width % 1
    inner = steps - fraction * width
    return _round(_round(entries(inner) * (1 - fraction)) + _round(entries(inner + width) * fraction))


def _output(values: Array, multiplier: np.float32, y: Tensor) -> Array:
    """Scale `values` and round them to codes."""
    scaled = _round(values * _round(np.array(multiplier, np.float64)))
    return stored(_round(scaled + (y.zero_point + offset(y))), y)


def _round(values: Array, to_integer: Function = np.rint) -> Array:
    """Round to the engine's precision, by default with ties to even."""
    mantissas, exponents = np.frexp(values)
    return np.asarray(np.ldexp(to_integer(np.ldexp(mantissas, SIGNIFICANT_BITS)), exponents - SIGNIFICANT_BITS))


def _steps(x: Tensor) -> Array:
    """Return each code's distance from the zero point."""
    return np.arange(2.0**x.bits) + (np.iinfo(x.dtype).min - x.zero_point)


def _scale(tensor: Tensor) -> np.float32:
    return np.float32(tensor.scale)


def _float32(values: Array) -> Array:
    return np.asarray(values, np.float32)
