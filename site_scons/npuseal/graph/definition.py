"""What a graph file may say."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, StrictInt

from npuseal.graph.model import (
    MAX_RANK,
    MAX_TENSOR_BYTES,
    DType,
    Position,
    Quantisation,
    Scale,
    Shape,
    Size,
    Tensor,
    TensorName,
)
from npuseal.schema import Model, Name, Sha256

MAX_NODES = 10_000

lower_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
as_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Sizes = Annotated[tuple[Size, ...], Field(min_length=1, max_length=MAX_RANK)]


class FieldError(ValueError):
    """A mistake in one field of a definition; whoever catches it knows the file and the line."""

    def __init__(self, field: str, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.field, self.message, self.hint = field, message, hint


class TensorDefinition(Model):
    dtype: Annotated[DType, lower_case]
    shape: Sizes | None = None
    scale: Annotated[tuple[Scale, ...], as_list] = ()
    zero_point: StrictInt = 0

    def resolve(self, name: str, shape: Shape, axis: int | None = None, offset: int | None = None) -> Tensor:
        if self.shape not in {None, shape}:
            raise FieldError("shape", f"expected {list(shape)}, found {list(self.shape or ())}")
        if len(shape) > MAX_RANK or np.prod(shape, dtype=float) * np.dtype(self.dtype).itemsize > MAX_TENSOR_BYTES:
            limits = f"the limits of {MAX_RANK} axes and {MAX_TENSOR_BYTES:,} bytes"
            raise FieldError("shape", f"{list(shape)} is over {limits}")
        if axis is not None and not -len(shape) <= axis < len(shape):
            raise FieldError("axis", f"expected an axis of {list(shape)}, found {axis}")
        self._check_quantisation(None if axis is None else shape[axis])
        return Tensor(
            name=name,
            dtype=self.dtype,
            shape=shape,
            scales=self.scale,
            zero_point=self.zero_point,
            axis=None if axis is None else axis % len(shape),
            offset=offset,
        )

    def _check_quantisation(self, channels: int | None) -> None:
        if self.dtype.startswith("float"):
            if self.scale or self.zero_point or channels:
                raise FieldError("scale", f"{self.dtype} takes no scale, zero point or axis")
            return
        if not self.scale:
            raise FieldError("scale", f"this field is required for {self.dtype}")
        if len(self.scale) != (channels or 1):
            hint = "Only a constant can have one scale for each channel; `axis` says where its channels are."
            raise FieldError("scale", f"expected {channels or 1} of them, found {len(self.scale)}", hint)
        limits = np.iinfo(self.dtype)
        if not limits.min <= self.zero_point <= limits.max:
            expected = f"{limits.min} to {limits.max} for {self.dtype}"
            raise FieldError("zero_point", f"expected {expected}, found {self.zero_point}")
        if channels and (self.zero_point or self.dtype not in {"int8", "int32"}):
            found = f"{self.dtype} with zero point {self.zero_point}"
            raise FieldError("dtype", f"per-channel scales need int8 or int32 with zero point 0, found {found}")


class InputDefinition(TensorDefinition):
    shape: Sizes


class PortDefinition(InputDefinition):
    """An input or output of a contract. Other compilers have more ways to quantise than npuseal's operations do."""

    quantisation: Annotated[Quantisation, lower_case] | None = None  # affine for integers, unless one is written
    position: Position | None = None

    def resolve(self, name: str, shape: Shape, axis: int | None = None, offset: int | None = None) -> Tensor:
        return super().resolve(name, shape, axis, offset).model_copy(update={"position": self.position})

    def _check_quantisation(self, channels: int | None) -> None:
        if self.dtype.startswith("float") and self.quantisation not in {None, "none"}:
            raise FieldError("quantisation", f"expected none for {self.dtype}, found {self.quantisation}")
        if (self.quantisation == "fixed_point") != (self.position is not None):
            raise FieldError("position", "`position` and `quantisation: fixed_point` go together")
        if self.quantisation in {None, "affine"}:
            super()._check_quantisation(channels)
        elif self.scale or self.zero_point:
            raise FieldError("scale", f"`quantisation: {self.quantisation}` takes no scale or zero point")


class ConstantDefinition(TensorDefinition):
    dtype: Annotated[DType, lower_case] = "uint8"  # the file's own, unless one is written
    file: str | None = None
    values: Annotated[list[Any], as_list] | None = None
    axis: StrictInt | None = None


class NodeDefinition(Model):
    op: str
    name: TensorName | None = None
    inputs: Annotated[tuple[TensorName, ...], as_list]
    outputs: dict[TensorName, TensorDefinition]
    attributes: dict[str, Any] = Field(default={})


class Definition(Model):
    format: Annotated[StrictInt, Field(ge=1, le=1)] = 1
    tolerance: Annotated[StrictInt, Field(ge=0, le=0xFFFF)] = 0
    pins: dict[Name, Annotated[Sha256, lower_case]] = Field(default={})


class ContractDefinition(Definition):
    inputs: Annotated[dict[TensorName, PortDefinition], Field(min_length=1)]
    outputs: Annotated[dict[TensorName, PortDefinition], Field(min_length=1)]


class GraphDefinition(Definition):
    inputs: Annotated[dict[TensorName, InputDefinition], Field(min_length=1)]
    constants: dict[TensorName, ConstantDefinition] = Field(default={})
    nodes: Annotated[tuple[NodeDefinition, ...], Field(max_length=MAX_NODES)]
    outputs: Annotated[tuple[TensorName, ...], as_list, Field(min_length=1)]
