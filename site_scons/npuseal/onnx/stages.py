"""A placement cut into what runs in turn: parts in their bundles, and the nodes between them in ONNX Runtime."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import onnxruntime
from onnx import TensorProto, ValueInfoProto, helper

from npuseal import runtime
from npuseal.conformance.original import as_reals, as_stored
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.frontends.onnx.values import explaining, label, names_of, reads_of, shape_of
from npuseal.graph.model import Array
from npuseal.onnx.placement import Placed, Placement


@dataclass(frozen=True)
class Ran:
    nodes: list[str]
    bundle: str | None  # None for ONNX Runtime
    frames: dict[str, int]  # by "simulator", "device" or "cpu"
    failure: str | None = None  # why its bundle no longer uses the NPU


class CpuStage:
    def __init__(self, model: bytes | str, name: str, nodes: list[str], options: onnxruntime.SessionOptions) -> None:
        self._name, self._nodes, self._frames = f"{name}: ONNX Runtime", nodes, Counter[str]()
        with explaining(self._name):
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self.types: dict[str, str] = {each.name: each.type for each in self._session.get_outputs()}

    def run(self, values: dict[str, Array]) -> None:
        with explaining(self._name):
            results = self._session.run(list(self.types), {name: values[name] for name in self._inputs})
        values.update(zip(self.types, results, strict=True))
        self._frames["cpu"] += 1

    def report(self) -> Ran:
        return Ran(self._nodes, None, dict(self._frames))


class PartStage:
    def __init__(self, part: Placed, source: OnnxModel, runner: runtime.Session) -> None:
        self._part, self._source, self._runner, self._frames = part, source, runner, Counter[str]()

    def run(self, values: dict[str, Array]) -> None:
        before, tensors = self._runner.counters.npu_frames, self._part.verified.bundle.graph.by_name
        reals = {name: as_reals(tensors[name], values[x]) for name, x in self._part.inputs.items()}
        results = self._runner.run({name: tensors[name].quantise(each) for name, each in reals.items()})
        for name, y in ((name, y) for name, some in self._part.outputs.items() for y in some):
            stored = as_stored(tensors[name], tensors[name].dequantise(results[name]), self._source.dtype(y))
            values[y] = stored.reshape(shape_of(self._source.value(y)) or ())
        after = self._runner.counters
        self._frames[after.ran_on if after.ran_on and after.npu_frames > before else "cpu"] += 1

    def report(self) -> Ran:
        nodes = [label(node) for node in self._part.nodes]
        return Ran(nodes, self._part.candidate.name, dict(self._frames), self._runner.counters.failure)


def cut(placement: Placement, options: onnxruntime.SessionOptions) -> Iterator[CpuStage | Placed]:
    source, flow, schedule = placement.source, placement.flow, placement.flow.schedule()
    last_read = {name: index for index, unit in enumerate(schedule) for name in flow.reads[unit]}
    end = 0
    for _, run in itertools.groupby(schedule, lambda unit: isinstance(unit, int)):
        end += len(units := list(run))
        yield from (placement.parts[unit] for unit in units if isinstance(unit, int))
        if not (nodes := [unit for unit in units if isinstance(unit, ir.Node)]):
            continue
        written = [name for node in nodes for name in flow.writes[node]]
        outputs = [name for name in written if name in flow.outputs or last_read.get(name, 0) >= end]
        yield (stage := CpuStage(_model(source, nodes, outputs), source.name, [label(n) for n in nodes], options))
        # ONNX cannot infer the types after an operation that only ONNX Runtime knows.
        for name in (each for each in outputs if source.values[each].type is None and each in last_read):
            with explaining(f"{source.name}: {name!r} cannot be passed around a part"):
                element = stage.types[name].removeprefix("tensor(").removesuffix(")").upper()
                source.values[name].dtype = ir.DataType(TensorProto.DataType.Value(element))


def _model(source: OnnxModel, nodes: Sequence[ir.Node], outputs: Sequence[str]) -> bytes:
    written = {name for node in nodes for name in names_of(node.outputs)}
    reads = dict.fromkeys(source.values[name] for node in nodes for name in reads_of(node) if name not in written)
    graph = helper.make_graph(
        [ir.serde.serialize_node(node) for node in nodes],
        "stage",
        [ir.serde.serialize_value(x) for x in reads if x.const_value is None],
        [ValueInfoProto(name=name) for name in outputs],
        [ir.serde.serialize_tensor(ir.tensor(x.const_value.numpy(), name=x.name)) for x in reads if x.const_value],
    )
    opsets = [helper.make_opsetid(*each) for each in source.model.opset_imports.items()]
    return bytes(helper.make_model(graph, ir_version=source.model.ir_version, opset_imports=opsets).SerializeToString())
