"""The vendor's kernels are made for four axes. With more, many are refused, and some give wrong values."""

import math
from collections.abc import Collection, Sequence

from npuseal.graph.model import Graph, Shape
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.activations import Activation
from npuseal.graph.ops.base import AlongAxis, Operation
from npuseal.graph.ops.layout import Reshape, Slice
from npuseal.graph.ops.reductions import Reduction
from npuseal.graph.ops.resampling import Pad, Tile
from npuseal.graph.passes.rewriter import Rewriter

MAX_AXES = 4


def fold_axes(graph: Graph) -> Graph:
    """Where a node has more than four axes, join those that it does not work along."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        operation, shape, outputs = operation_of(node), graph.by_name[node.inputs[0]].shape, graph.select(node.outputs)
        working = _working_axes(operation, shape, outputs[0].shape) if len(shape) > MAX_AXES else range(len(shape))
        if len(groups := _groups(shape, working)) == len(shape):
            rewriter.keep(node)
            continue
        inputs = graph.select(node.inputs)
        sources = [rewriter.define(x, "folded", shape=_folded(x.shape, groups)) for x in inputs]
        for x, source in zip(inputs, sources, strict=True):
            if not x.is_constant:
                rewriter.add(Reshape.to(rewriter.tensors[source].shape), [x.name], [source])
        operation = _on_axes(operation, shape, [group[0] for group in groups])
        shapes = operation.shapes([rewriter.tensors[source] for source in sources])
        results = [rewriter.define(y, "folded", shape=each) for y, each in zip(outputs, shapes, strict=True)]
        rewriter.add(operation, sources, results, node.name)
        for y, result in zip(outputs, results, strict=True):
            rewriter.add(Reshape.to(y.shape), [result], [y.name])
    return rewriter.finish()


def _working_axes(operation: Operation, before: Shape, after: Shape) -> Collection[int]:
    match operation:
        case Activation():
            return ()
        case AlongAxis():
            return (operation.axis % len(before),)
        case Reduction():
            return operation.reduced(before)
        case Pad() | Slice() | Tile():
            return [axis for axis, size in enumerate(before) if size != after[axis]]
    return range(len(before))


def _groups(shape: Shape, working: Collection[int]) -> list[Shape]:
    """The old axes that make up each new one. The smallest are joined first, as a chip limits each size."""
    groups: list[Shape] = [(axis,) for axis, size in enumerate(shape) if size > 1 or axis in working] or [(0,)]
    while len(groups) > MAX_AXES:
        pairs = {place: groups[place] + groups[place + 1] for place in range(len(groups) - 1)}
        if not (free := [place for place, pair in pairs.items() if not any(axis in working for axis in pair)]):
            break
        place = min(free, key=lambda place: _folded(shape, [pairs[place]]))
        groups[place : place + 2] = [pairs[place]]
    return groups


def _folded(shape: Shape, groups: Sequence[Shape]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def _on_axes(operation: Operation, shape: Shape, axes: list[int]) -> Operation:
    """The same work, where each new axis is treated as the old one in `axes` was."""
    match operation:
        case AlongAxis():
            return operation.model_copy(update={"axis": axes.index(operation.axis % len(shape))})
        case Reduction():
            return type(operation)(axes=tuple(map(axes.index, operation.reduced(shape))))
        case Pad():
            before, after = zip(*(operation.pairs[axis] for axis in axes), strict=True)
            return operation.model_copy(update={"pads": before + after})
        case Tile():
            return Tile(repeats=tuple(operation.repeats[axis] for axis in axes))
        case Slice():
            ranges = operation.ranges(shape)
            cuts = {new: ranges[old] for new, old in enumerate(axes) if len(ranges[old]) < shape[old]}
            starts, ends, steps = (
                tuple(getattr(cut, end) for cut in cuts.values()) for end in ("start", "stop", "step")
            )
            return Slice(starts=starts, ends=ends, axes=tuple(cuts), steps=steps)
    return operation
