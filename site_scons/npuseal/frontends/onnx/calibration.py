"""Quantise a model on samples of its inputs, and measure what that has cost."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from npuseal.errors import InputError
from npuseal.frontends import Method
from npuseal.frontends.onnx.biases import correct_biases
from npuseal.frontends.onnx.equalise import equalise
from npuseal.frontends.onnx.quantiser import Quantiser
from npuseal.frontends.onnx.runner import Runner, nodes_for
from npuseal.frontends.onnx.samples import Sample
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Array, Graph
from npuseal.graph.oracle import Oracle

MEASURED_SAMPLES = 8
MEASURED_FRAMES = 64  # of a stream, where errors gather in the state
LOST_DECIBELS = 10
LOST_CODES = 4  # a part of an output that spans fewer says next to nothing
ADVICE = "Try --method percentile or float16, or end the graph earlier with --outputs."


def calibrate(
    source: OnnxModel,
    samples: Sequence[Sample],
    method: Method = "minmax",
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> OnnxModel:
    """Only what `outputs` need is quantised, and the tensors at both ends keep their names and values."""
    kept, ends = [*inputs, *outputs], outputs or source.outputs
    if source.is_quantised:
        if method == "float16" or not Quantiser(source, nodes_for(source, ends), kept).missing:
            raise InputError(f"{source.name} is already quantised", "Leave out --calibrate.")
    elif method == "float16":
        return source.rewritten(source.model, ["every tensor is rounded to float16"], is_float16=True)
    else:
        source = equalise(source, nodes_for(source, ends), samples, kept)
        source = correct_biases(source, nodes_for(source, ends), samples)
    return Quantiser(source, nodes_for(source, ends), kept).quantise(samples, method)


def frames_of(
    original: OnnxModel, graph: Graph, samples: Sequence[Sample]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """For a few of the samples, the graph's inputs as codes and the model's own outputs as real numbers."""
    run = Runner(original, graph.inputs + graph.outputs)
    chosen = samples[:MEASURED_FRAMES] if graph.state else samples[:: -(-len(samples) // MEASURED_SAMPLES)]
    results = [run(sample) for sample in chosen]
    values = {name: np.stack([each[name] for each in results]) for name in run.wanted}
    is_codes = {name: each.dtype.kind != "f" for name, each in values.items()}
    inputs = {
        x.name: values[x.name] if is_codes[x.name] else x.quantise(values[x.name]) for x in graph.select(graph.inputs)
    }
    return inputs, {
        y.name: y.dequantise(values[y.name]) if is_codes[y.name] else values[y.name]
        for y in graph.select(graph.outputs)
    }


def measure(graph: Graph, inputs: dict[str, Array], expected: dict[str, Array]) -> tuple[list[str], list[str]]:
    """Returns a note on how near each output is to the original's, and a warning for whatever is lost."""
    found, notes, warnings = _streamed(graph, inputs), [], list(_drowned(graph))
    for y in graph.select([name for name in graph.outputs if name not in dict(graph.state).values()]):
        wanted = expected[y.name].astype(np.float64)
        noise = float(np.mean((y.dequantise(found[y.name]) - wanted) ** 2))
        signal = float(np.var(wanted) or np.mean(wanted**2))
        decibels = 10 * math.log10(max(signal, 1e-30) / noise) if noise else math.inf
        notes.append(f"{y.name!r} has a signal-to-noise ratio of {decibels:.1f} dB against the original model")
        if decibels < LOST_DECIBELS:
            warnings.append(
                f"the output {y.name!r} is lost: its signal is only {decibels:.1f} dB above its error. {ADVICE}"
            )
    return notes, warnings


def _streamed(graph: Graph, inputs: dict[str, Array]) -> dict[str, Array]:
    oracle, results = Oracle(graph), []
    state: dict[str, Array] = {}
    for frame in zip(*inputs.values(), strict=True):
        results.append(oracle(dict(zip(inputs, frame, strict=True)) | state))
        state = {x: results[-1][y] for x, y in graph.state}
    return {name: np.stack([each[name] for each in results]) for name in graph.outputs}


def _drowned(graph: Graph) -> Iterator[str]:
    """A Concat gives all its parts one scale, and a large part's signal hides that a small one has none left."""
    final = {name: name for name in graph.outputs}  # the tensors that are only moved on their way to an output
    for node in reversed(graph.nodes):
        output = next((final[name] for name in node.outputs if name in final), None)
        if output is None or node.op not in {"Concat", "Reshape", "Transpose", "Slice", "Split"}:
            continue
        final |= dict.fromkeys(node.inputs, output)
        y = graph.by_name[output]
        for part in graph.select(node.inputs) if node.op == "Concat" and y.scales else ():
            if not part.is_constant and np.ptp(part.span) < LOST_CODES * y.scales[0]:
                yield (
                    f"{part.name!r} is lost in the output {output!r}: it spans {np.ptp(part.span):.3g}, and one code "
                    f"there is {y.scales[0]:.3g}. Make it an output of its own with --outputs, or use --method float16."
                )
