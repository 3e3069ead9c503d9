"""The labelled boxes of a folder's pictures, from YOLO's text files or from COCO's JSON."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from pydantic import BaseModel

from npuseal import files
from npuseal.errors import InputError
from npuseal.graph.model import Array
from npuseal.schema import validate
from npuseal.text import decode_text, load_json


class _Picture(BaseModel):
    id: int | str
    file_name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int = 0


class _Category(BaseModel):
    id: int


class _Coco(BaseModel):
    images: list[_Picture]
    annotations: list[_Annotation]
    categories: list[_Category]


def boxes_of(paths: Sequence[Path], sizes: Sequence[tuple[int, int]], coco: Path | None) -> list[Array]:
    """For each picture, rows of left, top, width and height in its pixels, the class, and whether it is a crowd."""
    found = _from_coco(paths, coco) if coco else list(map(_from_yolo, paths, sizes))
    if not any(map(len, found)):
        hint = "Put YOLO's NAME.txt beside each picture, or in labels/ beside images/; or give COCO's with --labels."
        raise InputError(f"{coco or paths[0].parent}: expected labelled boxes, found none", hint)
    return found


def _from_yolo(picture: Path, size: tuple[int, int]) -> Array:
    """A picture with no file has no object."""
    before, images, after = picture.absolute().with_suffix(".txt").as_posix().rpartition("/images/")
    places = (picture.with_suffix(".txt"), Path(f"{before}/labels/{after}"))[: 1 + bool(images)]
    path, rows = next(filter(Path.is_file, places), None), []
    for number, line in enumerate(decode_text(files.read(path), str(path)).splitlines() if path else (), 1):
        try:
            values = np.array(line.split(), float)
        except ValueError:
            values = np.zeros(1)
        if line.strip() and not (
            len(values) == 5 and values[0].is_integer() and 0 <= values.min() <= values[1:].max() <= 1.01
        ):
            expected = "a class, and a box's centre and size from 0 to 1"
            raise InputError(f"{path}:{number}: expected {expected}, found {line!r:.80}")
        rows += [[*(values[1:3] - values[3:] / 2) * size, *values[3:] * size, values[0], 0]] if len(values) else []
    return np.reshape(rows, (-1, 6))


def _from_coco(paths: Sequence[Path], path: Path) -> list[Array]:
    """Its categories are the classes, in the order of their ids."""
    coco = validate(_Coco, load_json(files.read(path), str(path)), str(path))
    ids = {PurePosixPath(each.file_name).name: each.id for each in coco.images}
    classes = {id_: number for number, id_ in enumerate(sorted(each.id for each in coco.categories))}
    rows: dict[int | str, list[list[float]]] = {}
    for each in coco.annotations:
        if each.category_id not in classes:
            raise InputError(f"{path}: expected every annotation's category to be listed, found {each.category_id}")
        rows.setdefault(each.image_id, []).append([*each.bbox, classes[each.category_id], each.iscrowd])
    for picture in (each for each in paths if each.name not in ids):
        raise InputError(f"{path}: expected an entry for each picture, found none for {picture.name}")
    return [np.reshape(rows.get(ids[each.name], []), (-1, 6)) for each in paths]
