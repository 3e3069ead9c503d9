"""Chooses the compilers, the sandbox and the device that a command works with."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from npuseal.backend.native.programs import ProgramBuilder
from npuseal.backend.native.sdk import load_sdk
from npuseal.backend.native.toolchain import Compiler
from npuseal.bundle.libraries import sealed_target
from npuseal.devices.device import Device
from npuseal.devices.simulator import SimulatorFiles
from npuseal.devices.virtual import VirtualDevice
from npuseal.errors import BlockedError
from npuseal.execution.settings import VIRTUAL, Settings
from npuseal.graph.model import Graph
from npuseal.graph.timeouts import timeouts
from npuseal.sandbox import Bubblewrap, Docker, Engine, Limits, Sandbox
from npuseal.targets.runtimes import RUNTIMES, TIMVX, RuntimeName
from npuseal.targets.target import Target
from npuseal.tools import Tool


@dataclass(frozen=True)
class ExecutionContext:
    """The compilers, sandbox and device that programs are built and run with. Each is set up on first use.

    Attributes:
        settings: The choices to follow.
        records: The folder in which a live device's runs are recorded.

    """

    settings: Settings = field(default_factory=Settings)
    records: Path = Path("dist/device-records")

    @cached_property
    def engine(self) -> Engine | None:
        """The Docker engine, or None if the sandbox is bubblewrap."""
        return Engine() if self.settings.sandbox == Docker.name else None

    @cached_property
    def simulator_files(self) -> SimulatorFiles:
        """The virtual device's files and compilers: `root` is its file system, and `cross` builds for AArch64."""
        tools = (Tool.GCC_AARCH64, Tool.GCC_X86_64)
        return SimulatorFiles(*(Compiler(tool, self.settings.launcher, self.engine) for tool in tools))

    @cached_property
    def sandbox(self) -> Sandbox:
        """What isolates vendor code on this machine."""
        init = self.simulator_files.sandbox_init
        return Docker(init, self.engine) if self.engine else Bubblewrap(init)

    def programs(self, target: Target) -> ProgramBuilder:
        """Set up the cross-compiler for a graph's programs.

        Args:
            target: The board to build for.

        Returns:
            A builder that links against the settings' SDK, or else against an interface library.

        Raises:
            NpusealError: The SDK is not fit for the target, or a tool cannot be fetched.

        """
        simulator, folder = self.simulator_files, self.settings.sdk
        sdk = load_sdk(folder, target, simulator.cross) if folder else simulator.interface_for(target.abi)
        runtime, target = RUNTIMES[self.runtime(target)], sealed_target(sdk.shipped, str(folder), target)
        interface = None if runtime is TIMVX else simulator.root / "lib64" / target.abi.library_of(runtime)
        return ProgramBuilder(simulator.cross, sdk, target, runtime, interface)

    def runtime(self, target: Target) -> RuntimeName:
        """Return what new runners for `target` call: the settings' choice, or a TIM-VX that they bring, or its own."""
        return self.settings.runtime or ("timvx" if self.settings.sdk else target.runtime)

    def device(self, target: Target, root: Path | None = None) -> Device:
        """Choose the device that the settings name. A live one is not contacted yet.

        Args:
            target: The board that the device must be, or must simulate.
            root: For the virtual device, a root file system to use in place of its own.

        Returns:
            The device.

        Raises:
            InputError: The device's URL is not valid.
            BlockedError: The device is the virtual one, and the target does not accept the simulator.

        """
        if self.settings.device != VIRTUAL:
            from npuseal.devices.remote import connect

            return connect(self.settings.device, target, self.records)
        return self.simulator(target, root)

    def simulator(self, target: Target, root: Path | None = None) -> Device:
        """Return the virtual device for `target`, whatever device the settings name. `root` is as for `device`."""
        if VirtualDevice.origin not in target.origins:
            raise simulator_refused(target, "Name a real device: adb://SERIAL or ssh://HOST.")
        local = VirtualDevice(target, self.simulator_files, self.sandbox, root)
        if self.settings.cluster and root is None:
            from npuseal.devices.cluster import ClusterDevice

            return ClusterDevice(self.settings.cluster, local)
        return local

    def require_runnable(self, target: Target, *, has_sdk: bool) -> None:
        """Check that a runner would find a TIM-VX. The virtual device brings its own; a live one may not.

        Args:
            target: The board.
            has_sdk: Whether the program brings a TIM-VX, or calls none.

        Raises:
            BlockedError: Neither the live device's firmware nor the bundle has one.

        """
        if self.settings.device != VIRTUAL and target.needs_sdk and not has_sdk:
            raise BlockedError(
                f"the firmware of {target.name} has no TIM-VX, so nothing runs there without one of its own",
                "Build with sdk=DIR, the folder of a TIM-VX that was built for the device.\n"
                "An NBG from nbg= or compiler= runs without one, if it is built with runtime=openvx.",
            )

    def require_sandbox_for(self, target: Target) -> None:
        """Check that the sandbox may compile for a target.

        Where the simulator may not compile, an untried compiler does, and no privileged daemon may start it.

        Args:
            target: The board.

        Raises:
            BlockedError: The sandbox is Docker, and the target does not accept the simulator.

        """
        if self.settings.sandbox == Docker.name and VirtualDevice.origin not in target.origins:
            hint = "Use the default sandbox, bwrap, on a machine that allows user namespaces."
            raise BlockedError(f"an NBG for the target {target.name} is never compiled with Docker", hint)

    def limits(self, graph: Graph, frames: int = 0) -> Limits:
        """Choose the limits for a compile or a run.

        Args:
            graph: The graph to compile or run.
            frames: How many frames the run has, or 0 for a compile.

        Returns:
            Limits that grow with the graph, but for those that the settings fix.

        """
        compile_seconds, frame_seconds = timeouts(graph)
        seconds = frame_seconds * (2 + min(frames, 10) + frames // 100) if frames else compile_seconds + 10
        tensors_mib = sum(tensor.nbytes for tensor in graph.tensors) >> 20
        scaled = {
            "cpu_seconds": seconds,
            "wall_seconds": seconds,
            "memory_mib": max(2048, 3 * len(graph.nodes) // 2) + 32 * tensors_mib,
            "file_mib": 64 + 4 * tensors_mib + (frames * (graph.frame_bytes(graph.outputs) + 64) >> 20),
        }
        return Limits.model_validate(scaled | {key: int(value) for key, value in self.settings.limits})


def simulator_refused(target: Target, hint: str) -> BlockedError:
    refusal = f"the target {target.name} does not accept {VirtualDevice.description}, so it was not started"
    return BlockedError(refusal, hint)
