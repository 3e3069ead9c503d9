"""Draw the boxes that a sealed YOLO finds. Build it with `preprocess=letterbox input=pixels`.

Each box is printed too: its left, top, right and bottom, in the picture's pixels.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from npuseal import Array, NpusealError, runtime

LEAST_SCORE, MOST_OVERLAP = 0.25, 0.45


def candidates(output: Array, size: tuple[int, int]) -> list[tuple[float, int, Array]]:
    """A score, a class and a box's corners for each, the best first."""
    is_v5 = output.shape[1] > output.shape[2]  # it has a row for each box, with a score for any object at all
    rows = output[0] if is_v5 else output[0].T
    scores = rows[:, 5:] * rows[:, 4:5] if is_v5 else rows[:, 4:]
    boxes = rows[:, :4] * (np.tile(size, 2) if rows[:, :2].max() <= 2 else 1)  # some exporters give shares
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    order = np.argsort(-scores.max(1), kind="stable")
    return [(scores[i].max(), scores[i].argmax(), corners[i]) for i in order if scores[i].max() >= LEAST_SCORE]


def overlap(a: Array, b: Array) -> float:
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return float(shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared or 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bundle", "picture", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--mode", default="strict", choices=("strict", "cpu"), help="cpu: the chip's reference")
    given = parser.parse_args()
    if Image.registered_extensions().get(given.output.suffix.lower()) not in Image.SAVE:
        parser.error(f"{given.output}: expected a name with a picture's extension, such as .png or .jpg")
    picture = ImageOps.exif_transpose(Image.open(given.picture)).convert("RGB")
    with runtime.open(given.bundle, given.mode) as session:
        if "pixels" not in session.graph.inputs:
            sys.exit(f"{given.bundle} does not take pixels. Build it with preprocess=letterbox input=pixels.")
        x, y = session.graph.select(["pixels", session.graph.outputs[0]])
        frame = ImageOps.pad(picture, size := (x.shape[2], x.shape[1]), Image.Resampling.BILINEAR, (114,) * 3)
        output = y.dequantise(session.run({x.name: np.asarray(frame)[None]})[y.name])

    factor = min(np.divide(size, picture.size))
    margins, pen, kept = np.tile(size - factor * np.array(picture.size), 2) / 2, ImageDraw.Draw(picture), []
    for score, kind, box in candidates(output, size):
        if all(kind != other or overlap(box, earlier) <= MOST_OVERLAP for other, earlier in kept):
            kept.append((kind, box))
            corners = np.clip((box - margins) / factor, 0, np.tile(picture.size, 2)).tolist()
            print(f"class {kind}, score {score:.2f}, box", *map(round, corners))
            pen.rectangle(corners, outline="red", width=3)
            pen.text((corners[0] + 5, corners[1] + 3), f"{kind}: {score:.2f}", "red", font_size=16)
    picture.save(given.output)


if __name__ == "__main__":
    try:
        main()
    except (NpusealError, OSError) as error:
        sys.exit(str(error))
