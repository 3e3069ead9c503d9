"""The original model in ONNX Runtime, showing the tensors that a graph has too, under the graph's names."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from npuseal.errors import InputError
from npuseal.frontends.onnx.source import DEQUANTISE, QUANTISE, UNTRANSLATED, OnnxModel, explaining, kind, reads_of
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
        if strangers := sorted({n.op_type for n in self._nodes_for(graph.outputs) if n.domain == UNTRANSLATED}):
            raise InputError(f"{source.name}: npuseal cannot run its {', '.join(strangers)}", SAME_MODEL)
        self.inputs = {name: self._end(name) for name in graph.inputs}
        self.shown = {name: found for name in inner if (found := self._inner(name))}
        self.shown |= {name: self._end(name) for name in graph.outputs}
        self._wanted = list(dict.fromkeys(each.name for each in self.shown.values()))
        options = onnxruntime.SessionOptions()
        # Fused kernels round differently from one processor to the next.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy works between the runs
        options.log_severity_level = 4  # it raises what it would log
        with explaining(f"{source.name}: ONNX Runtime cannot run it"):
            self._session = onnxruntime.InferenceSession(self._part(), options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        """From real inputs to real tensors, the inputs as the model sees them too. All have a leading frame axis."""
        feeds, seen = {}, {}
        for name, each in self.inputs.items():
            held = each.codes.quantise(inputs[name]) if each.codes else inputs[name]
            feeds[name] = held if each.name == name else inputs[name]  # the model may have a Q of its own
            feeds[name], seen[name] = feeds[name].astype(self.source.dtype(name)), each.reals(held)
        with explaining(f"{self.source.name}: ONNX Runtime cannot run it"):
            frames = zip(*feeds.values(), strict=True)
            runs = [self._session.run(self._wanted, dict(zip(feeds, frame, strict=True))) for frame in frames]
        results = dict(zip(self._wanted, map(np.stack, zip(*runs, strict=True)), strict=True))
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

    def _nodes_for(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        """Only what the graph covers: the rest of the model may hold operators that cannot be run."""
        needed, nodes = set(names), []
        for node in reversed(self.source.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(reads_of(node))
                nodes.append(node)
        return nodes[::-1]

    def _part(self) -> bytes:
        source, nodes = self.source, self._nodes_for(self._wanted)
        needed = {name for node in nodes for name in reads_of(node)}
        if more := [name for name in source.inputs if name in needed and name not in self.inputs]:
            raise InputError(f"{source.name}: it also needs the inputs {more}, which the bundle lacks", SAME_MODEL)
        whole = source.model.graph
        graph = onnx.helper.make_graph(
            nodes,
            "part",
            [each for each in whole.input if each.name in self.inputs],
            [onnx.ValueInfoProto(name=name) for name in self._wanted],
            [each for each in whole.initializer if each.name in needed],
        )
        versions = {"opset_imports": source.model.opset_import, "ir_version": max(source.model.ir_version, 4)}
        return bytes(onnx.helper.make_model(graph, functions=source.model.functions, **versions).SerializeToString())
