"""An operator's tensors and settings, checked. Each function raises UnsupportedError with the reason."""

import math

import tflite

from npuseal.frontends.tflite.builder import UnsupportedError, is_quantised
from npuseal.frontends.tflite.model import Operator, Tensor
from npuseal.frontends.tflite.reader import enum_name

WEIGHTED = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "TRANSPOSE_CONV"}


def input_of(op: Operator, index: int) -> Tensor:
    if index >= len(op.inputs) or (tensor := op.inputs[index]) is None:
        raise UnsupportedError(f"its input {index} is missing")
    return tensor


def operands_of(op: Operator, *indices: int, outputs: int = 1) -> list[Tensor]:
    """These inputs and then the outputs, which have one type. Only int8 weights may serve another."""
    if len(op.outputs) != outputs:
        raise UnsupportedError(f"expected {outputs} output, found {len(op.outputs)}")
    tensors = [*(input_of(op, index) for index in indices), *op.outputs]
    weights = op.inputs[1] if op.kind in WEIGHTED else None
    is_mixed = weights and is_quantised(weights) and weights.dtype == "int8" and op.outputs[0].dtype != "uint8"
    alike = [each for each in tensors if not (is_mixed and each is weights)]  # as in dynamic-range and 16x8 models
    if len({(is_quantised(each), each.dtype) for each in alike}) > 1:
        raise UnsupportedError(f"expected one type, found {' and '.join(sorted({each.dtype for each in alike}))}")
    if any(len(each.scales) > 1 and is_quantised(each) for each in tensors if each is not weights):
        raise UnsupportedError("only weights can have a scale for each channel")
    return tensors


def unscaled(op: Operator, index: int = 0, outputs: int = 1) -> list[Tensor]:
    """The operands of an operator that LiteRT runs on the codes, whatever their scales say."""
    x, *results = operands_of(op, index, outputs=outputs)
    for y in results if is_quantised(x) else ():
        if x.zero_points != y.zero_points or not math.isclose(x.scales[0], y.scales[0], rel_tol=1e-5):
            raise UnsupportedError("its input and output must have the same scale and zero point")
    return [x, *results]


def integers_of(op: Operator, index: int, what: str, count: int | None = None) -> list[int]:
    data = input_of(op, index).data
    if data is None or data.dtype.kind != "i":
        raise UnsupportedError(f"its {what} must be constant integers")
    if count is not None and data.size != count:
        raise UnsupportedError(f"expected {count} numbers for its {what}, found {data.size}")
    return list(data.ravel().tolist())


def activation_of(op: Operator) -> str:
    return enum_name(tflite.ActivationFunctionType, op.options.fused_activation_function)


def require_rank(rank: int, *tensors: Tensor) -> None:
    for tensor in tensors:
        if len(tensor.shape) != rank:
            raise UnsupportedError(f"expected a tensor with {rank} axes, found {len(tensor.shape)}")


def axis_of(axis: int, tensor: Tensor) -> int:
    if not -len(tensor.shape) <= axis < len(tensor.shape):
        raise UnsupportedError(f"a tensor with {len(tensor.shape)} axes has no axis {axis}")
    return axis % len(tensor.shape)
