"""How each operation becomes steps of a plan. A lowering may change freely: stored bundles keep their own plans."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from npuseal.backend import faults, kernels
from npuseal.backend.kernel import Argument, Kernel
from npuseal.backend.plan import Plan, PlanBuilder, vendor_axis, vendor_order
from npuseal.errors import RefusedError
from npuseal.graph.model import Graph, Shape, Tensor
from npuseal.graph.ops import (
    OPERATIONS,
    activations,
    arithmetic,
    layout,
    matrices,
    operation_of,
    reductions,
    resampling,
    windows,
)
from npuseal.graph.ops.base import Operation
from npuseal.targets.target import Target

logger = logging.getLogger(__name__)


def lower(graph: Graph, target: Target | None = None) -> Plan:
    """The graph must have been through the passes."""
    builder = PlanBuilder(graph, target.faults if target else ())
    for node in graph.nodes:
        builder.node = node.name
        lowering(operation_of(node), builder, graph.select(node.outputs), *graph.operands(node))
    plan = builder.build()
    logger.info("%s: lowered %d nodes to %d steps", graph.name, len(graph.nodes), len(plan.steps))
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("its plan is:\n%s", plan.describe())
    return plan


@functools.singledispatch
def lowering(operation: Operation, plan: PlanBuilder, outputs: list[Tensor], *inputs: Tensor | None) -> None:
    """By default, to the kernel that has the operation's name and takes its attributes."""
    plan.add(kernels.kernel_named(type(operation).__name__), inputs, outputs, **dict(operation))


def used_kernels() -> list[Kernel]:
    """All that a lowering can ask for."""
    default = lowering.dispatch(Operation)
    direct = [name for name, operation in OPERATIONS.items() if lowering.dispatch(operation) is default]
    names = [*kernels.DECLARED, *(name for name in direct if name != "ConvTranspose")]  # a pass replaces that one
    return list(map(kernels.kernel_named, dict.fromkeys(names)))


@lowering.register
def _requantize(_: activations.Requantize, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    if faults.widens(x, outputs[0]):
        _add_copy(plan, x, outputs[0])
    else:
        plan.add(kernels.convert, [x], outputs)


@lowering.register
def _mul(_: arithmetic.Mul, plan: PlanBuilder, outputs: list[Tensor], a: Tensor, b: Tensor) -> None:
    plan.add(kernels.multiply, [a, b], outputs)


@lowering.register
def _softmax(op: activations.Softmax, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.softmax, [x], outputs, axis=vendor_axis(op.axis, len(x.shape)))


@lowering.register
def _reshape(_: layout.Reshape, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    _add_reshape(plan, _copied(plan, x) if faults.is_joined(plan.writer(x)) else x, outputs[0])


@lowering.register
def _transpose(op: layout.Transpose, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    rank, (y,) = len(x.shape), outputs
    result = plan.temporary(y, y.shape) if faults.feeds_matmul(y, plan.graph.consumers[y.name]) else y
    plan.add(kernels.transpose, [x], [result], perm=vendor_order([vendor_axis(axis, rank) for axis in op.order(rank)]))
    if result is not y:
        _add_copy(plan, result, y)


@lowering.register
def _concat(op: layout.Concat, plan: PlanBuilder, outputs: list[Tensor], *inputs: Tensor) -> None:
    inputs = tuple(_own_memory(plan, each) for each in inputs)
    plan.add(kernels.concat, inputs, outputs, axis=vendor_axis(op.axis, len(inputs[0].shape)), count=len(inputs))


@lowering.register
def _split(op: layout.Split, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.split, [_own_memory(plan, x)], outputs, axis=vendor_axis(op.axis, len(x.shape)), slices=op.split)


@lowering.register
def _slice(op: layout.Slice, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    *others, columns = op.ranges(x.shape)
    result = outputs[0]
    if faults.skips_columns(columns, plan.chip_faults):
        result, columns = plan.temporary(result, (*result.shape[:-1], x.shape[-1])), range(x.shape[-1])
    begin, end, stride = zip(*((r.start, r.stop, r.step) for r in vendor_order([*others, columns])), strict=True)
    plan.add(kernels.strided_slice, [_own_memory(plan, x)], [result], begin=begin, end=end, stride=stride)
    if result is not outputs[0]:
        _gather(resampling.Gather(axis=-1, indices=tuple(op.ranges(x.shape)[-1])), plan, outputs, result)


@lowering.register
def _gemm(
    op: matrices.Gemm, plan: PlanBuilder, outputs: list[Tensor], a: Tensor, b: Tensor, c: Tensor | None = None
) -> None:
    weights = b if op.transB else _transposed(b)
    plan.add(kernels.fully_connected, [a, weights, c], outputs, units=weights.shape[0])


@lowering.register
def _matmul(_: matrices.MatMul, plan: PlanBuilder, outputs: list[Tensor], a: Tensor, b: Tensor) -> None:
    shape = outputs[0].shape
    if len(a.shape) > len(b.shape):  # the kernels take operands of equal rank
        a, shape = _reshaped(plan, a, (a.size // a.shape[-1], a.shape[-1])), (math.prod(shape[:-1]), shape[-1])
    with _shaped(plan, outputs[0], shape) as product:
        if b.is_constant and len(b.shape) == 2:
            plan.add(kernels.fully_connected, [a, _transposed(b)], [product], units=b.shape[1])
        else:
            plan.add(kernels.matmul, [a, b], [product])


@lowering.register
def _gru_cell(
    op: matrices.GRUCell, plan: PlanBuilder, outputs: list[Tensor], x: Tensor, h: Tensor, *constants: Tensor
) -> None:
    gates = [each.holding(gate) for each in constants for gate in np.split(each.codes, 3)]
    both = [*outputs, plan.temporary(outputs[0], outputs[0].shape)]
    plan.add(kernels.gru_cell, [x, h, *gates], both, units=h.shape[1], reset_after=op.linear_before_reset)


@lowering.register
def _conv(
    op: windows.Conv, plan: PlanBuilder, outputs: list[Tensor], x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> None:
    shape, axis, multiplier = _with_height(weights.shape), weights.axis, 0
    geometry = {"pad": _pad(op, x), "stride": _pair(op.strides), "dilation": _pair(op.dilations)}
    if faults.is_too_wide(x):
        node = next(each for each in plan.graph.nodes if each.name == plan.node)
        found = f"the chip convolves at most {faults.MAX_WIDTH:,} columns or rows, and here are {max(x.shape[2:]):,}"
        raise RefusedError(f"{plan.graph.locate(node)}: {found}", "Give the model its input in shorter pieces.")
    if op.group > 1 and (op.group < x.shape[1] or faults.dilates_too_far(op, weights)):  # Conv2d has no groups
        weights = _dense(weights, op.group)
        shape = _with_height(weights.shape)
    elif op.group > 1:  # the vendor keeps depthwise filters along the second axis
        shape, axis, multiplier = (1, shape[0], *shape[2:]), None if axis is None else 1, shape[0] // op.group
    filters = weights.model_copy(update={"shape": shape, "axis": axis})
    _add_2d(plan, kernels.conv2d, [x, filters, bias], outputs[0], **geometry, multiplier=multiplier)


@lowering.register
def _pool(op: windows.Pool, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    kernel = kernels.max_pool
    if isinstance(op, windows.AveragePool):
        skips_padding = any(op.pads) and not op.count_include_pad
        kernel = kernels.average_pool_without_padding if skips_padding else kernels.average_pool
    _add_2d(plan, kernel, [x], outputs[0], pad=_pad(op, x), size=_pair(op.kernel_shape), stride=_pair(op.strides))


@lowering.register
def _global_pool(_: windows.GlobalAveragePool, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    _add_2d(plan, kernels.average_pool, [x], outputs[0], pad=(0, 0, 0, 0), size=_pair(x.shape[2:]), stride=(1, 1))


@lowering.register
def _renamed(
    op: arithmetic.Div | arithmetic.Min | arithmetic.Max, plan: PlanBuilder, outputs: list[Tensor], a: Tensor, b: Tensor
) -> None:
    plan.add(
        {"Div": kernels.divide, "Min": kernels.minimum, "Max": kernels.maximum}[type(op).__name__], [a, b], outputs
    )


@lowering.register
def _gelu(op: activations.Gelu, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.gelu, [x], outputs, approximate=int(op.approximate == "tanh"))


@lowering.register
def _softplus(_: activations.Softplus, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.softplus, [x], outputs)


@lowering.register
def _prelu(_: arithmetic.PRelu, plan: PlanBuilder, outputs: list[Tensor], x: Tensor, slope: Tensor) -> None:
    shape = (1,) * (len(x.shape) - len(slope.shape)) + slope.shape
    plan.add(kernels.prelu, [x, slope.model_copy(update={"shape": shape})], outputs)


@lowering.register
def _reduce(op: reductions.Reduction, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    axes = op.reduced(x.shape)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    with _shaped(plan, outputs[0], kept) as result:
        turned = tuple(sorted(vendor_axis(axis, len(x.shape)) for axis in axes))
        plan.add(kernels.kernel_named(type(op).__name__), [x], [result], axes=turned)


@lowering.register
def _arg_max(op: reductions.ArgMax, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    axis = op.axis % len(x.shape)
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows = _reshaped(plan, x, (before, x.shape[axis], after))
    with _shaped(plan, outputs[0], (before, after)) as result:
        plan.add(kernels.arg_max, [rows], [result], axis=1)


@lowering.register
def _layer_normalisation(
    op: reductions.LayerNormalization,
    plan: PlanBuilder,
    outputs: list[Tensor],
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
) -> None:
    rows = _reshaped(plan, x, (x.size // scale.size, scale.size))
    offsets = np.zeros(scale.size, np.float32) if bias is None else bias.codes.ravel()
    constants = scale.holding(offsets, name=""), scale.holding(scale.codes.ravel(), name="")
    with _shaped(plan, outputs[0], rows.shape) as result:
        plan.add(kernels.layer_normalisation, [rows, *constants], [result], epsilon=op.epsilon)


@lowering.register
def _padding(op: resampling.Pad, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    if faults.pads_channels(op, x) or faults.pads_with_a_value(op):
        axes, code = [axis for axis, pair in enumerate(op.pairs) if any(pair)], x.quantise(np.array(op.constant_value))
        for axis in axes:
            head, tail = x.shape[:axis], x.shape[axis + 1 :]
            borders = [np.full((*head, count, *tail), code) for count in op.pairs[axis]]
            before, after = ([_copied(plan, x.holding(each, name=""))] if each.size else [] for each in borders)
            operands = [*before, _own_memory(plan, x), *after]
            x = outputs[0] if axis == axes[-1] else plan.temporary(x, (*head, outputs[0].shape[axis], *tail))
            plan.add(kernels.concat, operands, [x], axis=vendor_axis(axis, len(x.shape)), count=len(operands))
        return
    front, back = zip(*vendor_order(op.pairs), strict=True)
    kernel = kernels.kernel_named(f"PadV2_{op.mode.upper()}")
    plan.add(kernel, [x], outputs, front=front, back=back, value=op.constant_value)


@lowering.register
def _tile(op: resampling.Tile, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.tile, [x], outputs, multiples=vendor_order(op.repeats))


@lowering.register
def _gather(op: resampling.Gather, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    places = (np.array(op.indices) % x.shape[op.axis]).astype(np.int32)
    indices = Tensor(name="", shape=places.shape, dtype="int32").holding(places)
    axis, shape = op.axis % len(x.shape), outputs[0].shape
    if faults.gathers_last_axis(axis, x):
        x, shape = _reshaped(plan, x, (x.size // x.shape[-1], x.shape[-1], 1)), (math.prod(shape[:-1]), shape[-1], 1)
        axis = 1
    with _shaped(plan, outputs[0], shape) as result:
        plan.add(kernels.gather, [x, indices], [result], axis=vendor_axis(axis, len(shape)))


@lowering.register
def _depth_to_space(op: resampling.DepthToSpace, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.kernel_named(f"DepthToSpace_{op.mode}"), [x], outputs, size=op.blocksize)


@lowering.register
def _space_to_depth(op: resampling.SpaceToDepth, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.space_to_depth, [x], outputs, sizes=(op.blocksize,) * 2)


@lowering.register
def _resize(op: resampling.Resize, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    kernel, places = kernels.resize_linear, op.coordinate_transformation_mode
    if op.mode == "nearest":
        kernel, places = kernels.resize_nearest, "asymmetric"
    flags = {"align_corners": int(places == "align_corners"), "half_pixel": int(places == "half_pixel")}
    plan.add(kernel, [x], outputs, **flags, height=op.sizes[0], width=op.sizes[1])


def _own_memory(plan: PlanBuilder, x: Tensor) -> Tensor:
    """For a Slice, Split or Concat, which the vendor turns into views of one buffer."""
    return _copied(plan, x) if faults.is_view(plan.writer(x)) else x


def _copied(plan: PlanBuilder, x: Tensor) -> Tensor:
    _add_copy(plan, x, copy := plan.temporary(x, x.shape))
    return copy


def _add_copy(plan: PlanBuilder, x: Tensor, y: Tensor) -> None:
    """The vendor drops or folds a plain copy, and keeps this one, which changes no value either."""
    plan.add(kernels.kernel_named("LeakyRelu"), [x], [y], alpha=1.0)


def _dense(weights: Tensor, groups: int) -> Tensor:
    """Grouped filters as ordinary ones, which are zero for the other groups' channels."""
    count = weights.shape[0]
    codes = np.full((count, groups, *weights.shape[1:]), weights.zero_point, weights.dtype)
    codes[np.arange(count), np.arange(count) // (count // groups)] = weights.codes
    return weights.holding(codes.reshape(count, -1, *weights.shape[2:]))


def _reshaped(plan: PlanBuilder, x: Tensor, shape: Shape) -> Tensor:
    if shape != x.shape:
        _add_reshape(plan, x, x := plan.temporary(x, shape))
    return x


@contextlib.contextmanager
def _shaped(plan: PlanBuilder, output: Tensor, shape: Shape) -> Iterator[Tensor]:
    """Gives the tensor for a step to write, whose values then reach `output`."""
    result = output if shape == output.shape else plan.temporary(output, shape)
    yield result
    if result is not output:
        _add_reshape(plan, result, output)


def _add_reshape(plan: PlanBuilder, source: Tensor, result: Tensor) -> None:
    if faults.is_piece(plan.writer(source)):
        source = _copied(plan, source)
    plan.add(kernels.reshape, [source], [result], size=vendor_order(result.shape))


def _add_2d(
    plan: PlanBuilder, kernel: Kernel, inputs: Sequence[Tensor | None], output: Tensor, **arguments: Argument
) -> None:
    """A one-dimensional window is given to the vendor as a two-dimensional one of height 1."""
    x, *constants = inputs
    tall = x and _reshaped(plan, x, _with_height(x.shape))
    with _shaped(plan, output, _with_height(output.shape)) as result:
        plan.add(kernel, [tall, *constants], [result], **arguments)


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.holding(matrix.codes.T, axis=None if matrix.axis is None else 1 - matrix.axis)


def _with_height(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _pair(values: Sequence[int]) -> Shape:
    return vendor_order((1, 1, *values)[-2:])


def _pad(op: windows.Window, x: Tensor) -> Shape:
    return tuple(pad for pads in vendor_order([(0, 0), *op.padding(len(x.shape) - 2)][-2:]) for pad in pads)
