"""From a translated graph, whose tensors may be float32, to one that the NPU can run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from npuseal.data.noise import noise
from npuseal.graph.model import Arrays, Encoding, Graph, Range
from npuseal.graph.passes import run_passes, tidy
from npuseal.quantise import Method
from npuseal.quantise.biases import correct_biases
from npuseal.quantise.encodings import fitting, lacking, leader_of, spread, with_encodings
from npuseal.quantise.equalise import equalise
from npuseal.quantise.legalise import legalise
from npuseal.quantise.ranges import PERCENTILE, known_ranges, observed_ranges
from npuseal.quantise.state import unpack_state, with_matching_state, with_state_values
from npuseal.text import count

NOISE_SAMPLES = 32
NOISE_MARGIN = 1.5  # real inputs may drive a network further than noise does


@dataclass(frozen=True)
class Quantised:
    graph: Graph  # valid, and after the passes
    notes: list[str]  # each way in which it is not quite the model
    guessed: list[str] = field(default_factory=list)  # the tensors whose ranges were found with noise


def calibrate(graph: Graph, samples: Sequence[Arrays], method: Method) -> Quantised:
    """`samples` has real inputs. If it leaves the state out, they are the frames of a stream."""
    notes = []
    for x, y in (pair for pair in graph.state if pair[0] not in samples[0] and pair[0] in lacking(graph)):
        before, graph = graph, unpack_state(graph, x, y)
        parts = len(graph.state) - len(before.state) + 1
        notes += [f"the state {x!r} is split into {parts}, each with a scale of its own"] * (parts > 1)
    graph = spread(tidy(graph))
    if method == "float16":
        halves = dict.fromkeys(lacking(graph), Encoding(dtype="float16"))
        return _finished(with_encodings(graph, halves), [*notes, "every tensor is rounded to float16"])
    samples = with_state_values(graph, samples)
    graph, pairs = equalise(graph, samples)
    notes += [f"the channels' ranges are equalised across {count(pairs, 'pair')} of layers"] * bool(pairs)
    ranges = observed_ranges(graph, _in_need_of_a_range(graph), samples, is_robust=method == "percentile")
    before, graph = graph, correct_biases(graph, samples)
    notes += ["biases are corrected for the rounding of their weights"] * (graph is not before)
    less = f", less {100 - PERCENTILE:.2g}% at each end" * (method == "percentile")
    notes += [f"quantised to {_usual_type(graph)}, with the ranges that {count(len(samples), 'sample')} reached{less}"]
    return _finished(_with_ranges(graph, ranges), notes)


def complete(graph: Graph) -> Quantised:
    """With no samples, for a quantised model whose exporter may have left some tensors without a scale."""
    graph = spread(graph)
    if not (names := _in_need_of_a_range(graph)):
        return _finished(graph, [])
    known = known_ranges(graph)
    ranges = {name: known[name] for name in names if name in known}
    if guessed := [name for name in names if name not in known]:
        reached = observed_ranges(graph, guessed, noise(graph, NOISE_SAMPLES, known), is_robust=False)
        ranges |= {name: (low * NOISE_MARGIN, high * NOISE_MARGIN) for name, (low, high) in reached.items()}
    note = f"{count(len(names), 'tensor')}, such as {names[0]!r}, had no scale. Each is now {_usual_type(graph)}"
    return _finished(_with_ranges(graph, ranges), [note], guessed)


def _in_need_of_a_range(graph: Graph) -> list[str]:
    return [name for name in lacking(graph) if leader_of(graph, name) is None]


def _usual_type(graph: Graph) -> str:
    return next(
        (
            x.dtype
            for x in graph.tensors
            if not x.is_constant and x.dtype in {"uint8", "int8"} and x.name in graph.producers
        ),
        "uint8",
    )


def _with_ranges(graph: Graph, ranges: Mapping[str, Range]) -> Graph:
    """The input of a pair of state takes the encoding of its output, if that has one of its own."""
    state, dtype = dict(graph.state), _usual_type(graph)
    encodings = {name: fitting(*each, dtype) for name, each in ranges.items()}
    graph = spread(with_encodings(graph, {name: each for name, each in encodings.items() if name not in state}))
    own = {x: graph.by_name[y] for x, y in state.items() if x in encodings and not graph.by_name[y].is_float}
    return spread(with_encodings(graph, {x: own.get(x, encodings[x]) for x in state if x in encodings}))


def _finished(graph: Graph, notes: list[str], guessed: Sequence[str] = ()) -> Quantised:
    graph, more = legalise(graph)
    return Quantised(run_passes(with_matching_state(graph)), [*notes, *more], list(guessed))
