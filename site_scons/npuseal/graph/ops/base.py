"""What the definition of an operation gives, and the rules that several of them share."""

import math
import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, Field

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Range, Shape, Tensor
from npuseal.schema import Model

ACTIVATION_TYPES = ("uint8", "int8", "int16", "float16")
FLOAT32_MAX = float(np.finfo(np.float32).max)

Integer = Annotated[int, Field(strict=True, ge=-(2**53) + 1, le=2**53 - 1)]
Count = Annotated[int, Field(strict=True, ge=1, le=0xFFFF)]
Flag = Annotated[int, Field(ge=0, le=1)]
Real = Annotated[
    float, Field(strict=True, ge=-FLOAT32_MAX, le=FLOAT32_MAX), AfterValidator(lambda x: float(np.float32(x)))
]


# ruff: noqa: ANN401 - each operation names its own inputs
class Operation(Model):
    """The fields are the node's attributes, and the docstring is its row in docs/operations.md.

    The methods take the node's inputs by position, with None for one that is left out. The class variables are its
    traits, by which the passes, the quantiser and the chip's reference know it.

    Attributes:
        takes: Its inputs, for people.
        arity: How many it takes. Those after the least number are optional.
        is_elementwise: Each output element depends only on the inputs' elements at its own index.
        is_data_movement: Each output element is one of the inputs' elements, or padding.
        commutes_with_scale: Multiplying a channel of the first input by a positive number does the same to the result.
        keeps_range: Its results lie within the range of its inputs, and zero.
        is_clamp: It changes no value inside its `useful_range`, and gives that range's limits for the others.
        is_fusable: The NN and TP engines can apply it to a result on its way out, with no second rounding.
        has_int16: The vendor computes it rightly in 16 bits.
        converts_width: It may take 8 bits and give 16, or the reverse, which every chip gets right.
        has_weights: Its second input holds constant weights, and its third any bias.
        first_bias: From this index on, its inputs are constants that keep 32 bits.

    """

    takes: ClassVar[str] = "X"
    arity: ClassVar[range] = range(1, 2)
    is_elementwise: ClassVar[bool] = False
    is_data_movement: ClassVar[bool] = False
    commutes_with_scale: ClassVar[bool] = False
    keeps_range: ClassVar[bool] = False
    is_clamp: ClassVar[bool] = False
    is_fusable: ClassVar[bool] = False
    has_int16: ClassVar[bool] = True
    converts_width: ClassVar[bool] = False
    has_weights: ClassVar[bool] = False
    first_bias: ClassVar[int] = sys.maxsize

    @abstractmethod
    def evaluate(self, *inputs: Any, **_: Any) -> Array | list[Array]:
        """The ideal result: real numbers in, real numbers out, in float64. A list, for several outputs."""

    def shape(self, *inputs: Any, **_: Any) -> Shape | list[Shape]:
        """Of the result. Raises FieldError if the inputs' shapes do not fit."""
        first: Tensor = inputs[0]
        return first.shape

    def check_types(self, *tensors: Any, **_: Any) -> None:
        """Takes one output, then the inputs. Raises FieldError."""
        y, x = tensors[:2]
        for alike in ([x], [y]) if self.converts(x, y) else ([*tensors[1:], y],):
            require_one_type(alike)

    def converts(self, x: Tensor, y: Tensor) -> bool:
        """Whether it changes the width by itself. A single value goes to a shader, which cannot."""
        return self.converts_width and x.size > 1 and x.bits != y.bits and not (x.is_float or y.is_float)

    def cost(self, *tensors: Any, **_: Any) -> int:
        """Takes the first output, then the inputs. Roughly how many multiplications one frame needs."""
        return int(max(tensors[0].size, tensors[1].size))

    def is_defined(self, *inputs: Any, **_: Any) -> Array | bool:  # noqa: ARG002
        """Takes real inputs. Where the result is not defined, a chip may give anything."""
        return True

    def useful_range(self, _margin: float, /) -> Range:
        """Where it saturates: beyond these inputs its result changes by less than `margin` of its whole range."""
        return -math.inf, math.inf

    def distance(self, y: Tensor, ideal: Array, found: Array, _x: Array, /) -> Array:
        """How far the real numbers `found` are from the `ideal` ones, in codes of `y`. The first input was `x`."""
        ideal, found = np.clip(ideal, *y.span), np.clip(found, *y.span)
        return np.asarray(np.abs(found - ideal) / y.resolution(ideal))

    def before_transpose(self, perm: Shape) -> Self | None:  # noqa: ARG002
        """What does the same to tensors that have yet to be transposed by `perm`, if anything does."""
        return self if self.is_elementwise else None

    def required_inputs(self, inputs: Sequence[object]) -> int:  # noqa: ARG002
        return self.arity.start

    @property
    def attributes(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def shapes(self, inputs: Sequence[Tensor | None]) -> list[Shape]:
        shapes = self.shape(*inputs)
        return shapes if isinstance(shapes, list) else [shapes]

    def results(self, inputs: Sequence[Array | None]) -> list[Array]:
        with np.errstate(all="ignore"):  # see `finite`
            results = self.evaluate(*inputs)
        return results if isinstance(results, list) else [results]


class DataMovement(Operation):
    is_data_movement = keeps_range = True


class Weighted(Operation):
    """A layer with constant weights, and perhaps a bias."""

    arity = range(2, 4)
    has_weights = True
    first_bias = 2


class AlongAxis(Operation):
    """It treats one axis specially, and all the others alike."""

    axis: Integer

    def before_transpose(self, perm: Shape) -> Self:
        return self.model_copy(update={"axis": perm[self.axis]})


def finite(values: Array) -> Array:
    """Outside a function's domain the result is 0, and at a pole it saturates."""
    return np.asarray(np.clip(np.nan_to_num(values), -FLOAT32_MAX, FLOAT32_MAX))


def require_one_type(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.axis is not None:
            hint = "Give it one scale. For some chips the vendor compiles this without a word, to wrong values."
            raise FieldError("inputs", f"{tensor.name!r} has per-channel scales, which cannot be used here", hint)
        if tensor.dtype not in ACTIVATION_TYPES or tensor.dtype != tensors[0].dtype:
            found = ", ".join(f"{each.name!r} {each.dtype}" for each in tensors)
            raise FieldError("inputs", f"expected all uint8, all int8, all int16 or all float16, found {found}")


def require_weights(x: Tensor, weights: Tensor, bias: Tensor | None, channel_axis: int | None) -> None:
    """`channel_axis` is where per-channel scales may be, if anywhere."""
    for tensor in filter(None, (weights, bias)):
        if not tensor.is_constant:
            raise FieldError("inputs", f"{tensor.name!r} must be a constant", "MatMul multiplies two variables.")
    if weights.axis is None or channel_axis is None:
        require_one_type([x, weights])
    elif weights.axis != channel_axis or weights.dtype != "int8" or x.dtype not in {"uint8", "int8"}:
        expected = f"int8 with one scale for each output channel (axis {channel_axis}), on 8-bit data"
        raise FieldError("inputs", f"{weights.name!r}: expected {expected}, found {weights.describe()}")
    if bias is None:
        return
    if bias.dtype != (dtype := "float32" if x.is_float else "int32"):
        raise FieldError("inputs", f"the bias {bias.name!r}: expected {dtype}, found {bias.dtype}")
    if x.position is not None and bias.position != (position := x.position + (weights.position or 0)):
        hint = f"A bias's position is that of {x.name!r} plus that of {weights.name!r}."
        raise FieldError(
            "inputs", f"the bias {bias.name!r}: expected position {position}, found {bias.describe()}", hint
        )
    if x.scales:
        expected_scales = np.float32(x.scale) * np.array(weights.scales, np.float32)
        is_close = len(bias.scales) == len(weights.scales) and np.allclose(bias.scales, expected_scales, 1e-6, 0)
        if not is_close or bias.zero_point or (bias.axis is None) != (weights.axis is None):
            scales = ", ".join(map(str, expected_scales[:4])) + ", ..." * (len(expected_scales) > 4)
            raise FieldError(
                "inputs",
                f"the bias {bias.name!r}: expected scale {scales} and zero point 0, found {bias.describe()}",
                f"A bias's scale is that of {x.name!r} times that of {weights.name!r}, channel by channel.",
            )


def require_shape(tensor: Tensor | None, expected: Shape) -> None:
    if tensor and tensor.shape != expected:
        raise FieldError("inputs", f"{tensor.name!r}: expected shape {list(expected)}, found {list(tensor.shape)}")


def checked_axis(axis: int, shape: Shape, field: str = "axis") -> int:
    if not -len(shape) <= axis < len(shape):
        raise FieldError(f"attributes.{field}", f"expected an axis of {list(shape)}, found {axis}")
    return axis % len(shape)
