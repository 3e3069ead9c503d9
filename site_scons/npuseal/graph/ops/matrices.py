"""Matrix products, and the recurrent cell that is made of them."""

from typing import Literal

import numpy as np

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.activations import sigmoid
from npuseal.graph.ops.base import Flag, Operation, Weighted, require_one_type, require_shape, require_weights


def _matrix(tensor: Tensor) -> tuple[int, int]:
    if len(tensor.shape) != 2:
        raise FieldError(
            "inputs", f"{tensor.name!r}: expected two axes, found {list(tensor.shape)}", "Reshape it first."
        )
    return tensor.shape[0], tensor.shape[1]


def _affine(x: Array, weights: Array, bias: Array | None) -> Array:
    return np.asarray(x @ weights.T + (0 if bias is None else bias))


class Gemm(Weighted):
    """A fully connected layer: A [N, K] times the constant B, plus C [M]. B may be per-channel int8."""

    takes = "A, B and optionally C"
    transB: Flag = 0  # noqa: N815 - ONNX's name
    transA: Literal[0] = 0  # noqa: N815
    alpha: Literal[1] = 1
    beta: Literal[1] = 1

    def shape(self, a: Tensor, b: Tensor, c: Tensor | None = None) -> Shape:
        (rows, depth), columns = _matrix(a), _matrix(b)[not self.transB]
        require_shape(b, (columns, depth) if self.transB else (depth, columns))
        require_shape(c, (columns,))
        return rows, columns

    def check_types(self, output: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None) -> None:
        require_one_type([a, output])
        require_weights(a, b, c, channel_axis=1 - self.transB)

    def cost(self, output: Tensor, a: Tensor, *_: Tensor | None) -> int:
        return output.size * a.shape[1]

    def evaluate(self, a: Array, b: Array, c: Array | None = None) -> Array:
        return _affine(a, b if self.transB else b.T, c)


class MatMul(Operation):
    """A [..., N, K] times B, which is [K, M] or has A's leading axes. A constant B [K, M] may be per-channel int8."""

    takes = "A, B"
    arity = range(2, 3)

    def shape(self, a: Tensor, b: Tensor) -> Shape:
        if not 2 <= len(a.shape) <= 4:
            raise FieldError(
                "inputs", f"{a.name!r}: expected two to four axes, found {list(a.shape)}", "Reshape it first."
            )
        require_shape(b, (*(a.shape[:-2] if len(b.shape) > 2 else ()), a.shape[-1], b.shape[-1]))
        return (*a.shape[:-1], b.shape[-1])

    def check_types(self, output: Tensor, a: Tensor, b: Tensor) -> None:
        if b.is_constant and len(b.shape) == 2:
            require_one_type([a, output])
            require_weights(a, b, None, channel_axis=1)
        else:
            require_one_type([a, b, output])

    def cost(self, output: Tensor, a: Tensor, _: Tensor) -> int:
        return 100 * output.size * a.shape[-1]  # a shader, which is that much slower to simulate

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)


class GRUCell(Operation):
    """One step of ONNX's GRU: X [N, I] and the state H [N, U] give the new state.

    W is [3U, I], R is [3U, U], and their biases Wb and Rb are [3U], with the gates in the order z, r, h.
    `linear_before_reset` must be 1, as it is in PyTorch and Keras.
    """

    takes = "X, H, W, R, and optionally Wb and Rb"
    arity = range(4, 7)
    has_int16 = False
    linear_before_reset: Flag = 0

    def shape(self, x: Tensor, h: Tensor, w: Tensor, r: Tensor, *biases: Tensor | None) -> Shape:
        if not self.linear_before_reset:
            hint = "Use weights that were trained with the reset gate after the product, and set it to 1."
            raise FieldError("attributes.linear_before_reset", "the vendor compiles 0 to wrong values", hint)
        (rows, features), units = _matrix(x), _matrix(h)[1]
        require_shape(h, (rows, units))
        require_shape(w, (3 * units, features))
        require_shape(r, (3 * units, units))
        for bias in biases:
            require_shape(bias, (3 * units,))
        return rows, units

    def check_types(
        self,
        output: Tensor,
        x: Tensor,
        h: Tensor,
        w: Tensor,
        r: Tensor,
        wb: Tensor | None = None,
        rb: Tensor | None = None,
    ) -> None:
        require_one_type([x, h, output])
        require_weights(x, w, wb, channel_axis=None)
        require_weights(h, r, rb, channel_axis=None)

    def cost(self, output: Tensor, x: Tensor, h: Tensor, *_: Tensor | None) -> int:
        return 3 * output.size * (x.shape[1] + h.shape[1])

    def evaluate(
        self, x: Array, h: Array, w: Array, r: Array, wb: Array | None = None, rb: Array | None = None
    ) -> Array:
        x_z, x_r, x_h = np.split(_affine(x, w, wb), 3, axis=1)
        h_z, h_r, h_h = np.split(_affine(h, r, rb), 3, axis=1)
        update, reset = sigmoid(x_z + h_z), sigmoid(x_r + h_r)
        return np.asarray((1 - update) * np.tanh(x_h + reset * h_h) + update * h)
