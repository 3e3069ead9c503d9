"""How each operation becomes steps of a plan. A lowering may change freely: stored bundles keep their own plans."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from npuseal.backend import kernels
from npuseal.backend.kernel import Argument, Kernel
from npuseal.backend.plan import Plan, PlanBuilder, vendor_axis, vendor_order
from npuseal.graph.model import Graph, Shape, Tensor
from npuseal.graph.ops import OPERATIONS, activations, arithmetic, layout, matrices, operation_of, windows
from npuseal.graph.ops.base import Operation

logger = logging.getLogger(__name__)


def lower(graph: Graph) -> Plan:
    """The graph must have been through the passes."""
    builder = PlanBuilder(graph)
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
    return list(map(kernels.kernel_named, dict.fromkeys([*kernels.DECLARED, *direct])))


@lowering.register
def _requantize(_: activations.Requantize, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.convert, [x], outputs)


@lowering.register
def _mul(_: arithmetic.Mul, plan: PlanBuilder, outputs: list[Tensor], a: Tensor, b: Tensor) -> None:
    plan.add(kernels.multiply, [a, b], outputs)


@lowering.register
def _softmax(op: activations.Softmax, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.softmax, [x], outputs, axis=vendor_axis(op.axis, len(x.shape)))


@lowering.register
def _reshape(_: layout.Reshape, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    _add_reshape(plan, x, outputs[0])


@lowering.register
def _transpose(op: layout.Transpose, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    rank = len(x.shape)
    plan.add(kernels.transpose, [x], outputs, perm=vendor_order([vendor_axis(axis, rank) for axis in op.order(rank)]))


@lowering.register
def _concat(op: layout.Concat, plan: PlanBuilder, outputs: list[Tensor], *inputs: Tensor) -> None:
    plan.add(kernels.concat, inputs, outputs, axis=vendor_axis(op.axis, len(inputs[0].shape)), count=len(inputs))


@lowering.register
def _split(op: layout.Split, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.split, [x], outputs, axis=vendor_axis(op.axis, len(x.shape)), slices=op.split)


@lowering.register
def _slice(op: layout.Slice, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    begin, end, stride = zip(*((r.start, r.stop, r.step) for r in vendor_order(op.ranges(x.shape))), strict=True)
    plan.add(kernels.strided_slice, [x], outputs, begin=begin, end=end, stride=stride)


@lowering.register
def _gemm(
    op: matrices.Gemm, plan: PlanBuilder, outputs: list[Tensor], a: Tensor, b: Tensor, c: Tensor | None = None
) -> None:
    weights = b if op.transB else _transposed(b)
    plan.add(kernels.fully_connected, [a, weights, c], outputs, units=weights.shape[0])


@lowering.register
def _matmul(_: matrices.MatMul, plan: PlanBuilder, outputs: list[Tensor], a: Tensor, b: Tensor) -> None:
    rows, product = a, outputs[0]
    if len(a.shape) > len(b.shape):  # the vendor's compiler crashes on this broadcast
        rows, product = (plan.temporary(t, (t.size // t.shape[-1], t.shape[-1])) for t in (rows, product))
        _add_reshape(plan, a, rows)
    if b.is_constant and len(b.shape) == 2:
        plan.add(kernels.fully_connected, [rows, _transposed(b)], [product], units=b.shape[1])
    else:
        plan.add(kernels.matmul, [rows, b], [product])
    if rows is not a:
        _add_reshape(plan, product, outputs[0])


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
    if op.group > 1:  # the vendor keeps depthwise filters along the second axis
        shape, axis, multiplier = (1, shape[0], *shape[2:]), None if axis is None else 1, shape[0] // op.group
    filters = weights.model_copy(update={"shape": shape, "axis": axis})
    geometry = {"pad": _pad(op, x), "stride": _pair(op.strides), "dilation": _pair(op.dilations)}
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


def _add_reshape(plan: PlanBuilder, source: Tensor, result: Tensor) -> None:
    plan.add(kernels.reshape, [source], [result], size=vendor_order(result.shape))


def _add_2d(
    plan: PlanBuilder, kernel: Kernel, inputs: Sequence[Tensor | None], output: Tensor, **arguments: Argument
) -> None:
    """A one-dimensional window is given to the vendor as a two-dimensional one of height 1."""
    x, *constants = inputs
    if x is None or len(x.shape) == 4:
        plan.add(kernel, inputs, [output], **arguments)
        return
    tall_input, tall_output = (plan.temporary(each, _with_height(each.shape)) for each in (x, output))
    _add_reshape(plan, x, tall_input)
    plan.add(kernel, [tall_input, *constants], [tall_output], **arguments)
    _add_reshape(plan, tall_output, output)


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.holding(matrix.codes.T, axis=None if matrix.axis is None else 1 - matrix.axis)


def _with_height(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _pair(values: Sequence[int]) -> Shape:
    return vendor_order((1, 1, *values)[-2:])


def _pad(op: windows.Window, x: Tensor) -> Shape:
    return tuple(pad for pads in vendor_order([(0, 0), *op.padding(len(x.shape) - 2)][-2:]) for pad in pads)
