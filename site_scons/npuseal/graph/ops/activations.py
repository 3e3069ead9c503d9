"""Functions of one tensor that keep its shape."""

import math

import numpy as np

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import FLOAT32_MAX, AlongAxis, Integer, Operation, Real, checked_axis, require_one_type


class Activation(Operation):
    is_elementwise = True


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


class Erf(Activation):
    """The error function."""

    def evaluate(self, x: Array) -> Array:
        values, places = np.unique(x, return_inverse=True)
        return np.array([math.erf(value) for value in values])[places].reshape(x.shape)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    def evaluate(self, x: Array) -> Array:
        return sigmoid(x)


class Tanh(Activation):
    """The hyperbolic tangent."""

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))


class Relu(Activation):
    """max(x, 0)."""

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.maximum(x, 0))


class LeakyRelu(Activation):
    """x, or alpha times x where x is negative."""

    alpha: Real = float(np.float32(0.01))

    def evaluate(self, x: Array) -> Array:
        return np.where(x < 0, x * self.alpha, x)


class Clip(Activation):
    """x held between two real numbers, which are attributes."""

    min: Real = -FLOAT32_MAX
    max: Real = FLOAT32_MAX

    def shape(self, x: Tensor) -> Shape:
        if self.min > self.max:
            raise FieldError("attributes.min", f"expected at most max ({self.max}), found {self.min}")
        return x.shape

    def evaluate(self, x: Array) -> Array:
        return np.clip(x, self.min, self.max)


class Requantize(Activation):
    """The same real numbers in another encoding. It alone may change the type, such as from uint8 to int8."""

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
