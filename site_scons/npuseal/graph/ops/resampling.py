"""Operations that repeat, choose, surround or interpolate values."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Shape, Tensor
from npuseal.graph.ops.base import AlongAxis, Count, DataMovement, Integer, Operation, Real, checked_axis


def _require_count(name: str, values: tuple[int, ...], count: int) -> None:
    if len(values) != count:
        raise FieldError(f"attributes.{name}", f"expected {count} numbers, found {list(values)}")


def _image(x: Tensor) -> Shape:
    if len(x.shape) != 4:
        raise FieldError("inputs", f"{x.name!r}: expected [N, C, H, W], found {list(x.shape)}")
    return x.shape


class Pad(DataMovement):
    """`pads` has the amounts before each axis, then those after. `mode` is `constant`, `reflect` or `edge`."""

    pads: tuple[Annotated[Integer, Field(ge=0)], ...]
    mode: Literal["constant", "reflect", "edge"] = "constant"
    constant_value: Real = 0.0
    keeps_range = False  # its value may lie outside

    def shape(self, x: Tensor) -> Shape:
        _require_count("pads", self.pads, 2 * len(x.shape))
        if self.mode == "reflect" and any(max(pair) >= size for size, pair in zip(x.shape, self.pairs, strict=True)):
            raise FieldError(
                "attributes.pads", f"expected less than the sizes {list(x.shape)}, found {list(self.pads)}"
            )
        return tuple(size + sum(pair) for size, pair in zip(x.shape, self.pairs, strict=True))

    def evaluate(self, x: Array) -> Array:
        if self.mode == "constant":
            return np.pad(x, self.pairs, constant_values=self.constant_value)
        return np.pad(x, self.pairs, self.mode)

    def before_transpose(self, perm: Shape) -> Self:
        before, after = zip(*(self.pairs[perm.index(axis)] for axis in range(len(perm))), strict=True)
        return self.model_copy(update={"pads": before + after})

    @property
    def pairs(self) -> list[tuple[int, int]]:
        rank = len(self.pads) // 2
        return list(zip(self.pads[:rank], self.pads[rank:], strict=True))


class Tile(DataMovement):
    """Repeats the whole tensor along each axis."""

    repeats: tuple[Count, ...]

    def shape(self, x: Tensor) -> Shape:
        _require_count("repeats", self.repeats, len(x.shape))
        return tuple(size * times for size, times in zip(x.shape, self.repeats, strict=True))

    def evaluate(self, x: Array) -> Array:
        return np.tile(x, self.repeats)


class Gather(AlongAxis, DataMovement):
    """Takes the indices `indices`, which are an attribute, along one axis."""

    axis: Integer = 0
    indices: Annotated[tuple[Integer, ...], Field(min_length=1)]

    def shape(self, x: Tensor) -> Shape:
        axis = checked_axis(self.axis, x.shape)
        if not -x.shape[axis] <= min(self.indices) <= max(self.indices) < x.shape[axis]:
            found = f"{min(self.indices)} to {max(self.indices)}"
            raise FieldError("attributes.indices", f"expected indices among {x.shape[axis]}, found {found}")
        return (*x.shape[:axis], len(self.indices), *x.shape[axis + 1 :])

    def evaluate(self, x: Array) -> Array:
        return x.take(self.indices, self.axis)


class DepthToSpace(DataMovement):
    """Spreads channels over blocks of height and width. `mode` is `DCR`, or `CRD` as in PyTorch's PixelShuffle."""

    blocksize: Count
    mode: Literal["DCR", "CRD"] = "DCR"

    def shape(self, x: Tensor) -> Shape:
        (batch, channels, height, width), size = _image(x), self.blocksize
        if channels % size**2:
            raise FieldError("inputs", f"{x.name!r}: expected a multiple of {size**2} channels, found {channels}")
        return batch, channels // size**2, height * size, width * size

    def evaluate(self, x: Array) -> Array:
        (batch, _, height, width), size = x.shape, self.blocksize
        if self.mode == "DCR":
            blocks = x.reshape(batch, size, size, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
        else:
            blocks = x.reshape(batch, -1, size, size, height, width).transpose(0, 1, 4, 2, 5, 3)
        return blocks.reshape(batch, -1, height * size, width * size)


class SpaceToDepth(DataMovement):
    """Gathers blocks of height and width into channels: the reverse of DepthToSpace's `DCR`."""

    blocksize: Count

    def shape(self, x: Tensor) -> Shape:
        (batch, channels, height, width), size = _image(x), self.blocksize
        if height % size or width % size:
            raise FieldError("inputs", f"{x.name!r}: expected a height and width that {size} divides")
        return batch, channels * size**2, height // size, width // size

    def evaluate(self, x: Array) -> Array:
        (batch, channels, height, width), size = x.shape, self.blocksize
        blocks = x.reshape(batch, channels, height // size, size, width // size, size).transpose(0, 3, 5, 1, 2, 4)
        return blocks.reshape(batch, -1, height // size, width // size)


class Resize(Operation):
    """To the height and width in `sizes`. `mode` is `nearest`, by whole factors, or `linear`.

    For `linear`, `coordinate_transformation_mode` is `half_pixel`, `align_corners` or `asymmetric`.
    """

    commutes_with_scale = keeps_range = True
    sizes: tuple[Count, Count]
    mode: Literal["nearest", "linear"] = "nearest"
    coordinate_transformation_mode: Literal["half_pixel", "align_corners", "asymmetric"] = "half_pixel"

    @property
    def is_data_movement(self) -> bool:  # type: ignore[override]
        return self.mode == "nearest"

    def shape(self, x: Tensor) -> Shape:
        if self.mode == "nearest" and any(new % old for old, new in zip(_image(x)[2:], self.sizes, strict=True)):
            found = f"expected multiples of {list(x.shape[2:])}, found {list(self.sizes)}"
            raise FieldError("attributes.sizes", found, "Write another nearest Resize as a Gather along each axis.")
        return (*_image(x)[:2], *self.sizes)

    def evaluate(self, x: Array) -> Array:
        for axis, new in enumerate(self.sizes, 2):
            x = x.repeat(new // x.shape[axis], axis) if self.mode == "nearest" else self._interpolated(x, axis, new)
        return x

    def _interpolated(self, x: Array, axis: int, new: int) -> Array:
        old, indices = x.shape[axis], np.arange(new, dtype=np.float64)
        if self.coordinate_transformation_mode == "align_corners":
            indices *= (old - 1) / max(new - 1, 1)
        else:
            half = 0.5 * (self.coordinate_transformation_mode == "half_pixel")
            indices = np.clip((indices + half) * old / new - half, 0, old - 1)
        low = indices.astype(int)
        share = (indices - low).reshape(-1, *(1,) * (x.ndim - 1 - axis))
        return np.asarray(x.take(low, axis) * (1 - share) + x.take(np.minimum(low + 1, old - 1), axis) * share)
