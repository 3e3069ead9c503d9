"""A graph as a bundle stores it: graph.json, and its constants' bytes end to end in constants.bin."""

from typing import Annotated, Literal

from pydantic import Field, StrictInt

from npuseal.conformance.results import Source
from npuseal.errors import InputError
from npuseal.graph.errors import FieldError
from npuseal.graph.model import Encoding, Graph, Node, PerChannel, Tensor
from npuseal.graph.validate import validate
from npuseal.schema import Bytes, Model, Name, Sha256, canonical

WEIGHT_ALIGNMENT = 16


class StoredTensor(Encoding):
    name: str
    shape: tuple[Annotated[StrictInt, Field(ge=1)], ...]
    offset: Annotated[StrictInt, Field(ge=0)] | None = None  # of a constant's bytes

    def load(self, weights: Bytes | None) -> Tensor:
        """A constant's data is a view of `weights`, if there are any."""
        fields = {field: getattr(self, field) for field in ("name", "shape", *Encoding.model_fields)}
        tensor = Tensor.model_construct(**fields, is_constant=self.offset is not None)
        if self.offset is None or weights is None:
            return tensor
        if self.offset + tensor.nbytes > len(weights):
            raise FieldError("", f"the constant {self.name!r} lies outside the stored constants")
        return tensor.model_copy(update={"data": memoryview(weights)[self.offset : self.offset + tensor.nbytes]})


class StoredGraph(Model):
    format: Literal[1, 2, 3] = 3
    name: Name
    tensors: tuple[StoredTensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    state: tuple[tuple[str, str], ...] = ()
    tolerance: int
    per_channel: PerChannel = "shader"
    warnings: tuple[str, ...] = ()
    pins: dict[Name, Sha256] = Field(default={})
    source: Source | None = None

    def load(self, weights: Bytes | None, source: str) -> Graph:
        """A valid graph. Without `weights`, its constants have no values."""
        fields = {field: getattr(self, field) for field in Graph.model_fields if field != "tensors"}
        try:
            graph = Graph.model_construct(**fields, tensors=tuple(each.load(weights) for each in self.tensors))
            validate(graph, is_stored=True)
        except FieldError as error:
            raise InputError(f"{source}: {error.message}", error.hint) from None
        return graph


class Packer:
    """Lays constants end to end."""

    def __init__(self) -> None:
        self.weights = bytearray()

    def store(self, tensor: Tensor) -> StoredTensor:
        offset = None
        if tensor.is_constant:
            self.weights += bytes(-len(self.weights) % WEIGHT_ALIGNMENT)
            offset = len(self.weights)
            self.weights += tensor.data
        return StoredTensor.model_construct(
            name=tensor.name, shape=tensor.shape, offset=offset, **dict(tensor.encoding)
        )


def graph_files(graph: Graph) -> dict[str, bytes]:
    packer = Packer()
    fields = {field: getattr(graph, field) for field in Graph.model_fields if field != "tensors"}
    stored = StoredGraph.model_construct(**fields, tensors=tuple(map(packer.store, graph.tensors)))
    return {"graph.json": canonical(stored), "constants.bin": bytes(packer.weights)}
