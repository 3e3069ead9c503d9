"""What a TFLite model remembers, in variables and in LSTMs, as pairs of an input and an output."""

from dataclasses import replace

import numpy as np
import tflite

from npuseal.frontends.tflite.builder import Builder, UnsupportedError, is_quantised
from npuseal.frontends.tflite.model import Operator, Tensor
from npuseal.frontends.tflite.operands import input_of, operands_of, require_rank

# Places among an LSTM's inputs. Each group has the gates in the order: input, forget, cell, output.
WEIGHTS, RECURRENT, BIASES, HIDDEN, CELL = 1, 5, 12, 18, 19
EXTRAS = (9, 10, 11, 16, 17, 20, 21, 22, 23)  # peepholes, projection and layer normalisation
GATE_LIMIT = 8  # LiteRT's integer LSTM saturates a gate's sum here


class State:
    """Its methods translate operators. After the last, `finish` gives the pairs."""

    def __init__(self) -> None:
        self.names: dict[Tensor, bytes] = {}  # the variable that each handle stands for
        self.initial: dict[bytes, Tensor] = {}
        self.first: dict[object, Tensor] = {}  # by variable: its value before this frame
        self.latest: dict[object, Tensor] = {}

    def call_once(self, builder: Builder, op: Operator) -> None:
        once = State()
        for each in op.body:
            if each.kind == "VAR_HANDLE":
                once.handle(builder, each)
            elif each.kind == "ASSIGN_VARIABLE":
                self.initial[once.variable(each)] = input_of(each, 1)

    def handle(self, builder: Builder, op: Operator) -> None:  # noqa: ARG002
        self.names |= dict.fromkeys(op.outputs, b"%b/%b" % (op.options.container or b"", op.options.shared_name or b""))

    def variable(self, op: Operator) -> bytes:
        if (name := self.names.get(input_of(op, 0))) is None:
            raise UnsupportedError("expected a variable from VAR_HANDLE")
        return name

    def read(self, builder: Builder, op: Operator) -> None:
        name, y = self.variable(op), op.outputs[0]
        zero = y.zero_points[0] if is_quantised(y) else 0
        if name in self.latest:
            builder.reshape(self.latest[name], y, is_main=True)
        elif name not in self.initial or (start := self.initial[name].data) is None or (start != zero).any():
            raise UnsupportedError("a variable must begin as zeros")
        else:
            self.first[name] = self.latest[name] = y

    def assign(self, builder: Builder, op: Operator) -> None:  # noqa: ARG002
        self.latest[self.variable(op)] = input_of(op, 1)

    def lstm(self, builder: Builder, op: Operator) -> None:
        x, y = operands_of(op, 0)
        require_rank(3, x, y)
        is_usual = op.options.fused_activation_function == tflite.ActivationFunctionType.TANH
        if not is_usual or any(op.inputs[place : place + 1] not in {(), (None,)} for place in EXTRAS):
            raise UnsupportedError("it must use tanh, and have no peepholes, projection or layer normalisation")
        time = 0 if op.options.time_major else 1
        step = _Step(builder, op, (y.shape[1 - time], y.shape[2]))
        variables = input_of(op, HIDDEN), input_of(op, CELL)
        if not self.first.keys().isdisjoint(variables):
            raise UnsupportedError("its state must be its own")
        before = hidden, cell = step.tensor(like=y, name=variables[0].name), step.cell(variables[1].name)
        rows = []
        for index in range(x.shape[time]):
            frame = builder.like(x, "/frame", (x.shape[1 - time], x.shape[2]))
            builder.apply("Gather", [x, np.array(index, np.int64)], [frame], is_main=False, axis=time)
            hidden, cell = step(frame, hidden, cell)
            rows.append(builder.like(y, "/row", (*y.shape[:time], 1, *y.shape[time + 1 :])))
            builder.reshape(hidden, rows[-1])
        builder.apply("Concat", rows, [y], axis=time)
        self.first |= zip(variables, before, strict=True)
        self.latest |= zip(variables, (hidden, cell), strict=True)

    def finish(self, builder: Builder, variable: object) -> Tensor:
        """The output that carries a variable to the next frame."""
        builder.start((first := self.first[variable]).name)
        builder.reshape(self.latest[variable], result := builder.like(first, "/next", first.shape))
        return result


class _Step:
    """One step of an LSTM. In an integer one the inner values have 16 bits, as LiteRT's do."""

    def __init__(self, builder: Builder, op: Operator, shape: tuple[int, int]) -> None:
        self.builder, self.op, self.shape = builder, op, shape
        stored = input_of(op, CELL)
        self.limit = min(op.options.cell_clip or np.inf, stored.scales[0] * 2**15 if stored.scales else np.inf)
        if is_quantised(op.outputs[0]) and not (stored.scales and self.limit > 0):
            raise UnsupportedError("expected a positive scale for its cell")

    def tensor(self, limit: float = 1, like: Tensor | None = None, name: str = "") -> Tensor:
        result = self.op.outputs[0]
        y = self.builder.like(result, "/step", self.shape) if like else self.builder.wide(result, limit, self.shape)
        return replace(y, name=name or y.name)

    def cell(self, name: str = "") -> Tensor:
        return self.tensor(
            input_of(self.op, CELL).scales[0] * 2**15 if is_quantised(self.op.outputs[0]) else 1, name=name
        )

    def add(self, op_type: str, result: Tensor, *inputs: Tensor, **attributes: int) -> Tensor:
        self.builder.apply(op_type, inputs, [result], activation="NONE", is_main=False, **attributes)
        return result

    def gate(self, number: int, x: Tensor, hidden: Tensor) -> Tensor:
        sums = [self.tensor(limit) for limit in (GATE_LIMIT, 2 * GATE_LIMIT, GATE_LIMIT)]
        weights, recurrent, bias = (input_of(self.op, place + number) for place in (WEIGHTS, RECURRENT, BIASES))
        if any(each.data is None for each in (weights, recurrent, bias)) or is_quantised(weights) != is_quantised(x):
            raise UnsupportedError("its weights must be constant, and quantised just if its input is")
        self.add("Gemm", sums[0], x, weights, bias, transB=1)
        self.add("Add", sums[2], sums[0], self.add("Gemm", sums[1], hidden, recurrent, transB=1))
        return self.add("Tanh" if number == 2 else "Sigmoid", self.tensor(), sums[2])

    def __call__(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        entry, forget, new, output = (self.gate(number, x, hidden) for number in range(4))
        kept, added = self.add("Mul", self.cell(), forget, cell), self.add("Mul", self.tensor(), entry, new)
        cell = self.add("Add", self.cell(), kept, added)
        if self.limit < (cell.scales[0] * 2**15 if is_quantised(cell) else np.inf):
            bounds = (np.array(each, np.float32) for each in (-self.limit, self.limit))
            self.builder.apply("Clip", [cell, *bounds], [cell := self.cell()], is_main=False)
        return self.add("Mul", self.tensor(like=hidden), output, self.add("Tanh", self.tensor(), cell)), cell
