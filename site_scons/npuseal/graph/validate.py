"""The rules of a graph. Whether it was written, imported, rewritten or read from a bundle, these hold it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from npuseal.errors import unknown
from npuseal.graph.errors import FieldError, within
from npuseal.graph.model import (
    MAX_COMPUTED_VALUES,
    MAX_NODES,
    MAX_RANK,
    MAX_TENSOR_BYTES,
    OMITTED,
    Graph,
    Node,
    Shape,
    Tensor,
)
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.ops.base import Operation
from npuseal.schema import explain, findings

MAX_TOLERANCE = 0xFFFF
FIXED_POINT = "The chips compute 16 bits in fixed point alone: real = code / 2**position."


def validate(graph: Graph, *, is_stored: bool = False) -> None:
    """Raises FieldError at the first broken rule. A stored graph may be larger than one that can be built today."""
    used = {*graph.inputs, *graph.outputs, *(name for node in graph.nodes for name in node.inputs + node.outputs)}
    if used - {OMITTED} != set(graph.by_name) or len(graph.by_name) != len(graph.tensors):
        raise FieldError("tensors", "expected one definition of each tensor that is used, and of no other")
    validator = Validator(is_contract=graph.is_contract, is_stored=is_stored)
    for tensor in graph.select(graph.inputs):
        validator.define("inputs", tensor)
    for tensor in graph.select(graph.outputs) if graph.is_contract else ():
        validator.define("outputs", tensor)
    for tensor in graph.constants:
        validator.define("constants", tensor)
    for node in graph.nodes:
        if late := [name for name in node.inputs if name in graph.producers and name not in validator.tensors]:
            found = f"{node.op} {node.name!r} comes before the node that computes {late[0]!r}"
            raise FieldError(("nodes", len(validator.nodes)), f"the nodes are out of order: {found}")
        validator.add_node(node, graph.select(node.outputs))
    validator.finish(graph)


class Validator:
    """Checks a graph piece by piece, in order, so that a builder can refuse the very call that is wrong."""

    def __init__(self, *, is_contract: bool = False, is_stored: bool = False) -> None:
        self.is_contract, self.is_stored = is_contract, is_stored
        self.tensors: dict[str, Tensor] = {}
        self.nodes: dict[str, Node] = {}
        self._places: dict[str, tuple[int | str, ...]] = {}

    def define(self, section: str, tensor: Tensor) -> None:
        with within(section, tensor.name):
            self._require_new(tensor)
            check_tensor(tensor, is_contract=self.is_contract)
            self._require_buildable(tensor)
            if tensor.is_constant != (section == "constants"):
                raise FieldError("", "a constant cannot be an input or an output")
        self.tensors[tensor.name], self._places[tensor.name] = tensor, (section, tensor.name)

    def operands(self, names: Sequence[str]) -> list[Tensor | None]:
        for name in names:
            if name != OMITTED and name not in self.tensors:
                mistake = unknown("tensor", name, self.tensors)
                raise FieldError("inputs", mistake.message, mistake.hint)
        return [self.tensors.get(name) for name in names]

    def add_node(self, node: Node, outputs: Sequence[Tensor]) -> None:
        index = len(self.nodes)
        with within("nodes", index):
            if index == MAX_NODES:
                raise FieldError("", f"over the limit of {MAX_NODES:,} nodes")
            if not node.name or node.name in self.nodes:
                raise FieldError("name", f"expected a name that no other node has, found {node.name!r}")
            for tensor in outputs:
                with within("outputs", tensor.name):
                    self._require_new(tensor)
                    self._require_buildable(tensor)
            operands = self.operands(node.inputs)
            with within(subject=f"{node.op} {node.name!r}: "):
                check_node(node, operands, outputs)
        self.nodes[node.name] = node
        for tensor in outputs:
            self.tensors[tensor.name], self._places[tensor.name] = tensor, ("nodes", index, "outputs", tensor.name)

    def finish(self, graph: Graph) -> None:
        for side, names in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            if not names or OMITTED in names:
                raise FieldError(side, f"expected the names of one or more tensors, found {list(names)}")
        with within("outputs"):
            for name in graph.outputs:
                if name not in self.tensors:
                    mistake = unknown("tensor", name, self.tensors)
                    raise FieldError("", mistake.message, mistake.hint)
                if not (self.is_contract or name in graph.producers) or graph.outputs.count(name) > 1:
                    raise FieldError("", f"expected each to be a node's output, listed once, found {name!r}")
        with within("state"):
            _check_state(graph)
        if not 0 <= graph.tolerance <= MAX_TOLERANCE:
            raise FieldError("tolerance", f"expected 0 to {MAX_TOLERANCE}, found {graph.tolerance}")
        used = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs)}
        # A node need not have a use for every one of its outputs.
        used |= {name for node in graph.nodes if not used.isdisjoint(node.outputs) for name in node.outputs}
        for name, place in self._places.items():
            if name not in used and (not self.is_contract or place[0] == "constants"):
                raise FieldError(place, "nothing uses this tensor", "Remove it, or give it to a node or to `outputs`.")

    def _require_buildable(self, tensor: Tensor) -> None:
        if not (self.is_contract or self.is_stored):
            check_buildable(tensor)

    def _require_new(self, tensor: Tensor) -> None:
        if tensor.name in self.tensors:
            raise FieldError("", "a tensor of this name is already defined", "Rename one of them.")


def parse_operation(op: str, attributes: Mapping[str, Any]) -> Operation:
    if op not in OPERATIONS:
        mistake = unknown("operation", op, OPERATIONS)
        raise FieldError("op", mistake.message, mistake.hint)
    try:
        return OPERATIONS[op].model_validate(attributes)
    except ValidationError as failure:
        first = findings(failure)[0]
        raise FieldError(("attributes", *first["loc"]), explain(first)) from None


def infer_shapes(operation: Operation, inputs: Sequence[Tensor | None], outputs: int) -> list[Shape]:
    """Of a node's outputs, of which it says that it has so many."""
    if len(inputs) not in operation.arity or any(each is None for each in inputs[: operation.required_inputs(inputs)]):
        given = sum(each is not None for each in inputs)
        raise FieldError("inputs", f"expected {operation.takes}, found {given} inputs")
    if all(each.is_constant for each in inputs if each):
        raise FieldError("inputs", "every input is a constant", "Store the result as a constant.")
    if len(shapes := operation.shapes(inputs)) != outputs:
        expected = "one output" if len(shapes) == 1 else f"{len(shapes)} outputs"
        raise FieldError("outputs", f"expected {expected}, found {outputs}")
    return shapes


def _check_state(graph: Graph) -> None:
    for place, (side, names) in enumerate((("input", graph.inputs), ("output", graph.outputs))):
        paired = [pair[place] for pair in graph.state]
        if strangers := [name for name in paired if name not in names]:
            mistake = unknown(side, strangers[0], names)
            raise FieldError("", mistake.message, mistake.hint)
        if len(set(paired)) != len(paired):
            raise FieldError("", f"expected each {side} in one pair at most, found {paired}")
        if len(paired) == len(names):
            raise FieldError("", f"expected an {side} that is not state, found none")
    for x, y in map(graph.select, graph.state):
        if (x.shape, x.encoding) != (y.shape, y.encoding):
            found = f"{x.name!r} is {x.describe()}, and {y.name!r} is {y.describe()}"
            raise FieldError("", f"expected one shape and encoding for a pair, but {found}")


def check_node(node: Node, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    operation = parse_operation(node.op, node.attributes)
    if len(set(node.outputs) - {OMITTED}) != len(node.outputs):
        raise FieldError("outputs", f"expected a name of its own for each, found {list(node.outputs)}")
    for tensor, shape in zip(outputs, infer_shapes(operation, inputs, len(outputs)), strict=True):
        with within("outputs", tensor.name):
            if tensor.shape != shape:
                raise FieldError("shape", f"expected {list(shape)}, found {list(tensor.shape)}")
            check_tensor(tensor)
        operation.check_types(tensor, *inputs)
        if not operation.has_int16 and any(each and each.dtype == "int16" for each in inputs):
            raise FieldError("inputs", "the vendor has no right kernel for it in int16", "Use 8 bits, or float16.")


def check_structure(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """All that `check_node` does, but for the types, which a quantiser has yet to choose."""
    operation = parse_operation(node.op, node.attributes)
    plain = {"scales": (), "zero_point": 0, "axis": None, "position": None, "data": None}

    def as_float(tensor: Tensor, *, is_wide: bool = False) -> Tensor:
        return tensor.model_copy(update=plain | {"dtype": "float32" if is_wide else "float16"})

    operands = [as_float(x, is_wide=index >= operation.first_bias) for index, x in enumerate(inputs)]
    check_node(node, operands, [y if y.is_index else as_float(y) for y in outputs])


def check_tensor(tensor: Tensor, *, is_contract: bool = False) -> None:
    """A contract describes another compiler's work, which has more ways to quantise than the operations here."""
    if not tensor.name:
        raise FieldError("", "expected a name, found an empty one")
    _check_shape(tensor)
    if not is_contract and tensor.dtype != "int32" and (tensor.dtype == "int16") != (tensor.position is not None):
        raise FieldError("position", "int16 needs a position, and no other type takes one", FIXED_POINT)
    if tensor.is_float or ((is_contract or tensor.dtype in {"int16", "int32"}) and not tensor.scales):
        if tensor.scales or tensor.zero_point or tensor.axis is not None:
            raise FieldError("scale", f"{tensor.dtype} takes no scale, zero point or axis")
    else:
        _check_affine(tensor)
    if tensor.position is not None and (tensor.is_float or tensor.scales):
        raise FieldError("position", "only an integer tensor without a scale can be fixed-point")
    if tensor.data is not None and tensor.is_float and not np.isfinite(tensor.codes).all():
        raise FieldError("", "expected finite numbers, found NaN or infinity")


def check_buildable(tensor: Tensor) -> None:
    _check_shape(tensor)
    if tensor.size > MAX_COMPUTED_VALUES and not tensor.is_constant:
        raise FieldError("shape", f"{list(tensor.shape)} is over the limit of {MAX_COMPUTED_VALUES:,} values")


def _check_shape(tensor: Tensor) -> None:
    shape = list(tensor.shape)
    if min(shape, default=0) < 1:
        raise FieldError("shape", f"expected one or more axes, none of them empty, found {shape}")
    if len(shape) > MAX_RANK or tensor.nbytes > MAX_TENSOR_BYTES:
        raise FieldError("shape", f"{shape} is over the limits of {MAX_RANK} axes and {MAX_TENSOR_BYTES:,} bytes")
    if tensor.axis is not None and not (tensor.is_constant and 0 <= tensor.axis < len(shape)):
        raise FieldError("axis", f"expected an axis of a constant of shape {shape}, found {tensor.axis}")


def _check_affine(tensor: Tensor) -> None:
    channels = 1 if tensor.axis is None else tensor.shape[tensor.axis]
    if not tensor.scales:
        raise FieldError("scale", f"this field is required for {tensor.dtype}")
    if len(tensor.scales) != channels:
        hint = "Only a constant can have one scale for each channel; `axis` says where its channels are."
        raise FieldError("scale", f"expected {channels} of them, found {len(tensor.scales)}", hint)
    limits = np.iinfo(tensor.dtype)
    if not limits.min <= tensor.zero_point <= limits.max:
        expected = f"{limits.min} to {limits.max} for {tensor.dtype}"
        raise FieldError("zero_point", f"expected {expected}, found {tensor.zero_point}")
    if tensor.axis is not None and (tensor.zero_point or tensor.dtype not in {"int8", "int32"}):
        found = f"{tensor.dtype} with zero point {tensor.zero_point}"
        raise FieldError("dtype", f"per-channel scales need int8 or int32 with zero point 0, found {found}")
