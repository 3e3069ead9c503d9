"""Tensors, nodes and graphs. They are frozen values: a builder makes them, and a pass makes new ones."""

import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from npuseal.conformance.results import Source
from npuseal.schema import Bytes, Model, Name, Sha256, sha256

Array = NDArray[Any]
Arrays = Mapping[str, Array]
Shape = tuple[int, ...]
OpenShape = tuple[int | None, ...]  # of a model's input, with None for each size that it leaves open
Range = tuple[float, float]  # the least and the greatest

MAX_RANK = 6
MAX_TENSOR_BYTES = 1 << 30
MAX_COMPUTED_VALUES = 1 << 26  # the references hold several frames of such a tensor, in float64
MAX_NODES = 10_000
FAR = 2**32  # an error in codes that is beyond any tolerance
OMITTED = ""  # in place of a node's optional input, as in ONNX


def _as_float32(scale: float) -> float:
    if not np.finfo(np.float32).tiny.item() <= scale <= np.finfo(np.float32).max.item():
        raise ValueError(f"expected a positive number that float32 can hold, found {scale!r}")
    return float(np.float32(scale))


DType = Literal["uint8", "int8", "int16", "int32", "float16", "float32"]
Quantisation = Literal["none", "affine", "fixed_point"]
PerChannel = Literal["shader", "nn"]
Position = Annotated[int, Field(strict=True, ge=-128, le=127)]
Scale = Annotated[float, Field(strict=True), AfterValidator(_as_float32)]


class Encoding(Model):
    """How a tensor stores real numbers: real = (code - zero_point) * scale, for an integer type.

    Attributes:
        dtype: `uint8`, `int8`, `int16` or `float16`; `int32` or `float32` for a bias.
        scales: One for the tensor, or one for each channel of `axis`; none for a float. They are rounded to float32.
        zero_point: The code that stands for 0.
        position: In place of scales, for `int16` and its biases, which are fixed-point: real = code / 2**position.
        axis: Where a constant's channels are, if it has a scale for each.

    """

    dtype: DType
    scales: tuple[Scale, ...] = ()
    zero_point: int = 0
    position: Position | None = None
    axis: int | None = None

    @property
    def is_float(self) -> bool:
        """Whether the codes are floating-point numbers, and so the real numbers themselves."""
        return self.dtype.startswith("float")

    @property
    def bits(self) -> int:
        """Of one code."""
        return 8 * np.dtype(self.dtype).itemsize

    @property
    def scale(self) -> float:
        """What one code is worth, unless each channel has a scale of its own."""
        return self.scales[0] if self.scales else 2.0 ** -(self.position or 0)

    @property
    def quantisation(self) -> Quantisation:
        """`affine` with scales, `fixed_point` with a position, and otherwise `none`."""
        return "fixed_point" if self.position is not None else "affine" if self.scales else "none"

    @property
    def encoding(self) -> "Encoding":
        """These five attributes alone, to compare tensors by or to give to another."""
        return Encoding.model_construct(**{field: getattr(self, field) for field in Encoding.model_fields})


class Tensor(Encoding):
    """A named array of fixed shape, with the attributes of its `Encoding`.

    Attributes:
        name: Any text, unique among the graph's tensors.
        shape: In NumPy's order.
        is_constant: Whether its values are fixed in the graph.
        data: A constant's bytes. None in a published graph, whose constants are only inside the NBG.

    """

    name: str
    shape: Shape
    is_constant: bool = False
    data: Any = Field(default=None, exclude=True, repr=False)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that they take."""
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def codes(self) -> Array:
        """A constant's stored values, read-only."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    @property
    def span(self) -> Array:
        """The least and the greatest real number that it can hold, if it has one scale or none."""
        limits = np.finfo(self.dtype) if self.is_float else np.iinfo(self.dtype)
        return self.dequantise(np.array([limits.min, limits.max]))

    @property
    def is_index(self) -> bool:
        """Whether it holds class numbers, as an ArgMax gives them."""
        return self.dtype == "int32" and self.quantisation == "none"

    def resolution(self, reals: Array) -> Array:
        """Return what one code is worth. For a float, that is the spacing of its type at the largest of `reals`."""
        if not self.is_float:
            return self._step
        peak = np.clip(np.abs(reals).max(), 2**-10, np.finfo(self.dtype).max / 2)
        return np.asarray(np.spacing(peak.astype(self.dtype)), np.float64)

    def holding(self, codes: Array, **changes: object) -> "Tensor":
        """Return a constant like this tensor, with the shape and values of `codes` and any other `changes`."""
        return self.model_copy(update={"shape": codes.shape, "is_constant": True, "data": codes.tobytes(), **changes})

    def describe(self) -> str:
        """Return its type, shape and quantisation in one line, for people."""
        text = f"{self.dtype}{list(self.shape)}"
        if self.position is not None:
            return f"{text}, fixed point at position {self.position}"
        if self.axis is not None:
            return f"{text}, one scale for each channel of axis {self.axis}"
        return f"{text}, scale {np.float32(self.scale)!s}, zero point {self.zero_point}" if self.scales else text

    def dequantise(self, codes: Array) -> Array:
        """Return the real numbers, in float64, that `codes` stand for. They may have a leading frame axis."""
        reals = np.array(codes, np.float64)
        reals -= self.zero_point
        reals *= self._step
        return reals

    def quantise(self, reals: Array) -> Array:
        """Return the codes nearest to `reals`. Ties go to the even code, and what is out of range to the last."""
        if self.is_float:
            limit = np.finfo(self.dtype).max
            return np.asarray(np.clip(reals, -limit, limit), self.dtype)
        limits = np.iinfo(self.dtype)
        codes = np.rint(reals / self._step) + self.zero_point
        return np.asarray(np.clip(codes, limits.min, limits.max), self.dtype)

    def rounded(self, reals: Array) -> Array:
        """Return the real numbers nearest to `reals` that it can hold. float32 is taken to hold any."""
        return reals if self.dtype == "float32" else self.dequantise(self.quantise(reals))

    @property
    def _step(self) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        return np.array(self.scales or [self.scale]).reshape(shape if self.axis is not None else ())


class Node(Model):
    """One operation applied to named tensors.

    Attributes:
        name: Any text, unique among the graph's nodes.
        op: The operation's name, which is ONNX's where ONNX has it.
        inputs: Names of tensors. An empty name stands for an optional input that is left out.
        outputs: Names of the tensors that it computes.
        attributes: The operation's settings, with every default filled in.

    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    def describe(self) -> str:
        """Return it as a call, such as `y = Softmax(x, axis=-1)`."""
        arguments = [*(name or "-" for name in self.inputs), *(f"{k}={v}" for k, v in self.attributes.items())]
        return f"{', '.join(self.outputs)} = {self.op}({', '.join(arguments)})"


class Graph(Model):
    """A network with every shape known. Make one with `GraphBuilder` or `import_model`.

    Attributes:
        name: What its folder, bundle and library are named after.
        tensors: Its inputs, constants and computed tensors.
        nodes: Each comes after those that it reads from.
        inputs: Names of tensors, in the order in which a frame holds them.
        outputs: Likewise.
        state: Pairs of an input and an output. In a stream the input takes what the output held a frame before.
        tolerance: The largest error that a run may show, in codes. A build demands none where it knows the arithmetic.
        per_channel: `nn` if its per-channel layers are to be rewritten for the NN engine, or have been.
        warnings: What its users should know. A bundle seals them.
        pins: For a target's name, the SHA-256 of the only NBG that may be imported for it.
        source: What was seen of it as it was imported from a model. None if it was written as a graph.

    """

    name: Name
    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    state: tuple[tuple[str, str], ...] = ()
    tolerance: int = 0
    per_channel: PerChannel = "shader"
    warnings: tuple[str, ...] = ()
    pins: dict[Name, Sha256] = Field(default={})
    source: Source | None = None

    @property
    def digest(self) -> str:
        """The SHA-256 of what it computes. Its name, tolerance and the like are left out."""
        tensors = sorted((t.name, t.describe(), t.scales, sha256(t.data or b"")) for t in self.tensors)
        nodes = [(node.op, node.inputs, node.outputs, node.attributes) for node in self.nodes]
        return sha256(json.dumps([tensors, nodes, self.inputs, self.outputs, self.state], sort_keys=True).encode())

    @property
    def is_contract(self) -> bool:
        """Whether it has no nodes, and says only what goes into an NBG made elsewhere and what comes out."""
        return not self.nodes

    @property
    def constants(self) -> list[Tensor]:
        """The tensors whose values are fixed."""
        return [tensor for tensor in self.tensors if tensor.is_constant]

    @property
    def lacks_weights(self) -> bool:
        """Whether its constants' values are missing, as in an image, which holds them only inside the NBG."""
        return any(tensor.data is None for tensor in self.constants)

    @cached_property
    def by_name(self) -> dict[str, Tensor]:
        """Each tensor."""
        return {tensor.name: tensor for tensor in self.tensors}

    @cached_property
    def producers(self) -> dict[str, Node]:
        """For each computed tensor's name, the node that computes it."""
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """For each tensor's name, the nodes that read it."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                readers[name].append(node)
        return {name: readers[name] for name in self.by_name}

    def select(self, names: Sequence[str]) -> list[Tensor]:
        """Return the tensors that have these `names`, passing over any input that is left out."""
        return [self.by_name[name] for name in names if name != OMITTED]

    def operands(self, node: Node) -> list[Tensor | None]:
        """Return the inputs of `node` by position, with None for one that is left out."""
        return [None if name == OMITTED else self.by_name[name] for name in node.inputs]

    def constant(self, tensor: Tensor) -> Array:
        """Return the stored values of `tensor`, one of its constants."""
        return tensor.codes

    def replace(self, **changes: object) -> "Graph":
        """Return a graph whose attributes are as in `changes`. It is not validated."""
        fields: dict[str, Any] = {field: getattr(self, field) for field in Graph.model_fields} | changes
        return Graph.model_construct(**fields)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Graph":
        """Return a graph in which each of `tensors` takes the place of the one that has its name."""
        new = {tensor.name: tensor for tensor in tensors}
        return self.replace(tensors=tuple(new.get(tensor.name, tensor) for tensor in self.tensors))

    def sole_consumer(self, name: str) -> Node | None:
        """Return the node that reads the tensor `name`, if nothing else needs it."""
        readers = self.consumers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def renamed(self, names: Mapping[str, str]) -> "Graph":
        """Return a graph in which each tensor that is a key of `names` has the name given there."""

        def new(old: Sequence[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        return self.replace(
            tensors=tuple(t.model_copy(update={"name": names.get(t.name, t.name)}) for t in self.tensors),
            nodes=tuple(n.model_copy(update={"inputs": new(n.inputs), "outputs": new(n.outputs)}) for n in self.nodes),
            inputs=new(self.inputs),
            outputs=new(self.outputs),
            state=tuple(map(new, self.state)),
        )

    def describe(self) -> str:
        """Return a listing for people: its inputs, each node with its results, its outputs and its state."""
        lines = [f"input {tensor.name}: {tensor.describe()}" for tensor in self.select(self.inputs)]
        lines += [f"{n.describe()}: {'; '.join(t.describe() for t in self.select(n.outputs))}" for n in self.nodes]
        lines += [f"output {name}" for name in self.outputs]
        return "\n".join([*lines, *(f"state {x} from {y}" for x, y in self.state)])

    def locate(self, node: Node) -> str:
        """Return how a message names `node`: its operation, its name and its shapes."""
        reads, writes = (", ".join(str(list(t.shape)) for t in self.select(ns)) for ns in (node.inputs, node.outputs))
        return f"{node.op} {node.name!r} ({reads} to {writes})"

    def frame_bytes(self, names: Sequence[str]) -> int:
        """Return the size of a frame that holds the tensors `names`, such as `graph.inputs`."""
        return sum(tensor.nbytes for tensor in self.select(names))

    def pack(self, names: Sequence[str], frames: Arrays) -> bytes:
        """Return `frames`, arrays with a leading frame axis, as the runner takes them, in the order of `names`."""
        rows = [np.ascontiguousarray(frames[name]).reshape(len(frames[name]), -1).view(np.uint8) for name in names]
        return np.concatenate(rows, axis=1).tobytes()

    def unpack(self, names: Sequence[str], data: Bytes) -> dict[str, Array]:
        """Return the arrays of `names` that `pack` made `data` from. It must be whole frames."""
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.frame_bytes(names))
        frames, start = {}, 0
        for tensor in self.select(names):
            columns = np.ascontiguousarray(rows[:, start : start + tensor.nbytes])
            frames[tensor.name] = columns.view(tensor.dtype).reshape(-1, *tensor.shape)
            start += tensor.nbytes
        return frames


class UniqueNames:
    """Gives out each name once. A name that is taken gets a number: `conv`, `conv#2`, `conv#3`."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        """No name in `reserved` is given out."""
        self._reserved = reserved
        self._given: set[str] = set()
        self._counts: dict[str, int] = defaultdict(int)

    def __call__(self, wanted: str) -> str:
        while True:
            self._counts[wanted] += 1
            name = wanted if self._counts[wanted] == 1 else f"{wanted}#{self._counts[wanted]}"
            if name not in self._given and name not in self._reserved:
                self._given.add(name)
                return name
