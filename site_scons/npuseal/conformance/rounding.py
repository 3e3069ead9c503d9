"""Link 3: each node must be within its bound of the ideal result, on the inputs that it really got.

To see that inside an NBG, its inner tensors are made outputs.
"""

from collections.abc import Collection

import numpy as np

from npuseal.backend.chip.reference import Reference, Step
from npuseal.conformance.comparison import errors_in_codes
from npuseal.graph.model import FAR, Arrays, Graph
from npuseal.graph.ops.activations import LeakyRelu, Requantize
from npuseal.graph.passes.rewriter import Rewriter
from npuseal.schema import Model


class NodeError(Model):
    """How far one node's results were from the references'. Errors are in codes."""

    nodes: tuple[str, ...]  # several, where the chip computes them as one
    description: str
    rule: str
    values: int
    differing: int | None  # from the chip's reference, if it has a rule for the node
    largest_error: int | None
    ideal_error: int  # the largest, from the ideal result
    bound: int  # on that
    frame: int  # the worst

    @property
    def is_wrong(self) -> bool:
        return bool(self.differing) or self.ideal_error > self.bound

    def describe(self) -> str:
        if self.differing:
            found = f"{self.differing:,} of {self.values:,} values differ from the chip's reference"
            return f"{self.description}: {found}, by at most {self.largest_error}"
        if self.ideal_error >= FAR:
            return f"{self.description}: it gives no number, or a class that does not have the best score"
        return f"{self.description}: it is up to {self.ideal_error} codes from the ideal, and may be {self.bound}"


def with_taps(graph: Graph, names: Collection[str]) -> tuple[Graph, dict[str, str]]:
    """Returns the graph, and the output that shows each tensor.

    A tap is a copy in int8, which the vendor cannot merge with the tensor: that would change the engine of its readers.
    For float16 it is an activation that changes nothing.
    """
    rewriter, taps = Rewriter(graph), {name: name for name in graph.outputs}
    for node in graph.nodes:
        rewriter.keep(node)
    for name in dict.fromkeys(names):
        if name in graph.producers and name not in taps:
            tensor = graph.by_name[name]
            signed = {"dtype": "int8", "zero_point": tensor.zero_point - 128} if tensor.dtype == "uint8" else {}
            taps[name] = rewriter.define(tensor, "tap", **signed)
            rewriter.add(LeakyRelu(alpha=1) if tensor.is_float else Requantize(), [name], [taps[name]])
    rewriter.graph = graph.replace(outputs=tuple(taps.values()), state=())
    return rewriter.finish(), taps


def first_nodes(graph: Graph, count: int) -> Graph:
    """The graph up to a node. Its outputs are what the rest of the graph would have needed."""
    nodes, later = graph.nodes[:count], {name for node in graph.nodes[count:] for name in node.inputs}
    outputs = [name for node in nodes for name in node.outputs if name in later or name in graph.outputs]
    used = {name for node in nodes for name in node.inputs + node.outputs}
    return graph.replace(
        nodes=nodes,
        tensors=tuple(tensor for tensor in graph.tensors if tensor.name in used),
        inputs=tuple(name for name in graph.inputs if name in used),
        outputs=tuple(outputs),
        state=(),
    )


def node_errors(reference: Reference, inputs: Arrays, seen: Arrays) -> list[NodeError]:
    """For each node whose results are among `seen`. Later nodes go on from those, so an error is counted once."""
    codes, errors = dict(inputs), []
    for step in reference.steps:
        expected = step(codes)
        found = [seen.get(tensor.name, each) for tensor, each in zip(step.outputs, expected, strict=True)]
        if any(tensor.name in seen for tensor in step.outputs):
            results, distance = zip(step.outputs, expected, found, strict=True), step.distance(codes, found)
            apart = np.hstack([errors_in_codes(y, a, b).reshape(len(b), -1) for y, a, b in results])
            errors.append(
                NodeError(
                    nodes=step.unit.nodes,
                    description=describe(step),
                    rule=step.unit.rule,
                    values=apart.size,
                    differing=int(np.count_nonzero(apart)) if step.unit.is_exact else None,
                    largest_error=int(apart.max()) if step.unit.is_exact else None,
                    ideal_error=int(distance.max()),
                    bound=max(step.bound, reference.graph.tolerance),
                    frame=int((apart if step.unit.is_exact and apart.any() else distance).max(axis=1).argmax()),
                )
            )
        codes |= {tensor.name: each for tensor, each in zip(step.outputs, found, strict=True)}
    return errors


def describe(step: Step) -> str:
    return " with ".join(step.graph.locate(node) for node in step.nodes)
