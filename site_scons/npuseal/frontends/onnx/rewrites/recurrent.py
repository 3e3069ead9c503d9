"""LSTM and GRU, written out step by step as the Gemms and gates that they are.

The vendor's own cells compute some forms wrongly, and hide tensors that need scales of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from npuseal.frontends.onnx.editor import Editor, Operand
from npuseal.frontends.onnx.nodes import attributes_of, input_at, kind, label
from npuseal.graph.model import Array

GATES = {"LSTM": 4, "GRU": 3}
ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


@dataclass(frozen=True)
class Cell:
    """One direction's weights: for the input and for the state, each with a row of gates."""

    editor: Editor
    weights: list[Array]
    recurrent: list[Array]
    biases: list[Array]
    recurrent_biases: list[Array]
    peepholes: list[Array]

    def gate(self, number: int, x: str, state: str | None) -> str:
        """Each gate has a Gemm of its own, since their weights and their sums differ in size."""
        editor, bias = self.editor, self.biases[number] + self.recurrent_biases[number]
        total = editor.add("Gemm", x, self.weights[number], bias, transB=1)
        if state is None:
            return total
        return editor.add("Add", total, editor.add("Gemm", state, self.recurrent[number], transB=1))

    def lstm(self, x: str, hidden: str | None, cell: str | None) -> tuple[str, str]:
        add = self.editor.add

        def share(number: int, seen: str | None) -> str:
            total = self.gate(number, x, hidden)
            if seen and self.peepholes:
                total = add("Add", total, add("Mul", seen, self.peepholes[number]))
            return add("Sigmoid", total)

        new = add("Mul", share(0, cell), add("Tanh", self.gate(3, x, hidden)))
        if cell is not None:
            new = add("Add", add("Mul", share(2, cell), cell), new)
        return add("Mul", share(1, new), add("Tanh", new)), new

    def gru(self, x: str, hidden: str | None, *, resets_last: bool) -> str:
        add = self.editor.add
        update, reset = (add("Sigmoid", self.gate(number, x, hidden)) for number in (0, 1))
        if resets_last:
            bias = self.recurrent_biases[2]
            carried = bias if hidden is None else add("Gemm", hidden, self.recurrent[2], bias, transB=1)
            total = add("Add", add("Gemm", x, self.weights[2], self.biases[2], transB=1), add("Mul", reset, carried))
        else:
            total = self.gate(2, x, hidden and add("Mul", reset, hidden))
        new = add("Tanh", total)
        if hidden is None:
            return add("Sub", new, add("Mul", update, new))
        return add("Add", new, add("Mul", update, add("Sub", hidden, new)))


def steps_first(editor: Editor, node: NodeProto) -> bool:
    """With `layout`, the batch is the first axis of the data, the states and the results."""
    attributes, inputs = attributes_of(node), list(node.input)
    if not attributes.pop("layout", 0):
        return False
    for place in (each for each in (0, 5, 6) if input_at(node, each)):
        inputs[place] = editor.add("Transpose", inputs[place], perm=[1, 0, 2])
    results = [editor.name(f"{name}/steps_first") if editor.uses[name] else "" for name in node.output]
    editor.uses.update(filter(None, results))
    editor.add(node.op_type, *inputs, out=results, name=label(node), **attributes)
    for place, (result, name) in enumerate(zip(results, node.output, strict=True)):
        if result:
            editor.add("Transpose", result, perm=[1, 0, 2] if place else [2, 0, 1, 3], out=name)
    return True


def unroll(editor: Editor, node: NodeProto) -> bool:
    attributes, op, shape = attributes_of(node), kind(node), editor.shape(node.input[0])
    given = {place: editor.reals(input_at(node, place)) for place in (1, 2, 3, 4, 7)}
    weights, recurrent, biases, lengths, peepholes = given.values()
    is_computed = any(input_at(node, place) and values is None for place, values in given.items())
    if not shape or weights is None or recurrent is None or is_computed:
        return False
    (steps, batch, _), units, directions = shape, recurrent.shape[-1], len(weights)
    is_usual = attributes.get("activations", ACTIVATIONS[op] * directions) == ACTIVATIONS[op] * directions
    is_whole = lengths is None or (lengths == steps).all()
    if not (is_usual and is_whole) or any(map(attributes.get, ("clip", "input_forget"))):
        return False
    biases = np.zeros((directions, 2 * GATES[op] * units), weights.dtype) if biases is None else biases
    frames = [
        editor.reshape(editor.slice(node.input[0], 0, t, t + 1) if steps > 1 else node.input[0], shape[1:])
        for t in range(steps)
    ]
    sequences, finals = [], []
    for direction in range(directions):
        parts = weights[direction], recurrent[direction], *np.split(biases[direction], 2)
        rows = [np.split(each, GATES[op]) for each in parts]
        rows.append([] if peepholes is None else np.split(peepholes[direction], 3))
        cell = Cell(editor, *rows)
        hidden, memory = (_initial(editor, input_at(node, place), direction, (batch, units)) for place in (5, 6))
        order = 1 if direction == 0 and attributes.get("direction") != b"reverse" else -1
        outputs = []
        for x in frames[::order]:
            if op == "LSTM":
                hidden, memory = cell.lstm(x, hidden, memory)
            else:
                hidden = cell.gru(x, hidden, resets_last=bool(attributes.get("linear_before_reset")))
            outputs.append(hidden)
        sequences.append(outputs[::order])
        finals.append((hidden, memory))
    results: list[Sequence[Operand]] = [
        [each for step in zip(*sequences, strict=True) for each in step],
        *zip(*finals, strict=True),
    ]
    for place, (name, pieces) in enumerate(zip(node.output, results, strict=False)):
        if name and editor.uses[name]:
            whole = (steps, directions, batch, units)[place > 0 :]
            editor.reshape(editor.add("Concat", *pieces, axis=0), whole, name)
    return True


def _initial(editor: Editor, name: str, direction: int, shape: tuple[int, int]) -> str | None:
    """None for zeros, which need no work."""
    if not name or ((values := editor.reals(name)) is not None and not values.any()):
        return None
    is_alone = editor.shape(name) == (1, *shape)
    return editor.reshape(name if is_alone else editor.slice(name, 0, direction, direction + 1), shape)
