"""The graph between some of a model's values and some others."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from npuseal.errors import InputError, RefusedError
from npuseal.frontends.onnx.attributes import operands_of
from npuseal.frontends.onnx.convert import Converted, Refusal, convert, origin
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.onnx.values import Operator, producer_of, reads_of, reals_of
from npuseal.graph.model import Graph, UniqueNames

MAX_CAUSES, EXAMPLES = 20, 3
QUOTED = "'.*?'|\".*?\""
PARTICULARS = re.compile(rf"{QUOTED}|\[.*?]|\b\d[\d.e+-]*")  # names, shapes and numbers


@dataclass(frozen=True)
class Part:
    """A part of a model, translated.

    Attributes:
        graph: It has the model's own encodings, which may be float32 or mixed, so it may not be a valid graph yet.
        operators: For each of its nodes' names, the file's operator that the node comes from.
        nodes: The model's nodes that it was made of.

    """

    graph: Graph
    operators: dict[str, Operator]
    nodes: list[ir.Node]


class DoesNotFitError(RefusedError):
    """Some of the nodes between the inputs and the outputs cannot be imported."""


def take_part(source: OnnxModel, name: str, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Part:
    """By default, the whole model. A value may be named before its Q, as codes, or after its DQ."""
    inputs, outputs = _with_state(source, inputs, outputs or source.outputs)
    starts = {_start(source.value(each)): each for each in inputs}
    results = {origin(source.value(each)): each for each in outputs}
    if constant := [name for name in outputs if reals_of(source.value(name)) is not None]:
        raise InputError(f"{source.name}: the output {constant[0]!r} is a constant", "Leave it out, with --outputs.")
    converted, needed = _convert_between(source, set(starts), set(results))
    given = {value: each for each in source.inputs if (value := source.value(each)) in needed}
    if missing := [each for value, each in given.items() if inputs and value not in starts]:
        raise InputError(f"{source.name}: the part also depends on {missing}", "Name every input of the part.")
    starts = starts or given
    if len(starts | results) != (len(inputs) or len(given)) + len(outputs):
        found = [*(inputs or given.values()), *outputs]
        raise InputError(f"{source.name}: expected its inputs and outputs to be different values, found {found}")
    tensors = {name: tensor for each in converted.values() for name, tensor in each.tensors.items()}
    if idle := [each for value, each in starts.items() if value.name not in tensors]:
        raise InputError(f"{source.name}: no node of the part reads {idle}")
    if torn := {
        name for each in converted.values() for name, tensor in each.tensors.items() if tensor != tensors[name]
    }:
        raise RefusedError(f"{source.name}: {sorted(torn)} must be dequantised in the same way by every reader")

    renamed, labels = {str(value.name): each for value, each in (starts | results).items()}, UniqueNames()
    nodes = {labels(each.node.name): each for each in converted.values()}
    constants = [each for each in tensors.values() if each.is_constant]
    computed = [tensors[name] for each in nodes.values() for name in each.node.outputs]
    graph = Graph.model_construct(
        name=name,
        tensors=(*(tensors[str(value.name)] for value in starts), *constants, *computed),
        nodes=tuple(each.node.model_copy(update={"name": label}) for label, each in nodes.items()),
        inputs=tuple(str(value.name) for value in starts),
        outputs=tuple(str(value.name) for value in results),
    ).renamed(renamed)
    state = tuple((x, y) for x, y in source.state.items() if x in graph.inputs and y in graph.outputs)

    operators = {label: each.operator for label, each in nodes.items()}
    return Part(graph.replace(state=state), operators, list(converted))


def _start(value: ir.Value) -> ir.Value:
    """The nodes after an Identity read what it does."""
    while (identity := producer_of(value, "Identity")) and not value.uses():
        value = identity.inputs[0] or value
    return origin(value)


def _with_state(source: OnnxModel, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The inputs and outputs of a part, and those of whatever state it needs."""
    outputs = list(outputs)
    while True:
        read = {name for node in source.nodes_for(outputs, inputs) for name in reads_of(node)}
        if not (more := [y for x, y in source.state.items() if x in read and y not in outputs]):
            return [*inputs, *(x for x in source.state if x in read and x not in inputs)] if inputs else [], outputs
        outputs += more


def _convert_between(
    source: OnnxModel, starts: set[ir.Value], results: set[ir.Value]
) -> tuple[dict[ir.Node, Converted], set[ir.Value]]:
    """Walk back from the results. Returns the nodes on the way, and every value that they need."""
    needed, verdicts = set(results), {}
    for node in reversed(source.nodes):
        if any(value in needed and value not in starts for value in node.outputs):
            verdicts[node] = convert(node)
            needed |= {origin(value) for value in operands_of(node)}
    verdicts = dict(reversed(verdicts.items()))
    if refusals := [each for each in verdicts.values() if isinstance(each, Refusal)]:
        refused, total = (len({each.operator for each in some}) for some in (refusals, verdicts.values()))
        title = f"{source.name}: {refused} of {total} operators cannot be imported"
        raise DoesNotFitError("\n".join([title, *_by_cause(refusals)]))
    return {node: each for node, each in verdicts.items() if isinstance(each, Converted)}, needed


def _by_cause(refusals: Sequence[Refusal]) -> Iterator[str]:
    """The commonest first. Reasons that differ only in names and numbers are one cause, worded as for the first."""
    causes: dict[tuple[str, str], tuple[str, dict[str, None]]] = {}
    for refusal in refusals:
        for reason in refusal.reasons:
            cause = refusal.operator.kind, PARTICULARS.sub("", reason)
            causes.setdefault(cause, (reason, {}))[1][refusal.operator.name] = None
    ordered = sorted(causes.items(), key=lambda cause: -len(cause[1][1]))
    for (op, _), (reason, names) in ordered[:MAX_CAUSES]:
        more = f" and {len(names) - EXAMPLES} more" * (len(names) > EXAMPLES)
        yield f"  {len(names)} {op}: {re.sub(QUOTED, lambda name: _short(name[0]), reason)}"
        yield f"      {', '.join(_short(repr(name)) for name in list(names)[:EXAMPLES])}{more}"
    if len(ordered) > MAX_CAUSES:
        yield f"  and {len(ordered) - MAX_CAUSES} rarer causes"


def _short(quoted: str) -> str:
    """Converters join the names of all that they fuse."""
    return quoted if len(quoted) <= 70 else f"{quoted[:40]}…{quoted[-29:]}"
