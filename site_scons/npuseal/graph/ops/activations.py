"""Functions of one tensor that keep its shape."""

import math
from typing import Literal

import numpy as np

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Range, Shape, Tensor
from npuseal.graph.ops.base import (
    FLOAT32_MAX,
    AlongAxis,
    Integer,
    Operation,
    Real,
    checked_axis,
    finite,
    require_one_type,
)


class Activation(Operation):
    is_elementwise = True


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


class Erf(Activation):
    """The error function."""

    def useful_range(self, margin: float) -> Range:
        return -math.sqrt(-math.log(margin)), math.sqrt(-math.log(margin))

    def evaluate(self, x: Array) -> Array:
        values, indices = np.unique(x, return_inverse=True)
        return np.array([math.erf(value) for value in values])[indices].reshape(x.shape)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    converts_width = True

    def useful_range(self, margin: float) -> Range:
        return math.log(margin), -math.log(margin)

    def evaluate(self, x: Array) -> Array:
        return sigmoid(x)


class Tanh(Activation):
    """The hyperbolic tangent."""

    converts_width = True

    def useful_range(self, margin: float) -> Range:
        return math.log(margin) / 2, -math.log(margin) / 2

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))


class Relu(Activation):
    """max(x, 0)."""

    commutes_with_scale = is_clamp = is_fusable = True

    def useful_range(self, _: float) -> Range:
        return 0, math.inf

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.maximum(x, 0))


class LeakyRelu(Activation):
    """x, or alpha times x where x is negative."""

    commutes_with_scale = True
    alpha: Real = float(np.float32(0.01))

    def evaluate(self, x: Array) -> Array:
        return np.where(x < 0, x * self.alpha, x)


class Clip(Activation):
    """x held between two real numbers, which are attributes."""

    is_clamp = True
    min: Real = -FLOAT32_MAX
    max: Real = FLOAT32_MAX

    def shape(self, x: Tensor) -> Shape:
        if self.min > self.max:
            raise FieldError("attributes.min", f"expected at most max ({self.max}), found {self.min}")
        return x.shape

    def useful_range(self, _: float) -> Range:
        return self.min, self.max

    def evaluate(self, x: Array) -> Array:
        return np.clip(x, self.min, self.max)


class Abs(Activation):
    """|x|."""

    commutes_with_scale = True

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.abs(x))


class Neg(Activation):
    """-x."""

    commutes_with_scale = True

    def evaluate(self, x: Array) -> Array:
        return np.asarray(-x)


class Exp(Activation):
    """e to the power x."""

    def evaluate(self, x: Array) -> Array:
        return finite(np.exp(x))


class Log(Activation):
    """The natural logarithm. It is defined where x is positive."""

    def is_defined(self, x: Array) -> Array:
        return x > 0

    def evaluate(self, x: Array) -> Array:
        return finite(np.log(x, out=np.full(x.shape, -np.inf, x.dtype), where=x > 0))


class Sqrt(Activation):
    """The square root. It is not defined where x is negative."""

    def is_defined(self, x: Array) -> Array:
        return x >= 0

    def evaluate(self, x: Array) -> Array:
        return finite(np.sqrt(x))


class Elu(Activation):
    """x, or alpha times (exp(x) - 1) where x is negative."""

    alpha: Real = 1.0

    def evaluate(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(np.minimum(x, 0)), x)


class HardSigmoid(Activation):
    """alpha times x, plus beta, held between 0 and 1."""

    alpha: Real = float(np.float32(0.2))
    beta: Real = 0.5

    def useful_range(self, margin: float) -> Range:
        low, high = sorted((-self.beta / self.alpha, (1 - self.beta) / self.alpha)) if self.alpha else (0, 0)
        return (low, high) if low < high else super().useful_range(margin)

    def evaluate(self, x: Array) -> Array:
        return np.clip(self.alpha * x + self.beta, 0, 1)


class HardSwish(Activation):
    """x times (x / 6 + 0.5, held between 0 and 1)."""

    converts_width = True

    def useful_range(self, _: float) -> Range:
        return -3, math.inf

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x * np.clip(x / 6 + 0.5, 0, 1))


class Swish(Activation):
    """x times the sigmoid of x, which is also called SiLU."""

    converts_width = True

    def useful_range(self, margin: float) -> Range:
        return 1.3 * math.log(margin), math.inf

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x * sigmoid(x))


class Softplus(Activation):
    """log(1 + exp(x))."""

    def useful_range(self, margin: float) -> Range:
        return math.log(margin), math.inf

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.logaddexp(0, x))


class Mish(Activation):
    """x times the hyperbolic tangent of its Softplus."""

    def useful_range(self, margin: float) -> Range:
        return 1.3 * math.log(margin), math.inf

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x * np.tanh(np.logaddexp(0, x)))


class Gelu(Activation):
    """x times the normal distribution's share below x. `approximate` is `none` or `tanh`."""

    approximate: Literal["none", "tanh"] = "none"

    def evaluate(self, x: Array) -> Array:
        if self.approximate == "tanh":
            return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        return np.asarray(x / 2 * (1 + Erf().evaluate(x / math.sqrt(2))))


class Requantize(Activation):
    """The same real numbers in another encoding. It may change the type, such as from uint8 to int8 or int16."""

    is_data_movement = True
    is_fusable = True

    def check_types(self, output: Tensor, x: Tensor) -> None:
        require_one_type([x])
        require_one_type([output])

    def evaluate(self, x: Array) -> Array:
        return x


class Softmax(AlongAxis):
    """Along one axis, as from ONNX opset 13."""

    axis: Integer = -1

    def shape(self, x: Tensor) -> Shape:
        checked_axis(self.axis, x.shape)
        return x.shape

    def evaluate(self, x: Array) -> Array:
        powers = np.exp(x - x.max(self.axis, keepdims=True))
        return np.asarray(powers / powers.sum(self.axis, keepdims=True))
