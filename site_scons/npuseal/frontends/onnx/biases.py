"""Rounded weights shift the mean of each channel. Its bias can take that back."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import attributes_of, input_at, kind
from npuseal.frontends.onnx.quantiser import fitting
from npuseal.frontends.onnx.runner import Runner
from npuseal.frontends.onnx.samples import Sample
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Tensor


def correct_biases(source: OnnxModel, nodes: Sequence[NodeProto], samples: Sequence[Sample]) -> OnnxModel:
    def is_layer(node: NodeProto) -> bool:
        is_constant = all(input_at(node, place) in source.constants for place in (1, 2))
        return kind(node) == "Conv" and is_constant and len(source.readers[node.input[2]]) == 1

    if not (layers := list(filter(is_layer, nodes))):
        return source
    editor, run = Editor(source.model), Runner(source, (node.input[0] for node in layers))
    means = {name: np.zeros(()) for name in run.wanted}
    for sample in samples:
        for name, values in run(sample).items():
            means[name] = means[name] + values.swapaxes(0, 1).reshape(values.shape[1], -1).mean(1) / len(samples)
    for node in layers:
        weights, bias, groups = *map(source.constants.__getitem__, node.input[1:]), attributes_of(node).get("group", 1)
        tensor = Tensor(name="", shape=weights.shape, **dict(fitting(weights.min(), weights.max(), "uint8")))
        errors = (tensor.dequantise(tensor.quantise(weights)) - weights).reshape(groups, -1, *weights.shape[1:])
        shifts = np.einsum(
            "goi,gi->go", errors.sum(tuple(range(3, errors.ndim))), means[node.input[0]].reshape(groups, -1)
        )
        editor.constants[node.input[2]] = (bias - shifts.ravel()).astype(bias.dtype)
    for node in source.nodes:
        editor.write(node)
    return source.rewritten(editor.finish(), ["biases are corrected for the rounding of their weights"])
