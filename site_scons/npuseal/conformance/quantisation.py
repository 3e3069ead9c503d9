"""Link 2: quantisation must leave every output, and the samples must be fit to calibrate on."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.chip.reference import Reference
from npuseal.conformance import fidelity
from npuseal.conformance.results import Exact, Fidelity, Result, Unjudged, Within, Wrong
from npuseal.data.noise import noise
from npuseal.data.samples import Samples
from npuseal.findings import LOST_OUTPUT, ODD_SAMPLES
from npuseal.graph.model import Arrays, Graph
from npuseal.graph.ops import operation_of
from npuseal.graph.oracle import Oracle
from npuseal.graph.state import stream_view
from npuseal.progress import counted

LOST_DB = 10
ALSO_LOST_DB = 6  # below what the model's own rounding leaves, where that is all that there is to go by
LOST_CODES = 4  # a part of an output that spans fewer says next to nothing
OUTLIER = 10  # times the size of the next sample
MADE_UP_FRAMES, MEASURED_SAMPLES = 4, 64

Stream = Callable[[Iterable[Arrays]], Iterable[Arrays]]  # from a model's real inputs to its real outputs


def judge_quantisation(
    translated: Graph,
    graph: Graph,
    samples: Samples | None = None,
    original: Stream | None = None,
    arithmetic: Arithmetic | None = None,
) -> tuple[Fidelity, list[Result]]:
    """Measure `graph` against the `original` model, or else against the graph that it was made from."""
    view = stream_view(graph)
    own = view.with_tensors(x for x in translated.select(view.inputs) if not x.is_float)  # 16 bits get a wider range
    frames: Sequence[Arrays] = samples or noise(own, MADE_UP_FRAMES * (8 if graph.state else 1))
    if samples and not graph.state:
        frames = samples.spread(MEASURED_SAMPLES)

    def computed(by: Graph) -> Iterator[Arrays]:
        compute = Reference(by, arithmetic) if arithmetic and by is graph else Oracle(by)
        return fidelity.outputs_of(by, compute, counted(frames, "measuring against the model"))

    def measured(found: Iterable[Arrays]) -> Fidelity:
        outputs = fidelity.measure(graph, original(frames) if original else computed(translated), found)
        reference: Literal["chip", "ideal"] = "chip" if arithmetic else "ideal"
        return Fidelity(samples=len(frames), are_made_up=not samples, reference=reference, outputs=outputs)

    if samples:
        return (ours := measured(computed(graph))), judge_outputs(graph, ours)
    found, unchanged = list(computed(graph)), list(computed(translated))
    if all(np.array_equal(a[y], b[y]) for a, b in zip(found, unchanged, strict=True) for y in view.outputs):
        return measured(found), [Exact(detail="the model's own scales and weights")]
    return (ours := measured(found)), judge_outputs(graph, ours, measured(unchanged))


def judge_outputs(graph: Graph, found: Fidelity, unchanged: Fidelity | None = None) -> list[Result]:
    """`unchanged` is of the model's own quantisation, whose rounding alone can be far off on made-up inputs."""
    results: list[Result] = [Wrong(where=where, finding=LOST_OUTPUT) for where in underresolved_concat_inputs(graph)]
    for index, output in enumerate(found.outputs):
        before = unchanged.outputs[index].snr_db if unchanged else None
        if output.snr_db is not None and output.snr_db < min(
            LOST_DB, (math.inf if before is None else before) - ALSO_LOST_DB
        ):
            where = f"the output {output.name!r} is lost: its signal is only {output.snr_db:.1f} dB above its error"
            results.append(Wrong(where=where, finding=LOST_OUTPUT))
    return results or [
        Within(bound=LOST_DB, unit="dB", detail=f"no output is lost: none has sunk to {LOST_DB} dB above its error")
    ]


def underresolved_concat_inputs(graph: Graph) -> Iterator[str]:
    """A Concat gives all its parts one scale, and a large part's signal hides that a small one has none left."""
    final = {name: name for name in graph.outputs}  # the tensors that are only moved on their way to an output
    for node in reversed(graph.nodes):
        output = next((final[name] for name in node.outputs if name in final), None)
        if output is None or not operation_of(node).is_data_movement:
            continue
        final |= dict.fromkeys(node.inputs, output)
        y = graph.by_name[output]
        for part in graph.select(node.inputs) if len(node.inputs) > 1 and not y.is_float else ():
            span, step = np.ptp(part.span), float(y.resolution(y.span))
            if not part.is_constant and span < LOST_CODES * step:
                found = f"it spans {span:.3g}, and one code there is {step:.3g}"
                yield f"{part.name!r} is lost in the output {output!r}: {found}"


def judge_samples(samples: Sequence[Arrays], names: Sequence[str], calibrated: Sequence[str]) -> Iterator[Unjudged]:
    """`names` are the samples', for people. The inputs `calibrated` get their ranges from them."""
    first = samples[0]
    rows = [[(each[x].min(), each[x].max(), np.array_equal(each[x], first[x])) for x in first] for each in samples]
    lows, highs, are_first = np.transpose(rows, (2, 1, 0))
    if len(samples) > 1 and are_first.all():
        yield Unjudged(why=f"all {len(samples):,} samples are the same", finding=ODD_SAMPLES)
        return
    for x, low, high in zip(first, lows, highs, strict=True):
        if x in calibrated and low.min() == high.max() and len(samples) * first[x].size > 1:
            yield Unjudged(why=f"the input {x!r} is {low[0]:g} throughout", finding=ODD_SAMPLES)
        peaks = np.maximum(-low, high)
        order = np.argsort(-peaks, kind="stable")[: len(peaks) // 4 + 1]
        gaps = np.flatnonzero((peaks[order[:-1]] > OUTLIER * peaks[order[1:]]) & (peaks[order[1:]] > 0))
        if x in calibrated and gaps.size:
            odd = " and ".join(names[index] for index in order[: gaps[-1] + 1][:3])
            found = (
                f"reaches {peaks[order[0]]:.3g} in {odd}, and at most {peaks[order[gaps[-1] + 1]]:.3g} in the others"
            )
            yield Unjudged(why=f"the input {x!r} {found}", finding=ODD_SAMPLES)
