"""A detector's measure: from a YOLO's output to boxes, and from those to COCO's mAP."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npuseal.conformance.evaluation import Accuracy, Pair
from npuseal.data.boxes import boxes_of
from npuseal.data.folders import Data, Folder
from npuseal.data.pictures import PictureInput, upright
from npuseal.errors import InputError, require_extra
from npuseal.graph.model import Array, Arrays, Graph, Tensor
from npuseal.text import count

LEAST_SCORE, MOST_OVERLAP, MAX_CANDIDATES, MAX_BOXES = 0.001, 0.6, 3000, 100


@dataclass(frozen=True)
class Detecting:
    """How to score a detector. `labels` is COCO's JSON, if there are no YOLO files."""

    labels: Path | None = None
    classes: int | None = None


class Detections:
    """Collects the model's boxes and the bundle's, for a folder's pictures in turn."""

    def __init__(self, graph: Graph, data: Data, how: Detecting) -> None:
        require_extra("detect", "boxes", "pycocotools")
        if not (isinstance(data, Folder) and data.pictures and data.preprocess):
            raise InputError("--task detect: expected a folder of pictures, and their preprocessing")
        self.output, self.input = (
            _boxes_output(graph),
            PictureInput(graph.by_name[graph.inputs[0]].shape, data.preprocess),
        )
        self.classes = how.classes or min(self.output.shape[1:]) - 4 - (self.output.shape[1] > self.output.shape[2])
        self._sizes = [upright(path, "L").size for path in data.pictures]
        self._labelled, self._found = boxes_of(data.pictures, self._sizes, how.labels), list[list[Array]]()

    def add(self, model: Arrays, bundle: Arrays) -> None:
        size, (height, width, _) = self._sizes[len(self._found)], self.input.pixel_shape
        factors, offsets = self.input.placement(*size)
        self._found.append(
            [detections(each[self.output.name], (width, height), self.classes) for each in (model, bundle)]
        )
        for rows in self._found[-1]:
            corners = [
                np.clip((each - offsets) / factors, 0, size) for each in (rows[:, :2], rows[:, :2] + rows[:, 2:4])
            ]
            rows[:, :4] = np.hstack([corners[0], corners[1] - corners[0]])

    def describe_labels(self) -> str:
        labelled, pictures = sum(len(each) > 0 for each in self._labelled), len(self._labelled)
        rest = "; the others count as having no object" * (labelled < pictures)
        return f"boxes for {labelled:,} of {count(pictures, 'picture')}{rest}"

    def accuracy(self) -> Accuracy:
        model, bundle = (_mean_precision(each, self._labelled, self.classes) for each in zip(*self._found, strict=True))
        return Accuracy(
            output=self.output.name, model=model[0], bundle=bundle[0], map50_95=Pair(model=model[1], bundle=bundle[1])
        )


def _boxes_output(graph: Graph) -> Tensor:
    for y in graph.select(graph.outputs):
        if len(y.shape) == 3 and y.shape[0] == 1 and min(y.shape[1:]) >= 5 + (y.shape[1] > y.shape[2]):
            return y
    expected = "[1, boxes, 5 + classes] as of YOLOv5, or [1, 4 + classes, boxes] as of YOLOv8 and later"
    found = ", ".join(str(list(y.shape)) for y in graph.select(graph.outputs))
    raise InputError(f"{graph.name}: expected an output of {expected}, found {found}")


def detections(output: Array, size: tuple[int, int], classes: int | None = None) -> Array:
    """Rows of left, top, width and height in the input's pixels, the class and the score; the best first.

    `size` is the input's width and height. `classes` leaves out any later values, such as key points.
    """
    has_objectness = output.shape[1] > output.shape[2]
    rows = output[0] if has_objectness else output[0].T
    scores = rows[:, 4 + has_objectness :][:, :classes] * (rows[:, 4:5] if has_objectness else 1)
    boxes = rows[:, :4] * (np.tile(size, 2) if rows[:, :2].max() <= 2 else 1)  # some exporters give shares
    best = np.argsort(-scores.ravel(), kind="stable")[: min(MAX_CANDIDATES, np.count_nonzero(scores > LEAST_SCORE))]
    places, kinds = np.unravel_index(best, scores.shape)
    left = np.column_stack([boxes[places, :2] - boxes[places, 2:] / 2, boxes[places, 2:], kinds, scores[places, kinds]])
    kept: list[Array] = []
    while len(left) and len(kept) < MAX_BOXES:
        kept.append(first := left[0])
        sides = np.minimum(first[:2] + first[2:4], left[:, :2] + left[:, 2:4]) - np.maximum(first[:2], left[:, :2])
        shared = sides.clip(0).prod(1)
        is_same = (shared > MOST_OVERLAP * (first[2:4].prod() + left[:, 2:4].prod(1) - shared)) & (
            left[:, 4] == first[4]
        )
        left = left[1:][~is_same[1:]]
    return np.reshape(kept, (-1, 6))


def _mean_precision(found: Sequence[Array], labelled: Sequence[Array], classes: int) -> tuple[float, float]:
    """At an overlap of 50%, and over those from 50% to 95%. Each picture has rows as `detections` gives them."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(pictures: Sequence[Array], last: str) -> COCO:
        rows = [(index, *row) for index, each in enumerate(pictures) for row in each.tolist()]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(len(pictures))],
            "categories": [{"id": number} for number in range(classes)],
            "annotations": [
                {
                    "id": id_,
                    "image_id": picture,
                    "bbox": box,
                    "area": box[2] * box[3],
                    "category_id": int(kind),
                    last: value,
                }
                for id_, (picture, *box, kind, value) in enumerate(rows, 1)
            ],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(labelled, "iscrowd"), indexed(found, "score"), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    if evaluation.stats[0] < 0:
        raise InputError(f"expected a labelled box of one of the model's {classes} classes, found none")
    return round(float(evaluation.stats[1]), 4), round(float(evaluation.stats[0]), 4)
