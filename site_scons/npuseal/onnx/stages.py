"""A placement cut into what runs in turn: parts in their bundles, and the nodes between them in ONNX Runtime."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnxruntime
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from npuseal import runtime
from npuseal.frontends.onnx.nodes import explaining, label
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
    def __init__(self, part: Placed, nodes: list[str], runner: runtime.Session) -> None:
        self._part, self._nodes, self._runner, self._frames = part, nodes, runner, Counter[str]()

    def run(self, values: dict[str, Array]) -> None:
        before = self._runner.counters.npu_frames
        results = self._runner.run({name: values[codes] for name, codes in self._part.inputs.items()})
        values |= {codes: results[name] for name, some in self._part.outputs.items() for codes in some}
        after = self._runner.counters
        self._frames[after.ran_on if after.ran_on and after.npu_frames > before else "cpu"] += 1

    def report(self) -> Ran:
        return Ran(self._nodes, self._part.candidate.name, dict(self._frames), self._runner.counters.failure)


def cut(placement: Placement, options: onnxruntime.SessionOptions) -> Iterator[CpuStage | Placed]:
    source, flow = placement.source, placement.flow
    graph, schedule = source.model.graph, flow.schedule()
    types = {each.name: each for each in (*graph.value_info, *graph.output, *graph.input) if each.HasField("type")}
    last_read = {name: place for place, unit in enumerate(schedule) for name in flow.reads[unit]}
    end = 0
    for is_part, run in itertools.groupby(schedule, flow.is_part):
        end += len(units := list(run))
        if is_part:
            yield from (placement.parts[unit] for unit in units)
            continue
        written = [name for unit in units for name in flow.writes[unit]]
        outputs = [name for name in written if name in flow.outputs or last_read.get(name, 0) >= end]
        model = _model(placement, units, outputs, types).SerializeToString()
        yield (stage := CpuStage(model, source.name, [label(flow.nodes[unit]) for unit in units], options))
        # ONNX cannot infer the types after an operation that only ONNX Runtime knows.
        for name in stage.types.keys() - types.keys():
            with explaining(f"{source.name}: {name!r} cannot be passed around a part"):
                element = stage.types[name].removeprefix("tensor(").removesuffix(")").upper()
                types[name] = helper.make_tensor_value_info(name, TensorProto.DataType.Value(element), None)


def _model(
    placement: Placement, units: Sequence[int], outputs: Sequence[str], types: dict[str, ValueInfoProto]
) -> ModelProto:
    whole, flow = placement.source.model, placement.flow
    written = {name for unit in units for name in flow.writes[unit]}
    reads = dict.fromkeys(name for unit in units for name in flow.reads[unit] if name not in written)
    sparse = {each.values.name: each for each in whole.graph.sparse_initializer}
    graph = helper.make_graph(
        [flow.nodes[unit] for unit in units],
        "stage",
        [types[name] for name in reads if name not in flow.constants and name not in sparse],
        [ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(flow.constants[name], name) for name in reads if name in flow.constants],
        sparse_initializer=[sparse[name] for name in reads if name in sparse],
    )
    version = max(whole.ir_version, 4)  # before that, constants had to be inputs too
    return helper.make_model(graph, ir_version=version, opset_imports=whole.opset_import, functions=whole.functions)
