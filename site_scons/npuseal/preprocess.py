"""How a picture or a sound becomes a model's input. A bundle seals it, so that all who feed the model agree."""

from typing import Annotated, Literal

from pydantic import Field

from npuseal.schema import Model

Colour = Annotated[tuple[float, ...], Field(min_length=1, max_length=3)]  # one number serves every channel
Spread = Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1, max_length=3)]


class Preprocess(Model):
    """A picture is resized, and each of its bytes becomes (byte - mean) / std.

    Attributes:
        resize: `stretch` ignores its proportions, `crop` keeps its middle, and `letterbox` keeps all of it, centred.
        crop: The share of the picture's shorter side that a crop keeps.
        pad: The byte around a letterbox.
        channels: Their order in the model. `mean` and `std` have that order too.
        sample_rate: Of sound, in Hz. A file with another is refused.

    """

    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    crop: Annotated[float, Field(ge=0.1, le=1)] = 1
    pad: Annotated[int, Field(ge=0, le=255)] = 114
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: Colour = (0,)
    std: Spread = (1,)
    sample_rate: Annotated[int, Field(gt=0)] | None = None

    @property
    def for_pixels(self) -> "Preprocess":
        """What is left to do once the graph itself normalises."""
        return self.model_copy(update={"channels": "rgb", "mean": (0.0,), "std": (1.0,)})

    def describe(self) -> str:
        if self.sample_rate:
            return f"sound at {self.sample_rate:,} Hz, in one channel, from -1 to 1"
        size = {"crop": f"a crop of the middle {self.crop:.1%}", "letterbox": f"a letterbox of {self.pad}"}
        return f"{size.get(self.resize, 'stretched')}, {self.interpolation}; {self.describe_values()}"

    def describe_values(self) -> str:
        mean, std = (", ".join(f"{number:g}" for number in each) for each in (self.mean, self.std))
        values = "bytes as they are" if (mean, std) == ("0", "1") else f"bytes less {mean}, over {std}"
        return f"{self.channels.upper()} {values}"


class Folded(Model):
    """The model's own input, where `input=pixels` has put its normalisation into the graph."""

    name: str
    shape: tuple[int, ...]
    preprocess: Preprocess


PRESETS: dict[str, dict[str, object]] = {
    "imagenet": {
        "resize": "crop",
        "crop": 0.875,
        "interpolation": "bicubic",
        "mean": (123.675, 116.28, 103.53),
        "std": (58.395, 57.12, 57.375),
    },
    "letterbox": {"resize": "letterbox", "std": (255,)},
    "unit": {"std": (255,)},
    "signed": {"mean": (127.5,), "std": (127.5,)},
}
