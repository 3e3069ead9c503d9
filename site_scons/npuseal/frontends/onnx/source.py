"""An ONNX model, checked, with its constants and shapes worked out and its nodes indexed."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from npuseal import files
from npuseal.errors import InputError, NpusealError
from npuseal.graph.model import Array, Graph, Shape

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
UNTRANSLATED = "tflite"  # the domain of a TFLite operator that has no translation; its doc_string may say why
# Exporters leave these between a constant and its use.
FOLDED = {"Constant", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", QUANTISE}


def kind(node: NodeProto) -> str:
    return str(node.op_type if node.domain in {"", "ai.onnx"} else f"{node.domain}.{node.op_type}")


def label(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def reads_of(node: NodeProto) -> list[str]:
    """Its inputs, and what the bodies of an If, Loop or Scan take from around them."""
    names = list(filter(None, node.input))
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {each.name for each in (*body.input, *body.initializer)} | {n for each in body.node for n in each.output}
        used = [name for each in body.node for name in reads_of(each)] + [each.name for each in body.output]
        names += [name for name in used if name not in own]
    return names


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


@contextlib.contextmanager
def explaining(context: str) -> Iterator[None]:
    """ONNX, protobuf and ONNX Runtime raise errors that share no base class."""
    try:
        yield
    except NpusealError:
        raise
    except Exception as error:  # noqa: BLE001
        raise InputError(f"{context}: {str(error).strip()[:500] or type(error).__name__}") from None


class OnnxModel:
    def __init__(self, model: ModelProto, name: str) -> None:
        """`name` is what messages call it. `notes` gets whatever had to be assumed."""
        self.name = name
        self.notes: list[str] = []
        self.folded: list[NodeProto] = []  # without their inputs and attributes
        with explaining(f"{name}: not a valid ONNX model"):
            onnx.checker.check_model(model)
            _require_text(model)
            self.opset = max((each.version for each in model.opset_import if each.domain in {"", "ai.onnx"}), default=0)
            self.constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
            self.inputs = [each.name for each in model.graph.input if each.name not in self.constants]
            self.outputs = [each.name for each in model.graph.output]
            self._fold_constants(model)
            self._fix_batch(model)
            self.model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        graph = self.model.graph
        self.nodes: list[NodeProto] = list(graph.node)
        self.types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
        self.producers = {output: node for node in self.nodes for output in node.output if output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for each in reads_of(node):
                self.readers[each].append(node)
        self.names = {*self.inputs, *self.constants, *self.producers}

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(files.read(path), path)

    @classmethod
    def parse(cls, data: bytes, path: Path) -> Self:
        with explaining(f"{path}: expected a TFLite or ONNX model, found neither"):
            model = onnx.load_model_from_string(data)
        with explaining(f"{path}: its external data cannot be read"):
            onnx.load_external_data_for_model(model, str(path.parent))
        return cls(model, str(path))

    def with_own_names(self, graph: Graph) -> Graph:
        """A part of it, with each tensor named as the model's file names it."""
        return graph

    @property
    def is_quantised(self) -> bool:
        return any(kind(node) in {QUANTISE, DEQUANTISE} for node in self.nodes)

    def shape(self, name: str) -> Shape | None:
        """None unless every size is fixed."""
        if name not in self.types or not self.types[name].HasField("shape"):
            return None
        sizes = tuple(size.dim_value for size in self.types[name].shape.dim)
        return sizes if min(sizes, default=1) > 0 else None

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
        """The Relu or Clip that alone reads this tensor."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and kind(readers[0]) in {"Relu", "Clip"} else None

    def origin(self, name: str) -> str:
        """A value has up to three names: before its Q, as codes, and after its DQ. This is the first."""
        for op in (DEQUANTISE, QUANTISE):
            if (node := self.producer(name, op)) is not None:
                name = node.input[0]
        return name

    def unused_name(self, name: str) -> str:
        while name in self.names:
            name += "_"
        return name

    def _fold_constants(self, model: ModelProto) -> None:
        nodes = model.graph.node
        folded = []
        for index, node in enumerate(nodes):
            if kind(node) in FOLDED and all(each in self.constants for each in node.input):
                feeds = {each: self.constants[each] for each in node.input}
                # The reference has no QuantizeLinear older than opset 19, which only added to it.
                opset = max(self.opset, 19) if kind(node) == QUANTISE else self.opset
                value: Array = np.asarray(ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)[0])  # type: ignore[index]
                self.constants[node.output[0]] = value
                model.graph.initializer.append(numpy_helper.from_array(value, node.output[0]))
                self.folded.append(NodeProto(op_type=node.op_type, name=label(node)))
                folded.append(index)
        for index in reversed(folded):
            del nodes[index]

    def _fix_batch(self, model: ModelProto) -> None:
        for each in model.graph.input:
            sizes = each.type.tensor_type.shape.dim
            if len(sizes) > 1 and sizes[0].dim_value < 1:
                self.notes.append(f"the first axis of {each.name!r} has no fixed size; it is taken as a batch of 1")
                sizes[0].dim_value = 1


def _require_text(model: ModelProto) -> None:
    """Protobuf gives bytes in place of a string that is not UTF-8."""
    graph = model.graph
    names = [each.name for each in (*graph.input, *graph.initializer, *graph.node)]
    for name in (*names, *(output for node in graph.node for output in node.output)):
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not UTF-8")
