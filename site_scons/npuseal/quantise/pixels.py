"""`input=pixels`: let a graph take a camera's RGB bytes, and normalise them itself."""

from functools import cached_property

import numpy as np

from npuseal.conformance.quantisation import Stream
from npuseal.data.pictures import PictureInput
from npuseal.errors import InputError
from npuseal.graph.model import Arrays, Graph, Node, Tensor, UniqueNames
from npuseal.graph.ops.base import Operation
from npuseal.graph.ops.layout import Reshape, Transpose
from npuseal.graph.ops.windows import Conv
from npuseal.graph.state import stream_view
from npuseal.preprocess import Folded, Preprocess


class Pixels:
    """A graph whose one input is a picture, with the change to bytes and back."""

    def __init__(self, graph: Graph, preprocess: Preprocess) -> None:
        if len(inputs := stream_view(graph).inputs) != 1:
            raise InputError(f"preprocess: expected one input, for a picture, found {list(inputs)}")
        self.folded = Folded(name=inputs[0], shape=graph.by_name[inputs[0]].shape, preprocess=preprocess)
        self._picture, self._before = PictureInput(self.folded.shape, preprocess), graph

    @cached_property
    def graph(self) -> Graph:
        return _taking_pixels(self._before, self.folded.name, self._picture)

    def from_model(self, sample: Arrays) -> Arrays:
        (name,), rest = stream_view(self.graph).inputs, dict(sample)
        return {name: self._picture.to_pixels(rest.pop(self.folded.name)), **rest}

    def feeding(self, model: Stream) -> Stream:
        return lambda frames: model(as_model_takes(each, self.graph, self.folded) for each in frames)


def as_model_takes(sample: Arrays, graph: Graph, folded: Folded) -> Arrays:
    """From a sample of the `graph` that takes pixels."""
    (name,), rest = stream_view(graph).inputs, dict(sample)
    return {folded.name: PictureInput(folded.shape, folded.preprocess).from_pixels(rest.pop(name)), **rest}


def _taking_pixels(graph: Graph, name: str, picture: PictureInput) -> Graph:
    """The input `name` gives way to one of [1, height, width, channels], and a 1x1 Conv.

    Folding that into the first layer would save its cycles, but make that layer's padding stand for black.
    """
    x, how, channels = graph.by_name[name], picture.preprocess, picture.pixel_shape[-1]
    gains = np.eye(channels)[:: -1 if how.channels == "bgr" else 1] / np.reshape(how.std, (-1, 1))
    offsets = np.broadcast_to(-np.divide(how.mean, how.std), channels)
    fresh = UniqueNames({*graph.by_name, *(node.name for node in graph.nodes)})
    tensors = [Tensor(name=fresh("pixels"), shape=(1, *picture.pixel_shape), dtype="uint8", scales=(1.0,))]
    weights, bias = (
        Tensor(name=fresh(f"pixels/{word}"), shape=(), dtype="float32").holding(reals.astype(np.float32))
        for word, reals in (("gains", gains[..., None, None]), ("offsets", offsets))
    )
    steps: list[tuple[Operation, list[Tensor]]] = [(Transpose(perm=(0, 3, 1, 2)), []), (Conv(), [weights, bias])]
    steps += [(Transpose(perm=(0, 2, 3, 1)), [])] * (not picture.is_planar) + [(Reshape.to(x.shape), [])]
    nodes = []
    for operation, constants in steps:
        op, (shape,) = type(operation).__name__, operation.shapes(inputs := [tensors[-1], *constants])
        y = x if op == "Reshape" else Tensor(name=fresh(f"pixels/{op}"), shape=shape, dtype="float32")
        names = tuple(each.name for each in inputs)
        nodes.append(Node(name=fresh(op), op=op, inputs=names, outputs=(y.name,), attributes=operation.attributes))
        tensors.append(y)
    return graph.replace(
        tensors=(weights, bias, *tensors[:-1], *graph.tensors),
        nodes=(*nodes, *graph.nodes),
        inputs=tuple(tensors[0].name if each == name else each for each in graph.inputs),
    )
