"""`stream=AXIS`: make a model of whole sequences take one frame at a time.

What a convolution pads the past with, and what a recurrent layer starts from, become state. Whatever else joins
frames is not looked for: ONNX Runtime runs both models, and they must agree.
"""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from npuseal.errors import InputError, RefusedError
from npuseal.frontends.onnx.loading import declared_shapes
from npuseal.frontends.onnx.running import session_of
from npuseal.frontends.onnx.source import STATE
from npuseal.frontends.onnx.values import explaining
from npuseal.graph.model import Array, Arrays, Shape
from npuseal.text import count

FRAMES, MORE_FRAMES = 32, 48  # an axis that differs between these two runs is time
RECURRENT, WINDOWS = {"GRU": 1, "LSTM": 2}, {"Conv", "Pad"}
ALLOWED = 2**-10  # of an output's largest value
CAUSAL = "Only a causal model can stream. Delay its input in the application, and export it without the look-ahead."


def streamed(model: ModelProto, axis: str, shapes: Mapping[str, Shape], source: str) -> ModelProto:
    """`axis` is the name that the model gives to the length of time, or its index in every input."""
    if max((each.version for each in model.opset_import if each.domain in {"", "ai.onnx"}), default=0) < 11:
        raise InputError(f"{source}: stream: expected opset 11 or later", "Export it again.")
    axes, random = _time_axes(model, axis, source), np.random.default_rng(0)
    sizes = {x: [size or 1 for size in shapes.get(x, each)] for x, each in declared_shapes(model).items()}
    watched = {x for node in model.graph.node if node.op_type in {*RECURRENT, *WINDOWS} for x in node.input if x}
    shown = sorted({*watched, *(y.name for y in model.graph.output)} - sizes.keys())

    with explaining(f"{source}: ONNX Runtime cannot run it on a sequence"):
        session, runs = session_of(model, dict.fromkeys(sizes, "float32"), shown), list[Arrays]()
        for frames in (FRAMES, MORE_FRAMES):
            given = {
                x: random.normal(size=[*s[: axes[x]], frames, *s[axes[x] + 1 :]]).astype("f") for x, s in sizes.items()
            }
            runs.append(given | dict(zip(shown, session.run(shown, given), strict=True)))
    streamer = _Streamer(copy.deepcopy(model), runs, source)
    result = streamer.rewritten()
    streamer.require_agreement(list(sizes))
    return result


def _time_axes(model: ModelProto, axis: str, source: str) -> dict[str, int]:
    axes, declared = {}, declared_shapes(model)
    for x in (each for each in model.graph.input if each.name in declared):
        names = [size.dim_param or str(size.dim_value or "?") for size in x.type.tensor_type.shape.dim]
        axes[x.name] = int(axis) if axis.isdecimal() else [*names, axis].index(axis)
        if declared[x.name][axes[x.name] :][:1] != (None,):
            found = f"expected an open size at {axis!r} in every input, found {x.name!r} [{', '.join(names)}]"
            raise InputError(f"{source}: stream: {found}", "Give the name or the index of its time axis.")
    return axes


class _Streamer:
    def __init__(self, model: ModelProto, runs: list[Arrays], source: str) -> None:
        self.model, (self.values, self._longer), self.source = model, runs, source
        self.outputs, self.state = [y.name for y in model.graph.output], dict[str, str]()
        self._starts: dict[str, Array] = {}

    def rewritten(self) -> ModelProto:
        graph = self.model.graph
        for each in (x for x in (*graph.input, *graph.output) if x.name in self.values):
            if (axis := self._time(each.name)) is None and each.name in self.outputs:
                raise RefusedError(f"{self.source}: its output {each.name!r} has no time axis", CAUSAL)
            if axis is not None:
                each.type.CopyFrom(self._type(self.values[each.name].take([0], axis)))
        nodes = [new for node in copy.deepcopy(list(graph.node)) for new in self._nodes(node)]
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
        helper.set_model_props(self.model, {STATE + x: y for x, y in self.state.items()})
        return self.model

    def require_agreement(self, inputs: list[str]) -> None:
        values = dict(self._starts)
        shown = [*self.outputs, *self.state.values()]
        with explaining(f"{self.source}: ONNX Runtime cannot run it on one frame"):
            session = session_of(self.model, dict.fromkeys([*inputs, *values], "float32"), shown)
            for frame in range(FRAMES):
                values |= {x: self.values[x].take([frame], self._time(x)) for x in inputs}
                found = dict(zip(shown, session.run(shown, values), strict=True))
                values |= {x: found[y] for x, y in self.state.items()}
                for y in self.outputs:
                    whole = self.values[y]
                    if not np.abs(found[y] - whole.take([frame], self._time(y))).max() <= ALLOWED * np.abs(whole).max():
                        message = f"a frame at a time, its output {y!r} is not what it gives for the whole sequence"
                        raise RefusedError(f"{self.source}: {message}: some node looks ahead, or far back", CAUSAL)

    def _time(self, name: str) -> int | None:
        sizes = zip(self.values[name].shape, self._longer[name].shape, strict=True)
        return next((axis for axis, (a, b) in enumerate(sizes) if b - a == MORE_FRAMES - FRAMES), None)

    def _nodes(self, node: NodeProto) -> Iterator[NodeProto]:
        axis = self._time(node.input[0]) if node.op_type in {*RECURRENT, *WINDOWS} else None
        attributes = {each.name: each for each in node.attribute}
        if (
            axis is not None
            and node.op_type in RECURRENT
            and axis == (attributes["layout"].i if "layout" in attributes else 0)
        ):
            self._carry(node, attributes["direction"].s if "direction" in attributes else b"forward", axis)
        elif (
            axis is not None
            and node.op_type == "Pad"
            and len(pads := self.values[node.input[1]].copy()) == 2 * self.values[node.input[0]].ndim
        ):
            yield from self._history(node, axis, *pads[axis :: len(pads) // 2])
            pads[axis] = 0
            node.input[1] = self._constant(f"{node.output[0]}/pads", pads)
        elif axis is not None and axis >= 2 and node.op_type == "Conv" and "pads" in attributes:
            amounts = attributes["pads"].ints
            yield from self._history(node, axis, *amounts[axis - 2 :: len(amounts) // 2])
            amounts[axis - 2] = 0
        yield node

    def _history(self, node: NodeProto, axis: int, before: int, after: int) -> Iterator[NodeProto]:
        if after or before < 0:
            found = f"{node.op_type} {node.name or node.output[0]!r} looks {count(max(after, -before), 'frame')} ahead"
            raise RefusedError(f"{self.source}: {found}", CAUSAL)
        if before:
            past = self._pair(f"{node.output[0]}/past", self.values[node.input[0]].take([0] * before, axis))
            yield helper.make_node("Concat", [past, node.input[0]], [f"{past}/joined"], axis=axis)
            bounds = {"start": 1, "end": before + 1, "axis": axis}
            settings = [self._constant(f"{past}/{key}", np.array([each])) for key, each in bounds.items()]
            yield helper.make_node("Slice", [f"{past}/joined", *settings], [self.state[past]])
            node.input[0] = f"{past}/joined"

    def _carry(self, node: NodeProto, direction: bytes, axis: int) -> None:
        if direction != b"forward":
            raise RefusedError(f"{self.source}: {node.op_type} {node.name!r} runs backwards in time", CAUSAL)
        states, label = RECURRENT[node.op_type], next(filter(None, node.output))
        batch, units = self.values[node.input[0]].shape[1 - axis], self.values[node.input[2]].shape[-1]
        node.input.extend([""] * (5 + states - len(node.input)))
        node.output.extend([""] * (1 + states - len(node.output)))
        for index, word in enumerate(("hidden", "cell")[:states]):
            like = np.zeros((batch, 1, units) if axis else (1, batch, units), np.float32)
            node.input[5 + index] = self._pair(f"{label}/{word}", like, node.output[1 + index])
            node.output[1 + index] = self.state[node.input[5 + index]]
        node.input[4] = ""  # the sequences' lengths

    def _pair(self, name: str, like: Array, output: str = "") -> str:
        self.state[name], self._starts[name] = output or f"{name}/next", np.zeros_like(like)
        self.model.graph.input.append(helper.make_value_info(name, self._type(like)))
        self.model.graph.output.append(helper.make_value_info(self.state[name], self._type(like)))
        return name

    def _constant(self, name: str, array: Array) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _type(self, like: Array) -> onnx.TypeProto:
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)
