"""Each node's error, for a graph that need never have been sealed."""

from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.build.build import Build
from npuseal.build.source import read_source
from npuseal.conformance.qualification import more_vectors
from npuseal.conformance.rounding import NodeError
from npuseal.devices.device import Device
from npuseal.errors import InputError
from npuseal.execution.frames import decode_inputs


@dataclass(frozen=True)
class Trace:
    device: Device
    frames: int
    errors: list[NodeError]
    fault: str | None  # a sentence that names the first node at fault

    @property
    def first_wrong(self) -> NodeError | None:
        return next((each for each in self.errors if each.is_wrong), None)


def trace(build: Build, data: Path | None) -> Trace:
    """On the frames in `data`, or else on the vectors that a build would run."""
    graph, vectors = (read := read_source(build)).graph, read.vectors
    if graph.is_contract:
        raise InputError(f"{graph.name} is a bare contract: it has no nodes to trace")
    packed = decode_inputs(graph, files.read(data), str(data)) if data else None
    build.context.require_runnable(build.target, has_sdk=bool(build.libraries))
    prober, device = build.prober, build.context.device(build.target)
    with prober.naming_the_node(graph):
        whole = prober.compile(graph)
    inputs = graph.unpack(graph.inputs, packed or more_vectors(whole.reference, vectors)[1])
    traced = prober.trace(whole.reference, inputs)
    fault = f"The first node at fault is {traced.first_wrong.describe()}" if traced.first_wrong else None
    if not fault and all(step.unit.is_exact for step in whole.reference.steps):
        found, expected = prober.run(graph, whole.nbg, inputs), whole.reference.batch(inputs)
        if graph.pack(graph.outputs, found) != graph.pack(graph.outputs, expected):
            fault = prober.wrong_together(graph, inputs)
    return Trace(device, len(inputs[graph.inputs[0]]), traced.errors, fault)
