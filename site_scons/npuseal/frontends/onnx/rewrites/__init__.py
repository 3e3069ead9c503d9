"""Many ways of writing one thing become the way that a graph has. No rewrite changes what the model computes."""

from collections.abc import Callable

import onnx_ir as ir

from npuseal.frontends.onnx.rewrites import codes, layers, layout, normalising, products, recurrent, resizing, windows
from npuseal.frontends.onnx.rewrites.writer import Replacement, Writer

Rewrite = Callable[[Writer, ir.Node], Replacement]
MOVES: list[Rewrite] = [codes.move_constant_codes, codes.move_reals]

# For each kind of node, the first that applies is used, and its nodes are rewritten in their turn.
REWRITES: dict[str, list[Rewrite]] = {
    **dict.fromkeys(("DepthToSpace", "Flatten", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"), MOVES),
    **{op: [codes.as_qdq] for op in codes.QLINEAR},
    **{op: [windows.reduction_as_sum] for op in windows.SUMS},
    **{op: [windows.no_reduction] for op in ("ReduceMax", "ReduceMin", "ReduceSum")},
    **{op: [layers.in_pairs] for op in ("Max", "Min", "Sum")},
    **{op: [recurrent.steps_first, recurrent.unroll] for op in ("GRU", "LSTM")},
    "Add": [layers.fold_bias, layers.matmul_and_bias, layers.plus_zero],
    "Attention": [products.attention],
    "AveragePool": [windows.ceiling_as_padding],
    "BatchNormalization": [layers.batch_normalisation],
    "Cast": [codes.cast],
    "Concat": [codes.move_reals, layout.long_concat],
    "Conv": [layout.fold_pad, layout.wide_padding],
    "ConvTranspose": [windows.transposed_padding],
    "Div": [layers.divide_by_constant],
    "Einsum": [products.einsum],
    "Expand": [*MOVES, layout.expand_as_tile],
    "Gather": [*MOVES, layout.gather_as_slice],
    "Gemm": [layers.flat_gemm, layers.plain_gemm],
    "GlobalMaxPool": [windows.global_maximum],
    "GroupNormalization": [normalising.in_groups],
    "InstanceNormalization": [normalising.in_groups],
    "LogSoftmax": [normalising.log_softmax],
    "LpNormalization": [normalising.lp_normalisation],
    "MatMul": [layers.plain_matmul],
    "MaxPool": [codes.move_reals, windows.ceiling_as_padding],
    "Mul": [layers.fold_factor, layers.times_zero],
    "Pad": [layout.empty_pad, layout.plain_pad, layout.wrapping_pad, codes.move_reals],
    "Pow": [layers.simple_power],
    "PRelu": [layers.one_slope, layers.many_slopes],
    "QuantizeLinear": [codes.requantised_constant],
    "Reciprocal": [normalising.reciprocal],
    "ReduceMean": [windows.no_reduction, windows.mean_as_pool],
    "Resize": [codes.move_reals, resizing.nearest, resizing.linear, resizing.as_products],
    "ScatterND": [layout.scatter_as_concat, layout.scatter_as_gather],
    "Slice": [*MOVES, layout.forward_slice],
    "Softmax": [products.finite_mask],
    "SpaceToDepth": [*MOVES, layout.plain_blocks],
    "Split": [layout.split_as_slices, codes.move_reals],
    "Where": [normalising.guarded_softplus],
    "com.microsoft.Gelu": [layers.standard_gelu],
}
