"""The original model in ONNX Runtime, showing the tensors that a graph has too, under the graph's names."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npuseal.errors import InputError
from npuseal.frontends.onnx.nodes import DEQUANTISE, QUANTISE, kind
from npuseal.frontends.onnx.runner import Runner, nodes_for, require_translated
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Array, Arrays, Graph, Tensor
from npuseal.schema import validate

SAME_MODEL = "Give the model that the bundle was built from, or its float original."


@dataclass(frozen=True)
class Counterpart:
    """A tensor of the model."""

    name: str
    codes: Tensor | None  # how it is quantised, if it is

    def reals(self, values: Array) -> Array:
        return self.codes.dequantise(values) if self.codes else values.astype(np.float64)


class Original:
    """`inner` names the graph's tensors to look for. Raises InputError if the model's ends are not the graph's."""

    def __init__(self, source: OnnxModel, graph: Graph, inner: Iterable[str]) -> None:
        self.source, self.graph = source, graph
        for what, names, known in (("input", graph.inputs, source.inputs), ("output", graph.outputs, source.producers)):
            for end in graph.select(names):
                if end.name not in known or source.shape(end.name) not in {end.shape, None}:
                    raise self._mismatch(what, end)
        require_translated(source, nodes_for(source, graph.outputs))
        self.inputs = {name: self._end(name) for name in graph.inputs}
        self.shown = {name: found for name in inner if (found := self._inner(name))}
        self.shown |= {name: self._end(name) for name in graph.outputs}
        self._run = Runner(source, (each.name for each in self.shown.values()))
        if more := [name for name in self._run.inputs if name not in self.inputs]:
            raise InputError(f"{source.name}: it also needs the inputs {more}, which the bundle lacks", SAME_MODEL)

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        """From real inputs to real tensors, the inputs as the model sees them too. All have a leading frame axis."""
        feeds, seen = {}, {}
        for name, each in self.inputs.items():
            held = each.codes.quantise(inputs[name]) if each.codes else inputs[name]
            feeds[name] = held if each.name == name else inputs[name]  # the model may have a Q of its own
            feeds[name], seen[name] = feeds[name].astype(self.source.dtype(name)), each.reals(held)
        runs = [self._run(dict(zip(feeds, frame, strict=True))) for frame in zip(*feeds.values(), strict=True)]
        results = {name: np.stack([each[name] for each in runs]) for name in self._run.wanted}
        for name, each in self.shown.items():
            seen[name] = each.reals(results[each.name])
            if not np.isfinite(seen[name]).all():
                raise InputError(f"{self.source.name}: on this data it gives NaN or infinity in {each.name!r}")
        for end in self.graph.select(self.graph.outputs):
            if seen[end.name].shape[1:] != end.shape:  # the model did not declare it
                raise self._mismatch("output", end)
        return seen

    def _mismatch(self, what: str, end: Tensor) -> InputError:
        source = self.source
        names = source.inputs if what == "input" else source.outputs
        found = ", ".join(f"{name!r} {list(source.shape(name) or '?')}" for name in names)
        expected = f"the bundle's {what} {end.name!r} {list(end.shape)}"
        return InputError(f"{source.name}: expected {expected}, found the {what}s {found}", SAME_MODEL)

    def _end(self, name: str) -> Counterpart:
        if found := self._counterpart(name):
            return found
        found_type = f"{self.source.dtype(name)} without one"
        raise InputError(f"{self.source.name}: {name!r}: expected floats, or codes with a scale, found {found_type}")

    def _inner(self, name: str) -> Counterpart | None:
        source, graph = self.source, self.graph
        if name not in source.producers:
            return None
        if sorted(source.shape(name) or ()) != sorted(graph.by_name[name].shape):
            return None
        if (activation := source.fused_activation(name)) is None:
            return self._counterpart(name)
        # The graph's tensor has the range of the activation's result. If that did all the work, it is that result.
        is_kept = any(node.op in {"Relu", "Clip"} for node in graph.consumers[name])
        return None if is_kept else self._counterpart(activation.output[0])

    def _counterpart(self, name: str) -> Counterpart | None:
        """A value's codes, where the model has them, as those are what its next node reads."""
        source, origin = self.source, self.source.origin(name)
        is_float = source.dtype(origin).startswith("float")
        node = next((n for n in source.readers[origin] if kind(n) == (QUANTISE if is_float else DEQUANTISE)), None)
        if node is None:
            return Counterpart(origin, None) if is_float else None
        codes = node.output[0] if is_float else origin
        scale, *zero_point = (source.constants.get(each, np.array([])) for each in filter(None, node.input[1:]))
        if {each.size for each in (scale, *zero_point)} != {1} or source.dtype(codes) not in {"uint8", "int8", "int16"}:
            return None
        encoding = {"dtype": source.dtype(codes), "scales": [scale.item()], "zero_point": int(np.sum(zero_point))}
        return Counterpart(codes, validate(Tensor, {"name": codes, "shape": (), **encoding}, source.name))
