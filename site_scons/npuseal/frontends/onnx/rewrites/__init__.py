"""Many ways of writing one thing become the way that a graph has. No rewrite changes what the model computes."""

from collections.abc import Collection

from onnx import ModelProto, NodeProto

from npuseal.frontends.onnx.editor import Editor, Rewrite
from npuseal.frontends.onnx.nodes import MOVES, QUANTISE
from npuseal.frontends.onnx.rewrites import codes, layers, layout, recurrent, windows

REWRITES: dict[str, list[Rewrite]] = {
    **{op: [codes.move_constant_codes, codes.move_reals] for op in MOVES},
    **{op: [codes.as_qdq] for op in codes.QLINEAR},
    QUANTISE: [codes.requantise],
    "Cast": [codes.cast],
    "Add": [layers.fold_bias, layers.matmul_and_bias, layers.plus_zero],
    "BatchNormalization": [layers.batch_normalisation],
    "Concat": [layout.empty_parts, layout.lone_concat, codes.move_reals, layout.long_concat],
    "Conv": [layout.fold_pad],
    "ConvTranspose": [windows.transposed_padding],
    "Div": [layers.divide_by_constant],
    "Dropout": [layout.dropout],
    "GRU": [recurrent.steps_first, recurrent.unroll],
    "Gather": [codes.move_constant_codes, codes.move_reals, layout.gather_as_slice],
    "Gemm": [layers.flat_gemm, layers.plain_gemm],
    "LayerNormalization": [layout.first_result],
    "LSTM": [recurrent.steps_first, recurrent.unroll],
    "MatMul": [layers.plain_matmul],
    "Mul": [layers.fold_factor, layers.times_zero],
    "Pad": [layout.empty_pad, layout.plain_pad, layout.wrapping_pad, codes.move_reals],
    "PRelu": [layers.one_slope, layout.activate_before_transpose],
    **{op: [layout.activate_before_transpose] for op in ("Relu", "LeakyRelu", "Clip")},
    "Transpose": [codes.move_constant_codes, codes.move_reals, layout.undo_transpose],
    "AveragePool": [windows.ceiling_as_padding],
    "MaxPool": [layout.first_result, codes.move_reals, windows.ceiling_as_padding],
    "GlobalMaxPool": [windows.global_maximum],
    **{f"Reduce{op}": [windows.no_reduction] for op in ("Sum", "Min", "Max")},
    "ReduceMean": [windows.no_reduction, windows.mean_as_pool],
    **{op: [windows.reduction_as_sum] for op in windows.SUMS},
    "Resize": [codes.move_reals, windows.nearest_resize, windows.linear_resize],
    "Expand": [layout.expand_as_tile],
    "Slice": [codes.move_constant_codes, codes.move_reals, layout.forward_slice],
    "Pow": [layers.simple_power],
    "ScatterND": [layout.scatter_as_concat, layout.scatter_as_gather],
    "SpaceToDepth": [codes.move_constant_codes, codes.move_reals, layout.plain_blocks],
    **{op: [layers.in_pairs] for op in ("Sum", "Min", "Max")},
    "com.microsoft.Gelu": [layers.standard_gelu],
}


def simplify(model: ModelProto, kept: Collection[str] = ()) -> tuple[ModelProto, list[NodeProto]]:
    """Returns the new model, and the nodes that were folded into constants. The tensors in `kept` stay."""
    editor = Editor(model, REWRITES, kept)
    for node in model.graph.node:
        editor.write(node)
    return editor.finish(), editor.folded
