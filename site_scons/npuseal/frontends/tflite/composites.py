"""TFLite operators that ONNX writes with several nodes. On codes, their inner values have 16 bits."""

import math
from collections.abc import Callable

import numpy as np

from npuseal.frontends.tflite.builder import Builder, UnsupportedError, is_quantised
from npuseal.frontends.tflite.model import Operator, Tensor
from npuseal.frontends.tflite.operands import activation_of, integers_of, operands_of, unscaled
from npuseal.graph.model import Array


def square(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    builder.apply("Mul", [x, x], [y])


def squared_difference(builder: Builder, op: Operator) -> None:
    a, b, y = operands_of(op, 0, 1)
    difference, squared = (builder.wide(y, limit, y.shape) for limit in (math.sqrt(_peak(y)), _peak(y)))
    builder.apply("Sub", [a, b], [difference], is_main=False)
    builder.apply("Mul", [difference, difference], [squared], is_main=False)
    builder.apply("Identity", [squared], [y])


def reciprocal_root(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    builder.apply("Pow", [x, np.array(-0.5, np.float32)], [y])


def l2_normalisation(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    total, rows = _peak(x) ** 2 * x.shape[-1], (*x.shape[:-1], 1)
    squares, sums = builder.wide(x, _peak(x) ** 2, x.shape), builder.wide(x, total, rows)
    norms, shares = builder.wide(x, math.sqrt(total), rows), builder.wide(x, 2, x.shape)
    builder.apply("Mul", [x, x], [squares], is_main=False)
    builder.apply("ReduceSum", [squares, np.array([-1])], [sums], is_main=False)
    builder.apply("Sqrt", [sums], [norms], is_main=False)
    builder.apply("Div", [x, norms], [shares], is_main=False)
    builder.apply("Identity", [shares], [y], activation=activation_of(op))


def log_softmax(builder: Builder, op: Operator) -> None:
    x, y = operands_of(op, 0)
    rows, axes, count = (*x.shape[:-1], 1), np.array([-1]), x.shape[-1]
    best, shifted, powers = builder.like(x, "/best", rows), *(builder.wide(x, n, x.shape) for n in (2 * _peak(x), 2))
    sums, logarithms, result = builder.wide(x, count, rows), builder.wide(x, 16, rows), builder.wide(x, 32, x.shape)
    builder.apply("ReduceMax", [x, axes], [best], is_main=False)
    builder.apply("Sub", [x, best], [shifted], is_main=False)
    builder.apply("Exp", [shifted], [powers], is_main=False)
    builder.apply("ReduceSum", [powers, axes], [sums], is_main=False)
    builder.apply("Log", [sums], [logarithms], is_main=False)
    builder.apply("Sub", [shifted, logarithms], [result], is_main=False)
    builder.apply("Identity", [result], [y])


def space_to_batch(builder: Builder, op: Operator) -> None:
    """Keras writes a dilated convolution as this, a plain convolution and its reverse."""
    (x, y), (blocks, amounts) = unscaled(op), _blocks(op)
    padded = builder.like(x, "/padded", tuple(np.add(x.shape, amounts.sum(0)).tolist()))
    builder.apply("Pad", [x, amounts.ravel()], [padded], is_main=False)
    pieces, axes = [], np.arange(len(blocks)) + 1
    for starts in np.ndindex(*blocks):
        pieces.append(builder.like(x, "/piece", (x.shape[0], *y.shape[1:])))
        settings = np.array(starts), np.take(padded.shape, axes), axes, np.array(blocks)
        builder.apply("Slice", [padded, *settings], pieces[-1:], is_main=False)
    builder.apply("Concat", pieces, [y], axis=0)


def batch_to_space(builder: Builder, op: Operator) -> None:
    """One axis at a time, so that no tensor has more than four."""
    (x, y), (blocks, amounts) = unscaled(op), _blocks(op)
    for axis, size in reversed([*enumerate(blocks, 1)]):
        batch, before, after = y.shape[0], math.prod(x.shape[1 : axis + 1]), math.prod(x.shape[axis + 1 :])
        groups = x.shape[0] // (size * batch)
        split = builder.like(x, "/split", (groups, size, batch * before, after))
        turned = builder.like(x, "/turned", (groups, batch * before, size, after))
        builder.reshape(x, split)
        builder.apply("Transpose", [split], [turned], is_main=False, perm=(0, 2, 1, 3))
        x = builder.like(x, "/joined", (groups * batch, *x.shape[1:axis], x.shape[axis] * size, *x.shape[axis + 1 :]))
        builder.reshape(turned, x)
    builder.apply("Slice", [x, amounts[0], x.shape - amounts[1]], [y])


def _blocks(op: Operator) -> tuple[list[int], Array]:
    """Their sizes; and for every axis, what is padded or cropped before it, and then after it."""
    blocks, rank = integers_of(op, 1, "block shape"), len(op.outputs[0].shape)
    pairs = np.reshape(integers_of(op, 2, "paddings", 2 * len(blocks)), (-1, 2))
    if min(blocks, default=0) < 1 or len(blocks) >= rank or pairs.min() < 0:
        raise UnsupportedError("expected a positive block for each of some inner axes, and no negative amount")
    return blocks, np.pad(pairs, [(1, rank - len(blocks) - 1), (0, 0)]).T


def _peak(x: Tensor) -> float:
    if not is_quantised(x):
        return 1
    limits = np.iinfo(x.dtype)
    return x.scales[0] * max(limits.max - x.zero_points[0], x.zero_points[0] - limits.min)


COMPOSITES: dict[str, Callable[[Builder, Operator], None]] = {
    "BATCH_TO_SPACE_ND": batch_to_space,
    "L2_NORMALIZATION": l2_normalisation,
    "LOG_SOFTMAX": log_softmax,
    "RSQRT": reciprocal_root,
    "SPACE_TO_BATCH_ND": space_to_batch,
    "SQUARE": square,
    "SQUARED_DIFFERENCE": squared_difference,
}
