"""One road in for model files. The format is known from the content, and a TFLite model goes by way of ONNX."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from npuseal import files
from npuseal.errors import InputError, RefusedError, require_uncompressed
from npuseal.frontends import Method
from npuseal.graph.arrays import format_npz, parse_npz
from npuseal.graph.model import Arrays, Graph, Shape
from npuseal.graph.passes import run_passes
from npuseal.graph.validate import validate
from npuseal.text import require_name

if TYPE_CHECKING:
    from npuseal.frontends.onnx.source import OnnxModel

logger = logging.getLogger(__name__)

CALIBRATION_VECTORS = 4
TFLITE_IDENTIFIER = b"TFL3"  # at offset 4


@dataclass(frozen=True)
class Imported:
    """What `import_model` gives.

    Attributes:
        graph: The model as a graph, after the passes.
        notes: Every way in which the graph is not quite the model, such as a float input that became codes.
        source: The quantised ONNX model that the graph was read from.
        vectors: A few of the calibration samples, as the contents of a .npz file of vectors, by its name.

    """

    graph: Graph
    notes: list[str]
    source: "OnnxModel"
    vectors: dict[str, bytes]


def import_model(
    path: str | os.PathLike[str],
    name: str,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    calibrate: str | os.PathLike[str] | None = None,
    method: Method = "minmax",
    shapes: Mapping[str, Shape] | None = None,
    state: Mapping[str, str] | None = None,
    tolerance: int = 0,
) -> Imported:
    """Read a TFLite or ONNX file as a graph. Nothing is written.

    Args:
        path: The model's file.
        name: The graph's name.
        inputs: Names of the model's tensors to start at, in order. By default, its inputs.
        outputs: Names of the model's tensors to end at, in order. By default, its outputs.
        calibrate: For a float model, a .npz file with samples of each input.
        method: How to quantise it: `minmax`, `percentile`, which resists outliers, or `float16`.
        shapes: For an input whose sizes the model leaves open, its shape. By default, that of its samples.
        state: For an input of a streaming model, the output that feeds it. A TFLite model's own state is found.
        tolerance: The graph's tolerance, in codes.

    Returns:
        The graph, and notes on it.

    Raises:
        InputError: A file is damaged or cannot be read, or a name is wrong.
        RefusedError: The model has nodes that a graph cannot hold. The message counts them by cause.
        BlockedError: The extra that reads this format is not installed.

    """
    require_name(name, "a graph's name")
    data = parse_npz(files.read(Path(calibrate)), str(calibrate)) if calibrate else {}
    original = read_model(Path(path), shapes, [*inputs, *outputs], data)
    from npuseal.frontends.onnx import calibration
    from npuseal.frontends.onnx.part import DoesNotFitError, require_names, take_part
    from npuseal.frontends.onnx.quantiser import Quantiser
    from npuseal.frontends.onnx.regions import ImportOptions, offer_largest_part
    from npuseal.frontends.onnx.runner import nodes_for
    from npuseal.frontends.onnx.samples import samples_of
    from npuseal.frontends.onnx.state import add_state, ends_with_state, with_state
    from npuseal.frontends.onnx.unpack import unpack_state

    require_names(original, [*inputs, *outputs])
    add_state(original, state or {})
    if data and not original.is_quantised and data.keys().isdisjoint(original.state) and not (inputs or outputs):
        original = unpack_state(original)
    inputs, outputs = ends_with_state(original, inputs, outputs)
    samples = samples_of(original, data, str(calibrate)) if calibrate else []
    if samples:
        logger.info("calibrating %s on %s", path, calibrate)
        source = calibration.calibrate(original, samples, method, inputs, outputs)
    elif original.is_quantised:
        nodes = nodes_for(original, outputs or original.outputs, inputs)
        source = Quantiser(original, nodes, [*inputs, *outputs]).quantise(None)
    else:
        hint = "Give samples of its inputs to quantise it with: --calibrate DATA.npz, or for scons, calibrate=DATA.npz."
        raise InputError(f"{path}: expected a quantised model, found only floats", hint)
    try:
        part = take_part(source, name, inputs, outputs)
    except DoesNotFitError as error:
        options = ImportOptions(original.names, Path(calibrate) if calibrate else None, method, shapes or {})
        placeable = source if samples else original  # as a session sees it
        raise RefusedError(error.message, offer_largest_part(placeable, name, options, inputs, outputs)) from None
    graph = source.with_own_names(run_passes(with_state(part.graph, source.state))).replace(tolerance=tolerance)
    validate(graph)
    if not samples:
        return Imported(graph, part.notes, source, {})
    frames, expected = calibration.frames_of(original, graph, samples)
    notes, warnings = calibration.measure(graph, frames, expected)
    few = {x: each[:: -(-len(each) // CALIBRATION_VECTORS)] for x, each in frames.items()}
    vectors = {"calibration.npz": format_npz(few)}
    return Imported(graph.replace(warnings=tuple(warnings)), [*part.notes, *notes], source, vectors)


def read_model(
    path: Path, shapes: Mapping[str, Shape] | None = None, kept: Sequence[str] = (), samples: Arrays | None = None
) -> "OnnxModel":
    """Sizes that the model leaves open are taken from `shapes`, or else from `samples` of its inputs."""
    require_uncompressed(data := files.read(path), str(path), "a model")
    if data.startswith(b"version https://"):
        raise InputError(f"{path}: expected a model, found a Git LFS pointer", "Fetch the file with `git lfs pull`.")
    # A file with TFLite's suffix that is no ONNX model either gets the TFLite reader's complaint.
    if data[4:8] == TFLITE_IDENTIFIER or (path.suffix.lower() == ".tflite" and not data.startswith(b"\x08")):
        from npuseal.frontends.tflite.source import TfliteModel
        from npuseal.frontends.tflite.translate import translate

        logger.info("reading %s as TFLite", path)
        return TfliteModel(translate(data, str(path)), str(path), shapes, kept)
    from npuseal.frontends.onnx.samples import sizes_from
    from npuseal.frontends.onnx.source import OnnxModel

    logger.info("reading %s as ONNX", path)
    model = OnnxModel.load(data, path)
    return OnnxModel(model, str(path), {**sizes_from(model, samples or {}), **(shapes or {})}, kept)
