"""What a rewrite writes its nodes with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.values import OPERATOR, Value, label, operator_of
from npuseal.graph.model import Array, UniqueNames

Operand = Value | Array
# The values that take the place of a node's outputs, with None for one that nothing uses; or None, to leave the node.
Replacement = ir.Value | Sequence[Value] | None


# ruff: noqa: ANN401 - attributes are of any type
class Writer:
    """Collects the nodes that take one node's place: `op.Add(x, array)` writes an Add, and returns its result."""

    def __init__(self, old: ir.Node, names: UniqueNames) -> None:
        self.old, self._names = old, names
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return functools.partial(self.write, op_type)

    def write(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.write_many(op_type, 1, *inputs, **attributes)[0]

    def write_many(
        self, op_type: str, count: int, *inputs: Operand, name: str = "", **attributes: Any
    ) -> list[ir.Value]:
        """An array among `inputs` becomes a constant."""
        outputs = [ir.Value(name=self._names(f"{label(self.old)}/{op_type}")) for _ in range(count)]
        values = [self._constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in inputs]
        origin = {OPERATOR: " ".join(operator_of(self.old))}
        self.nodes.append(ir.node(op_type, values, attributes, outputs=outputs, name=name, metadata_props=origin))
        return outputs

    def again(self, *inputs: Operand, **attributes: Any) -> ir.Value:
        """The old node, with other inputs or attributes."""
        return self.write(self.old.op_type, *inputs, name=label(self.old), **attributes)

    def reshape(self, x: Value, shape: Sequence[int]) -> ir.Value:
        return self.Reshape(x, np.array(shape, np.int64))

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        return self.Slice(x, *(np.array([each], np.int64) for each in (start, stop, axis, step)))

    def _constant(self, array: Any) -> ir.Value:
        tensor = ir.tensor(np.array(array, order="C"), name=self._names(f"{label(self.old)}/constant"))
        value = ir.Value(
            name=tensor.name, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        assert self.old.graph is not None  # noqa: S101 - it is removed only afterwards
        self.old.graph.register_initializer(value)
        return value
