"""Link 1: each operator of the graph must compute what the model's own runtime does.

Each is tried on the values that it really got in that runtime, so rounding does not add up, and a wrong translation
shows at its own operator.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npuseal.conformance.original import Original
from npuseal.conformance.results import Exact, Result, Unjudged, Within, Wrong
from npuseal.errors import InputError
from npuseal.findings import UNJUDGED_TRANSLATION, WRONG_TRANSLATION
from npuseal.frontends.onnx.part import Part
from npuseal.frontends.onnx.values import Operator
from npuseal.graph.model import Array, Arrays, Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.text import count

CODES = 2.0  # half a code of rounding, and what a runtime's integer kernels add to it
RELATIVE = 2.0**-10  # of a float tensor's largest value
HYBRID = 2.0**-5  # the same, where LiteRT rounds floats to 8 bits to multiply them by int8 weights


@dataclass(frozen=True)
class _Distance:
    """Of one tensor from the runtime's, as a share of what is allowed."""

    tensor: Tensor
    operators: tuple[Operator, ...]  # all since the last tensors that were compared
    share: float
    is_equal: bool


def judge_translation(original: Original, part: Part, frames: Sequence[Arrays]) -> Result:
    graph, runtime = part.graph, original.runtime
    try:
        runs = list(original.stream(frames, graph.by_name))
    except InputError as error:
        return Unjudged(why=error.message.removeprefix(f"{original.file.source.name}: "), finding=UNJUDGED_TRANSLATION)
    distances: list[_Distance] = []
    hybrids = {node.name for node in graph.nodes if runtime == "LiteRT" and _is_hybrid(graph, node)}
    for values, following in zip(runs, [*runs[1:], {}], strict=True):
        # A runtime that carries its own state shows what it carried only in the next frame.
        carried = {y: following[x] for x, y in graph.state if x in following and y not in values}
        distances += _distances(part, values | carried, hybrids)
    if wrong := next((each for each in distances if not each.share <= 1), None):
        names = " and ".join(f"{kind} {name!r}" for kind, name in wrong.operators[-3:])
        amount = (
            f"{wrong.share * RELATIVE:.2%} of its largest"
            if wrong.tensor.is_float
            else f"{wrong.share * CODES:.0f} codes"
        )
        found = "another class than" if wrong.tensor.is_index else f"values up to {amount} from those of"
        return Wrong(where=f"on the same inputs, {names} gives {found} {runtime}", finding=WRONG_TRANSLATION)
    operators = count(len({operator for each in distances for operator in each.operators}), "operator")
    if any(each.tensor.is_float for each in distances):
        bound = HYBRID if hybrids else RELATIVE
        detail = f"each of {operators} is within {bound:.1%} of {runtime}, on the values that it got there"
        return Within(bound=bound, unit="relative", detail=detail)
    if all(each.is_equal for each in distances):
        return Exact(detail=f"each of {operators} gives the codes that {runtime} does")
    detail = f"each of {operators} is within {CODES:.0f} codes of {runtime}, on the values that it got there"
    return Within(bound=CODES, unit="codes", detail=detail)


def _is_hybrid(graph: Graph, node: Node) -> bool:
    x, *others = graph.select(node.inputs)
    return x.is_float and operation_of(node).has_weights and others[0].dtype == "int8"


def _distances(part: Part, theirs: Arrays, hybrids: Collection[str]) -> Iterator[_Distance]:
    graph: Graph = part.graph
    reals = {x: theirs[x] for x in graph.inputs} | {x.name: x.dequantise(x.codes) for x in graph.constants}
    pending: dict[str, tuple[Operator, ...]] = {}
    for node in graph.nodes:
        operation = operation_of(node)
        operands, x = [*map(reals.get, node.inputs)], reals[node.inputs[0]]
        operators = (
            *dict.fromkeys([*(each for x in node.inputs for each in pending.get(x, ())), part.operators[node.name]]),
        )
        for y, ours in zip(graph.select(node.outputs), operation.results(operands), strict=True):
            if y.name not in theirs:
                reals[y.name], pending[y.name] = np.clip(ours, *y.span), operators
                continue
            reals[y.name] = np.clip(np.nan_to_num(theirs[y.name]), *y.span)
            is_compared = np.isfinite(theirs[y.name]) & operation.is_defined(*operands)
            ours = np.where(is_compared, ours, reals[y.name])  # noqa: PLW2901
            distance = operation.distance(y, reals[y.name], ours, x)
            is_rough = any(part.operators[name] in operators for name in hybrids)
            share = float(distance.max()) / _allowed(y, reals[y.name], x) / (HYBRID / RELATIVE if is_rough else 1)
            yield _Distance(
                y, operators, share, not y.is_float and np.array_equal(y.quantise(ours), y.quantise(reals[y.name]))
            )


def _allowed(y: Tensor, reals: Array, x: Array) -> float:
    """In codes of `y`. A float may also have the rounding of an input `x` that is far larger than it."""
    if not y.is_float:
        return CODES * (256 if y.dtype == "int16" else 1) ** 0.5  # a runtime's 16-bit tables have about 12 right bits
    peak = max(np.abs(reals).max(), RELATIVE * min(np.abs(x).max(), 1e6), 2**-10)
    return float(RELATIVE * peak / y.resolution(reals))
