"""Give a translated graph its encodings: with samples by one of the methods, or without by what the model has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from threadpoolctl import threadpool_limits

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.conformance.results import Choice
from npuseal.data.noise import noise
from npuseal.data.samples import Samples
from npuseal.graph.model import Encoding, Graph, PerChannel, Range
from npuseal.graph.passes import tidy
from npuseal.quantise import Method
from npuseal.quantise.encodings import fitting, group_of, lacking, spread, usual_type, with_own_encodings
from npuseal.quantise.equalise import equalise
from npuseal.quantise.floats import has_per_channel_layers, in_floats
from npuseal.quantise.gates import with_fused_gates
from npuseal.quantise.legalise import finish
from npuseal.quantise.per_channel import with_one_scale
from npuseal.quantise.ranges import PERCENTILE, known_ranges, observed_ranges
from npuseal.quantise.search import Chip, Search
from npuseal.quantise.state import unpack_state, with_state_values
from npuseal.quantise.statistics import float_layers, observe
from npuseal.quantise.weights import round_layer
from npuseal.text import count

NOISE_SAMPLES = 32
NOISE_MARGIN = 1.5  # real inputs may drive a network further than noise does
HELD_OUT_SHARE, MAX_HELD_OUT, MAX_HELD_OUT_FRAMES = 5, 40, 400  # one sample in so many judges, and is not fitted to


@dataclass(frozen=True)
class Quantised:
    """A valid graph, after the passes.

    Attributes:
        notes: Each way in which it is not quite the model.
        guessed: The tensors whose ranges were found with noise.
        held_out: The samples that it was not fitted to, if a search kept any apart.
        arithmetic: The chip's, if it was compiled.
        choices: Those that a search judged.

    """

    graph: Graph
    notes: list[str]
    guessed: list[str] = field(default_factory=list)
    held_out: Samples | None = None
    arithmetic: Arithmetic | None = None
    choices: tuple[Choice, ...] = ()


def quantise(
    graph: Graph,
    samples: Samples | None,
    method: Method,
    chip: Callable[[], Chip],
    budget: float,
    per_channel: PerChannel | None,
) -> Quantised:
    """With samples, the search also moves a quantised model's per-channel layers to the NN engine."""
    with threadpool_limits(limits=1):  # the order of a sum must not depend on the machine's cores
        if samples and method != "search":
            done = calibrate(graph, samples, method)
        elif (
            samples
            and has_per_channel_layers(graph)
            and per_channel != "shader"
            and not chip().target.takes_per_channel
        ):
            done = search(in_floats(graph), samples, chip(), budget, may_keep_per_channel=per_channel is None)
            done.notes.insert(0, "the model is quantised anew, so that its per-channel layers run on the NN engine")
        elif samples and lacking(spread(graph)):
            done = search(graph, samples, chip(), budget, may_keep_per_channel=per_channel != "nn")
        else:
            done = complete(graph)
    if per_channel == "nn" and (banded := with_one_scale(done.graph)) is not done.graph:
        return replace(done, graph=banded, arithmetic=None)
    return done


def search(graph: Graph, samples: Samples, chip: Chip, budget: float, *, may_keep_per_channel: bool) -> Quantised:
    """`samples` has real inputs. If it leaves the state out, they are the frames of a stream."""
    graph, notes = _prepared(graph, samples)
    whole, indexes = with_state_values(graph, samples), range(len(samples))
    if any(x not in samples[0] for x in graph.inputs):  # a stream is judged on its end
        apart = indexes[len(samples) - min(len(samples) // HELD_OUT_SHARE, MAX_HELD_OUT_FRAMES) :]
    else:
        step = max(HELD_OUT_SHARE, len(samples) // MAX_HELD_OUT)
        apart = indexes[step - 1 :: step]
    fitted = whole.at([index for index in indexes if index not in apart])
    held_out: Samples | None = samples.at(apart)
    graph = _equalised(graph, fitted, notes)
    searcher = Search(graph, fitted, held_out or samples, chip)
    best, seen = searcher.run(budget, may_keep_per_channel=may_keep_per_channel)
    ratio, wide = best.choice.cycles / seen[0].choice.cycles, best.choice.wide_nodes
    judged = f"judged on {len(apart) or 'the same'} by the arithmetic of {chip.target.name}"
    notes += [f"ranges and weights are fitted to {count(len(fitted), 'sample')}, and {judged}", *searcher.notes]
    notes += [
        f"{count(wide, 'node')} of {len(best.graph.nodes)} have 16 bits, for {ratio:.2f} times the cycles"
    ] * bool(wide)
    choices = tuple(each.choice.model_copy(update={"is_chosen": each is best}) for each in seen)
    held_out = None if graph.state or not held_out else held_out  # a state may go astray only late in a stream
    return Quantised(best.graph, notes + best.notes, [], held_out, best.arithmetic, choices)


def calibrate(graph: Graph, samples: Samples, method: Method) -> Quantised:
    """By one of the methods that give every tensor the same type."""
    graph, notes = _prepared(graph, samples)
    if method == "float16":
        graph, more = finish(with_own_encodings(graph, dict.fromkeys(lacking(graph), Encoding(dtype="float16"))))
        return Quantised(graph, [*notes, "every tensor is rounded to float16", *more])
    graph, dtype = _equalised(graph, samples := with_state_values(graph, samples), notes), usual_type(graph)
    ranges = observed_ranges(graph, _in_need_of_a_range(graph), samples, is_robust=method == "percentile")
    encoded, moments = _with_ranges(graph, ranges), observe(graph, samples)[1]
    for node in float_layers(graph):
        x, y = encoded.select([node.inputs[0], *node.outputs])
        if x.bits == y.bits == 8:
            x = x.model_copy(update={"dtype": y.dtype})
            encoded = encoded.with_tensors(round_layer(graph, node, moments[node.name], x))
    less = f", less {100 - PERCENTILE:.2g}% at each end" * (method == "percentile")
    graph, more = finish(encoded)
    notes += [f"quantised to {dtype}, with the ranges that {count(len(samples), 'sample')} reached{less}"]
    return Quantised(graph, notes + more)


def complete(graph: Graph) -> Quantised:
    """With no samples, for a quantised model whose exporter may have left some tensors without a scale."""
    graph = spread(with_fused_gates(graph))
    if not (names := _in_need_of_a_range(graph)):
        return Quantised(*finish(graph))
    known = known_ranges(graph)
    ranges = {name: known[name] for name in names if name in known}
    if guessed := [name for name in names if name not in known]:
        reached = observed_ranges(graph, guessed, noise(graph, NOISE_SAMPLES, known), is_robust=False)
        ranges |= {name: (low * NOISE_MARGIN, high * NOISE_MARGIN) for name, (low, high) in reached.items()}
    note = f"{count(len(names), 'tensor')}, such as {names[0]!r}, had no scale. Each is now {usual_type(graph)}"
    graph, more = finish(_with_ranges(graph, ranges))
    return Quantised(graph, [note, *more], guessed)


def _prepared(graph: Graph, samples: Samples) -> tuple[Graph, list[str]]:
    notes = []
    for x, y in (pair for pair in graph.state if pair[0] not in samples[0] and pair[0] in lacking(graph)):
        before, graph = graph, unpack_state(graph, x, y)
        parts = len(graph.state) - len(before.state) + 1
        notes += [f"the state {x!r} is split into {parts}, each with a scale of its own"] * (parts > 1)
    return spread(tidy(with_fused_gates(graph))), notes


def _equalised(graph: Graph, samples: Samples, notes: list[str]) -> Graph:
    graph, sets = equalise(graph, samples)
    notes += [f"the channels' ranges are equalised in {count(sets, 'place')}"] * bool(sets)
    return graph


def _in_need_of_a_range(graph: Graph) -> Sequence[str]:
    return [name for name in lacking(graph) if group_of(graph, name) == name]


def _with_ranges(graph: Graph, ranges: Mapping[str, Range]) -> Graph:
    return with_own_encodings(graph, {name: fitting(*each, usual_type(graph)) for name, each in ranges.items()})
