"""Matrix products, and the recurrent cell that is made of them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from npuseal.backend.plan import Kernel, Plan
from npuseal.graph.definition import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.activations import sigmoid
from npuseal.graph.ops.base import RESHAPE, Flag, Operation, require_one_type, require_shape, require_weights, reshape

FULLY_CONNECTED = Kernel("FullyConnected", "fullyconnected.h", ("uint32_t = 0u", "uint32_t"))


def _matrix(tensor: Tensor) -> tuple[int, int]:
    if len(tensor.shape) != 2:
        raise FieldError(
            "inputs", f"{tensor.name!r}: expected two axes, found {list(tensor.shape)}", "Reshape it first."
        )
    return tensor.shape[0], tensor.shape[1]


class Gemm(Operation):
    """A fully connected layer: A [N, K] times the constant B, plus C [M]. B may be per-channel int8."""

    takes = "A, B and optionally C"
    arity = range(2, 4)
    kernels = (FULLY_CONNECTED,)
    transB: Flag = 0  # noqa: N815 - ONNX's name
    transA: Literal[0] = 0  # noqa: N815
    alpha: Literal[1] = 1
    beta: Literal[1] = 1

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        (rows, depth), columns = _matrix(inputs[0]), _matrix(inputs[1])[not self.transB]
        require_shape(inputs[1], (columns, depth) if self.transB else (depth, columns))
        for bias in inputs[2:]:
            require_shape(bias, (columns,))
        return rows, columns

    def check_types(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        require_one_type([inputs[0], output])
        require_weights(inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None, channel_axis=1 - self.transB)

    def cost(self, inputs: Sequence[Tensor], output: Tensor) -> int:
        return output.size * inputs[0].shape[1]

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] @ (inputs[1].T if self.transB else inputs[1]) + sum(inputs[2:]))

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        weights = inputs[1] if self.transB else plan.transposed(inputs[1])
        plan.add(self.kernels[0], [inputs[0], weights, *inputs[2:]], [output], output.shape[1])


class MatMul(Operation):
    """A [..., N, K] times B, which is [K, M] or has A's leading axes. A constant B [K, M] may be per-channel int8."""

    takes = "A, B"
    arity = range(2, 3)
    kernels = (Kernel("Matmul", "matmul.h", ("bool = false",) * 4), FULLY_CONNECTED, RESHAPE)

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        a, b = inputs
        if not 2 <= len(a.shape) <= 4:
            raise FieldError(
                "inputs", f"{a.name!r}: expected two to four axes, found {list(a.shape)}", "Reshape it first."
            )
        require_shape(b, (*(a.shape[:-2] if len(b.shape) > 2 else ()), a.shape[-1], b.shape[-1]))
        return (*a.shape[:-1], b.shape[-1])

    def cost(self, inputs: Sequence[Tensor], output: Tensor) -> int:
        return 100 * output.size * inputs[0].shape[-1]  # a shader, which is that much slower to simulate

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] @ inputs[1])

    def check_types(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        if inputs[1].is_constant and len(inputs[1].shape) == 2:
            require_one_type([inputs[0], output])
            require_weights(inputs[0], inputs[1], None, channel_axis=1)
        else:
            require_one_type([*inputs, output])

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        a, b = inputs
        result = output
        if len(a.shape) > len(b.shape):  # the vendor's compiler crashes on this broadcast
            a, result = (plan.temporary(t, (t.size // t.shape[-1], t.shape[-1])) for t in (a, output))
            reshape(plan, inputs[0], a)
        if b.is_constant and len(b.shape) == 2:
            plan.add(FULLY_CONNECTED, [a, plan.transposed(b)], [result], b.shape[1])
        else:
            plan.add(self.kernels[0], [a, b], [result])
        if result is not output:
            reshape(plan, result, output)


class GRUCell(Operation):
    """One step of ONNX's GRU: X [N, I] and the state H [N, U] give the new state.

    W is [3U, I], R is [3U, U], and their biases Wb and Rb are [3U], with the gates in the order z, r, h.
    `linear_before_reset` must be 1, as it is in PyTorch and Keras.
    """

    takes = "X, H, W, R, Wb, Rb"
    arity = range(6, 7)
    kernels = (
        Kernel(
            "GRUCell",
            "grucell.h",
            (
                "uint32_t",
                "GRUCell::ActivationType = GRUCell::kTANH",
                "GRUCell::ActivationType = GRUCell::kSIGMOID",
                "bool",
            ),
        ),
    )
    linear_before_reset: Flag = 0

    def shape(self, inputs: Sequence[Tensor]) -> Shape:
        if not self.linear_before_reset:
            hint = "Use weights that were trained with the reset gate after the product, and set it to 1."
            raise FieldError("attributes.linear_before_reset", "the vendor compiles 0 to wrong values", hint)
        (rows, features), units = _matrix(inputs[0]), _matrix(inputs[1])[1]
        shapes = [(rows, units), (3 * units, features), (3 * units, units), (3 * units,), (3 * units,)]
        for tensor, expected in zip(inputs[1:], shapes, strict=True):
            require_shape(tensor, expected)
        return rows, units

    def check_types(self, inputs: Sequence[Tensor], output: Tensor) -> None:
        require_one_type([*inputs[:2], output])
        require_weights(inputs[0], inputs[2], inputs[4], channel_axis=None)
        require_weights(inputs[1], inputs[3], inputs[5], channel_axis=None)

    def cost(self, inputs: Sequence[Tensor], output: Tensor) -> int:
        return output.shape[0] * (inputs[2].size + inputs[3].size)

    def evaluate(self, *inputs: Array) -> Array:
        x, state, weights, recurrent, bias, recurrent_bias = inputs
        x_z, x_r, x_h = np.split(x @ weights.T + bias, 3, axis=1)
        h_z, h_r, h_h = np.split(state @ recurrent.T + recurrent_bias, 3, axis=1)
        update, reset = sigmoid(x_z + h_z), sigmoid(x_r + h_r)
        return np.asarray((1 - update) * np.tanh(x_h + reset * h_h) + update * state)

    def lower(self, plan: Plan, inputs: Sequence[Tensor], output: Tensor) -> None:
        gates = [
            each.model_copy(
                update={
                    "shape": (each.shape[0] // 3, *each.shape[1:]),
                    "offset": (each.offset or 0) + gate * each.nbytes // 3,
                }
            )
            for each in inputs[2:]
            for gate in range(3)
        ]
        # The vendor's cell writes the same values twice: as its output, and as its state.
        outputs = [output, plan.temporary(output, output.shape)]
        plan.add(self.kernels[0], [*inputs[:2], *gates], outputs, output.shape[1], self.linear_before_reset)
