"""What a graph should give, by NumPy alone."""

from collections import Counter
from collections.abc import Iterator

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
        tensors, outputs = self.graph.by_name, self.graph.outputs
        reals = {name: tensors[name].dequantise(inputs[name]) for name in self.graph.inputs}
        results = {name: each for name, each in self.tensors(reals) if name in outputs}
        return {name: tensors[name].quantise(results[name]) for name in outputs}

    def tensors(self, inputs: Arrays) -> Iterator[tuple[str, Array]]:
        """From real inputs, yield each input and computed tensor as real numbers. Each is dropped after its use."""
        tensors, uses = self.graph.by_name, Counter(name for _, node in self._steps for name in node.inputs)
        reals = {name: tensors[name].rounded(inputs[name]) for name in self.graph.inputs}
        yield from list(reals.items())
        reals |= self._constants
        for operation, node in self._steps:
            for name, result in zip(node.outputs, operation.results([*map(reals.get, node.inputs)]), strict=True):
                reals[name] = tensors[name].rounded(result)
                yield name, reals[name]
            uses.subtract(node.inputs)
            for name in (each for each in node.inputs if not uses[each]):
                reals.pop(name, None)

    def batch(self, inputs: Arrays) -> dict[str, Array]:
        """The same for arrays with a leading axis of frames."""
        return self.graph.unpack(self.graph.outputs, self.stream(self.graph.pack(self.graph.inputs, inputs)))

    def stream(self, packed_inputs: Bytes) -> bytes:
        graph = self.graph
        frames = graph.unpack(graph.inputs, packed_inputs)
        results = (self(dict(zip(frames, frame, strict=True))) for frame in zip(*frames.values(), strict=True))
        return b"".join(codes.tobytes() for result in results for codes in result.values())
