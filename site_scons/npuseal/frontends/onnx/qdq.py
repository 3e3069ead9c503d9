"""Judge one node of a QDQ model: with its DQs and its Q it is a Group of graph nodes, or it is a Refusal."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto
from pydantic import ValidationError

from npuseal.frontends.onnx import constants
from npuseal.frontends.onnx.attributes import SUPPORTED_OPS, operands_of, translate
from npuseal.frontends.onnx.nodes import (
    DEQUANTISE,
    QUANTISE,
    UNTRANSLATED,
    attributes_of,
    constant_reals,
    is_empty,
    kind,
    label,
)
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.errors import FieldError
from npuseal.graph.model import Array, Node, Shape, Tensor
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.validate import check_node, check_tensor
from npuseal.schema import explain, field_path

ADVICE = {
    "BatchNormalization": "it is taken only as it is after training, with constant statistics and one output",
    "Dropout": "it is taken only as it is after training, when nothing reads its mask",
    "ScatterND": "it is taken only with constant indices and no reduction",
    "GRU": "only its usual form is taken: constant weights, a fixed length, no clip and the default activations",
    "LSTM": "only its usual form is taken: constant weights, a fixed length, no clip and the default activations",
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
    converter = (Float16Converter if source.is_float16 else QdqConverter)(source, node)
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
        if any(is_empty(source.types[name]) for name in (*operands_of(node), *node.output) if name in source.types):
            self.reasons.append("empty tensors are not supported")
            return
        if (dtype := source.dtype(node.input[0])) in {"int32", "int64", "bool"}:
            self.reasons.append(f"it works on {dtype}, and a graph only on real numbers")
            return
        results = node.output if kind(node) == "Split" else node.output[:1]
        self.reasons += [f"its output {name!r} is not supported" for name in node.output[len(results) :] if name]
        inputs: list[Tensor] = []
        outputs = []
        for place, name in enumerate(operands_of(node)):
            with self.noting(f"input {name!r}"):
                if kind(node) == "LayerNormalization" and place:
                    inputs.append(self.floats(name))
                elif kind(node) not in constants.WEIGHTED or place != 2:
                    inputs.append(self.operand(name))
                elif len(inputs) == 2:
                    inputs.append(self.bias(name, *inputs))
        for name in results:
            with self.noting(f"output {name!r}"):
                is_index = kind(node) == "ArgMax"
                outputs.append(
                    Tensor(name=name, shape=source.shape(name) or (), dtype="int32") if is_index else self.result(name)
                )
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
        inputs = [each if op == "Requantize" else self.matching(each, output) for each in inputs]
        reads, writes = (tuple(each.name for each in some) for some in (inputs, outputs))
        attributes = OPERATIONS[op].model_validate(attributes).attributes
        node = Node(name=self.label, op=op, inputs=reads, outputs=writes, attributes=attributes)
        check_node(node, inputs, outputs)
        self.group.tensors |= {each.name: each for each in (*inputs, *outputs)}
        self.group.nodes.append(node)

    def matching(self, tensor: Tensor, output: Tensor) -> Tensor:
        """A node has one type, and models mix int8 and uint8. Moving every code by 128 loses nothing."""
        if tensor.axis is not None or {tensor.dtype, output.dtype} != {"int8", "uint8"}:
            return tensor
        moved = {"dtype": output.dtype, "zero_point": tensor.zero_point + (128 if output.dtype == "uint8" else -128)}
        if tensor.is_constant:
            self.group.notes.append(f"{tensor.dtype} weights are stored as {output.dtype}, with the same real values")
            name = self.source.unused_name(f"{tensor.name}/{output.dtype}")
            return tensor.holding((tensor.codes.view(np.uint8) ^ 0x80).view(output.dtype), name=name, **moved)
        name = self.source.unused_name(f"{output.name}/{output.dtype}/{tensor.name}")
        if name not in self.group.tensors:
            self.add("Requantize", {}, [tensor], [tensor.model_copy(update={"name": name, **moved})])
        return self.group.tensors[name]

    def floats(self, name: str) -> Tensor:
        if (values := constant_reals(self.source.constants, self.source.producers, name)) is None:
            raise FieldError("", "expected a constant")
        return Tensor(name=self.source.unused_name(f"{name}/float32"), shape=(), dtype="float32").holding(
            np.atleast_1d(values)
        )

    def bias(self, name: str, x: Tensor, weights: Tensor) -> Tensor:
        """In the scale that the chip's sums have, however the model stores it."""
        source, reals = self.source, self.floats(name).codes.ravel().astype(np.float64)
        if (dequantise := source.producer(name, DEQUANTISE)) is not None:
            codes, scales, *zero = (np.ravel(source.constants[each]) for each in filter(None, dequantise.input))
            if constants.is_bias_of(stored := constants.stored_bias(name, codes, scales, zero), x, weights):
                return stored
        self.group.notes += ["biases are rounded to the scale of the sums that they are added to"] * bool(reals.any())
        return constants.bias(source.unused_name(f"{name}/{self.node.output[0]}"), reals, x, weights)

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
            raise FieldError("", "its shape is not fixed", "Fix the sizes of the model's inputs, with --shape.")
        if attributes.get("block_size") or not all(each in source.constants for each in filter(None, node.input[1:])):
            raise FieldError("", "expected a constant scale and zero point, for the tensor or for each channel")
        scales, *zero_points = (source.constants[each].ravel() for each in filter(None, node.input[1:]))
        zeros = zero_points[0] if zero_points else np.zeros(1, int)
        if codes is None and max(scales.size, zeros.size) > 1:
            raise FieldError("", "only a constant can have a scale for each channel")
        dtype = source.dtype(node.output[0] if kind(node) == QUANTISE else node.input[0])
        if dtype not in {"uint8", "int8", "int32"}:
            raise FieldError("", f"expected uint8 or int8, or int32 for a bias, found {dtype}")
        if codes is None:
            tensor = Tensor(name=name, shape=shape, dtype=dtype, scales=scales.tolist(), zero_point=int(zeros[0]))
        else:
            tensor, notes = constants.weights(name, codes, scales, zeros, attributes.get("axis", 1))
            self.group.notes += notes
        check_tensor(tensor)
        return tensor


class Float16Converter(QdqConverter):
    """For a float model, whose every tensor becomes float16 and every bias float32."""

    def operand(self, name: str) -> Tensor:
        source = self.source
        if source.dtype(name) != "float32" or (shape := source.shape(name)) is None:
            raise FieldError("", f"expected float32 of a fixed shape, found {source.dtype(name)}")
        tensor = Tensor(name=name, shape=shape, dtype="float16")
        return (
            tensor.holding(tensor.quantise(source.constants[name].reshape(shape)))
            if name in source.constants
            else tensor
        )

    def result(self, name: str) -> Tensor:
        return self.operand(name)

    def bias(self, name: str, x: Tensor, weights: Tensor) -> Tensor:  # noqa: ARG002
        return self.floats(name)
