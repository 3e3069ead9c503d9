"""What a graph should give, by NumPy alone."""

from npuseal.graph.model import Array, Arrays, Graph
from npuseal.graph.ops import operation_of
from npuseal.schema import Bytes


class Oracle:
    """Computes each node in float64 and rounds its output to the declared type, as ONNX's QDQ form does."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._steps = [(operation_of(node), node) for node in graph.nodes]
        self._constants = {t.name: t.dequantise(t.codes) for t in graph.constants}

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        tensors, codes = self.graph.by_name, dict(inputs)
        reals = self._constants | {name: tensors[name].dequantise(codes[name]) for name in self.graph.inputs}
        for operation, node in self._steps:
            for name, result in zip(node.outputs, operation.results([*map(reals.get, node.inputs)]), strict=True):
                codes[name] = tensors[name].quantise(result)
                reals[name] = tensors[name].dequantise(codes[name])
        return {name: codes[name] for name in self.graph.outputs}

    def batch(self, inputs: Arrays) -> dict[str, Array]:
        """The same for arrays with a leading axis of frames."""
        return self.graph.unpack(self.graph.outputs, self.stream(self.graph.pack(self.graph.inputs, inputs)))

    def stream(self, packed_inputs: Bytes) -> bytes:
        graph = self.graph
        frames = graph.unpack(graph.inputs, packed_inputs)
        results = (self(dict(zip(frames, frame, strict=True))) for frame in zip(*frames.values(), strict=True))
        return b"".join(codes.tobytes() for result in results for codes in result.values())
