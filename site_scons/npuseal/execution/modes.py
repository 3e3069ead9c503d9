"""The host's end of the runner's four modes; native/src/run.cc is the other."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from npuseal.backend.chip.arithmetic import Arithmetic
from npuseal.backend.lookup import lookup_table
from npuseal.bundle.manifest import STAND_INS, Manifest
from npuseal.bundle.members import ORIGINAL, TWIN
from npuseal.bundle.seal import Bundle, sealed_tables
from npuseal.conformance.comparison import Comparison
from npuseal.conformance.coverage import is_constant
from npuseal.conformance.links import CONSTANT, describe_unmodelled
from npuseal.conformance.results import Unjudged
from npuseal.conformance.runs import allowed_error, compare_run
from npuseal.conformance.vectors import xorshift32
from npuseal.errors import BlockedError, InputError
from npuseal.execution import readings, vendor
from npuseal.execution.context import ExecutionContext
from npuseal.execution.exchange import exchange
from npuseal.execution.settings import VIRTUAL, Settings
from npuseal.execution.spool import Spool, frames_in_chunk
from npuseal.graph.model import MAX_TENSOR_BYTES, Array, Graph
from npuseal.graph.state import stream_view
from npuseal.nbg import parse
from npuseal.sandbox import Outcome
from npuseal.schema import Bytes
from npuseal.targets.target import Target
from npuseal.text import count

FRAMES = {"stream": 1201, "soak": 10_000, "bench": 10_000}  # by default; 1,201 hops are 12 s of audio
READINGS_BYTES = 32
SHORT_STREAM_BYTES = 8 << 20


@dataclass(frozen=True)
class Runnable:
    """A checked bundle, or a checked folder of an image."""

    digest: str
    manifest: Manifest
    graph: Graph
    members: Mapping[str, Bytes]
    arithmetic: Arithmetic | None = None

    @classmethod
    def of(cls, bundle: Bundle) -> "Runnable":
        graph, members = bundle.graph.replace(tolerance=bundle.tolerance), bundle.manifest.for_running(bundle.members)
        return cls(bundle.digest, bundle.manifest, graph, members, bundle.arithmetic)

    def require_loadable(self, target: Target, settings: Settings) -> None:
        nbg, has_twin = parse(self.members["graph.nb"], "graph.nb"), TWIN in self.members
        if settings.device == VIRTUAL and (reason := vendor.simulator_obstacle(nbg, target, has_twin=has_twin)):
            raise BlockedError(f"{self.graph.name}: {reason}", "Name a real device: adb://SERIAL or ssh://HOST.")

    @property
    def stand_in(self) -> str:
        """What the virtual device runs in place of the shipped NBG, if anything."""
        return STAND_INS["twin"] if TWIN in self.members else STAND_INS["original"] if ORIGINAL in self.members else ""

    def describe_allowance(self, mode: str) -> str:
        """How far a run's results may differ and still pass, and why."""
        graph, unmodelled = self.graph, self.arithmetic.unmodelled if self.arithmetic else ()
        if mode != "qualify":  # which is compared with sealed results
            bound = allowed_error(graph, self.arithmetic, carries_state=mode == "stream" and bool(graph.state))
            if bound and bound > graph.tolerance:
                nodes = describe_unmodelled(graph, unmodelled)
                return f"{count(bound, 'code')}, as the ideal result stands in for {nodes}"
        return f"{count(graph.tolerance, 'code')}, which is the graph's tolerance"

    @property
    def has_oracle(self) -> bool:
        return not (self.graph.is_contract or self.graph.lacks_weights)

    @cached_property
    def view(self) -> Graph:
        """What a stream's frames hold."""
        return stream_view(self.graph)

    @cached_property
    def mask(self) -> bytes:
        """One input frame of ones, but for the top bit of each float's exponent."""
        tensors = self.graph.select(self.graph.inputs)
        top = {True: b"\xbf", False: b"\xff"}
        return b"".join(top[t.is_float].rjust(t.nbytes // t.size, b"\xff") * t.size for t in tensors)

    def random_frames(self, frames: int, start: int = 0) -> bytes:
        """The same as the runner makes."""
        if frames * self.graph.frame_bytes(self.graph.inputs + self.graph.outputs) > MAX_TENSOR_BYTES:
            over = f"{frames:,} frames of {self.graph.name} are over the limit of {MAX_TENSOR_BYTES:,} bytes"
            raise InputError(over, "Ask for fewer, with --frames.")
        octets = xorshift32(frames * len(self.mask), skip=start * len(self.mask))
        return (octets.reshape(frames, -1) & np.frombuffer(self.mask, np.uint8)).tobytes()


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    comparison: Comparison | None
    unjudged: Unjudged | None  # why that shows nothing, or why there is none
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
        outcome, comparison = vendor.qualify(self.logging_device, graph, self.subject.members, names, limits)
        is_telling = not is_constant(graph, graph.unpack(graph.outputs, outcome.stdout))
        return Result(outcome, comparison, None if is_telling else CONSTANT)

    def stream(self, inputs: Spool, outputs: Spool) -> Result:
        """`outputs` gets the results, even if they are wrong."""
        subject, view, device = self.subject, self.subject.view, self.logging_device.device
        sizes = view.frame_bytes(view.inputs), view.frame_bytes(view.outputs)
        frames, step = inputs.size // sizes[0], frames_in_chunk(max(sizes))
        outcome = Outcome(0, b"", b"")
        if frames * max(sizes) <= SHORT_STREAM_BYTES:  # a run to its end leaves a fuller log
            outputs.append((outcome := self._run("stream", bytes(inputs.whole()), frames, view)).stdout)
        else:
            task = vendor.runner_task(subject.members, "stream", self.context.limits(view, frames))
            seconds = self.context.limits(view, step).wall_seconds
            with device.start(task) as channel:
                for chunk in inputs.chunks(step * sizes[0]):
                    outputs.append(exchange(channel, chunk, len(chunk) // sizes[0] * sizes[1], seconds))
        chunks = zip(inputs.chunks(step * sizes[0]), outputs.chunks(step * sizes[1]), strict=True)
        return Result(outcome, *self._judge(chunks, carries_state=bool(subject.graph.state)))

    def soak(self, frames: int) -> Result:
        inputs = self.subject.random_frames(frames)
        outcome, outputs, numbers = self._run_with_readings("soak", frames)
        return Result(outcome, *self._judge([(inputs, outputs)]), *readings.judge_soak(inputs, outputs, numbers))

    def bench(self, frames: int) -> Result:
        frames += 1 + readings.WARM_UP
        inputs = self.subject.random_frames(frames)
        has_table = sealed_tables(self.subject.manifest, self.subject.members).has_cpu_table
        table = (
            lookup_table(self.subject.graph, self.subject.arithmetic) if has_table and self.subject.has_oracle else b""
        )
        outcome, outputs, numbers = self._run_with_readings("bench", frames, struct.pack("<I", len(table)) + table)
        return Result(
            outcome, *self._judge([(inputs, outputs)]), *readings.judge_bench(numbers, has_cpu_path=bool(table))
        )

    def _run(self, mode: str, stdin: bytes, frames: int, graph: Graph, extra: int = 0) -> Outcome:
        task = vendor.runner_task(self.subject.members, mode, self.context.limits(graph, frames), stdin)
        return vendor.run_runner(self.logging_device, task, frames * (graph.frame_bytes(graph.outputs) + extra))

    def _run_with_readings(self, mode: str, frames: int, more: bytes = b"") -> tuple[Outcome, bytes, Array]:
        request = struct.pack("<I", frames) + self.subject.mask + more
        outcome = self._run(mode, request, frames, self.subject.graph, READINGS_BYTES)
        rows = np.frombuffer(outcome.stdout, np.uint8).reshape(frames, -1)
        return outcome, rows[:, :-READINGS_BYTES].tobytes(), rows[:, -READINGS_BYTES:].copy().view("<u8")

    def _judge(
        self, chunks: Iterable[tuple[Bytes, Bytes]], *, carries_state: bool = False
    ) -> tuple[Comparison | None, Unjudged | None]:
        found = compare_run(self.subject.graph, self.subject.arithmetic, chunks, carries_state=carries_state)
        if isinstance(found, Unjudged):
            return None, found
        return vendor.require_passed(self.logging_device.device, self.subject.graph, found), None
