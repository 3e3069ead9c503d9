"""A TFLite model, as the ONNX front end reads it."""

import contextlib
from collections.abc import Collection, Mapping

from npuseal.errors import InputError
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.onnx.values import DEQUANTISE, QUANTISE, constant_of, kind, names_of
from npuseal.frontends.tflite.builder import LINEAR
from npuseal.frontends.tflite.groups import with_grouped_convolutions
from npuseal.frontends.tflite.loops import unrolled
from npuseal.frontends.tflite.model import Model
from npuseal.frontends.tflite.operators import NCHW
from npuseal.frontends.tflite.resolve import resolve
from npuseal.frontends.tflite.translate import translate
from npuseal.graph.model import Graph, Shape


class TfliteModel(OnnxModel):
    def __init__(self, model: Model, shapes: Mapping[str, Shape], kept: Collection[str]) -> None:
        """`shapes` is for the inputs whose sizes the model leaves open. An open batch is 1."""
        for x in (each for each in model.inputs if each.name not in shapes and None in each.open_shape[1:]):
            raise InputError(f"{model.source}: the shape of {x.name!r} is not fixed", "Give it with --shape.")
        shapes = {x.name: x.shape for x in model.inputs} | dict(shapes)
        is_stored = all(shapes[x.name] == x.shape for x in model.inputs)
        # If LiteRT cannot run the file as it is, the translation names the operator, or else its check says so.
        with contextlib.suppress(*[InputError] * is_stored):
            model = resolve(unrolled(model, shapes), shapes)
        super().__init__(translate(with_grouped_convolutions(model)), model.source, kept=kept)
        self.notes += [f"of its signatures, {model.signature!r} is taken"] * bool(model.signature)

    def with_own_names(self, graph: Graph) -> Graph:
        """The file's names are on the codes, or on a Transpose or activation that the passes have removed."""
        codes: dict[str, str] = {}
        for node in (each for each in self.nodes if kind(each) in {QUANTISE, DEQUANTISE}):
            (x, *_), (y,) = names_of(node.inputs), names_of(node.outputs)
            codes |= {x: y} if kind(node) == QUANTISE else {y: x} if constant_of(node.inputs[0]) is not None else {}
        for wanted in (codes, *({name + suffix: name for name in self.values} for suffix in (NCHW, LINEAR))):
            inner = (name for name in graph.by_name if name in wanted and name not in graph.inputs + graph.outputs)
            heirs = {wanted[name]: name for name in inner if wanted[name] not in graph.by_name}
            graph = graph.renamed({name: own for own, name in heirs.items()})
        return graph
