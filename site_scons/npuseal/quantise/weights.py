"""Round a layer's weights so that their errors cancel in its results.

A layer's inputs vary together, so the error of one weight can be made up by those that are still to be rounded, as in
Frantar and others' GPTQ. What is left of the mean error goes into the bias.
"""

import numpy as np

from npuseal.graph.model import Array, Encoding, Graph, Node, Tensor
from npuseal.quantise.encodings import fitting
from npuseal.quantise.legalise import LARGEST_BIAS, channel_axis
from npuseal.quantise.statistics import Moments

SHARES = np.geomspace(1, 1 / 16, 25)  # of the weights' range, that are tried
DAMPING = 0.01
FLOOR = 1e-3  # of the mean: so much counts a channel that these samples never needed


def round_layer(
    graph: Graph,
    node: Node,
    moments: Moments,
    x: Encoding,
    channels: Array | None = None,
    *,
    is_per_channel: bool = False,
) -> list[Tensor]:
    """The node's weights in 8 bits, and any bias. `x` is its input's encoding, and `channels` how much each counts."""
    (weights, *bias), axis = graph.select(node.inputs[1:]), channel_axis(graph, node) or 0
    turned = np.moveaxis(weights.codes, axis, 0).astype(np.float64)
    rows, groups = turned.reshape(len(turned), -1), node.attributes.get("group", 1)
    means, products = moments.sums / moments.count, moments.products / moments.count
    covariance = products - means[:, :, None] * means[:, None] if bias else products
    least_scales = np.abs(bias[0].codes) / x.scale / LARGEST_BIAS if bias else np.zeros(1)

    def in_blocks(matrix: Array) -> Array:
        blocks = np.broadcast_to(matrix, rows.shape).reshape(groups, len(rows) // groups, -1, means.shape[1])
        return blocks.transpose(0, 2, 3, 1).reshape(*means.shape, -1)

    def in_rows(blocks: Array) -> Array:
        return blocks.reshape(groups, -1, *blocks.shape[1:]).transpose(0, 3, 1, 2).reshape(rows.shape)

    if is_per_channel:
        scales = np.maximum(np.abs(rows).max(1) / 127, np.maximum(least_scales, 1e-30)).astype(np.float32)
        encoding = Encoding(dtype="int8", scales=scales.tolist(), axis=axis)
    else:
        counts = np.ones(1) if channels is None else channels + FLOOR * channels.mean() + 1e-30
        emphasis = np.einsum("bii->bi", covariance)[:, :, None] * in_blocks(counts[:, None])
        encoding = _least_error(in_blocks(rows), emphasis, x.dtype, least_scales.max())
    steps, limits = np.array(encoding.scales)[:, None], np.iinfo(encoding.dtype)
    bounds = limits.min - encoding.zero_point, limits.max - encoding.zero_point
    codes = in_rows(_compensating(in_blocks(rows / steps), covariance, moments.count, bounds))
    shifts = in_rows(in_blocks(codes * steps - rows) * means[:, :, None]).sum(1)
    stored = np.moveaxis((codes + encoding.zero_point).reshape(turned.shape), 0, axis).astype(encoding.dtype)
    corrected = [each.holding((each.codes - shifts).astype(np.float32)) for each in bias]
    return [weights.holding(stored, **dict(encoding)), *corrected]


def _least_error(blocks: Array, emphasis: Array, dtype: str, least_scale: float) -> Encoding:
    """`emphasis` says how much the square of each weight's error counts."""

    def error(encoding: Encoding) -> float:
        limits, zero = np.iinfo(dtype), encoding.zero_point
        codes = np.clip(np.rint(blocks / encoding.scale), limits.min - zero, limits.max - zero)
        return float(np.float32(np.vdot(np.square(codes * encoding.scale - blocks), emphasis)))

    low, high, best = blocks.min(), blocks.max(), np.abs(blocks).max()
    encodings = (fitting(max(low, -best * share), min(high, best * share), dtype, least_scale) for share in SHARES)
    return min(encodings, key=error)


def _compensating(weights: Array, covariance: Array, count: int, bounds: tuple[int, int]) -> Array:
    """`weights` is [blocks, values, filters], in codes. Those whose inputs vary most are rounded first."""
    variances, size = np.maximum(np.einsum("bii->bi", covariance), 0), weights.shape[1]
    order = np.argsort(-variances.astype(np.float32), axis=1, kind="stable")[:, :, None]
    # The fewer windows were seen for each value, the less their covariance is believed.
    damping = (DAMPING + size / count) * variances + 1e-6 * variances.mean(1, keepdims=True) + 1e-30
    damped = np.take_along_axis(covariance + damping[:, None] * np.eye(size), order, 1)
    damped = np.take_along_axis(damped, order.swapaxes(1, 2), 2)
    factor = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1].swapaxes(1, 2)
    feedback = np.ascontiguousarray(factor / np.einsum("bii->bi", factor)[:, :, None])
    wanted = np.take_along_axis(weights, order, 1)
    codes, errors = np.empty_like(wanted), np.zeros_like(wanted)
    for index in range(size):
        correction = (feedback[:, index, None, :index] @ errors[:, :index])[:, 0]
        codes[:, index] = np.clip(np.rint(wanted[:, index] + correction), *bounds)
        errors[:, index] = wanted[:, index] - codes[:, index]
    return np.take_along_axis(codes, np.argsort(order, axis=1), 1)
