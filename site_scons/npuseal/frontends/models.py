"""One road in for model files. The format is known from the content, and a TFLite model goes by way of ONNX."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from npuseal import files
from npuseal.errors import InputError
from npuseal.graph.arrays import format_npz, parse_npz
from npuseal.graph.model import Arrays, Graph
from npuseal.graph.passes import run_passes
from npuseal.graph.validate import validate
from npuseal.schema import require_name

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
    tolerance: int = 0,
) -> Imported:
    """Read a TFLite or ONNX file as a graph. Nothing is written.

    Args:
        path: The model's file.
        name: The graph's name.
        inputs: Names of the model's tensors to start at, in order. By default, its inputs.
        outputs: Names of the model's tensors to end at, in order. By default, its outputs.
        calibrate: For a float model, a .npz file with samples of each input.
        tolerance: The graph's tolerance, in codes.

    Returns:
        The graph, and notes on it.

    Raises:
        InputError: A file is damaged or cannot be read, or a name is wrong.
        RefusedError: The model has nodes that a graph cannot hold. The message counts them by cause.
        BlockedError: The extra that reads this format is not installed.

    """
    require_name(name, "a graph's name")
    source = read_model(Path(path))
    from npuseal.frontends.onnx.part import take_part

    samples: Arrays = {}
    if calibrate:
        from npuseal.frontends.onnx import calibration

        logger.info("calibrating %s on %s", path, calibrate)
        samples = parse_npz(files.read(Path(calibrate)), str(calibrate))
        source = calibration.calibrate(source, samples, str(calibrate), [*inputs, *outputs])
    elif not source.is_quantised:
        hint = "Give samples of its inputs to quantise it with: --calibrate DATA.npz, or for scons, calibrate=DATA.npz."
        raise InputError(f"{path}: expected a quantised model, found only floats", hint)
    part = take_part(source, name, inputs, outputs)
    graph = source.with_own_names(run_passes(part.graph)).replace(tolerance=tolerance)
    validate(graph)
    return Imported(graph, part.notes, source, _vectors(graph, samples))


def _vectors(graph: Graph, samples: Arrays) -> dict[str, bytes]:
    """A part that begins inside the model has no samples of its own inputs."""
    if not samples.keys() >= set(graph.inputs):
        return {}
    frames = {x.name: samples[x.name].reshape(-1, *x.shape) for x in graph.select(graph.inputs)}
    stride = -(-len(frames[graph.inputs[0]]) // CALIBRATION_VECTORS)
    return {"calibration.npz": format_npz({n: graph.by_name[n].quantise(x[::stride]) for n, x in frames.items()})}


def read_model(path: Path) -> "OnnxModel":
    data = files.read(path)
    if data.startswith(b"version https://"):
        raise InputError(f"{path}: expected a model, found a Git LFS pointer", "Fetch the file with `git lfs pull`.")
    # A file with TFLite's suffix that is no ONNX model either gets the TFLite reader's complaint.
    if data[4:8] == TFLITE_IDENTIFIER or (path.suffix.lower() == ".tflite" and not data.startswith(b"\x08")):
        from npuseal.frontends.tflite.source import TfliteModel

        logger.info("reading %s as TFLite", path)
        return TfliteModel.parse(data, path)
    from npuseal.frontends.onnx.source import OnnxModel

    logger.info("reading %s as ONNX", path)
    return OnnxModel.parse(data, path)
