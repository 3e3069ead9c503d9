"""Compare a long run with its reference, a chunk at a time."""

from collections.abc import Iterable

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.chip.reference import Reference, reference_of
from npuseal.conformance.comparison import Comparison, compare
from npuseal.conformance.results import Unjudged
from npuseal.graph.model import Graph
from npuseal.graph.oracle import Oracle
from npuseal.graph.state import State
from npuseal.schema import Bytes


def allowed_error(graph: Graph, arithmetic: Arithmetic | None, *, carries_state: bool) -> int | None:
    """How many codes from the reference its nodes with no rule may put an output. None if there is no bound."""
    return _bound(reference_of(graph, arithmetic), carries_state=carries_state)


def _bound(reference: Reference | Oracle, *, carries_state: bool) -> int | None:
    if carries_state and not (isinstance(reference, Reference) and reference.is_state_exact):
        return None  # an error in the state grows from frame to frame
    return reference.error_bound if isinstance(reference, Reference) else 0


def compare_run(
    graph: Graph,
    arithmetic: Arithmetic | None,
    chunks: Iterable[tuple[Bytes, Bytes]],
    *,
    carries_state: bool = False,
) -> Comparison | Unjudged:
    """Compare what a runner gave with the reference. Each of `chunks` is some input frames and their outputs."""
    if graph.is_contract or graph.lacks_weights:
        return Unjudged(why="there is no oracle to compare with")
    reference, state = reference_of(graph, arithmetic), State(graph)
    bound = _bound(reference, carries_state=carries_state)
    allowed = (state.view if carries_state else graph).replace(tolerance=max(graph.tolerance, bound or 0))
    comparison = None
    for inputs, outputs in chunks:
        found = compare(
            allowed, state.stream(reference, inputs) if carries_state else reference.stream(inputs), outputs
        )
        comparison = comparison.followed_by(found) if comparison else found
    assert comparison is not None  # noqa: S101 - every run has a frame
    if bound is None and not graph.tolerance and comparison.differing:
        text = comparison.describe().partition(";")[0]
        return Unjudged(why=f"{text}; later nodes magnify the rounding of one with no rule. See `npuseal trace`")
    return comparison
