"""A TFLite model, as the ONNX front end reads it."""

from npuseal.frontends.onnx.nodes import DEQUANTISE, QUANTISE, kind
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.tflite.builder import LINEAR
from npuseal.frontends.tflite.operators import NCHW
from npuseal.graph.model import Graph


class TfliteModel(OnnxModel):
    def with_own_names(self, graph: Graph) -> Graph:
        """The file's names are on the codes, or on a Transpose or activation that the passes have removed."""
        codes = {node.input[0]: node.output[0] for node in self.nodes if kind(node) == QUANTISE}
        codes |= {n.output[0]: n.input[0] for n in self.nodes if kind(n) == DEQUANTISE and n.input[0] in self.constants}
        for wanted in (codes, *({name + suffix: name for name in self.names} for suffix in (NCHW, LINEAR))):
            inner = (name for name in graph.by_name if name in wanted and name not in graph.inputs + graph.outputs)
            heirs = {wanted[name]: name for name in inner if wanted[name] not in graph.by_name}
            graph = graph.renamed({name: own for own, name in heirs.items()})
        return graph
