"""From a picture's file to a model's input."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from npuseal import files
from npuseal.errors import InputError, require_extra
from npuseal.graph.model import Array, Shape
from npuseal.preprocess import Preprocess

if TYPE_CHECKING:
    from PIL import Image

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".heic", ".avif"}
FORMATS = ("JPEG", "PNG", "BMP", "WEBP")  # a picture of another is named, and not passed over


def upright(path: Path, mode: str) -> "Image.Image":
    require_extra("onnx", "pictures", "PIL")
    from PIL import Image, ImageOps, UnidentifiedImageError

    with files.opened(path) as stream:
        try:
            picture = ImageOps.exif_transpose(Image.open(stream, formats=FORMATS))
            picture = picture.point(lambda value: value / 257) if picture.mode == "I;16" else picture
            return (picture.convert("RGBA") if picture.mode == "P" else picture).convert(mode)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            found = f"one that is damaged or cut short: {error}"
            if isinstance(error, UnidentifiedImageError):
                found = "another kind of file"
            elif isinstance(error, Image.DecompressionBombError):
                found = f"one that is too large: {error}"
            raise InputError(
                f"{path}: expected a JPEG, PNG, BMP or WebP picture, found {found}", "Remove it."
            ) from None


@dataclass(frozen=True)
class PictureInput:
    """An input of this shape, which is fed in this way."""

    shape: Shape
    preprocess: Preprocess

    def __post_init__(self) -> None:
        if len(self.shape) not in {3, 4} or self.shape[:-3] not in {(), (1,)} or not {1, 3} & {*self.shape[-3::2]}:
            raise InputError(f"expected an input for one picture of 1 or 3 channels, found {list(self.shape)}")
        for each in (self.preprocess.mean, self.preprocess.std):
            if len(each) not in {1, self.pixel_shape[-1]}:
                found = f"the input has {self.pixel_shape[-1]}, and its mean or std has {len(each)}"
                raise InputError(f"preprocess: expected a number for each channel, or one for all: {found}")

    @property
    def is_planar(self) -> bool:
        return self.shape[-1] not in {1, 3}

    @property
    def pixel_shape(self) -> Shape:
        """Height, width and channels."""
        return (*self.shape[-2:], self.shape[-3]) if self.is_planar else self.shape[-3:]

    def from_pixels(self, pixels: Array) -> Array:
        reals = (self._ordered(pixels.reshape(self.pixel_shape)) - np.array(self.preprocess.mean)) / self.preprocess.std
        return np.asarray(reals.transpose(2, 0, 1) if self.is_planar else reals).reshape(self.shape)

    def to_pixels(self, reals: Array) -> Array:
        reals = reals.reshape(self.shape[-3:])
        pixels = (reals.transpose(1, 2, 0) if self.is_planar else reals) * self.preprocess.std + self.preprocess.mean
        return self._ordered(pixels)[None]

    def placement(self, width: int, height: int) -> tuple[Array, Array]:
        """How a picture of this size lies in the input: what its coordinates are multiplied by, and what is added."""
        own, how = np.array(self.pixel_shape[1::-1]), self.preprocess
        ratios = own / (width, height)
        factors = {"stretch": ratios, "letterbox": ratios.min(), "crop": ratios.max() / how.crop}[how.resize]
        return np.broadcast_to(factors, 2), (own - factors * np.array((width, height))) / 2

    def read(self, path: Path) -> Array:
        (height, width, channels), how = self.pixel_shape, self.preprocess
        picture = upright(path, "RGB" if channels == 3 else "L")
        from PIL import Image, ImageOps

        method = Image.Resampling[how.interpolation.upper()]
        if how.resize == "letterbox":
            picture = ImageOps.pad(picture, (width, height), method, (how.pad,) * channels)
        elif how.resize == "crop":
            picture = ImageOps.fit(picture, (width, height), method, bleed=(1 - how.crop) / 2)
        return self.from_pixels(np.asarray(picture.resize((width, height), method)))

    def _ordered(self, pixels: Array) -> Array:
        return pixels[..., ::-1] if self.preprocess.channels == "bgr" else pixels
