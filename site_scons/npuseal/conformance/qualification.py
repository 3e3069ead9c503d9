"""What a build demands of a new NBG: that it equals the chip's reference, on vectors that would show if it did not."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np

from npuseal.backend.chip.reference import Reference
from npuseal.conformance import coverage
from npuseal.conformance.comparison import compare
from npuseal.conformance.probes import Probed, Prober
from npuseal.conformance.rounding import node_errors
from npuseal.conformance.user_vectors import Vectors
from npuseal.conformance.vectors import STANDARD
from npuseal.errors import NpusealError, RefusedError
from npuseal.execution.vendor import WrongResultsError
from npuseal.graph.model import Arrays, Graph
from npuseal.graph.state import State
from npuseal.graph.timeouts import is_large

logger = logging.getLogger(__name__)

STATE_FRAMES = 6
LOUD = "xorshift32"


@dataclass(frozen=True)
class Checked:
    expected: bytes  # where a node has no rule, the results that were checked in pieces
    inner: tuple[str, ...]  # the inner tensors that were compared too


def more_vectors(reference: Reference, given: Vectors) -> tuple[tuple[str, ...], bytes]:
    """The names and packed inputs of the given vectors, and of any that exercise the network more.

    A large graph's frame takes the simulator seconds, and has values enough. It gets a loud one and a quiet one,
    unless those have the same outputs.
    """
    graph = reference.graph
    if is_large(graph):
        is_kept = ~np.isin(given.names, [name for name in STANDARD if name != LOUD])
        inputs = {x: each[is_kept] for x, each in graph.unpack(graph.inputs, given.inputs).items()}
        few = Vectors(tuple(compress(given.names, is_kept)), graph.pack(graph.inputs, inputs), b"")
        names, packed = _with_chosen(reference, few, 1)
        if not coverage.is_constant(graph, reference.batch(graph.unpack(graph.inputs, packed))):
            return names, packed
    return _with_chosen(reference, given, coverage.MAX_CHOSEN)


def _with_chosen(reference: Reference, given: Vectors, most: int) -> tuple[tuple[str, ...], bytes]:
    graph = reference.graph
    chosen = coverage.choose_vectors(reference, graph.unpack(graph.inputs, given.inputs), most)
    packed = b"".join(frame[name].tobytes() for frame in chosen.values() for name in graph.inputs)
    names, frames = (*given.names, *chosen), graph.unpack(graph.inputs, given.inputs + packed)
    # Loud made-up frames can overflow float16, and the simulator aborts on an infinity.
    is_kept = ~(coverage.overflows(reference, frames) & np.isin(names, [*STANDARD[1:], *chosen]))
    return tuple(compress(names, is_kept)), graph.pack(graph.inputs, {x: each[is_kept] for x, each in frames.items()})


def reference_vectors(reference: Reference, given: Vectors, samples: bytes = b"") -> Vectors:
    """With the reference's answers, each node of which must be within its bound of the ideal. `samples` come last."""
    graph, (names, packed) = reference.graph, more_vectors(reference, given)
    names += ("a sample",) * (len(samples) // graph.frame_bytes(graph.inputs))
    packed, expected = packed + samples, b""
    for codes in reference.tensors(graph.unpack(graph.inputs, packed)):
        expected += graph.pack(graph.outputs, codes)
        if wrong := Probed({}, node_errors(reference, codes, codes)).first_wrong:
            raise RefusedError(
                f"{graph.name}: this chip's arithmetic is too coarse for {wrong.describe()}",
                "Give the node's tensors scales that are nearer to each other. If the product can bear the error, "
                "allow it with tolerance=N.",
            )
    return Vectors(names, packed, expected)


def check_results(reference: Reference, vectors: Vectors, observed: bytes, prober: Callable[[], Prober]) -> Checked:
    """`observed` is what the runner gave. Raises WrongResultsError, which names the first node at fault if it can."""
    graph = reference.graph
    inputs, outputs = graph.unpack(graph.inputs, vectors.inputs), graph.unpack(graph.outputs, observed)
    unmodelled = [step for step in reference.steps if not step.unit.is_exact]
    is_equal = observed == vectors.expected
    if not (is_equal or unmodelled):
        comparison = compare(graph.replace(tolerance=0), vectors.expected, observed)
        frame = comparison.first.frame if comparison.first else 0
        found = f"{comparison.describe()}, which is the vector {vectors.names[frame]!r}"
        raise _wrong(reference, f"disagrees with the chip's reference: {found}", inputs, frame, prober)

    # Where the whole network is equal, no rounding was forgiven, so none can have hidden a fault.
    edges = [name for step in unmodelled if not is_equal for name in (*step.inputs, *(y.name for y in step.outputs))]
    names = [*edges, *coverage.telling_tensors(reference, inputs)]
    inner = tuple(name for name in dict.fromkeys(names) if name in graph.producers and name not in graph.outputs)
    if inner:
        logger.info("%s: checking the inner tensors %s", graph.name, ", ".join(inner))
        try:
            probed = prober().probe(graph, inner, inputs)
        except RefusedError as error:
            error.message = f"{graph.name} ran, but the probe of its inner tensors failed: {error.message}"
            raise
        inner = probed.inner
    else:
        probed = Probed(outputs, node_errors(reference, inputs, outputs))
    if wrong := probed.first_wrong:
        raise _wrong(reference, f"is wrong by the time it reaches {wrong.describe()}", inputs, wrong.frame, prober)
    expected = graph.pack(graph.outputs, probed.outputs)
    if not (comparison := compare(graph if unmodelled else graph.replace(tolerance=0), expected, observed)).passed:
        raise WrongResultsError(
            f"{graph.name} is right in pieces, but gives other values as a whole: {comparison.describe()}",
            "The compiler fuses its nodes differently when it is whole. If the product can bear that error, allow it "
            "with tolerance=N.",
        )
    return Checked(expected, inner)


def check_state(
    graph: Graph, vectors: Vectors, run: Callable[[str, bytes, int], bytes], reference: Reference | None
) -> int:
    """Stream the first vectors, which the runner must answer as if it were handed the state. Returns how many.

    `run` takes a runner's mode, its input and the size of its output. Raises WrongResultsError.
    """

    def by_hand(inputs: Arrays) -> Arrays:
        reply = run("qualify", b"".join(inputs[x].tobytes() for x in graph.inputs), graph.frame_bytes(graph.outputs))
        return {name: frames[0] for name, frames in graph.unpack(graph.outputs, reply).items()}

    state, given = State(graph), graph.unpack(graph.inputs, vectors.inputs)
    order = np.arange(STATE_FRAMES) % len(vectors.names)
    inputs = graph.pack(state.view.inputs, {name: frames[order] for name, frames in given.items()})
    # State feeds any rounding back. So where that is not known, only the NBG itself can say what is right.
    is_exact = reference and all(step.unit.is_exact for step in reference.steps)
    expected = state.stream(reference if reference and is_exact else by_hand, inputs)
    comparison = compare(state.view.replace(tolerance=0), expected, run("stream", inputs, len(expected)))
    if not comparison.passed:
        raise WrongResultsError(
            f"{graph.name} is right on its vectors, but not in a stream that carries state: {comparison.describe()}"
        )
    return comparison.frames


def _wrong(
    reference: Reference, reason: str, inputs: Arrays, frame: int, prober: Callable[[], Prober]
) -> WrongResultsError:
    name, lines = reference.graph.name, []
    if not prober().context.device(prober().target).is_exclusive:  # a live device gets no more work after a failure
        with contextlib.suppress(NpusealError):  # the first failure is the one to report
            lines.append(prober().wrong_node(reference, {x: each[frame : frame + 1] for x, each in inputs.items()}))
    hint = "`npuseal trace` gives each node's error. Rewrite that node, or change its scales."
    return WrongResultsError("\n  ".join([f"{name} {reason}", *lines]), hint)
