"""LSTM and GRU, written out step by step as the Gemms and gates that they are.

The vendor's own cells compute some forms wrongly, and hide tensors that need scales of their own.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npuseal.frontends.onnx.rewrites.writer import Operand, Replacement, Writer
from npuseal.frontends.onnx.values import Value, attributes_of, input_at, is_used, kind, label, reals_of, shape_of
from npuseal.graph.model import Array

GATES = {"LSTM": 4, "GRU": 3}
ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}


@dataclass(frozen=True)
class Cell:
    """One direction's weights: for the input and for the state, each with a row of gates. A state of None is zeros."""

    op: Writer
    weights: list[Array]
    recurrent: list[Array]
    biases: list[Array]
    recurrent_biases: list[Array]
    peepholes: list[Array]

    def gate(self, number: int, x: Value, state: Value) -> ir.Value:
        """Each gate has a Gemm of its own, since their weights and their sums differ in size."""
        op, bias = self.op, self.biases[number] + self.recurrent_biases[number]
        total = op.Gemm(x, self.weights[number], bias, transB=1)
        return op.Add(total, op.Gemm(state, self.recurrent[number], transB=1)) if state else total

    def lstm(self, x: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        op = self.op

        def share(number: int, seen: Value) -> ir.Value:
            total = self.gate(number, x, hidden)
            return op.Sigmoid(op.Add(total, op.Mul(seen, self.peepholes[number])) if seen and self.peepholes else total)

        new = op.Mul(share(0, cell), op.Tanh(self.gate(3, x, hidden)))
        new = op.Add(op.Mul(share(2, cell), cell), new) if cell else new
        return op.Mul(share(1, new), op.Tanh(new)), new

    def gru(self, x: Value, hidden: Value, *, resets_last: bool) -> Value:
        op = self.op
        update, reset = (op.Sigmoid(self.gate(number, x, hidden)) for number in (0, 1))
        if resets_last:
            bias = self.recurrent_biases[2]
            carried: Operand = op.Gemm(hidden, self.recurrent[2], bias, transB=1) if hidden else bias
            total = op.Add(op.Gemm(x, self.weights[2], self.biases[2], transB=1), op.Mul(reset, carried))
        else:
            total = self.gate(2, x, hidden and op.Mul(reset, hidden))
        new = op.Tanh(total)
        return op.Add(new, op.Mul(update, op.Sub(hidden, new))) if hidden else op.Sub(new, op.Mul(update, new))


def steps_first(op: Writer, node: ir.Node) -> Replacement:
    """With `layout`, the batch is the first axis of the data, the states and the results."""
    if not (attributes := attributes_of(node)).pop("layout", 0):
        return None
    inputs = [op.Transpose(x, perm=[1, 0, 2]) if x and index in {0, 5, 6} else x for index, x in enumerate(node.inputs)]
    results = op.write_many(node.op_type, len(node.outputs), *inputs, name=label(node), **attributes)
    return [
        op.Transpose(result, perm=[1, 0, 2] if index else [2, 0, 1, 3]) if is_used(node.outputs[index]) else None
        for index, result in enumerate(results)
    ]


def unroll(op: Writer, node: ir.Node) -> Replacement:
    attributes, cell_kind, shape = attributes_of(node), kind(node), shape_of(node.inputs[0])
    given = {index: reals_of(input_at(node, index)) for index in (1, 2, 3, 4, 7)}
    weights, recurrent, biases, lengths, peepholes = given.values()
    is_computed = any(input_at(node, index) and values is None for index, values in given.items())
    if not shape or weights is None or recurrent is None or is_computed:
        return None
    (steps, batch, _), units, directions = shape, recurrent.shape[-1], len(weights)
    usual = ACTIVATIONS[cell_kind] * directions
    is_plain = list(attributes.get("activations", usual)) == usual and (lengths is None or (lengths == steps).all())
    if not is_plain or any(map(attributes.get, ("clip", "input_forget"))):
        return None
    biases = np.zeros((directions, 2 * GATES[cell_kind] * units), weights.dtype) if biases is None else biases
    frames = [_row(op, node.inputs[0], step) for step in range(steps)]
    sequences, finals = [], []
    for direction in range(directions):
        parts = weights[direction], recurrent[direction], *np.split(biases[direction], 2)
        rows = [np.split(each, GATES[cell_kind]) for each in parts]
        rows.append([] if peepholes is None else np.split(peepholes[direction], 3))
        cell, outputs = Cell(op, *rows), []
        hidden, memory = (_initial(op, input_at(node, index), direction) for index in (5, 6))
        order = 1 if direction == 0 and attributes.get("direction") != "reverse" else -1
        for x in frames[::order]:
            if cell_kind == "LSTM":
                hidden, memory = cell.lstm(x, hidden, memory)
            else:
                hidden = cell.gru(x, hidden, resets_last=bool(attributes.get("linear_before_reset")))
            outputs.append(hidden)
        sequences.append(outputs[::order])
        finals.append((hidden, memory))
    results = [tuple(each for step in zip(*sequences, strict=True) for each in step), *zip(*finals, strict=True)]
    return [
        op.reshape(op.Concat(*pieces, axis=0), (steps, directions, batch, units)[index > 0 :]) if is_used(y) else None
        for index, (y, pieces) in enumerate(zip(node.outputs, results, strict=False))
    ]


def _row(op: Writer, x: Value, index: int) -> ir.Value:
    count, *shape = shape_of(x) or (0, -1)
    return op.reshape(x if count == 1 else op.slice(x, 0, index, index + 1), shape)


def _initial(op: Writer, state: Value, direction: int) -> Value:
    """None for zeros, which need no work."""
    is_zero = state is None or ((values := reals_of(state)) is not None and not values.any())
    return None if is_zero else _row(op, state, direction)
