"""An image's own driver as a device: QEMU runs it in the sandbox, over a virtual kernel that executes nothing."""

import functools
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.backend.native.render import render
from npuseal.backend.native.toolchain import COMMON_FLAGS, Compiler
from npuseal.devices.device import Task
from npuseal.devices.simulator import SimulatorFiles
from npuseal.devices.virtual import QEMU, stage_files
from npuseal.errors import BlockedError
from npuseal.nbg.relocation import Buffer
from npuseal.nbg.submission import Submission, parse_memory
from npuseal.project import files_under, fingerprint
from npuseal.sandbox import Job, Outcome, Sandbox
from npuseal.schema import Bytes, sha256
from npuseal.targets.target import Chip, Sram, Target
from npuseal.text import load_toml
from npuseal.tools import built_once

KERNEL = Path(__file__).with_name("kernel")
VIP_SRAM_ADDRESS, AXI_SRAM_ADDRESS = 0x400000, 0xFF000000
CHIP_INFO, VERSION, IDENTITY, OPTIONS, VIDEO_MEMORY, ATTACH, BASE_ADDRESS = 0, 1, 2, 3, 5, 15, 32  # in every release
VIP = 4  # the type of a chip that has no graphics core


@functools.cache
def interfaces() -> dict[str, dict[str, int]]:
    """The offsets of each release of the driver."""
    columns = load_toml(files.read(KERNEL / "galcore.toml"), "galcore.toml")
    releases = columns.pop("release")
    return {release: {name: row[index] for name, row in columns.items()} for index, release in enumerate(releases)}


@dataclass(frozen=True)
class RealDriver:
    """Raises BlockedError where this driver cannot be made to run.

    Attributes:
        version: As its libGAL spells it, such as 6.4.8:415784.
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
        kernel = _kernel(self.simulator_files.cross, self.version, self.target.chip, sram)
        with tempfile.TemporaryDirectory(prefix="npuseal-") as private:
            paths = {
                name.lstrip("/") if name[0] == "/" else f"system/{name}": each for name, each in self.system.items()
            }
            root = stage_files(
                Path(private, "root"), paths | {f"stage/{name}": task.files[name] for name in task.files}
            )
            settings = ("-E", "LD_PRELOAD=/kernel/galcore.so", "-E", "LD_LIBRARY_PATH=/system")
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


def _kernel(compiler: Compiler, version: str, chip: Chip, sram: Sram) -> Path:
    *release, build = (numbers := [int(each) for each in re.findall(r"\d+", version)])[:3] + numbers[-1:]
    if (at := interfaces().get(".".join(map(str, release)))) is None:
        raise BlockedError(f"the kernel interface of driver {version} is not known, only {', '.join(interfaces())}")
    payload = at["payload"]
    answers = [
        *((VERSION, payload + 4 * index, number) for index, number in enumerate((*release, build))),
        *((CHIP_INFO, payload, 1), (CHIP_INFO, at["chip_type"], VIP)),
        *((IDENTITY, payload, chip.model), (IDENTITY, payload + 4, chip.revision)),
        *((IDENTITY, at[name], getattr(chip, name)) for name in ("product_id", "eco_id", "customer_id")),
        *([(OPTIONS, at["nn_clusters"], 0xFF)] if at["nn_clusters"] else []),
        *((OPTIONS, at["vip_sram_address"], VIP_SRAM_ADDRESS), (OPTIONS, at["vip_sram_bytes"], sram.vip_bytes)),
        *((OPTIONS, at["axi_sram_address"], AXI_SRAM_ADDRESS), (OPTIONS, at["axi_sram_bytes"], sram.axi_bytes)),
        *((VIDEO_MEMORY, payload, 0), (BASE_ADDRESS, payload, 0), (ATTACH, payload, 1)),
    ]
    header = render(KERNEL / "galcore.h.j2", offsets=at, answers=answers)

    def compile_kernel(folder: Path) -> None:
        arguments = [*COMMON_FLAGS, "-shared", "-fPIC", "-s", "-fno-exceptions", "-Wl,--as-needed", "-I."]
        library = compiler.build([*arguments, "kernel/galcore.cc"], {"kernel": KERNEL, "galcore.h": header})
        (folder / "galcore.so").write_bytes(library)

    return built_once("kernel", [compiler.identity, fingerprint(files_under(KERNEL)), sha256(header)], compile_kernel)
