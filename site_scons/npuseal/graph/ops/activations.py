"""Functions of one tensor that keep its shape."""

import math
from collections.abc import Sequence

import numpy as np

from npuseal.backend.plan import Kernel, Plan, vendor_axis
from npuseal.graph.definition import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import FLOAT32_MAX, Integer, Operation, Real, checked_axis


class Activation(Operation):
    is_elementwise = True


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


class Erf(Activation):
    """The error function."""

    kernels = (Kernel("Erf", "erf.h"),)

    def evaluate(self, *inputs: Array) -> Array:
        values, places = np.unique(inputs[0], return_inverse=True)
        return np.array([math.erf(value) for value in values])[places].reshape(inputs[0].shape)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    kernels = (Kernel("Sigmoid", "activations.h"),)

    def evaluate(self, *inputs: Array) -> Array:
        return sigmoid(inputs[0])


class Tanh(Activation):
    """The hyperbolic tangent."""

    kernels = (Kernel("Tanh", "activations.h"),)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(np.tanh(inputs[0]))


class Relu(Activation):
    """max(x, 0)."""

    kernels = (Kernel("Relu", "activations.h"),)

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(np.maximum(inputs[0], 0))


class LeakyRelu(Activation):
    """x, or alpha times x where x is negative."""

    kernels = (Kernel("LeakyRelu", "activations.h", ("float",)),)
    alpha: Real = float(np.float32(0.01))

    def evaluate(self, *inputs: Array) -> Array:
        return np.where(inputs[0] < 0, inputs[0] * self.alpha, inputs[0])

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        plan.add(self.kernels[0], inputs, [output], self.alpha)


class Clip(Activation):
    """x held between two real numbers, which are attributes."""

    kernels = (Kernel("Clip", "clip.h", ("float", "float")),)
    min: Real = -FLOAT32_MAX
    max: Real = FLOAT32_MAX

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        if self.min > self.max:
            raise FieldError("attributes.min", f"expected at most max ({self.max}), found {self.min}")
        return inputs[0].shape

    def evaluate(self, *inputs: Array) -> Array:
        return np.clip(inputs[0], self.min, self.max)

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        plan.add(self.kernels[0], inputs, [output], self.min, self.max)


class Softmax(Operation):
    """Along one axis, as from ONNX opset 13."""

    kernels = (Kernel("Softmax", "softmax.h", ("float = 1.0f", "int32_t")),)
    axis: Integer = -1

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        checked_axis(self.axis, inputs[0].shape)
        return inputs[0].shape

    def evaluate(self, *inputs: Array) -> Array:
        powers = np.exp(inputs[0] - inputs[0].max(self.axis, keepdims=True))
        return np.asarray(powers / powers.sum(self.axis, keepdims=True))

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        plan.add(self.kernels[0], inputs, [output], vendor_axis(self.axis, len(output.shape)))
