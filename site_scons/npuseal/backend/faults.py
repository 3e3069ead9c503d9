"""The vendor's faults: valid graphs that its compiler gets wrong, refuses or crashes on, and the way round each.

A row's function says whether a node would meet the fault. tests/backend/test_faults.py has a graph under each row's
name, which is right as npuseal lowers it. If a small graph shows the fault, it goes wrong once that function says no.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from npuseal.backend import kernels
from npuseal.backend.plan import Step
from npuseal.graph.model import Node, Tensor
from npuseal.graph.ops.resampling import Pad
from npuseal.graph.ops.windows import Conv

F = TypeVar("F", bound=Callable[..., object])
MAX_WIDTH = 0xFFFF
MAX_DEPTHWISE_REACH = 9


@dataclass(frozen=True)
class Fault:
    symptom: str
    way_round: str


# Passes go round these two, as they change a graph's tensors.
FAULTS = {
    "add_zero_biases": Fault("Per-channel weights with no bias are refused.", "A bias of zeros"),
    "fold_axes": Fault("With more than four axes, many kernels are refused or wrong.", "Axes are joined"),
}


def fault(way_round: str) -> Callable[[F], F]:
    """Add a row, whose symptom is the function's docstring."""

    def declare(function: F) -> F:
        FAULTS[function.__name__] = Fault(function.__doc__ or "", way_round)
        return function

    return declare


@fault("Every compiler is told not to")
def folding_switches() -> list[str]:
    """A Mul or Add is folded into the layer before it, whose saturation is often a model's Relu and is then lost."""
    return ["add2bias", "convadd", "fusemul2conv", "muladd2bn"]


@fault("The compiler is told to leave that stage out, which makes some large pools slower")
def recurs_with_a_cache(nodes: Sequence[Node]) -> list[str]:
    """The compiler's pipeline stage aborts on some graphs with a Tanh, and a Slice or Split that is joined again."""
    used = {node.op for node in nodes}
    return ["swPipeline"] if {"Tanh", "Concat"} <= used and used & {"Slice", "Split"} else []


@fault("TIM-VX is told to use the shaders")
def reduction_switches() -> dict[str, str]:
    """TIM-VX lacks the kernels for a ReduceMean, ReduceSum or ReduceMax on the A733's stream processor."""
    return {"VSI_VX_ENABLE_STREAM_PROCESSOR": "0"}


@fault("The compiler is told to convolve, as it does for older chips")
def adds_loosely(chip_faults: Sequence[str]) -> dict[str, str]:
    """The T527's own adder follows no rule that is known, and is up to 0.61 of a code from the ideal."""
    return {"VIV_VX_DISABLE_NN_TENSOR_ADD": "1"} if "adds_loosely" in chip_faults else {}


def switches(chip_faults: Sequence[str], nodes: Sequence[Node]) -> dict[str, str]:
    """The compiler's environment."""
    left_out = " ".join(f"-{name}:0" for name in (*folding_switches(), *recurs_with_a_cache(nodes)))
    return {"VIV_VX_ENABLE_GRAPH_TRANSFORM": left_out} | reduction_switches() | adds_loosely(chip_faults)


@fault("A Gather picks the columns")
def skips_columns(columns: range, chip_faults: Sequence[str]) -> bool:
    """On the A733, a Slice with a step along the last axis is wrong."""
    return columns.step > 1 and "skips_columns" in chip_faults


@fault("The graph is refused")
def is_too_wide(x: Tensor) -> bool:
    """A convolution wraps around after 65,535 columns or rows."""
    return max(x.shape[2:]) > MAX_WIDTH


@fault("An ordinary convolution, with zeros for the other channels")
def dilates_too_far(op: Conv, weights: Tensor) -> bool:
    """A dilated depthwise convolution that reaches over more than 9 values can be wrong."""
    reaches = ((size - 1) * step + 1 for size, step in zip(weights.shape[2:], op.dilations, strict=False) if step > 1)
    return max(reaches, default=0) > MAX_DEPTHWISE_REACH


@fault("A LeakyRelu whose slope is 1 converts it")
def widens(x: Tensor, y: Tensor) -> bool:
    """A conversion from 8 bits to 16 is folded into the layer before it, which then gives wrong values."""
    return (x.bits, y.dtype) == (8, "int16") and x.size > 1  # one value goes to a shader, which is never folded


@fault("An axis of size 1 is added")
def gathers_last_axis(axis: int, x: Tensor) -> bool:
    """The shader for a Gather along the last axis does not compile."""
    return axis == len(x.shape) - 1


@fault("A Concat, whose zeros are copied first")
def pads_channels(op: Pad, x: Tensor) -> bool:
    """A Pad of channels, as in a residual block, loses the profile of the whole graph."""
    return op.mode == "constant" and len(x.shape) == 4 and sum(op.pads) == sum(op.pairs[1]) > 0 == op.constant_value


@fault("It is copied first")
def is_view(writer: Step | None) -> bool:
    """A Slice, Split or Concat is wrong, or crashes, on what a Reshape, Concat, Transpose or stepped Slice wrote."""
    if writer and writer.kernel == kernels.strided_slice.name:
        return bool(max(np.ravel(writer.arguments["stride"])) > 1)
    return writer is not None and writer.kernel in {kernels.reshape.name, kernels.concat.name, kernels.transpose.name}


@fault("It is copied first")
def is_piece(writer: Step | None) -> bool:
    """A Reshape of what a Slice or Split wrote is wrong."""
    return writer is not None and writer.kernel in {kernels.strided_slice.name, kernels.split.name}


@fault("A Concat for each axis")
def pads_with_a_value(op: Pad) -> bool:
    """The TP engine aborts on a Pad with a negative value."""
    return op.mode == "constant" and op.constant_value < 0 < sum(op.pads)


@fault("Its result is copied")
def feeds_matmul(y: Tensor, readers: Sequence[Node]) -> bool:
    """A Transpose is merged into the MatMul that it gives a first operand, whose shader then rounds more coarsely."""
    return any(each.op == "MatMul" and each.inputs[0] == y.name for each in readers)


@fault("It is copied first")
def is_joined(writer: Step | None) -> bool:
    """An activation or a Concat is wrong, or crashes, on a Reshape of what a Concat wrote, as in a YOLO's head."""
    return writer is not None and writer.kernel == kernels.concat.name
