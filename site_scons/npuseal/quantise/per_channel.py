"""`per_channel: nn`. Most chips' NN engines take one scale for a layer's weights, and leave the rest to the shaders.

The vendor's own `-pcq` switch is no help: on most chips it leaves a layer whose scales differ much on the shaders.

One scale for all the channels would ruin those with small weights. So the channels are sorted into bands of like
size. Each band is a layer of its own, whose other channels are zero, and the bands' results are added. Unlike a pass,
this changes values: every weight is rounded again.
"""

import math

import numpy as np

from npuseal.graph.model import Array, Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.arithmetic import Add
from npuseal.graph.passes.rewriter import Rewriter

BAND = 2  # a channel joins a band whose step is less than this many times its own
TYPICAL_INPUT = 64  # codes from the zero point
NEGLIGIBLE = 0.5  # codes of the result


def with_one_scale(graph: Graph) -> Graph:
    """The graph must have been through the passes, which give every per-channel node a bias."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.op in {"Conv", "Gemm"} and graph.by_name[node.inputs[1]].axis is not None:
            _in_bands(rewriter, node)
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _in_bands(rewriter: Rewriter, node: Node) -> None:
    x, weights, bias, y = rewriter.graph.select(node.inputs + node.outputs)
    reals = np.moveaxis(weights.dequantise(weights.codes), weights.axis or 0, 0)
    rows, offsets = reals.reshape(len(reals), -1), bias.dequantise(bias.codes)
    # The step that each channel needs, for its weights and for its bias to fit with room for the sums.
    needs = np.maximum(np.abs(rows).max(1) / 127, np.abs(offsets) / x.scale / 2**30)
    harmless = NEGLIGIBLE * y.scale / (x.scale * TYPICAL_INPUT * math.sqrt(rows.shape[1] / 12))
    bands, total = _bands(needs, harmless), ""
    zero_point = 128 * (x.dtype == "uint8")
    for number, (step, members) in enumerate(bands, 1):
        codes = _balanced(rows * members[:, None] / step).reshape(reals.shape) + zero_point
        codes = np.moveaxis(codes, 0, weights.axis or 0).astype(x.dtype)
        filters = weights.holding(codes, dtype=x.dtype, scales=(step,), zero_point=zero_point, axis=None)
        scale = float(np.float32(x.scale) * np.float32(step))
        own_bias = bias.holding(np.rint(offsets * members / scale).astype(np.int32), scales=(scale,), axis=None)
        inputs = [x.name, rewriter.define(filters, f"band{number}"), rewriter.define(own_bias, f"band{number}")]
        result = y.name if len(bands) == 1 else rewriter.define(y, f"band{number}")
        rewriter.add(operation_of(node), inputs, [result], node.name if number == 1 else None)
        total = _added(rewriter, total, result, y, is_last=number == len(bands)) if total else result


def _added(rewriter: Rewriter, first: str, second: str, y: Tensor, *, is_last: bool) -> str:
    """In every channel one of the two is zero, so nothing is rounded."""
    total = y.name if is_last else rewriter.define(y, "bands")
    rewriter.add(Add(), [first, second], [total])
    return total


def _bands(needs: Array, harmless: float) -> list[tuple[float, Array]]:
    """Each band's step, and which channels are in it. A step too fine to matter serves all that are left."""
    bands, left = [], np.ones(len(needs), bool)
    while left.any():
        step = max(float(needs[left].max()), harmless / 256)
        members = left if step <= harmless else left & (needs * BAND > step)
        bands.append((float(np.float32(step)), members))
        left = left & ~members
    return bands


def _balanced(rows: Array) -> Array:
    """Round so that each row's errors add up to nearly nothing: after a Relu, every input has the same sign."""
    codes = np.rint(rows)
    errors = rows - codes
    missing = np.rint(errors.sum(1, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(missing), axis=1, kind="stable"), axis=1, kind="stable")
    return np.asarray(np.clip(codes + np.sign(missing) * (ranks < np.abs(missing)), -128, 127))
