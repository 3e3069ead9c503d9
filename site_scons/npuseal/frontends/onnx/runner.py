"""Run a model in ONNX Runtime, node by node as it is written, and see any of its tensors."""

from collections.abc import Collection, Iterable

import onnx
import onnxruntime

from npuseal.errors import InputError
from npuseal.frontends.onnx.nodes import UNTRANSLATED, explaining, reads_of
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Array, Arrays


def nodes_for(source: OnnxModel, names: Iterable[str], starts: Collection[str] = ()) -> list[onnx.NodeProto]:
    """In order, those that `names` need, if `starts` are given."""
    needed, nodes = set(names), []
    for node in reversed(source.nodes):
        if any(name in needed and name not in starts for name in node.output):
            needed.update(reads_of(node))
            nodes.append(node)
    return nodes[::-1]


def require_translated(source: OnnxModel, nodes: Iterable[onnx.NodeProto]) -> None:
    if strangers := sorted({node.op_type for node in nodes if node.domain == UNTRANSLATED}):
        raise InputError(f"{source.name}: npuseal cannot run its {', '.join(strangers)}")


class Runner:
    """Only what `wanted` needs is run, as the rest of the model may hold operators that cannot be."""

    def __init__(self, source: OnnxModel, wanted: Iterable[str], starts: Collection[str] = ()) -> None:
        """It is fed the model's inputs, or those of `starts` that it needs."""
        self.source, self.wanted = source, list(dict.fromkeys(wanted))
        nodes, whole = nodes_for(source, self.wanted, starts), source.model.graph
        require_translated(source, nodes)
        needed = {*self.wanted, *(name for node in nodes for name in reads_of(node))}
        self.inputs = [name for name in dict.fromkeys([*source.inputs, *starts]) if name in needed]
        graph = onnx.helper.make_graph(
            nodes,
            "part",
            [onnx.ValueInfoProto(name=n, type=onnx.TypeProto(tensor_type=source.types[n])) for n in self.inputs],
            [onnx.ValueInfoProto(name=name) for name in self.wanted],
            [each for each in whole.initializer if each.name in needed],
        )
        versions = {"opset_imports": source.model.opset_import, "ir_version": source.model.ir_version}
        model = onnx.helper.make_model(graph, functions=source.model.functions, **versions)
        options = onnxruntime.SessionOptions()
        # Fused kernels round differently from one processor to the next.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy works between the runs
        options.log_severity_level = 4  # it raises what it would log
        with explaining(f"{source.name}: ONNX Runtime cannot run it"):
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, feeds: Arrays) -> dict[str, Array]:
        """One sample. A scalar goes in and comes out with the shape [1]."""
        source = self.source
        given = {
            name: feeds[name].reshape([each.dim_value for each in source.types[name].shape.dim]) for name in self.inputs
        }
        with explaining(f"{source.name}: ONNX Runtime cannot run it"):
            results = self._session.run(self.wanted, given)
        return {name: each.reshape(each.shape or 1) for name, each in zip(self.wanted, results, strict=True)}
