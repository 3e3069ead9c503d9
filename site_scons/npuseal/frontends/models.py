"""One road in for model files. The format is known from the content, and a TFLite model goes by way of ONNX."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from npuseal import files
from npuseal.errors import InputError, require_uncompressed, unknown
from npuseal.graph.model import OpenShape, Shape
from npuseal.schema import sha256

if TYPE_CHECKING:
    from onnx import ModelProto

    from npuseal.frontends.onnx.source import OnnxModel
    from npuseal.frontends.tflite.model import Model

logger = logging.getLogger(__name__)

TFLITE_IDENTIFIER = b"TFL3"  # at offset 4
Suggest = Callable[[Mapping[str, OpenShape]], Mapping[str, Shape]]


@dataclass(frozen=True)
class ModelFile:
    """A model, both as its own runtime takes it and as it is translated. The hash covers any external data."""

    sha256: str
    original: "ModelProto | Model"
    source: "OnnxModel"


def read_model(
    path: Path,
    shapes: Mapping[str, Shape] | None = None,
    kept: Collection[str] = (),
    suggest: Suggest = lambda _: {},
    stream: str = "",
) -> ModelFile:
    """Sizes that the model leaves open are taken from `shapes`, or else from what `suggest` makes of its inputs'."""
    require_uncompressed(data := files.read(path), str(path), "a model")
    if data.startswith(b"version https://"):
        raise InputError(f"{path}: expected a model, found a Git LFS pointer", "Fetch the file with `git lfs pull`.")

    def chosen(declared: Mapping[str, OpenShape]) -> dict[str, Shape]:
        found = {**suggest(declared), **(shapes or {})}
        for name, shape in found.items():
            _require_fit(path, declared, name, shape)
        return found

    # A file with TFLite's suffix that is no ONNX model either gets the TFLite reader's complaint.
    if data[4:8] == TFLITE_IDENTIFIER or (path.suffix.lower() == ".tflite" and not data.startswith(b"\x08")):
        from npuseal.frontends.tflite.reader import read
        from npuseal.frontends.tflite.source import TfliteModel

        if stream:
            raise InputError(f"{path}: stream: expected an ONNX model, found TFLite", "Export it with its state.")
        logger.info("reading %s as TFLite", path)
        model = read(data, str(path))
        return ModelFile(
            sha256(data), model, TfliteModel(model, chosen({x.name: x.open_shape for x in model.inputs}), kept)
        )
    from npuseal.frontends.onnx.loading import declared_shapes, load
    from npuseal.frontends.onnx.source import OnnxModel

    logger.info("reading %s as ONNX", path)
    proto, digest = load(data, path)
    if stream:
        from npuseal.frontends.onnx.streaming import streamed

        proto = streamed(proto, stream, shapes or {}, str(path))
        return ModelFile(digest, proto, OnnxModel(proto, str(path), kept=kept))
    return ModelFile(digest, proto, OnnxModel(proto, str(path), chosen(declared_shapes(proto)), kept))


def _require_fit(path: Path, declared: Mapping[str, OpenShape], name: str, shape: Shape) -> None:
    if name not in declared:
        mistake = unknown("input", name, declared)
        raise InputError(f"{path}: {mistake.message}", mistake.hint)
    sizes = declared[name]
    if sizes and (
        len(sizes) != len(shape) or any(old not in {None, new} for old, new in zip(sizes, shape, strict=True))
    ):
        expected = ", ".join(str(size or "any") for size in sizes)
        raise InputError(f"{path}: {name!r}: expected a shape of [{expected}], found {list(shape)}")
