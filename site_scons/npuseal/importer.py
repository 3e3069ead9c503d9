"""From a model's file to a graph: translate it, check that, quantise it, and check that too."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from npuseal.conformance.quantisation import Stream, judge_quantisation, judge_samples
from npuseal.conformance.results import Source, Unjudged, require_accepted
from npuseal.data.arrays import format_npz
from npuseal.data.folders import Data, load_preprocess, open_data
from npuseal.data.noise import noise
from npuseal.data.samples import Input, Samples
from npuseal.errors import InputError, RefusedError
from npuseal.execution.settings import Settings
from npuseal.findings import GUESSED_RANGE, parse_findings
from npuseal.frontends.models import ModelFile, read_model
from npuseal.graph.model import Arrays, Graph, PerChannel, Shape
from npuseal.graph.state import stream_view
from npuseal.graph.timeouts import is_large
from npuseal.graph.validate import validate
from npuseal.project import Project
from npuseal.quantise import DEFAULT_BUDGET, DEFAULT_METHOD, Method, quantiser
from npuseal.quantise.encodings import lacking, spread
from npuseal.quantise.pixels import Pixels
from npuseal.quantise.ranges import known_ranges
from npuseal.quantise.state import with_state_values
from npuseal.text import count, require_name

if TYPE_CHECKING:
    from onnx import ModelProto

    from npuseal.conformance.original import Original
    from npuseal.conformance.probes import Prober

logger = logging.getLogger(__name__)

TRIED_FRAMES = 3  # for the translation
VECTORS = 4  # of the samples
HOW_TO_ACCEPT = "accept={0}, or for `npuseal import`, --accept {0}"
GIVE_SAMPLES = "Give samples of its inputs, in a folder or a .npz file: --calibrate DATA, or for scons, calibrate=DATA."
File = str | os.PathLike[str]


@dataclass(frozen=True)
class QuantisedModel:
    graph: Graph
    floats: frozenset[str]  # the inputs and outputs that are floats in the model

    @cached_property
    def model(self) -> "ModelProto":
        """The graph as ONNX, in QDQ form."""
        from npuseal.frontends.onnx.export import export

        return export(self.graph, self.floats)


@dataclass(frozen=True)
class Imported:
    """What `import_model` gives.

    Attributes:
        graph: The model as a graph, after the passes. Its `source` has what the checks found.
        notes: Every way in which the graph is not quite the model, such as a float input that became codes.
        source: Its `model` is the quantised model as ONNX.
        vectors: With `seal_samples`, a few samples as the contents of a .npz file of vectors, by its name.
        samples: The same few as packed frames, for a build to try and not to seal.

    """

    graph: Graph
    notes: list[str]
    source: QuantisedModel
    vectors: dict[str, bytes]
    samples: bytes = b""


def import_model(
    path: File,
    name: str,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    calibrate: File | None = None,
    preprocess: File | None = None,
    takes_pixels: bool = False,
    method: Method = DEFAULT_METHOD,
    budget: float = DEFAULT_BUDGET,
    target: str = "sim",
    project: Project | None = None,
    settings: Settings | None = None,
    shapes: Mapping[str, Shape] | None = None,
    state: Mapping[str, str] | None = None,
    stream: str = "",
    tolerance: int = 0,
    per_channel: PerChannel | None = None,
    accept: Sequence[str] = (),
    seal_samples: bool = False,
) -> Imported:
    """Read a TFLite or ONNX file as a graph, and check it against the file in its own runtime. Nothing is written.

    Args:
        path: The model's file.
        name: The graph's name.
        inputs: Names of the model's tensors to start at, in order. By default, its inputs.
        outputs: Names of the model's tensors to end at, in order. By default, its outputs.
        calibrate: Samples of its inputs: a .npz or .npy file, or a folder of pictures or WAV files.
        preprocess: How a picture becomes the input: a preset's name, or a TOML file.
        takes_pixels: Whether the graph is to take RGB bytes, and normalise them itself.
        method: How to quantise it: `search`, or at one width by `minmax`, `percentile` or `float16`.
        budget: The most cycles that the search may spend, as a multiple of those of the graph in 8 bits.
        target: The chip whose cycles and arithmetic the search goes by.
        project: Where that target is defined. By default, the current folder's.
        settings: What isolates the vendor's compiler, which the search runs.
        shapes: For an input whose sizes the model leaves open, its shape. By default, that of its samples.
        state: For an input of a streaming model, the output that feeds it. A TFLite model's own state is found.
        stream: The name or index of the time axis of an ONNX model that is to take a frame at a time.
        tolerance: The graph's tolerance, in codes.
        per_channel: `nn` moves per-channel layers to the NN engine, and `shader` leaves them as they are.
        accept: The ids of findings that are to refuse nothing.
        seal_samples: Whether a few of the samples are to become vectors, which ship with the bundle.

    Returns:
        The graph, and notes on it.

    Raises:
        InputError: A file is damaged or cannot be read, or a name is wrong.
        RefusedError: The model has operators that a graph cannot hold, or a check has a finding that is not accepted.
        BlockedError: The extra that reads this format is not installed.

    """
    require_name(name, "a graph's name")
    accepted, how = parse_findings(accept), load_preprocess(preprocess) if preprocess else None
    if takes_pixels and not how:
        raise InputError("input=pixels needs to know the model's normalisation", "Give preprocess= or --preprocess.")
    data = open_data(Path(calibrate), how) if calibrate else None
    file = read_model(Path(path), shapes, [*inputs, *outputs], data.shapes if data else lambda _: {}, stream)
    from npuseal.conformance.original import Original
    from npuseal.conformance.translation import judge_translation
    from npuseal.frontends.onnx.part import DoesNotFitError, take_part
    from npuseal.regions import ImportOptions, offer_largest_part

    file.source.add_state(state or {})
    try:
        part = take_part(file.source, name, inputs, outputs)
    except DoesNotFitError as error:
        options = ImportOptions(
            Path(calibrate) if calibrate else None, method, shapes or {}, os.fspath(preprocess or "")
        )
        raise RefusedError(error.message, offer_largest_part(file.source, name, options, inputs, outputs)) from None
    original, subject = Original(file, part.graph), f"{path} cannot be taken as it is"
    samples = samples_for(original, data) if data else None
    _require_ranges(str(path), part.graph, method if samples else None)
    translation = judge_translation(original, part, _frames_to_try(part.graph, samples))
    results = [*judge_samples(samples, samples.names, lacking(part.graph))] if samples else []
    require_accepted(subject, [translation, *results], accepted, HOW_TO_ACCEPT)

    translated, outputs = part.graph, stream_view(part.graph).outputs
    is_runnable = not isinstance(translation, Unjudged)
    model: Stream = partial(original.stream, names=outputs)
    pixels = Pixels(translated, how) if how and (takes_pixels or not how.sample_rate) else None  # it must fit
    if pixels and takes_pixels:
        translated, samples, model = pixels.graph, samples and samples.map(pixels.from_model), pixels.feeding(model)

    logger.info("quantising %s", path)
    try:
        with tempfile.TemporaryDirectory(prefix="npuseal-") as logs:
            chip = partial(_chip, project, settings, target, Path(logs))
            quantised = quantiser.quantise(translated, samples, method, chip, budget, per_channel)
    except RefusedError as error:
        raise RefusedError(f"{path}: {error.message}", "" if logs in error.hint else error.hint) from None  # it is gone
    graph = quantised.graph.replace(per_channel=per_channel or "shader", tolerance=tolerance)
    validate(graph := file.source.with_own_names(graph))
    measured, verdicts = judge_quantisation(
        translated, graph, quantised.held_out or samples, model if is_runnable else None, quantised.arithmetic
    )
    if guessed := quantised.guessed:
        why = f"the range of {count(len(guessed), 'tensor')}, such as {guessed[0]!r}, could only be guessed from noise"
        verdicts.append(Unjudged(why=why, finding=GUESSED_RANGE))
    accepted = require_accepted(subject, [translation, *results, *verdicts], accepted, HOW_TO_ACCEPT)

    ends = [x for x in graph.select(graph.inputs + graph.outputs) if x.name in file.source.values]
    floats = frozenset(x.name for x in ends if file.source.dtype(x.name) == "float32")
    source = Source(
        model=file.sha256,
        samples=data.sha256 if data else None,
        graph=graph.digest,
        float_inputs=tuple(x for x in stream_view(graph).inputs if x in floats and not graph.by_name[x].is_float),
        preprocess=how.for_pixels if how and takes_pixels else how,
        folded=pixels.folded if pixels and takes_pixels else None,
        stream=stream,
        translation=translation,
        quantisation=(*results, *verdicts),
        fidelity=measured.model_copy(update={"are_held_out": bool(quantised.held_out)}) if is_runnable else None,
        choices=quantised.choices,
        accepted=accepted,
    )
    notes = [*file.source.notes, *quantised.notes, *_changed_types(file, graph)]
    few = _as_codes(graph, samples) if samples else {}
    vectors = {"calibration.npz": format_npz(few)} if few and seal_samples else {}
    unsealed = graph.pack(graph.inputs, few) if few and not seal_samples else b""
    return Imported(graph.replace(source=source), notes, QuantisedModel(graph, floats), vectors, unsealed)


def _chip(project: Project | None, settings: Settings | None, target: str, logs: Path) -> "Prober":
    from npuseal.conformance.probes import Prober

    return Prober.for_estimates(project or Project.here(), settings or Settings(), target, logs)


def samples_for(original: "Original", data: Data) -> Samples:
    """Real inputs of a part, from samples of the whole model's."""
    from npuseal.conformance.original import as_reals, as_stored
    from npuseal.frontends.onnx.convert import tensor_of
    from npuseal.frontends.onnx.values import is_used

    source, graph = original.file.source, original.graph
    for name in (each for each in source.inputs if source.shape(each) is None):
        raise InputError(f"{source.name}: the shape of {name!r} is not fixed", "Give it with --shape.")
    wanted = {name: Input(source.shape(name) or (), source.dtype(name)) for name in source.inputs}
    is_whole = all(x in wanted for x in graph.inputs)
    unread = [x for x in wanted if (x not in graph.inputs if is_whole else not is_used(source.value(x)))]
    samples = data.samples(wanted, optional=[*source.state, *unread])
    names = {x: original.counterpart(x) for x in graph.inputs if x in samples[0] or x not in source.state}
    if not is_whole:
        fed = [x for x in wanted if x in samples[0] or (x in source.state and original.runtime != "LiteRT")]
        ends = {x: tensor_of(source.value(x)) for x in samples[0] if wanted[x].dtype != samples[0][x].dtype}
        given = (s | {x: as_stored(ends[x], s[x], wanted[x].dtype) for x in ends} for s in map(dict, samples))
        values = list(original.run(fed, set(names.values()), given))
        samples = replace(samples, read=values.__getitem__)
    return samples.map(lambda sample: {x: as_reals(graph.by_name[x], sample[theirs]) for x, theirs in names.items()})


def _require_ranges(path: str, graph: Graph, method: Method | None) -> None:
    """`method` is None where there are no samples."""
    if method not in {None, "search"} and not lacking(spread(graph)):
        raise InputError(f"{path} is already quantised", "Leave out the method.")
    if method is None and (unknown := [x for x in graph.inputs if x not in known_ranges(spread(graph))]):
        is_float = all(each.is_float or each.is_index for each in graph.tensors)
        found = (
            "expected a quantised model, found only floats" if is_float else f"its input {unknown[0]!r} has no scale"
        )
        raise InputError(f"{path}: {found}", GIVE_SAMPLES)


def _frames_to_try(graph: Graph, samples: Samples | None) -> list[Arrays]:
    """Made-up inputs are louder than real ones, so that they reach a limit or a slope that those may not."""
    view = stream_view(graph)
    if not samples:
        return noise(view, TRIED_FRAMES * (2 if graph.state else 1), known_ranges(spread(graph)))
    real = list(samples.spread(TRIED_FRAMES - 1))
    ranges = {x: (min(each[x].min() for each in real), max(each[x].max() for each in real)) for x in real[0]}
    return [*real, *noise(graph, 2, ranges)[1:]]


def _changed_types(file: ModelFile, graph: Graph) -> Iterator[str]:
    view = stream_view(graph)
    for x in graph.select([name for name in view.inputs + view.outputs if name in file.source.values]):
        if (dtype := file.source.dtype(x.name)) != x.dtype:
            codes = " codes" * (x.quantisation != "none")
            yield f"{x.name!r} is {dtype} in the model, and {x.dtype}{codes} in the graph"


def _as_codes(graph: Graph, samples: Samples) -> Arrays:
    whole = with_state_values(graph, samples)
    few = [whole[index] for index in range(0, len(whole), -(-len(whole) // (2 if is_large(graph) else VECTORS)))]
    return {x.name: x.quantise(np.stack([each[x.name] for each in few])) for x in graph.select(graph.inputs)}
