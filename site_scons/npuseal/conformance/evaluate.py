"""Run the user's data through the original model and the chip's reference, and keep evidence of the difference."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from npuseal.backend.chip.arithmetic import choose_arithmetic
from npuseal.backend.chip.reference import Reference
from npuseal.backend.chip.rules import is_plain_copy
from npuseal.bundle.evidence import Evidence
from npuseal.bundle.seal import Bundle
from npuseal.conformance.counterparts import original_of
from npuseal.conformance.detection import Detecting, Detections
from npuseal.conformance.evaluation import Evaluation, GivenFile
from npuseal.conformance.fidelity import score_outputs
from npuseal.conformance.losses import Losses, computed_tensors
from npuseal.data.folders import Data, Folder, load_preprocess, open_data
from npuseal.data.labels import listing_in
from npuseal.data.samples import LABELS, Input, Samples
from npuseal.errors import BlockedError, InputError
from npuseal.execution.evidence import now, write_evidence
from npuseal.graph.model import Arrays, Graph, Tensor
from npuseal.graph.state import stream_view
from npuseal.preprocess import Folded, Preprocess
from npuseal.progress import counted
from npuseal.quantise.pixels import as_model_takes

LAYER_VALUES = 2e8  # of all tensors: so many are compared layer by layer, which is slow
FOR_A_DETECTOR = "For a YOLO's mAP, give --task detect."


def evaluate(
    bundle: Bundle, model: Path, data: Path, preprocess: str | None = None, detecting: Detecting | None = None
) -> Evaluation:
    """Compare a bundle with the TFLite or ONNX file `model`, on the samples in `data`.

    Raises InputError if the model or the data does not fit the bundle, and BlockedError if the bundle is a bare
    contract or an extra is not installed.
    """
    graph = bundle.graph
    if graph.is_contract:
        raise BlockedError(
            f"{bundle.source}: its graph is a bare contract, which does not say what the NBG computes",
            "Build a bundle from the model, with `scons model=FILE`, and evaluate that.",
        )
    arithmetic = bundle.arithmetic or choose_arithmetic(graph, None, None)  # with no rules, all results are ideal
    reference = Reference(graph, arithmetic)
    folded = graph.source.folded if graph.source else None
    original, names = original_of(model, _unfolded(graph, folded) if folded else graph, computed_tensors(reference))
    floats = [x for x in graph.inputs if x in names and original.file.source.dtype(x) == "float32"]
    floats = list(graph.source.float_inputs) if graph.source else floats
    wanted = {x.name: Input(x.shape, "float32" if x.name in floats else x.dtype) for x in graph.select(graph.inputs)}
    file, scores = open_data(data, _preprocess(graph, preprocess)), score_outputs(graph)
    given = file.samples(wanted, [x for x, _ in graph.state], scores[0].size if scores else 0)
    losses = Losses(reference, given[0], labelled_output(graph, given, str(data)))
    tensors, boxes = graph.by_name, Detections(graph, file, detecting) if detecting else None
    samples = given.map(lambda s: {x: tensors[x].dequantise(v) if v.dtype.kind != "f" else v for x, v in s.items()})
    samples = replace(samples, read=lru_cache(1)(samples.read))  # each is read for both sides

    def from_the_model() -> Iterator[Arrays]:
        frames = (as_model_takes(each, graph, folded) for each in samples) if folded else samples
        for values in original.stream(frames, names.values()):
            if name := next((name for name, each in values.items() if not np.isfinite(each).all()), None):
                raise InputError(f"{model}: on this data it gives NaN or infinity in {name!r}")
            yield {ours: values[theirs] for ours, theirs in names.items() if theirs in values}

    step = math.ceil(len(samples) * sum(x.size for x in graph.tensors if not x.is_constant) / LAYER_VALUES)
    for index, (sample, values) in enumerate(zip(counted(samples, "samples"), from_the_model(), strict=True)):
        label = None if samples.labels is None else samples.labels[index]
        found = losses.add(sample, values, label, by_layer=not index % step)
        if boxes:
            boxes.add(values, found)
    computed = {name for node in graph.nodes if not is_plain_copy(graph, node) for name in node.outputs}
    return Evaluation(
        model=GivenFile(name=_name(model), sha256=original.file.sha256),
        data=GivenFile(name=_name(data), sha256=file.sha256),
        samples=len(samples),
        reference="chip" if arithmetic.chip else "ideal",
        unmodelled=arithmetic.unmodelled,
        inputs=losses.inputs(),
        outputs=losses.outputs(),
        accuracy=boxes.accuracy() if boxes else losses.accuracy(),
        layers=losses.layers(),
        uncompared=len(computed.difference(losses.compared)),
        labels=boxes.describe_labels() if boxes else _why_unlabelled(graph, file) if given.labels is None else "",
    )


def require_scores(graph: Graph) -> None:
    """For `--at-least`, before anything is computed."""
    if not score_outputs(graph):
        found = ", ".join(str(list(y.shape)) for y in graph.select(stream_view(graph).outputs))
        raise InputError(
            f"--at-least: expected an output that is one row of class scores, found {found}",
            f"{FOR_A_DETECTOR} Otherwise leave it out, and judge by the SNR.",
        )


def _why_unlabelled(graph: Graph, data: Data) -> str:
    """Empty where nothing suggests that an accuracy was expected."""
    if not isinstance(data, Folder):
        return ""
    listing = listing_in(data.root)
    if not score_outputs(graph):
        why = "none are read, so there is no accuracy: no output is one row of class scores"
        return f"{why}. {FOR_A_DETECTOR}" if data.pictures else why if listing else ""
    if not listing:
        return ""
    if data.sounds and graph.state:
        return f"{listing.name} is not read, so there is no accuracy: each sound is a stream of many samples"
    return (
        f"none, so there is no accuracy: {listing.name} gives no file's class, and the files are in no subfolders\n"
        "Move each into its class's subfolder, or write lines of a file's name and its class's number."
    )


def _unfolded(graph: Graph, folded: Folded) -> Graph:
    """With the model's own input in place of the pixels, so that the model's tensors can be found for it."""
    own, (pixels,) = Tensor(name=folded.name, shape=folded.shape, dtype="float32"), stream_view(graph).inputs
    inputs = tuple(own.name if name == pixels else name for name in graph.inputs)
    return graph.replace(tensors=(*(x for x in graph.tensors if x.name != own.name), own), inputs=inputs)


def _preprocess(graph: Graph, given: str | None) -> Preprocess | None:
    sealed, asked = graph.source.preprocess if graph.source else None, load_preprocess(given) if given else None
    own = graph.source.folded.preprocess if graph.source and graph.source.folded else sealed
    if own and asked and own != asked:
        found = (sealed or own).describe()
        found += f", which its graph turns into {own.describe_values()}" * (own != sealed)
        raise InputError(f"--preprocess: the bundle seals another: {found}", "Leave it out.")
    return sealed or asked


def labelled_output(graph: Graph, samples: Samples, source: str) -> str:
    if (labels := samples.labels) is None:
        return ""
    if (scores := next(iter(score_outputs(graph)), None)) is None:
        found = f"no output of {graph.name} is one list of class scores"
        raise InputError(f"{source}: {LABELS!r}: {found}", "Leave the labels out.")
    if labels.min() < 0 or labels.max() >= scores.size:
        expected = f"classes of {scores.name!r}, from 0 to {scores.size - 1}"
        raise InputError(f"{source}: {LABELS!r}: expected {expected}, found {labels.min()} to {labels.max()}")
    return scores.name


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


def _name(path: Path) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    named = path.resolve() if path.name in {"", ".."} else path
    return named.name.encode(errors="replace").decode()
