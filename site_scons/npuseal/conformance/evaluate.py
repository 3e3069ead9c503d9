"""Run the user's data through the original model and the chip's reference, and keep evidence of the difference."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from npuseal.backend.chip.arithmetic import choose_arithmetic
from npuseal.backend.chip.reference import Reference
from npuseal.backend.chip.rules import is_plain_copy
from npuseal.bundle.evidence import Evidence
from npuseal.bundle.seal import Bundle
from npuseal.conformance.counterparts import original_of
from npuseal.conformance.evaluation import Evaluation, GivenFile
from npuseal.conformance.fidelity import is_scores
from npuseal.conformance.losses import Losses, computed_tensors
from npuseal.data.samples import LABELS, ArrayFile, Input, Samples
from npuseal.errors import BlockedError, InputError
from npuseal.execution.evidence import now, write_evidence
from npuseal.graph.model import Arrays, Graph


def evaluate(bundle: Bundle, model: Path, data: Path, progress: Callable[[int, int], None]) -> Evaluation:
    """Compare a bundle with the TFLite or ONNX file `model`, on the samples in `data`.

    `progress` is told how many samples are done, and of how many. Raises InputError if the model or the data does
    not fit the bundle, and BlockedError if the bundle is a bare contract or an extra is not installed.
    """
    graph = bundle.graph
    if graph.is_contract:
        raise BlockedError(
            f"{bundle.source}: its graph is a bare contract, which does not say what the NBG computes",
            "Build a bundle from the model, with `scons model=FILE`, and evaluate that.",
        )
    arithmetic = bundle.arithmetic or choose_arithmetic(graph, None, None)  # with no rules, all results are ideal
    reference = Reference(graph, arithmetic)
    original, names = original_of(model, graph, computed_tensors(reference))
    floats = [x for x in graph.inputs if x in names and original.file.source.dtype(x) == "float32"]
    floats = list(graph.source.float_inputs) if graph.source else floats
    wanted = {x.name: Input(x.shape, "float32" if x.name in floats else x.dtype) for x in graph.select(graph.inputs)}
    given = (file := ArrayFile(data)).samples(wanted, optional=[x for x, _ in graph.state])
    losses = Losses(reference, given[0], labelled_output(graph, given, str(data)))
    tensors = graph.by_name
    samples = given.map(lambda s: {x: tensors[x].dequantise(v) if v.dtype.kind != "f" else v for x, v in s.items()})

    def from_the_model() -> Iterator[Arrays]:
        for values in original.stream(samples, names.values()):
            if name := next((name for name, each in values.items() if not np.isfinite(each).all()), None):
                raise InputError(f"{model}: on this data it gives NaN or infinity in {name!r}")
            yield {ours: values[theirs] for ours, theirs in names.items() if theirs in values}

    for index, (sample, values) in enumerate(zip(samples, from_the_model(), strict=True)):
        progress(index, len(samples))
        losses.add(sample, values, None if samples.labels is None else samples.labels[index])
    computed = {name for node in graph.nodes if not is_plain_copy(graph, node) for name in node.outputs}
    return Evaluation(
        model=GivenFile(name=_name(model), sha256=original.file.sha256),
        data=GivenFile(name=_name(data), sha256=file.sha256),
        samples=len(samples),
        reference="chip" if arithmetic.chip else "ideal",
        unmodelled=arithmetic.unmodelled,
        inputs=losses.inputs(),
        outputs=losses.outputs(),
        accuracy=losses.accuracy(),
        layers=losses.layers(),
        uncompared=len(computed.difference(losses.compared)),
    )


def labelled_output(graph: Graph, samples: Samples, source: str) -> str:
    if (labels := samples.labels) is None:
        return ""
    if (scores := next(filter(is_scores, graph.select(graph.outputs)), None)) is None:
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
    return path.name.encode(errors="replace").decode()
