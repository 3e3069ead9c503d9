"""The verdict on a bundle: one result for each link, from what it seals."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.chip.reference import UNMODELLED_BOUND, Reference, reference_of
from npuseal.conformance.comparison import Comparison, compare
from npuseal.conformance.coverage import is_constant
from npuseal.conformance.results import WRITTEN, Exact, Link, Result, Unjudged, Within, Wrong, worst_of
from npuseal.findings import CONSTANT_OUTPUTS, LOST_OUTPUT, UNKNOWN_ENGINES
from npuseal.graph.model import Graph
from npuseal.schema import Bytes, Model
from npuseal.text import count

Where = Literal["host", "shipped", "original", "twin", "board"]  # the last four say which NBG ran

CONTRACT = Unjudged(why="a bare contract does not say what the NBG computes")
CONSTANT = Unjudged(why="every vector has the same outputs", finding=CONSTANT_OUTPUTS)
UNMATCHED = Unjudged(why="the compiler's log could not be matched to the nodes", finding=UNKNOWN_ENGINES)


def describe_unmodelled(graph: Graph, names: Sequence[str]) -> str:
    """The first few nodes with no rule. Each has its operation, since an exporter's name for it may suggest another."""
    ops = {node.name: node.op for node in graph.nodes}
    listed = ", ".join(f"{ops.get(name, 'node')} {name!r}" for name in names[:3]) + ", …" * (len(names) > 3)
    return f"{count(len(names), 'node')} with no rule ({listed})"


class Qualification(Model):
    ran_on: Literal["simulator", "device"] | None  # None: it could not be run, for `reason`
    nbg: Literal["shipped", "original", "twin"] = "shipped"  # the one that ran
    reason: str = ""
    vectors: tuple[str, ...]
    comparison: Comparison | None = None
    unmodelled: tuple[str, ...] | None = None  # nodes with no rule. None: it was held to the ideal result instead
    inner: tuple[str, ...] = ()  # tensors that were compared too, in a second NBG that shows them
    state_frames: int = 0  # the length of the stream in which the runner was seen to carry the graph's state
    samples: int = 0  # how many of the user's samples passed too. They are not sealed
    are_engines_known: bool = True

    def describe_reference(self, graph: Graph) -> str:
        """What the results were compared with."""
        inner = f"; {count(len(self.inner), 'inner tensor')} compared too" if self.inner else ""
        if self.unmodelled is None:
            return "the expected outputs"
        if not self.unmodelled:
            return f"the chip's own arithmetic, at every node{inner}"
        return f"the ideal result for {describe_unmodelled(graph, self.unmodelled)}{inner}"

    @property
    def warning(self) -> str:
        """For the end of a headline, where it cannot be missed."""
        return "" if self.ran_on else ", but it is NOT QUALIFIED"

    def describe(self) -> str:
        if self.comparison is None:
            return f"NOT QUALIFIED: {self.reason}"
        place = "on the simulator, not on hardware" if self.ran_on == "simulator" else "on a device"
        found = self.comparison.describe()
        if self.unmodelled:  # then no rule gives the expected bytes
            found = f"compared with the vendor's own results, which were checked in pieces: {found}"
        return f"{place}: {count(len(self.vectors), 'vector')}, {found}"


@dataclass(frozen=True)
class Verdict:
    link: Link
    results: list[Result]
    where: Where

    @property
    def result(self) -> Result:
        return worst_of(self.results)

    def as_json(self) -> dict[str, object]:
        return {"link": self.link, **self.result.model_dump(), "obtained_on": self.where}


def judge_links(
    graph: Graph, arithmetic: Arithmetic | None, run: Qualification, expected: Bytes, *, has_source: bool = True
) -> list[Verdict]:
    """`has_source` is false for a format that did not say whether its graph came from a model."""
    unknown = Unjudged(why="the npuseal that sealed it did not record this")
    unseen = CONTRACT if graph.is_contract else WRITTEN if has_source else unknown
    quantisation = [*(graph.source.quantisation if graph.source else [unseen]), *lost_outputs(graph.warnings)]
    return [
        Verdict("translation", [graph.source.translation if graph.source else unseen], "host"),
        Verdict("quantisation", quantisation, "host"),
        Verdict("rounding", [_rounding(graph, arithmetic, run)], "host"),
        Verdict("compilation", _compilation(graph, run, expected), _where(run)),
    ]


def lost_outputs(warnings: Iterable[str]) -> Iterator[Wrong]:
    """Formats 1 and 2 sealed these as warnings."""
    return (Wrong(where=each.partition(". ")[0], finding=LOST_OUTPUT) for each in warnings if " is lost" in each)


def recompute(graph: Graph, arithmetic: Arithmetic | None, inputs: Bytes, expected: Bytes) -> Comparison | Unjudged:
    """Compare sealed outputs with those that the sealed rules give."""
    if graph.is_contract:
        return CONTRACT
    reference = reference_of(graph, arithmetic)
    # The ideal result of a float may differ in its last bit from one processor to the next.
    bound = reference.error_bound if isinstance(reference, Reference) else max(graph.tolerance, 1)
    if bound is None:
        return Unjudged(why="later nodes magnify the rounding of one with no rule")
    allowed = max(bound, graph.tolerance) if bound else 0
    return compare(graph.replace(tolerance=allowed), reference.stream(inputs), expected)


def _where(run: Qualification) -> Where:
    return "board" if run.ran_on == "device" else run.nbg if run.ran_on else "host"


def _rounding(graph: Graph, arithmetic: Arithmetic | None, run: Qualification) -> Result:
    if graph.is_contract:
        return CONTRACT
    if run.ran_on is None:
        return Unjudged(why=run.reason)
    if arithmetic is None:
        detail = f"each output is within {count(graph.tolerance, 'code')} of the ideal result"
        return Within(bound=graph.tolerance, unit="codes", detail=detail)
    steps = Reference(graph, arithmetic).steps
    bounds = (math.ceil(step.bound / (256 if step.outputs[0].dtype == "int16" else 1)) for step in steps)
    if bound := max(graph.tolerance, *bounds):
        unit = ", counted in 8 bits," * any(step.outputs[0].dtype == "int16" for step in steps)
        detail = f"each node is within {count(bound, 'code')}{unit} of the ideal result"
        return Within(bound=bound, unit="codes", detail=detail)
    return Exact(detail="no node rounds")


def _compilation(graph: Graph, run: Qualification, expected: Bytes) -> list[Result]:
    if run.comparison is None:
        return [Unjudged(why=run.reason)]
    against = run.describe_reference(graph) + f"; {count(run.samples, 'sample')} too, not sealed" * bool(run.samples)
    results: list[Result] = [Exact(detail=f"equal to {against}")]
    if run.unmodelled or run.comparison.differing:
        bound = max(graph.tolerance, UNMODELLED_BOUND * bool(run.unmodelled))
        results = [Within(bound=bound, unit="codes", detail=f"within {count(bound, 'code')} of {against}")]
    results += [CONSTANT] * is_constant(graph, graph.unpack(graph.outputs, expected))
    return results + [UNMATCHED] * (not run.are_engines_known)
