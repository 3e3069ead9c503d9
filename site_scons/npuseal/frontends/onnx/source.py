"""An ONNX model, checked and simplified, with its constants and shapes worked out and its nodes indexed."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

import onnx
from onnx import ModelProto, NodeProto, numpy_helper, version_converter

from npuseal import files
from npuseal.errors import InputError, unknown
from npuseal.frontends.onnx.nodes import DEQUANTISE, QUANTISE, explaining, kind, reads_of
from npuseal.frontends.onnx.rewrites import simplify
from npuseal.graph.model import Graph, Shape

OPSET = 20  # older models are converted to it, so that every operation has one spelling
STATE = "npuseal.state:"  # in a model's metadata, before an input's name; the value is the output that feeds it
Shapes = Mapping[str, Shape]


class OnnxModel:
    def __init__(self, model: ModelProto, name: str, shapes: Shapes | None = None, kept: Collection[str] = ()) -> None:
        """`name` is what messages call it. `shapes` fixes its inputs' sizes. The tensors in `kept` are not merged away.

        `notes` gets whatever had to be assumed.
        """
        self.name = name
        self.notes: list[str] = []
        self.is_float16 = False  # whether a graph is to hold its floats as float16, in place of codes
        self.state = {p.key.removeprefix(STATE): p.value for p in model.metadata_props if str(p.key).startswith(STATE)}
        with explaining(f"{name}: not a valid ONNX model"):
            model = _modernised(model)
            self._fix_sizes(model, shapes or {})
            model, self.folded = simplify(model, kept)
            self._index(model)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(cls.load(files.read(path), path), str(path))

    @staticmethod
    def load(data: bytes, path: Path) -> ModelProto:
        with explaining(f"{path}: expected a TFLite or ONNX model, found neither"):
            model = onnx.load_model_from_string(data)
        with explaining(f"{path}: its external data cannot be read"):
            onnx.load_external_data_for_model(model, str(path.parent))
        return model

    def rewritten(self, model: ModelProto, notes: list[str], *, is_float16: bool = False) -> Self:
        """The same source as `model`, which is already simple."""
        other = copy.copy(self)
        other.notes, other.is_float16 = [*self.notes, *notes], is_float16
        other._index(model)  # noqa: SLF001
        return other

    def with_own_names(self, graph: Graph) -> Graph:
        """A part of it, with each tensor named as the model's file names it."""
        return graph

    @property
    def is_quantised(self) -> bool:
        """An image of bytes that is cast to floats has a DQ too, with a scale of 1. That does not count."""
        scales = (self.constants.get(n.input[1]) for n in self.nodes if kind(n) in {QUANTISE, DEQUANTISE})
        return any(each is None or (each != 1).any() for each in scales)

    def shape(self, name: str) -> Shape | None:
        """None unless every size is fixed. A graph has no scalars, so theirs is [1]."""
        if name in self.constants:
            return self.constants[name].shape or (1,)
        if name not in self.types or not self.types[name].HasField("shape"):
            return None
        sizes = tuple(size.dim_value for size in self.types[name].shape.dim) or (1,)
        return sizes if min(sizes) > 0 else None

    def dtype(self, name: str) -> str:
        if name in self.constants:
            return str(self.constants[name].dtype.name)
        with contextlib.suppress(KeyError):
            return str(onnx.helper.tensor_dtype_to_np_dtype(self.types[name].elem_type).name)
        return "an unknown type"

    def producer(self, name: str, op: str) -> NodeProto | None:
        node = self.producers.get(name)
        return node if node is not None and kind(node) == op else None

    def fused_activation(self, name: str) -> NodeProto | None:
        """The Relu or Clip that alone needs this tensor."""
        readers = self.readers[name]
        is_alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if is_alone and kind(readers[0]) in {"Relu", "Clip"} else None

    def origin(self, name: str) -> str:
        """A value has up to three names: before its Q, as codes, and after its DQ. This is the first."""
        if (
            (node := self.producer(name, "Cast"))
            and self.dtype(name) == "int32"
            and self.producer(node.input[0], "ArgMax")
        ):
            return str(node.input[0])  # a graph's indices are int32 already
        for op in (DEQUANTISE, QUANTISE):
            if (node := self.producer(name, op)) is not None:
                name = node.input[0]
        return name

    def unused_name(self, name: str) -> str:
        while name in self.names:
            name += "_"
        return name

    def _index(self, model: ModelProto) -> None:
        self.model, graph = model, model.graph
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.inputs, self.outputs = ([each.name for each in ends] for ends in (graph.input, graph.output))
        self.nodes: list[NodeProto] = list(graph.node)
        self.types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
        self.producers = {output: node for node in self.nodes for output in node.output if output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for each in reads_of(node):
                self.readers[each].append(node)
        self.names = {*self.inputs, *self.constants, *self.producers}

    def _fix_sizes(self, model: ModelProto, shapes: Shapes) -> None:
        inputs = {each.name: each.type.tensor_type for each in model.graph.input}
        symbols: dict[str, int] = {}  # a size that is named, such as `batch`, is the same in every input
        for name, shape in shapes.items():
            if name not in inputs:
                mistake = unknown("input", name, inputs)
                raise InputError(f"{self.name}: {mistake.message}", mistake.hint)
            sizes = [size.dim_value if size.dim_value > 0 else None for size in inputs[name].shape.dim]
            fits = len(sizes) == len(shape) and all(old in {None, new} for old, new in zip(sizes, shape, strict=True))
            if sizes and not fits:
                expected = ", ".join(str(size or "any") for size in sizes)
                raise InputError(f"{self.name}: {name!r}: expected a shape of [{expected}], found {list(shape)}")
            symbols |= {size.dim_param: new for size, new in zip(inputs[name].shape.dim, shape, strict=False)}
            inputs[name].CopyFrom(onnx.helper.make_tensor_type_proto(inputs[name].elem_type, shape).tensor_type)
        for name, tensor in inputs.items():
            for size in tensor.shape.dim:
                if size.dim_param.isidentifier() and size.dim_param in symbols:
                    size.dim_value = symbols[size.dim_param]
            if len(sizes_of := tensor.shape.dim) > 1 and sizes_of[0].dim_value < 1:
                self.notes.append(f"the first axis of {name!r} has no fixed size; it is taken as a batch of 1")
                symbols[sizes_of[0].dim_param] = 1
                sizes_of[0].dim_value = 1


def _modernised(original: ModelProto) -> ModelProto:
    """A checked copy, in which no constant is also an input, and Q and DQ are ONNX's own."""
    model = copy.deepcopy(original)
    graph, stored = model.graph, {each.name for each in original.graph.initializer}
    _require_text(model)
    model.ir_version = max(model.ir_version, 7) if model.ir_version else 0
    del graph.input[:]
    graph.input.extend(each for each in original.graph.input if each.name not in stored)
    for node in graph.node:
        if node.op_type in {QUANTISE, DEQUANTISE} or node.domain == "ai.onnx":
            node.domain = "" if node.domain in {"com.microsoft", "ai.onnx"} else node.domain
    for each in model.opset_import:
        each.domain = "" if each.domain == "ai.onnx" else each.domain
    # ONNX Runtime takes an output with no shape, and the checker does not.
    shapeless = [each.type.tensor_type for each in graph.output if not each.type.tensor_type.HasField("shape")]
    for tensor in shapeless:
        tensor.shape.SetInParent()
    onnx.checker.check_model(model)
    for tensor in shapeless:
        tensor.ClearField("shape")
    if not (opsets := [each.version for each in model.opset_import if not each.domain]):
        model.opset_import.add(version=OPSET)
    return version_converter.convert_version(model, OPSET) if max(opsets, default=OPSET) < OPSET else model


def _require_text(model: ModelProto) -> None:
    """Protobuf gives bytes in place of a string that is not UTF-8."""
    graph = model.graph
    names = [each.name for each in (*graph.input, *graph.initializer, *graph.node)]
    for name in (*names, *(output for node in graph.node for output in node.output)):
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not UTF-8")
