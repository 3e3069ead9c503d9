"""An image's own driver as a device: QEMU runs it in the sandbox, over a virtual kernel that executes nothing."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npuseal.devices.device import Task
from npuseal.devices.kernels import AXI_SRAM_ADDRESS, VIP_SRAM_ADDRESS, virtual_kernel
from npuseal.devices.simulator import SimulatorFiles
from npuseal.devices.virtual import QEMU, stage_files
from npuseal.errors import BlockedError
from npuseal.nbg.relocation import Buffer
from npuseal.nbg.submission import Submission, parse_memory
from npuseal.sandbox import Job, Outcome, Sandbox
from npuseal.schema import Bytes
from npuseal.targets.target import Target


@dataclass(frozen=True)
class RealDriver:
    """Raises BlockedError where this driver cannot be made to run.

    Attributes:
        version: As its libGAL spells it, such as 6.4.8:415784; or `VIPLite 2.0`.
        system: The loader by its path, and the libraries by the names that they are asked for.

    """

    target: Target
    version: str
    system: Mapping[str, Bytes]
    simulator_files: SimulatorFiles
    sandbox: Sandbox

    def execute(self, task: Task) -> tuple[Outcome, Submission]:
        if (sram := self.target.sram) is None:
            raise BlockedError(f"the target {self.target.name} does not give the sizes of its [sram]")
        kernel = virtual_kernel(self.simulator_files.cross, self.version, self.target.chip, sram)
        with tempfile.TemporaryDirectory(prefix="npuseal-") as private:
            paths = {
                name.lstrip("/") if name[0] == "/" else f"system/{name}": each for name, each in self.system.items()
            }
            root = stage_files(
                Path(private, "root"), paths | {f"stage/{name}": task.files[name] for name in task.files}
            )
            settings = ("-E", "LD_PRELOAD=/kernel/kernel.so", "-E", "LD_LIBRARY_PATH=/system")
            job = Job(
                command=[*QEMU, *settings, f"/stage/{task.command[0]}", *task.command[1:]],
                mounts={f"/{path.name}": path for path in root.iterdir()}
                | {"/simulator": self.simulator_files.host, "/kernel": kernel},
                limits=task.limits,
                environment={"VIV_VX_DEBUG_LEVEL": "1"},  # without it, the driver refuses without a word
                collect=True,
            )
            outcome = self.sandbox.run(job, task.stdin)
        commands, memory = (outcome.files.get(f"/tmp/{name}", b"") for name in ("commands", "memory"))  # noqa: S108
        offered = {
            Buffer("VIP SRAM"): range(VIP_SRAM_ADDRESS, VIP_SRAM_ADDRESS + sram.vip_bytes),
            Buffer("AXI SRAM"): range(AXI_SRAM_ADDRESS, AXI_SRAM_ADDRESS + sram.axi_bytes),
        }
        return outcome, Submission(commands, parse_memory(memory), offered)
