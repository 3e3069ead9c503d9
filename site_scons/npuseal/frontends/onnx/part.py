"""The groups between some tensors of a QDQ model and some others."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from npuseal.errors import InputError, RefusedError
from npuseal.frontends.onnx.attributes import operands_of
from npuseal.frontends.onnx.qdq import Group, Refusal, classify
from npuseal.frontends.onnx.source import Source
from npuseal.graph.model import Array, Node, Tensor


@dataclass(frozen=True)
class Part:
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    tensors: dict[str, Tensor]
    constants: dict[str, Array]
    notes: list[str]  # every way in which the part is not quite the model


def require_names(source: Source, names: Sequence[str]) -> None:
    for name in names:
        if name not in source.names:
            nearest = ", ".join(get_close_matches(name, source.names, n=5, cutoff=0))  # a model has too many to list
            raise InputError(f"{source.name}: unknown tensor {name!r}", f"The nearest names: {nearest}.")


def take_part(source: Source, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Part:
    """By default, the whole model. An end may be named before its Q, as codes, or after its DQ."""
    outputs = outputs or source.outputs
    require_names(source, [*inputs, *outputs])
    groups, needed = _groups(source, {source.origin(name) for name in inputs}, outputs)
    inputs = inputs or [name for name in source.inputs if name in needed]
    ends = {source.origin(name): name for name in (*inputs, *outputs)}
    found = {name: tensor for group in groups for name, tensor in group.tensors.items()}
    if missing := [name for name in source.inputs if name in needed and name not in ends]:
        raise InputError(f"{source.name}: the part also depends on {missing}", "Name every input of the part.")
    if len(ends) != len(inputs) + len(outputs):
        raise InputError(f"{source.name}: expected different values at the ends, found {[*inputs, *outputs]}")
    if idle := [name for origin, name in ends.items() if origin not in found]:
        raise InputError(f"{source.name}: no node of the part reads or computes {idle}")
    if torn := {name for group in groups for name, tensor in group.tensors.items() if tensor != found[name]}:
        raise RefusedError(f"{source.name}: {sorted(torn)} must be dequantised in the same way by every reader")

    def renamed(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(ends.get(name, name) for name in names)

    nodes = [node for group in groups for node in group.nodes]
    notes = [*source.notes, *(note for group in groups for note in group.notes)]
    notes += [
        f"{name!r} is {source.dtype(name)} in the model, and {found[origin].dtype} codes in the graph"
        for origin, name in ends.items()
        if source.dtype(name) != found[origin].dtype
    ]
    return Part(
        inputs=list(inputs),
        outputs=list(outputs),
        nodes=[n.model_copy(update={"inputs": renamed(n.inputs), "outputs": renamed(n.outputs)}) for n in nodes],
        tensors=dict(zip(renamed(list(found)), found.values(), strict=True)),
        constants={name: codes for group in groups for name, codes in group.constants.items() if name in found},
        notes=list(dict.fromkeys(notes)),
    )


def _groups(source: Source, starts: set[str], outputs: Sequence[str]) -> tuple[list[Group], set[str]]:
    """Walk back from the outputs. Returns the groups in the model's order, and every value that they need."""
    needed = {source.origin(name) for name in outputs}
    verdicts: list[Group | Refusal] = []
    for node in reversed(source.nodes):
        if any(name in needed and name not in starts for name in node.output):
            verdicts.append(classify(source, node))
            needed |= {source.origin(name) for name in operands_of(node)}
    verdicts.reverse()
    if refusals := [each.describe() for each in verdicts if isinstance(each, Refusal)]:
        raise RefusedError(
            "\n".join([f"{source.name}: {len(refusals)} of {len(verdicts)} nodes cannot be imported", *refusals]),
            "Change the model, or choose a part without them with --inputs and --outputs.",
        )
    return [each for each in verdicts if isinstance(each, Group)], needed
