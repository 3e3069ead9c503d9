"""The virtual kernels: for one release of a driver, the answers that describe one chip."""

import functools
import re
from pathlib import Path
from typing import Any

from npuseal import files
from npuseal.backend.native.render import render
from npuseal.backend.native.toolchain import COMMON_FLAGS, Compiler
from npuseal.errors import BlockedError
from npuseal.project import files_under, fingerprint
from npuseal.schema import sha256
from npuseal.targets.runtimes import VIPLITE
from npuseal.targets.target import Chip, Sram
from npuseal.text import load_toml
from npuseal.tools import built_once

KERNEL = Path(__file__).with_name("kernel")
VIP_SRAM_ADDRESS, AXI_SRAM_ADDRESS = 0x400000, 0xFF000000
CHIP_INFO, VERSION, IDENTITY, OPTIONS, VIDEO_MEMORY, ATTACH, BASE_ADDRESS = 0, 1, 2, 3, 5, 15, 32  # in every release
VIP = 4  # the type of a chip that has no graphics core
HEAP_BYTES = 1 << 26  # VIPLite keeps its own records there

Answers = list[tuple[int, int, int]]  # a command, an offset in its block, and the word to put there


@functools.cache
def interfaces(module: str = "galcore") -> dict[str, dict[str, Any]]:
    """The offsets of each release of a driver."""
    columns = load_toml(files.read(KERNEL / f"{module}.toml"), module)
    releases = columns.pop("release")
    return {release: {name: row[index] for name, row in columns.items()} for index, release in enumerate(releases)}


def virtual_kernel(compiler: Compiler, version: str, chip: Chip, sram: Sram) -> Path:
    """The folder with its kernel.so."""
    module, numbers = "vipcore" if version.startswith(VIPLITE.title) else "galcore", re.findall(r"\d+", version)
    if (at := interfaces(module).get(".".join(numbers[:3]))) is None:
        known = ", ".join(interfaces(module))
        raise BlockedError(f"the kernel interface of driver {version} is not known, only {known}")
    answers = _vipcore(at, chip, sram) if module == "vipcore" else _galcore(at, chip, sram, [*map(int, numbers)])
    offsets = {name: each for name, each in at.items() if name != "library"}
    header = render(KERNEL / "interface.h.j2", offsets=offsets, answers=answers)

    def compile_kernel(folder: Path) -> None:
        arguments = [*COMMON_FLAGS, "-shared", "-fPIC", "-s", "-fno-exceptions", "-Wl,--as-needed", "-I."]
        library = compiler.build([*arguments, f"kernel/{module}.cc"], {"kernel": KERNEL, "interface.h": header})
        (folder / "kernel.so").write_bytes(library)

    return built_once("kernel", [compiler.identity, fingerprint(files_under(KERNEL)), sha256(header)], compile_kernel)


def _galcore(at: dict[str, int], chip: Chip, sram: Sram, version: list[int]) -> Answers:
    payload = at["payload"]
    return [
        *((VERSION, payload + 4 * index, number) for index, number in enumerate((*version[:3], version[-1]))),
        *((CHIP_INFO, payload, 1), (CHIP_INFO, at["chip_type"], VIP)),
        *((IDENTITY, payload, chip.model), (IDENTITY, payload + 4, chip.revision)),
        *((IDENTITY, at[name], getattr(chip, name)) for name in ("product_id", "eco_id", "customer_id")),
        *([(OPTIONS, at["nn_clusters"], 0xFF)] if at["nn_clusters"] else []),
        *((OPTIONS, at["vip_sram_address"], VIP_SRAM_ADDRESS), (OPTIONS, at["vip_sram_bytes"], sram.vip_bytes)),
        *((OPTIONS, at["axi_sram_address"], AXI_SRAM_ADDRESS), (OPTIONS, at["axi_sram_bytes"], sram.axi_bytes)),
        *((VIDEO_MEMORY, payload, 0), (BASE_ADDRESS, payload, 0), (ATTACH, payload, 1)),
    ]


def _vipcore(at: dict[str, int], chip: Chip, sram: Sram) -> Answers:
    """After the chip's id come four counts of its cores and devices."""
    words = {0: VIP_SRAM_ADDRESS, 4: sram.vip_bytes, 36: AXI_SRAM_ADDRESS, 40: sram.axi_bytes}
    words |= {at["heap_bytes"]: HEAP_BYTES, at["customer_id"]: chip.customer_id}
    words |= {at["customer_id"] + 4 * index: 1 for index in range(1, 5)}
    return [(at["describe"], offset, word) for offset, word in words.items()]
