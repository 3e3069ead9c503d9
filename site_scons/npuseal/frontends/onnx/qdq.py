"""Judge one node of a QDQ model: with its DQs and its Q it is a Group of graph nodes, or it is a Refusal."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto
from pydantic import ValidationError

from npuseal.frontends.onnx.attributes import SUPPORTED_OPS, operands_of, translate
from npuseal.frontends.onnx.source import DEQUANTISE, QUANTISE, UNTRANSLATED, OnnxModel, attributes_of, kind, label
from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Node, Shape, Tensor
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.validate import check_node, check_tensor
from npuseal.schema import explain, field_path

ADVICE = {
    "BatchNormalization": "fold it into the Conv before it, as onnxruntime.quantization.quant_pre_process does",
    "GRU": "write one step of it as a GRUCell in a graph file",
    DEQUANTISE: "its output is quantised again, with no operation between",
}


@dataclass
class Group:
    """Tensors have the names that `OnnxModel.origin` gives, but a constant has that of its DQ's output."""

    nodes: list[Node] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Refusal:
    op: str
    name: str
    reasons: list[str]


def classify(source: OnnxModel, node: NodeProto) -> Group | Refusal:
    """A Relu or Clip between a node and its Q gets a group of its own, in the quantisation of that Q."""
    converter = QdqConverter(source, node)
    converter.run()
    op = node.op_type if node.domain == UNTRANSLATED else kind(node)
    return Refusal(op, converter.label, converter.reasons) if converter.reasons else converter.group


class QdqConverter:
    def __init__(self, source: OnnxModel, node: NodeProto) -> None:
        self.source, self.node = source, node
        self.label = label(node)
        self.group = Group()
        self.reasons: list[str] = []

    def run(self) -> None:
        source, node = self.source, self.node
        if kind(node) not in SUPPORTED_OPS:
            given = node.doc_string if node.domain == UNTRANSLATED else ADVICE.get(kind(node))
            self.reasons.append(given or "npuseal has no such operation")
            return
        results = node.output if kind(node) == "Split" else node.output[:1]
        self.reasons += [f"its output {name!r} is not supported" for name in node.output[len(results) :] if name]
        inputs, outputs = [], []
        for name in operands_of(node):
            with self.noting(f"input {name!r}"):
                inputs.append(self.operand(name))
        for name in results:
            with self.noting(f"output {name!r}"):
                outputs.append(self.result(name))
        with self.noting():
            shapes = [source.shape(name) or () for name in operands_of(node)]
            op, attributes = translate(source, node, shapes)
            OPERATIONS[op].model_validate(attributes)
            if not self.reasons:
                self.add(op, attributes, inputs, outputs)

    @contextlib.contextmanager
    def noting(self, subject: str = "") -> Iterator[None]:
        """Keep a reason and go on, so that one run names them all."""
        try:
            yield
        except FieldError as error:
            problems = [(field_path(error.location), ". ".join(filter(None, (error.reason, error.hint))))]
        except ValidationError as failure:
            problems = [
                (field_path(e["loc"]), f"{e['input']} is not supported" if "extra" in e["type"] else explain(e))
                for e in failure.errors()
            ]
        else:
            return
        self.reasons += [": ".join(filter(None, (subject, *problem))) for problem in problems]

    def add(self, op: str, attributes: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        output = outputs[0]
        if op == "Reshape" and inputs[0].encoding != output.encoding:  # a graph's Reshape cannot do this
            name = self.source.unused_name(f"{output.name}/reshaped")
            reshaped = Tensor(name=name, shape=output.shape, **dict(inputs[0].encoding))
            if kind(self.node) != "Identity" or reshaped.dtype == output.dtype:
                self.add(op, attributes, inputs, [reshaped])
                inputs = [reshaped]
            op, attributes = "Clip" if reshaped.dtype == output.dtype else "Requantize", {}
        inputs = [self.matching(each, output.dtype) for each in inputs]
        reads, writes = (tuple(each.name for each in some) for some in (inputs, outputs))
        attributes = OPERATIONS[op].model_validate(attributes).attributes
        node = Node(name=self.label, op=op, inputs=reads, outputs=writes, attributes=attributes)
        check_node(node, inputs, outputs)
        self.group.tensors |= {each.name: each for each in (*inputs, *outputs)}
        self.group.nodes.append(node)

    def matching(self, tensor: Tensor, dtype: str) -> Tensor:
        """A node has one type, and int8 weights on uint8 data are common. Moving every code by 128 loses nothing."""
        if not (tensor.is_constant and tensor.axis is None and (tensor.dtype, dtype) == ("int8", "uint8")):
            return tensor
        name = self.source.unused_name(f"{tensor.name}/uint8")
        self.group.notes.append(f"{tensor.name!r} is stored as uint8, not int8, with the same real values")
        codes = tensor.codes.view(np.uint8) ^ 0x80
        return tensor.holding(codes, name=name, dtype=dtype, zero_point=tensor.zero_point + 128)

    def operand(self, name: str) -> Tensor:
        source = self.source
        if (node := source.producer(name, DEQUANTISE)) is None:
            if name in source.producers and source.fused_activation(name) is not None:
                return self.result(name)
            raise FieldError("", f"expected the output of a {DEQUANTISE}, found {source.dtype(name)} from elsewhere")
        codes = node.input[0]
        if codes in source.constants:
            array = np.atleast_1d(source.constants[codes])
            return self.tensor(name, array.shape, node, array)
        tensor = self.tensor(source.origin(name), source.shape(codes), node)
        if source.producer(codes, QUANTISE) is not None and (made := self.result(tensor.name)) != tensor:
            raise FieldError("", f"it is quantised as {made.describe()}, but dequantised as {tensor.describe()}")
        return tensor

    def result(self, name: str) -> Tensor:
        # Rounding before a Relu or Clip as well as after it gives the same codes.
        activation = self.source.fused_activation(name)
        readers = self.source.readers[name if activation is None else activation.output[0]]
        found = {self.tensor(name, self.source.shape(name), node) for node in readers if kind(node) == QUANTISE}
        if len(found) != 1:
            raise FieldError("", f"expected one quantisation, from a {QUANTISE} after it, found {len(found)}")
        return found.pop()

    def tensor(self, name: str, shape: Shape | None, node: NodeProto, codes: Array | None = None) -> Tensor:
        """As the Q or DQ `node` describes it."""
        source, attributes = self.source, attributes_of(node)
        if shape is None:
            raise FieldError("", "its shape is not fixed", "Fix the sizes of the model's inputs.")
        if attributes.get("block_size") or not all(each in source.constants for each in filter(None, node.input[1:])):
            raise FieldError("", "expected a constant scale and zero point, for the tensor or for each channel")
        scales, *zero_points = (source.constants[each].ravel().tolist() for each in filter(None, node.input[1:]))
        zero_point, *others = {each for some in zero_points for each in some} or {0}
        if others or (len(scales) > 1 and codes is None):
            raise FieldError("", "only a constant can have a scale for each channel, and its zero points must be 0")
        dtype = source.dtype(node.output[0] if kind(node) == QUANTISE else node.input[0])
        if dtype not in {"uint8", "int8", "int32"}:
            raise FieldError("", f"expected uint8 or int8, or int32 for a bias, found {dtype}")
        axis = attributes.get("axis", 1) if len(scales) > 1 else None
        axis = axis + len(shape) if axis and axis < 0 else axis
        tensor = Tensor(name=name, shape=shape, dtype=dtype, scales=scales, zero_point=zero_point, axis=axis)
        check_tensor(tensor := tensor if codes is None else tensor.holding(codes))
        return tensor
