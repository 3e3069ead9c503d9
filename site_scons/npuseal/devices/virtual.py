"""The virtual device: QEMU runs the AArch64 program, and the bridge takes its calls to the real simulator."""

import contextlib
import logging
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from npuseal.backend.chip.profile import PROFILE_SETTINGS
from npuseal.devices.device import Task
from npuseal.devices.simulator import COMPILER, LOADER, SimulatorFiles
from npuseal.sandbox import Channel, Job, Outcome, Sandbox
from npuseal.schema import Bytes
from npuseal.targets.target import Origin, Target

logger = logging.getLogger(__name__)

QEMU = (LOADER, "--library-path", "/simulator/lib", "/simulator/bin/qemu-execve-aarch64", "-cpu", "cortex-a55")
LIBRARY_FOLDERS = ("lib", "usr", "etc", "opt", "vendor")
PROFILE = "chip.config"
SIMULATED_NBG = "simulated.nb"  # bridge/simulator.h has this name too
AXI_SRAM_RESERVED = 256  # a board's driver keeps these bytes, and refuses an NBG that wants them


def simulator_settings(target: Target, memory_mib: int) -> dict[str, str]:
    """The whole environment: the vendor's libraries read over 200 other variables, and some change the NBG."""
    return {
        "VSIMULATOR_CONFIG": target.chip.name,
        "VSIMULATOR_CONTIGUOUS_SIZE": _emulated_memory(memory_mib),
        "VIV_VX_ENABLE_DDR_CIRCULAR_BUFFER": "0",  # without it, many NBGs abort when they are run
        "VIVANTE_SDK_DIR": "/simulator",  # for the shader compiler's header
        "TMPDIR": ".",  # its cache goes in the scratch folder
    }


def export_settings(target: Target) -> dict[str, str]:
    """As the vendor's own exporter sets them.

    VIV_VX_COLLECT_PERF_TYPE gives the real chip's features too, but writes the simulator's SRAM addresses into the NBG.
    """
    settings = {"VIV_VX_ENABLE_SAVE_NETWORK_BINARY": "1"}
    if sram := target.sram:
        settings["NN_EXT_VIP_SRAM_SIZE"] = str(sram.vip_bytes)
        settings["NN_EXT_AXI_SRAM_SIZE"] = str(max(sram.axi_bytes - AXI_SRAM_RESERVED, 0))
    return settings


def stage_files(folder: Path, contents: Mapping[str, Bytes]) -> Path:
    """Write what a sandbox is to mount."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    return folder


def _emulated_memory(memory_mib: int) -> str:
    return str(max(1024, memory_mib // 2) << 20)  # decimal only; unset, it costs 4 GiB


class VirtualDevice:
    origin: Origin = "simulator"
    description = "the vendor's simulator"
    is_exclusive = False

    def __init__(
        self, target: Target, simulator_files: SimulatorFiles, sandbox: Sandbox, root: Path | None = None
    ) -> None:
        """`root` is the AArch64 file system that programs load their libraries from."""
        self.target, self.simulator_files, self.sandbox, self.root = target, simulator_files, sandbox, root

    def execute(self, task: Task) -> Outcome:
        with self._job(task) as job:
            return self.sandbox.run(job, task.stdin)

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Channel]:
        with self._job(task) as job, self.sandbox.start(job) as channel:
            yield channel

    def vendor_mounts(self) -> dict[str, Path]:
        return {"/simulator": self.simulator_files.simulator}

    def settings(self, memory_mib: int) -> dict[str, str]:
        return simulator_settings(self.target, memory_mib)

    @contextlib.contextmanager
    def _job(self, task: Task) -> Iterator[Job]:
        logger.info("running %s on %s", shlex.join(task.command), self.description)
        with tempfile.TemporaryDirectory(prefix="npuseal-") as private:
            own = self.simulator_files.root_for(self.target.abi)
            staged = {**task.files, **({SIMULATED_NBG: task.simulated_nbg} if task.simulated_nbg else {})}
            for name in task.files:
                # The runner's run path leads to its sealed libraries, so a bridge must lie in a sealed TIM-VX's place.
                if name.startswith("lib/") and (bridge := own / "lib64" / Path(name).name).exists():
                    staged[name] = bridge.read_bytes()
            stage = stage_files(Path(private, "stage"), staged)
            root = (self.root or own).absolute()
            system = {f"/{path.name}": path for path in root.iterdir() if path.name.startswith(LIBRARY_FOLDERS)}
            environment = {**self.settings(task.limits.memory_mib), **task.environment}
            if self.origin == "simulator":
                environment |= PROFILE_SETTINGS if task.profile else {}
                environment |= export_settings(self.target) if task.is_export else {}
            yield Job(
                command=[*QEMU, f"/stage/{task.command[0]}", *task.command[1:]],
                mounts={**system, **self.vendor_mounts(), "/stage": stage},
                limits=task.limits,
                environment=environment,
                collect=task.fetch,
            )


class NoKernelSdk(VirtualDevice):
    """The same bridge, with a package's libraries behind it and none of the simulator's."""

    origin: Origin = "no-kernel-sdk"
    description = "a no-kernel SDK"

    def __init__(
        self, target: Target, simulator_files: SimulatorFiles, sandbox: Sandbox, folder: Path, profile: Path
    ) -> None:
        """`folder` holds lib/, and the folder `profile` holds the chip's."""
        super().__init__(target, simulator_files, sandbox)
        self.folder, self.profile = folder, profile

    def vendor_mounts(self) -> dict[str, Path]:
        return {"/simulator": self.simulator_files.host, COMPILER: self.folder, "/profile": self.profile}

    def settings(self, memory_mib: int) -> dict[str, str]:
        """The chip's name is not among them, so a simulator in disguise compiles for its default and is caught."""
        return {
            "VIV_GPU_FILE": f"/profile/{PROFILE}",
            "VSIMULATOR_CONTIGUOUS_SIZE": _emulated_memory(memory_mib),
            "TMPDIR": ".",
        }
