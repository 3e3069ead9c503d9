"""The host's end of the runner's four modes; native/src/run.cc is the other."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.chip.reference import Reference, reference_of
from npuseal.backend.lookup import lookup_table
from npuseal.bundle.manifest import Manifest
from npuseal.bundle.seal import sealed_tables
from npuseal.errors import InputError
from npuseal.execution import readings, vendor
from npuseal.execution.context import ExecutionContext
from npuseal.graph.comparison import Comparison, compare
from npuseal.graph.model import MAX_TENSOR_BYTES, Array, Graph
from npuseal.graph.state import State, stream_ends
from npuseal.graph.vectors import xorshift32
from npuseal.sandbox import Outcome
from npuseal.schema import Bytes

FRAMES = {"stream": 1201, "soak": 10_000, "bench": 10_000}  # by default; 1,201 hops are 12 s of audio
READINGS_BYTES = 32


@dataclass(frozen=True)
class Runnable:
    """A checked bundle, or a checked folder of an image."""

    digest: str
    manifest: Manifest
    graph: Graph
    members: Mapping[str, Bytes]
    arithmetic: Arithmetic | None = None

    @property
    def has_oracle(self) -> bool:
        return not (self.graph.is_contract or self.graph.lacks_weights)

    @cached_property
    def ends(self) -> Graph:
        """What a stream's frames hold."""
        return stream_ends(self.graph)

    @cached_property
    def mask(self) -> bytes:
        """One input frame of ones, but for the top bit of each float's exponent."""
        tensors = self.graph.select(self.graph.inputs)
        top = {True: b"\xbf", False: b"\xff"}
        return b"".join(top[t.is_float].rjust(t.nbytes // t.size, b"\xff") * t.size for t in tensors)

    def random_frames(self, count: int) -> bytes:
        """The same as the runner makes."""
        if count * self.graph.frame_bytes(self.graph.inputs + self.graph.outputs) > MAX_TENSOR_BYTES:
            over = f"{count:,} frames of {self.graph.name} are over the limit of {MAX_TENSOR_BYTES:,} bytes"
            raise InputError(over, "Ask for fewer, with --frames.")
        return (xorshift32(count * len(self.mask)).reshape(count, -1) & np.frombuffer(self.mask, np.uint8)).tobytes()


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    comparison: Comparison | str  # or why there is none
    measurements: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Modes:
    subject: Runnable
    context: ExecutionContext
    logging_device: vendor.LoggingDevice

    def qualify(self) -> Result:
        graph, names = self.subject.graph, self.subject.manifest.qualification.vectors
        limits = self.context.limits(graph, len(names))
        return Result(*vendor.qualify(self.logging_device, graph, self.subject.members, names, limits))

    def stream(self, inputs: bytes) -> Result:
        ends = self.subject.ends
        outcome = self._run("stream", inputs, len(inputs) // ends.frame_bytes(ends.inputs), ends)
        return Result(outcome, self._compare(inputs, outcome.stdout, carries_state=bool(self.subject.graph.state)))

    def soak(self, frames: int) -> Result:
        inputs = self.subject.random_frames(frames)
        outcome, outputs, numbers = self._run_with_readings("soak", frames)
        return Result(outcome, self._compare(inputs, outputs), *readings.judge_soak(inputs, outputs, numbers))

    def bench(self, frames: int) -> Result:
        frames += 1 + readings.WARM_UP
        inputs = self.subject.random_frames(frames)
        has_table = sealed_tables(self.subject.manifest, self.subject.members).has_cpu_table
        table = (
            lookup_table(self.subject.graph, self.subject.arithmetic) if has_table and self.subject.has_oracle else b""
        )
        outcome, outputs, numbers = self._run_with_readings("bench", frames, struct.pack("<I", len(table)) + table)
        return Result(outcome, self._compare(inputs, outputs), *readings.judge_bench(numbers, has_cpu_path=bool(table)))

    def _run(self, mode: str, stdin: bytes, frames: int, graph: Graph, extra: int = 0) -> Outcome:
        task = vendor.runner_task(self.subject.members, mode, self.context.limits(graph, frames), stdin)
        return vendor.run_runner(self.logging_device, task, frames * (graph.frame_bytes(graph.outputs) + extra))

    def _run_with_readings(self, mode: str, frames: int, more: bytes = b"") -> tuple[Outcome, bytes, Array]:
        request = struct.pack("<I", frames) + self.subject.mask + more
        outcome = self._run(mode, request, frames, self.subject.graph, READINGS_BYTES)
        rows = np.frombuffer(outcome.stdout, np.uint8).reshape(frames, -1)
        return outcome, rows[:, :-READINGS_BYTES].tobytes(), rows[:, -READINGS_BYTES:].copy().view("<u8")

    def _compare(self, inputs: bytes, outputs: bytes, *, carries_state: bool = False) -> Comparison | str:
        if not self.subject.has_oracle:
            return "NOT COMPARED: there is no oracle"
        graph, reference = self.subject.graph, reference_of(self.subject.graph, self.subject.arithmetic)
        expected = State(graph).stream(reference, inputs) if carries_state else reference.stream(inputs)
        bound = reference.error_bound if isinstance(reference, Reference) else 0
        if carries_state:  # an error in the state grows from frame to frame
            is_state_exact = isinstance(reference, Reference) and reference.is_state_exact
            graph, bound = self.subject.ends, bound if is_state_exact else None
        if bound is None and not graph.tolerance and expected != outputs:
            found = compare(graph, expected, outputs).describe().partition(";")[0]
            return f"NOT JUDGED: {found}; later nodes magnify the rounding of one with no rule. See `npuseal trace`"
        allowed = graph.replace(tolerance=max(graph.tolerance, bound or 0))
        return vendor.require_agreement(self.logging_device.device, allowed, expected, outputs)
