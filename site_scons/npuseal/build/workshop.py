"""Chooses the compilers, the sandbox and the device that a command works with."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from npuseal.build.options import VIRTUAL, Options
from npuseal.devices.device import Device
from npuseal.devices.simulator import Parts
from npuseal.devices.virtual import VirtualDevice
from npuseal.errors import BlockedError
from npuseal.graph.model import Graph
from npuseal.graph.ops import patience
from npuseal.native.programs import ProgramBuilder
from npuseal.native.sdk import load_sdk
from npuseal.native.toolchain import Compiler
from npuseal.sandbox import Bubblewrap, Docker, Engine, Limits, Sandbox
from npuseal.target import Origin, Target
from npuseal.tools import Tool

WAYS_FORWARD = {
    "device": "device=adb://SERIAL or device=ssh://HOST, to compile on the device",
    "no-kernel-sdk": "compiler=EVIDENCE.json, from a qualified SDK: see `npuseal sdk inspect`",
    "imported": "nbg=FILE, an NBG made elsewhere",
}


@dataclass(frozen=True)
class Workshop:
    options: Options = field(default_factory=Options)
    records: Path = Path("dist/device-records")  # where a live device's runs are recorded

    @cached_property
    def engine(self) -> Engine | None:
        return Engine() if self.options.sandbox == Docker.name else None

    @cached_property
    def parts(self) -> Parts:
        tools = (Tool.GCC_AARCH64, Tool.GCC_X86_64)
        return Parts(*(Compiler(tool, self.options.launcher, self.engine) for tool in tools))

    @cached_property
    def sandbox(self) -> Sandbox:
        return Docker(self.parts.warden, self.engine) if self.engine else Bubblewrap(self.parts.warden)

    def programs(self, target: Target) -> ProgramBuilder:
        sdk = load_sdk(self.options.sdk, target) if self.options.sdk else self.parts.interface
        return ProgramBuilder(self.parts.cross, sdk, target)

    def device(self, target: Target, root: Path | None = None) -> Device:
        if self.options.device != VIRTUAL:
            from npuseal.devices.remote import connect

            return connect(self.options.device, target, self.records)
        if VirtualDevice.origin not in target.origins:
            raise _no_simulator(target, "Name a real device: adb://SERIAL or ssh://HOST.")
        return VirtualDevice(target, self.parts, self.sandbox, root)

    def compiler(self, target: Target) -> Device:
        """Where an NBG is made."""
        self.require_sandbox_for(target)
        if self.options.compiler:
            from npuseal.sdk.route import qualified_compiler

            _require_origin(target, "no-kernel-sdk")
            return qualified_compiler(self.options.compiler, target, self.parts, self.sandbox)
        if self.options.device == VIRTUAL and VirtualDevice.origin not in target.origins:
            ways = [f"  {way}" for origin, way in WAYS_FORWARD.items() if origin in target.origins]
            raise _no_simulator(target, "\n".join(["bin/compile passed policy. For an NBG, give one of:", *ways]))
        device = self.device(target)
        _require_origin(target, device.origin)
        return device

    def require_runnable(self, target: Target, *, has_sdk: bool) -> None:
        """The virtual device brings its own TIM-VX. A live one may not."""
        if self.options.device != VIRTUAL and target.needs_sdk and not has_sdk:
            raise BlockedError(
                f"the firmware of {target.name} has no TIM-VX, so nothing runs there without one of its own",
                "Build with sdk=DIR, the folder of a TIM-VX that was built for the device.",
            )

    def require_sandbox_for(self, target: Target) -> None:
        """Where the simulator may not compile, an untried compiler does, and no privileged daemon may start it."""
        if self.options.sandbox == Docker.name and VirtualDevice.origin not in target.origins:
            hint = "Use the default sandbox, bwrap, on a machine that allows user namespaces."
            raise BlockedError(f"an NBG for the target {target.name} is never compiled with Docker", hint)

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


def _no_simulator(target: Target, hint: str) -> BlockedError:
    refusal = f"the target {target.name} does not accept {VirtualDevice.description}, so it was not started"
    return BlockedError(refusal, hint)


def _require_origin(target: Target, origin: Origin) -> None:
    if origin not in target.origins:
        raise BlockedError(f"the target {target.name} accepts NBGs from {', '.join(target.origins)}, not from {origin}")
