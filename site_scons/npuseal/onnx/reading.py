"""A model's file, read and calibrated as an import would, so that its parts are those of the bundles."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.frontends import Method
from npuseal.frontends.models import read_model
from npuseal.frontends.onnx import calibration
from npuseal.frontends.onnx.quantiser import Quantiser
from npuseal.frontends.onnx.regions import ImportOptions
from npuseal.frontends.onnx.samples import samples_of
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.arrays import parse_npz
from npuseal.graph.model import Shape


@dataclass(frozen=True)
class Reading:
    original: OnnxModel
    quantised: OnnxModel
    options: ImportOptions


def read(path: Path, calibrate: Path | None, method: Method, shapes: Mapping[str, Shape]) -> Reading:
    data = parse_npz(files.read(calibrate), str(calibrate)) if calibrate else {}
    original = read_model(path, shapes, (), data)
    if calibrate:
        quantised = calibration.calibrate(original, samples_of(original, data, str(calibrate)), method)
    else:
        quantised = Quantiser.around_moves(original)
    return Reading(original, quantised, ImportOptions(original.names, calibrate, method, shapes))
