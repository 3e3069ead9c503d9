"""Even out the sizes of a layer's channels, so that one scale for all its weights costs little.

A channel that is multiplied by s in one layer and divided by s in the next gives the same result, if what lies between
them treats all sizes alike, as Relu does.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import attributes_of, input_at, kind, label
from npuseal.frontends.onnx.runner import Runner
from npuseal.frontends.onnx.samples import Sample
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Array
from npuseal.text import count

BETWEEN = {"Identity", "Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool"}
SWEEPS = 4  # a layer can be in two pairs, and each disturbs the other


@dataclass(frozen=True)
class Pair:
    first: NodeProto
    second: NodeProto
    between: list[str]  # the tensors


def equalise(
    source: OnnxModel, nodes: Sequence[NodeProto], samples: Sequence[Sample], kept: Collection[str]
) -> OnnxModel:
    """The tensors whose values change get new names, so that nothing compares them with the original's."""
    if not (pairs := list(_pairs(source, nodes, kept))):
        return source
    editor, run = Editor(source.model), Runner(source, (pair.between[-1] for pair in pairs))
    peaks = {name: np.zeros(()) for name in run.wanted}
    for sample in samples:
        for name, values in run(sample).items():
            peaks[name] = np.maximum(peaks[name], np.abs(values).swapaxes(0, 1).reshape(values.shape[1], -1).max(1))
    for pair in pairs * SWEEPS:
        peaks[pair.between[-1]] = peaks[pair.between[-1]] * _balance(editor.constants, pair, peaks[pair.between[-1]])
    names = {name: editor.name(f"{name}/equalised") for pair in pairs for name in pair.between}
    for old in source.nodes:
        node = NodeProto(op_type=old.op_type, domain=old.domain, name=label(old), attribute=old.attribute)
        node.input[:], node.output[:] = ([names.get(name, name) for name in each] for each in (old.input, old.output))
        node.doc_string = old.doc_string
        editor.write(node)
    note = f"the channels' ranges are equalised across {count(len(pairs), 'pair')} of layers"
    return source.rewritten(editor.finish(), [note])


def _pairs(source: OnnxModel, nodes: Sequence[NodeProto], kept: Collection[str]) -> Iterator[Pair]:
    def is_layer(node: NodeProto) -> bool:
        is_own = all(name in source.constants and len(source.readers[name]) == 1 for name in node.input[1:] if name)
        return kind(node) == "Conv" and is_own and source.dtype(node.input[1]) == "float32"

    for first in filter(is_layer, nodes):
        between = [first.output[0]]
        while len(readers := source.readers[between[-1]]) == 1 and between[-1] not in {*kept, *source.outputs}:
            if is_layer(readers[0]):
                yield Pair(first, readers[0], between)
            if kind(readers[0]) not in BETWEEN or readers[0].input[0] != between[-1]:
                break
            between = [*between, readers[0].output[0]]


def _balance(constants: dict[str, Array], pair: Pair, peaks: Array) -> Array:
    """Scale each channel so that it is as large in one layer as in the other. Returns the factors."""
    first, second = constants[pair.first.input[1]], constants[pair.second.input[1]]
    groups = attributes_of(pair.second).get("group", 1)
    grouped = second.reshape(groups, len(second) // groups, second.shape[1], -1)
    gives, takes = np.abs(first).reshape(len(first), -1).max(1), np.abs(grouped).max((1, 3)).ravel()
    with np.errstate(all="ignore"):
        # No channel may outgrow the tensor's range: with a large bias, small weights can give large values.
        factors = np.minimum(np.sqrt(takes / takes.max() / (gives / gives.max())), peaks.max() / peaks)
    factors = np.where(np.isfinite(factors) & (factors > 0) & (peaks > 0), factors, 1).astype(np.float32)
    constants[pair.first.input[1]] = first * factors.reshape(-1, *(1,) * (first.ndim - 1))
    if bias := input_at(pair.first, 2):
        constants[bias] = constants[bias] * factors
    constants[pair.second.input[1]] = (grouped / factors.reshape(groups, 1, -1, 1)).reshape(second.shape)
    return factors
