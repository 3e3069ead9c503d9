"""A layer's result stops at its last code for nothing. These passes let that do the work of a Relu6."""

import numpy as np

from npuseal.graph.model import Array, Graph, Node
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.activations import Relu
from npuseal.graph.ops.windows import Conv
from npuseal.graph.passes.rewriter import Rewriter


def move_ceilings_into_ranges(graph: Graph) -> Graph:
    """Move the zero point until the last code stands for the ceiling. The Relu that is left joins the layer."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        spare, writer = _codes_above_ceilings(graph, node), graph.producers.get(node.inputs[0])
        is_own = writer and writer.op in {"Conv", "Gemm"} and graph.sole_consumer(node.inputs[0])
        if spare.size == 1 and is_own:
            for each in graph.select([node.inputs[0], *node.outputs]):
                rewriter.tensors[each.name] = each.model_copy(update={"zero_point": each.zero_point + spare.item()})
            rewriter.add(Relu(), node.inputs[:1], node.outputs, node.name)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def lift_channels_to_their_ceilings(graph: Graph) -> Graph:
    """Equalising a Relu6 gives each channel a ceiling of its own, in a Min that would run on the shader cores.

    A depthwise Conv lifts each channel so that its ceiling is the last code, and the next layer's bias undoes that.
    """
    rewriter, lifts = Rewriter(graph), dict[str, Array]()
    for node in graph.nodes:
        spare = _codes_above_ceilings(graph, node) if node.op == "Min" else np.zeros(0)
        x, y = graph.by_name[node.inputs[0]], graph.by_name[node.outputs[0]]
        if spare.size > 1 and all(map(_is_pointwise, graph.consumers[y.name])):
            lifts[y.name], limits = spare, graph.by_name[node.inputs[1]]
            one = np.ones((spare.size, 1, *(1,) * len(x.shape[2:])), x.dtype)
            weights = rewriter.define(limits.holding(one, scales=(1.0,), zero_point=0), "one")
            bias = limits.holding(spare.astype(np.int32), dtype="int32", scales=x.scales, zero_point=0)
            lifted = rewriter.define(y, "lifted")
            rewriter.add(Conv(group=spare.size), [x.name, weights, rewriter.define(bias, "lift")], [lifted], node.name)
            rewriter.merge(y.name, lifted)
        elif x.name in lifts:
            filters, bias = graph.select(node.inputs[1:])
            centred = (
                filters.codes.reshape(filters.shape[0], filters.shape[1], -1).astype(np.int64) - filters.zero_point
            )
            lowered = bias.holding((bias.codes - centred.sum(2) @ lifts[x.name]).astype(np.int32))
            inputs = [*node.inputs[:2], rewriter.define(lowered, "lowered")]
            rewriter.add(operation_of(node), inputs, node.outputs, node.name)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _is_pointwise(node: Node) -> bool:
    """Padding would not be lifted."""
    return (
        node.op == "Conv"
        and len(node.inputs) == 3
        and node.attributes["group"] == 1
        and not any(node.attributes["pads"])
    )


def _codes_above_ceilings(graph: Graph, node: Node) -> Array:
    """One number, or one for each channel. Empty unless it clamps from zero to a ceiling, and only layers read that."""
    nothing = np.zeros(0, int)
    if node.op not in {"Clip", "Min"}:
        return nothing
    x, *limits, y = graph.select(node.inputs + node.outputs)
    is_inner = y.name not in graph.outputs and all(each.op in {"Conv", "Gemm"} for each in graph.consumers[y.name])
    by_channel = (1, *x.shape[1:2], *(1,) * len(x.shape[2:]))
    are_fixed = all(each.is_constant and (each.size == 1 or each.shape == by_channel) for each in limits)
    if not (is_inner and are_fixed and x.bits == 8 and (x.encoding, x.shape) == (y.encoding, y.shape)):
        return nothing
    codes = np.arange(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1)[:, None]
    (reals,) = operation_of(node).results([x.dequantise(codes), *(t.dequantise(t.codes).ravel() for t in limits)])
    found = y.quantise(reals)
    is_relu6 = np.array_equal(found, np.clip(codes, x.zero_point, found[-1])) and found[-1].min() >= x.zero_point
    return np.asarray(codes[-1] - found[-1]) if is_relu6 else nothing
