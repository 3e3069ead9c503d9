"""The normalised graph: every shape known, every default filled in. A bundle stores it as graph.json."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, StringConstraints, model_validator

from npuseal.schema import Bytes, Model, Name, Sha256

Array = NDArray[Any]
Arrays = Mapping[str, Array]
Shape = tuple[int, ...]

MAX_RANK = 6
WEIGHT_ALIGNMENT = 16
MAX_TENSOR_BYTES = 1 << 30


def _as_float32(scale: float) -> float:
    if not np.finfo(np.float32).tiny.item() <= scale <= np.finfo(np.float32).max.item():
        raise ValueError(f"expected a positive number that float32 can hold, found {scale!r}")
    return float(np.float32(scale))


DType = Literal["uint8", "int8", "int16", "int32", "float16", "float32"]
Quantisation = Literal["none", "affine", "fixed_point"]
Position = Annotated[int, Field(strict=True, ge=-128, le=127)]
Scale = Annotated[float, Field(strict=True), AfterValidator(_as_float32)]
Size = Annotated[int, Field(strict=True, ge=1, le=MAX_TENSOR_BYTES)]
TensorName = Annotated[str, StringConstraints(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")]


class Tensor(Model):
    name: TensorName
    dtype: DType
    shape: Annotated[tuple[Size, ...], Field(min_length=1, max_length=MAX_RANK)]
    scales: tuple[Scale, ...] = ()  # if affine: one, or one for each channel of `axis`
    zero_point: int = 0
    position: Position | None = None  # if fixed point: real = code / 2**position
    axis: int | None = None
    offset: int | None = None  # of a constant's bytes in the graph's `weights`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def is_constant(self) -> bool:
        return self.offset is not None

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def quantisation(self) -> Quantisation:
        return "fixed_point" if self.position is not None else "affine" if self.scales else "none"

    def describe(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        if self.position is not None:
            return f"{text}, fixed point at position {self.position}"
        if self.axis is not None:
            return f"{text}, one scale for each channel of axis {self.axis}"
        return f"{text}, scale {np.float32(self.scales[0])!s}, zero point {self.zero_point}" if self.scales else text

    def dequantise(self, codes: Array) -> Array:
        return (codes.astype(np.float64) - self.zero_point) * self._step

    def quantise(self, reals: Array) -> Array:
        if self.is_float:
            limit = np.finfo(self.dtype).max
            return np.asarray(np.clip(reals, -limit, limit), self.dtype)
        limits = np.iinfo(self.dtype)
        codes = np.rint(reals / self._step) + self.zero_point
        return np.asarray(np.clip(codes, limits.min, limits.max), self.dtype)

    @property
    def _step(self) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        return np.array(self.scales or [2.0 ** -(self.position or 0)]).reshape(shape if self.axis is not None else ())


class Node(Model):
    name: TensorName
    op: str
    inputs: tuple[TensorName, ...]
    outputs: tuple[TensorName, ...]
    attributes: dict[str, Any]


class Graph(Model):
    format: Literal[1] = 1
    name: Name
    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]  # each after those that it reads from
    inputs: tuple[TensorName, ...]
    outputs: tuple[TensorName, ...]
    tolerance: int
    pins: dict[Name, Sha256] = Field(default={})
    # Every constant's bytes, end to end. They are stored beside the JSON, as constants.bin.
    weights: Any = Field(default=b"", exclude=True, repr=False)

    @model_validator(mode="after")
    def _is_consistent(self) -> "Graph":
        used = {*self.inputs, *self.outputs, *(name for node in self.nodes for name in node.inputs + node.outputs)}
        if used != set(self.by_name) or len(used) != len(self.tensors) or not (self.inputs and self.outputs):
            raise ValueError("expected inputs, outputs, and one definition of each tensor that is used")
        if self.nodes and any(not tensor.is_float and tensor.quantisation != "affine" for tensor in self.tensors):
            raise ValueError("expected a scale for each integer tensor of a graph that has nodes")
        return self

    @property
    def is_contract(self) -> bool:
        """It says what goes into an NBG made elsewhere and what comes out, and nothing of what lies between."""
        return not self.nodes

    @cached_property
    def by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors}

    @property
    def lacks_weights(self) -> bool:
        """As in an image, which holds them only inside the NBG."""
        return not self.weights and any(tensor.is_constant for tensor in self.tensors)

    def select(self, names: Sequence[str]) -> list[Tensor]:
        return [self.by_name[name] for name in names]

    def constant(self, tensor: Tensor) -> Array:
        return np.frombuffer(self.weights, tensor.dtype, tensor.size, tensor.offset or 0).reshape(tensor.shape)

    def frame_bytes(self, names: Sequence[str]) -> int:
        return sum(tensor.nbytes for tensor in self.select(names))

    def pack(self, names: Sequence[str], frames: Arrays) -> bytes:
        """Arrays with a leading frame axis as the runner streams them: in each frame, tensor after tensor."""
        rows = [np.ascontiguousarray(frames[name]).reshape(len(frames[name]), -1).view(np.uint8) for name in names]
        return np.concatenate(rows, axis=1).tobytes()

    def unpack(self, names: Sequence[str], data: Bytes) -> dict[str, Array]:
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.frame_bytes(names))
        frames, start = {}, 0
        for tensor in self.select(names):
            columns = np.ascontiguousarray(rows[:, start : start + tensor.nbytes])
            frames[tensor.name] = columns.view(tensor.dtype).reshape(-1, *tensor.shape)
            start += tensor.nbytes
        return frames
