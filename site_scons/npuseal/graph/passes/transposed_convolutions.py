"""A ConvTranspose is a Conv with a filter for each place between its inputs, whose results are then interleaved."""

import math

import numpy as np

from npuseal.graph.model import Array, Graph, Node, Shape, Tensor
from npuseal.graph.ops.base import Operation
from npuseal.graph.ops.layout import Reshape, Slice, Transpose
from npuseal.graph.ops.resampling import DepthToSpace
from npuseal.graph.ops.windows import Conv, ConvTranspose
from npuseal.graph.passes.rewriter import Rewriter


def expand_transposed_convolutions(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.op == "ConvTranspose":
            _expand(rewriter, node, ConvTranspose(**node.attributes))
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _expand(rewriter: Rewriter, node: Node, operation: ConvTranspose) -> None:
    x, weights, *bias, y = rewriter.graph.select(node.inputs + node.outputs)
    (batch, channels), rank = y.shape[:2], len(x.shape) - 2
    strides, kept = operation.strides or (1,) * rank, operation.kept(x.shape[2:], weights.shape[2:])
    filters = _filters(operation, weights, strides)
    phases, taps = math.prod(strides), filters.shape[2:]
    constants = [_repeated(weights, filters, phases), *(_repeated(b, b.codes.repeat(phases), phases) for b in bias)]
    # Each step of the Conv gives `stride` places of the whole result. Steps that are not needed are not padded for.
    first = [min(each.start // stride, count - 1) for each, stride, count in zip(kept, strides, taps, strict=True)]
    last = [max(-(-each.stop // stride), size) for each, stride, size in zip(kept, strides, x.shape[2:], strict=True)]
    pads = (*(n - 1 - start for n, start in zip(taps, first, strict=True)), *(np.subtract(last, x.shape[2:]).tolist()))
    sizes = tuple(np.subtract(last, first).tolist())
    whole = (batch, channels, *np.multiply(sizes, strides).tolist())

    steps: list[tuple[Operation, Shape]] = [
        (Conv(pads=pads, group=operation.group), (batch, channels * phases, *sizes))
    ]
    if rank == 2 and strides[0] == strides[1] > 1:
        steps.append((DepthToSpace(blocksize=strides[0], mode="CRD"), whole))
    elif phases > 1:
        split = (batch * channels, *strides, *sizes)
        perm = (0, *(axis for place in range(1, rank + 1) for axis in (place + rank, place)))
        steps += [(Reshape.to(split), split), (Transpose(perm=perm), tuple(split[axis] for axis in perm))]
        steps.append((Reshape.to(whole), whole))
    if whole != y.shape:
        starts = tuple(each.start - start * stride for each, start, stride in zip(kept, first, strides, strict=True))
        ends = tuple(start + len(each) for start, each in zip(starts, kept, strict=True))
        steps.append((Slice(starts=starts, ends=ends, axes=tuple(range(2, 2 + rank))), y.shape))
    inputs = [x.name, *(rewriter.define(each, "phases") for each in constants)]
    for number, (step, shape) in enumerate(steps, 1):
        result = y.name if number == len(steps) else rewriter.define(y, "phases", shape=shape)
        rewriter.add(step, inputs, [result], node.name if number == 1 else None)
        inputs = [result]


def _filters(operation: ConvTranspose, weights: Tensor, strides: Shape) -> Array:
    """[M * phases, C / group, *taps]. What no weight reaches is filled with the code for zero."""
    rank, kernel = len(strides), weights.shape[2:]
    dilations, more = operation.dilations or (1,) * rank, operation.output_padding or (0,) * rank
    reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    taps = [-(-(size + extra) // stride) for size, extra, stride in zip(reach, more, strides, strict=True)]
    grouped = weights.codes.reshape(operation.group, -1, *weights.shape[1:]).swapaxes(1, 2)
    codes = grouped.reshape(-1, *grouped.shape[2:])
    spread = np.full((*codes.shape[:2], *np.multiply(taps, strides)), weights.zero_point, codes.dtype)
    spread[:, :, *(slice(0, size, step) for size, step in zip(reach, dilations, strict=True))] = codes
    split = spread.reshape(*codes.shape[:2], *(size for pair in zip(taps, strides, strict=True) for size in pair))
    ordered = split.transpose(0, *range(3, split.ndim, 2), 1, *range(2, split.ndim, 2))
    return np.flip(ordered.reshape(-1, codes.shape[1], *taps), tuple(range(2, 2 + rank)))


def _repeated(constant: Tensor, codes: Array, times: int) -> Tensor:
    if constant.axis is None:
        return constant.holding(codes)
    return constant.holding(codes, scales=tuple(np.repeat(constant.scales, times).tolist()), axis=0)
