"""Run the user's data through the original model and the chip's reference, and keep evidence of the difference."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import npuseal.frontends.onnx  # noqa: F401 - says what to install, if the extra is missing
from npuseal import files
from npuseal.analysis.evaluation import Evaluation, GivenFile
from npuseal.analysis.losses import Losses, computed_tensors
from npuseal.analysis.original import Original
from npuseal.analysis.samples import samples_of
from npuseal.backend.chip.arithmetic import choose_arithmetic
from npuseal.backend.chip.reference import BATCH_VALUES, Reference
from npuseal.backend.chip.rules import is_plain_copy
from npuseal.bundle.evidence import Evidence
from npuseal.bundle.seal import Bundle
from npuseal.errors import BlockedError
from npuseal.execution.evidence import now, write_evidence
from npuseal.frontends.models import read_model
from npuseal.graph.arrays import parse_npz
from npuseal.graph.model import Array
from npuseal.schema import sha256

MAX_FRAMES = 16  # at a time: every tensor is held for each, in float64


def evaluate(bundle: Bundle, model: Path, data: Path, progress: Callable[[int, int], None]) -> Evaluation:
    """Compare a bundle with the TFLite or ONNX file `model`, on the samples in the .npz file `data`.

    `progress` is told how many samples are done, and of how many. Raises InputError if the model or the data does
    not fit the bundle, and BlockedError if the bundle is a bare contract or an extra is not installed.
    """
    graph = bundle.graph
    if graph.is_contract:
        raise BlockedError(
            f"{bundle.source}: its graph is a bare contract, which does not say what the NBG computes",
            "Build a bundle from the model, with `scons model=FILE`, and evaluate that.",
        )
    # With no rules, every node gives the ideal result.
    arithmetic = bundle.arithmetic or choose_arithmetic(graph, None, None)
    reference = Reference(graph, arithmetic)
    inputs = {x.name: np.broadcast_to(0, (1, *x.shape)) for x in graph.select(graph.inputs)}  # for any open sizes
    original = Original(read_model(model, samples=inputs), graph, computed_tensors(reference))
    arrays, data_file = _read_data(data)
    samples = samples_of(graph, arrays, str(data))
    losses = Losses(reference, original, samples)
    frames = min(MAX_FRAMES, BATCH_VALUES // max(x.size for x in graph.tensors if not x.is_constant) or 1)
    for start in range(0, samples.count, frames):
        progress(start, samples.count)
        losses.add(slice(start, start + frames))
    computed = {name for node in graph.nodes if not is_plain_copy(graph, node) for name in node.outputs}
    return Evaluation(
        model=GivenFile(name=_name(model), sha256=sha256(files.read(model))),
        data=data_file,
        samples=samples.count,
        reference="chip" if arithmetic.chip else "ideal",
        unmodelled=arithmetic.unmodelled,
        inputs=losses.inputs(),
        outputs=losses.outputs(),
        accuracy=losses.accuracy(),
        layers=losses.layers(),
        uncompared=len(computed.difference(original.shown)),
    )


def record_evaluation(folder: Path, bundle: Bundle, evaluation: Evaluation) -> Path:
    """Its verdict is neither a pass nor a failure, so `approve` takes no notice of it."""
    evidence = Evidence(
        bundle=bundle.digest,
        time=now(),
        mode="evaluate",
        verdict="measured",
        ran_on=None,
        device="the host",
        measurements=evaluation.model_dump(mode="json"),
        summary=evaluation.facts(),
    )
    return write_evidence(folder, evidence)


def _read_data(path: Path) -> tuple[dict[str, Array], GivenFile]:
    content = files.read(path)
    return parse_npz(content, str(path)), GivenFile(name=_name(path), sha256=sha256(content))


def _name(path: Path) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return path.name.encode(errors="replace").decode()
