"""The groups between some tensors of a QDQ model and some others."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from npuseal.errors import InputError, RefusedError
from npuseal.frontends.onnx.attributes import operands_of
from npuseal.frontends.onnx.qdq import Group, Refusal, classify
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.builder import GraphBuilder
from npuseal.graph.model import Graph

MAX_CAUSES, EXAMPLES = 20, 3
QUOTED = "'.*?'|\".*?\""
PARTICULARS = re.compile(rf"{QUOTED}|\[.*?]|\b\d[\d.e+-]*")  # names, shapes and numbers


@dataclass(frozen=True)
class Part:
    graph: Graph  # before any pass
    notes: list[str]  # every way in which it is not quite the model
    owners: list[int]  # the places of its nodes among the model's


class DoesNotFitError(RefusedError):
    """Some of the nodes between the ends cannot be imported."""


def require_names(source: OnnxModel, names: Sequence[str]) -> None:
    for name in names:
        if name not in source.names:
            nearest = ", ".join(get_close_matches(name, source.names, n=5, cutoff=0))  # a model has too many to list
            raise InputError(f"{source.name}: unknown tensor {name!r}", f"The nearest names: {nearest}.")


def take_part(source: OnnxModel, name: str, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Part:
    """By default, the whole model. An end may be named before its Q, as codes, or after its DQ."""
    outputs = outputs or source.outputs
    require_names(source, [*inputs, *outputs])
    groups, needed = _groups(source, {source.origin(name) for name in inputs}, outputs)
    inputs = inputs or [name for name in source.inputs if name in needed]
    ends = {source.origin(name): name for name in (*inputs, *outputs)}
    found = {name: tensor for group in groups.values() for name, tensor in group.tensors.items()}
    if missing := [name for name in source.inputs if name in needed and name not in ends]:
        raise InputError(f"{source.name}: the part also depends on {missing}", "Name every input of the part.")
    if len(ends) != len(inputs) + len(outputs):
        raise InputError(f"{source.name}: expected different values at the ends, found {[*inputs, *outputs]}")
    if idle := [name for origin, name in ends.items() if origin not in found]:
        raise InputError(f"{source.name}: no node of the part reads or computes {idle}")
    if torn := {name for group in groups.values() for name, tensor in group.tensors.items() if tensor != found[name]}:
        raise RefusedError(f"{source.name}: {sorted(torn)} must be dequantised in the same way by every reader")

    notes = [*source.notes, *(note for group in groups.values() for note in group.notes)]
    notes += [
        f"{end!r} is {source.dtype(end)} in the model, and {found[origin].dtype} codes in the graph"
        for origin, end in ends.items()
        if source.dtype(end) != found[origin].dtype
    ]
    builder = GraphBuilder(name)
    for tensor in (found[source.origin(end)] for end in inputs):
        builder.input(tensor.name, tensor.shape, tensor)
    for tensor in (each for each in found.values() if each.is_constant):
        builder.constant(tensor.name, tensor.codes, tensor)
    for node in (node for group in groups.values() for node in group.nodes):
        builder.node(node.op, node.inputs, {each: found[each] for each in node.outputs}, node.attributes, node.name)
    graph = builder.build([source.origin(end) for end in outputs])
    return Part(graph.renamed(ends), list(dict.fromkeys(notes)), list(groups))


def _groups(source: OnnxModel, starts: set[str], outputs: Sequence[str]) -> tuple[dict[int, Group], set[str]]:
    """Walk back from the outputs. Returns the groups by their places in the model, and every value that they need."""
    needed = {source.origin(name) for name in outputs}
    verdicts: dict[int, Group | Refusal] = {}
    for place, node in reversed(list(enumerate(source.nodes))):
        if any(name in needed and name not in starts for name in node.output):
            verdicts[place] = classify(source, node)
            needed |= {source.origin(name) for name in operands_of(node)}
    verdicts = dict(reversed(verdicts.items()))
    if refusals := [each for each in verdicts.values() if isinstance(each, Refusal)]:
        title = f"{source.name}: {len(refusals)} of {len(verdicts)} nodes cannot be imported"
        raise DoesNotFitError("\n".join([title, *_by_cause(refusals)]))
    return {place: each for place, each in verdicts.items() if isinstance(each, Group)}, needed


def _by_cause(refusals: Sequence[Refusal]) -> Iterator[str]:
    """The commonest first. Reasons that differ only in names and numbers are one cause, worded as for the first."""
    causes: dict[tuple[str, str], tuple[str, dict[str, None]]] = {}
    for refusal in refusals:
        for reason in refusal.reasons:
            causes.setdefault((refusal.op, PARTICULARS.sub("", reason)), (reason, {}))[1][refusal.name] = None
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
