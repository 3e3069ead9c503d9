"""The operators that find, compute and use indices. A graph holds few of them, but a hybrid session runs them all."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from npuseal.frontends.tflite.builder import Builder, UnsupportedError, is_quantised
from npuseal.frontends.tflite.model import Operator, Tensor
from npuseal.frontends.tflite.operands import activation_of, axis_of, input_of, integers_of, operands_of, unscaled
from npuseal.frontends.tflite.operators import OPERATORS, unary

Translation = Callable[[Builder, Operator], None]
INTEGERS = {"int32", "int64"}
NUMBERS = {*INTEGERS, "bool", "float32", "int16", "int8", "uint8"}
# Their ONNX operations take integers as they take floats.
ALSO_ON_INTEGERS = (
    *("ABS", "ADD", "MAXIMUM", "MINIMUM", "MUL", "NEG", "SUB"),
    *("CONCATENATION", "EXPAND_DIMS", "PACK", "RESHAPE", "SLICE", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE"),
    *("TILE", "TRANSPOSE", "UNPACK"),
)


def _raw(tensor: Tensor) -> Tensor:
    """The Builder puts no Q or DQ on what it takes for floats, so a node gets the numbers as they are stored."""
    if tensor.unreadable or 0 in tensor.shape or tensor.dtype not in NUMBERS:
        raise UnsupportedError(
            f"{tensor.unreadable or ('empty' if 0 in tensor.shape else tensor.dtype)} tensors are not supported"
        )
    return replace(tensor, dtype="float32", scales=(), zero_points=())


def _gives_integers(op: Operator) -> bool:
    return op.outputs[0].dtype in INTEGERS and not op.outputs[0].scales


def _cast(builder: Builder, name: str, result: str, dtype: str, label: str = "") -> str:
    builder.node("Cast", [name], [result], label, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return result


def or_on_integers(translation: Translation, builder: Builder, op: Operator) -> None:
    if _gives_integers(op):
        if activation_of(op) != "NONE":
            raise UnsupportedError("a fused activation is not supported on integers")
        if any(each and each.dtype not in INTEGERS for each in op.inputs):
            raise UnsupportedError("expected integers, as it gives them")
        op = replace(op, inputs=tuple(x and _raw(x) for x in op.inputs), outputs=tuple(map(_raw, op.outputs)))
    translation(builder, op)


def cast(builder: Builder, op: Operator) -> None:
    """LiteRT converts the codes, whatever their scales say."""
    x, y = _raw(input_of(op, 0)), _raw(op.outputs[0])
    if x.shape != y.shape or len(op.outputs) != 1:
        raise UnsupportedError("expected one output, with the shape of its input")
    _cast(builder, x.name, y.name, op.outputs[0].dtype, builder.label)


def extreme_place(op_type: str, builder: Builder, op: Operator) -> None:
    x, y = input_of(op, 0), op.outputs[0]
    if not _gives_integers(op):
        raise UnsupportedError(f"expected an int32 or int64 output, found {y.dtype}")
    axis = axis_of(integers_of(op, 1, "axis", 1)[0], x)
    places = _raw(y) if y.dtype == "int64" else builder.like(_raw(y), "/int64", y.shape)
    builder.apply(op_type, [x if is_quantised(x) else _raw(x)], [places], axis=axis, keepdims=0)
    if y.dtype != "int64":
        _cast(builder, places.name, y.name, y.dtype)


def floor_division(builder: Builder, op: Operator) -> None:
    """FLOOR_DIV and FLOOR_MOD. On integers ONNX's Div rounds towards zero, but its Mod has the divisor's sign."""
    a, b, y = operands_of(op, 0, 1)
    rest = y if op.kind == "FLOOR_MOD" else builder.like(y, "/rest", y.shape)
    builder.apply("Mod", [a, b], [rest], is_main=rest is y)
    if rest is not y:
        builder.apply("Sub", [a, rest], [whole := builder.like(y, "/whole", y.shape)], is_main=False)
        builder.apply("Div", [whole, b], [y])


def floor_operator(builder: Builder, op: Operator) -> None:
    if _gives_integers(op):
        or_on_integers(floor_division, builder, op)
        return
    a, b, y = operands_of(op, 0, 1)
    if is_quantised(y) or op.kind == "FLOOR_MOD":
        raise UnsupportedError(f"it is not supported on {y.dtype}")
    builder.apply("Div", [a, b], [quotient := builder.like(y, "/quotient", y.shape)], is_main=False)
    builder.apply("Floor", [quotient], [y])


def gather(builder: Builder, op: Operator) -> None:
    """GATHER_ND, and a GATHER of integers or at computed places. They move the codes as they are."""
    (x, indices), y = (input_of(op, index) for index in (0, 1)), op.outputs[0]
    if op.kind == "GATHER" and indices.data is not None and not _gives_integers(op):
        OPERATORS["GATHER"](builder, op)
        return
    if not _gives_integers(op):
        unscaled(op)
    if indices.dtype not in INTEGERS or op.options.batch_dims or x.dtype != y.dtype:
        raise UnsupportedError("expected int32 or int64 indices with no batch, and a result of its input's type")
    wide = builder.names(f"{builder.label}/indices")
    builder.node("Cast", [_raw(indices).name], [wide], to=TensorProto.INT64)
    if op.kind == "GATHER":
        builder.node("Gather", [_raw(x).name, wide], [y.name], builder.label, axis=axis_of(op.options.axis, x))
    else:
        builder.node("GatherND", [_raw(x).name, wide], [y.name], builder.label)


INDEX_OPERATORS: dict[str, Translation] = {
    **{kind: partial(or_on_integers, OPERATORS[kind]) for kind in ALSO_ON_INTEGERS},
    **{op.upper(): partial(unary, op) for op in ("Ceil", "Floor", "Round")},
    "ARG_MAX": partial(extreme_place, "ArgMax"),
    "ARG_MIN": partial(extreme_place, "ArgMin"),
    "CAST": cast,
    "FLOOR_DIV": floor_operator,
    "FLOOR_MOD": floor_operator,
    "GATHER": gather,
    "GATHER_ND": gather,
}
