"""Chooses the compilers, the sandbox and the device that a command works with."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from npuseal.build.options import Options
from npuseal.devices.device import Device
from npuseal.devices.simulator import Parts
from npuseal.devices.virtual import VirtualDevice
from npuseal.errors import BlockedError
from npuseal.graph.model import Graph
from npuseal.graph.ops import patience
from npuseal.native.programs import ProgramBuilder
from npuseal.native.toolchain import Compiler
from npuseal.sandbox import Bubblewrap, Limits, Sandbox
from npuseal.target import Target
from npuseal.tools import Tool


@dataclass(frozen=True)
class Workshop:
    options: Options

    @cached_property
    def parts(self) -> Parts:
        return Parts(Compiler(Tool.GCC_AARCH64), Compiler(Tool.GCC_X86_64))

    @cached_property
    def sandbox(self) -> Sandbox:
        return Bubblewrap(self.parts.warden)

    def programs(self, target: Target) -> ProgramBuilder:
        return ProgramBuilder(self.parts.cross, self.parts.interface, target)

    def device(self, target: Target, root: Path | None = None) -> Device:
        if VirtualDevice.origin not in target.origins:
            raise BlockedError(
                f"the target {target.name} does not accept {VirtualDevice.description}, so it was not started",
                "Give an NBG made elsewhere, with nbg=FILE." if "imported" in target.origins else "",
            )
        return VirtualDevice(target, self.parts, self.sandbox, root)

    def limits(self, graph: Graph, frames: int = 0) -> Limits:
        """For a compile, or for a run of so many frames. They grow with the graph, unless the user sets them."""
        compile_seconds, frame_seconds = patience(graph)
        seconds = frame_seconds * (2 + min(frames, 10) + frames // 100) if frames else compile_seconds + 10
        tensors_mib = sum(tensor.nbytes for tensor in graph.tensors) >> 20
        scaled = {
            "cpu_seconds": seconds,
            "wall_seconds": seconds,
            "memory_mib": 2048 + 32 * tensors_mib,
            "file_mib": 64 + 4 * tensors_mib + (frames * (graph.frame_bytes(graph.outputs) + 64) >> 20),
        }
        return Limits.model_validate(scaled | {key: int(value) for key, value in self.options.limits})
